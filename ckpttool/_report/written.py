"""Reporting a written file, for the commands that write one."""

from ckpttool._base.keys import folded
from ckpttool._base.notes import lines_of
from ckpttool._base.text import byte_size, counted, listed, wrapped
from ckpttool._cli.printing import Report
from ckpttool._diff import report
from ckpttool._io.output import Output
from ckpttool._ops.fix import Fixed
from ckpttool._report.json_fields import diff_json, output_json, plan_json
from ckpttool._weights.state_dict import Plan


def output_line(output: Output, keys: int) -> str:
    shards = f" in {counted(len(output.shards), 'shard')}" if output.shards else ""
    verb = "wrote" if output.written else "would write"
    return f"{verb} {output.path} ({counted(keys, 'key')}, {byte_size(output.data_bytes)}{shards})"


def loading_lines(plan: Plan, call: str) -> list[str]:
    """What becomes of the target's excluded keys, and the `call` that loads the rest."""
    if plan.target is None or not plan.target.excluded:
        return []
    tied = [key for key in plan.target.excluded if key in plan.target.followers]
    own = [key for key in plan.target.excluded if key not in plan.target.followers]
    fates = (own, "keep the model's own values"), (tied, "be loaded all the same, through a tie")
    said = [f"{listed(folded(keys))} will {fate}" for keys, fate in fates if keys]
    return [*wrapped("; ".join([*said, "load with"])), f"  {call}"]


def _stock_call(output: Output) -> str:
    load = "torch.load" if output.format == "torch-zip" else "safetensors.torch.load_file"
    return f"model.load_state_dict({load}({output.path!r}), strict=False)"


def fixed_outcome(path: str, fixed: Fixed, *, say_clean: bool) -> Report:
    def lines() -> list[str]:
        text = lines_of(fixed.notes)
        if fixed.diff is not None:
            text += report.lines(fixed.diff)
        if fixed.output is None:
            return [*text, "nothing was written"]
        if say_clean and fixed.is_clean:
            text.insert(0, f"{path} is clean: its keys needed no change")
        keys = sum(len(plan.weights.entries) for plan in fixed.plans)
        return [
            *text,
            output_line(fixed.output, keys),
            *loading_lines(fixed.plans[0], _stock_call(fixed.output)),
        ]

    return Report(
        ok=fixed.output is not None,
        notes=fixed.notes,
        lines=lines,
        result=lambda: {
            "input": path,
            "output": output_json(fixed.output),
            "clean": fixed.is_clean,
            "weights": [plan_json(plan) for plan in fixed.plans],
            "diff": None if fixed.diff is None else diff_json(fixed.diff),
        },
    )
