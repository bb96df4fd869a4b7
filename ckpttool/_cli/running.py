"""What surrounds every command: `--json`, `--quiet`, the progress bar and a stdout of its own."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import click

from ckpttool._base.notes import Note, lines_of
from ckpttool._base.progress import Progress
from ckpttool._cli import streams
from ckpttool._cli.printing import DONE, FAILED, show
from ckpttool._report.report import Report

_REMARKS = "ckpttool.remarks"


def reporting(function: Callable[..., Report]) -> Callable[..., int]:
    """The innermost decorator of a command. The function also receives `progress`."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")
    @click.option("--quiet", is_flag=True, help="Print only errors; the exit code tells the rest.")
    @functools.wraps(function)
    def run(*, as_json: bool, quiet: bool, **options: Any) -> int:
        bar = _Bar()
        watched = sys.stderr.isatty() and not quiet
        streams.reserve_stdout()
        with contextlib.closing(bar):
            report = function(progress=bar if watched else Progress(), **options)
        context = click.get_current_context()
        report = _opening_with(remarks(), report)
        show(report, context.command.name or "", as_json=as_json, quiet=quiet)
        return DONE if report.ok else FAILED

    return run


def remark(note: Note) -> None:
    """Have the report open with this note about the arguments."""
    click.get_current_context().meta.setdefault(_REMARKS, []).append(note)


def remarks() -> list[Note]:
    return list(click.get_current_context().meta.get(_REMARKS, []))


def _opening_with(notes: list[Note], report: Report) -> Report:
    return report._replace(
        notes=[*notes, *report.notes], lines=lambda: [*lines_of(notes), *report.lines()]
    )


class _Bar(Progress):
    """Appears only once a stage has lasted long enough to need it."""

    def __init__(self) -> None:
        self._bar: Any = None

    def start(self, label: str, total: int | None, unit: str = "B") -> None:
        from tqdm import tqdm

        self.close()
        scale = unit == "B"
        self._bar = tqdm(
            desc=label,
            total=total,
            unit=unit,
            unit_scale=scale,
            unit_divisor=1024,
            delay=0.5,
            leave=False,
        )

    def advance(self, amount: int) -> None:
        if self._bar is not None:
            self._bar.update(amount)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
