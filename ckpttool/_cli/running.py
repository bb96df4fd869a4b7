"""What surrounds every command: `--json`, `--quiet`, the progress bar and a stdout of its own."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import click

from ckpttool._base.options import Asked, Option, asked, words
from ckpttool._base.progress import Progress
from ckpttool._base.text import shell_line
from ckpttool._cli import streams
from ckpttool._cli.printing import COULD_NOT_RUN, DONE, FAILED, show
from ckpttool._report.report import Report


def reporting(function: Callable[..., Report]) -> Callable[..., int]:
    """The innermost decorator of a command. The function also receives `progress`."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")
    @click.option("--quiet", is_flag=True, help="Print only errors; the exit code tells the rest.")
    @functools.wraps(function)
    def run(*, as_json: bool, quiet: bool, **options: Any) -> int:
        bar = _Bar()
        watched = sys.stderr.isatty() and not quiet
        context = click.get_current_context()
        asked.set(_asked(context, options))
        streams.reserve_stdout()
        with contextlib.closing(bar):
            report = function(progress=bar if watched else Progress(), **options)
        show(report, context.command.name or "", as_json=as_json, quiet=quiet)
        return COULD_NOT_RUN if report.errors else DONE if report.ok else FAILED

    return run


def _asked(context: click.Context, given: Mapping[str, Any]) -> Asked:
    """What hints may repeat of the options that were `given`."""

    def repeated(name: str) -> list[Option]:
        return given[name].options(name) if given.get(name) else []

    model, data = repeated("model"), repeated("data") * (context.command.name == "validate")
    files = given.get("files") or [given.get("file") or given.get("a")]
    fix = ""
    if files[0] and not files[1:] and given.get("b") is None and "from" not in given:
        same = given["rules"].options() if "rules" in given else []
        same += [Option(name, (given[name],)) for name in ("select", "like") if given.get(name)]
        same += [Option("keep_container", ())] * given.get("keep_container", False)
        if context.command.name == "fix":
            outputs = ("output", "output_dir")
            same += [Option(name, (given[name],)) for name in outputs if given.get(name)]
        fix = shell_line([files[0], *words([*model, *same])])
    flags = {name for option in context.command.params for name in option.opts}
    return Asked(flags, shell_line(words(model)), shell_line(words(data)), fix)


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
