"""The result of `best`, as text, as JSON and as a picture. This module imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckpttool._base.hints import Text, either, named, phrase, said
from ckpttool._base.notes import Note, lines_of
from ckpttool._base.results import Result
from ckpttool._base.text import clipped, counted, listed, printable, table, wrapped
from ckpttool._io.output import Output
from ckpttool._ops.runs.order import counters_of, short_names
from ckpttool._ops.writing import output_json, output_line
from ckpttool._run.metrics.score import TwoScores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS = 12


@dataclass(frozen=True, kw_only=True, repr=False)
class Contender:
    """One set of weights, or a mean of several, with its score on the validation data.

    Attributes:
        name: Such as ``"mean of the last 4 + new BN"``.
        members: The sources that it is made from, oldest first.
        score: By the metric.
    """

    name: str
    members: list[str]
    times: list[int]  # their places among all of the sources
    selected: str  # the path of the weights in the last of the members
    is_renewed: bool  # whether it has new BatchNorm statistics
    scores: TwoScores  # its own, against the last epoch's

    @property
    def score(self) -> float:
        return self.scores.first.value

    def __repr__(self) -> str:
        return f"<{printable(self.name)}: {self.scores.scale.with_error(self.scores.first)}>"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Chosen(Result):
    """What `best` found. ``str()`` gives the report.

    Attributes:
        candidates: Best first, each with a ``name``, its ``members`` and its ``score``.
        winner: The first of them.
        output: Has the ``path`` that was written; None if none was asked for.
        notes: The files that were left out, what was not tried, and other doubts.
    """

    files: Sequence[str]  # oldest first, the unsound ones too
    candidates: Sequence[Contender]
    last_epoch: Contender  # the weights of the last sound file, as they are stored
    test: TwoScores | None  # the winner against the last epoch
    commands: Sequence[Text]  # that make the winner's weights again
    passes: int
    output: Output | None
    keys: int
    notes: Sequence[Note]

    @property
    def ok(self) -> bool:
        return True  # without a winner it raises

    @property
    def winner(self) -> Contender:
        return self.candidates[0]

    def plot(self) -> "Figure":
        """Draw what averaging gained. This needs the extra ``plot``."""
        from ckpttool._ops.runs.timeline import timeline_of
        from ckpttool._plot.candidates import Entrant, draw_candidates
        from ckpttool._plot.sheet import Heading

        scale, winner, last = self.winner.scores.scale, self.winner, self.last_epoch
        has_sets = len({one.selected for one in self.candidates}) > 1
        entrants = [
            Entrant(
                one.name,
                (one.selected if has_sets else "each file") + " + new BN" * one.is_renewed,
                one.times,
                one.score,
                one.scores.first.error or 0.0,
                scale.text(one.score),
            )
            for one in self.candidates
        ]
        title = f"{winner.name} wins: {scale.name} {scale.text(winner.score)}"
        if winner is not last:
            title += f" (last epoch {scale.text(last.score)})"
        return draw_candidates(
            Heading(title, self._gains()),
            timeline_of(self.files, [counters_of(name, None) for name in self.files]),
            entrants,
            next(x for x, one in zip(entrants, self.candidates, strict=True) if one is last),
            metric=scale.name + ", lower is better" * scale.is_lower_better,
            is_share=scale.is_share,
        )

    def _all_lines(self) -> list[str]:
        return self._lines(len(self.candidates))

    def _lines(self, most: int = _ROWS) -> list[str]:
        text = [*lines_of(self.notes), *self._table(most), "", *self._verdict()]
        if self.commands:
            text += ["the same weights come from:", *(f"  {said(one)}" for one in self.commands)]
        if self.output:
            return [*text, output_line(self.output, self.keys)]
        return [*text, said(phrase("nothing was written; {output} names a file for the winner"))]

    def _table(self, most: int) -> list[str]:
        scale, last = self.winner.scores.scale, self.last_epoch
        shown = [one for at, one in enumerate(self.candidates) if at < most or one is last]
        rows = [
            (
                clipped(one.name, 44),
                scale.text(one.score),
                scale.error_text(one.scores.first.error),
                "last epoch" if one is last else scale.text(one.scores.gain.value, "+"),
            )
            for one in shown
        ]
        lines = table(rows, ("candidate", printable(scale.name), "+-", "gain"), "lrrr")
        if more := len(self.candidates) - len(shown):
            listing = said(either(".candidates", named("all")))
            lines.append(f"{counted(more, 'worse candidate')} not shown; {listing} lists them")
        return lines

    def _verdict(self) -> list[str]:
        winner, scale = self.winner, self.winner.scores.scale
        lines = wrapped(f"{winner.name}, with {scale.name} {scale.text(winner.score)}", "winner: ")
        if winner.members[1:]:
            lines += wrapped(listed(short_names(winner.members), 16), "- made of ")
        return lines + [line for text in self._gains() for line in wrapped(text, "- ")]

    def _gains(self) -> list[str]:
        """What the winner gains over the last epoch, on the validation data and the test data."""
        winner, scale = self.winner, self.winner.scores.scale
        texts = [f"over {self.last_epoch.name} it gains {winner.scores.gain_text()}"]
        if winner is self.last_epoch:
            texts = ["nothing scores better than the last epoch"]
        if test := self.test:
            text = f"on the test data it has {scale.with_error(test.first)}"
            if winner is not self.last_epoch:
                text += f", and the last epoch {scale.text(test.second.value)}: {test.gain_text()}"
            texts.append(text)
        return texts

    def _json(self) -> dict[str, Any]:
        return {
            "inputs": list(self.files),
            "metric": self.winner.scores.scale.fields(),
            "candidates": list(map(_contender_json, self.candidates)),
            "winner": _contender_json(self.winner),
            "last_epoch": _contender_json(self.last_epoch),
            "test": self.test and self.test.fields("winner", "last_epoch"),
            "commands": list(map(said, self.commands)),
            "passes": self.passes,
            "output": output_json(self.output),
        }


def _contender_json(one: Contender) -> dict[str, Any]:
    return {
        "name": one.name,
        "members": list(one.members),
        "path": one.selected,
        "new_statistics": one.is_renewed,
        "score": one.score,
        "score_error": one.scores.first.error,
        "gain": one.scores.gain.value,
        "gain_error": one.scores.gain.error,
        "clear": one.scores.is_clear,
    }
