"""Saying a step as a recipe would: with patterns, where they match just the step's own keys."""

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ckpttool._base.keys import GlobSet, ancestors, globs_for, leaf, parent
from ckpttool._weights.lora.merging import MergeAdapters, MergeOwn
from ckpttool._weights.recipes.names import (
    Family,
    Names,
    Rule,
    as_is,
    families,
    first_matches,
    literal,
)
from ckpttool._weights.recipes.replay import Replay
from ckpttool._weights.recipes.verbs import binder_for
from ckpttool._weights.rules import RenameRule
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.complete import AdoptStrays, CarryCounters, FillTies, Reshape
from ckpttool._weights.steps.folding import ApplyScales, FoldAll, stated_block
from ckpttool._weights.steps.keys import REGEX, Drop, Exclude, Move, Rename, Renamer
from ckpttool._weights.steps.rebuild import Job, Rebuild, folding_jobs, in_place
from ckpttool._weights.transforms.base import Transform, Unsuited
from ckpttool._weights.transforms.folds import Fold
from ckpttool._weights.transforms.rearrange import Rearrange

# Turning pairs of keys into the few rename rules that would move exactly those.

_SAMPLE = 1000  # if no two of so many rules are alike, the rest are not worth a look
_MOST_TRIALS = 5_000_000  # of a pattern on a key; plain rules cost nothing, however many


def prefix_rules(moves: Mapping[str, str], staying: Collection[str]) -> list[RenameRule]:
    """Rules that carry out `moves`, such as `("old", "new")` for all of `old.*`.

    They leave the `staying` keys alone. No key matches two of them.
    """
    *_, (old, new) = _shortenings(*next(iter(moves.items())))
    if old and new and _is_plain(old, new) and _moves_just(f"{old}.", f"{new}.", moves, staying):
        return [(old, new)]  # the usual case
    under = Counter(path for key in (*moves, *staying) for path in (key, *ancestors(key)))
    options = {old: list(_shortenings(old, new)) for old, new in moves.items()}
    votes = Counter(rule for rules in options.values() for rule in rules)

    def shortest(old: str) -> RenameRule:
        """The shortest rule with which every key under its prefix agrees."""
        for prefix, new in reversed(options[old]):
            if votes[prefix, new] == under[prefix] and _is_plain(prefix, new):
                return (prefix, new) if prefix else (f"{REGEX}^", f"{replacement(new)}.")
        # A tensor whose key is also a module's path, or that a prefix rule cannot spell.
        return exactly(old), replacement(moves[old])

    return list(dict.fromkeys(map(shortest, moves)))


def exactly(key: str) -> str:
    return rf"{REGEX}^{re.escape(key)}\Z"


def replacement(text: str) -> str:
    return text.replace("\\", "\\\\")


def _is_plain(old: str, new: str) -> bool:
    return not (old.startswith(REGEX) or old.endswith(".") or new.endswith("."))


def _moves_just(old: str, new: str, moves: Mapping[str, str], staying: Iterable[str]) -> bool:
    moved = (key.startswith(old) and new + key[len(old) :] == to for key, to in moves.items())
    return all(moved) and not any(f"{key}.".startswith(old) for key in staying)


def _shortenings(old: str, new: str) -> Iterator[RenameRule]:
    """Yield ever shorter rules that turn `old` into `new`: (`a.fc`, `b.fc`), then (`a`, `b`)."""
    while True:
        yield old, new
        (old_above, _, old_end), (new_above, _, new_end) = old.rpartition("."), new.rpartition(".")
        if not old or not new or old_end != new_end:
            return
        old, new = old_above, new_above


def in_recipe(rule: RenameRule) -> RenameRule:
    """One of `--rename`'s rules, as a recipe spells it."""
    return rule if rule[0].startswith(REGEX) else (literal(rule[0]), literal(rule[1]))


def as_patterns(rules: Sequence[RenameRule], found: Sequence[Family]) -> list[RenameRule]:
    """A recipe's pairs that do just what the `prefix_rules` do, from their `safe_families`."""
    others = [rule for rule in rules if rule[0].startswith(REGEX)]
    return others + [(one.pattern[0], one.pattern[1]) for one in found]


def as_expressions(
    rules: Sequence[RenameRule], found: Sequence[Family], keys: Collection[str]
) -> list[RenameRule]:
    """The same for `--rename`, where a rule that recurs is one regular expression."""
    result = [rule for rule in rules if rule[0].startswith(REGEX)]
    if len(rules) <= 3 or len(result) + len(found) == len(rules):
        return list(rules)
    for (old, new), rows in (one for family in found for one in _without_offsets(family)):
        names = re.findall(r"{(\w)}", old)
        is_simple = len(set(names)) == len(names) and not re.search(r"{{|}}|{\w[+-]", old + new)
        if len(rows) == 1 or not is_simple:
            result += ((row[0], row[1]) for row in rows)
            continue
        search = r"(\d+)".join(map(re.escape, re.split(r"{\w}", old)))
        new = replacement(new)
        for number, name in enumerate(names, 1):
            new = re.sub(rf"{{{name}}}(?![0-9])", rf"\\{number}", new)
        result.append((rf"{REGEX}^{search}(?=\.|$)", new))
    if len(result) >= len(rules):
        return list(rules)
    short, long = Renamer(result), Renamer(rules)
    return result if all(short(key) == long(key) for key in keys) else list(rules)


def _without_offsets(family: Family) -> list[Family]:
    """A regular expression cannot add, so each number with an offset gets a family of its own."""
    if not (names := re.findall(r"{(\w)[+-]", family.pattern[1])) or len(family.rows) == 1:
        return [family]
    rule = Rule(family.pattern[0], family.pattern[1:])
    groups: dict[tuple[str, ...], list[Names]] = {}
    for row in family.rows:
        found = rule.match(row[0]) or {}
        groups.setdefault(tuple(found.get(name, "") for name in names), []).append(row)
    return [one for rows in groups.values() for one in families(rows)]


def safe_families(rules: Sequence[RenameRule], keys: Collection[str]) -> list[Family]:
    """The plain rules in families, less those whose pattern would move another key too."""
    plain = [rule for rule in rules if not rule[0].startswith(REGEX)]
    if len(plain) > _SAMPLE and len(families(plain[:_SAMPLE])) == _SAMPLE:
        return list(map(as_is, plain))  # such as `net.2` to `net.1`, and `net.4` to `net.2`
    found = families(plain)
    recurring = [one for one in found if len(one.rows) > 1]
    if len(recurring) * len(keys) > _MOST_TRIALS:
        return list(map(as_is, plain))
    rename = Renamer(rules if recurring else ())

    def is_safe(one: Family) -> bool:
        try:
            moved = first_matches([Rule(one.pattern[0], one.pattern[1:])], keys)
        except Unsuited:
            return False
        return all(rename(key) == new for key, (_, new) in moved.items())

    kept = ([one] if len(one.rows) == 1 or is_safe(one) else map(as_is, one.rows) for one in found)
    return [one for group in kept for one in group]


def renames(pairs: Sequence[RenameRule]) -> list[dict[str, Any]]:
    """The step of a recipe that applies these pairs at once."""
    if len(pairs) == 1:
        return [{"rename": pairs[0][0], "to": pairs[0][1]}]
    return [{"rename": [list(pair) for pair in pairs]}] if pairs else []


Data = dict[str, Any]

_PART = "\N{OBJECT REPLACEMENT CHARACTER}"  # holds the place of a stacked part's number
_IN_PLACE = ("rearrange", "resize", "resample")


def worded(step: Step, state: StateDict) -> list[Data]:
    """The steps of a recipe that do to `state` what `step` does."""
    keys = state.entries
    match step:
        case Replay():
            return [dict(data) for data in step.recipe.steps]
        case FoldAll():
            return [_fold(one, state) for one, _ in step.steps(state)]
        case ApplyScales() | MergeOwn():
            return [_fold(step, state)]
        case MergeAdapters():
            return [{"lora": one.paths[0], **one.stated.fields()} for one in step.one_by_one()]
        case Rename():
            return renames(list(map(in_recipe, step.rules)))
        case Move():
            return _moves({old: new for old, new in step.keys.items() if old != new}, keys)
        case Exclude():
            return excludes(step.globs, keys)
        case Drop():
            return excludes(globs_for(step.keys, keys), keys)
        case FillTies():
            pairs = step.sources.items()
            return [{"tie": literal(old), "to": literal(new)} for new, old in pairs]
        case CarryCounters():
            return [{"restore": old, "to": new} for old, new in step.keys.items()]
        case AdoptStrays():
            return [{"restore": key} for key in step.keys]
        case Reshape():
            turns = {k: Rearrange.squeezing(keys[k].shape, new) for k, new in step.shapes.items()}
            return [data for one in in_place(turns) for data in worded(one, state)]
        case Rebuild():
            return _rebuilds(step, state)
    return []  # the others change no key and no value


def _moves(moves: Mapping[str, str], keys: Collection[str]) -> list[Data]:
    if not moves:
        return []
    rules = prefix_rules(moves, [key for key in keys if key not in moves])
    return renames(as_patterns(rules, safe_families(rules, keys)))


def excludes(globs: Sequence[str], keys: Collection[str]) -> list[Data]:
    """A glob that matches no key is optional: it is there for a target's own keys."""
    matcher, steps = GlobSet(globs), []
    for key in keys:
        matcher(key)
    for extra in ({}, {"optional": True}):
        if own := [glob for glob in globs if (glob in matcher.matched) != bool(extra)]:
            steps.append({"exclude": own if own[1:] else own[0], **extra})
    return steps


def _fold(step: Step, state: StateDict) -> Data:
    """The step that folds all of one kind."""
    if isinstance(step, Rebuild):
        return {"fold": "*", **step.transform.settings()}
    if isinstance(step, MergeOwn):
        return {"fold": "*", "kind": "lora", **step.stated.fields()}
    assert isinstance(step, ApplyScales)
    block = step.block or stated_block(state)
    return {"fold": "*", "kind": "fp8", **({"block": list(block)} if block else {})}


def _rebuilds(step: Rebuild, state: StateDict) -> list[Data]:
    transform = step.transform
    if isinstance(transform, Fold):
        own = {job.destinations[0] for job in step.jobs}
        others = [j for j in folding_jobs(state, transform.kind) if j.destinations[0] not in own]
        names = [k for j in others for k in (*j.sources, *j.destinations, parent(j.sources[0]))]
        globs = globs_for([job.destinations[0] for job in step.jobs], names) if others else ["*"]
        return [{"fold": globs if globs[1:] else globs[0], **transform.settings()}]
    by_row: dict[Names, list[Job]] = {}
    for job in step.jobs:
        row = _row(transform.verb, job)
        is_modules = len(set(map(leaf, row))) == 1 and all(map(parent, row))
        is_modules &= transform.verb in ("concat", "split")
        by_row.setdefault(tuple(map(parent, row)) if is_modules else row, []).append(job)
    return list(_by_families(transform, by_row, state))


def _by_families(
    transform: Transform, by_row: Mapping[Names, list[Job]], state: StateDict
) -> Iterator[Data]:
    jobs = (job for own in by_row.values() for job in own)
    counts = {len(job.sources) for job in jobs} if transform.verb == "concat" else {0}
    for known in sorted(counts):
        rows = [row for row in by_row if known in (0, len(row) - 1)]
        for one in families(rows, known or 1):
            yield from _exact(transform, one, by_row, state)


def _row(verb: str, job: Job) -> Names:
    """The names that the job would have in a step of its own."""
    if verb == "stack":
        return _with_part(job.sources), *job.destinations
    if verb == "zeros":
        return job.destinations
    if verb == "unstack":
        return *job.sources, _with_part(job.destinations)
    return job.sources if verb in _IN_PLACE else (*job.sources, *job.destinations)


def _with_part(keys: Names) -> str:
    start = next(at for at, char in enumerate(keys[0]) if char != keys[1][at])
    return keys[0][:start] + _PART + keys[0][start + 1 :]


def _exact(
    transform: Transform, family: Family, by_row: Mapping[Names, list[Job]], state: StateDict
) -> Iterator[Data]:
    """One step for the family; or else for its keys, where it names modules; or for each job."""
    jobs = [job for row in family.rows for job in by_row[row]]
    data = _data(transform, family.pattern)
    with contextlib.suppress(Unsuited):
        found = binder_for(data)(state).step
        if isinstance(found, Rebuild) and sorted(found.jobs) == sorted(jobs):
            yield data
            return
    rows = {_row(transform.verb, job): [job] for job in jobs}
    if list(rows) != family.rows:
        yield from _by_families(transform, rows, state)
    elif len(jobs) > 1:
        yield from (one for row in rows for one in _exact(transform, as_is(row), rows, state))
    else:
        row, count = _row(transform.verb, jobs[0]), len(jobs[0].sources)
        spelt = (*map(exactly, row[:count]), *map(replacement, row[count:]))
        yield _data(transform, as_is(row).pattern if "stack" in transform.verb else spelt)


def _data(transform: Transform, names: Names) -> Data:
    first, *rest = (name.replace(_PART, "{part}") for name in names)
    verb = transform.verb
    if verb == "concat":
        return {verb: [first, *rest[:-1]], "to": rest[-1], **transform.settings()}
    to = {"to": rest if rest[1:] else rest[0]} if rest else {}
    return {verb: first, **to, **transform.settings()}
