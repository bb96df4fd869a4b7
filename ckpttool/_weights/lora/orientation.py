"""Telling a square `nn.Linear` from GPT-2's `Conv1D`, which stores its weight transposed.

The config's `fan_in_fan_out` is no answer: peft flips it layer by layer, and saves the last value.
"""

import functools
from collections.abc import Mapping
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.globs import GlobSet
from ckpttool._base.keys import leaf, parent
from ckpttool._io.folders.config import parts_of
from ckpttool._weights.lora.settings import Settings

_CONV1D_NAMES = frozenset({"c_attn", "q_attn", "c_proj", "c_fc"})  # other models' Linears too
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp_decoder")


class Orientation:
    def __init__(self, base: Mapping[str, Any], config: Mapping[str, Any], adapter: Settings):
        self._base, self._adapter = base, adapter
        self._types = [part["model_type"] for part in parts_of(config) if "model_type" in part]

    @functools.cached_property
    def _evident(self) -> dict[bool, set[str]]:
        """The names of the layers that their bias shows to be transposed, and of the others."""
        found: dict[bool, set[str]] = {True: set(), False: set()}
        for key, value in self._base.items():
            shape = getattr(value, "shape", None) or ()
            bias = getattr(self._base.get(f"{parent(key)}.bias"), "shape", None)
            is_oblong = leaf(key) == "weight" and len(set(shape)) == len(shape) == 2
            if is_oblong and bias in (shape[:1], shape[1:]):
                found[bias == shape[1:]].add(leaf(parent(key)))
        return found

    def is_transposed(self, module: str) -> bool:
        """For a layer with as many inputs as outputs."""
        if (stated := self._adapter.stated.transposed) is not None:
            return GlobSet(stated)(module)
        if f"{module}.bias" not in self._base:  # Conv1D always has one
            return False
        transposed, plain = self._evident[True], self._evident[False]
        is_flagged = bool(self._adapter.config.get("fan_in_fan_out"))
        if leaf(module) in _CONV1D_NAMES:
            signs = {bool(transposed & _CONV1D_NAMES), not plain & _CONV1D_NAMES}
            if len(signs) == 1:
                return signs.pop()
            if any(kind in _CONV1D_MODELS for kind in self._types) and not plain & _CONV1D_NAMES:
                return True
            if self._types and not is_flagged and not transposed:
                return False
        elif transposed <= _CONV1D_NAMES and (transposed or not is_flagged):
            return False
        raise CheckpointError(
            f"{module} is square, so nothing shows whether it is a Linear or a Conv1D, "
            "whose weight is transposed",
            code="ambiguous-adapter",
            hint="say so in a recipe's step, as docs/lora.md shows: transposed = [globs] for the "
            "Conv1D layers, or [] for none",
        )
