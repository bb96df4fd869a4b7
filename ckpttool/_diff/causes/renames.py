"""Turning pairs of keys into the few rename rules that would move exactly those."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from ckpttool._base.keys import ancestors, is_index, leaf
from ckpttool._base.text import counted
from ckpttool._diff.causes.evidence import Evidence
from ckpttool._diff.causes.pairing import Pairing
from ckpttool._diff.structure import kind_of_change
from ckpttool._tensor.equality import same_value
from ckpttool._weights.rules import RenameRule
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.rename import REGEX, Rename, Renamer


def explain_renames(evidence: Evidence) -> None:
    """Pair unexpected keys with missing ones, and find the rules that move them there."""
    pairing = Pairing(evidence)
    moves = pairing.moves
    if not moves:
        return
    rules = rules_for(moves, evidence)
    carried = _carried_along(rules, moves, evidence)
    after = {**moves, **carried}
    if carried and len({after.get(key, key) for key in evidence.a}) < len(evidence.a):
        rules, carried = rules_for(moves, evidence, narrow=True), {}  # or they would collide
    shifted = all(is_index(leaf(old)) and is_index(leaf(new)) for old, new in rules)
    # A key that lands on a name and shape of b is mended too.
    a, b = evidence.a, evidence.b
    mended = moves | {
        o: n for o, n in carried.items() if n in b and kind_of_change(a[o], b[n]) in (None, "dtype")
    }
    what = "shifted in a Sequential" if shifted else "renamed or moved"
    equal = sum(
        old in pairing.by_bytes or (bool(pairing.by_bytes) and same_value(a[old], b[new]))
        for old, new in mended.items()
    )
    proof, advice = "equal bytes", None
    if equal < len(mended):
        proof = f"their shapes ({equal:,} with equal bytes)" if equal else "their shapes"
        advice = "check that each layer has the same role under its new name"
    if pairing.by_order:
        advice = "some layers have the same shapes and were paired by their order alone; check them"
    example = " to ".join(next(iter(moves.items())))
    message = f"{counted(len(mended), 'key')} {what}, judging by {proof}, such as {example}"
    keys = dict.fromkeys((*mended, *mended.values()))
    code = "shifted" if shifted else "renamed"
    evidence.explain(code, message, keys, remedy=renaming(rules), advice=advice)
    if evidence.changes:
        evidence.assume(moves | carried)


def _carried_along(
    rules: list[RenameRule], moves: Mapping[str, str], evidence: Evidence
) -> dict[str, str]:
    """The keys without a partner that the rules move as well."""
    rename, spelt = Renamer(rules), {bare: key for key, bare in evidence.b_rule_keys.items()}
    seen = {
        k: evidence.a_rule_keys.get(k, k) for k in evidence.keys("unexpected") if k not in moves
    }
    return {key: spelt.get(new, new) for key, old in seen.items() if (new := rename(old)) != old}


def renaming(rules: Iterable[RenameRule]) -> list[Step]:
    return [Rename(tuple(rules))]


def rules_for(
    moves: Mapping[str, str], evidence: Evidence, *, narrow: bool = False
) -> list[RenameRule]:
    """Return a few rules that carry out `moves`, such as `("old", "new")` for all of `old.*`.

    They leave alone each key that already matches b. If `narrow`, they leave every other key alone.
    """
    ours, theirs = evidence.a_rule_keys, evidence.b_rule_keys
    wanted = {ours.get(old, old): theirs.get(new, new) for old, new in moves.items()}
    staying = [
        ours.get(key, key)
        for key in evidence.a
        if key not in moves and (narrow or key in evidence.b)
    ]
    *_, (old, new) = _prefix_rules(*next(iter(wanted.items())))
    is_one_rule = old and new and _moves_just(f"{old}.", f"{new}.", wanted, staying)
    if is_one_rule and _is_plain_prefix(old, new):  # the usual case
        return [(old, new)]
    under = Counter(path for key in (*wanted, *staying) for path in (key, *ancestors(key)))
    options = {old: list(_prefix_rules(old, new)) for old, new in wanted.items()}
    votes = Counter(rule for rules in options.values() for rule in rules)

    def shortest(old: str) -> RenameRule:
        """The shortest rule with which every key under its prefix agrees."""
        for prefix, new in reversed(options[old]):
            if votes[prefix, new] == under[prefix] and _is_plain_prefix(prefix, new):
                return (prefix, new) if prefix else (f"{REGEX}^", f"{_literal(new)}.")
        # A tensor whose key is also a module's path, or that a prefix rule cannot spell.
        return rf"{REGEX}^{re.escape(old)}\Z", _literal(wanted[old])

    rules = list(dict.fromkeys(map(shortest, wanted)))
    if len(rules) > 3 and len(patterns := _as_patterns(rules)) <= min(len(rules) - 1, 20):
        rename = Renamer(patterns)
        if all(rename(old) == new for old, new in wanted.items()) and all(
            rename(k) == k for k in staying
        ):
            return patterns
    return rules


def _is_plain_prefix(old: str, new: str) -> bool:
    return not (old.startswith(REGEX) or old.endswith(".") or new.endswith("."))


def _moves_just(old: str, new: str, wanted: Mapping[str, str], staying: Iterable[str]) -> bool:
    moved = (key.startswith(old) and new + key[len(old) :] == to for key, to in wanted.items())
    return all(moved) and not any(f"{key}.".startswith(old) for key in staying)


def _prefix_rules(old: str, new: str) -> Iterator[RenameRule]:
    """Yield ever shorter rules that turn `old` into `new`: (`a.fc`, `b.fc`), then (`a`, `b`)."""
    while True:
        yield old, new
        (old_above, _, old_end), (new_above, _, new_end) = old.rpartition("."), new.rpartition(".")
        if not old or not new or old_end != new_end:
            return
        old, new = old_above, new_above


def _as_patterns(rules: Iterable[RenameRule]) -> list[RenameRule]:
    """One regular expression for each rule that recurs in numbered blocks."""
    patterns = []
    for old, new in rules:
        ours, theirs = old.split("."), new.split(".")
        numbers = [part for part in ours if is_index(part)]
        if not numbers or old.startswith(REGEX):
            patterns.append((old, new))
            continue
        # Leading numbers that the rule keeps become groups; a changed one stays as it is.
        kept = 0
        for number, other in zip(numbers, filter(is_index, theirs), strict=False):
            if number != other:
                break
            kept += 1
        search = r"\.".join(_with_groups(ours, kept, re.escape, lambda _: r"(\d+)"))
        replacement = _with_groups(theirs, kept, _literal, lambda n: rf"\{n}")
        patterns.append((rf"{REGEX}^{search}(?=\.|$)", ".".join(replacement)))
    return list(dict.fromkeys(patterns))


def _with_groups(
    segments: list[str], count: int, escape: Callable[[str], str], group: Callable[[int], str]
) -> list[str]:
    spelt, seen = [], 0
    for segment in segments:
        seen += is_index(segment)
        spelt.append(group(seen) if is_index(segment) and seen <= count else escape(segment))
    return spelt


def _literal(replacement: str) -> str:
    return replacement.replace("\\", "\\\\")
