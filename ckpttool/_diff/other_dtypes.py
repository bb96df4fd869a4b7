"""`diff --ignore-dtype`: judging tensors of two dtypes by their values alone."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ckpttool._base.hints import phrase, spelt
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import counted
from ckpttool._diff.changes import Change
from ckpttool._diff.distances import Tolerance
from ckpttool._diff.structure import has_numbers

# The most that rounding to each moves a value, widest first.
_ROUNDING = {
    "float32": Tolerance(6e-8, 1e-45),
    "float16": Tolerance(5e-4, 3e-8),
    "bfloat16": Tolerance(4e-3, 1e-40),
    "float8_e4m3fn": Tolerance(0.07, 1e-3),
    "float8_e5m2": Tolerance(0.13, 8e-6),
}


def judge_by_values(
    a: Mapping[str, Any], b: Mapping[str, Any], changes: dict[str, Change], given: Tolerance | None
) -> list[Note]:
    """Drop each change of dtype whose values agree, and call the others changes of value."""
    others = [
        change
        for key, change in changes.items()
        if change.kind == "dtype" and (given is None or all(map(has_numbers, (a[key], b[key]))))
    ]
    for change in others:
        if change.max_abs is None:
            del changes[change.key]
        else:
            changes[change.key] = dataclasses.replace(change, kind="value")
    if not others:
        return []
    hint = None
    if given == Tolerance() and (own := rounding_options(c for c in others if c.key in changes)):
        hint = phrase("values must still be equal; {} allows for a cast's rounding", spelt(own))
    message = f"the dtypes of {counted(len(others), 'tensor')} differ, and were ignored"
    return [Note("dtypes-ignored", message, hint)]


def rounding_options(changes: Iterable[Change]) -> list[Option]:
    """The tolerances within which a cast between these dtypes stays."""
    names = {(side or {}).get("dtype") for change in changes for side in (change.a, change.b)}
    if not (found := [rounding for name, rounding in _ROUNDING.items() if name in names]):
        return []
    rtol, atol = map(max, zip(*found, strict=True))
    return [Option("rtol", (f"{rtol:g}",)), Option("atol", (f"{atol:g}",))]
