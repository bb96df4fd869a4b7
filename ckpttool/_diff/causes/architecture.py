"""Parts that only one side has: a norm's statistics, more blocks, or anything else."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ckpttool._base.hints import Words, identifying, phrase
from ckpttool._base.keys import ancestors, folded, is_index, join, leaf, parent, pattern
from ckpttool._base.text import counted, listed
from ckpttool._conventions.norms import COUNTER, MEAN, STATISTICS
from ckpttool._conventions.words import EXCLUSIVE
from ckpttool._diff.causes.sizes import is_a_head
from ckpttool._diff.causes.trained_parts import spare_keys
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.layers import layers_of, shape_of, template
from ckpttool._tensor.lazy import without_ones

_CONTESTED = phrase(
    "they may be the missing ones in another form, so do not drop them; "
    "say what they become with {rename} or {recipe}"
)


def explain_norm_swap(evidence: Evidence) -> None:
    """Find layers that are BatchNorm on one side and a norm without statistics on the other."""
    _explain_old_instance_norm(evidence)
    for (kind, _, has), (_, other, lacks) in evidence.both_ways():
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
        if not keys:
            continue
        message = (
            f"{listed(folded(layers), 3)}: BatchNorm in {has}, but a norm without statistics "
            f"(GroupNorm, LayerNorm) in {lacks}"
        )
        advice = (
            "the maths differs, so build the model with BatchNorm, or expect to fine-tune"
            if kind == "unexpected"
            else "run update_bn and expect to fine-tune"
        )
        is_file = kind == "missing" or not evidence.is_target
        if is_file and not any(leaf(key) in STATISTICS for key in other):
            message += ", unless only its parameters were saved"
            advice = f"if so, update_bn is all it needs; if not, {advice}"
        if kind == "missing":
            evidence.exclude("norm-swapped", message, keys, lossy=True, hint=advice)
        else:  # without its statistics the rest would fit, and compute something else
            evidence.explain("norm-swapped", message, keys, hint=advice)


def _explain_old_instance_norm(evidence: Evidence) -> None:
    """Find the statistics that InstanceNorm saved by default before torch 0.4.

    Such files are too old to have `num_batches_tracked`.
    """
    keys = [
        key
        for key in evidence.keys("unexpected")
        if leaf(key) in STATISTICS and join(parent(key), COUNTER) not in evidence.a
        and "InstanceNorm" in evidence.b_classes.get(parent(key), "")
    ]  # fmt: skip
    message = f"{listed(folded(keys), 3)}: statistics that an old torch saved for InstanceNorm"
    advice = "if the old model used them, build the layers with track_running_stats=True instead"
    evidence.exclude("norm-swapped", message, keys, lossy=True, hint=advice)


def explain_moved_end(evidence: Evidence) -> None:
    """Find a stack of another depth, whose last layer would otherwise look like a new head."""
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
        evidence.explain("block-count", message, keys, hint=identifying())


def explain_blocks(evidence: Evidence) -> None:
    """Find numbered blocks that only one side has, and that look like the other side's."""
    for (kind, own, _), (other_kind, other, _) in evidence.both_ways():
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
        if all(len(shape_of(own[key]) or ()) < 2 for group in extra.values() for key in group):
            continue  # a norm in a Sequential is no block
        counts = [_block_counts(side) for side in (evidence.a, evidence.b)]
        sizes = [
            f"{path or 'the top level'} has {counts[0][path]} against {counts[1][path]}"
            for path in extra
        ]
        more = "more" if kind == "unexpected" else "fewer"
        keys = [key for group in extra.values() for key in group]
        message = f"{evidence.a_name} has {more} repeated blocks: {listed(sizes, 3)}"
        rest = evidence.keys(other_kind)
        if _could_be_each_others(evidence, *(keys, rest)[:: 1 if kind == "unexpected" else -1]):
            continue
        advice = identifying()
        if kind == "unexpected":  # without them the rest would fit, and compute something else
            evidence.explain("block-count", message, keys, hint=advice)
        else:
            advice += "; with this remedy the extra blocks are left untrained"
            evidence.exclude("block-count", message, keys, lossy=True, hint=advice)


def explain_lone_keys(evidence: Evidence) -> None:
    """Explain the missing and unexpected keys for which no better cause was found."""
    missing, unexpected = evidence.keys("missing"), evidence.keys("unexpected")

    def only_in(name: str, keys: Sequence[str]) -> str:
        where = listed(folded(evidence.stored(keys)))
        return f"{counted(len(keys), 'key')} only in {name}: {where}"

    # Excluding would otherwise hide that it is another model, or drop what the other side needs.
    is_contested = _could_be_each_others(evidence, unexpected, missing)
    if is_contested or not evidence.mostly_matches():
        evidence.explain("missing", only_in(evidence.b_name, missing), missing)
        advice: Words | None = _CONTESTED if is_contested else None
    else:
        advice = "only if they may keep their initial values" if evidence.is_target else None
        fields = {"lossy": True, "adapts": is_a_head(missing, evidence.a), "hint": advice}
        evidence.exclude("missing", only_in(evidence.b_name, missing), missing, **fields)
        spare = spare_keys(evidence)
        fields = {"lossy": True, "adapts": is_a_head(spare, evidence.b)}
        evidence.exclude("unexpected", only_in(evidence.a_name, spare), spare, **fields)
        advice = "they lie among layers that stay, so the outputs would change without them"
    keys = evidence.keys("unexpected")
    evidence.explain("unexpected", only_in(evidence.a_name, keys), keys, hint=advice)


def _could_be_each_others(evidence: Evidence, ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Whether some of a's lone tensors have a size of b's, and so may be those in another form."""

    def sizes(keys: Sequence[str], entries: Mapping[str, Any]) -> set[tuple[bool, int]]:
        found = set()
        for layer in layers_of(keys, entries) if ours and theirs else ():
            for key in () if layer.words & EXCLUSIVE else layer.keys.values():
                shape = without_ones(shape_of(entries[key]))
                found |= {(len(shape) > 1, size) for size in shape[:2]}
                found |= {(is_matrix, math.prod(shape)) for is_matrix in (False, True) if shape}
        return found

    return not sizes(ours, evidence.a).isdisjoint(sizes(theirs, evidence.b))


def _block_counts(entries: Mapping[str, Any]) -> Counter[str]:
    """Count the numbered children of each module."""
    blocks = {path for key in entries for path in (key, *ancestors(key)) if is_index(leaf(path))}
    return Counter(map(parent, blocks))
