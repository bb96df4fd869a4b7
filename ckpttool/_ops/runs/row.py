"""The result of `history`: a row for each file, as text, as JSON and as a picture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from glob import escape
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import CheckpointError, error_json
from ckpttool._base.hints import hint_lines, option, phrase, said
from ckpttool._base.notes import Note, lines_of
from ckpttool._base.results import Result
from ckpttool._base.text import bar, clipped, counted, printable, table, wrapped
from ckpttool._diff.result import scale
from ckpttool._ops.runs.order import Counters, short_names
from ckpttool._tensor.blocks.statistics import Statistics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ckpttool._plot.run import Trouble

_MOST_SCORES = 2  # in the table; the JSON has all


@dataclass(slots=True, kw_only=True)
class Row:
    path: str
    counters: Counters
    scores: Mapping[str, float] = field(default_factory=dict)  # as the file records them
    error: CheckpointError | None = None
    is_passed_over: bool = False  # the error only says that it holds no such weights
    moved: float | None = None  # since the last file that could be read, as a share of its norm
    layer: str | None = None  # the one that moved most, by its own norm
    layer_moved: float | None = None
    statistics_moved: tuple[str, float] = ("", 0.0)  # likewise for running statistics
    is_jump: bool = False
    not_finite: Mapping[str, Statistics] = field(default_factory=dict)  # by key, or by slash path
    first_layer: str | None = None  # of those

    @property
    def is_sound(self) -> bool | None:
        return None if self.is_passed_over else not (self.error or self.not_finite)

    @property
    def trouble(self) -> "Trouble | None":
        if self.error:
            return "cannot be read"
        return "NaN or infinity" if self.not_finite else "jump" if self.is_jump else None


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
    def _score_names(self) -> list[str]:
        """The few that are shown. A best score so far says least about its own file."""
        names = dict.fromkeys(name for row in self.rows for name in row.scores)
        return sorted(names, key=lambda name: "best" in name.lower())[:_MOST_SCORES]

    @property
    def _first_unsound(self) -> Row | None:
        return next((row for row in self.rows if row.is_sound is False), None)

    @property
    def _before_jump(self) -> str | None:
        jump = next((at for at, row in enumerate(self.rows) if row.is_jump), 0)
        return _last_sound(self.rows[:jump])

    @property
    def _files_to_keep(self) -> list[str]:
        calm, last = self._before_jump, self.last_sound
        text = [f"last file before a jump: {calm}"] if calm and calm != last else []
        return [*text, f"last sound file: {last}" if last else "no file is sound"]

    def plot(self) -> "Figure":
        """Draw when the run went wrong. This needs the extra ``plot``."""
        from ckpttool._ops.runs.timeline import timeline_of
        from ckpttool._plot.run import draw_run
        from ckpttool._plot.sheet import Heading

        rows = [row for row in self.rows if not row.is_passed_over]
        paths = [row.path for row in rows]
        kept = {"last file before a jump": self._before_jump, "last sound file": self.last_sound}
        return draw_run(
            Heading(_title(rows), [*_layers_at_fault(rows), "; ".join(self._files_to_keep)]),
            timeline_of(paths, [row.counters for row in rows]),
            scores={name: [row.scores.get(name) for row in rows] for name in self._score_names},
            moved=[row.moved for row in rows],
            troubles=[row.trouble for row in rows],
            kept={label: paths.index(path) for label, path in kept.items() if path},
        )

    def _lines(self) -> list[str]:
        verdict = _verdict(self, self._first_unsound)
        return [*_table(self), *lines_of(self.notes), *verdict, *self._files_to_keep]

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


def _title(rows: Sequence[Row]) -> str:
    """The first trouble of each kind, in the order of time."""
    firsts: dict[Trouble, str] = {}
    for row, name in zip(rows, short_names([row.path for row in rows]), strict=True):
        what = "NaN" if any(one.nans for one in row.not_finite.values()) else "infinity"
        texts: dict[Trouble, str] = {
            "cannot be read": f"{name} cannot be read",
            "NaN or infinity": f"{what} appears in {name}",
            "jump": f"the weights jump in {name}",
        }
        if row.trouble:
            firsts.setdefault(row.trouble, texts[row.trouble])
    calm = f"No jump, NaN, infinity or damage in {counted(len(rows), 'file')}"
    return "; ".join(firsts.values()) or calm


def _layers_at_fault(rows: Sequence[Row]) -> list[str]:
    jumped = [row.layer for row in rows if row.is_jump][:1]
    spoiled = [row.first_layer for row in rows if row.not_finite][:1]
    texts = [f"the layer that moved most in the first jump: {one}" for one in jumped if one]
    return texts + [f"the first layer with NaN or infinity: {one}" for one in spoiled]


def _table(found: History) -> list[str]:
    """A line for each file. The bars are scaled to the usual moves, not to jumps or bad files."""
    rows = found.rows
    usual = [row.moved for row in rows if row.moved and row.is_sound and not row.is_jump]
    full = scale(max(usual, default=0))
    counters = [
        (place, name)
        for place, name in enumerate(("epoch", "step"))
        if any(row.counters[place] is not None for row in rows)
    ]
    scores = found._score_names
    cells = [
        (
            name,
            *("" if row.counters[at] is None else f"{row.counters[at]}" for at, _ in counters),
            *(f"{row.scores[name]:.4g}" if name in row.scores else "" for name in scores),
            "" if row.moved is None else f"{row.moved:.2g}",
            bar((row.moved or 0) / full, 10) + ">" * ((row.moved or 0) > full),
            clipped(row.layer or "", 36),
            _remark(row),
        )
        for row, name in zip(rows, short_names([row.path for row in rows]), strict=True)
    ]
    numbers = *(name for _, name in counters), *map(printable, scores), "moved"
    headers = "file", *numbers, f"0 to {full:g}", "most in", "state"
    return table(cells, headers, "l" + "r" * len(numbers) + "lll")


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
        "scores": dict(row.scores),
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
