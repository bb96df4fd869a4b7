"""Folding names that recur in numbered blocks: `h.0.q`, `h.1.q` and so on become `h.{n}.q`."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckpttool._weights.recipes.names import literal

Names = tuple[str, ...]

_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_PLACEHOLDERS = "nmkjihgfedcba"


class Family(NamedTuple):
    """Rows of names, and the one row of a recipe's names that stands for them."""

    pattern: Names
    rows: list[Names]


def families(rows: Sequence[Names], known: int = 1) -> list[Family]:
    """Group rows that differ only in their numbers.

    The first `known` names of a row are looked up, and must all show every number that varies. The
    others are made from them, so each of their numbers is one of those, with some offset.
    """
    groups: dict[tuple[Names, ...], list[tuple[Names, list[int]]]] = {}
    for row in rows:
        pieces = [_NUMBER.split(name) for name in row]
        numbers = [int(number) for name in pieces for number in name[1::2]]
        groups.setdefault(tuple(tuple(name[::2]) for name in pieces), []).append((row, numbers))
    return [one for texts, members in groups.items() for one in _folded(texts, members, known)]


def as_is(row: Names) -> Family:
    return Family(tuple(map(literal, row)), [row])


def _folded(
    texts: tuple[Names, ...], members: list[tuple[Names, list[int]]], known: int
) -> Iterator[Family]:
    if len(members) == 1:
        yield as_is(members[0][0])
        return
    columns = list(zip(*(numbers for _, numbers in members), strict=True))
    owners = [place for place, name in enumerate(texts) for _ in name[1:]]
    variables: dict[tuple[int, ...], tuple[str, int]] = {}  # by the steps from the first row
    spelt = []
    for place, (column, owner) in enumerate(zip(columns, owners, strict=True)):
        steps = tuple(number - column[0] for number in column)
        if not any(steps):
            spelt.append(str(column[0]))
            continue
        if owner == 0 and steps not in variables and len(variables) < len(_PLACEHOLDERS):
            variables[steps] = _PLACEHOLDERS[len(variables)], column[0]
        name, first = variables.get(steps, ("", 0))
        if not name or (owner < known and first != column[0]):
            parts: dict[int, list[tuple[Names, list[int]]]] = {}
            for member in members:
                parts.setdefault(member[1][place], []).append(member)
            yield from (one for part in parts.values() for one in _folded(texts, part, known))
            return
        spelt.append(f"{{{name}{column[0] - first:+}}}" if first != column[0] else f"{{{name}}}")
    numbers = iter(spelt)
    pattern = (
        literal(name[0]) + "".join(next(numbers) + literal(text) for text in name[1:])
        for name in texts
    )
    yield Family(tuple(pattern), [row for row, _ in members])
