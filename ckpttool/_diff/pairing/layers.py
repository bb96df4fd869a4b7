"""Keys grouped into layers, each with what its name and its shapes say about it."""

import functools
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from ckpttool._base.keys import is_index, join, leaf, parent
from ckpttool._conventions import norms, words
from ckpttool._tensor.lazy import Shape, without_ones

_NUMBER = re.compile(r"[0-9]{1,9}")
_PARTS = ("weight_g", "weight_v", "weight_u", "weight_orig", "weight_mask")
_ALIASES = {
    **dict.fromkeys(("gamma", "kernel", "scale", "w", "g", "a_2"), "weight"),
    **dict.fromkeys(("beta", "shift", "b", "b_2"), "bias"),
}
_PARAMETRIZED = ".parametrizations.weight."
_WEIGHT_NORM = {"original0": "weight_g", "original1": "weight_v"}
_SWIGLU = {"w1": "gate", "w2": "down", "w3": "up"}


class Segment(NamedTuple):
    text: str
    stem: str  # the text with `#` for each number
    words: frozenset[str]
    numbers: tuple[int, ...]


@functools.lru_cache(maxsize=1 << 16)
def segment(text: str, *, is_list: bool = False) -> Segment:
    """Parse a segment of a key: `LayerNorm_2` has the word `norm` and the number 2.

    `is_list` says that an index follows it.
    """
    if is_index(text):
        return Segment(text, "#", frozenset(), (int(text),))
    snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", text[:200]).lower()
    for pattern, replacement in words.PHRASES:
        snake = re.sub(pattern, replacement, snake)
    numbers = tuple(map(int, _NUMBER.findall(snake)))
    found = {words.SYNONYMS.get(word, word) for word in re.findall(r"[^\W\d_]+", snake)}
    if is_list or numbers:  # a U-Net's stages, which come in the other order than an MLP's layers
        found = {f"{word}s" if word in ("up", "down") else word for word in found}
    return Segment(text, template(snake), frozenset(found), numbers)


def template(key: str) -> str:
    """Return `key` with every number as `#`, as in `layer#.#.conv#`."""
    return _NUMBER.sub("#", key)


def place_of(key: str) -> tuple[str, str]:
    """Split a key into its layer and the tensor's name: `fc.bias` gives (`fc`, `bias`).

    A tensor with a name of its own is a layer by itself: `pos_embed` gives (`pos_embed`, "").
    """
    above, _, name = key.rpartition(".")
    if name in norms.TENSORS or name in _PARTS:
        return above, name
    if _PARAMETRIZED in key:
        above, _, name = key.rpartition(_PARAMETRIZED)
        return above, _WEIGHT_NORM.get(name, name)
    if name.endswith(("proj_weight", "proj_bias")):  # MultiheadAttention's
        path, _, name = key.rpartition("_")
        return path, name
    return key, ""


def own_words(path: str, entries: Mapping[str, Any]) -> frozenset[str]:
    """Return the words of a layer's name. `w1` is a gate only beside a `w3` of its shape."""
    name = leaf(path)
    if name in _SWIGLU:
        first, third = (entries.get(join(parent(path), f"{w}.weight")) for w in ("w1", "w3"))
        if first is not None and shape_of(first) == shape_of(third):
            return frozenset([_SWIGLU[name]])
    return segment(name).words


def shape_of(value: Any) -> Shape | None:
    return getattr(value, "shape", None)


class Layer:
    """A module's own tensors, or one tensor."""

    def __init__(self, path: str, keys: dict[str, str], entries: Mapping[str, Any]) -> None:
        self.path = path
        self.keys = keys  # by the tensors' names
        self.position: int | None = None  # in its side's sequence, if the two sequences agree
        self.rank: int | None = None  # in its side's order, if that has a meaning
        self.head_is_first = False  # as where there is a `tail`
        self._entries = entries
        shapes = {name: shape_of(entries[key]) for name, key in keys.items()}
        if len(shapes) > 1:
            shapes.pop(norms.COUNTER, None)  # old files lack it
        if len(shapes) == 1 and "weight" in shapes:
            shapes = {"": shapes["weight"]}
        elif len(shapes.get("") or ()) == 1 and re.search(r"^b_?[0-9]*$|bias", leaf(path)):
            shapes = {"bias": shapes[""]}
        weight = shapes.get("") or shapes.get("weight") or (None,)
        self.outputs, self.width = weight[0], weight[-1]
        self.shapes: Hashable = tuple(sorted(shapes.items()))
        # The same, however its tensors are transposed.
        self.sizes: Hashable = tuple(
            sorted((name, tuple(sorted(without_ones(shape)))) for name, shape in shapes.items())
        )
        self.has_matrix = any(len(without_ones(shape)) > 1 for shape in shapes.values())
        self.is_norm = not self.has_matrix and {"weight", "bias"} <= keys.keys()

    @functools.cached_property
    def segments(self) -> list[Segment]:
        texts = self.path.split(".")
        pairs = zip(texts, [*texts[1:], ""], strict=True)
        found = [segment(text, is_list=is_index(after)) for text, after in pairs]
        if texts[-1] in _SWIGLU:
            found[-1] = found[-1]._replace(words=own_words(self.path, self._entries))
        if self.head_is_first and texts[0] == "head":
            found[0] = segment("stem")
        return found

    @functools.cached_property
    def words(self) -> frozenset[str]:
        return frozenset().union(*(one.words for one in self.segments))

    @functools.cached_property
    def natural(self) -> list[tuple[str, tuple[int, ...]]]:
        """Sorts `blocks.2` before `blocks.10`."""
        return [(one.stem, one.numbers) for one in self.segments]

    @property
    def numbers(self) -> tuple[int, ...]:
        return tuple(number for one in self.segments for number in one.numbers)

    @property
    def weight(self) -> Shape:
        """The shape of its weight, if it has one of that name."""
        return shape_of(self._entries.get(self.keys.get("weight", ""))) or ()

    @property
    def end(self) -> int:
        """-1 if its name puts it first in the model, 1 if last, and else 0."""
        is_repeated = any(one.stem == "#" for one in self.segments[:-1])
        return 0 if is_repeated else next(filter(None, map(end_of, self.segments)), 0)


def end_of(one: Segment) -> int:
    return bool(one.words & words.LAST) - bool(one.words & words.FIRST)


def layers_of(keys: Iterable[str], entries: Mapping[str, Any]) -> list[Layer]:
    """Group the keys into layers, in the order of each layer's first key."""
    held: dict[tuple[str, bool], dict[str, str]] = {}
    for key in keys:
        path, name = place_of(key)
        if not name and (alias := _alias(key, entries)):
            path, name = parent(key), alias
        held.setdefault((path, bool(name)), {})[name] = key
    layers = [Layer(path, own, entries) for (path, _), own in held.items()]
    if any(layer.path.partition(".")[0] == "tail" for layer in layers):
        for layer in layers:
            layer.head_is_first = True
    return layers


def _alias(key: str, entries: Mapping[str, Any]) -> str | None:
    """Return torch's name for the tensor, such as `weight` for a `gamma` beside a `beta`."""
    if (alias := _ALIASES.get(leaf(key))) is None:
        return None
    names = {**_ALIASES, "weight": "weight", "bias": "bias"}
    beside = [usual for name, usual in names.items() if join(parent(key), name) in entries]
    return alias if sorted(beside) == ["bias", "weight"] else None


def are_opposed(x: Layer, y: Layer) -> bool:
    """Whether their names say that they are different layers, as `query` and `k_proj` do."""
    if x.end * y.end < 0 or (x.words ^ y.words) & words.EXCLUSIVE:
        return True
    if "" in x.keys and "" in y.keys and _quantity(x) != _quantity(y):
        return True
    if x.words == y.words:
        return False
    labels = ((x.words & group, y.words & group) for group in words.OPPOSITES)
    return any(ours and theirs and not ours & theirs for ours, theirs in labels)


def _quantity(tensor: Layer) -> set[str]:
    name = leaf(tensor.path).lower().replace("sigma", "std")
    return {match[1] for match in re.finditer(rf"(?:^|_|(?<=log))({words.QUANTITIES})", name)}
