"""An average as text and as JSON."""

from collections.abc import Sequence

from ckpttool._base.keys import folded
from ckpttool._base.notes import Note, lines_of
from ckpttool._base.text import counted, listed, wrapped
from ckpttool._ops.average import Averaged
from ckpttool._report.report import Report
from ckpttool._report.written import output_json, output_line
from ckpttool._weights.doubts import update_bn_hint


def average_report(files: Sequence[str], done: Averaged) -> Report:
    next_steps = []
    if done.has_batchnorm:
        hint = update_bn_hint(done.output.path)
        next_steps.append(Note("bn-stale", "averaged weights need new BatchNorm statistics", hint))

    def lines() -> list[str]:
        summary = f"averaged {counted(done.averaged, 'tensor')} over {len(files)} inputs"
        if done.copied:
            summary += f"; took {listed(folded(done.copied), 2)} from {done.copied_from}"
        written = output_line(done.output, done.averaged + len(done.copied))
        return [*lines_of(done.notes), *wrapped(summary), written, *lines_of(next_steps)]

    return Report(
        ok=True,
        notes=[*done.notes, *next_steps],
        lines=lines,
        result=lambda: {
            "inputs": list(files),
            "weights": list(done.weights),
            "output": output_json(done.output),
            "averaged": done.averaged,
            "copied": list(done.copied),
        },
    )
