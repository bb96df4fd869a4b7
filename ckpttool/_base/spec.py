"""The name of a piece of the user's code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpttool._base.paths import working_folder


@dataclass(frozen=True, slots=True)
class Spec:
    """`package.module:callable` or `file.py:callable`, with keyword arguments for the call."""

    flag: str  # the option that named it, such as --model; errors quote it
    text: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    named_in: str = field(default_factory=working_folder)  # what a relative path starts from
