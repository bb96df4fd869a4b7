"""The name of a piece of the user's code."""

from collections.abc import Mapping
from typing import Any

from ckpttool._base.paths import working_folder


class Spec:
    """`package.module:callable` or `file.py:callable`, with keyword arguments for the call."""

    def __init__(self, flag: str, text: str, arguments: Mapping[str, Any] | None = None) -> None:
        self.flag = flag  # the option that named it, such as --model; errors quote it
        self.text = text
        self.arguments = arguments or {}
        self.named_in = working_folder()  # what a relative path starts from
