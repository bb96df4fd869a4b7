"""What libraries leave in keys that a plain model lacks, and that goes only on request."""

import re
from collections.abc import Collection

from ckpttool._base.hints import Words, option, phrase, repairing, spelt
from ckpttool._base.keys import folded, leaf
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import counted, listed
from ckpttool._conventions.names import (
    CHILD,
    FIRST_KEY,
    FIRST_KEY_ENDS,
    FOLDABLE,
    LIBRARY_PREFIXES,
    PROFILER_BUFFERS,
    SCHEMES,
    Scheme,
)
from ckpttool._weights.lora.keys import foreign_keys, is_adapter, is_unmerged
from ckpttool._weights.plan import Plan
from ckpttool._weights.steps.keys import Drop, Move

HOW_TO_MERGE = phrase(
    "{} merges them, with the lora_alpha of their training for ALPHA (for rsLoRA, times the root "
    "of the rank)",
    spelt([Option("fold"), Option("lora_alpha", ("ALPHA",))]),
)

Parts = dict[str, tuple[Scheme, tuple[str, ...]]]  # by the plain tensor's key


def how_to_merge_foreign(keys: Collection[str]) -> Words:
    """Return the hint for an adapter that is not peft's LoRA."""
    if any(leaf(key) not in ("lora_A", "lora_B") for key in keys):
        return "merge it with the library that trained it"
    return phrase(
        "loralib adds these to the weights in eval(), and no file shows whether that ran; save the "
        "whole model after eval(), and then, instead of folding, use {}",
        option("exclude", "*lora_[AB]"),
    )


def reparametrized(keys: Collection[str]) -> Parts:
    """Find the weights that are stored in parts: `fc.weight` as `fc.weight_g` and `fc.weight_v`."""
    firsts = [key for key in keys if key.endswith(FIRST_KEY_ENDS)]
    present, found = set(keys if firsts else ()), {}
    for key in firsts:
        if match := re.fullmatch(FIRST_KEY, key):
            prefix, tensor = match[1], match[2] or match[3]
            for scheme in SCHEMES:
                group = tuple(prefix + template.format(tensor) for template in scheme.keys)
                if group[0] == key and present.issuperset(group):
                    found[prefix + tensor] = scheme, group
                    break
    return found


def profiler_keys(keys: Collection[str]) -> list[str]:
    return [key for key in keys if key.endswith(PROFILER_BUFFERS) and leaf(key) in PROFILER_BUFFERS]


def library_prefix(keys: Collection[str]) -> tuple[str, list[str]]:
    """Return the prefix that libraries put before every key, and those libraries' names.

    The prefix includes any `module.` that follows theirs.
    """
    prefix = ""
    libraries: list[str] = []
    first = next(iter(keys), "")
    while True:
        known = (*LIBRARY_PREFIXES, f"{CHILD}.") if prefix else LIBRARY_PREFIXES
        more = next((one for one in known if first.startswith(prefix + one)), None)
        if more is None or not all(key.startswith(prefix + more) for key in keys):
            return prefix, libraries
        if LIBRARY_PREFIXES.get(more) == "PEFT" and is_adapter(keys):
            return prefix, libraries  # only peft loads one, and it needs its prefix
        prefix += more
        libraries += [LIBRARY_PREFIXES[more]] if more in LIBRARY_PREFIXES else []


def removed(plan: Plan) -> Plan:
    """Return the plan with libraries' prefixes and profilers' counters removed."""
    prefix, libraries = library_prefix(plan.weights.entries)
    if prefix:
        message = f"removed {prefix}, the prefix of {' and '.join(libraries)}"
        moves = {key: key[len(prefix) :] for key in plan.weights.entries}
        if f".{CHILD}." in prefix:  # it is no longer in doubt
            plan = plan.withdrawing("inner-module")
        plan = plan.then([Move(moves, ("unwrapped",))]).noting(Note("mended", message))
    if counters := profiler_keys(plan.weights.entries):
        message = f"left out {counted(len(counters), 'counter')} of a profiler, which is harmless"
        plan = plan.then([Drop(tuple(counters), ("excluded",))]).noting(Note("mended", message))
    return plan


def leftover_notes(keys: Collection[str]) -> list[Note]:
    """Say what would keep these weights out of a plain model, and what would mend it."""
    notes = []
    hint = phrase("{} mends it", repairing("auto"))
    prefix, libraries = library_prefix(keys)
    if prefix:
        message = f"every key starts with {prefix}, as {' and '.join(libraries)} saves them"
        notes.append(Note("library-prefix", message, hint))
    if counters := profiler_keys(keys):
        message = f"a profiler left {counted(len(counters), 'counter')} among the weights"
        notes.append(Note("profiler-counters", message, hint))
    if (foreign := foreign_keys(keys)) and not is_adapter(keys):
        message = (
            f"the weights have an adapter that a plain model lacks: {listed(folded(foreign), 2)}"
        )
        notes.append(Note("unmerged-lora", message, how_to_merge_foreign(foreign), level="warning"))
    elif is_unmerged(keys):
        message = "the weights have LoRA layers that are not merged, which a plain model lacks"
        notes.append(Note("unmerged-lora", message, HOW_TO_MERGE))
    parts = reparametrized(keys)
    for kind in FOLDABLE:
        if plain := [key for key, (scheme, _) in parts.items() if scheme.kind == kind]:
            message = f"{listed(folded(plain), 2)}: saved under {kind.replace('-', ' ')}"
            notes.append(Note("foldable", message, phrase("for a model without it, use {fold}")))
    return notes
