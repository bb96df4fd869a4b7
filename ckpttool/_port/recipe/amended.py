"""The steps that do a port's arithmetic on the new weights, once their values have been moved."""

import math
from collections.abc import Iterator, Sequence

from ckpttool._base.keys import join, leaf, parent
from ckpttool._port.recipe.unreached import Copies, Shapes
from ckpttool._port.search.placing import Addend, Arithmetic, Placed
from ckpttool._port.search.regions import Copy
from ckpttool._port.search.stand_ins import Weights
from ckpttool._tensor.lazy import Shape
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.rebuild import rebuilds
from ckpttool._weights.transforms.arithmetic import Padding, Reordering, Times, Total
from ckpttool._weights.transforms.base import Task, Transform


class Amended:
    """A padded table is first made without its zeros, and an addend under a key of its own."""

    def __init__(self, placed: Placed, weights: Weights, new: Shapes) -> None:
        self.padded, self._new = placed.padded, new
        # An expert that no token reached gets the arithmetic of its neighbours.
        models = {key: weights.sibling(key, placed.marks) for key in weights.real if placed.amended}
        self._changes = {k: placed.amended[m] for k, m in models.items() if m in placed.amended}
        changes = [one for own in placed.amended.values() for one in own]
        self.cut = [rows.key for rows in placed.cut_off if rows not in changes]
        self.other_rows = placed.other_rows
        self.scaled = [k for k, own in placed.amended.items() if Times in map(type, own)]
        self.reordered = [k for k, own in placed.amended.items() if Reordering in map(type, own)]
        self.has_numbers = not all(isinstance(one, Addend) for one in changes)

    def has_addend(self, key: str) -> bool:
        return Addend in map(type, self._changes.get(key, ()))

    def before(self, found: Copies) -> tuple[Copies, dict[str, Shape]]:
        """The copies and the shapes of what the steps start from."""
        copies, shapes = dict(found), dict(self._new)
        for key in self.padded.keys() & found.keys():
            (dim, start, count), shape = self.padded[key], shapes[key]
            shapes[key], skipped = (
                (*shape[:dim], count, *shape[dim + 1 :]),
                start * math.prod(shape[dim + 1 :]),
            )
            copies[key] = [
                one._replace(target_offset=one.target_offset - skipped) for one in found[key]
            ]
        for key in (key for key in self._changes if key in self._new):
            for number, change in enumerate(self._changes[key]):
                if isinstance(change, Addend):
                    shapes[name := _addend(key, number)] = self._new[key]
                    whole = Copy(*change[:2], name, 0, (change.size,), (1,), (1,))
                    copies |= {name: [whole]} if key in found else {}
        return copies, shapes

    def steps(self, keys: Sequence[str]) -> Iterator[Step]:
        """For those of the new keys that got values."""
        yield from rebuilds((Task((k,), (k,)), self._padding(k)) for k in keys if k in self.padded)
        own = {key: self._changes[key] for key in keys if key in self._changes}
        for number in range(max(map(len, own.values()), default=0)):
            yield from rebuilds(
                _work(key, number, x[number]) for key, x in own.items() if x[number:]
            )

    def _padding(self, key: str) -> Padding:
        (dim, start, count), shape = self.padded[key], self._new[key]
        amounts = start, shape[dim] - start - count
        before, after = (tuple(n * (at == dim) for at in range(len(shape))) for n in amounts)
        return Padding(before, after)


def _addend(key: str, number: int) -> str:
    return join(parent(key), f"{leaf(key)}{'_addend' * (number + 1)}")


def _work(key: str, number: int, change: Arithmetic) -> tuple[Task, Transform]:
    if isinstance(change, Addend):
        return Task((key, _addend(key, number)), (key,)), Total()
    return Task((key,), (key,)), change
