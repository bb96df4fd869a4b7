"""Proving a recipe: the models run as they are, with the real weights, on two inputs."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._compare.comparing import accepting, compare_models, order_notes, unpaired_notes
from ckpttool._port.finding import Case, Mapped, Pair
from ckpttool._port.result import NotPorted
from ckpttool._run.inputs.made_up import on_other_inputs
from ckpttool._run.verdict.judging import Side, judge
from ckpttool._run.verdict.outputs import Outputs, outputs_of
from ckpttool._run.verdict.records import Judged
from ckpttool._torch.materializing import state_dict_of
from ckpttool._weights.recipes.replay import Replay
from ckpttool._weights.rules import Recipe
from ckpttool._weights.state_dict import StateDict


def values_from(pair: Pair, steps: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What the recipe makes of the old weights. A tensor that is only renamed is not copied."""
    old, new = pair.old_weights, pair.new_weights
    replay = Replay(Recipe("the recipe", steps))
    replay.refuse(old.state)
    entries = replay.apply(old.state).state.entries
    known = {id(old.state.entries[key]): old.real[key] for key in old.parameters}
    made = StateDict(entries={k: v for k, v in entries.items() if id(v) not in known})
    values = {key: known.get(id(value)) for key, value in entries.items()} | state_dict_of(made)
    for key in new.real.keys() & values.keys():
        values[key] = _like(new.real[key], values[key])
    return values


def _like(own: Tensor, value: Tensor) -> Tensor:
    """Give the value the new model's own strides, on which its `view` calls may rely."""
    value = value.to(own.device, own.dtype)
    return value if value.stride() == own.stride() else torch.empty_like(own).copy_(value)


class Proof(NamedTuple):
    judged: Judged  # on the input with the largest gap
    notes: list[Note]
    doubts: list[Note]  # about which output is which


def prove(
    pair: Pair,
    mapped: Mapped,
    values: Mapping[str, Any],
    cases: Sequence[Case],
    tolerance: float | None,
) -> Proof:
    """Run the new model as it is, with the recipe's weights, on each input."""
    verdicts = []
    with pair.new_weights.replaced(values):
        for batch, wanted in cases:
            known = (one.outputs for _, one in cases if one is not wanted)
            alike = [one for one in known if _shapes(one) == _shapes(wanted.outputs)]
            more = (outputs for _, outputs in on_other_inputs(pair.old, batch))
            old = wanted._replace(others=itertools.chain(alike, more))
            new = Side.just_run(pair.new, outputs_of(pair.new.run(batch)))
            verdicts.append(judge(new, old, batch, tolerance=tolerance, same_weights=True))
            if verdicts[-1].verdict == "differs":
                raise _apart(pair, mapped, batch, tolerance)
    notes = unpaired_notes(pair.new, pair.old, new.outputs, old.outputs)
    if all(one.verdict == "inconclusive" for one in verdicts):
        doubt = verdicts[0].notes[-1]
        if doubt.code == "empty-outputs" or not mapped.is_proven_by_noise():
            raise NotPorted(doubt.phrases[0], hint=doubt.phrases[1])
        message = (
            "these weights' outputs show too little of the input; random ones proved the mapping"
        )
        notes.append(Note("proven-by-noise", message))
    worst = max(verdicts, key=lambda one: one.relative)
    return Proof(worst, notes, order_notes(new.outputs, old.outputs))


def _shapes(outputs: Outputs) -> list[torch.Size]:
    return [tensor.shape for tensor in outputs.values()]


def _apart(pair: Pair, mapped: Mapped, batch: Any, tolerance: float | None) -> CheckpointError:
    found = compare_models(pair.new, pair.old, batch, tolerance=tolerance, same_weights=True)
    where = "" if found.first is None else f", from {found.layers[found.first].place} on"
    count, judged = len(mapped.composed.proven), found.judged
    message = (
        f"all {counted(count, 'weight')} that the input reaches were paired, but the outputs are "
        f"apart by {judged.relative:.2g}{where}, {judged.bound}"
    )
    message += f"; the worst is {judged.fault}" * bool(judged.fault)
    hint: Words = (
        "look there for another activation or eps, an approximate GELU, or another constant"
    )
    if lone := [*mapped.composed.unplaced, *mapped.baked_in]:
        hint = f"only one model has {listed(folded(lone))}, which the outputs may need"
    elif judged.share < 0.1:
        hint = accepting(hint, judged)
    return NotPorted(message, hint=hint, layer=found.first_layer, matched=count, total=count)
