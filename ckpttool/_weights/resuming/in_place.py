"""Putting new values where a set of weights lies, so that the file can replace the old one."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import command, phrase
from ckpttool._base.keys import folded
from ckpttool._base.options import Option
from ckpttool._base.text import listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import Instance, same_value, walk
from ckpttool._weights.finding import select
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import KeyRules


def refuse_changed_keys(rules: KeyRules) -> None:
    """A kept container has its own keys, so options that change them would do nothing."""
    changes = rules.renames, rules.excludes, rules.recipe, rules.fold, rules.adapters
    if any(changes) or rules.dequantize or rules.repair.auto:
        line = command("fix", options=[Option("keep_container")])
        message = phrase("{keep_container} keeps the keys as they are stored, and changes none")
        raise bad_argument(message, phrase("change them first, with `{}`", line))


def put_in_place(
    checkpoint: Checkpoint, plan: Plan, values: Mapping[str, Any], *, may_be_partial: bool
) -> None:
    """Edit the checkpoint's tree: the tensor that `plan` has under each key gets that key's value.

    Tensors are found by identity, so the keys' wrappers and prefixes stay as they are stored.
    A set that `may_be_partial`, as an EMA without buffers, takes what it has a place for.
    """
    old = plan.weights.entries
    changed = [key for key, value in values.items() if value is not old.get(key)]
    changed = [key for key in changed if getattr(values[key], "numel", 1)]
    plain = [key for key in changed if type(old.get(key)) is type(values[key]) is LazyTensor]
    new: dict[Hashable, LazyTensor] = {old[key].view: values[key] for key in plain}
    _, holder, _ = select.follow(checkpoint.root, plan.selected)
    placed: set[Hashable] = set()
    for table in list(walk(holder)):
        places = enumerate(table) if isinstance(table, list) else ()
        for place, value in list(table.items() if isinstance(table, dict) else places):
            if isinstance(value, LazyTensor) and value.view in new:
                table[place] = _like(value, new[value.view])
                placed.add(value.view)

    def now_at(key: str) -> Any:
        view = getattr(old.get(key), "view", None)
        return new[view] if view in placed else old.get(key)

    pairs = ((key, now_at(key), values[key]) for key in changed)
    homeless = [key for key, now, meant in pairs if now is not meant and not same_value(now, meant)]
    if homeless and not may_be_partial:
        raise CheckpointError(
            f"{plan.selected} in {checkpoint.name} has no place for {listed(folded(homeless), 3)}",
            code="unsupported-value",
            hint=phrase("leave {keep_container} out, to write the weights alone"),
        )


def _like(old: LazyTensor, new: LazyTensor) -> LazyTensor:
    """The new values, saved as the old ones were: on their device, and as a Parameter if so."""
    call = old.pickled_as
    if isinstance(call, Instance):
        inner = (_like(one, new) if isinstance(one, LazyTensor) else one for one in call.arguments)
        is_parameter = any(isinstance(one, LazyTensor) for one in call.arguments)
        call = dataclasses.replace(call, arguments=tuple(inner)) if is_parameter else None
    return dataclasses.replace(
        new, location=old.location, requires_grad=old.requires_grad, pickled_as=call
    )
