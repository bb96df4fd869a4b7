"""The `average` command: weight averaging after the fact."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.keys import folded, is_extra_state, leaf
from ckpttool._base.notes import Note
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted, listed, shell_line
from ckpttool._diff import compare, structure
from ckpttool._diff.changes import MismatchError
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.output import Destination, Output, check_destination, write_weights
from ckpttool._ops.fix import format_notes
from ckpttool._ops.pipeline import check_usable, open_source
from ckpttool._tensor.computed import Mean
from ckpttool._tensor.equality import same_value
from ckpttool._tensor.lazy import Composite, LazyTensor
from ckpttool._tensor.storage import spans
from ckpttool._tensor.tree import describe, walk
from ckpttool._tensor.views import in_storage_order, packed
from ckpttool._weights.planning import Normalizer
from ckpttool._weights.rules import KeyRules, exclude_flags
from ckpttool._weights.state_dict import Plan


@dataclass(frozen=True, slots=True, kw_only=True)
class Averaged:
    output: Output
    weights: Sequence[float]  # each input's share; they sum to 1
    averaged: int  # keys
    copied: Sequence[str]  # keys taken from the last input
    has_batchnorm: bool
    notes: Sequence[Note]


def average(
    paths: Sequence[str],
    destination: Destination,
    rules: KeyRules,
    weights: Sequence[float] | None,
    progress: Progress,
) -> Averaged:
    shares = _checked_weights(weights, len(paths))
    with ExitStack() as stack:
        inputs = [stack.enter_context(open_source(path, rules)) for path in paths]
        check_destination(destination, inputs)
        normalizer = Normalizer(rules)
        plans = [_plan(normalizer, checkpoint) for checkpoint in inputs]
        normalizer.check_rules()
        for path, plan in zip(paths, plans, strict=True):
            check_usable(plan, path)
            _refuse_mismatch((plan, plans[0]), (path, paths[0]))
        mask_notes = _check_masks(
            [plan for plan, share in zip(plans, shares, strict=True) if share]
        )
        means = _means(plans, shares)
        last = plans[-1].weights
        entries = {key: means.get(key, last.entries[key]) for key in plans[0].weights.entries}
        metadata = next((p.weights.metadata for p in reversed(plans) if p.weights.metadata), None)
        result = dataclasses.replace(last, entries=entries, metadata=metadata)
        output = write_weights(result, destination, inputs, progress)
    notes = _input_notes(paths, plans) + _not_finite_notes(means) + format_notes(result, output)
    notes += mask_notes + _spectral_norm_notes(means)
    return Averaged(
        output=output,
        weights=[share / sum(shares) for share in shares],
        averaged=len(means),
        copied=[key for key in entries if key not in means],
        has_batchnorm=any(key.endswith("running_mean") for key in entries),
        notes=notes,
    )


def _checked_weights(weights: Sequence[float] | None, count: int) -> list[float]:
    if count < 2:
        raise bad_argument("averaging needs at least two inputs", "`ckpttool convert` takes one")
    if weights is None:
        return [1.0] * count
    if len(weights) != count:
        message = f"--weights has {counted(len(weights), 'number')} for {count} inputs"
        raise bad_argument(message, "give one number for each input")
    if not all(weight >= 0 for weight in weights) or not 0 < sum(weights) < math.inf:
        raise bad_argument("--weights must be finite, not negative, and not all zero")
    # Scaling by a power of two changes no digit, and keeps the products in range.
    return [math.ldexp(weight, 1 - math.frexp(max(weights))[1]) for weight in weights]


def _plan(normalizer: Normalizer, checkpoint: Checkpoint) -> Plan:
    try:
        return normalizer.plan(checkpoint)
    except CheckpointError as error:
        if error.code != "no-such-path":
            raise
        hint = "--select applies to every input; where they differ, `ckpttool fix` each one first"
        raise CheckpointError(error.args[0], code=error.code, hint=hint) from None


def _refuse_mismatch(plans: tuple[Plan, Plan], names: tuple[str, str]) -> None:
    if not structure.changes_between(*(plan.weights.entries for plan in plans), loading=True):
        return
    diff = compare.compare_plans(plans, names, None)
    hint = "inputs need the same keys, shapes and dtypes; `ckpttool convert --dtype` casts one"
    causes = diff._details.causes
    if renames := [word for cause in causes if "--rename" in cause.flags for word in cause.flags]:
        # Here a rename would apply to every input, and move the other side's keys too.
        hint = f"rename one input first: {shell_line(['ckpttool', 'fix', names[0], *renames])}"
        causes = [dataclasses.replace(cause, flags=()) for cause in causes]
    details = dataclasses.replace(diff._details, causes=causes)
    diff = dataclasses.replace(diff, ok=False, _details=details)
    raise MismatchError(f"{names[0]} does not match {names[1]}", diff=diff, hint=hint)


def _means(plans: Sequence[Plan], shares: Sequence[float]) -> dict[str, LazyTensor]:
    means, tied = {}, dict[Hashable, LazyTensor]()
    for key, first in plans[0].weights.entries.items():
        values = [plan.weights.entries[key] for plan in plans]
        if is_extra_state(key):
            continue
        if isinstance(first, LazyTensor) and first.dtype.kind in ("float", "complex"):
            mean = Mean([packed(value) for value in values], first.dtype, shares)
            views = tuple(value.view for value in values)
            means[key] = tied.setdefault(views, LazyTensor.dense(first.dtype, first.shape, mean))
        elif _holds_weights(first) and not all(same_value(first, value) for value in values[1:]):
            raise CheckpointError(
                f"{key} ({describe(first)}) differs between the inputs, and cannot be averaged",
                code="unsupported-value",
                hint="average before quantizing or sparsifying, or leave it out with "
                + exclude_flags([key], plans[0].weights.entries),
            )
    return means


def _check_masks(plans: Sequence[Plan]) -> list[Note]:
    """Refuse floating masks that differ, since a mean of 0 and 1 is no mask; warn of the others."""
    first = plans[0].weights.entries
    masks = {
        key: [plan.weights.entries[key] for plan in plans]
        for key, value in first.items()
        if isinstance(value, LazyTensor) and "mask" in leaf(key) and value.dtype.kind != "opaque"
    }
    differing = [
        key
        for key, values in masks.items()
        if not all(same_value(values[0], other) for other in values[1:])
        and all(map(_is_zeros_and_ones, values))  # unlike a learnt `mask_token`
    ]
    if not differing:
        return []
    message = f"the inputs were pruned or masked differently, in {listed(folded(differing), 3)}"
    hint = "fold each input's masks in first (torch.nn.utils.prune.remove), and prune the average"
    if any(first[key].dtype.kind in ("float", "complex") for key in differing):
        raise CheckpointError(message, code="masks-differ", hint=hint)
    return [Note("masks-differ", f"{message}; the last input's are taken", "warning", hint)]


def _is_zeros_and_ones(tensor: LazyTensor) -> bool:
    from ckpttool._tensor.blocks import numbers

    storage = packed(*in_storage_order(tensor))
    blocks = (numbers.values(storage.read(*span), tensor.dtype) for span in spans(storage.nbytes))
    return all(((block == 0) | (block == 1)).all() for block in blocks)


def _spectral_norm_notes(means: Mapping[str, LazyTensor]) -> list[Note]:
    """Its vectors belong to one matrix, as BatchNorm's statistics belong to one set of weights."""
    keys = [k for k in means if k.endswith("._u") or f"{k.removesuffix('_u')}_orig" in means]
    if not (keys := [key for key in keys if key.endswith("_u")]):
        return []
    message = (
        f"spectral norm's vectors were averaged too, and no longer fit: {listed(folded(keys), 2)}"
    )
    hint = "run some batches in training mode, which finds them again, before using the model"
    return [Note("spectral-norm-stale", message, "warning", hint)]


def _holds_weights(value: Any) -> bool:
    """Unlike a counter, these would be wrong to take from the last input alone."""
    return any(
        isinstance(item, Composite)
        or (isinstance(item, LazyTensor) and item.dtype.kind == "opaque")
        for item in walk(value)
    )


def _not_finite_notes(means: Mapping[str, LazyTensor]) -> list[Note]:
    """Call once the means have been written, since reading them is what finds out."""
    keys = [k for k, v in means.items() if isinstance(v.storage, Mean) and not v.storage.is_finite]
    if not keys:
        return []
    message = f"NaN or infinity from an input is in the average of {listed(folded(keys), 3)}"
    return [Note("not-finite", message, "warning", "`ckpttool inspect --stats` finds that input")]


def _input_notes(paths: Sequence[str], plans: Sequence[Plan]) -> list[Note]:
    """Each note once, with the inputs that it is about."""
    about: dict[Note, list[str]] = {}
    for path, plan in zip(paths, plans, strict=True):
        for note in plan.notes:
            if note.code != "bn-unknown":  # the result needs update_bn in any case
                about.setdefault(note, []).append(path)
    return [note.about(listed(who, 2)) for note, who in about.items()]
