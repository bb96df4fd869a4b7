"""What `compare` finds, its report and its picture. This module imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

from ckpttool._base.hints import said
from ckpttool._base.keys import layer_text
from ckpttool._base.notes import Note, lines_of
from ckpttool._base.results import Result
from ckpttool._base.text import bar, clipped, counted, shape_text, table, wrapped
from ckpttool._run.metrics.score import TwoScores
from ckpttool._run.verdict.records import Judged, OutputGap

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Growth = Literal["sudden", "gradual"]

_CHART_ROWS = 8
_DECADES = 8  # that a full bar spans, up to a gap of 1


class LayerGap(NamedTuple):
    layer: str
    is_input: bool
    gap: float  # the part of it that lasts as far as the outputs

    @property
    def place(self) -> str:
        is_number = self.layer[:1].isdigit()  # as in a Sequential
        return "the input of " * self.is_input + "layer " * is_number + layer_text(self.layer)

    @property
    def label(self) -> str:
        return self.layer or ("(input)" if self.is_input else "(output)")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Comparison(Result):
    """Whether two models give the same outputs. ``str()`` gives the report.

    Attributes:
        ok: They agree up to their rounding, or the tolerance, on outputs that are finite and
            depend on the input.
        max_abs: The largest ``|a - b|`` in the outputs.
        relative: The same as a share of the largest value in b's output, in the worst one.
        first_layer: The name, in a, of the module at which they diverge. None if `ok`, or if
            nothing is proven.
        notes: Where and how they diverge, and doubts.
    """

    a: str
    b: str
    judged: Judged
    layers: Sequence[LayerGap] = ()
    first: int | None = None  # in `layers`
    growth: Growth | None = None
    on_outputs: Sequence[Note] = ()
    on_loading: Sequence[Note] = ()  # of the command, on its files and its input
    paths: tuple[str, str] | None = None  # of those files
    scores: TwoScores | None = None  # a's and b's, if a metric was given
    kl: float | None = None  # of the next tokens, if the input was a text

    @property
    def ok(self) -> bool:
        return self.judged.verdict == "same"

    @property
    def notes(self) -> list[Note]:
        return [*self.on_loading, *self.on_outputs]

    @property
    def max_abs(self) -> float:
        return self.judged.max_abs

    @property
    def relative(self) -> float:
        return self.judged.relative

    @property
    def first_layer(self) -> str | None:
        return None if self.first is None else self.layers[self.first].layer

    def plot(self) -> "Figure":
        """Draw where the models part. This needs the extra ``plot``."""
        from ckpttool._plot.gaps import draw_gaps
        from ckpttool._plot.sheet import Heading

        details = [_verdict(self)]
        layers = [(one.label, one.gap) for one in self.layers]
        if self.judged.verdict == "inconclusive":
            details, layers = details + [said(note.phrases[0]) for note in self.on_outputs[:3]], []
        return draw_gaps(Heading(_title(self), details), layers, self.first)

    def _lines(self) -> list[str]:
        chart = _chart(self) if self.judged.verdict != "inconclusive" else []
        text = [*lines_of(self.on_loading), *_verdict_lines(self), *_score_lines(self)]
        text += lines_of(self.on_outputs)
        return [*text, "", *chart] if chart else text

    def _json(self) -> dict[str, Any]:
        judged, (a, b) = self.judged, self.paths or (self.a, self.b)
        scores = next((one for one in judged.outputs if one.predictions), None)
        return {
            "a": a,
            "b": b,
            "verdict": judged.verdict,
            **gap_json(judged),
            "fault": judged.fault and judged.fault._asdict(),
            "first_layer": self.first_layer,
            "growth": self.growth,
            "predictions": scores and {"total": scores.predictions, "changed": scores.changed},
            "kl": self.kl,
            "outputs": [
                {"a": one.a, "b": one.b, "max_abs": one.max_abs, "relative": one.relative}
                for one in judged.outputs
            ],
            "layers": [{"name": one.layer, "gap": one.gap} for one in self.layers],
            "scores": self.scores and self.scores.fields("a", "b"),
        }

    def __repr__(self) -> str:
        fields = f"relative={self.relative:.2g}, first_layer={self.first_layer!r}"
        return f"<Comparison ok={self.ok}, {fields}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("a Comparison could be true for 'agree' or for 'differ': use .ok")


def gap_json(judged: Judged) -> dict[str, Any]:
    return {
        "max_abs": judged.max_abs,
        "relative": judged.relative,
        "tolerance": judged.tolerance,
        "dtypes": list(judged.dtypes),
        "rounding": judged.rounding,
    }


def _title(compared: Comparison) -> str:
    if compared.judged.verdict == "inconclusive":
        return "Nothing is proven"
    if compared.first is None:
        return "The models agree" + " exactly" * (compared.max_abs == 0)
    place = compared.layers[compared.first].place
    if compared.growth == "sudden":
        return f"The models part at {place}, in one step"
    return f"The gap grows slowly, and is too large from {place} on"


def _other_form(found: Judged) -> OutputGap | None:
    return next((one for one in found.outputs if math.isinf(one.max_abs)), None)


def _verdict(compared: Comparison) -> str:
    both, found = f"{compared.a} and {compared.b}", compared.judged
    if found.verdict == "inconclusive":
        return f"inconclusive: nothing is proven about {both}"
    if odd := _other_form(found):
        shapes = f"{shape_text(odd.shape_a)} and {shape_text(odd.shape_b)}"
        what = "another shape" if odd.shape_a != odd.shape_b else "infinities in other places"
        return f"differs: {both} give outputs with {what}: {shapes}"
    verb = "agree to" if found.verdict == "same" else "are apart by"
    return (
        f"{found.verdict}: the outputs of {both} {verb} {found.relative:.1e} of the largest value "
        f"(largest gap {found.max_abs:.1e}), {found.bound}"
    )


def _verdict_lines(compared: Comparison) -> list[str]:
    found, text = compared.judged, wrapped(_verdict(compared))
    if found.verdict == "inconclusive":
        return text
    if found.fault and not _other_form(found):
        text += wrapped(f"the worst is {found.fault}, off by {found.fault.share:.1e}", "- ")
    first, second = found.dtypes
    ran = f"{compared.a} ran in {first}, and {compared.b} in {second}"
    text += wrapped(f"both ran in {first}" if first == second else ran, "- ")
    scores = next((one for one in found.outputs if one.predictions), None)
    if scores and compared.kl is not None:
        agree = f"{scores.predictions - scores.changed:,} of {scores.predictions:,}"
        text.append(f"- {agree} next tokens agree; the KL divergence is {compared.kl:.2g} nats")
    elif scores:
        total = counted(scores.predictions, "top prediction")
        text.append(f"- {scores.changed:,} of {total} change")
    return text


def _score_lines(compared: Comparison) -> list[str]:
    if (found := compared.scores) is None:
        return []
    a, b = (found.scale.with_error(one) for one in (found.first, found.second))
    text = f"{found.scale.name}: {a} for {compared.a}, and {b} for {compared.b}"
    return wrapped(f"{text}; the first gains {found.gain_text()}", "- ")


def _chart(found: Comparison) -> list[str]:
    """Evenly spaced layers, with the one at which the models diverge and the one before it."""
    count = len(found.layers)
    if count < 3:
        return []
    shown = {round(row * (count - 1) / _CHART_ROWS) for row in range(1, _CHART_ROWS + 1)}
    if found.first is not None:
        shown |= {max(found.first - 1, 0), found.first}
    rows = {}
    for number in sorted(shown):
        one, is_first = found.layers[number], number == found.first
        share = 1 + math.log10(min(one.gap, 1)) / _DECADES if one.gap > 0 else 0
        mark = " <- first" * is_first
        rows[one.label, is_first, bar(share, 16)] = (
            clipped(one.label, 40),
            f"{one.gap:.1e}",
            bar(share, 16) + mark,
        )
    return table(list(rows.values()), ("layer", "gap", f"1e-{_DECADES} to 1, log"), "lrl")
