"""The way from a source to a plan, which every operation takes.

Planning reads no tensor data. The few choices that need values are made here, around it.
"""

import io
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import Words, phrase
from ckpttool._base.keys import join
from ckpttool._base.notes import Note, refuse_unless_allowed, withdrawn
from ckpttool._base.text import listed
from ckpttool._base.values import FilePath, is_module, is_path, path_of
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.variants import choosing
from ckpttool._io.local import Stream, path_behind
from ckpttool._io.opening import folder_with_config, open_path
from ckpttool._io.registry import keeps_order
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.tree import same_value, walk
from ckpttool._weights import doubts, leftovers, planning
from ckpttool._weights.checks import check_usable
from ckpttool._weights.finding import parts, passed_over, select
from ckpttool._weights.finding.candidates import Candidate, candidate_at, doubt_notes, path_text
from ckpttool._weights.finding.nested import open_nested
from ckpttool._weights.finding.passed_over import for_evaluation
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.wrappers.wording import with_wrapper_notes

if TYPE_CHECKING:
    from ckpttool._ops.goal import Goal

Source = FilePath | Mapping[str, Any] | BinaryIO

_VARIANT = object()  # among a plan's matched rules, if its source has the variant


class Salvaged(NamedTuple):
    """A source that is read as far as it goes, should it be cut short."""

    source: Any
    is_all_needed: bool  # or else just the weights that are chosen


def source_of(given: Any) -> Any:
    """A path in the form that messages show, also for an ordinary file that is open."""
    return path_of(given) if is_path(given) else path_behind(given) or given


def name_of(source: Any, name: str | None = None) -> str:
    """What messages call it. `name` is for one without a path."""
    return _name(source_of(source.source if isinstance(source, Salvaged) else source), name)


def _name(source: Any, name: str | None) -> str:
    if is_path(source):
        return str(source)
    return name or (
        "the mapping" if isinstance(source, Mapping) or is_module(source) else "the file"
    )


def open_source(
    source: Any,
    rules: KeyRules,
    name: str | None = None,
    *,
    nested: bool = True,
    config_from: str | None = None,
) -> Checkpoint:
    """Open a path, an open file, a mapping or a module. `name` is for one that has no path.

    `rules` say whether CRCs are checked, and which `nested` checkpoint is wanted. The files in
    `config_from` stand in for those beside the weights.
    """
    salvaged = source if isinstance(source, Salvaged) else None
    name = _name(source := source_of(salvaged.source if salvaged else source), name)
    if isinstance(source, Mapping) or is_module(source):
        from ckpttool._torch.recording import checkpoint_of

        checkpoint = checkpoint_of(source, name)
        checkpoint.beside.given = None if config_from is None else folder_with_config(config_from)
    elif is_path(source) or (hasattr(source, "seek") and not isinstance(source, io.TextIOBase)):
        place = source if is_path(source) else Stream(name, source)
        checkpoint = open_path(
            place,
            check_crcs=rules.verify,
            config_from=config_from,
            wanted=rules.select,
            variant=rules.variant,
            if_broken="salvage" if salvaged else "glance",
        )
    else:
        message = (
            f"a checkpoint is a path, a binary file or a mapping, not a {type(source).__name__}"
        )
        raise bad_argument(
            message,
            'pass its path, open(path, "rb"), io.BytesIO(data), or what torch.load returned',
        )
    checkpoint.companions = [rules.recipe.identity] if rules.recipe else []
    checkpoint.allowed = rules.allow  # advice on a broken file is tried as the user would run it
    with ExitStack() as on_failure:
        on_failure.enter_context(checkpoint)
        if checkpoint.breakage:
            from ckpttool._weights.finding import lost

            if not salvaged:
                paths = [name] if is_path(source) else []
                raise lost.error_with_advice(checkpoint, rules, paths, _rehearse)
            lost.account_for_loss(checkpoint, rules.select, is_all_needed=salvaged.is_all_needed)
        checkpoint.allowed = rules.allowed
        for path in rules.every_adapter:
            checkpoint.adapters[path] = open_path(path, check_crcs=rules.verify)
            checkpoint.adapters[path].allowed = rules.allow
        if nested:
            _open_inner(checkpoint, rules.select)
        on_failure.pop_all()
    return checkpoint


def _rehearse(checkpoint: Checkpoint, rules: KeyRules) -> Plan:
    """Return the plan that `fix` would write, or raise what it would."""
    _open_inner(checkpoint, rules.select)
    return prepare(checkpoint, rules)


def _open_inner(checkpoint: Checkpoint, path: str | None) -> None:
    """Read the nested checkpoints and the NumPy arrays, where the weights may be among them."""
    open_nested(checkpoint, path)
    _, value, _ = select.follow(checkpoint.root, path or TOP)
    if not parts.holds_tensors(value) and not any(isinstance(x, AnyTensor) for x in walk(value)):
        from ckpttool._weights.finding.numpy_arrays import read_arrays

        read_arrays(checkpoint, value)


def prepare(checkpoint: Checkpoint, rules: KeyRules, goal: "Goal | None" = None) -> Plan:
    """The plan for weights that are to be written or loaded."""
    plan = plan_for(checkpoint, rules, goal)
    check_rules(rules, [plan])
    admit(plan, checkpoint.name, rules)
    return plan


def admit(plan: Plan, name: str, rules: KeyRules) -> None:
    """Refuse weights that cannot be used, or that may be wrong or a mere part."""
    check_usable(plan.weights, name)
    refuse_unless_allowed(plan.notes, rules.allowed)


def check_rules(rules: KeyRules, plans: Sequence[Plan]) -> None:
    """Refuse a rule that matched nothing in any of the plans."""
    matched = {rule for plan in plans for rule in plan.matched}
    if rules.variant is not None and _VARIANT not in matched:
        sources = (plan.weights.origin for plan in plans)
        raise absent_variant(rules.variant, [source for source in sources if source])
    planning.check_rules(rules, matched, plans[0])


def absent_variant(variant: str, sources: Sequence[Checkpoint]) -> CheckpointError:
    """The error for a variant that none of the sources has."""
    names = listed(list(dict.fromkeys(one.beside.named or one.name for one in sources)))
    hint = phrase("leave {variant} out")
    if others := {other for one in sources for other in one.variants}:
        hint = phrase("try {}, or leave it out", choosing(others))
    message = f"no weights of the variant {variant} are in {names}"
    return CheckpointError(message, code="not-found", hint=hint)


def share_variants(sources: Sequence[Checkpoint], rules: KeyRules) -> None:
    """Where sources are planned apart, let it be enough that one of them has the variant."""
    if rules.variant is not None and any(rules.variant in one.variants for one in sources):
        for one in sources:
            one.variants.add(rules.variant)


def plan_for(checkpoint: Checkpoint, rules: KeyRules, goal: "Goal | None" = None) -> Plan:
    """Choose the set of weights, and take it through the user's rules and the goal's needs."""
    own, trained = (goal.target.parameters, goal.target.trained) if goal else ({}, ())
    parameters = [{key: value for key, value in own.items() if key in trained}, own]
    candidates = select.whole_pipeline(checkpoint, rules.select) or select.choices(
        checkpoint, rules.select, rules.select_option, parameters
    )
    if not any(candidate.weights.entries for candidate in candidates):
        refuse_unless_allowed(
            [n for n in checkpoint.notes if n.code == "several-saves"], rules.allow
        )
        raise select.no_weights(checkpoint, rules.select)
    if goal and (rules.select is None or len(candidates) > 1):  # unless the user split it
        candidates = _whole_that_fits(candidates, checkpoint.name, goal) or candidates
    if checkpoint.breakage:
        from ckpttool._weights.finding import lost

        candidates = lost.for_evaluation_or_refused(candidates, checkpoint)
    else:
        candidates = for_evaluation(candidates, checkpoint)
    if goal and (candidates[0].readings or candidates[0].helper):
        candidates = [_reading_that_fits(candidates[0], checkpoint, rules, goal)]
    plans = {candidate: plan_of(candidate, checkpoint, rules, goal) for candidate in candidates}
    chosen, notes = candidates[0], []
    is_unanimous = False
    if len(candidates) > 1:
        suitable, detail, note = _suitable(plans, goal)
        chosen, paths = suitable[0], [candidate.path for candidate in suitable]
        sets = [plans[one].weights.entries for one in suitable]
        _refuse_lost(sets, paths, checkpoint)
        advice = _which_to_take(checkpoint, paths, rules)
        _refuse_unless_equal(sets, paths, checkpoint.name, rules, detail, advice)
        is_unanimous = len(suitable) > 1
        notes.append(
            Note("identical", f"{listed(paths)} hold identical weights") if is_unanimous else note
        )
    else:
        _refuse_lost([plans[chosen].weights.entries], [chosen.path], checkpoint)
    checkpoint.turn_to(chosen.path)
    plan = with_doubts(plans[chosen], rules, goal)
    left = select.left_behind(checkpoint, chosen, plan.weights.strays)
    if left:
        taken = "" if plan.selected == TOP else f"took the weights at {plan.selected}; "
        notes.append(Note("left-behind", f"{taken}left behind {listed(left, 6)}"))
    elif chosen.steps and rules.select is None:
        notes.append(Note("selected", f"took the weights at {plan.selected}"))
    if not (goal or chosen.prefix or rules.renames):
        notes += passed_over.lightning_notes(
            checkpoint, chosen, plan.weights.entries, rules.select_option
        )
    if rules.select is None and not is_unanimous:
        there = lost.whole_among(left, checkpoint) if checkpoint.breakage else left
        notes += passed_over.passed_over_averages(checkpoint, chosen, there, rules.select_option)
    if rules.select is None and not goal:
        notes += doubt_notes(chosen, rules.select_option)
    if not (goal and goal.target.weights.entries.keys() == plan.stored.entries.keys()):
        notes += passed_over.copy_notes(chosen, plan, rules.select_option)
    notes += passed_over.swa_notes(checkpoint, chosen, rules.select_option)
    matched: set[Hashable] = {rule for one in plans.values() for rule in one.matched}
    matched |= {_VARIANT} if rules.variant in checkpoint.variants else set()
    found = [*checkpoint.notes, *chosen.notes, *notes, *plan.notes]
    return plan._replace(
        notes=_without_settled(found, plan, goal),
        left_behind=left,
        matched=frozenset(matched | goal.target.excluded_by if goal else matched),
        is_doubtful=plan.is_doubtful or plan.stored.wrappers is not None or bool(chosen.notes),
        is_ordered=keeps_order(checkpoint.weights_format),
    )


def _which_to_take(checkpoint: Checkpoint, paths: Sequence[str], rules: KeyRules) -> Words:
    """Advice on several sets: an average is the one to ship, and never the one to resume from."""
    if not rules.is_resuming:
        return passed_over.which_to_ship(checkpoint, paths, rules.select_option)
    from ckpttool._weights.resuming.trained import which_to_resume

    return which_to_resume(checkpoint, paths)


def _without_settled(notes: list[Note], plan: Plan, goal: "Goal | None") -> list[Note]:
    """Weights that fill a target lack nothing, whatever else their file may have had."""
    settled = {"last-rank-unknown"}
    if goal and goal.model is not None:  # another file could be just as incomplete
        settled |= {"one-shard", "frozen-left-out", "scripted-part", "packed-weights"}
        settled.add("shaped-by-code")
    rest = withdrawn(notes, *settled)
    return rest if goal and len(rest) < len(notes) and goal.accepts(plan) else notes


def without_a_target(plan: Plan, rules: KeyRules) -> Plan:
    """Take what `auto` can know without a target; and say what a plain model would still refuse."""
    if rules.repair.auto:
        plan = leftovers.removed(plan)
    notes = leftovers.leftover_notes(plan.weights.entries)
    return plan.noting(*notes)._replace(
        is_doubtful=plan.is_doubtful
        or bool(notes)
        or bool(rules.recipe and rules.recipe.is_unproven)
    )


def plan_of(
    candidate: Candidate, checkpoint: Checkpoint, rules: KeyRules, goal: "Goal | None" = None
) -> Plan:
    """The plan for one set of weights."""
    checkpoint.turn_to(candidate.path)
    plan = planning.plan_by_rules(candidate.weights.but(origin=checkpoint), candidate.path, rules)
    if goal:
        plan, rivals = goal.fit(plan, rules)
        paths = [path_text((*candidate.steps, join(candidate.prefix, prefix))) for prefix in rivals]
        detail = f" with the keys of {goal.target.name}"
        if rivals:
            _refuse_lost(list(rivals.values()), paths, checkpoint)
        _refuse_unless_equal(list(rivals.values()), paths, checkpoint.name, rules, detail)
    return with_wrapper_notes(plan, has_target=goal is not None, is_reference=rules.is_reference)


def with_doubts(plan: Plan, rules: KeyRules, goal: "Goal | None" = None) -> Plan:
    """Add the warnings about the weights themselves, which take a look at a few values."""
    found, entries = plan.unwrapped, plan.weights.entries
    counters = found.weights.counters.values() if found else ()
    origin = plan.weights.origin
    options = [*rules.options(), *rules.repair.options()]
    hint = doubts.update_bn_hint(origin.name if origin else "", options)
    is_plain = rules.repair.auto and goal and not doubts.spectral_norms(goal.target.weights.entries)
    if origin and origin.breakage and origin.breakage.is_certain:
        plan = plan._replace(is_doubtful=True)  # such a file is not clean, whatever its keys
    return plan.noting(
        *doubts.statistics_notes(entries, counters, hint),
        *doubts.spectral_norm_notes(plan, folds_later=bool(is_plain)),
        *doubts.adapter_notes(plan.weights),
    )


def _refuse_lost(
    sets: Sequence[Mapping[str, Any]], paths: Sequence[str], checkpoint: Checkpoint
) -> None:
    """Of a file that is cut short, every set that could be meant must be whole."""
    if checkpoint.breakage:
        from ckpttool._weights.finding.lost import refuse_lost

        refuse_lost(dict(zip(paths, sets, strict=True)), checkpoint)


def _refuse_unless_equal(
    sets: Sequence[Mapping[str, Any]],
    paths: Sequence[str],
    name: str,
    rules: KeyRules,
    detail: str,
    advice: Words = "",
) -> None:
    """Taking the first of several sets of weights is a guess, unless all are equal."""
    if not all(same_value(sets[0], other) for other in sets[1:]):
        raise select.ambiguous(name, paths, rules.select_option, detail, advice)


def _whole_that_fits(candidates: Sequence[Candidate], name: str, goal: "Goal") -> list[Candidate]:
    """A flat dict of two models is one set after all, if the target is the module that has both."""
    keys = {*goal.target.weights.entries, *goal.target.excluded}
    wholes = (candidate_at(part.holder, part.steps, name) for part in candidates if part.prefix)
    return [whole for whole in wholes if whole and whole.weights.entries.keys() == keys][:1]


def _reading_that_fits(
    candidate: Candidate, checkpoint: Checkpoint, rules: KeyRules, goal: "Goal"
) -> Candidate:
    """Of the readings of a selected average, one that fits; else the nearest in number of keys."""
    wanted = len(goal.target.weights.entries) + len(goal.target.excluded)
    if candidate.helper and len(candidate.helper.weights.entries) == wanted:
        return candidate.helper
    readings = [candidate, *candidate.readings]
    readings.sort(key=lambda one: abs(len(one.weights.entries) - wanted))
    fitting = (one for one in readings if goal.accepts(plan_of(one, checkpoint, rules, goal)))
    return next(fitting, readings[0])


def _suitable(
    plans: Mapping[Candidate, Plan], goal: "Goal | None"
) -> tuple[list[Candidate], str, Note]:
    """The sets that the goal leaves in the running, words for why, and a note should one remain."""
    suitable, detail, reason = list(plans), "", "fits"
    if goal:
        name, keys = goal.target.name, goal.target.weights.entries.keys()
        suitable = [one for one, plan in plans.items() if goal.accepts(plan)]
        detail, reason = f" that fit {name}", f"fits {name}"
        if not suitable:  # a set that shares no key with the target is still no contender
            related = [
                one for one, plan in plans.items() if not keys.isdisjoint(plan.weights.entries)
            ]
            suitable = related or list(plans)
            detail, reason = f", and none fits {name}", f"shares keys with {name}"
    return (
        suitable,
        detail,
        Note("selected", f"of {len(plans)} sets, only {suitable[0].path} {reason}"),
    )
