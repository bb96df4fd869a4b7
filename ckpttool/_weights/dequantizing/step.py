"""The step that dequantizes, over the table of layouts."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base.errors import CheckpointError, unsupported
from ckpttool._base.hints import phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import counted, listed
from ckpttool._conventions.names import QUANTIZED
from ckpttool._tensor.computed import cast
from ckpttool._weights.dequantizing import (
    awq,
    bitsandbytes,
    compressed,
    ggml,
    gptq,
    mxfp4,
    torch_own,
)
from ckpttool._weights.dequantizing.stored import Packed, QuantizedLayout, Stored
from ckpttool._weights.quantized import parts_of_quantized, scale_keys
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Binder, Bound, Edit, RecipeStep, Step, Unsuited
from ckpttool._weights.steps.folding import ApplyScales

LAYOUTS: list[QuantizedLayout] = [bitsandbytes, gptq, awq, compressed, mxfp4, torch_own, ggml]

_FLOAT8_METHODS = ("fp8", "fbgemm-fp8")
_SCALES = r"\.(scales|weight_scale(_inv|_2)?)$|\._all_weight_values\."  # that no layout took


def packed_layers(state: StateDict) -> list[Packed]:
    """Each quantized layer of these weights. Raises if any is not understood."""
    return [layer for model in state.models() for layer in _layers_of(model)]


def _layers_of(state: StateDict) -> list[Packed]:
    stored = Stored(state)
    methods = [one.METHOD for one in LAYOUTS]
    if stored.method not in (*methods, *_FLOAT8_METHODS):
        raise stored.not_understood("a packing of its own")
    found = [layer for layout in LAYOUTS for layer in layout.layers(stored)]
    return found + _float8_layers(state, stored, {key for one in found for key in one.sources})


def _float8_layers(state: StateDict, stored: Stored, taken: set[str]) -> list[Packed]:
    if not scale_keys(state.entries):
        return []
    rest = state.but(entries={k: value for k, value in state.entries.items() if k not in taken})
    try:
        done = ApplyScales().apply(rest)
    except Unsuited as error:
        raise stored.not_understood(f"float8, where {error}") from None
    found = []
    for sources, (key,), _ in done.edits:
        weight = done.state.entries[key]
        weight = cast(weight, stored.stated_dtype or weight.dtype, key)
        found.append(Packed("FP8", sources, {key: weight}))
    return found


@dataclass(frozen=True, eq=False)
class Dequantize(Step):
    """`fc.qweight`, `fc.qzeros` and `fc.scales`, or any other layout's keys, become `fc.weight`."""

    name = "dequantize"
    precedes_rules = True
    reasons = ("folded",)

    def apply(self, state: StateDict) -> Applied:
        if (own := state.origin and state.origin.as_onnx) and own.graph.quantizers:
            what = "a quantized ONNX model, whose codes ckpttool does not decode"
            raise unsupported(own.name, what, "use the export from before it was quantized")
        models, layers = [*map(Stored, state.models())], packed_layers(state)
        new: dict[str, Any] = {key: {} for layer in layers for key in layer.sources}
        for stored in models:
            _refuse_what_is_left(stored, [key for key in stored.entries if key not in new])
        if not layers:
            return Applied(state, notes=[Note("dequantized", "found nothing to dequantize")])
        new.update((layer.sources[0], layer.made) for layer in layers)
        tables = (new.get(key, {key: value}) for key, value in state.entries.items())
        items = [item for table in tables for item in table.items()]
        if len(entries := dict(items)) < len(items):
            ((twice, _),) = Counter(key for key, _ in items).most_common(1)
            message = f"{twice} is there both plain and quantized"
            raise CheckpointError(message, code="collision", hint=phrase("leave {dequantize} out"))
        edits = [Edit(layer.sources, tuple(layer.made), self) for layer in layers]
        schemes = Counter(layer.scheme for layer in layers if layer.made)
        kinds = [f"{counted(count, 'layer')} from {name}" for name, count in schemes.items()]
        notes = [Note("dequantized", f"dequantized {listed(kinds)}")]
        notes += (note for stored in models for note in _setting_notes(stored))
        return Applied(state.but(entries=entries), edits, notes)

    def options(self) -> list[Option]:
        return [Option("dequantize")]

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        return [{"fold": "*", "kind": "quantized"}]

    @staticmethod
    def read(fields: Fields) -> Binder:
        if fields.texts("fold") != ["*"]:
            raise Unsuited('the kind quantized is for a whole model, so write fold = "*"')
        return lambda state: Bound(Dequantize())  # plain weights are what it asks for


def _refuse_what_is_left(stored: Stored, keys: Sequence[str]) -> None:
    """Codes or scales that no layout took, such as those by which AWQ divides activations."""
    left = parts_of_quantized({key: stored.entries[key] for key in keys})
    if len(keys) < len(stored.entries) or stored.settings:
        left += (key for key in keys if re.search(f"{QUANTIZED}|{_SCALES}", f".{key}"))
    if left:
        raise stored.not_understood(listed(folded(dict.fromkeys(left)), 2))


def _setting_notes(stored: Stored) -> list[Note]:
    layouts = [one for one in LAYOUTS if stored.method == one.METHOD]
    unknown = [
        name
        for layout in layouts
        for name, value in stored.settings.items()
        if value and name not in layout.KNOWN and name != "quant_method"
    ]
    message = f"the quantizer's config sets {listed(unknown)}, whose meaning is not known"
    hint = "dequantize it with the library that made it"
    return [Note("quantizer-setting", message, hint)] * bool(unknown)
