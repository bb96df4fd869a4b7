"""Which module knows each framework. Torch's own files import none of them."""

import importlib
from typing import Protocol, cast

from ckpttool._base.notes import Note
from ckpttool._diff.changes import Cause
from ckpttool._fit.target import Target
from ckpttool._weights.plan import Plan
from ckpttool._weights.state_dict import StateDict

_MODULES = {"onnx": "from_onnx", "gguf": "from_gguf", "keras": "from_keras", "flax": "from_flax"}


class Framework(Protocol):
    def converted(self, plan: Plan, target: Target) -> Plan:
        """Add the steps that `auto` is sure of. They come before any other advice."""

    def objections(self, state: StateDict, target: Target) -> list[Cause]:
        """Why keys that fit the target by name and shape would still load wrongly."""

    def differences(self, plan: Plan, target: Target) -> list[Note]:
        """The settings, such as an eps, with which equal weights give other outputs."""


def framework_of(state: StateDict) -> Framework | None:
    name = state.origin and _MODULES.get(state.origin.framework or "")
    return cast(Framework, importlib.import_module(f".{name}", __package__)) if name else None
