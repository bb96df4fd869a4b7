"""Reporting a written file, for the commands that write one."""

from typing import TYPE_CHECKING, Any

from ckpttool._base.keys import folded
from ckpttool._base.notes import lines_of
from ckpttool._base.options import Option, spelt
from ckpttool._base.text import byte_size, counted, listed, wrapped
from ckpttool._io.output import Output
from ckpttool._ops.writing import Written
from ckpttool._report.report import Report
from ckpttool._weights.plan import TOP, Plan

if TYPE_CHECKING:
    from ckpttool._fit.target import Target

_LOADERS = {"torch-zip": "torch.load", "safetensors": "safetensors.torch.load_file"}


def written_report(path: str, done: Written, *, say_clean: bool) -> Report:
    if done.findings:  # without a target, the diff engine is not needed
        from ckpttool._diff import report
        from ckpttool._report.findings import diff_json

    def lines() -> list[str]:
        text = lines_of(done.notes) + (report.lines(done.findings) if done.findings else [])
        if done.output is None:
            has_recipe = any(note.code == "recipe-saved" for note in done.notes)
            return [*text, "no weights were written" if has_recipe else "nothing was written"]
        if say_clean and done.is_clean:
            text.insert(0, f"{path} is clean: its keys needed no change")
        text.append(output_line(done.output, sum(len(plan.weights.entries) for plan in done.plans)))
        return text + (loading_lines(done.target, _call(done, done.output)) if done.target else [])

    return Report(
        ok=done.output is not None,
        notes=done.notes,
        lines=lines,
        result=lambda: {
            "input": path,
            "output": output_json(done.output),
            "clean": done.is_clean,
            "weights": [_plan_json(plan) for plan in done.plans],
            "diff": diff_json(done.findings) if done.findings else None,
        },
    )


def _call(done: Written, output: Output) -> str:
    """The Python that loads what was written. Only a plain file of weights needs no ckpttool."""
    load = _LOADERS.get(output.format)
    if load and not output.shards and done.fitted_at is None:
        return f"model.load_state_dict({load}({output.path!r}), strict=False)"
    options = [Option("select", (path,)) for path in [done.fitted_at] if path and path != TOP]
    allowed = dict.fromkeys(note.code for note in done.notes if note.is_refusal)
    options += (Option("allow", (code,)) for code in allowed)
    arguments = filter(None, ["model", repr(output.path), spelt(options), "strict=False"])
    return f"ckpttool.load_into({', '.join(arguments)})"


def output_line(output: Output, keys: int) -> str:
    shards = f" in {counted(len(output.shards), 'shard')}" if output.shards else ""
    verb = "wrote" if output.written else "would write"
    return f"{verb} {output.path} ({counted(keys, 'key')}, {byte_size(output.data_bytes)}{shards})"


def loading_lines(target: "Target", call: str) -> list[str]:
    """What becomes of the target's excluded keys, and the `call` that loads the rest."""
    if not target.excluded:
        return []
    tied = [key for key in target.excluded if key in target.followers]
    own = [key for key in target.excluded if key not in target.followers]
    fates = (own, "keep the model's own values"), (tied, "be loaded all the same, through a tie")
    said = [f"{listed(folded(keys))} will {fate}" for keys, fate in fates if keys]
    return [*wrapped("; ".join([*said, "load with"])), f"  {call}"]


def output_json(output: Output | None) -> dict[str, Any] | None:
    if output is None:
        return None
    return {
        "path": output.path,
        "format": output.format,
        "written": output.written,
        "data_bytes": output.data_bytes,
        "shards": list(output.shards),
    }


def _plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "path": plan.selected,
        "keys": len(plan.weights.entries),
        "wrappers": list(plan.wrappers),
        "edits": [
            {"from": key, "to": fate.destination, "reasons": list(fate.reasons)}
            for key, fate in plan.fates().items()
        ],
        "steps": [{"step": step.name, **step.saved()} for step in plan.steps],
        "left_behind": list(plan.left_behind),
    }
