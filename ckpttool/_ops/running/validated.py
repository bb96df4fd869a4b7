"""The result of `validate`, as text and as JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base.hints import hint_lines, named, said, said_as_hint
from ckpttool._base.keys import is_index
from ckpttool._base.notes import Note, lines_of
from ckpttool._base.results import Result
from ckpttool._base.text import (
    bar,
    byte_size,
    clipped,
    counted,
    first_that_fit,
    naturally,
    printable,
    table,
    wrapped,
)
from ckpttool._batchnorm.report import BatchNormReport, largest_drift
from ckpttool._diff.result import Diff, diff_lines
from ckpttool._io.output import Output
from ckpttool._ops.writing import output_json, output_line
from ckpttool._run.metrics.score import ACCURACY_SCALE
from ckpttool._validate.results import (
    Accuracy,
    Activations,
    Check,
    DeviceUse,
    Predictions,
    Saved,
    Validation,
)

_ROWS = 10  # of a table of layers; the JSON has them all


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckedFile:
    path: str | None
    validation: Validation
    diff: Diff | None  # the file against the model
    notes: Sequence[Note]  # on loading and writing
    output: Output | None = None
    keys: int = 0  # in the output


@dataclass(frozen=True, eq=False, repr=False)
class Validated(Result):
    """What `validate` found. ``str()`` gives the report, and ``to_dict()`` every figure.

    Attributes:
        ok: No check failed, for any file.
        notes: The steps that were taken, and the doubts.
    """

    files: Sequence[CheckedFile]

    @property
    def ok(self) -> bool:
        return all(done.validation.ok for done in self.files)

    @property
    def notes(self) -> list[Note]:
        return [
            note.about(done.path) if done.path and self.files[1:] else note
            for done in self.files
            for note in (*done.notes, *done.validation.notes)
        ]

    def _lines(self) -> list[str]:
        if not self.files[1:]:
            return _lines(self.files[0])
        return _table_lines(
            sorted(self.files, key=lambda done: naturally(done.path or "")), self.notes
        )

    def _json(self) -> dict[str, Any]:
        """With several files, the fields beside `files` are those of the first."""
        files = [{**_json(done), "ok": done.validation.ok} for done in self.files]
        return {**_json(self.files[0]), "files": files}


def _table_lines(results: Sequence[CheckedFile], notes: Sequence[Note]) -> list[str]:
    """A row for each file, and below it what failed."""
    found = [done.validation for done in results]
    scale = next((one.score[0] for one in found if one.score), ACCURACY_SCALE)
    scores = [one.score[1].value if one.score else math.nan for one in found]
    best = max(filter(math.isfinite, scores), key=scale.merit, default=None)
    columns = {
        "file": [done.path or "" for done in results],
        "result": ["passed" if one.ok else "FAILED" for one in found],
        "accuracy": [f"{one.accuracy.share:.2%}" if one.accuracy else "" for one in found],
        printable(scale.name): [scale.text(one) * math.isfinite(one) for one in scores],
        "": ["best" * (one == best) for one in scores],
        "BN drift": [f"{largest_drift(o.batchnorm):.2g} sd" if o.batchnorm else "" for o in found],
        "with new BN": [_sampled_accuracy(one.predictions) for one in found],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    align = "".join("l" if name in ("file", "result", "") else "r" for name in columns)
    lines = table(list(zip(*columns.values(), strict=True)), list(columns), align)
    if "with new BN" in columns:
        lines.append(
            "with new BN: the accuracy on the first batches, once statistics are recomputed"
        )
    lines += ["", *lines_of(note for note in notes if note.level != "info")]
    for done in results:
        for check in done.validation.checks:
            if check.status == "failed":
                lines += wrapped(f"{done.path}: {check.name}: {said(check.detail)}", "- ")
        lines += [output_line(done.output, done.keys)] if done.output else []
    if failed := sum(not one.ok for one in found):
        return [*lines, f"failed: {failed:,} of {len(found):,} files; each alone gives its details"]
    return [*lines, f"passed: all {len(found):,} files"]


def _sampled_accuracy(found: Predictions | None) -> str:
    return f"{found.right_after / found.labelled:.1%}" if found and found.labelled else ""


def _lines(done: CheckedFile) -> list[str]:
    path = done.path or "the model as built"
    found = done.validation
    failed = dict.fromkeys(check.name for check in found.checks if check.status == "failed")
    ending = lines_of(found.notes)
    if done.output:
        ending.append(output_line(done.output, done.keys))
    if failed:
        ending += wrapped(f"{path} did not pass {', '.join(failed)}", "failed: ")
    else:
        skipped = sum(check.status == "skipped" for check in found.checks)
        counts = f"{counted(len(found.checks) - skipped, 'check')}, {skipped} skipped"
        ending += wrapped(f"{path} ({counts})", "passed: ")
    sections = [
        lines_of(done.notes),
        _check_lines(found.checks),
        [] if done.diff is None or done.diff.ok else diff_lines(done.diff),
        _device_lines(found.devices),
        _drift_lines(found.batchnorm) if found.batchnorm else [],
        _prediction_lines(found.predictions) if found.predictions else [],
        *(_memory_sections(found.activations) if found.activations else []),
        ending,
    ]
    return [line for section in sections if section for line in ("", *section)][1:]


def _check_lines(checks: Sequence[Check]) -> list[str]:
    names = [f"{check.name} on {check.device}" if check.device else check.name for check in checks]
    width = max(map(len, names))
    indent = " " * (width + 11)
    lines = [f"{'check':{width}}  result   detail", f"{'-' * width}  -------  ------"]
    for name, check in zip(names, checks, strict=True):
        status = "FAILED" if check.status == "failed" else check.status
        lines += wrapped(said(check.detail), f"{name:{width}}  {status:7}  ", indent)
        lines += hint_lines(check.hint, indent)
    return lines


def _device_lines(devices: Sequence[DeviceUse]) -> list[str]:
    rows = [
        (
            clipped(f"{use.device} {use.name or ''}".strip(), 50),
            f"{use.batches:,}",
            "?" if use.peak_bytes is None else byte_size(use.peak_bytes),
        )
        for use in devices
    ]
    if any(use.batches for use in devices):
        return table(rows, ("device", "batches", "peak memory"), "lrr")
    return table([row[::2] for row in rows], ("device", "peak memory"), "lr")


def _drift_lines(found: BatchNormReport) -> list[str]:
    worst = set(sorted(found.updated, key=lambda name: -found.updated[name].mean)[:_ROWS])
    scale = max([1.0, *(min(drift.mean, 1e300) for drift in found.updated.values())])
    rows = [
        (_name(name, 30), f"{mean:.3g} sd", _percent(variance), bar(mean / scale, 16))
        for name, (mean, variance) in found.updated.items()
        if name in worst
    ]
    lines = table(rows, ("BatchNorm layer", "mean off", "variance off", ""), "lrrl")
    return lines + _rest(len(found.updated), "drifted less")


def _percent(share: float) -> str:
    return f"{share:.1%}" if share < 10 else f"{100 * share:.4g}%"


def _prediction_lines(found: Predictions) -> list[str]:
    lines = [
        f"the new statistics change {found.changed:,} of "
        f"{counted(found.total, 'sampled prediction')} ({found.changed / found.total:.1%})"
    ]
    if found.labelled:
        before, after = found.right_before / found.labelled, found.right_after / found.labelled
        which = "that sample"
        if found.labelled < found.total:
            which = f"the {found.labelled:,} of them whose label is one of the model's classes"
        lines += wrapped(f"accuracy on {which}: {before:.1%} before, {after:.1%} after")
    return lines


def _memory_sections(found: Activations) -> list[list[str]]:
    largest = {row.name for row in sorted(found.by_layer, key=lambda row: -row.nbytes)[:_ROWS]}
    layers = [
        _memory_cells(found.by_layer, row, 44) for row in found.by_layer if row.name in largest
    ]
    types = [
        (*_memory_cells(found.by_type, row, 22), first_that_fit(row.operations, 21))
        for row in found.by_type
    ]
    columns = ("saved", "", "x input")
    return [
        table(types, ("layer type", *columns, "saved by"), "lrlrl"),
        table(layers, ("layer", *columns), "lrlr") + _rest(len(found.by_layer), "saved less"),
    ]


def _memory_cells(among: Sequence[Saved], row: Saved, width: int) -> tuple[str, ...]:
    share = row.nbytes / max(other.nbytes for other in among)
    copies = f"{row.nbytes / row.input_bytes:.1f}x" if row.input_bytes else ""
    return _name(row.name, width), byte_size(row.nbytes), bar(share, 10), copies


def _name(name: str, width: int) -> str:
    """Shorten the words of a long path, since its indices are what tells layers apart."""
    for most in (None, 6, 4, 3, 1):
        short = ".".join(part if is_index(part) else part[:most] for part in name.split("."))
        if len(short) <= width:
            return short or "(top level)"
    return clipped(name, width)


def _rest(total: int, what: str) -> list[str]:
    more = total - _ROWS
    return (
        [f"{counted(more, 'more layer')} {what}; {said(named('json'))} lists them"]
        if more > 0
        else []
    )


def _json(done: CheckedFile) -> dict[str, Any]:
    found = done.validation
    return {
        "input": done.path,
        "checks": [
            {
                "name": check.name,
                "status": check.status,
                "detail": said(check.detail),
                "hint": said_as_hint(check.hint),
                "layer": check.layer,
                "device": check.device,
            }
            for check in found.checks
        ],
        "diff": None if done.diff is None else done.diff._json(),
        "devices": [
            {
                "device": use.device,
                "name": use.name,
                "batches": use.batches,
                "peak_bytes": use.peak_bytes,
            }
            for use in found.devices
        ],
        "batchnorm": found.batchnorm and found.batchnorm._json(),
        "predictions": found.predictions and _predictions_json(found.predictions),
        "accuracy": found.accuracy and _accuracy_json(found.accuracy),
        "metric": found.score and found.score[0].fields(),
        "score": found.score and found.score[1].value,
        "score_error": found.score and found.score[1].error,
        "hazards": [
            {"code": hazard.code, "module": hazard.module, "source": hazard.source}
            for hazard in found.hazards
        ],
        "memory": found.activations and _memory_json(found.activations),
        "output": output_json(done.output),
    }


def _accuracy_json(found: Accuracy) -> dict[str, Any]:
    return {
        "share": found.share,
        "right": found.right,
        "labelled": found.labelled,
        "batches": found.batches,
    }


def _predictions_json(found: Predictions) -> dict[str, Any]:
    return {
        "total": found.total,
        "changed": found.changed,
        "labelled": found.labelled,
        "accuracy_before": found.right_before / found.labelled if found.labelled else None,
        "accuracy_after": found.right_after / found.labelled if found.labelled else None,
    }


def _memory_json(found: Activations) -> dict[str, Any]:
    def rows(saved: Sequence[Saved]) -> list[dict[str, Any]]:
        return [
            {
                "name": row.name,
                "type": row.type,
                "layers": row.layers,
                "tensors": row.tensors,
                "bytes": row.nbytes,
                "input_bytes": row.input_bytes,
                "operations": list(row.operations),
            }
            for row in saved
        ]

    return {"bytes": found.nbytes, "layers": rows(found.by_layer), "types": rows(found.by_type)}
