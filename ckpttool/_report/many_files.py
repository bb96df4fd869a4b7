"""The report of `fix` on many files."""

import gc
from collections.abc import Iterable
from typing import Any

from ckpttool._base.errors import CheckpointError, restated
from ckpttool._base.notes import Note, lines_of
from ckpttool._base.options import on_command_line
from ckpttool._base.text import counted, listed, wrapped
from ckpttool._ops.writing import Written
from ckpttool._report.report import Report, error_json, notes_json
from ckpttool._report.written import output_line, written_report

_MOST_ALIKE = 2  # errors of one code that are told in full; each file has its line anyway


def many_files_report(
    outcomes: Iterable[tuple[str, Written | CheckpointError]], folder: str, *, as_json: bool
) -> Report:
    """It keeps only what it will print of each outcome, so that memory does not grow with them."""
    files: list[dict[str, Any]] = []
    text: list[str] = []
    errors: list[CheckpointError] = []
    failed: list[str] = []
    misfits: list[str] = []
    alike: dict[tuple[str, str], tuple[Note, list[str]]] = {}
    verb, count = "wrote", 0
    for path, done in outcomes:
        count += 1
        if isinstance(done, CheckpointError):
            failed.append(path)
            named = path in on_command_line(done._phrases[0])
            if sum(error.code == done.code for error in errors) < _MOST_ALIKE:
                errors.append(restated(done, "{}" if named else f"{_escaped(path)}: {{}}"))
            empty: dict[str, Any] = {"output": None, "clean": False, "weights": [], "diff": None}
            files.append(
                {"input": path, **empty, "ok": False, "error": error_json(done), "notes": []}
            )
            text.append(f"failed: {path} ({done.code})")
            continue
        own = written_report(path, done, say_clean=True)
        if as_json:
            files.append(
                {**own.result(), "ok": own.ok, "error": None, "notes": notes_json(own.notes)}
            )
        for note in done.notes:
            alike.setdefault((note.code, note.message), (note, []))[1].append(path)
        if done.output:
            verb = "wrote" if done.output.written else "would write"
            text.append(output_line(done.output, sum(len(p.weights.entries) for p in done.plans)))
        else:  # the causes are most likely the same for all
            text += _misfit_lines(done, in_full=not misfits)
            misfits.append(path)
        gc.collect(0)  # the command line has switched the collector off
    written = count - len(failed) - len(misfits)
    if failed:
        message = f"{len(failed):,} of {counted(count, 'file')} failed: {listed(failed)}"
        errors.append(CheckpointError(message, code="some-failed"))
    notes = [note.about(_which(paths, count)) for note, paths in alike.values()]
    summary = f"{verb} {written:,} of {counted(count, 'file')} to {folder}"
    summary += f"; {len(misfits):,} did not fit" * bool(misfits)
    summary += f"; {len(failed):,} failed" * bool(failed)
    return Report(
        ok=not failed and not misfits,
        notes=notes,
        errors=errors,
        lines=lambda: [*text, *lines_of(notes), *wrapped(summary)],
        result=lambda: {"files": files},
    )


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _misfit_lines(done: Written, *, in_full: bool) -> list[str]:
    from ckpttool._diff import report

    assert done.findings
    return report.lines(done.findings) if in_full else wrapped(report.verdict(done.findings))


def _which(paths: list[str], count: int) -> str:
    return "every file" if len(paths) == count > 1 else listed(paths, 2)
