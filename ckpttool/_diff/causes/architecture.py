"""Changes of architecture: another norm, another head, another size, more or fewer blocks."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from ckpttool._base.keys import ancestors, folded, is_index, join, leaf, parent, pattern
from ckpttool._base.text import counted, listed
from ckpttool._conventions.names import EMBEDDING, HEAD
from ckpttool._conventions.norms import COUNTER, HAND_WRITTEN, MEAN, STATISTICS
from ckpttool._diff.causes.evidence import Evidence, shape_of
from ckpttool._diff.causes.renames import renaming, rules_for
from ckpttool._diff.changes import Kind
from ckpttool._tensor.equality import same_tensor
from ckpttool._tensor.lazy import LazyTensor


def explain_hand_written_norm(evidence: Evidence) -> None:
    """Pair a hand-written norm's names, such as `gamma` and `beta`, with torch's."""
    for names in (HAND_WRITTEN, {new: old for old, new in HAND_WRITTEN.items()}):
        moves = {}
        for key in evidence.keys("unexpected"):
            if not key.endswith(tuple(names)):
                continue
            new = join(parent(key), names.get(leaf(key), leaf(key)))
            if evidence.is_a(new, "missing") and _numel(evidence.a[key]) == _numel(evidence.b[new]):
                moves[key] = new
        if not moves:
            continue
        used = {leaf(key) for key in moves}
        rules = [(rf"re:\.{old}$", f".{new}") for old, new in names.items() if old in used]
        if any(leaf(key) in used and (key not in moves or "." not in key) for key in evidence.a):
            rules = rules_for(moves, evidence)  # a LayerScale's gamma, say, must stay
        advice = "the maths may differ (where eps goes, which variance): compare the outputs"
        if not evidence.is_target and any(
            shape_of(evidence.a[o]) != shape_of(evidence.b[n]) for o, n in moves.items()
        ):
            advice += "; fitting a target also mends shapes such as [C, 1, 1]"
        where = listed(folded(dict.fromkeys(map(parent, moves))), 3)
        message = f"{where}: a hand-written norm's gamma and beta against weight and bias"
        evidence.explain(
            "gamma-beta", message, [*moves, *moves.values()], remedy=renaming(rules), advice=advice
        )


def _numel(value: Any) -> int | None:
    return getattr(value, "numel", None)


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
            evidence.explain(
                "norm-swapped", message, keys, remedy=evidence.excluding(keys), advice=advice
            )


def explain_counters(evidence: Evidence) -> None:
    keys = [
        key
        for key in (*evidence.keys("missing"), *evidence.keys("unexpected"))
        if leaf(key) == COUNTER and join(parent(key), MEAN) in evidence.a
        and join(parent(key), MEAN) in evidence.b
    ]  # fmt: skip
    if keys:
        layers = counted(len(keys), "layer")
        message = f"only one side has {COUNTER}, in {layers}; inference never reads it"
        evidence.explain("batchnorm-counter", message, keys, remedy=evidence.excluding(keys))


def explain_transposed(evidence: Evidence) -> None:
    keys = []
    for key, change in evidence.changes.items():
        a, b = evidence.a.get(key), evidence.b.get(key)
        shape = shape_of(a) or ()
        if len(shape) != 2 or shape[::-1] != shape_of(b):
            continue
        if change.kind == "shape" or (change.max_abs and _is_transpose(a, b)):
            keys.append(key)
    advice = (
        "transpose it when loading; GPT-2's Conv1D, TensorFlow and Flax store Linear weights so"
    )
    evidence.explain("transposed", f"{listed(folded(keys), 3)}: transposed", keys, advice=advice)


def _is_transpose(a: Any, b: Any) -> bool:
    if (
        not isinstance(a, LazyTensor)
        or not isinstance(b, LazyTensor)
        or a.dtype is not b.dtype
        or a.numel < 4
    ):
        return False
    size = a.dtype.itemsize
    ours = a.storage.read((a.offset + a.stride[1]) * size, size)
    if bytes(ours) != bytes(b.storage.read((b.offset + b.stride[0]) * size, size)):
        return False  # one element spares nearly every matrix the full comparison
    return same_tensor(dataclasses.replace(a, stride=a.stride[::-1]), b)


def explain_resized(evidence: Evidence) -> None:
    """Layers whose first dimension alone changed: an embedding's rows, or a head's outputs."""
    by_size: dict[tuple[int, int], list[str]] = {}
    hidden = set()  # a wider hidden layer also changes the inputs of the next one
    for key in evidence.keys("shape"):
        a, b = evidence.a[key].shape, evidence.b[key].shape
        if a and b and a[1:] == b[1:]:
            by_size.setdefault((a[0], b[0]), []).append(key)
        elif len(a) > 1 and len(b) > 1:
            hidden.add((a[1], b[1]))
    last = {_last_module(evidence.a), _last_module(evidence.b)}
    for (old, new), keys in by_size.items():
        modules = list(dict.fromkeys(map(parent, keys)))
        where = listed(folded(modules), 3)
        if (old, new) in hidden:
            continue
        if any(_is_embedding(key, evidence) for key in keys):
            verb = "grew" if new > old else "shrank"
            message = f"{where}: the embedding {verb} from {old:,} to {new:,} rows"
            advice = (
                f"build the model with {old:,} rows, load, then resize it (resize_token_embeddings)"
            )
            evidence.explain("embedding-resized", message, keys, advice=advice)
        elif all(module in last or re.search(HEAD, module) for module in modules):
            message = f"{where}: the head was replaced, from {old:,} to {new:,} outputs"
            _explain_head(evidence, message, modules)
    ours, theirs = _last_module(evidence.a), _last_module(evidence.b)
    a_key, b_key = join(ours, "weight"), join(theirs, "weight")
    is_swapped = evidence.is_a(a_key, "unexpected") and evidence.is_a(b_key, "missing")
    if is_swapped and re.search(HEAD, ours + theirs) and evidence.mostly_matches():
        _explain_head(evidence, f"the head {ours} was replaced by {theirs}", [ours, theirs])


def _explain_head(evidence: Evidence, message: str, modules: list[str]) -> None:
    chosen = set(modules)
    keys = [key for key in {**evidence.a, **evidence.b} if parent(key) in chosen]
    advice = "the new head then keeps its initial weights, and needs training"
    evidence.explain("head-replaced", message, keys, remedy=evidence.excluding(keys), advice=advice)


def _last_module(entries: Mapping[str, Any]) -> str:
    return next(
        (parent(k) for k in reversed(list(entries)) if len(shape_of(entries[k]) or ()) > 1), ""
    )


def _is_embedding(key: str, evidence: Evidence) -> bool:
    if len(shape_of(evidence.a[key]) or ()) != 2 or join(parent(key), "bias") in evidence.a:
        return False
    is_first = key == next(iter(evidence.b)) and parent(key) != _last_module(evidence.b)
    return is_first or bool(re.search(EMBEDDING, key))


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
        evidence.explain(
            "block-count", message, keys, remedy=evidence.excluding(keys), advice=advice
        )


def explain_regrouped(evidence: Evidence) -> None:
    """A module whose unmatched tensors hold equally many values on both sides."""
    if not evidence.keys("unexpected") or not evidence.keys("missing"):
        return
    paths = [{path for key in side for path in ancestors(key)} for side in (evidence.a, evidence.b)]
    shared = paths[0] & paths[1]
    groups: dict[str, tuple[list[str], list[str]]] = {}
    for side, keys in enumerate((evidence.keys("unexpected"), evidence.keys("missing"))):
        for key in keys:
            module = next((path for path in ancestors(key) if path in shared), "")
            groups.setdefault(module, ([], []))[side].append(key)

    def size(entries: Mapping[str, Any], keys: list[str]) -> int:
        return sum(_numel(entries[key]) or 0 for key in keys)

    ours, theirs = [], []
    for in_a, in_b in groups.values():
        if len(in_a) != len(in_b) and 0 < size(evidence.a, in_a) == size(evidence.b, in_b):
            ours += in_a
            theirs += in_b
    message = (
        f"{listed(folded(evidence.stored(ours)), 2)} hold as many values as "
        f"{listed(folded(theirs), 2)}: probably the same weights, fused or split"
    )
    advice = "no option mends that; convert them with the model's library, as from_pretrained does"
    evidence.explain("regrouped", message, [*ours, *theirs], advice=advice)


def _block_counts(entries: Mapping[str, Any], containers: Mapping[str, Any]) -> dict[str, int]:
    blocks = {path for key in entries for path in (key, *ancestors(key)) if is_index(leaf(path))}
    counts = dict.fromkeys(containers, 0)
    for block in blocks:
        if parent(block) in counts:
            counts[parent(block)] += 1
    return counts
