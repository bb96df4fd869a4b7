"""Loading a file into one of the two models of `compare` or `port`."""

from typing import TYPE_CHECKING

from ckpttool._base.options import flag, words
from ckpttool._base.spec import Spec
from ckpttool._base.text import shell_line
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
        hint = None
        causes = [cause for cause in error.diff._findings.causes if cause.code != "dtype"]
        if all(cause.is_taken(adapt=False) for cause in causes):
            own = rules.options()
            line = shell_line([file.name, *words([*spec.options("model"), *own]), flag("auto")])
            applied = dict.fromkeys(flag(one.name) for one in own if one.name != "exclude")
            hint = f"run `ckpttool fix {line} -o fitted.pth`, and then give fitted.pth here"
            hint += f", without {', '.join(applied)}" * bool(applied)
        if rules.is_reference:
            warning = "what to try below is for `ckpttool fix`, since here it would apply to A"
            hint = f"{hint}; {warning}" if hint else warning
        message = f"{file.name} does not fit the model of {spec.flag} {spec.text}"
        raise MismatchError(message, diff=error.diff, hint=hint) from None
