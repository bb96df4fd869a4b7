"""Proving a recipe: the models run as they are, with the real weights, on two inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._base.options import phrase
from ckpttool._base.text import counted
from ckpttool._port.compare.comparing import (
    accepting,
    compare_models,
    input_notes,
    pairing_notes,
)
from ckpttool._port.finding import Pair
from ckpttool._port.outputs import (
    Outputs,
    coarsest,
    default_tolerance,
    outputs_of,
    paired,
)
from ckpttool._port.recipe.composing import Composed
from ckpttool._port.result import NotPorted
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
    """With the strides of the new model's own tensor, on which its `view` calls may rely."""
    value = value.to(own.device, own.dtype)
    return value if value.stride() == own.stride() else torch.empty_like(own).copy_(value)


class Proof(NamedTuple):
    max_abs: float
    relative: float
    tolerance: float
    notes: list[Note]


def prove(
    pair: Pair,
    composed: Composed,
    values: Mapping[str, Any],
    wanted: Outputs,
    other: tuple[Any, Outputs] | None,
    tolerance: float | None,
    is_sensitive: bool,
) -> Proof:
    """Run the new model as it is, with the recipe's weights, on the input and on another."""
    gaps = []
    with pair.new_weights.replaced(values):
        for batch, outputs in ((pair.batch, wanted), *([other] if other else [])):
            got = outputs_of(pair.new.run(batch))
            given = (tensor.dtype for tensor in (*got.values(), *outputs.values()))
            dtype = coarsest([*pair.old.dtypes, *pair.new.dtypes, *given])
            limit = default_tolerance(dtype) if tolerance is None else tolerance
            gaps.append(paired(got, outputs))
            if not gaps[-1].relative <= limit:
                raise _apart(pair, composed, batch, limit)
    compared = {gap.b: wanted[gap.b] for gap in gaps[0].gaps}
    notes = input_notes(compared, other and other[1], limit)
    if notes and notes[0].level == "error":
        if not is_sensitive:
            raise NotPorted(notes[0].message, hint=notes[0].hint)
        message = (
            "these weights give the same outputs for any input; random ones proved the mapping"
        )
        notes = [Note("weak-evidence", message)]
    notes += pairing_notes(pair.new, pair.old, got, outputs)
    return Proof(max(g.max_abs for g in gaps), max(g.relative for g in gaps), limit, notes)


def _apart(pair: Pair, composed: Composed, batch: Any, limit: float) -> CheckpointError:
    found = compare_models(pair.new, pair.old, batch, tolerance=limit)
    where = "" if found.first is None else f", from {found.layers[found.first].place} on"
    count = len(composed.proven)
    message = (
        f"all {counted(count, 'weight')} that the input reaches were paired, but the outputs are "
        f"apart by {found.relative:.2g} (tolerance {limit:g}){where}"
    )
    hint = "look there for another activation or eps, an approximate GELU, or another constant"
    if found.relative < 0.1:
        hint = phrase("{}; if that is as meant, {} accepts it", hint, accepting(found.relative))
    return NotPorted(message, hint=hint, layer=found.first_layer, matched=count, total=count)
