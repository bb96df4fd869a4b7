"""Searching for a mapping and proving it, on inputs that can settle it."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, either, phrase, spelt
from ckpttool._base.keys import GlobSet, folded, globs_for
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted, listed
from ckpttool._compare.comparing import accepting, compare_models, order_notes, unpaired_notes
from ckpttool._port.finding import Case, Mapped, Pair, find_mapping
from ckpttool._port.recipe.composing import Composed
from ckpttool._port.result import NotPorted
from ckpttool._run.inputs.batches import HOST, copied, needed_by
from ckpttool._run.inputs.made_up import changed, on_other_inputs, tensors_of
from ckpttool._run.passes.failures import may_fail
from ckpttool._run.passes.runner import Runner
from ckpttool._run.verdict.judging import Side, judge
from ckpttool._run.verdict.outputs import Outputs, outputs_of
from ckpttool._run.verdict.records import Judged
from ckpttool._torch.materializing import state_dict_of
from ckpttool._weights.recipes.replay import Replay
from ckpttool._weights.rules import Recipe
from ckpttool._weights.state_dict import StateDict

# Inputs of other shapes, for a mapping that the user's input leaves open.
#
# A square image lets the tables for height and width swap, and a single token lets q and k.

Sizes = Mapping[tuple[int, int], int]  # a new size for each axis and old size
# From a size, and the count of later axes that have it too: halved, doubled, or a little shorter.
_OTHER_SIZES: tuple[Callable[[int, int], int], ...] = (
    operator.rshift,
    lambda size, later: size * (later + 1),
    operator.sub,
)


def what_is_needed(batch: Any, *, is_idle: bool) -> str | None:
    """Describe an input that would settle what this one cannot. None if this one is general."""
    if is_idle:
        return "an input with more than one position"
    if _equal_axes(batch):
        return "an input whose axes all have other lengths, such as an image that is not square"
    tensors = tensors_of(batch)
    has_twins = any(
        a.shape == b.shape and torch.equal(a.double(), b.double())
        for n, a in enumerate(tensors)
        for b in tensors[:n]
    )
    if has_twins or any(bool((one == one.flatten()[0]).all()) for one in tensors):
        return "an input in which no tensor is constant or equal to another"
    return None


def reshaped(batch: Any, *, first_axis: int = 0) -> Iterator[Any]:
    """Yield the batch in other shapes: equal axes made unequal, then axes of length 1 repeated."""
    equal = _equal_axes(batch)
    spatial = {(axis, old): later for (axis, old), later in equal.items() if axis > 1}
    for chosen in filter(None, (equal, spatial if spatial != equal else None)):
        if lone := {(axis, 1): 3 + later for (axis, old), later in chosen.items() if old == 1}:
            yield _resized(batch, {(max(lone)[0] + 1, 1): 3, **lone})
        for size in _OTHER_SIZES:
            sizes = {(axis, old): size(old, later) for (axis, old), later in chosen.items()}
            if min(sizes.values()) > 1:
                yield _resized(batch, sizes)
    axes = {axis for one in tensors_of(batch) for axis, size in enumerate(one.shape) if size == 1}
    for axis in sorted(axes, key=lambda axis: axis or torch.inf):  # the first is mostly the batch
        yield from [_resized(batch, {(axis, 1): 3})] * (axis >= first_axis)


def _equal_axes(batch: Any) -> dict[tuple[int, int], int]:
    """Count, for each axis after the batch's, the later axes that have the same size."""
    found = {}
    for tensor in tensors_of(batch):
        for axis, size in list(enumerate(tensor.shape))[1:]:
            if later := tensor.shape[axis + 1 :].count(size):
                found[axis, size] = later
    return found


def _resized(batch: Any, sizes: Sizes) -> Any:
    def resized(tensor: Tensor) -> Tensor:
        for axis, old in enumerate(tensor.shape):
            places = torch.arange(sizes.get((axis, old), old), device=tensor.device)
            tensor = tensor.index_select(axis, places % old)
        return tensor

    return changed(batch, {id(tensor): resized(tensor) for tensor in tensors_of(batch)})


# Proving a recipe: the models run as they are, with the real weights, on two inputs.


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
                raise _apart(pair, mapped.composed, batch, tolerance)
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


def _apart(pair: Pair, composed: Composed, batch: Any, tolerance: float | None) -> CheckpointError:
    found = compare_models(pair.new, pair.old, batch, tolerance=tolerance, same_weights=True)
    where = "" if found.first is None else f", from {found.layers[found.first].place} on"
    count, judged = len(composed.proven), found.judged
    message = (
        f"all {counted(count, 'weight')} that the input reaches were paired, but the outputs are "
        f"apart by {judged.relative:.2g}{where}, {judged.bound}"
    )
    message += f"; the worst is {judged.fault}" * bool(judged.fault)
    hint: Words = (
        "look there for another activation or eps, an approximate GELU, or another constant"
    )
    hint = accepting(hint, judged) if judged.share < 0.1 else hint
    return NotPorted(message, hint=hint, layer=found.first_layer, matched=count, total=count)


# Choosing the inputs on which a mapping is searched for and proven.


class Proven(NamedTuple):
    mapped: Mapped
    values: dict[str, Any]
    proof: Proof
    needed: str | None  # words on the input that would settle what is still open
    is_shape_bound: bool = False  # both models take another shape, and no mapping fits there


def found_and_proven(
    pair: Pair,
    own: Case,
    second: Any,
    tolerance: float | None,
    spared: Sequence[str],
    progress: Progress,
) -> Proven:
    """Search on an input without equal axes, else on a second one, and then on the user's own.

    A square image hides a swap of height and width. The second input is never all ones, say, on
    which a wrong mapping may pass the search, and fail the proof.
    """

    def attempt(mapped: Mapped, case: Case, others: Sequence[Case]) -> Proven:
        mapped, more, needed = _settled(pair, mapped, case, progress)
        _refuse_unplaced(pair, mapped.composed, spared)
        progress.start("proving", None, "pass")
        values = values_from(pair, mapped.composed.steps)
        proof = prove(pair, mapped, values, [own, *others, *more], tolerance)
        is_bound = _has_a_length_in_it(pair, mapped, values, own, tolerance)
        return Proven(mapped, values, proof, needed, is_bound)

    given = [] if second is None else _another(pair.old, own.batch, second)
    is_shape_bound = False
    for case in itertools.islice(_of_other_shapes(pair.old, own, first_axis=1), 1):
        with may_fail():  # the new model may not take that shape
            try:
                return attempt(_search(pair, case, progress), case, [*given, case])
            except NotPorted:
                is_shape_bound = True
    failures: list[NotPorted] = []
    others = given or _another(pair.old, own.batch)
    for case in (*others, own):
        try:
            mapped = _search(pair, case, progress)
        except NotPorted as error:
            raise (*failures, error)[0] from None
        try:
            done = attempt(mapped, case, others)
            return done._replace(is_shape_bound=is_shape_bound or done.is_shape_bound)
        except NotPorted as error:
            if mapped.failure:  # which tells more, since real weights can hide a difference
                raise mapped.failure from None
            failures.append(error)
            if not mapped.is_exact:  # the search itself saw the difference
                break
    raise failures[0]


def _has_a_length_in_it(
    pair: Pair, mapped: Mapped, values: Mapping[str, Any], own: Case, tolerance: float | None
) -> bool:
    """Whether a factor from the code fails on a shorter input, as that of a mean does."""
    if not any("scale" in step for step in mapped.composed.steps):
        return False
    batch = copied(needed_by(pair.old.call, own.batch), HOST)
    for axis, size in {item for one in tensors_of(batch) for item in enumerate(one.shape)}:
        shorter = _resized(batch, {(axis, size): max(size - 1, 2)})
        for case in _another(pair.old, shorter) if size != 2 else ():
            with may_fail():  # the new model may not take that shape
                try:
                    prove(pair, mapped, values, [case], tolerance)
                except NotPorted:
                    return True
    return False


def _search(pair: Pair, case: Case, progress: Progress) -> Mapped:
    return find_mapping(pair._replace(batch=case.batch), case.wanted.outputs, progress)


def _another(old: Runner, batch: Any, given: Any = None) -> list[Case]:
    found = itertools.islice(on_other_inputs(old, batch, given), 1)
    return [Case(other, Side.just_run(old, outputs)) for other, outputs in found]


def _of_other_shapes(old: Runner, case: Case, first_axis: int = 0) -> Iterator[Case]:
    batch = copied(needed_by(old.call, case.batch), HOST)
    return (one for other in reshaped(batch, first_axis=first_axis) for one in _another(old, other))


def _settled(
    pair: Pair, mapped: Mapped, last: Case, progress: Progress
) -> tuple[Mapped, list[Case], str | None]:
    """Search again on inputs of other shapes, while those leave fewer weights open.

    Returns the mapping, those inputs, and words on the input that is still needed. Weights that
    swap places on an input without any coincidence, as two factors do, do so on every input.
    """
    more: list[Case] = []
    while open_keys := (mapped.swappable | mapped.idle) & {*mapped.composed.unproven}:
        batch = copied(needed_by(pair.old.call, last.batch), HOST)
        needed = what_is_needed(batch, is_idle=not open_keys.isdisjoint(mapped.idle))
        for case in _of_other_shapes(pair.old, last):
            again = None
            with may_fail():
                again = _search(pair, case, progress)
            if again and again.is_general >= mapped.is_general:
                is_plain = not what_is_needed(case.batch, is_idle=bool(again.idle))
                if is_plain or len(again.swappable | again.idle) < len(open_keys):
                    mapped = again._replace(runs=mapped.runs + again.runs)
                    more.append(last := case)
                    if is_plain:
                        return mapped, more, None
                    break
        else:
            return mapped, more, needed
    return mapped, more, None


def _refuse_unplaced(pair: Pair, composed: Composed, spared: Sequence[str]) -> None:
    is_spared = GlobSet(spared)
    if not (keys := [key for key in composed.unplaced if not is_spared(key)]):
        return
    left = f"; {pair.old.name} has left {listed(folded(composed.dropped))}" * bool(composed.dropped)
    globs = globs_for(keys, pair.new_weights.state.entries)
    flags = spelt(Option("exclude", (glob,)) for glob in globs)
    advice = "build the two with the same parts, or give an input that reaches them"
    raise NotPorted(
        f"these weights of {pair.new.name} cannot be placed: {listed(folded(keys))}{left}",
        hint=advice + either("", phrase("; to leave them at their initial values, add {}", flags)),
        layer=keys[0].rpartition(".")[0],
        matched=len(composed.proven),
        total=len(composed.proven) + len(keys),
    )
