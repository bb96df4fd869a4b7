"""Tensors of another size: a model of another width, or the changes of transfer learning."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.hints import Words, identifying, phrase
from ckpttool._base.keys import ancestors, folded, join, leaf, parent
from ckpttool._base.text import counted, listed, shape_text
from ckpttool._conventions.names import EMBEDDING, HEAD, POSITIONS, SURE_HEAD, WHOLE_HEAD
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.layers import own_words, place_of, shape_of, template
from ckpttool._diff.resized.positions import explain_positions, is_floating, read_positions
from ckpttool._tensor.lazy import Shape
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.rebuild import in_place
from ckpttool._weights.transforms.resizing import Resize

_MOST_COLOURS = 4
_INNER = frozenset({"q", "k", "v", "qkv", "kv", "gate", "up", "gateup"})  # roles that no head has
_Shapes = dict[str, tuple[Shape, Shape]]  # in a, and in b


def explain_sizes(evidence: Evidence) -> None:
    """Explain changed shapes. Another width comes first, since it changes the head too."""
    a, b = evidence.a, evidence.b
    pairs = ((key, (a[key].shape, b[key].shape)) for key in evidence.keys("shape"))
    shapes = {key: (old, new) for key, (old, new) in pairs if len(old) == len(new)}
    if not shapes:
        return
    positions = read_positions(evidence, shapes)
    grids = {key for keys in positions.values() for key in keys}
    first = _first_convolution(evidence, shapes)
    rest = {key: pair for key, pair in shapes.items() if key not in grids and key != first}
    heads = _whole_heads(rest, b)
    widths = _widths(evidence, {key: pair for key, pair in rest.items() if key not in heads})
    if widths:
        _explain_width(evidence, widths, rest)
    explain_positions(evidence, positions)
    if first:
        _explain_channels(evidence, first, *shapes[first])
    by_size: dict[tuple[int, int], list[str]] = {}
    for key, (ours, theirs) in rest.items():
        if key not in widths and ours[1:] == theirs[1:] and key not in heads:
            by_size.setdefault((ours[0], theirs[0]), []).append(key)
    for (rows, new_rows), keys in by_size.items():
        _explain_rows(evidence, keys, rows, new_rows)
    for head in dict.fromkeys(heads.values()):
        explain_head(evidence, f"the head {head} has other sizes", [head])


def _adapt(
    evidence: Evidence, code: str, message: str, steps: Sequence[Step], advice: Words
) -> None:
    keys = (key for step in steps for task in getattr(step, "tasks", ()) for key in task.sources)
    fields: dict[str, Any] = {"certainty": "guess"} if not evidence.guessed.isdisjoint(keys) else {}
    evidence.mend(code, message, steps, lossy=True, adapts=True, hint=advice, **fields)


def _first_convolution(evidence: Evidence, shapes: _Shapes) -> str | None:
    """Return the model's first convolution, if only its input channels have changed."""
    made = {(old[0], new[0]) for old, new in shapes.values() if old}
    kernels = [
        k
        for k, value in evidence.b.items()
        if len(shape_of(value) or ()) > 2 and leaf(k) == "weight"
    ]
    found = [
        key
        for key, (old, new) in shapes.items()
        if len(old) > 2 and (old[0], *old[2:]) == (new[0], *new[2:]) and new[1] > 0
        and (old[1], new[1]) not in made and is_floating(evidence.a[key])
        and (_takes_an_image(old, new) or (evidence.is_ordered(1) and [key] == kernels[:1]))
    ]  # fmt: skip
    return found[0] if len(found) == 1 and found[0] in kernels else None


def _explain_channels(evidence: Evidence, key: str, old: Shape, new: Shape) -> None:
    """Explain another number of input channels. Only a few can be summed or repeated.

    That suits colours and microphones, but not mel bins or features.
    """
    message = f"{key}: the first convolution has {old[1]} input channels against {new[1]}"
    if len(old) > 3:  # a picture's; a grey one can be given to every band
        is_adaptable = old[1] <= _MOST_COLOURS or new[1] == 1
    else:
        is_adaptable = max(old[1], new[1]) <= _MOST_COLOURS
    if is_adaptable:
        how = "sums" if new[1] == 1 else "repeats"
        resizing = in_place({key: Resize("channels", new[1])})
        _adapt(evidence, "input-channels", message, resizing, phrase("{adapt} {} them", how))
    else:
        advice = (
            f"build the model for the file's {old[1]} inputs, such as mel bins or bands; "
            "unlike colours, they cannot be repeated or summed"
        )
        evidence.explain("input-channels", message, [key], hint=advice)


def _takes_an_image(old: Shape, new: Shape) -> bool:
    """Whether one side has as few channels as an image, and not for being depthwise."""
    fewer, more = sorted((old[1], new[1]))
    return fewer <= _MOST_COLOURS and more != old[0]


def _head_above(key: str) -> str | None:
    return next((p for p in reversed([*ancestors(key)]) if re.search(WHOLE_HEAD, leaf(p))), None)


def _whole_heads(shapes: _Shapes, b: Mapping[str, Any]) -> dict[str, str]:
    """Map each key to its head, if all changes lie in heads of several layers with new outputs.

    A module with the same outputs, or with no trunk before it, only has another width.
    """
    heads = {key: _head_above(key) for key in shapes}
    inner = {
        head for key, head in heads.items() if head and shapes[key][0][1:] != shapes[key][1][1:]
    }
    matrices = [key for key, value in b.items() if len(shape_of(value) or ()) > 1] if inner else []
    if None in heads.values() or all(_head_above(key) in inner for key in matrices):
        return {}
    for head in inner:
        *hidden, last = [key for key in matrices if _head_above(key) == head] or [""]
        old, new = shapes.get(last, ((), ()))
        if old[:1] == new[:1] or shapes.keys().isdisjoint(hidden):
            return {}
    return {key: head for key, head in heads.items() if head and head in inner}


def _widths(evidence: Evidence, shapes: _Shapes) -> _Shapes:
    """Return the changes that come from another size inside the model, not at its outputs."""
    outputs = {(old[0], new[0]) for old, new in shapes.values() if old[0] != new[0]}
    inner = {
        p
        for old, new in shapes.values()
        for p in zip(old[1:], new[1:], strict=True)
        if p[0] != p[1]
    }
    if inner and not outputs and len(shapes) == 1:
        return {}  # one layer's inputs, as after a flatten
    # A layer's tensors go together, so its weight speaks for its bias.
    by_layer: dict[str, list[str]] = {}
    for key in shapes:
        by_layer.setdefault(place_of(key)[0], []).append(key)
    repeats = Counter(template(path) for path in {place_of(key)[0] for key in evidence.b})
    last = last_module(evidence.b)
    norms = {shapes[own[0]] for own in by_layer.values() if _is_norm(own, shapes)}

    def is_output(path: str, keys: list[str]) -> bool:
        old, new = max((shapes[key] for key in keys), key=lambda pair: len(pair[0]))
        is_consumed = (old[:1], new[:1]) in norms or any(old[0] * y == new[0] * x for x, y in inner)
        if old[1:] != new[1:] or is_consumed:
            return False
        is_inner = re.search(r"#\.[^#]*$", template(path)) or own_words(path, evidence.b) & _INNER
        is_single = repeats[template(path)] == 1 and keys != [path] and not is_inner
        is_last = path == last or (parent(path) == parent(last) and leaf(path).isdigit())
        is_last &= "#" not in template(parent(path)) or leaf(path).isdigit()
        return is_single or is_last or bool(re.search(f"{SURE_HEAD}|{EMBEDDING}", path))

    hidden = (keys for path, keys in by_layer.items() if not is_output(path, keys))
    return {key: shapes[key] for keys in hidden for key in keys}


def _is_norm(keys: Sequence[str], shapes: _Shapes) -> bool:
    """Whether the layer has only vectors. A lone bias, as of a model's logits, does not count."""
    return all(len(shapes[key][0]) == 1 for key in keys) and list(map(leaf, keys)) != ["bias"]


def _explain_width(evidence: Evidence, widths: _Shapes, shapes: _Shapes) -> None:
    sizes = Counter(
        pair
        for old, new in widths.values()
        for pair in zip(old, new, strict=True)
        if pair[0] != pair[1]
    )
    old, new = min(sizes, key=lambda pair: (pair[0] if len(sizes) > 1 else 0, -sizes[pair]))
    a, b = evidence.a_name, evidence.b_name
    layers = {place_of(key)[0] for key in widths}
    is_all = 4 * len(layers) >= 3 * len({place_of(key)[0] for key in evidence.b})
    where = (
        "nearly every layer is"
        if is_all
        else f"{counted(len(layers), 'layer')} {'are' if len(layers) > 1 else 'is'}"
    )
    more = [f"{x} and {y}" for x, y in sorted(sizes) if (x, y) != (old, new)]
    key = next(iter(widths))
    message = (
        f"{where} of another size: {old} wide in {a} and {new} in {b}"
        f"{f' (also {listed(more, 3)})' if more else ''}, as in {key}, "
        f"{' against '.join(map(shape_text, shapes[key]))}"
    )
    evidence.explain("other-size", message, widths, hint=identifying())


def _explain_rows(evidence: Evidence, keys: list[str], old: int, new: int) -> None:
    modules = list(dict.fromkeys(place_of(key)[0] for key in keys))
    where = listed(folded(modules), 3)
    if not any(_is_embedding(key, evidence) for key in keys):
        message = f"{where}: the head was replaced, from {old:,} to {new:,} outputs"
        explain_head(evidence, message, modules)
        return
    message = (
        f"{where}: the embedding {'grew' if new > old else 'shrank'} from {old:,} to {new:,} rows"
    )
    are_positions = any(re.search(POSITIONS, key) for key in keys)  # no mean stands for a new one
    advice = f"build the model with {old:,} " + (
        "positions" if are_positions else "rows, load, then resize it (resize_token_embeddings)"
    )
    if (
        new
        and all(is_floating(evidence.a[key]) for key in keys)
        and not (are_positions and new > old)
    ):
        how = "adds rows that are the mean of the others" if new > old else "cuts the last rows off"
        steps = in_place(dict.fromkeys(keys, Resize("rows", new)))
        _adapt(
            evidence, "embedding-resized", message, steps, phrase("{}; or {adapt} {}", advice, how)
        )
    else:
        evidence.explain("embedding-resized", message, keys, hint=advice)


def _is_embedding(key: str, evidence: Evidence) -> bool:
    if len(shape_of(evidence.a[key]) or ()) != 2 or join(parent(key), "bias") in evidence.a:
        return False
    if kind := evidence.b_classes.get(parent(key), "") * (leaf(key) == "weight"):
        return "Embedding" in kind or ("Linear" not in kind and bool(re.search(EMBEDDING, key)))
    is_first = key == next(iter(evidence.b)) and parent(key) != last_module(evidence.b)
    return (is_first and evidence.is_ordered(1)) or bool(re.search(EMBEDDING, key))


def explain_swapped_head(evidence: Evidence) -> None:
    """Find a head on each side that the other lacks, where no matrix could be the other's."""
    if not evidence.is_loose_on_both_sides() or not evidence.mostly_matches():
        return
    heads = []
    for side, keys in (
        (evidence.a, evidence.keys("unexpected")),
        (evidence.b, evidence.keys("missing")),
    ):
        last = last_module(side)
        own = [last] * (join(last, "weight") in keys)
        heads.append(list(dict.fromkeys(filter(None, map(_head_above, keys)))) or own)
    ours, theirs = heads
    if not ours or not theirs or not re.search(HEAD, " ".join(ours + theirs)):
        return
    sizes = [
        {
            value.numel
            for key, value in side.items()
            if len(shape_of(value) or ()) > 1 and _is_under(key, own)
        }
        for side, own in ((evidence.a, ours), (evidence.b, theirs))
    ]
    paired = any(
        k in evidence.b and k not in evidence.changes and _is_under(k, ours + theirs)
        for k in evidence.a
    )
    if sizes[0].isdisjoint(sizes[1]) and not paired:
        other = "another" if ours == theirs else listed(theirs)
        message = f"{listed(ours)}: the head was replaced by {other}"
        explain_head(evidence, message, ours + theirs)


def _is_under(key: str, modules: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{module}.") for module in modules)


def explain_head(evidence: Evidence, message: str, modules: Sequence[str]) -> None:
    """Exclude a replaced head: its own tensors if both sides have them, or else all under it."""
    every = {**evidence.a, **evidence.b}
    own = {module: [key for key in every if place_of(key)[0] == module] for module in modules}
    keys = [
        key
        for module, found in own.items()
        for key in (
            found
            if found and all(k in evidence.a and k in evidence.b for k in found)
            else [k for k in every if _is_under(k, [module])]
        )
    ]
    advice = "the new head then keeps its initial weights, and needs training"
    evidence.exclude("head-replaced", message, keys, lossy=True, adapts=True, hint=advice)


def is_a_head(keys: Sequence[str], other: Mapping[str, Any]) -> bool:
    """Whether these are all of some modules that are named as heads, and that `other` lacks."""
    heads = set(map(_head_above, keys))
    if not all(head and "#" not in template(parent(head)) for head in heads):
        return False
    return not any(_is_under(key, list(filter(None, heads))) for key in other)


def last_module(entries: Mapping[str, Any]) -> str:
    matrices = (k for k in reversed(list(entries)) if len(shape_of(entries[k]) or ()) > 1)
    return parent(next(matrices, ""))
