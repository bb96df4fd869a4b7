"""Norms, biases and scales that only one side has, of layers that both have.

Without them the keys would fit, and the outputs would be wrong. So no remedy leaves one out.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.hints import Words, phrase
from ckpttool._base.keys import ancestors, folded, join, leaf, parent
from ckpttool._base.text import listed
from ckpttool._conventions import names
from ckpttool._conventions.norms import MEAN
from ckpttool._diff.changes import Kind, are_codes, is_zero
from ckpttool._diff.evidence import Compared, Evidence
from ckpttool._diff.pairing.alike import Neighbours
from ckpttool._diff.pairing.layers import layers_of, shape_of, template
from ckpttool._tensor.lazy import LazyTensor, without_ones
from ckpttool._weights.steps.rebuild import rebuilds
from ckpttool._weights.transforms.base import Task
from ckpttool._weights.transforms.joins import Zeros


def _is_floating(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", None) == "float"


def _is_matrix(value: Any) -> bool:
    return len(without_ones(shape_of(value))) > 1


def explain_quantized(evidence: Evidence) -> None:
    """Explain all keys of the layers that only one side has quantized.

    Otherwise such a layer would look like a new head, or its scales like spare keys.
    """
    for own, other in evidence.both_ways():
        if not (layers := _quantized_layers(evidence.keys(own.kind), own.entries)):
            continue
        if theirs := _quantized_layers(list(other.entries), other.entries):
            # The others may have been renamed.
            layers = (layers - theirs) & {path for key in other.entries for path in ancestors(key)}
        keys = [key for key in evidence.changes if not layers.isdisjoint(ancestors(key))]
        where = listed(folded(sorted(layers)), 3)
        advice: Words = (
            phrase("{dequantize} computes plain weights; or quantize the model in the same way")
            if own.kind == "unexpected"
            else "load the weights into the plain model, and quantize it afterwards"
        )
        message = f"{where}: quantized in {own.name}, and plain in {other.name}"
        evidence.explain("quantized", message, keys, hint=advice)


def _quantized_layers(keys: Sequence[str], entries: Mapping[str, Any]) -> set[str]:
    found = map(re.compile(names.QUANTIZED).search, (f".{key}" for key in keys))
    marked = {match.string[1 : match.start()] for match in found if match}
    scaled = (parent(key) for key in keys if "scale" in key and "scale" in leaf(key))
    return marked | {path for path in scaled if are_codes(entries.get(join(path, "weight")))}


def explain_folded_norms(evidence: Evidence) -> None:
    """Find BatchNorm that only one side has, where the other has a bias in its place."""
    are_related = evidence.mostly_matches()
    for own, other in evidence.both_ways():
        lone = evidence.keys(own.kind)
        if not (paths := {parent(key) for key in lone if leaf(key) == MEAN}):
            continue
        layers = layers_of(own.entries, own.entries)
        for rank, layer in enumerate(layers if evidence.is_ordered(own.kind == "missing") else ()):
            layer.rank = rank
        near = Neighbours(layers)
        biases = [key for key in evidence.keys(other.kind) if leaf(key) == "bias"]
        biases = [k for k in biases if _is_matrix(other.entries.get(join(parent(k), "weight")))]
        shapes = {shape_of(other.entries[key]) for key in biases if are_related}
        norms, parts = [], set()
        for norm in (layer for layer in layers if layer.path in paths and "" not in layer.keys):
            before = near.normed_by(norm)
            has_bias = before and join(before.path, "bias") in other.entries
            if has_bias or shape_of(own.entries[join(norm.path, MEAN)]) in shapes:
                norms.append(norm.path)
                parts |= {norm.path, (before or norm).path}
        if not norms:
            continue
        sizes = {shape_of(own.entries[join(path, MEAN)]) for path in norms}
        merged = {parent(key) for key in biases if shape_of(other.entries[key]) in sizes}
        keys = [key for key in lone if parent(key) in parts]
        keys += (key for key in evidence.keys(other.kind) if parent(key) in merged)
        message = (
            f"{listed(folded(norms), 3)}: BatchNorm only in {own.name}; "
            f"{other.name} seems to have it folded into its layers"
        )
        advice = (
            phrase(
                "no file shows their eps, or what runs just before each, so `{port}` folds them "
                "by running both models; or take those from the code, for a recipe's "
                '{{ fold = "NORM", into = "LAYER", kind = "batchnorm", eps = EPS }}, with '
                "dim = 1 if the layer is a transposed convolution"
            )
            if own.kind == "unexpected"
            else phrase(
                "build the model in its folded form, which is often called `deploy` or `fused`; "
                "or `{port}` gives it norms that compute the same"
            )
        )
        evidence.explain("folded-norm", message, keys, hint=advice)


def _shared(evidence: Evidence) -> list[str]:
    """Return the keys that both sides have, less those that b ties to an earlier key."""
    followers = {key for group in evidence.b_ties for key in group[1:]}
    return [key for key in evidence.a if key in evidence.b and key not in followers]


def _is_for_training(keys: Sequence[str], path: str, evidence: Evidence) -> bool:
    rests = (key[len(parent(path)) :] for key in evidence.stored(keys))
    return all(re.search(names.FOR_TRAINING, rest) for rest in rests)


def _lone_parts(evidence: Evidence, kind: Kind) -> dict[str, list[str]]:
    """Group the keys of one kind by the outermost module or tensor that the other side lacks."""
    if not (keys := evidence.keys(kind)):
        return {}
    shared = _shared(evidence)
    spelt = evidence.stored if kind == "unexpected" else list
    staying = {path for key in spelt(shared) for path in ancestors(key)} | {""}
    parts: dict[str, list[str]] = {}
    for key, name in zip(keys, spelt(keys), strict=True):
        path = next((p for p in reversed([*ancestors(name)]) if p not in staying), name)
        parts.setdefault(path, []).append(key)
    return parts


def explain_trained_parts(evidence: Evidence) -> None:
    if not evidence.mostly_matches():
        return
    _explain_zero_biases(evidence)
    _explain_absent_biases(evidence)
    sides = {pair[0].kind: _parts_of_layers(evidence, *pair) for pair in evidence.both_ways()}
    ours = {shape_of(evidence.a[key]) for key in sides["unexpected"]}
    if any(shape_of(evidence.b[key]) in ours for key in sides["missing"]):
        return  # they may be each other, under other names
    for own, _ in evidence.both_ways():
        where = listed(folded(evidence.stored(sides[own.kind])), 3)
        message = f"{where}: trained parts that only {own.name} has, of layers that both have"
        advice = "build the model as the file's was: a norm, a bias or a scale changes the outputs"
        evidence.explain("trained-part", message, sides[own.kind], hint=advice)


def _parts_of_layers(evidence: Evidence, own: Compared, other: Compared) -> list[str]:
    """Return this side's lone trained vectors; for a, also any tensor beside a weight of b."""
    found = []
    for path, keys in _lone_parts(evidence, own.kind).items():
        values = [own.entries[key] for key in keys]
        if any(map(_is_floating, values)) and not _is_for_training(keys, path, evidence):
            has_weight = join(parent(keys[0]), "weight") in other.entries
            if (has_weight and own.kind == "unexpected") or not any(map(_is_matrix, values)):
                found += keys
    return found


def _lone_biases(evidence: Evidence, kind: Kind) -> dict[str, str]:
    """Map each bias that only one side has to its weight, if both have that in one shape."""
    weights = {
        key: key.removesuffix("bias") + "weight"
        for key in evidence.keys(kind)
        if key.endswith("bias")
    }
    shared = set(_shared(evidence)) if weights else ()
    return {
        bias: weight
        for bias, weight in weights.items()
        if weight in shared
        and isinstance(value := evidence.a[weight], LazyTensor)
        and value.shape == shape_of(evidence.b[weight])
    }


def _explain_zero_biases(evidence: Evidence) -> None:
    keys = [key for key in _lone_biases(evidence, "unexpected") if is_zero(evidence.a[key])]
    where = listed(folded(evidence.stored(keys)), 3)
    evidence.exclude("constant", f"{where}: all zeros, so leaving it out is harmless", keys)


def _explain_absent_biases(evidence: Evidence) -> None:
    """Offer zeros for the biases that a lacks, as a guess: the file may have lost them."""
    work = [
        (Task((weight,), (weight, bias)), Zeros(shape[0]))
        for bias, weight in _lone_biases(evidence, "missing").items()
        if len(shape := shape_of(evidence.b[bias]) or ()) == 1
        and _is_floating(evidence.a[weight]) and evidence.a[weight].numel
    ]  # fmt: skip
    if work:
        where = listed(folded(task.destinations[1] for task, _ in work), 3)
        evidence.mend(
            "trained-part",
            f"{where}: biases that only {evidence.b_name} has, of layers that both have",
            rebuilds(work),
            certainty="guess",
            hint="build the model without them; or, if the saved layers had none, take the "
            "step that fills them with zeros, from a saved recipe",
        )


def spare_keys(evidence: Evidence) -> list[str]:
    """Return the lone keys of a that the model runs without, as they lie beside or after it."""
    a, spare = evidence.a, []
    shared = [key for key in _shared(evidence) if _is_matrix(a[key])]
    places = {key: place for place, key in enumerate(a)}
    families = {template(key.partition(".")[0]) for key in evidence.stored(shared)}
    is_ordered = bool(shared) and evidence.is_ordered(0)
    for path, keys in _lone_parts(evidence, "unexpected").items():
        is_last = not is_ordered or places[keys[0]] > places[shared[-1]]
        is_end = bool(re.search(f"{names.WHOLE_HEAD}|{names.AFTER_THE_MODEL}", leaf(path)))
        if is_ordered and not parent(path) and template(path) not in families:
            is_inner = MEAN in map(leaf, keys) or _fits_only_within(keys, a[shared[-1]], a)
            is_end |= not is_inner and not re.search(names.BYPASS, path)
        is_beside = (is_last and is_end) or re.search(names.SIDE_OUTPUT, leaf(path))
        is_layer = "#" not in template(parent(path)) and any(_is_matrix(a[key]) for key in keys)
        if (
            _is_for_training(keys, path, evidence)
            or (is_beside and is_layer)
            or not any(shape_of(a[key]) or _is_floating(a[key]) for key in keys)  # as a counter
        ):
            spare += keys
    return spare


def _fits_only_within(keys: Sequence[str], last: Any, entries: Mapping[str, Any]) -> bool:
    """Whether a part keeps the width of its input, and cannot take the `last` layer's outputs."""
    shapes = [entries[key].shape for key in keys if _is_matrix(entries[key])]
    return bool(shapes) and shapes[-1][0] == shapes[0][1] != last.shape[0]
