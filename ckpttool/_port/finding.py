"""Finding the mapping, with random weights or else the real ones, or saying why there is none."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.progress import Progress
from ckpttool._base.text import counted, listed
from ckpttool._compare.comparing import check_outputs
from ckpttool._diff.causes import constants
from ckpttool._port.recipe.amended import Amended
from ckpttool._port.recipe.composing import Composed, Seen, compose
from ckpttool._port.recipe.unreached import shapes_of
from ckpttool._port.result import NotPorted
from ckpttool._port.rewriting.plainer import Plainer, looks_rewritten, plainer
from ckpttool._port.search.placing import Place
from ckpttool._port.search.searching import Found, clues, first_unexplained, interchangeable, search
from ckpttool._port.search.stand_ins import Noise, Weights, real_values
from ckpttool._port.search.survey import Survey
from ckpttool._port.search.trial import NEAR
from ckpttool._run.inputs.made_up import on_other_inputs
from ckpttool._run.passes.failures import is_fatal
from ckpttool._run.passes.runner import Runner
from ckpttool._run.verdict.judging import Side
from ckpttool._run.verdict.outputs import Outputs, by_order, differ_at_all, has_nan
from ckpttool._tensor.lazy import without_ones
from ckpttool._weights.steps.base import Unsuited


class Pair(NamedTuple):
    """The two models, and the input."""

    old: Runner
    new: Runner
    old_weights: Weights
    new_weights: Weights
    batch: Any
    hopeless: set[Place]  # where a search has given up


class Case(NamedTuple):
    """An input, and what the old model makes of it."""

    batch: Any
    wanted: Side


class Mapped(NamedTuple):
    composed: Composed
    runs: int
    is_general: bool  # it was found with random weights, so it holds for any
    failure: NotPorted | None  # or else, what stopped the search with those
    is_exact: bool  # no activation was merely near its counterpart
    is_proven_by_noise: Callable[[], bool]  # it is both, on outputs that depend on the input
    swappable: set[str]  # new keys for which this input lets another old weight do as well
    idle: set[str]  # and those that it leaves without effect
    baked_in: list[str]  # keys that the recipe leaves out, although it rests on their values


def find_mapping(pair: Pair, wanted: Outputs, progress: Progress) -> Mapped:
    """Search on the models as they are, and with their layers merged; the likelier first."""
    own = Plainer(pair.old, pair.old_weights), Plainer(pair.new, pair.new_weights)
    is_likely, failures = looks_rewritten(pair.old_weights, pair.new_weights), list[NotPorted]()
    found: list[Mapped] = []
    for is_rewritten in (is_likely, not is_likely):
        old, new = plainer(*own, pair.batch) if is_rewritten else own
        if is_rewritten and not (old.steps or new.steps):
            continue
        sides = Seen(pair.old_weights, pair.new_weights, old, new)
        try:
            found.append(_mapping(sides, pair, wanted, progress))
        except NotPorted as error:
            failures.append(error)
        if found and not any(_flaws(found[-1])):
            break
    if found:
        return min(found, key=_flaws)
    raise max(failures, key=lambda one: one.matched / max(one.total, 1))


def _flaws(mapped: Mapped) -> tuple[int, int]:
    """New weights without values; and old ones that a near match leaves out, as an adapter."""
    return len(mapped.composed.unplaced), 0 if mapped.is_exact else len(mapped.baked_in)


def _mapping(sides: Seen, real: Pair, wanted: Outputs, progress: Progress) -> Mapped:
    """Search with random weights. Some models work only with their own, so those come next."""
    ours, theirs = sides.seen_old, sides.seen_new
    pair = Pair(ours.runner, theirs.runner, ours.weights, theirs.weights, real.batch, real.hopeless)
    is_as_it_is = not ours.steps and not theirs.steps
    pair = pair if is_as_it_is else pair._replace(hopeless=set())
    noise = Noise([pair.old_weights, pair.new_weights])
    own = noise.values(pair.new_weights, with_buffers=False)  # which it may be left to keep
    try:
        new = Survey(pair.new, pair.new_weights, own, pair.batch)
    except Exception as error:
        if is_fatal(error):
            raise
        new = Survey(pair.new, pair.new_weights, real_values(pair.new_weights), pair.batch)
    check_outputs(pair.new, new.outputs)
    _refuse_crossable(new.outputs, wanted)
    failure, runs = None, 0
    for is_random in (True, False)[: 1 + is_as_it_is]:
        values = noise.values(pair.old_weights) if is_random else real_values(pair.old_weights)
        try:
            old = Survey(pair.old, pair.old_weights, values, pair.batch)
        except Exception as error:
            if is_fatal(error) or not is_random:
                raise
            continue
        if is_random and has_nan(old.outputs):
            continue
        found = search(old, new, pair.batch, pair.hopeless, progress, is_last_resort=bool(failure))
        runs += found.runs
        if found.trial.stuck is None:
            swappable, idle = interchangeable(old, new, pair.batch, found), found.trial.idle
            composed = _composed(sides, found, swappable | idle)
            is_exact = NEAR not in found.pins.values()
            by_noise = (
                partial(_depends_on_input, old, pair.batch)
                if is_random and is_exact and not ours.steps
                else bool
            )
            baked = _baked_in(composed, old, is_exact=is_exact, is_merged=bool(ours.steps))
            baked += _kept_in_use(composed, new)
            fields = is_random, failure, is_exact, by_noise, swappable, idle, baked
            return Mapped(composed, runs, *fields)
        failure = failure or _stuck(pair, old, new, found)
    raise failure or NotPorted(f"{pair.old.name} does not run with its layers merged")


def _baked_in(composed: Composed, old: Survey, *, is_exact: bool, is_merged: bool) -> list[str]:
    """A saved order or factor may pass for one of the code, and a saved 1 for no factor at all."""
    own = old.weights
    used = [key for key in composed.dropped if key in old.first_turns and key in own.real]
    fixed = constants.among(used, own.state.entries)

    def matters(key: str) -> bool:
        if key in own.parameters:
            return not is_exact
        is_factor = own.real[key].numel() == 1 and (is_merged or own.real[key].item() == 1)
        return key not in fixed and (composed.is_amended or is_factor)

    return list(filter(matters, used))


def _kept_in_use(composed: Composed, new: Survey) -> list[str]:
    """Likewise an order or a factor that the new model saves, and may draw anew each time."""
    used = [key for key in composed.kept if key in new.first_turns and composed.is_amended]
    fixed = constants.among(used, new.weights.state.entries)
    small = (key for key in used if len(without_ones(new.values[key].shape)) <= 1)
    return [key for key in small if key not in fixed]


def _refuse_crossable(new: Outputs, old: Outputs) -> None:
    """The search makes any two outputs equal that it is told belong together."""
    named = [pair for pair in by_order(new, old) if not any(name[:1].isdigit() for name in pair)]
    if named:
        ours, theirs = map(listed, zip(*named, strict=True))
        raise CheckpointError(
            f"the outputs {ours} of the new model and {theirs} of the old one have one shape and "
            "other names, so nothing says which is which",
            code="ambiguous-outputs",
            hint=phrase("give a {forward} that returns them as a tuple, in one order for both"),
        )


def _depends_on_input(old: Survey, batch: Any) -> bool:
    with old.weights.replaced(old.values, widened=True):
        others = on_other_inputs(old.runner, batch)
        return any(differ_at_all(old.outputs, other) for _, other in others)


def _composed(sides: Seen, found: Found, doubted: set[str]) -> Composed:
    placed = found.trial.placed
    copies = {key: own for key in found.trial.matched if (own := placed.copies_for(key))}
    kept = placed.own.intersection(found.trial.matched)
    new = sides.seen_new.weights
    amended = Amended(placed, new, shapes_of(new.state, {*kept, *new.first_of}))
    try:
        return compose(copies, kept, doubted, sides, amended)
    except Unsuited as error:
        raise NotPorted(f"a mapping exists, but no recipe can say it: {error}") from None


def _stuck(pair: Pair, old: Survey, new: Survey, found: Found) -> NotPorted:
    layer, matched = first_unexplained(old, new, pair.batch, found), found.trial.matched
    total = len({*new.reached(), *matched})
    message = (
        f"no mapping makes {pair.new.name} compute what {pair.old.name} does: nothing explains "
        f"{layer.place}; {len(matched):,} of {counted(total, 'weight')} had matched"
    )
    if not found.is_exhausted:
        message += f", and the search gave up after {counted(found.runs, 'run')}"
    message += "".join(f"; {clue}" for clue in clues(old, new, found.trial))
    hint = (
        "compare the two models' code there: the activation, the number of heads, padding, the "
        "kind of norm and its eps, and the sizes that they are built with"
    )
    return NotPorted(message, hint=hint, layer=layer.layer, matched=len(matched), total=total)
