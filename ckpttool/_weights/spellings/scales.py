"""The scale of each layer: from its `alpha`, the file's header, or else 1; and one for them all."""

import math
import struct
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError, damaged
from ckpttool._base.hints import phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped
from ckpttool._io import json_text
from ckpttool._io.checkpoint import ADAPTER_HEADER, Checkpoint
from ckpttool._io.folders.beside import ADAPTER_CONFIG
from ckpttool._tensor.computed import elementwise
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.dtypes import FLOAT32, FLOAT64
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import MemoryStorage, verify_shared
from ckpttool._tensor.views import packed
from ckpttool._weights.lora.settings import Settings, Stated, alpha_unknown
from ckpttool._weights.spellings.keys import COMPONENTS, UpdateName

Tensors = Mapping[str, Any]  # of one layer, by role

ROLE_OF_SETTING = {"use_dora": "magnitude", "lora_bias": "up bias"}


def header_configs(file: Checkpoint) -> dict[str, dict[str, Any]]:
    """Return the config of each component in the header. One that names none is under ""."""
    text = file.header.get(ADAPTER_HEADER, "{}").encode(errors="replace")
    found: dict[str, dict[str, Any]] = {}
    for key, value in json_text.read_object(MemoryStorage(text), file.name, ADAPTER_HEADER).items():
        component, _, field = key.rpartition(".")
        found.setdefault(component, {})[field] = value
    return found


class Scales(NamedTuple):
    """The scales of some layers, without the user's strength."""

    of_layers: dict[UpdateName, float]
    formula: str
    notes: list[Note]


class ScaleReader:
    """Finds the scales in one file. `has_default` says whether a layer without any has 1."""

    def __init__(self, file: Checkpoint, name: str, stated: Stated, *, has_default: bool) -> None:
        self._file, self._name, self._stated, self._has_default = file, name, stated, has_default
        self.configs = header_configs(file)

    def scales(self, prefix: str, layers: Mapping[UpdateName, Tensors]) -> Scales:
        """Return the scales of the layers that have this prefix."""
        config, notes = self._config(prefix, layers)
        self._refuse_lacking(config, layers)
        ranks = {layer: own["down"].shape[0] for layer, own in layers.items()}
        alphas = {} if self._stated.alpha is not None else self._alphas(layers)
        by_alpha = {layer: alpha / ranks[layer] for layer, alpha in alphas.items()}
        if not config and self._stated.alpha is None:
            if len(alphas) < len(layers) and not self._has_default:
                raise alpha_unknown(self._name)
            formula = "each layer's alpha over its rank" if alphas else "1, as it has no alpha"
            return Scales(dict.fromkeys(layers, 1.0) | by_alpha, formula, notes)
        stated = self._stated._replace(scale=None)
        settings = Settings(config, stated, self._name, [layer.path for layer in layers])
        found = {layer: settings.stated_scale(layer.path, rank) for layer, rank in ranks.items()}
        for layer, scale in by_alpha.items():
            if not math.isclose(scale, found[layer], rel_tol=1e-3):
                raise CheckpointError(
                    f"in {self._name}, {clipped(str(layer), 120)} has the scale {scale:g} by its "
                    f"alpha, and {found[layer]:g} by the config",
                    code="ambiguous-adapter",
                    hint=phrase("give the alpha of its training with {lora_alpha}"),
                )
        return Scales(found, settings.formula(), settings.notes() if config else notes)

    def _config(
        self, prefix: str, layers: Mapping[UpdateName, Tensors]
    ) -> tuple[Mapping[str, Any] | None, list[Note]]:
        if configs := self.configs:
            names = (*COMPONENTS.get(prefix, ()), prefix, "", *(() if prefix else configs))
            return next((configs[name] for name in names if name in configs), None), []
        if all(layer.is_flat or "alpha" in own for layer, own in layers.items()):
            return None, []  # kohya has no config, so one beside the file is another file's
        beside = self._file.beside
        config = beside.settings(ADAPTER_CONFIG)
        is_its_own = beside.is_folder or str(beside.file_name).startswith("adapter_model")
        if not (config and prefix and self._has_default) or is_its_own:
            return config, []
        message = (
            f"{self._name} has no alpha, so diffusers gives it the scale 1 and passes over the "
            f"{ADAPTER_CONFIG} beside it"
        )
        hint = phrase("if that is its config, give its alpha with {lora_alpha}")
        return None, [Note("adapter-setting", message, hint)] * (self._stated.alpha is None)

    def _refuse_lacking(
        self, config: Mapping[str, Any] | None, layers: Mapping[UpdateName, Tensors]
    ) -> None:
        """peft gives DoRA's magnitude, or a bias, to all layers of a model or to none."""
        for field, role in ROLE_OF_SETTING.items():
            lacking = [layer for layer, own in layers.items() if role not in own]
            if lacking and ((config or {}).get(field) or len(lacking) < len(layers)):
                evidence = f"the {role} of {clipped(str(lacking[0]), 120)} is missing"
                raise damaged(self._name, evidence)

    def _alphas(self, layers: Mapping[UpdateName, Tensors]) -> dict[UpdateName, float]:
        held = {layer: own["alpha"] for layer, own in layers.items() if "alpha" in own}
        with expecting(packed(one) for one in held.values() if _is_one_number(one)):
            found = {layer: _number(value) for layer, value in held.items()}
        for layer, alpha in found.items():
            if not math.isfinite(alpha):
                raise damaged(self._name, f"the alpha of {clipped(str(layer), 120)} is no number")
        return found


def _is_one_number(value: Any) -> bool:
    is_tensor = isinstance(value, LazyTensor) and value.numel == 1
    return is_tensor and value.dtype.kind in ("float", "int")


def _number(value: Any) -> float:
    """Return the one number in a value, or NaN."""
    from ckpttool._tensor.blocks.numbers import first_values  # imports numpy

    if not _is_one_number(value):
        return float(value) if type(value) in (int, float) and abs(value) < 1e300 else math.nan
    number = float(first_values(value)[0])
    verify_shared(value.storage)
    return number


class ScaledByLayer(Settings):
    """Settings whose scales are worked out already, by the paths of the base's modules."""

    def __init__(
        self, scales: Mapping[str, float], formulas: Sequence[str], stated: Stated, name: str
    ) -> None:
        super().__init__(None, Stated(1, transposed=(), scale=stated.scale), name)
        self._scales, self._formulas = scales, formulas

    def stated_scale(self, module: str, rank: int) -> float:
        return self._scales[module]

    def formula(self) -> str:
        times = "" if self.stated.scale is None else f", times {self.stated.scale:g}"
        return ", or ".join(dict.fromkeys(self._formulas)) + times

    def notes(self) -> list[Note]:
        return []


# A file is written with one alpha, since diffusers gives a UNet's attention layers the commonest.


def one_alpha(alphas: Iterable[float]) -> float:
    """Return the commonest of the alphas, as a float32 holds it."""
    usable = (alpha for alpha in alphas if 1e-30 < alpha < 1e30)
    counts = Counter(struct.unpack("f", struct.pack("f", alpha))[0] for alpha in usable)
    return float(counts.most_common(1)[0][0]) if counts else 1.0


def times(tensor: LazyTensor, factor: float, key: str) -> LazyTensor:
    """Return the tensor times `factor`. A product gets at least 32 bits, to lose nothing."""
    if math.isclose(factor, 1, rel_tol=1e-6):
        return tensor
    dtype = FLOAT64 if tensor.dtype is FLOAT64 else FLOAT32
    return elementwise([tensor], lambda blocks: next(blocks).astype(float) * factor, dtype, key)
