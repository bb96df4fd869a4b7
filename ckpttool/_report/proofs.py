"""What `compare` and `port` found, as text and as JSON."""

from typing import Any

from ckpttool._base.notes import Note, lines_of
from ckpttool._base.text import counted, wrapped
from ckpttool._compare.result import Compared, lines
from ckpttool._ops.running.port import PortedFile
from ckpttool._port.result import NotPorted, Ported
from ckpttool._report.report import Report
from ckpttool._report.written import output_json, output_line
from ckpttool._run.verdict.records import Judged


def comparison_report(found: Compared, paths: tuple[str, str]) -> Report:
    return Report(
        ok=found.judged.verdict == "same",
        notes=[*found.loading_notes, *found.notes],
        lines=lambda: lines_of(found.loading_notes) + lines(found, lines_of(found.notes)),
        result=lambda: _comparison_json(found, paths),
    )


def _judged_json(judged: Judged) -> dict[str, Any]:
    return {
        "max_abs": judged.max_abs,
        "relative": judged.relative,
        "tolerance": judged.tolerance,
        "dtypes": list(judged.dtypes),
        "rounding": judged.rounding,
    }


def _comparison_json(found: Compared, paths: tuple[str, str]) -> dict[str, Any]:
    judged = found.judged
    scores = next((one for one in judged.outputs if one.predictions), None)
    return {
        "a": paths[0],
        "b": paths[1],
        "verdict": judged.verdict,
        **_judged_json(judged),
        "fault": judged.fault and judged.fault._asdict(),
        "first_layer": found.first_layer,
        "growth": found.growth,
        "predictions": scores and {"total": scores.predictions, "changed": scores.changed},
        "outputs": [
            {"a": one.a, "b": one.b, "max_abs": one.max_abs, "relative": one.relative}
            for one in judged.outputs
        ],
        "layers": [{"name": one.layer, "gap": one.gap} for one in found.layers],
    }


def port_report(path: str, done: PortedFile) -> Report:
    if isinstance(done.result, NotPorted):
        return _failure_report(path, done, done.result)
    found: Ported = done.result
    saved = [note for note in done.notes if note.code == "recipe-saved"]
    notes = [*(note for note in done.notes if note not in saved), *found.notes]
    verdict = (
        f"the outputs agree to {found.judged.relative:.1e} of the largest value, "
        f"{found.judged.bound}, which proves {counted(len(found.proven), 'weight')}; the recipe "
        f"has {counted(len(found.steps), 'step')}"
    )
    written = [output_line(done.output, done.keys)] if done.output else []
    return Report(
        ok=True,
        notes=[*notes, *saved],
        lines=lambda: [*lines_of(notes), *wrapped(verdict, "ported: "), *written, *lines_of(saved)],
        result=lambda: {
            "input": path,
            "output": output_json(done.output),
            "first_layer": None,
            "matched": len(found.proven),
            "total": len(found.proven),
            **_judged_json(found.judged),
            "steps": found.steps,
            "unproven": list(found.unproven),
            "kept": [*found.kept, *found.left_as_built],
            "dropped": list(found.dropped),
        },
    )


def _failure_report(path: str, done: PortedFile, error: NotPorted) -> Report:
    notes = [*done.notes, Note.of_error(error, "error")]
    return Report(
        ok=False,
        notes=notes,
        lines=lambda: [*lines_of(notes), "nothing was written"],
        result=lambda: {
            "input": path,
            "first_layer": error.layer,
            "matched": error.matched,
            "total": error.total,
            **dict.fromkeys(("output", "max_abs", "relative", "tolerance", "steps")),
            **dict.fromkeys(("dtypes", "rounding")),
            **{name: [] for name in ("unproven", "kept", "dropped")},
        },
    )
