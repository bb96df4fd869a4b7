"""Taking a diff's advice: as steps of a plan, and as a recipe for a person to review."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ckpttool._base.hints import Reader, read_by
from ckpttool._base.keys import GlobSet, folded, globs_for, parent
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._diff.changes import Cause, Wording
from ckpttool._fit.fitting import completed, excluding
from ckpttool._fit.target import Target
from ckpttool._weights.doubts import unproven
from ckpttool._weights.plan import Plan
from ckpttool._weights.recipes.files import Section, recipe_text
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.complete import CarryCounters
from ckpttool._weights.steps.keys import Exclude, Move, Unwrap, exclude_steps
from ckpttool._weights.wrappers.detect import unwrap

_MOST_NAMED = 50  # layers in a note, before they are folded


def to_take(causes: Sequence[Cause], *, adapt: bool) -> list[Cause]:
    """Return the causes whose remedies `auto` takes, or with `adapt`, those that it takes.

    `adapt` adds nothing where the model has another width or depth, as it would hide that mistake.
    """
    codes = {cause.code for cause in causes}
    if "several-copies" in codes:  # the others' remedies are for the copy that is yet to be chosen
        return []
    adapt &= codes.isdisjoint(("other-size", "block-count"))
    return [cause for cause in causes if cause.is_taken(adapt=adapt)]


def with_new_layers(causes: Sequence[Cause], stored: Iterable[str]) -> list[Cause]:
    """Let `adapt` take the whole layers that only the model has, as it takes a new head."""
    layers = set(map(parent, stored))
    return [
        replace(cause, adapts=True)
        if cause.code == "missing" and cause.remedy and layers.isdisjoint(map(parent, cause.keys))
        else cause
        for cause in causes
    ]


def taking(plan: Plan, causes: Sequence[Cause], target: Target, rules: KeyRules) -> Plan:
    """Return the plan with these remedies applied, and a note on each."""
    notes = [*plan.notes, *(note for cause in causes for note in _notes(cause))]
    if _rests_on_names(causes):
        notes.append(unproven("the result", plan.weights))
    plan = plan.then(step for cause in causes for step in cause.remedy)
    return completed(excluding(plan._replace(notes=notes), target, rules), target)


def _rests_on_names(taken: Sequence[Cause]) -> bool:
    """Whether any of these remedies is only `likely`, so that the result is unproven.

    Those of `adapt` were asked for, and do not count. Nor do the constants that follow a new grid.
    """
    has_new_grid = any(cause.is_about_positions for cause in taken)
    return any(
        cause.certainty == "likely" and not cause.adapts
        for cause in taken
        if not (has_new_grid and cause.code == "constant")
    )


def with_doubts_of(first: Sequence[Cause], later: Sequence[Cause]) -> list[Cause]:
    """Mark the `later` causes as guesses if their keys were guesses at `first`.

    The remedies in between may have hidden the rival readings, but have not ruled them out.
    """
    doubted = {key for cause in first if cause.certainty == "guess" for key in cause.keys}
    return [
        replace(cause, certainty="guess")
        if cause.remedy and not cause.lossy and not doubted.isdisjoint(cause.keys)
        else cause
        for cause in later
    ]


def with_globs_for(
    first: Plan, repaired: Plan, target: Target, before: Sequence[Cause], left: Sequence[Cause]
) -> list[Cause]:
    """Spell the exclusions that are `left` for the keys before `auto`, as the user's are applied.

    `embeddings.*` may match just one key that is left over, and all of those that were renamed.
    """
    later = repaired._replace(stored=first.weights, edits=repaired.edits[len(first.edits) :])
    finals = later.finals()
    wanted, spellings = target.weights.entries, (first.as_rules_see(), target.bare_keys)
    # A part of a renamed module now looks like a module of its own.
    needed = {key for cause in before if not cause.remedy for key in cause.keys}

    def respelt(cause: Cause) -> Cause:
        gone = set(cause.keys)
        chosen = [key for key, final in finals.items() if final in gone]
        chosen += (key for key in cause.keys if key in wanted)
        others = [key for key, final in finals.items() if final not in gone]
        others += (key for key in (*repaired.weights.entries, *wanted) if key not in gone)
        if not needed.union(others).isdisjoint(chosen):  # or a name passed to another key
            return replace(cause, wording=Wording())
        others += [side[key] for side in spellings for key in others if key in side]
        return replace(cause, wording=Wording(Exclude.just(chosen, others).options(), cause.steps))

    return [respelt(c) if c.options and isinstance(c.remedy[0], Exclude) else c for c in left]


def _notes(cause: Cause) -> Iterator[Note]:
    if not cause.lossy:
        yield Note("mended", f"mended ({cause.certainty}): {cause.message}")
        return
    layers = list(dict.fromkeys(parent(key) or key for key in cause.keys))
    names = listed(folded(layers) if len(layers) > _MOST_NAMED else layers, _MOST_NAMED)
    if cause.code == "unexpected":
        yield Note("adapted", f"left out the head that the model lacks: {names}")
    elif isinstance(cause.remedy[0], Exclude):
        message = f"{names} keeps its initial weights, and needs training ({cause.message})"
        yield Note("left-as-built", message)
    else:
        yield Note("adapted", f"adapted {names}, by {_how(cause)} ({cause.message})")


def _how(cause: Cause) -> str:
    return {
        "grid-resized": "bicubic resampling",
        "window-resized": "interpolating between its offsets",
        "input-channels": "summing or repeating its input channels",
        "embedding-resized": "cutting rows off or adding their mean",
    }[cause.code]


def as_recipe(
    plan: Plan,
    causes: Sequence[Cause],
    target: Target | None,
    rules: KeyRules,
    title: str,
    folder: str = "",
) -> str:
    """Return the text of a recipe: the plan's steps after unwrapping, and then each remedy.

    The remedies that are not taken are written as comments.
    """
    taken = to_take(causes, adapt=rules.repair.adapt)
    state, steps = _after_unwrapping(plan)
    sections = []
    for step in steps:
        sections.append(Section("", step.in_recipe(state)))
        state = step.apply(state).state
    assumed = state  # with every remedy, as it is for someone who removes the comment signs
    for cause in causes:
        is_taken, data = any(cause is one for one in taken), []
        for step in cause.remedy:
            both = state.but(entries={**state.entries, **assumed.entries}) if is_taken else assumed
            data += step.in_recipe(both)
            assumed = step.apply(assumed).state
            state = step.apply(state).state if is_taken else state
        if cause.remedy or cause.is_structural:
            sections.append(Section(_comment(cause), data, is_taken))
        for words, others in cause.alternatives:
            data = [one for step in others for one in step.in_recipe(assumed)]
            sections.append(Section(words + ":" * bool(data), data, False))
    if target:
        rest = excluding(Plan.of(state, plan.selected), target, rules)
        for step in completed(rest, target).steps:
            sections.append(Section("", step.in_recipe(state)))
            state = step.apply(state).state
        spared = GlobSet(
            [*plan.spared, *(g for s in steps if isinstance(s, Exclude) for g in s.globs)]
        )
        if own := [key for key in target.excluded if not spared(key)]:
            globs = globs_for(own, {**state.entries, **target.weights.entries})
            sections.append(
                Section("the model keeps its own values here", exclude_steps(globs, ()))
            )
    is_unproven = _rests_on_names(taken)
    is_unproven |= any(cause.certainty == "guess" for cause in causes)  # someone may take it
    is_unproven |= bool(rules.recipe and rules.recipe.is_unproven)
    return recipe_text(title, sections, is_unproven=is_unproven, folder=folder)


def _after_unwrapping(plan: Plan) -> tuple[StateDict, list[Step]]:
    """Return the weights as a recipe first sees them, and the plan's steps from there on."""
    found = plan.unwrapped or unwrap(plan.stored)
    steps = [step for step in plan.steps if not isinstance(step, Unwrap)]
    if not plan.unwrapped:  # the plan keeps the wrappers, so the recipe must put them back
        back = Move({bare: key for key, bare in found.moves.items()})
        steps = [back, CarryCounters({key: key for key in found.counters}), *steps]
    return found.weights, steps


def _comment(cause: Cause) -> str:
    label = "no remedy" if not cause.remedy else cause.certainty + ", lossy" * cause.lossy
    is_about_recipes = cause.certainty == "guess" and not cause.lossy
    with read_by(Reader(is_shell=True)):
        advice = "" if not cause.hint or is_about_recipes else f"; {cause.advice}"
    return f"{label}: {cause.message}{advice}"
