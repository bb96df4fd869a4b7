"""`ckpttool.load_into`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpttool._base.notes import Note, refuse_unless_allowed, withdrawn
from ckpttool._base.text import listed
from ckpttool._conventions.names import AVERAGED_COUNTER
from ckpttool._diff.result import Diff, MismatchError
from ckpttool._fit.target import Target
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._ops.goal import Goal, judged, refuse_unscaled
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import Source, open_source, prepare
from ckpttool._ops.resuming import model_of
from ckpttool._weights.lora.keys import is_adapter, sort_keys
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import TRAIN_MODE, GridSizes, KeyRules, Keys, Repair
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.values import underflow_notes
from ckpttool._weights.wrappers.detect import unwrap

if TYPE_CHECKING:
    import torch
    from torch import nn
    from typing_extensions import Unpack


@operation(warns=True)
def load_into(
    model: nn.Module,
    source: Source,
    *,
    strict: bool = True,
    auto: bool = False,
    adapt: bool = False,
    grid: GridSizes | None = None,
    device: str | int | torch.device | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    **keys: Unpack[Keys],
) -> Diff:
    """Load a checkpoint into a model, however either is wrapped, or leave the model as it was.

    >>> ckpttool.load_into(model, "swa_model.pth")
    >>> ckpttool.load_into(model, "imagenet.pth", exclude=["classifier.6.*"])
    >>> epoch = ckpttool.load_into(model, "last.pth", optimizer=optimizer).extras["epoch"]

    Args:
        model: Any module on any device, wrapped or compiled too.
        source: A path, a URL, an open binary file, or a mapping, which is never changed.
        strict: If false, load what fits and return the rest as changes.
        auto: Take every step that has one reading and loses nothing, such as renames and fusing.
        adapt: As `auto`, and also resize embeddings and inputs, and leave a new head as built.
        grid: For `adapt`, the file's and the model's grids of patches: ``"12x101:12x50"``.
        device: Where the model is to be. One on the meta device is filled there, a tensor at a
            time, in its own dtypes and with its ties.
        optimizer: One that was built from the model. Each of its parameters gets its saved state,
            and each group that is one of the saved groups gets that one's settings.
        **keys: As for `load`. ``exclude`` leaves keys out of the source and the model alike.

    Returns:
        What was done on the way (``notes``), what did not fit (``changes``), and the checkpoint's
        other data, such as its epoch (``extras``).

    Raises:
        MismatchError: The weights do not fit; without `strict`, none of them does.
        CheckpointError: The source is damaged or ambiguous, loading would corrupt a value, or
            the optimizer's state cannot be placed.
        FileNotFoundError: There is no such file.
    """
    from ckpttool._weights.resuming.container import restore_numbers

    repair = Repair.of(auto, adapt, grid)
    rules = key_rules(**keys)._replace(repair=repair, is_resuming=optimizer is not None)
    with open_source(source, rules) as checkpoint:
        if checkpoint.format == "dcp":
            restore_numbers(checkpoint.root)
        return load_checkpoint(
            model, checkpoint, rules, strict=strict, device=device, optimizer=optimizer,
            gives_extras=True,
        ).diff  # fmt: skip


class Loaded(NamedTuple):
    plan: Plan  # what `fix --model` would write
    target: Target
    diff: Diff


def load_checkpoint(
    model: nn.Module,
    checkpoint: Checkpoint,
    rules: KeyRules,
    *,
    strict: bool = True,
    device: Any = None,
    optimizer: Any = None,
    gives_extras: bool = False,
) -> Loaded:
    """`load_into` for a checkpoint that is open."""
    from ckpttool._torch import filling, loading, materializing

    place = None if device is None else materializing.usable_device(device)
    loading.check_model(model, may_be_meta=place is not None and place.type != "meta")
    goal, name = Goal.of_model(model, rules), checkpoint.name
    plan = prepare(checkpoint, rules, goal)
    # An AveragedModel is a wrapper too, so plain weights load into it.
    counters = unwrap(goal.target.weights, everywhere=True).counters
    if absent := set(counters) - plan.weights.entries.keys():
        goal = goal._replace(target=goal.target.without(absent))
    plan, target, found, *_ = judged(plan, goal, rules, name, load_follows=True)
    unfit = {change.key for change in found.changes if change.kind != "dtype"}
    if rules.repair.auto:  # a square matrix in doubt has the right shape
        unfit.update(key for c in found.causes if c.certainty == "guess" for key in c.keys)
    entries = {key: value for key, value in plan.weights.entries.items() if key not in unfit}
    if any(cause.code == "tie-conflict" for cause in found.causes):
        message = f"{name} has different values for one tied parameter"
        raise MismatchError(message, diff=found, code="tie-conflict")
    if strict and unfit:
        hint = "strict=False loads what fits, and leaves the rest of the model as it is"
        if any(cause.steps for cause in found.causes):
            hint = f"try the arguments below; {hint}"
        raise MismatchError(f"{name} does not fit the model", diff=found, hint=hint)
    if unfit and entries.keys() <= target.counters:  # a counter fits any BatchNorm
        raise MismatchError(f"nothing in {name} fits the model", diff=found)
    refuse_unscaled(plan, target)
    raised = _raised_counters(model, absent, entries)
    weights, wanted = plan.weights.but(entries=entries | raised), target.weights.entries.keys()
    notes, needed = [*found.notes], wanted - target.counters
    if is_adapter(entries):  # it goes into its own kind of model
        from ckpttool._torch.loading import scale_notes

        notes = withdrawn(notes, "adapter") + scale_notes(model, weights)
        needed -= sort_keys(wanted).of_the_base()
    refuse_unless_allowed(notes, rules.allowed)
    extras, on_extras = _extras(checkpoint, plan) if gives_extras else ({}, [])

    def check(missing: Sequence[str], unexpected: Sequence[str]) -> None:
        if strict and (surprises := [*(key for key in missing if key in wanted), *unexpected]):
            raise loading.partly_loaded(f"it did not accept {listed(surprises)}")

    with contextlib.ExitStack() as stack:
        if optimizer is not None:
            resuming = _resuming(optimizer, model, checkpoint, plan, target, unfit, rules)
            notes = [*withdrawn(notes, TRAIN_MODE, "left-behind"), *stack.enter_context(resuming)]
        if place is None:
            check(*loading.copy_into(model, weights))
        else:
            unloaded = unfit | set(target.excluded) - target.followers
            filling.fill(model, weights, place, unloaded, check)
    notes += _counter_notes(absent, raised) + _unloaded_notes(needed, unfit)
    notes += underflow_notes(entries, target.weights.entries) + on_extras
    return Loaded(plan, target, dataclasses.replace(found, notes=notes, extras=extras))


def _extras(checkpoint: Checkpoint, plan: Plan) -> tuple[dict[Any, Any], list[Note]]:
    from ckpttool._torch.materializing import state_dict_of
    from ckpttool._weights.resuming.extras import extras_of

    def build(record: Any) -> Any:
        return state_dict_of(StateDict(entries={"extra": record}))["extra"]

    return extras_of(checkpoint, plan.selected, build)


@contextlib.contextmanager
def _resuming(
    optimizer: Any,
    model: nn.Module,
    checkpoint: Checkpoint,
    plan: Plan,
    target: Target,
    unfit: Collection[str],
    rules: KeyRules,
) -> Iterator[Sequence[Note]]:
    """Give the optimizer its state, unless the block, which loads the model, raises."""
    from ckpttool._torch import materializing, resuming
    from ckpttool._torch.usercode.optimizers import described
    from ckpttool._weights.resuming.live import saved_state
    from ckpttool._weights.resuming.trained import average_notes

    resuming.check_optimizer(optimizer)
    built = described(optimizer, model)
    known = model_of(target, built)._replace(trained={key for own in built.groups for key in own})
    with saved_state(checkpoint, plan, known, unfit, verify=rules.verify) as saved:
        state = materializing.state_dict_of(saved.state)
    doubts = [] if rules.select is None else average_notes(checkpoint, plan.selected)
    with resuming.resumed(optimizer, state, model, built.groups):
        yield [*saved.notes, *doubts]


def _raised_counters(
    model: nn.Module, keys: Collection[str], entries: Collection[str]
) -> dict[str, Any]:
    """1 for each `n_averaged` of 0 whose model gets weights, or the next update replaces them."""
    from ckpttool._torch.recording import checkpoint_of

    state = model.state_dict() if keys else {}
    ones = {
        key: state[key].new_ones((), device="cpu")
        for key in keys
        if (state[key].is_meta or not state[key])
        and any(other.startswith(key.removesuffix(AVERAGED_COUNTER)) for other in entries)
    }
    return dict(checkpoint_of(ones, "the counters").root)


def _counter_notes(absent: Collection[str], raised: Collection[str]) -> list[Note]:
    if raised:
        message = "n_averaged went from 0 to 1, so update_parameters goes on from these weights"
        return [Note("counter-raised", message)]
    return [Note("counter-kept", "the model's n_averaged stays as it is")] if absent else []


def _unloaded_notes(keys: set[str], unfit: set[str]) -> list[Note]:
    if 2 * len(loaded := keys - unfit) >= len(keys):
        return []
    message = (
        f"only {len(loaded):,} of the model's {len(keys):,} keys were loaded; "
        "the others keep the values that they had"
    )
    hint = "print the result for the causes; exclude= what is meant to stay as it is"
    return [Note("mostly-unloaded", message, hint)]
