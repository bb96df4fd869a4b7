"""Turning pairs of keys into the few rename rules that would move exactly those."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ckpttool._base.keys import ancestors
from ckpttool._weights.recipes.names import (
    REGEX,
    Family,
    Names,
    Rule,
    as_is,
    families,
    moves_by,
    rename,
)
from ckpttool._weights.rules import RenameRule
from ckpttool._weights.steps.base import RecipeStep, Unsuited

_SAMPLE = 1000  # if no two of so many rules are alike, the rest are not worth a look
_MOST_TRIALS = 5_000_000  # of a pattern on a key; plain rules cost nothing, however many


def prefix_rules(moves: Mapping[str, str], staying: Collection[str]) -> list[RenameRule]:
    """Return rules that carry out `moves`, such as `("old", "new")` for all of `old.*`.

    They leave the `staying` keys alone. No key matches two of them.
    """
    *_, (old, new) = _shortenings(*next(iter(moves.items())))
    if old and new and _is_plain(old, new) and _moves_just(f"{old}.", f"{new}.", moves, staying):
        return [(old, new)]  # the usual case
    under = Counter(path for key in (*moves, *staying) for path in (key, *ancestors(key)))
    options = {old: list(_shortenings(old, new)) for old, new in moves.items()}
    votes = Counter(rule for rules in options.values() for rule in rules)

    def shortest(old: str) -> RenameRule:
        """Return the shortest rule with which every key under its prefix agrees."""
        for prefix, new in reversed(options[old]):
            if votes[prefix, new] == under[prefix] and _is_plain(prefix, new):
                return (prefix, new) if prefix else (f"{REGEX}^", f"{replacement(new)}.")
        # A tensor whose key is also a module's path, or that a prefix rule cannot spell.
        return exactly(old), replacement(moves[old])

    return list(dict.fromkeys(map(shortest, moves)))


def exactly(key: str) -> str:
    """Return a name that matches this key, and none under it."""
    return rf"{REGEX}^{re.escape(key)}\Z"


def replacement(text: str) -> str:
    """Escape the text, for use as a regular expression's replacement."""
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


class FoldedRules:
    """Rules of the `rename` option, with those that recur in numbered blocks folded into one.

    `h.0.q`, `h.1.q` and so on are folded only if the pattern moves no other of the `keys`.
    """

    def __init__(self, rules: Sequence[RenameRule], keys: Collection[str]) -> None:
        self._rules, self._keys = list(rules), keys
        self._regexes = [rule for rule in rules if rule[0].startswith(REGEX)]
        self._families = _safe_families(rules, keys)

    def in_recipe(self) -> list[RecipeStep]:
        """Return them as a recipe's step, in which a family is a name such as `h.{n}.q`."""
        patterns = [(one.pattern[0], one.pattern[1]) for one in self._families]
        return rename_step(self._regexes + patterns)

    def for_option(self) -> list[RenameRule]:
        """Return them for the option, where a family is one regular expression."""
        rules, keys = self._rules, self._keys
        if len(rules) <= 3 or len(self._regexes) + len(self._families) == len(rules):
            return rules
        short = self._regexes + _as_regexes(self._families)
        is_better = len(short) < len(rules) and moves_by(short, keys) == moves_by(rules, keys)
        return short if is_better else rules


def _as_regexes(found: Sequence[Family]) -> list[RenameRule]:
    """Return a regular expression for each family, or its own rules where none can say it."""
    result: list[RenameRule] = []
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
    return result


def _without_offsets(family: Family) -> list[Family]:
    """Split a family by each number that has an offset, since a regular expression cannot add."""
    if not (names := re.findall(r"{(\w)[+-]", family.pattern[1])) or len(family.rows) == 1:
        return [family]
    rule = Rule(family.pattern[0], family.pattern[1:])
    groups: dict[tuple[str, ...], list[Names]] = {}
    for row in family.rows:
        found = rule.match(row[0]) or {}
        groups.setdefault(tuple(found.get(name, "") for name in names), []).append(row)
    return [one for rows in groups.values() for one in families(rows)]


def _safe_families(rules: Sequence[RenameRule], keys: Collection[str]) -> list[Family]:
    """Group the plain rules in families. One whose pattern would move another key is split up."""
    plain = [rule for rule in rules if not rule[0].startswith(REGEX)]
    if len(plain) > _SAMPLE and len(families(plain[:_SAMPLE])) == _SAMPLE:
        return list(map(as_is, plain))  # such as `net.2` to `net.1`, and `net.4` to `net.2`
    found = families(plain)
    recurring = [one for one in found if len(one.rows) > 1]
    if len(recurring) * len(keys) > _MOST_TRIALS:
        return list(map(as_is, plain))
    wanted = moves_by(rules, keys) if recurring else {}

    def is_safe(one: Family) -> bool:
        try:
            moved = rename([Rule(one.pattern[0], one.pattern[1:])], keys).moves
        except Unsuited:
            return False
        return all(wanted.get(key, key) == new for key, new in moved.items())

    kept = ([one] if len(one.rows) == 1 or is_safe(one) else map(as_is, one.rows) for one in found)
    return [one for group in kept for one in group]


def rename_step(pairs: Sequence[RenameRule]) -> list[RecipeStep]:
    """Return the step of a recipe that applies these pairs at once, if there are any."""
    if len(pairs) == 1:
        return [{"rename": pairs[0][0], "to": pairs[0][1]}]
    return [{"rename": [list(pair) for pair in pairs]}] if pairs else []
