"""Turning pairs of keys into the few `--rename` rules that would move exactly those."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from ckpttool._core.keys import ancestors, is_index
from ckpttool._core.rules import REGEX, Rename, Renamer
from ckpttool._core.text import counted
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing import Pairing


def explain_renames(evidence: Evidence) -> None:
    pairing = Pairing(evidence)
    moves = pairing.moves
    if not moves:
        return
    rules = rules_for(moves, evidence)
    shifted = all(
        is_index(old.rpartition(".")[2]) and is_index(new.rpartition(".")[2]) for old, new in rules
    )
    example = " to ".join(next(iter(moves.items())))
    proof = "equal bytes" if pairing.by_bytes else "their shapes"
    advice = None
    if pairing.by_order:
        advice = "some layers have the same shapes and were paired by their order alone; check them"
    what = "shifted in a Sequential" if shifted else "renamed or moved"
    message = f"{counted(len(moves), 'key')} {what}, judging by {proof}, such as {example}"
    keys = dict.fromkeys((*moves, *moves.values()))
    evidence.explain(
        "shifted" if shifted else "renamed", message, keys, flags=flags_of(rules), advice=advice
    )


def flags_of(rules: Iterable[Rename]) -> list[str]:
    return [word for rule in rules for word in ("--rename", *rule)]


def rules_for(moves: Mapping[str, str], evidence: Evidence) -> list[Rename]:
    """Rules that carry out `moves`, and leave alone every key that is in its place."""
    ours, theirs = evidence.a_rule_keys, evidence.b_rule_keys
    wanted = {ours.get(old, old): theirs.get(new, new) for old, new in moves.items()}
    staying = [ours.get(key, key) for key in evidence.a if key not in moves and key in evidence.b]
    *_, (old, new) = _prefix_rules(*next(iter(wanted.items())))
    if old and new and _moves_just(f"{old}.", f"{new}.", wanted, staying):  # the usual case
        return [(old, new)]
    under = Counter(path for key in (*wanted, *staying) for path in (key, *ancestors(key)))
    options = {old: list(_prefix_rules(old, new)) for old, new in wanted.items()}
    votes = Counter(rule for rules in options.values() for rule in rules)
    # The shortest rule with which every key under its prefix agrees.
    chosen = (
        next(r for r in reversed(rules) if votes[r] == under[r[0]]) for rules in options.values()
    )
    rules = [
        (old or f"{REGEX}^", new if old else f"{_literal(new)}.")
        for old, new in dict.fromkeys(chosen)
    ]
    if len(rules) > 3 and len(patterns := _as_patterns(rules)) <= min(len(rules) - 1, 20):
        rename = Renamer(patterns)
        if all(rename(old) == new for old, new in wanted.items()) and all(
            rename(k) == k for k in staying
        ):
            return patterns
    return rules


def _moves_just(old: str, new: str, wanted: Mapping[str, str], staying: Iterable[str]) -> bool:
    moved = (key.startswith(old) and new + key[len(old) :] == to for key, to in wanted.items())
    return all(moved) and not any(f"{key}.".startswith(old) for key in staying)


def _prefix_rules(old: str, new: str) -> Iterator[Rename]:
    """From the whole keys to the shortest prefixes, while what follows them is the same."""
    while True:
        yield old, new
        (old_above, _, old_end), (new_above, _, new_end) = old.rpartition("."), new.rpartition(".")
        if not old or not new or old_end != new_end:
            return
        old, new = old_above, new_above


def _as_patterns(rules: Iterable[Rename]) -> list[Rename]:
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
