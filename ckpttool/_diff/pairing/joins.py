"""Finding by names and shapes the tensors of one side that the other has joined into one."""

import functools
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from ckpttool._base.keys import ancestors, is_index, join, leaf, parent
from ckpttool._conventions import layouts, words
from ckpttool._diff.pairing.layers import own_words, place_of, shape_of, template
from ckpttool._tensor.lazy import Hollow, LazyTensor, Shape, without_ones
from ckpttool._tensor.storage import MemoryStorage
from ckpttool._weights.steps.base import Unsuited
from ckpttool._weights.transforms.base import Transform
from ckpttool._weights.transforms.joins import Concat, Stack

Roles = tuple[str, ...]

_LINEAR = "torch.nn.modules.linear.Linear"

_ROLES = frozenset({"q", "k", "v", "gate", "up"})


class Join(NamedTuple):
    parts: tuple[str, ...]
    whole: str  # its key on the side of the parts, until a rename
    transform: Concat | Stack
    value: LazyTensor
    doubt: str = ""
    is_blind: bool = False  # the parts are square, and nothing shows which axis has the outputs
    partners: Collection[str] = ()  # the other side's keys that it may become, one of each family


def _joined(transform: Transform, values: Sequence[Any], key: str) -> LazyTensor | None:
    """Return the joined tensor, or None if they do not suit. Tensors without values will do."""
    tensors = [
        LazyTensor.dense(value.dtype, value.shape, MemoryStorage(b""))
        if isinstance(value, Hollow) and value.dtype and value.shape is not None
        else value
        for value in values
    ]
    if not all(isinstance(one, LazyTensor) and one.dtype.kind == "float" for one in tensors):
        return None
    try:
        return transform.make(tensors, [key])[0]
    except Unsuited:
        return None


def fusions(
    entries: Mapping[str, Any],
    loose: Sequence[str],
    other: Mapping[str, Any],
    classes: Mapping[str, str],
) -> Iterator[Join]:
    """Yield the siblings, such as q, k and v, that a fused layer of the other side could hold.

    Its name must have their roles, and its shape their joint size.
    """
    wholes: dict[tuple[tuple[str, ...], Shape], dict[str, str]] = {}  # each by its layer's parent
    for key in other:
        path = place_of(key)[0]
        if roles := fused_parts(leaf(path)):
            shape = shape_of(other[key]) or ()
            for sizes in (_sizes(shape), _sizes(shape[1:])):  # it may be stacked too
                wholes.setdefault((roles, sizes), {})[parent(path)] = key
    if not wholes:
        return
    orders = sorted({roles for roles, _ in wholes}, key=lambda roles: (-len(roles), roles))
    families = {at: {template(key): key for key in own.values()} for at, own in wholes.items()}
    orientations, taken = _Orientations(entries), set(entries)
    for (above, name, _), members in _siblings(entries, loose).items():
        found: list[tuple[tuple[bool, int], Join]] = []  # a partner under the same parent is best
        is_linear = all(classes.get(parent(key)) == _LINEAR for key in members.values())
        axis = 0 if is_linear else orientations.around(above)
        for roles, dim in product(orders, (0, 1) if axis is None else (axis,)):
            if len(parts := _covering(roles, members)) < 2:
                continue
            transform = Concat(dim if len(shape_of(entries[parts[0]]) or ()) == 2 else 0)
            value = _joined(transform, [entries[key] for key in parts], parts[0])
            if value and (partners := wholes.get(kind := (roles, _sizes(value.shape)))):
                partner = partners.get(above) or next(iter(partners.values()))
                shapes = [entries[key].shape for key in parts]
                is_blind = axis is None and all(len(s) == 2 and s[0] == s[1] for s in shapes)
                doubt = _doubt(parts, is_blind and shape_of(other[partner]) == value.shape[::-1])
                whole = _named_like(partner, above, name)
                rivals = [partner] if above in partners else families[kind].values()
                one = Join(parts, whole, transform, value, doubt, is_blind, rivals)
                found.append(((above not in partners, len(found)), one))
        if found and (best := min(found)[1]).whole not in taken:
            taken.add(best.whole)
            yield best


def _sizes(shape: Shape) -> Shape:
    return tuple(sorted(without_ones(shape)))


def _siblings(
    entries: Mapping[str, Any], keys: Sequence[str]
) -> dict[tuple[str, str, Hashable], dict[Roles, str]]:
    """Group keys by parent, tensor and other words (such as `add`), and then by role."""
    groups: dict[tuple[str, str, Hashable], dict[Roles, str]] = {}
    for key in keys:
        path, name = place_of(key)
        found = own_words(path, entries)
        own = tuple(found & _ROLES) if len(found & _ROLES) == 1 else fused_parts(leaf(path))
        if own:
            others = found - {*own, "".join(own)} - words.GENERIC
            groups.setdefault((parent(path), name, (others, "norm" in found)), {})[own] = key
    return groups


def _covering(roles: Roles, members: Mapping[Roles, str]) -> tuple[str, ...]:
    """Return the keys that have these roles in this order, as `q` and `kv` have those of `qkv`."""
    keys, at = [], 0
    while at < len(roles):
        ends = range(at + 1, len(roles) + 1)
        if (end := next((end for end in ends if roles[at:end] in members), None)) is None:
            return ()
        keys.append(members[roles[at:end]])
        at = end
    return tuple(keys)


def _named_like(partner: str, above: str, name: str) -> str:
    """Name the joined tensor in its partner's style: `attn.qkv.bias` or `attn.in_proj_bias`."""
    path, own = place_of(partner)
    separator = "_" if own and partner.endswith(f"_{own}") else "."
    return join(above, f"{leaf(path)}{separator}{name}" if name else leaf(path))


def _doubt(parts: Sequence[str], is_turned_blindly: bool) -> str:
    if any(leaf(place_of(key)[0]) in layouts.META_ROTARY for key in parts):
        return "Meta's wq and wk may need their rows in another order"
    if is_turned_blindly:
        return "it is transposed, and nothing shows whether the square parts are"
    return ""


class _Orientations:
    """Tells on which axis a side's matrices have their outputs, from the sizes of their biases."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._axes: dict[str, set[int]] = {}
        for key, value in entries.items():
            shape = shape_of(value) or ()
            if len(shape) == 2 and shape[0] != shape[1] and key.endswith("weight"):
                bias = shape_of(entries.get(key.removesuffix("weight") + "bias")) or ()
                for path in ancestors(key) if len(bias) == 1 and bias[0] in shape else ():
                    self._axes.setdefault(path, set()).add(shape.index(bias[0]))

    def around(self, path: str) -> int | None:
        """Return that axis for the nearest layers that show one, if they agree."""
        nearest = next(filter(None, map(self._axes.get, (path, *ancestors(path)))), set())
        return min(nearest) if len(nearest) == 1 else None


def stacks(
    entries: Mapping[str, Any], loose: Sequence[str], other: Mapping[str, Any]
) -> Iterator[Join]:
    """Yield the numbered tensors that the other side has as one, stacked on a first dimension."""
    shapes = {shape_of(value) or () for value in other.values()}
    wanted = {(shape[0], *sorted(shape[1:])) for shape in shapes if len(shape) > 1}
    if not any(len(shape) > 2 for shape in shapes):  # vectors alone are too often alike by chance
        return
    alone = {tuple(sorted(shape)) for shape in shapes}
    lists: dict[tuple[str, str], dict[int, str]] = {}
    for key in loose:
        segments = key.split(".")
        places = [at for at, segment in enumerate(segments) if is_index(segment)]
        named = [at for at in places if at and "expert" in segments[at - 1]]
        for at in (named or places)[-1:]:
            whole = ".".join(segments[:at]), ".".join(segments[at + 1 :])
            lists.setdefault(whole, {})[int(segments[at])] = key
    found = []
    for (above, below), members in lists.items():
        shape: Shape = tuple(sorted(shape_of(entries[next(iter(members.values()))]) or ()))
        is_listed = len(members) > 1 and sorted(members) == list(range(len(members)))
        is_wanted = (len(members), *shape) in wanted and (shape not in alone or "expert" in above)
        if not is_listed or not is_wanted or (key := join(above, below)) in entries:
            continue
        parts = tuple(members[at] for at in range(len(members)))
        if value := _joined(Stack(), [entries[part] for part in parts], key):
            found.append((template(above), Join(parts, key, Stack(), value)))
    with_matrices = {above for above, one in found if len(one.value.shape) > 2}
    yield from (one for above, one in found if above in with_matrices)


def may_be_fused(names: Iterable[str]) -> bool:
    text = " ".join(names).lower()
    return any(sign in text for sign in layouts.SIGNS)


def fused_parts(name: str) -> tuple[str, ...]:
    """Return the roles that a layer of this name holds, in order: (`k`, `v`) for `to_kv`."""
    name = name.lower()
    if re.search(layouts.QKV, name):
        return "q", "k", "v"
    if re.search(layouts.GATE_UP, name):
        return "gate", "up"
    if "up_gate" in name:
        return "up", "gate"
    letters = match[0] if (match := re.search(layouts.LETTERS, name)) else ""
    return tuple(letters) if len(set(letters)) == len(letters) else ()


# Whether a fused layer has its parts in whole blocks, one after the other. No shape shows it.

# From a weight's key, the outputs of its layer that a model's code uses together, in the order of
# use. There are none if the code could not be followed.
Cutting = Callable[[str], Sequence[Sequence[int]]]


class FusedLayers:
    """Tells how one side's fused layers are ordered: by the model's code, or by known names."""

    def __init__(
        self, stored: Mapping[str, Any], entries: Mapping[str, Any], cutting: Cutting | None = None
    ) -> None:
        self._sources, self._cutting = (stored, entries), cutting
        self._used: dict[Hashable, Sequence[Sequence[int]]] = {}

    @functools.cached_property
    def _paths(self) -> set[str]:
        return {path for side in self._sources for key in side for path in (key, *ancestors(key))}

    def has_blocks(self, key: str, sizes: Sequence[int] = ()) -> bool:
        """Whether this key's layer keeps its parts in whole blocks, of these `sizes` if given."""
        path = place_of(key)[0]
        shown = self._by_code(path, sizes)
        return self._by_names(path) if shown is None else shown

    def _by_names(self, path: str) -> bool:
        above = parent(path)

        def has(name: str) -> bool:
            holder = parent(above) if name.startswith("../") else above
            return join(holder, name.removeprefix("../")) in self._paths

        return not any(map(has, layouts.INTERLEAVED)) and any(
            re.search(rf"(?<![^._]){end}$", path) and all(map(has, beside.split()))
            for end, beside in layouts.IN_BLOCKS
        )

    def _by_code(self, path: str, sizes: Sequence[int]) -> bool | None:
        stored = self._sources[0]
        key = next((k for k in (f"{path}.weight", f"{path}_weight", path) if k in stored), None)
        if key is None or self._cutting is None:
            return None
        family = template(key), shape_of(stored[key])  # one block speaks for the others
        if family not in self._used:
            self._used[family] = self._cutting(key)
        if not (used := self._used[family]):
            return None
        roles = fused_parts(leaf(path))
        if len(used) != len(roles):
            return None  # as where it loops over the heads, in any layout
        if roles == ("up", "gate"):  # the gate is used first, by its activation
            used = used[::-1]
        is_in_turn = [output for part in used for output in part] == [*range(sum(map(len, used)))]
        return is_in_turn and (len(sizes) != len(roles) or [*sizes] == [*map(len, used)])
