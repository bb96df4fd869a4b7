"""Searching for a mapping and proving it, on inputs that can settle it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckpttool._base.hints import either, phrase, spelt
from ckpttool._base.keys import GlobSet, folded, globs_for
from ckpttool._base.options import Option
from ckpttool._base.progress import Progress
from ckpttool._base.text import listed
from ckpttool._port.finding import Case, Mapped, Pair, find_mapping
from ckpttool._port.other_shapes import reshaped, what_is_needed
from ckpttool._port.proving import Proof, prove, values_from
from ckpttool._port.recipe.composing import Composed
from ckpttool._port.result import NotPorted
from ckpttool._run.inputs.batches import HOST, copied, needed_by
from ckpttool._run.inputs.made_up import on_other_inputs, untied, variations, working
from ckpttool._run.passes.failures import may_fail
from ckpttool._run.passes.runner import Runner
from ckpttool._run.verdict.judging import Side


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
        return Proven(mapped, values, proof, needed)

    given = [] if second is None else _another(pair.old, own.batch, second)
    is_shape_bound = False
    for case in itertools.islice(_of_other_shapes(pair.old, own, first_axis=1), 1):
        with may_fail():  # the new model may not take that shape
            try:
                return attempt(_search(pair, case, progress), case, [*given, case])
            except NotPorted:
                is_shape_bound = True
    failures: list[NotPorted] = []
    fresh = map(untied, variations(_on_the_host(pair.old, own.batch)))
    others = given or _another(pair.old, own.batch, next(fresh, None))
    for case in (*others, own):
        try:
            mapped = _search(pair, case, progress)
        except NotPorted as error:
            raise (*failures, error)[0] from None
        try:
            return attempt(mapped, case, others)._replace(is_shape_bound=is_shape_bound)
        except NotPorted as error:
            if mapped.failure:  # which tells more, since real weights can hide a difference
                raise mapped.failure from None
            failures.append(error)
            if not mapped.is_exact:  # the search itself saw the difference
                break
    raise failures[0]


def _search(pair: Pair, case: Case, progress: Progress) -> Mapped:
    return find_mapping(pair._replace(batch=case.batch), case.wanted.outputs, progress)


def _on_the_host(old: Runner, batch: Any) -> Any:
    return copied(needed_by(old.call, batch), HOST)


def _another(old: Runner, batch: Any, given: Any) -> list[Case]:
    found = itertools.islice(on_other_inputs(old, batch, given), 1)
    return [Case(other, Side.just_run(old, outputs)) for other, outputs in found]


def _of_other_shapes(old: Runner, case: Case, first_axis: int = 0) -> Iterator[Case]:
    for shaped in reshaped(_on_the_host(old, case.batch), first_axis=first_axis):
        for other, outputs in itertools.islice(working(old, map(untied, variations(shaped))), 1):
            yield Case(other, Side.just_run(old, outputs))


def _settled(
    pair: Pair, mapped: Mapped, last: Case, progress: Progress
) -> tuple[Mapped, list[Case], str | None]:
    """Search again on inputs of other shapes, while those leave fewer weights open.

    Returns the mapping, those inputs, and words on the input that is still needed. Weights that
    swap places on an input without any coincidence, as two factors do, do so on every input.
    """
    more: list[Case] = []
    while open_keys := (mapped.swappable | mapped.idle) & {*mapped.composed.unproven}:
        batch = _on_the_host(pair.old, last.batch)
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
