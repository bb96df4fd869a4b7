"""What each layout's module is given, and what it gives back."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from ckpttool._base.errors import CheckpointError, damaged, unsupported
from ckpttool._base.hints import option, phrase
from ckpttool._base.keys import join, leaf
from ckpttool._base.text import clipped, shape_text
from ckpttool._conventions.layouts import CONV1D_MODELS, CONV1D_NAMES
from ckpttool._io.folders.config import QUANTIZER_SETTINGS, parts_of
from ckpttool._tensor.assembled import reshaped
from ckpttool._tensor.dtypes import BY_NAME, FLOAT32, DType
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.tree import describe
from ckpttool._weights.dequantizing.unpacking import transposed
from ckpttool._weights.state_dict import StateDict

FLOATS = ("float32", "float16", "bfloat16", "float64")
# AutoGPTQ and AutoAWQ wrote their settings beside the config.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


class Packed(NamedTuple):
    """One quantized layer."""

    scheme: str  # such as `bitsandbytes nf4`
    sources: tuple[str, ...]  # its stored keys, the codes first
    made: Mapping[str, Any]  # the plain keys that take their place, with lazy values


class QuantizedLayout(Protocol):
    """What a layout's module has."""

    METHOD: str  # its `quant_method`

    @property
    def KNOWN(self) -> Collection[str]:
        """The settings that it follows, or that change no stored value."""

    def layers(self, stored: "Stored") -> Iterator[Packed]:
        """Each layer that its keys show to be of this layout. Raises if one is not understood."""


class Stored:
    """Quantized weights with their settings."""

    def __init__(self, state: StateDict) -> None:
        self.entries, self._state = state.entries, state
        self.name = state.origin.name if state.origin else "the state dict"
        self._config = state.settings() or {}

    @functools.cached_property
    def settings(self) -> Mapping[str, Any]:
        """The quantizer's, with its `quant_method`. Empty if there are none."""
        inner = (part.get(name) for part in parts_of(self._config) for name in QUANTIZER_SETTINGS)
        if found := next((one for one in inner if isinstance(one, dict)), None):
            is_old = found.keys() & {"load_in_4bit", "load_in_8bit"}  # they name no method
            return {"quant_method": "bitsandbytes", **found} if is_old else found
        own = ((self._state.settings(file), method) for file, method in _OWN_FILES.items())
        return next(({"quant_method": method, **found} for found, method in own if found), {})

    @property
    def method(self) -> str:
        return str(self.settings.get("quant_method") or "").lower().replace("_", "-")

    @functools.cached_property
    def stated_dtype(self) -> DType | None:
        """That of the model, by its config."""
        name = self._config.get("dtype") or self._config.get("torch_dtype")
        return BY_NAME[name] if name in FLOATS else None

    @functools.cached_property
    def dtype(self) -> DType:
        """That of the model, for a layout that records none."""
        tensors = (one for one in self.entries.values() if isinstance(one, LazyTensor))
        plain = Counter[DType]()
        for one in (one for one in tensors if one.dtype.name in FLOATS):
            plain[one.dtype] += one.numel
        return self.stated_dtype or max(plain, key=plain.__getitem__, default=FLOAT32)

    def ending_in(self, name: str) -> list[str]:
        """The paths of the layers that have a key of this name."""
        return [key[: -len(name)].rstrip(".") for key in self.entries if leaf(key) == name]

    def present(self, module: str, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(key for name in names if (key := join(module, name)) in self.entries)

    def tensor(
        self, key: str, dtypes: Collection[str], shape: tuple[int | None, ...] | None = None
    ) -> LazyTensor:
        """The tensor under this key, checked. A size of None is any size."""
        if key not in self.entries:
            raise damaged(self.name, f"its quantized layer lacks {clipped(key, 120)}")
        value = self.entries[key]
        if not isinstance(value, LazyTensor) or value.dtype.name not in dtypes or not value.numel:
            raise self.not_understood(f"{clipped(key, 120)} as {describe(value)}")
        sizes = zip(shape or (), value.shape, strict=False)
        if shape and (len(shape) != len(value.shape) or any(a not in (None, b) for a, b in sizes)):
            raise self.odd_shape(key, value.shape)
        return value

    def odd_shape(self, key: str, shape: Shape) -> CheckpointError:
        return self.not_understood(f"{clipped(key, 120)} in the shape {shape_text(shape)}")

    def insist(self, name: str, *allowed: object) -> str:
        """A setting in lower case, if it is absent or one of those. The first is its default."""
        value = str(self.settings.get(name) or allowed[0]).lower()
        if value not in map(str, allowed):
            raise self.not_understood(f"{name} = {clipped(value, 60)}")
        return value

    def need_settings(self, what: str) -> None:
        if not self.settings:
            message = f"{self.name} has {what}, but no config says how they were made"
            hint = phrase("name the model's folder with {}", option("config_from", "FOLDER"))
            raise CheckpointError(message, code="unsupported-format", hint=hint)

    def not_understood(self, what: str) -> CheckpointError:
        how = f" by {clipped(self.method, 60)}" * bool(self.method)
        hint = "dequantize it with the library that made it"
        return unsupported(self.name, f"quantized{how} with {what}, which is not understood", hint)

    def as_the_module_has_it(self, module: str, weight: LazyTensor) -> LazyTensor:
        """A quantizer stores GPT-2's Conv1D as a Linear, so it is transposed back."""
        name = leaf(module.removesuffix(".base_layer"))  # under which peft keeps an adapted layer
        if name not in CONV1D_NAMES or join(module, "bias") not in self.entries:
            return weight
        kinds = [part["model_type"] for part in parts_of(self._config) if "model_type" in part]
        if not kinds:
            message = f"nothing shows whether {module} is a Linear, or a Conv1D as in GPT-2"
            hint = phrase("name the model's folder with {}", option("config_from", "FOLDER"))
            raise CheckpointError(message, code="unsupported-value", hint=hint)
        is_conv1d = any(kind in CONV1D_MODELS for kind in kinds)
        return reshaped(transposed(weight), weight.shape[::-1]) if is_conv1d else weight
