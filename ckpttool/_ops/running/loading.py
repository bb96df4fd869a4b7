"""What `compare` and `port` share: loading a file into one of two models, and the tolerance."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import Words, command, joined_by, named, option, phrase
from ckpttool._base.options import Option
from ckpttool._base.spec import Spec
from ckpttool._diff.result import MismatchError
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._ops.load_into import Loaded, load_checkpoint
from ckpttool._weights.rules import KeyRules

if TYPE_CHECKING:
    from torch import nn


def load_strictly(model: "nn.Module", spec: Spec, file: Checkpoint, rules: KeyRules) -> Loaded:
    """A mismatch says which model it is about, and gives the command that would mend the file."""
    try:
        return load_checkpoint(model, file, rules)
    except MismatchError as error:
        if error.code != "mismatch":
            raise
        hints: list[Words] = []
        causes = [cause for cause in error.diff.causes if cause.code != "dtype"]
        if all(cause.is_taken(adapt=False) for cause in causes):
            fitted = "fitted_b.pth" if rules.is_reference else "fitted.pth"
            own, more = rules.options(), [Option("auto"), Option("output", (fitted,))]
            line = command("fix", file.name, options=[*spec.options("model"), *own, *more])
            applied = dict.fromkeys(named(one.name) for one in own if one.name != "exclude")
            without = phrase(", without {}", joined_by(", ", applied)) * bool(applied)
            hints.append(phrase("run `{}`, and then give {} here{}", line, fitted, without))
        elif any(cause.adapts for cause in causes):
            sizes = option(f"{spec.name}_arg", "NAME=VALUE")
            hints.append(phrase("build that model at the file's sizes, as with {}", sizes))
        if rules.is_reference:
            hints.append(phrase("what to try below is for `{fix}`, since here it would apply to A"))
        hint = joined_by("; ", hints) or None
        message = phrase("{} does not fit the model of {}", file.name, spec.label)
        # Both models must run on trained weights, so no layer can be left as it was built.
        shown = [replace(c, options=(), hint=None) if c.adapts else c for c in error.diff.causes]
        diff = replace(error.diff, causes=shown, has_next_step=False)
        raise MismatchError(message, diff=diff, hint=hint) from None


def check_tolerance(tolerance: Any) -> None:
    is_number = isinstance(tolerance, int | float) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
        raise bad_argument(phrase("{tolerance} is a number from 0 up, not {}", repr(tolerance)))
