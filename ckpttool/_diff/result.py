"""The result of a comparison: its report, which fits a screen, and its JSON."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import (
    Words,
    command,
    either,
    hint_lines,
    is_available,
    named,
    option,
    phrase,
    reader,
    repairing,
    said,
    spelt,
)
from ckpttool._base.keys import is_index, leaf, parent, ranges
from ckpttool._base.notes import Note, lines_of
from ckpttool._base.options import Option, words
from ckpttool._base.results import Result
from ckpttool._base.text import bar, clipped, counted, shape_text, table, wrapped
from ckpttool._diff.changes import SETTLE_ELSEWHERE, Cause, Change
from ckpttool._diff.distances import rounding_options

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = tuple[str, float]  # a module, and its relative change


def _by_module(
    changes: Sequence[Change], sizes: Mapping[str, int], most_rows: int | None
) -> list[Row]:
    """Return each module's mean relative L2 change, so that frozen and retrained parts stand out.

    The mean is weighted by elements. Modules are listed as deep as `most_rows` allows.
    """
    relative = {c.key: c.rel_l2 if math.isfinite(c.rel_l2) else 1.0 for c in changes if c.rel_l2}
    if relative.keys().isdisjoint(sizes):
        return []
    totals: dict[str, list[float]] = {}
    for key, size in sizes.items():
        total = totals.setdefault(parent(key) or key, [0.0, 0.0])
        total[0] += relative.get(key, 0.0) * size
        total[1] += size
    if most_rows is None:
        return [(path, change / size) for path, (change, size) in totals.items() if size]
    rows = _rows(totals, 1)
    for depth in range(2, min(6, max(path.count(".") for path in totals) + 1) + 1):
        deeper = _rows(totals, depth)
        if len(deeper) > most_rows:
            break
        rows = deeper
    if len(rows) > most_rows:
        shown = {label for label, _ in sorted(rows, key=lambda row: -row[1])[: most_rows - 1]}
        rest = [change for label, change in rows if label not in shown]
        rows = [row for row in rows if row[0] in shown] + [
            (f"{len(rest):,} more, at most", max(rest))
        ]
    return rows


def scale(largest: float) -> float:
    """Return the round number that a full bar stands for."""
    power = 10.0 ** math.floor(math.log10(largest)) if 1e-300 < largest < 1e300 else largest or 1.0
    return next(step * power for step in (1, 2, 5, 10) if step * power >= largest * (1 - 1e-9))


def _rows(totals: Mapping[str, list[float]], depth: int) -> list[Row]:
    merged: dict[str, list[float]] = {}
    for path, (change, size) in totals.items():
        total = merged.setdefault(".".join(path.split(".")[:depth]), [0.0, 0.0])
        total[0] += change
        total[1] += size
    rows = [(path, change / size) for path, (change, size) in merged.items() if size]
    # Numbered siblings fold where they changed alike, so a frozen run stays apart.
    runs: dict[tuple[str, object], list[Row]] = {}
    for path, change in rows:
        level = round(math.log10(change)) if change else None
        runs.setdefault((parent(path), level) if is_index(leaf(path)) else (path, path), []).append(
            (path, change)
        )
    return [_folded(run) for run in runs.values()]


def _folded(run: Sequence[Row]) -> Row:
    if len(run) == 1:
        return run[0]
    numbers = ranges(int(leaf(path)) for path, _ in run)
    return f"{parent(run[0][0])}.{numbers}".lstrip("."), sum(change for _, change in run) / len(run)


_CAUSES, _CHART_ROWS = 6, 10
_LONGEST_FLAGS = 300  # characters
_PORT = phrase(
    "with the old model's code, `{port}` finds the mapping by running both, and proves it"
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Diff(Result):
    """What differs between a and b, the reference. ``str()`` gives the report.

    Attributes:
        ok: With values compared, that nothing differs. Without, that a would load into b.
        changes: A `Change` for each key that differs.
        notes: What was done to either side first, and doubts.
        causes: What explains the changes. Each has a ``code``, a ``message``, its ``keys``, a
            ``certainty``, and the ``steps`` of a recipe that mends it.
        extras: From `load_into`, the checkpoint's other data, such as ``"epoch"``.
    """

    ok: bool
    changes: Sequence[Change]
    notes: Sequence[Note]
    causes: Sequence[Cause] = ()
    extras: dict[Any, Any] = field(default_factory=dict)
    a: str
    b: str
    keys: int  # on either side
    values_compared: bool
    sizes: Mapping[str, int] = field(default_factory=dict)  # elements of each compared tensor
    is_as_stored: bool = True  # whether a needed no step first
    is_target: bool = False  # whether b is a model, or stands for one
    is_repaired: bool = False  # whether a has been through the remedies that `auto` takes
    has_next_step: bool = True  # else the error that carries it says what to do
    how_to_load: Sequence[str] = ()  # lines on a target's excluded keys

    def _lines(self, everything: bool = False) -> list[str]:
        text = lines_of(self.notes) + diff_lines(self, everything=everything)
        is_cast = self.values_compared and {change.kind for change in self.changes} == {"dtype"}
        if is_cast and (tolerances := rounding_options(self.changes)):
            options = spelt([Option("ignore_dtype"), *tolerances])
            text += hint_lines(phrase("{} passes if one is a cast of the other", options))
        return [*text, *self.how_to_load]

    def plot(self) -> "Figure":
        """Draw which layers moved, and where keys do not match. This needs the extra ``plot``."""
        from ckpttool._plot.changes import draw_changes

        return draw_changes(verdict_of(self), self.changes, self.sizes)

    def _all_lines(self) -> list[str]:
        return self._lines(everything=True)

    def _json(self) -> dict[str, Any]:
        return {
            "a": self.a,
            "b": self.b,
            "keys": self.keys,
            "values_compared": self.values_compared,
            "changes": list(map(_change_json, self.changes)),
            "causes": list(map(_cause_json, self.causes)),
        }

    def __repr__(self) -> str:
        return f"<Diff ok={self.ok}, {len(self.changes)} changes, {len(self.notes)} notes>"

    def __bool__(self) -> NoReturn:
        raise TypeError("a Diff could be true for 'matches' or for 'differs': use .ok or .changes")


class MismatchError(CheckpointError):
    """The weights do not fit.

    Attributes:
        diff: What differs, and why.
    """

    def __init__(
        self, message: Words, *, diff: Diff, code: str = "mismatch", hint: Words | None = None
    ) -> None:
        super().__init__(message, code=code, hint=hint)
        self.diff = diff

    def __str__(self) -> str:
        return f"{super().__str__()}\n\n{self.diff}"


def _change_json(change: Change) -> dict[str, Any]:
    return {
        "key": change.key,
        "kind": change.kind,
        "a": change.a,
        "b": change.b,
        "max_abs": change.max_abs,
        "rel_l2": change.rel_l2,
    }


def _cause_json(cause: Cause) -> dict[str, Any]:
    return {
        "code": cause.code,
        "message": cause.message,
        "keys": list(cause.keys),
        "flags": words(cause.options),
        "steps": list(cause.steps),
        "certainty": cause.certainty,
        "lossy": cause.lossy,
        "advice": cause.advice,
    }


def diff_lines(diff: Diff, *, everything: bool = False) -> list[str]:
    """Return the verdict, the causes and the chart. The caller places the notes."""
    text = wrapped(verdict_of(diff))
    # Python has no way to ask for more, so it gets every cause.
    causes = diff.causes if everything or not reader().is_shell else diff.causes[:_CAUSES]
    for cause in causes:
        text += _cause_lines(cause, everything)
    if more := len(diff.causes) - len(causes):
        text.append(f"- {counted(more, 'more cause')}; {_lists_all()} lists them")
    text += hint_lines(_together(causes))
    text += hint_lines(_next_step(diff)) if diff.has_next_step else []
    rows = _by_module(diff.changes, diff.sizes, None if everything else _CHART_ROWS)
    if len(rows) > 1:
        largest = scale(max(change for _, change in rows))
        cells = [
            (
                label if everything else clipped(label, 44),
                f"{change:.2g}" if change else "same",
                bar(change / largest),
            )
            for label, change in rows
        ]
        text += ["", *table(cells, ("module", "rel. change", f"0 to {largest:g}".ljust(18)), "lrl")]
    if everything and diff.changes:
        headers = "key", "change", "a", "b", "max abs", "rel. L2"
        text += ["", *table([_change_row(change) for change in diff.changes], headers, "llllrr")]
    return text


def verdict_of(diff: Diff) -> str:
    kinds = Counter(change.kind for change in diff.changes)
    counts = ", ".join(
        f"{count:,} {kind}" if len(kinds) > 1 else kind for kind, count in kinds.items()
    )
    keys = counted(diff.keys, "key")
    share = f"{len(diff.changes):,} of {keys} ({counts})"
    if diff.values_compared:
        if diff.ok:
            return f"same: {diff.a} and {diff.b} agree in all {keys}"
        return f"differs: {diff.a} against {diff.b}, in {share}"
    if diff.ok:
        once = " once normalized" if not diff.is_as_stored else ""
        return f"fits: {diff.a} loads into {diff.b}{once} ({keys}; values not compared)"
    return f"does not fit: {diff.a} into {diff.b}, in {share}"


def _together(causes: Sequence[Cause]) -> Words | None:
    """Return all options as one, where pasting them after the user's own would not do.

    The first rename that matches wins, and Python takes each keyword only once.
    """
    who, options = reader(), [option for cause in causes for option in cause.options]
    uses = Counter(name for cause in causes for name in {one.name for one in cause.options})
    names = [name for name in uses if name == "rename" or not who.is_shell]
    own = who.call.options(*names) if who.call else []
    is_needed = own or (not who.is_shell and max(uses.values(), default=0) > 1)
    if not is_needed or len(said(spelt(options))) > _LONGEST_FLAGS:
        return None
    replaced = ", in place of your own" * bool(own)
    return phrase("all together{}: {}", replaced, spelt([*options, *own]))


def _next_step(diff: Diff) -> Words | None:
    """Return the hint on how to take all of the advice at once, if there is a way."""
    causes = [cause for cause in diff.causes if cause.is_structural]
    safe, adapted = ([c for c in causes if c.is_taken(adapt=adapt)] for adapt in (False, True))
    if any(cause.code == "several-copies" for cause in causes):
        return None
    if not adapted:
        guesses = [cause for cause in causes if cause.certainty == "guess"]
        is_open = {c.code for c in guesses if c.hint is not SETTLE_ELSEWHERE} - {"averaged-copy"}
        return _PORT if is_open else None
    saving = option("save_recipe", "recipe.toml")
    if not is_available("save_recipe"):
        saving = phrase("`{}`", command("diff", options=[Option("save_recipe", ("recipe.toml",))]))
    if not diff.is_target:
        template = "{} writes these steps, and {recipe} applies them to any such file"
        return phrase(template, saving) if safe else None
    if len(adapted) < len(causes):
        template = "{} writes what has one reading as steps, and the rest as comments"
        return phrase(template, saving) if safe and not diff.is_repaired else None
    name = "auto" if len(safe) == len(causes) else "adapt"
    if name == "auto" and diff.is_repaired:
        return None
    purpose = "all of this" if name == "auto" else "all of this, for transfer learning"
    review = phrase("; {} writes the steps for review", saving) * is_available("save_recipe")
    is_mixed = len({bool(cause.options) for cause in causes}) > 1
    start = "what to try above mends only a part; " * is_mixed
    return phrase("{}{} does {}{}", start, repairing(name), purpose, review)


def _cause_lines(cause: Cause, everything: bool) -> list[str]:
    labels: list[str] = [cause.certainty] * (bool(cause.remedy) or cause.certainty == "guess")
    labels += ["lossy"] * cause.lossy
    text = wrapped(cause.message + (f" [{', '.join(labels)}]" if labels else ""), "- ")
    flags = said(spelt(cause.options))
    if len(flags) > _LONGEST_FLAGS and not everything and not cause.lossy:
        instead = either(phrase("{} takes", repairing("auto")), f"{_lists_all()} has")
        text += wrapped(f"the options are too long to show, but {said(instead)} them", "  ")
    elif flags:
        text.append(f"  try: {flags}")
    return text + hint_lines(cause.hint, "  ")


def _lists_all() -> str:
    return said(named("all" if is_available("all") else "json"))


def _change_row(change: Change) -> tuple[str, ...]:
    numbers = (
        "" if number is None else f"{number:.3g}" for number in (change.max_abs, change.rel_l2)
    )
    return change.key, change.kind, _side(change.a), _side(change.b), *numbers


def _side(side: Mapping[str, Any] | None) -> str:
    if side is None:
        return "-"
    if "value" in side:
        return str(side["value"])
    return " ".join(filter(None, (side.get("layout"), side["dtype"], shape_text(side["shape"]))))
