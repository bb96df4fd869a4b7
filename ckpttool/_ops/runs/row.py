"""The result of `history`: a row for each file, as text and as JSON."""

import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from glob import escape
from typing import Any, NamedTuple

import numpy as np

from ckpttool._base.errors import CheckpointError, error_json
from ckpttool._base.hints import hint_lines, option, phrase, said
from ckpttool._base.notes import Note, lines_of
from ckpttool._base.progress import Progress
from ckpttool._base.results import Result
from ckpttool._base.text import bar, clipped, counted, table, wrapped
from ckpttool._diff.result import scale
from ckpttool._ops.runs.order import Counters
from ckpttool._tensor.blocks import numbers
from ckpttool._tensor.blocks.numbers import Array
from ckpttool._tensor.blocks.parallel import in_order
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import shared_checks_last, spans
from ckpttool._tensor.views import check_expansion, in_storage_order, packed

# One pass over tensors that counts NaN and infinity, and measures how far each has moved.


class Measured(NamedTuple):
    """The norms are of the finite elements."""

    nans: int = 0
    infinities: int = 0
    norm: float = 0.0
    moved: float = 0.0  # the norm of the difference from the earlier tensor


class _Work:
    def __init__(self, *tensors: LazyTensor) -> None:
        """A tensor, and perhaps the earlier one."""
        self.dtypes = [tensor.dtype for tensor in tensors]
        self.storages = [packed(tensor) for tensor in in_storage_order(*tensors)]
        block = max(storage.block_size for storage in self.storages)
        self.blocks = list(spans(tensors[0].numel, block // max(d.itemsize for d in self.dtypes)))

    def measure(self, start: int, count: int) -> Measured:
        now, *before = (
            numbers.values(storage.read(start * dtype.itemsize, count * dtype.itemsize), dtype)
            for storage, dtype in zip(self.storages, self.dtypes, strict=True)
        )
        with np.errstate(all="ignore"):
            found = Measured(0, 0, _norm(now), _norm(now - before[0]) if before else 0.0)
            if math.isfinite(found.norm + found.moved):  # which settles it for every element
                return found
            is_finite, nans = np.isfinite(now), int(np.isnan(now).sum())
            wide = now.astype(np.result_type(now, np.float64))
            step = (wide - before[0])[is_finite & np.isfinite(before[0])] if before else wide[:0]
            infinities = now.size - int(is_finite.sum()) - nans
            return Measured(nans, infinities, _careful_norm(wide[is_finite]), _careful_norm(step))


def _norm(values: Array) -> float:
    return math.sqrt(abs(np.vdot(values, values)))


def _careful_norm(values: Array) -> float:
    largest = float(np.abs(values).max(initial=0))
    return largest * _norm(values / largest) if 0 < largest < math.inf else largest


def measure(
    tensors: Mapping[str, LazyTensor], earlier: Mapping[str, LazyTensor], progress: Progress
) -> dict[str, Measured]:
    """For each floating tensor; tied ones under their first key alone."""
    check_expansion(tensors.values())
    first_keys: dict[Hashable, str] = {}
    work = {
        key: _Work(tensor, *([earlier[key]] if key in earlier else []))
        for key, tensor in tensors.items()
        if first_keys.setdefault(tensor.view, key) == key
    }

    def jobs() -> Iterator[tuple[int, Callable[[], Measured]]]:
        for one in work.values():
            for start, count in one.blocks:
                yield count * one.dtypes[0].itemsize, partial(one.measure, start, count)

    found = {}
    read = (one.storages for one in work.values())
    with expecting(read), shared_checks_last(), closing(in_order(jobs())) as results:
        for key, one in work.items():
            blocks = [next(results) for _ in one.blocks]
            nans, infinities, norms, steps = zip(Measured(), *blocks, strict=True)
            found[key] = Measured(
                sum(nans), sum(infinities), math.hypot(*norms), math.hypot(*steps)
            )
            for storage in one.storages:
                storage.verify()
            progress.advance(one.storages[0].nbytes)
    return found


@dataclass(slots=True, kw_only=True)
class Row:
    path: str
    counters: Counters
    error: CheckpointError | None = None
    is_passed_over: bool = False  # the error only says that it holds no such weights
    moved: float | None = None  # since the last file that could be read, as a share of its norm
    layer: str | None = None  # the one that moved most, by its own norm
    layer_moved: float | None = None
    statistics_moved: tuple[str, float] = ("", 0.0)  # likewise for running statistics
    is_jump: bool = False
    not_finite: Mapping[str, Measured] = field(default_factory=dict)  # by key, or by slash path
    first_layer: str | None = None  # of those

    @property
    def is_sound(self) -> bool | None:
        return None if self.is_passed_over else not (self.error or self.not_finite)


@dataclass(frozen=True, eq=False, repr=False)
class History(Result):
    """A run's files in the order of time. ``str()`` gives the report.

    Attributes:
        ok: No file is damaged, or holds NaN or infinity.
        last_sound: The path of the last file that is sound, or None.
        notes: Doubts, and jumps.
    """

    rows: Sequence[Row]
    notes: Sequence[Note]

    @property
    def ok(self) -> bool:
        return self._first_unsound is None

    @property
    def last_sound(self) -> str | None:
        return _last_sound(self.rows)

    @property
    def _first_unsound(self) -> Row | None:
        return next((row for row in self.rows if row.is_sound is False), None)

    @property
    def _before_jump(self) -> str | None:
        jump = next((at for at, row in enumerate(self.rows) if row.is_jump), 0)
        return _last_sound(self.rows[:jump])

    def _lines(self) -> list[str]:
        text = [*_table(self), *lines_of(self.notes), *_verdict(self, self._first_unsound)]
        calm, last = self._before_jump, self.last_sound
        if calm and calm != last:
            text.append(f"last file before a jump: {calm}")
        return [*text, f"last sound file: {last}" if last else "no file is sound"]

    def _json(self) -> dict[str, Any]:
        first = self._first_unsound
        return {
            "files": [_row_json(row) for row in self.rows],
            "first_unsound": first and first.path,
            "first_layer": first and first.first_layer,
            "before_jump": self._before_jump,
            "last_sound": self.last_sound,
        }


def _last_sound(rows: Sequence[Row]) -> str | None:
    return next((row.path for row in reversed(rows) if row.is_sound), None)


def _table(found: History) -> list[str]:
    """The bars leave out the jumps and what is unsound, beside which all else would vanish."""
    rows = found.rows
    shared = os.path.commonprefix([row.path.rstrip("/") for row in rows])  # noqa: RUF071
    folder = shared[: max(shared.rfind("/"), shared.rfind(os.sep)) + 1]
    usual = [row.moved for row in rows if row.moved and row.is_sound and not row.is_jump]
    full = scale(max(usual, default=0))
    counters = [
        (place, name)
        for place, name in enumerate(("epoch", "step"))
        if any(row.counters[place] is not None for row in rows)
    ]
    cells = [
        (
            row.path[len(folder) :],
            *("" if row.counters[at] is None else f"{row.counters[at]}" for at, _ in counters),
            "" if row.moved is None else f"{row.moved:.2g}",
            bar((row.moved or 0) / full, 10) + ">" * ((row.moved or 0) > full),
            clipped(row.layer or "", 36),
            _remark(row),
        )
        for row in rows
    ]
    headers = "file", *(name for _, name in counters), "moved", f"0 to {full:g}", "most in", "state"
    return table(cells, headers, "l" + "r" * (len(counters) + 1) + "lll")


def _remark(row: Row) -> str:
    if row.error:
        return "passed over" if row.is_passed_over else row.error.code
    found = row.not_finite.values()
    counts = {"NaN": sum(one.nans for one in found), "inf": sum(one.infinities for one in found)}
    remarks = [f"{count:,} {what}" for what, count in counts.items() if count]
    return ", ".join(remarks + ["jump"] * row.is_jump) or "ok"


def _verdict(found: History, first: Row | None) -> list[str]:
    if first is None:
        count = sum(bool(row.is_sound) for row in found.rows)
        return [f"passed: no NaN, infinity or damage in {counted(count, 'file')}"]
    start = f"first unsound file: {first.path}"
    if first.error:
        message, hint = first.error.phrases
        return [start, *wrapped(said(message), "  "), *hint_lines(hint, "  ")]
    key, own = next(iter(first.not_finite.items()))
    others = f", the first of {len(first.not_finite):,} such tensors" * (len(first.not_finite) > 1)
    text = [start, *wrapped(f"{'NaN' if own.nans else 'infinity'} in {key}{others}", "  ")]
    is_everywhere = all(key in row.not_finite for row in found.rows if not row.error)
    if is_everywhere and not own.nans and key != first.first_layer:
        text += hint_lines(
            phrase("if that is by design, pass {}", option("exclude", escape(key))), "  "
        )
    return text


def _row_json(row: Row) -> dict[str, Any]:
    return {
        "path": row.path,
        "sound": row.is_sound,
        "epoch": row.counters.epoch,
        "step": row.counters.step,
        "moved": row.moved,
        "layer": row.layer,
        "layer_moved": row.layer_moved,
        "jump": row.is_jump,
        "not_finite": [
            {"key": key, "nan": found.nans, "inf": found.infinities}
            for key, found in row.not_finite.items()
        ],
        "error": row.error and error_json(row.error),
    }
