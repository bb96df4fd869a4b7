"""Layers that one side keeps apart and the other joins: q, k and v; gate and up; experts.

Parts in a are joined at once. Parts in b are treated as one until all else is done, and then cut.
"""

import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from ckpttool._base.keys import ancestors, folded, is_index, join, leaf, parent
from ckpttool._base.text import listed
from ckpttool._conventions import layouts, words
from ckpttool._diff.causes.lookalikes import IN_BLOCKS, SETTLE, fused_parts, may_be_fused
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.layers import own_words, place_of, shape_of, template, without_ones
from ckpttool._tensor.lazy import Hollow, LazyTensor, Shape
from ckpttool._tensor.storage import MemoryStorage
from ckpttool._weights.steps.rebuild import Job, rebuilds
from ckpttool._weights.transforms.base import Transform, Unsuited
from ckpttool._weights.transforms.joins import Concat, Split, Stack, Unstack

Roles = tuple[str, ...]

_LINEAR = "torch.nn.modules.linear.Linear"
_ROLES = frozenset({"q", "k", "v", "gate", "up"})


class _Join(NamedTuple):
    parts: tuple[str, ...]
    whole: str  # its key on the side of the parts, until a rename
    transform: Concat | Stack
    value: LazyTensor
    doubt: str = ""
    is_blind: bool = False  # the parts are square, and nothing shows which axis has the outputs


def explain_fused(evidence: Evidence, paired: Collection[str]) -> None:
    """The `paired` keys have a partner already."""
    shapes = {
        getattr(value, "shape", None) or ()
        for side in (evidence.a, evidence.b)
        for value in side.values()
    }
    has_stacks = any(len(shape) > 2 for shape in shapes)
    for what in ["fused"] * may_be_fused(evidence.changes) + ["stacked"] * has_stacks:
        for in_a in (True, False):
            if not evidence.is_loose_on_both_sides():
                return
            lone = evidence.keys("unexpected"), evidence.keys("missing")
            loose = [[key for key in keys if key not in paired] for keys in lone]
            own, other = (evidence.a, evidence.b) if in_a else (evidence.b, evidence.a)
            sides = own, loose[not in_a], {key: other[key] for key in loose[in_a]}
            classes = {} if in_a else evidence.b_classes
            found = list(_fusions(*sides, classes) if what == "fused" else _stacks(*sides))
            for doubt in dict.fromkeys(one.doubt for one in found):
                _explain(evidence, [one for one in found if one.doubt == doubt], what, in_a=in_a)


def _explain(evidence: Evidence, joins: Sequence[_Join], what: str, *, in_a: bool) -> None:
    apart, whole = (evidence.a_name, evidence.b_name)[:: 1 if in_a else -1]
    where = listed(folded(dict.fromkeys(place_of(key)[0] for j in joins for key in j.parts)), 3)
    message = f"{where}: apart in {apart}, and {what} in {whole}"
    fields: dict[str, Any] = (
        {"advice": IN_BLOCKS, "assumes_blocks": True} if what == "fused" else {}
    )
    if doubt := joins[0].doubt:
        message, fields = f"{message}; {doubt}", {"certainty": "guess", "advice": SETTLE}
    own = evidence.a if in_a else evidence.b
    squares = [one.whole for one in joins if one.is_blind]
    if in_a:
        if not all(isinstance(own[key], LazyTensor) for one in joins for key in one.parts):
            return
        steps = rebuilds((Job(one.parts, (one.whole,)), one.transform) for one in joins)
        evidence.mend("regrouped", message, steps, **fields)
        evidence.of_squares.update(squares)
        return
    work = [(Job((one.whole,), one.parts), _undoing(one, own)) for one in joins]
    evidence.of_squares.update(squares)
    make_last(evidence, "regrouped", message, work, {j.whole: j.value for j in joins}, **fields)


def _undoing(one: _Join, entries: Mapping[str, Any]) -> Transform:
    if isinstance(one.transform, Stack):
        return Unstack()
    sizes = tuple(entries[key].shape[one.transform.dim] for key in one.parts)
    return Split(one.transform.dim, sizes if len(set(sizes)) > 1 else None)


def make_last(
    evidence: Evidence,
    code: str,
    message: str,
    work: Sequence[tuple[Job, Transform]],
    stand_ins: Mapping[str, Any],
    **fields: Any,
) -> None:
    """Let each job's source stand in b for the keys that it makes, and do the jobs last."""
    real = evidence.b
    evidence.pretend({j.destinations: {j.sources[0]: stand_ins[j.sources[0]]} for j, _ in work})

    def finish() -> None:
        a = evidence.a
        # One of another size stays as it is, for the causes that explain sizes.
        own = [(job, how) for job, how in work if not evidence.is_a(job.sources[0], "shape")]
        for (key,), parts in (job for job, _ in work if evidence.is_a(job.sources[0], "shape")):
            evidence.stands_for.setdefault(key, []).extend(parts)
        evidence.pretend({j.sources: {key: real[key] for key in j.destinations} for j, _ in own})
        own = [(job, how) for job, how in own if _can(how, job, a)]
        for is_guess in (False, True):
            jobs = [pair for pair in own if (pair[0].sources[0] in evidence.guessed) == is_guess]
            if jobs:
                more = {**fields, "certainty": "guess"} if is_guess else fields
                evidence.mend(code, message, rebuilds(jobs), **more)

    evidence.last_steps.append(finish)


def _can(transform: Transform, job: Job, entries: Mapping[str, Any]) -> bool:
    value = entries.get(job.sources[0])
    if any(key in entries for key in job.destinations if key not in job.sources):
        return False
    try:
        return isinstance(value, LazyTensor) and bool(transform.make([value], job.destinations))
    except Unsuited:
        return False


def _joined(transform: Transform, values: Sequence[Any], key: str) -> LazyTensor | None:
    """A model's tensors may have no values, which their shapes do not need."""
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


def _fusions(
    entries: Mapping[str, Any],
    loose: Sequence[str],
    other: Mapping[str, Any],
    classes: Mapping[str, str],
) -> Iterator[_Join]:
    """Siblings with the roles that a name on the other side has fused, and with its size."""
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
    orientations, taken = _Orientations(entries), set(entries)
    for (above, name, _), members in _siblings(entries, loose).items():
        found: list[tuple[tuple[bool, int], _Join]] = []  # a partner under the same parent is best
        is_linear = all(classes.get(parent(key)) == _LINEAR for key in members.values())
        axis = 0 if is_linear else orientations.around(above)
        for roles, dim in product(orders, (0, 1) if axis is None else (axis,)):
            if len(parts := _covering(roles, members)) < 2:
                continue
            transform = Concat(dim if len(shape_of(entries[parts[0]]) or ()) == 2 else 0)
            value = _joined(transform, [entries[key] for key in parts], parts[0])
            if value and (partners := wholes.get((roles, _sizes(value.shape)))):
                partner = partners.get(above) or next(iter(partners.values()))
                shapes = [entries[key].shape for key in parts]
                is_blind = axis is None and all(len(s) == 2 and s[0] == s[1] for s in shapes)
                doubt = _doubt(
                    parts, partner, is_blind and shape_of(other[partner]) == value.shape[::-1]
                )
                whole = _named_like(partner, above, name)
                one = _Join(parts, whole, transform, value, doubt, is_blind)
                found.append(((above not in partners, len(found)), one))
        if found and (best := min(found)[1]).whole not in taken:
            taken.add(best.whole)
            yield best


def _sizes(shape: Shape) -> Shape:
    return tuple(sorted(without_ones(shape)))


def _siblings(
    entries: Mapping[str, Any], keys: Sequence[str]
) -> dict[tuple[str, str, Hashable], dict[Roles, str]]:
    """Keys by their roles, for each parent, tensor's name and set of other words, such as `add`."""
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
    """The keys that have these roles in this order, as `q` and `kv` have those of `qkv`."""
    keys, at = [], 0
    while at < len(roles):
        ends = range(at + 1, len(roles) + 1)
        if (end := next((end for end in ends if roles[at:end] in members), None)) is None:
            return ()
        keys.append(members[roles[at:end]])
        at = end
    return tuple(keys)


def _named_like(partner: str, above: str, name: str) -> str:
    """`attn.qkv.bias` or `attn.in_proj_bias`, for the tensor `name` under `attn`."""
    path, own = place_of(partner)
    separator = "_" if own and partner.endswith(f"_{own}") else "."
    return join(above, f"{leaf(path)}{separator}{name}" if name else leaf(path))


def _doubt(parts: Sequence[str], partner: str, is_turned_blindly: bool) -> str:
    if re.search(layouts.NOT_IN_BLOCKS, name := leaf(place_of(partner)[0])):
        return f"{name} is often fused head by head"
    if any(leaf(place_of(key)[0]) in layouts.META_ROTARY for key in parts):
        return "Meta's wq and wk may need their rows in another order"
    if is_turned_blindly:
        return "it is transposed, and nothing shows whether the square parts are"
    return ""


class _Orientations:
    """On which axis a side's layers have their outputs, which their biases show."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._axes: dict[str, set[int]] = {}
        for key, value in entries.items():
            shape = shape_of(value) or ()
            if len(shape) == 2 and shape[0] != shape[1] and key.endswith("weight"):
                bias = shape_of(entries.get(key.removesuffix("weight") + "bias")) or ()
                for path in ancestors(key) if len(bias) == 1 and bias[0] in shape else ():
                    self._axes.setdefault(path, set()).add(shape.index(bias[0]))

    def around(self, path: str) -> int | None:
        """The axis of the nearest such layers, if they agree."""
        nearest = next(filter(None, map(self._axes.get, (path, *ancestors(path)))), set())
        return min(nearest) if len(nearest) == 1 else None


def _stacks(
    entries: Mapping[str, Any], loose: Sequence[str], other: Mapping[str, Any]
) -> Iterator[_Join]:
    """Numbered tensors for which the other side has one, with a first dimension of that length."""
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
            found.append((template(above), _Join(parts, key, Stack(), value)))
    with_matrices = {above for above, one in found if len(one.value.shape) > 2}
    yield from (one for above, one in found if above in with_matrices)


def explain_regrouped(evidence: Evidence) -> None:
    """A module whose unmatched tensors hold equally many values on both sides."""
    if not evidence.is_loose_on_both_sides():
        return
    paths = [{path for key in side for path in ancestors(key)} for side in (evidence.a, evidence.b)]
    shared = paths[0] & paths[1]
    groups: dict[str, tuple[list[str], list[str]]] = {}
    for side, keys in enumerate((evidence.keys("unexpected"), evidence.keys("missing"))):
        for key in keys:
            module = next((path for path in ancestors(key) if path in shared), "")
            groups.setdefault(module, ([], []))[side].append(key)

    def size(entries: Mapping[str, Any], keys: list[str]) -> int:
        return sum(getattr(entries[key], "numel", 0) for key in keys)

    ours, theirs = [], []
    for in_a, in_b in groups.values():
        if len(in_a) != len(in_b) and 0 < size(evidence.a, in_a) == size(evidence.b, in_b):
            ours += in_a
            theirs += in_b
    message = (
        f"{listed(folded(evidence.stored(ours)), 2)} hold as many values as "
        f"{listed(folded(theirs), 2)}: probably the same weights, fused or split"
    )
    advice = "no convention gives the order of the parts; say it with a recipe's concat or split"
    evidence.explain("regrouped", message, [*ours, *theirs], certainty="guess", advice=advice)
