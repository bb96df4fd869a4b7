"""Following a matrix's output channels, to see how the model cuts them up and reshapes them.

That shows where q, k and v lie in a fused layer, how large a head is, and which vector is a bias.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ckpttool._port.search.regions import Axis, View, aligned, length, pick, simplified
from ckpttool._torch.operations import memory_id
from ckpttool._torch.values import is_plain

_FOLLOWED = 4  # of the latest matrices


class Cut(NamedTuple):
    """Rows in parts of these sizes, dealt out in `groups` rounds: 1 for `q k v`, or one a head."""

    groups: int
    sizes: tuple[int, ...]


@dataclass(slots=True, eq=False)
class Habits:
    """What a model does with one matrix's outputs."""

    rows: int
    sizes: set[int] = field(default_factory=set)  # of the axes that they were seen along
    spans: dict[int, set[tuple[int, int]]] = field(default_factory=dict)  # in a round, by `groups`
    bias: View | None = None  # a vector that is added to them

    @property
    def cuts(self) -> list[Cut]:
        cuts = []
        for groups, spans in sorted(self.spans.items()):
            ends = {end for span in spans for end in span} | {0, self.rows // groups}
            bounds = sorted(end for end in ends if not any(a < end < b for a, b in spans))
            cuts.append(Cut(groups, tuple((b - a) * groups for a, b in itertools.pairwise(bounds))))
        return [cut for cut in cuts if len(cut.sizes) > 1]

    def saw(self, view: View) -> None:
        along = [[factor for factor in axis if factor[1]] for axis in view.axes]
        self.sizes.update(length(tuple(axis)) for axis in along if axis)
        factors = simplified(sorted(itertools.chain(*along), key=lambda factor: -factor[1]))
        width = factors[-1][0] if factors and factors[-1][1] == 1 else 1
        groups, period = factors[0] if len(factors) > (width > 1) else (1, self.rows)
        if groups * width == length(factors) < self.rows == groups * period:
            self.spans.setdefault(groups, set()).add((view.offset, view.offset + width))


class _Followed(NamedTuple):
    habits: Habits
    offset: int
    axis: Axis  # for each element in memory, its channel
    is_pure: bool  # it was only moved so far
    claim: StorageWeakRef  # while this lives, no other storage gets the address


class Channels:
    def __init__(self) -> None:
        self._followed: dict[Hashable, _Followed] = {}
        self._latest: list[Habits] = []

    def start(self, habits: Habits, result: Tensor, axis: int) -> None:
        """`result` has the channels along that axis."""
        self._latest = [*self._latest, habits][-_FOLLOWED:]
        self._followed = {k: v for k, v in self._followed.items() if v.habits in self._latest}
        axes = (((size, int(at == axis % result.ndim)),) for at, size in enumerate(result.shape))
        self._follow(result, habits, View("", 0, tuple(axes)), is_pure=True)

    def viewed(self, tensor: Tensor) -> None:
        if found := self._find(tensor):
            found[0].habits.saw(found[1])

    def computed(self, inputs: Sequence[Tensor], result: Tensor, *, is_copy: bool) -> None:
        """A result with the shape of an input is taken to have its channels, as after a norm."""
        for tensor in inputs:
            if (found := self._find(tensor)) and is_plain(result) and tensor.shape == result.shape:
                if result is not tensor or result.numel() == length(found[0].axis):
                    is_pure = found[0].is_pure and is_copy
                    self._follow(result, found[0].habits, found[1], is_pure=is_pure)
                return

    def added(self, tensor: Tensor, vector: View) -> None:
        """`x @ w + b` is a Linear too. `vector` is a weight, expanded to the tensor's shape."""
        found = self._find(tensor)
        if not found or not found[0].is_pure or (habits := found[0].habits).bias:
            return
        steps = aligned(found[1].factors, vector.factors)
        if steps is None or any(bool(channel) != bool(own) for _, channel, own in steps):
            return
        ranked = sorted(steps, key=lambda step: -step[1])
        axis = simplified((size, own) for size, _, own in ranked if own)
        if length(axis) == habits.rows:
            habits.bias = View(vector.key, vector.offset, (axis,))

    def _follow(self, result: Tensor, habits: Habits, view: View, *, is_pure: bool) -> None:
        order = sorted(range(result.ndim), key=lambda axis: -result.stride()[axis])
        axis = simplified(factor for one in order for factor in view.axes[one])
        claim = StorageWeakRef(result.untyped_storage())
        self._followed[memory_id(result)] = _Followed(habits, view.offset, axis, is_pure, claim)

    def _find(self, tensor: Tensor) -> tuple[_Followed, View] | None:
        followed = self._followed.get(memory_id(tensor))
        if followed is None or tensor.is_complex() or not is_plain(tensor) or not tensor.numel():
            return None
        dimensions = list(zip(tensor.shape, tensor.stride(), strict=True))
        found = pick(followed.axis, int(tensor.storage_offset()), dimensions)
        return found and (followed, View("", followed.offset + found[0], tuple(found[1])))
