"""How the user names their code, and their input."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpttool._base.options import Option
from ckpttool._base.paths import working_folder


class Spec:
    """`package.module:callable` or `file.py:callable`, with keyword arguments for the call."""

    def __init__(self, flag: str, text: str, arguments: Mapping[str, Any] | None = None) -> None:
        self.flag = flag  # the option that named it, such as --model; errors quote it
        self.text = text
        self.arguments = arguments or {}
        self.named_in = working_folder()  # what a relative path starts from

    @property
    def kind(self) -> str:
        """`model`, `data`, `forward` or `optimizer`."""
        name = self.flag.lstrip("-")
        return name if name in ("data", "forward", "optimizer") else "model"

    def options(self, name: str) -> list[Option]:
        """The same SPEC as the option `name`, with its arguments."""
        arguments = (f"{key}={value!r}" for key, value in self.arguments.items())
        return [Option(name, (self.text,)), *(Option(f"{name}_arg", (a,)) for a in arguments)]


class InputShape(NamedTuple):
    """One random input of a model."""

    name: str | None  # of the argument; None is the next one by position
    shape: tuple[int, ...]
    dtype: str | None  # None is the model's
