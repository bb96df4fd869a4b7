"""Parts that only one side has: a norm's statistics, more blocks, or anything else."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ckpttool._base.keys import ancestors, folded, is_index, join, leaf, parent, pattern
from ckpttool._base.options import phrase
from ckpttool._base.text import counted, listed
from ckpttool._conventions.norms import MEAN, STATISTICS
from ckpttool._conventions.words import EXCLUSIVE
from ckpttool._diff.causes.sizes import is_a_head
from ckpttool._diff.changes import Kind
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.layers import layers_of, shape_of, template, without_ones

_CONTESTED = phrase(
    "they may be the missing ones in another form, so do not drop them; "
    "say what they become with {rename} or {recipe}"
)


def explain_norm_swap(evidence: Evidence) -> None:
    """Find layers that are BatchNorm on one side and a norm without statistics on the other."""
    sides: tuple[tuple[Kind, str, str, str], ...] = (
        ("unexpected", evidence.a_name, evidence.b_name, "the maths differs; expect to fine-tune"),
        ("missing", evidence.b_name, evidence.a_name, "run update_bn and expect to fine-tune"),
    )  # fmt: skip
    for kind, has, lacks, advice in sides:
        other = evidence.b if kind == "unexpected" else evidence.a
        layers = [
            parent(key)
            for key in evidence.keys(kind)
            if leaf(key) == MEAN and join(parent(key), "weight") in other
        ]
        keys = [
            k
            for layer in layers
            for name in STATISTICS
            if evidence.is_a(k := join(layer, name), kind)
        ]
        if keys:
            message = (
                f"{listed(folded(layers), 3)}: BatchNorm in {has}, but a norm without statistics "
                f"(GroupNorm, LayerNorm) in {lacks}"
            )
            is_file = kind == "missing" or not evidence.is_target
            if is_file and not any(leaf(key) in STATISTICS for key in other):
                message += ", unless only its parameters were saved"
                advice = f"if so, update_bn is all it needs; if not, {advice}"
            evidence.exclude("norm-swapped", message, keys, lossy=True, advice=advice)


def explain_moved_end(evidence: Evidence) -> None:
    """A stack with more layers has its last under another number, which looks like a new head."""
    a, b = evidence.a, evidence.b
    loose: dict[Hashable, list[str]] = {}
    for side, own in ((a, evidence.keys("unexpected")), (b, evidence.keys("missing"))):
        for key in own:
            loose.setdefault((template(key), shape_of(side[key]), side is a), []).append(key)
    families = {
        template(parent(key))
        for key in (evidence.keys("shape") if loose else ())
        if len(a[key].shape) > 1
        and any((template(key), x[key].shape, x is b) in loose for x in (a, b))
    }
    keys = [key for key in evidence.changes if template(parent(key)) in families]
    depths = [
        len({parent(key) for key in side if template(parent(key)) in families}) for side in (a, b)
    ]
    if keys and depths[0] != depths[1]:
        more = "more" if depths[0] > depths[1] else "fewer"
        message = (
            f"{evidence.a_name} has {more} layers in a stack, {depths[0]} against {depths[1]}, "
            f"so they no longer line up: {listed(folded(dict.fromkeys(map(parent, keys))), 3)}"
        )
        evidence.explain("block-count", message, keys, advice="check the model's depth setting")


def explain_blocks(evidence: Evidence) -> None:
    """Find numbered blocks that only one side has, and that look like the other side's."""
    sides: tuple[tuple[Kind, Mapping[str, Any]], ...] = (
        ("unexpected", evidence.b),
        ("missing", evidence.a),
    )
    for kind, other in sides:
        if not (loose := evidence.keys(kind)):
            continue
        patterns = set(map(pattern, other))
        paths = {path for key in other for path in ancestors(key)}
        extra: dict[str, list[str]] = {}
        for key in loose:
            block = next(
                (path for path in reversed([key, *ancestors(key)]) if path not in paths), ""
            )
            if is_index(leaf(block)) and pattern(key) in patterns:
                extra.setdefault(parent(block), []).append(key)
        if not extra:
            continue
        counts = [_block_counts(side, extra) for side in (evidence.a, evidence.b)]
        sizes = [
            f"{path or 'the top level'} has {counts[0][path]} against {counts[1][path]}"
            for path in extra
        ]
        more = "more" if kind == "unexpected" else "fewer"
        keys = [key for group in extra.values() for key in group]
        message = f"{evidence.a_name} has {more} repeated blocks: {listed(sizes, 3)}"
        advice = "check the model's depth setting first: with this remedy the extra blocks are " + (
            "dropped" if kind == "unexpected" else "left untrained"
        )
        rest = evidence.keys("missing" if kind == "unexpected" else "unexpected")
        if _could_be_each_others(evidence, *(keys, rest)[:: 1 if kind == "unexpected" else -1]):
            continue
        evidence.exclude("block-count", message, keys, lossy=True, advice=advice)


def explain_lone_keys(evidence: Evidence) -> None:
    sides: tuple[tuple[Kind, str], ...] = (
        ("missing", evidence.b_name),
        ("unexpected", evidence.a_name),
    )
    lone = {kind: evidence.keys(kind) for kind, _ in sides}
    # Excluding would otherwise hide that it is another model, or drop what the other side needs.
    is_contested = _could_be_each_others(evidence, lone["unexpected"], lone["missing"])
    for kind, name in sides:
        keys = lone[kind]
        message = (
            f"{counted(len(keys), 'key')} only in {name}: {listed(folded(evidence.stored(keys)))}"
        )
        if is_contested or not evidence.mostly_matches():
            advice = _CONTESTED if is_contested and kind == "unexpected" else None
            evidence.explain(kind, message, keys, advice=advice)
            continue
        is_left = kind == "missing" and evidence.is_target
        advice = "only if they may keep their initial values" if is_left else None
        adapts = is_a_head(keys, evidence.a if kind == "missing" else evidence.b)
        evidence.exclude(kind, message, keys, lossy=True, adapts=adapts, advice=advice)


def _could_be_each_others(evidence: Evidence, ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Whether trained tensors of a and unfilled ones of b have a size in common."""

    def sizes(keys: Sequence[str], entries: Mapping[str, Any]) -> set[tuple[bool, int]]:
        found = set()
        for layer in layers_of(keys, entries) if ours and theirs else ():
            for key in () if layer.words & EXCLUSIVE else layer.keys.values():
                shape = without_ones(shape_of(entries[key]))
                found |= {(len(shape) > 1, size) for size in shape[:2]}
                found |= {(is_matrix, math.prod(shape)) for is_matrix in (False, True) if shape}
        return found

    return not sizes(ours, evidence.a).isdisjoint(sizes(theirs, evidence.b))


def _block_counts(entries: Mapping[str, Any], containers: Mapping[str, Any]) -> dict[str, int]:
    blocks = {path for key in entries for path in (key, *ancestors(key)) if is_index(leaf(path))}
    counts = dict.fromkeys(containers, 0)
    for block in blocks:
        if parent(block) in counts:
            counts[parent(block)] += 1
    return counts
