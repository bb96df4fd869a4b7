"""What `identify` finds, and its report."""

from __future__ import annotations

import enum
import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckpttool._base.hints import Text, said, spelt
from ckpttool._base.keys import fold, folded
from ckpttool._base.notes import Note, lines_of
from ckpttool._base.options import Option
from ckpttool._base.results import Result
from ckpttool._base.spec import import_path
from ckpttool._base.text import clipped, counted, listed, shape_text, wrapped
from ckpttool._ops.identifying.records import PickledLayer

if TYPE_CHECKING:
    from torch import nn

    from ckpttool._identify.finding import Fit

_MOST_SHOWN, _MOST_LAYERS = 40, 200


class Architecture:
    """A model, with its arguments.

    Attributes:
        spec: What ``model=`` and ``--model`` take.
        arguments: Those that were given or found. Any other has its default.
        undetermined: The arguments that may change the outputs, and that shapes do not settle.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit, self.spec, self.arguments = fit, fit.spec, dict(fit.arguments)

    @functools.cached_property
    def _taken(self) -> Mapping[str, Any]:
        with import_path.restored():
            return self._fit.examine()

    @property
    def undetermined(self) -> list[str]:
        return list(self._taken)

    def build(self) -> nn.Module:
        """Return a new model, with its initial weights."""
        from ckpttool._identify.builds import copied
        from ckpttool._torch.usercode.configs import call_with

        model: nn.Module = call_with(self._fit.function, copied(self.arguments))
        return model

    def __repr__(self) -> str:
        return f"<Architecture {self.spec} {self.arguments}>"

    def _options(self) -> list[Option]:
        texts = ((name, repr(self._plain(value))) for name, value in self.arguments.items())
        pairs = (f"{name}={text}".replace("'", "'" if '"' in text else '"') for name, text in texts)
        return [Option("model", (self.spec,)), *(Option("model_arg", (one,)) for one in pairs)]

    def _plain(self, value: Any) -> Any:
        """The value as a flag takes it: a class or a function by its SPEC."""
        if type(value) in (list, tuple):
            return type(value)(map(self._plain, value))
        if isinstance(value, enum.Enum):
            return f"{self._plain(type(value))}.{value.name}"
        if not (inspect.isclass(value) or inspect.isroutine(value)):
            is_plain = value is None or isinstance(value, int | float | str | dict)
            return value if is_plain else repr(value)
        homes = ("torch.nn", "torch.nn.functional", value.__module__)
        home = next(
            (one for one in homes[:2] if getattr(sys.modules[one], value.__name__, None) is value),
            None,
        )
        if home:
            return f"@{home}:{value.__name__}"
        is_beside = value.__module__ == getattr(self._fit.function, "__module__", None)
        file = self.spec.partition(":")[0]
        return f"@{file if is_beside and file.endswith('.py') else homes[2]}:{value.__qualname__}"

    def _json(self) -> dict[str, Any]:
        arguments = {name: self._plain(value) for name, value in self.arguments.items()}
        return {"spec": self.spec, "arguments": arguments, "prefix": self._fit.prefix}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Identified(Result):
    """The models that have a file's keys and shapes. ``str()`` gives the report.

    Attributes:
        ok: There is one at least.
        candidates: Those models, the likeliest first.
        notes: What the file records, and what stands in the way of the nearest model.
    """

    path: str
    candidates: Sequence[Architecture]
    nearest: Architecture | None  # if there is no candidate
    layers: Sequence[PickledLayer]
    notes: Sequence[Note]

    @property
    def ok(self) -> bool:
        return bool(self.candidates)

    def _lines(self) -> list[str]:
        lines = _layer_lines(self.layers)
        lines += (f"fits: {said(flags_of(one))}" for one in self.candidates[:_MOST_SHOWN])
        if more := len(self.candidates[_MOST_SHOWN:]):
            lines.append(f"and {more:,} more")
        if self.candidates and (taken := (first := self.candidates[0])._taken):
            shown = {name: clipped(str(first._plain(value)), 60) for name, value in taken.items()}
            names = ", ".join(f"{name} (taken as {value})" for name, value in shown.items())
            of = f"of {first.spec}, " * (len(self.candidates) > 1)
            lines += wrapped(f"{of}the file cannot show: {names}")
        if not self.candidates:
            lines.append(f"nothing fits {self.path}")
        if self.nearest:
            lines.append(f"nearest: {said(flags_of(self.nearest))}")
            lines += _leftover_lines(self.nearest._fit)
        return lines + lines_of(self.notes)

    def _json(self) -> dict[str, Any]:
        def candidate(one: Architecture) -> dict[str, Any]:
            taken = {name: one._plain(value) for name, value in one._taken.items()}
            return one._json() | {"undetermined": one.undetermined, "taken": taken}

        nearest = None
        if self.nearest:
            missing, unexpected, shapes = self.nearest._fit.leftovers
            other = [{"key": key, "file": a, "model": b} for key, (a, b) in shapes.items()]
            left = {"missing": missing, "unexpected": unexpected, "shapes": other}
            nearest = self.nearest._json() | left
        return {
            "input": self.path,
            "candidates": list(map(candidate, self.candidates)),
            "nearest": nearest,
            "layers": [
                {"name": one.path, "class": one.kind, "settings": one.settings}
                for one in self.layers
            ],
        }


def options_of(model: Architecture) -> list[Option]:
    return model._options()


def flags_of(model: Architecture) -> Text:
    return spelt(model._options())


def _leftover_lines(fit: Fit) -> list[str]:
    missing, unexpected, shapes = fit.leftovers
    others = [f"{key} {shape_text(a)} against {shape_text(b)}" for key, (a, b) in shapes.items()]
    parts = (
        (unexpected, "only in the file", folded(unexpected)),
        (missing, "only in the model", folded(missing)),
        (others, "of another shape", others),
    )
    texts = (
        f"{counted(len(own), 'key')} {what}: {listed(names, 3)}"
        for own, what, names in parts
        if own
    )
    return [line for text in texts for line in wrapped(text, "- ")]


def _layer_lines(layers: Sequence[PickledLayer]) -> list[str]:
    """Equal layers of repeated blocks share a line."""
    alike: dict[str, list[str]] = {}
    for one in layers:
        alike.setdefault(one.text, []).append(one.path)
    place = {one.path: at for at, one in enumerate(layers)}
    rows = [
        (place[paths[0]], f"{label or 'a pickled module'}: {clipped(text, 300)}")
        for text, own in alike.items()
        for label, paths in fold(own)
    ]
    lines = [line for _, line in sorted(rows)]
    more = [f"and {len(lines) - _MOST_LAYERS:,} more"] * (len(lines) > _MOST_LAYERS)
    return [*lines[:_MOST_LAYERS], *more, ""] if lines else []
