"""Refusing arithmetic that makes two models equal on this input alone.

A factor may be the input's length or its largest value, and not a constant of the code. A table
with other rows may be read modulo its size, or up to a limit that comes from its size.
Channels that are zero fit any order.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckpttool._base.keys import folded, parent
from ckpttool._base.text import listed
from ckpttool._port.finding import Pair
from ckpttool._port.other_shapes import resized, with_more_rows
from ckpttool._port.recipe.composing import Composed
from ckpttool._port.result import NotPorted
from ckpttool._port.search.placing import RowCounts
from ckpttool._port.search.stand_ins import real_values
from ckpttool._port.search.survey import Survey
from ckpttool._run.inputs.batches import HOST, copied, needed_by
from ckpttool._run.inputs.made_up import changed, tensors_of, variations, working
from ckpttool._run.verdict.judging import Side, judge

_MOST_POSITIONS = 1024  # a table with more rows is hardly one of distances
_MOST_FIELDS = 64  # columns of indices, each of which may have a table of its own


class Coincidences:
    """Runs both models, with the ported weights, on inputs that reach further than the user's."""

    def __init__(
        self, pair: Pair, composed: Composed, values: Mapping[str, Any], tolerance: float | None
    ) -> None:
        self._pair, self._composed = pair, composed
        self._values, self._tolerance = values, tolerance
        self._batch = copied(needed_by(pair.old.call, pair.batch), HOST)

    def refuse_tables(self) -> None:
        """The models must agree up to the end of the shorter table. Past it, one must fail."""
        tables = self._composed.other_rows
        for rows, key in {rows: key for key, rows in tables.items()}.items():
            for words, inputs in (
                ("larger indices", _with_large_indices(self._batch, rows)),
                ("a longer input", _longer_than(self._batch, min(rows))),
            ):
                if any(self._differ(one, is_new_shorter=rows.new < rows.old) for one in inputs):
                    raise self._refusal(
                        f"{key} has {rows.new:,} rows for the old model's {rows.old:,}; both "
                        f"models also take {words}, and then they disagree",
                        "build the new model with a table of the old size",
                        key,
                    )

    def refuse_factors(self) -> bool:
        """Refuse a factor that follows the input's shape or its values.

        Returns whether the models, for some other reason, disagree on a shape that was tried.
        """
        keys, is_shape_bound = self._composed.scaled, False
        for what, inputs in _other_inputs(self._batch) if keys else ():
            verdicts = ((one, self._differ(one)) for one in inputs)
            other, differ = next((one for one in verdicts if one[1] is not None), (None, False))
            if differ and self._factors(other) != self._factors(self._batch):
                raise self._refusal(
                    f"a factor on {listed(folded(keys))} would make the outputs equal, but it "
                    f"follows the {what} of the input, so no weights can stand for it",
                    "let both models' code divide or multiply by it",
                    keys[0],
                )
            is_shape_bound |= bool(differ) and what == "size"
        return is_shape_bound

    def refuse_orders(self) -> None:
        """Refuse an order of channels that more samples refute."""
        keys = self._composed.reordered
        for larger in with_more_rows(self._batch, 8) if keys else ():
            if self._differ(next(variations(larger), larger)):
                raise self._refusal(
                    f"this input does not show the order of the channels of {listed(folded(keys))}",
                    "give a batch with more samples, so that no channel stays at zero",
                    keys[0],
                )

    def _differ(self, batch: Any, *, is_new_shorter: bool = False) -> bool | None:
        """None if either model fails on the batch. The one that is likelier to runs first."""
        pair, sides = self._pair, {}
        with pair.new_weights.replaced(self._values):
            for runner in (pair.new, pair.old) if is_new_shorter else (pair.old, pair.new):
                for _, outputs in working(runner, [batch]):
                    sides[runner] = Side.just_run(runner, outputs)
                if runner not in sides:
                    return None
            new, old = sides[pair.new], sides[pair.old]
            found = judge(new, old, batch, tolerance=self._tolerance, same_weights=True)
        return found.verdict == "differs"

    def _factors(self, batch: Any) -> list[set[float]]:
        """The numbers by which each model's code multiplies."""
        pair = self._pair
        with pair.new_weights.replaced(self._values):
            sides = (pair.old, pair.old_weights), (pair.new, pair.new_weights)
            surveys = [Survey(runner, own, real_values(own), batch) for runner, own in sides]
        return [{factor for _, factor in survey.factors} for survey in surveys]

    def _refusal(self, message: str, hint: str, key: str) -> NotPorted:
        count = len(self._composed.proven)
        return NotPorted(message, hint=hint, layer=parent(key), matched=count, total=count)


def _other_inputs(batch: Any) -> Iterator[tuple[str, list[Any]]]:
    """The batch with smaller values; and for each axis with other lengths, of which one will do."""
    data = [one for one in tensors_of(batch) if one.is_floating_point() or one.dtype == torch.uint8]
    halved = {id(one): (one / 2).to(one.dtype) for one in data}
    yield "range", [changed(batch, halved)] * bool(data)
    for axis, size in sorted({item for one in tensors_of(batch) for item in enumerate(one.shape)}):
        sizes = dict.fromkeys(n for n in (size - 1, size // 2, size * 2) if n > 1)
        yield "size", [resized(batch, {(axis, size): other}) for other in sizes]


def _longer_than(batch: Any, rows: int) -> Iterator[Any]:
    """One sequence with more positions than that, along either of the first two axes."""
    starts = {tuple(one.shape[:2]) for one in tensors_of(batch) if one.ndim <= 3}
    for start in sorted(starts) if rows <= _MOST_POSITIONS else ():
        for long, size in enumerate(start):
            if size <= rows:
                yield resized(batch, dict.fromkeys(enumerate(start), 1) | {(long, size): rows + 1})


def _with_large_indices(batch: Any, rows: RowCounts) -> Iterator[Any]:
    """Put each table's last index, and the one after it, into each column of integers."""
    integers = [one for one in tensors_of(batch) if one.dtype in (torch.int32, torch.int64)]
    tensors = [one for one in integers if one.max() > 1] or integers[:1]  # the others are masks
    for tensor, index in itertools.product(tensors, {*rows, rows.old - 1, rows.new - 1}):
        columns = tensor.shape[-1] if tensor.ndim > 1 else 1
        for column in range(min(columns, _MOST_FIELDS)):
            other = tensor.clone(memory_format=torch.contiguous_format)
            other.view(-1)[column] = index
            yield changed(batch, {id(tensor): other})
