"""`ckpttool.load_into`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ckpttool._base.notes import Note, warn_about
from ckpttool._base.text import listed
from ckpttool._diff import compare
from ckpttool._diff.changes import Diff, MismatchError
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._ops.pipeline import Source, normalize, open_source
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import Plan, Target
from ckpttool._weights.wrappers.detect import unwrap

if TYPE_CHECKING:
    from torch import nn


def load_into(
    model: "nn.Module",
    source: Source,
    *,
    select: str | None = None,
    rename: Mapping[str, str] | None = None,
    exclude: Iterable[str] = (),
    strict: bool = True,
) -> Diff:
    """Load a checkpoint into a model, however either is wrapped, or leave the model as it was.

    >>> ckpttool.load_into(model, "swa_model.pth")
    >>> ckpttool.load_into(model, "imagenet.pth", exclude=["classifier.6.*"])

    Args:
        model: Any module on any device, wrapped or compiled too.
        source: A file, a folder of shards, or a mapping in memory, which is never changed.
        select: The slash path of the weights, where several sets fit the model.
        rename: OLD to NEW: whole leading segments, or ``"re:PATTERN"``. The first match wins.
        exclude: Globs of keys to leave out, of the source and of the model alike.
        strict: If false, load what fits and return the rest as changes.

    Returns:
        What was done on the way (``notes``), and what did not fit (``changes``).

    Raises:
        MismatchError: The weights do not fit; without `strict`, none of them does.
        CheckpointError: The source is damaged or ambiguous, or loading would corrupt a value.
        FileNotFoundError: There is no such file.
    """
    rules = KeyRules.from_arguments(select, rename, exclude)
    with open_source(source, rules) as checkpoint:
        _, diff = load_checkpoint(model, checkpoint, rules, strict=strict)
    warn_about(diff.notes)
    return diff


def load_checkpoint(
    model: "nn.Module", checkpoint: Checkpoint, rules: KeyRules, *, strict: bool = True
) -> tuple[Plan, Diff]:
    """`load_into` for a checkpoint that is open. The plan is what `fix --model` would write."""
    from ckpttool._torch import loading, targets

    loading.check_model(model)
    plan = _without_absent_counters(
        normalize(checkpoint, rules, targets.target_of(model, "the model"))
    )
    diff = compare.compare_with_target(plan, checkpoint.name, rehearse_all=False)
    unfit = {change.key for change in diff.changes if change.kind != "dtype"}
    entries = {key: value for key, value in plan.weights.entries.items() if key not in unfit}
    if any(cause.code == "tie-conflict" for cause in diff._details.causes):
        message = f"{checkpoint.name} has different values for one tied parameter"
        raise MismatchError(message, diff=diff, code="tie-conflict")
    if strict and unfit:
        hint = "any flags below work as rename= and exclude=; strict=False loads what fits"
        raise MismatchError(f"{checkpoint.name} does not fit the model", diff=diff, hint=hint)
    if unfit and entries.keys() <= _target(plan).counters:  # a counter fits any BatchNorm
        raise MismatchError(f"nothing in {checkpoint.name} fits the model", diff=diff)
    missing, unexpected = loading.copy_into(
        model, dataclasses.replace(plan.weights, entries=entries)
    )
    wanted = _target(plan).weights.entries
    if strict and (surprises := [*(key for key in missing if key in wanted), *unexpected]):
        raise loading.partly_loaded(f"it did not accept {listed(surprises)}")
    trained = wanted.keys() - _target(plan).counters
    if 2 * len(left := trained & unfit) > len(trained):
        message = (
            f"only {len(trained) - len(left):,} of the model's {len(trained):,} keys were loaded; "
            "the others keep the values that they had"
        )
        hint = "print the result for the causes; exclude= what is meant to stay as it is"
        note = Note("mostly-unloaded", message, "warning", hint)
        diff = dataclasses.replace(diff, notes=[*diff.notes, note])
    return plan, diff


def _target(plan: Plan) -> Target:
    assert plan.target is not None
    return plan.target


def _without_absent_counters(plan: Plan) -> Plan:
    """An AveragedModel is a wrapper too: plain weights load into it, and its counter stays."""
    target = _target(plan)
    absent = set(unwrap(target.weights, everywhere=True).counters) - plan.weights.entries.keys()
    if not absent:
        return plan
    entries = {key: value for key, value in target.weights.entries.items() if key not in absent}
    target = dataclasses.replace(
        target, weights=dataclasses.replace(target.weights, entries=entries)
    )
    message = (
        "the model's n_averaged stays as it is; at 0, update_parameters overwrites these weights"
    )
    return dataclasses.replace(
        plan, target=target, notes=[*plan.notes, Note("counter-kept", message)]
    )
