"""A GGUF file's settings against a model's config: those that change the outputs, and no shape."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, listed
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import SMALL
from ckpttool._tensor.views import packed
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps import gguf_layouts
from ckpttool._weights.steps.gguf_layouts import architecture_of, setting, stored_tensors

# The converter computes these from the config's `rope_scaling`, and so does the model.
_LLAMA3_ROPE = "rope_freqs.weight"
_LONG_ROPE = ("rope_factors_long.weight", "rope_factors_short.weight")
ROPE_TABLES = (_LLAMA3_ROPE, *_LONG_ROPE)
_BASE, _USUAL_BASE = "rope.freq_base", "10000"  # llama.cpp's, where a file states none


def setting_notes(state: StateDict, config: Mapping[str, Any], name: str) -> list[Note]:
    """Refuse what the file states otherwise. If it says nothing of its rope, that only warns."""
    is_silent = not setting(state, _BASE) and _rope_scaling(state)[0] == "default"
    found: dict[str, list[str]] = {}
    for what, ours, theirs in _settings(state, config):
        if ours is not None and theirs is not None and not _agree(ours, theirs):
            is_assumed = is_silent and what in ("rope_theta", "rope_type")
            words = f"{what} ({clipped(ours, 20)} against {clipped(str(theirs), 20)})"
            found.setdefault("configs-differ" if is_assumed else "other-settings", []).append(words)
    whose = {"other-settings": "the file's settings", "configs-differ": "llama.cpp's defaults"}
    hint = "with these, equal weights give other outputs; build the model with the first values"
    return [
        Note(code, f"{whose[code]} differ from those of {name}: {listed(words, 8)}", hint)
        for code, words in found.items()
    ]


def _settings(state: StateDict, config: Mapping[str, Any]) -> Iterator[tuple[str, str | None, Any]]:
    """Each setting's name, with the file's value and the model's."""
    eps = (setting(state, f"attention.layer_norm{kind}_epsilon") for kind in ("_rms", ""))
    names = "rms_norm_eps", "layer_norm_epsilon", "norm_epsilon", "layer_norm_eps", "norm_eps"
    name = next(filter(config.get, names), "")
    yield name, next(filter(None, eps), None), config.get(name)
    heads = config.get("num_attention_heads") or config.get("n_head")
    yield "num_attention_heads", setting(state, "attention.head_count"), heads
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    rope = rope if isinstance(rope, dict) else {}
    if isinstance(inner := rope.get("full_attention"), dict):  # Gemma 3 has one for each kind
        rope = inner
    if (base := rope.get("rope_theta") or config.get("rope_theta")) and architecture_of(state):
        yield "rope_theta", setting(state, _BASE) or _USUAL_BASE, base
        kind, factor = _rope_scaling(state)
        yield "rope_type", kind, rope.get("rope_type") or rope.get("type") or "default"
        yield "the rope's factor", factor, rope.get("factor")
    if config.get("model_type") not in gguf_layouts.KNOWN.get(architecture_of(state), ()):
        return  # other models have other names for the rest
    window = config.get("sliding_window") or 0  # as the file says that there is none
    yield "sliding_window", setting(state, "attention.sliding_window"), window
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        yield name, setting(state, name), config.get(name) or 0
    part = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    with contextlib.suppress(KeyError, TypeError, ValueError, ArithmeticError):
        size = float(config.get("head_dim") or config["hidden_size"] // heads)
        yield "the rope's dimensions", setting(state, "rope.dimension_count"), int(size * part)


def _rope_scaling(state: StateDict) -> tuple[str, str | None]:
    """Its kind, as transformers names it, and its factor if the file shows that."""
    stored = stored_tensors(state)
    if _LONG_ROPE[0] in stored:
        return "longrope", None
    if isinstance(table := stored.get(_LLAMA3_ROPE), LazyTensor) and 0 < table.nbytes <= SMALL:
        from ckpttool._tensor.blocks import numbers  # imports numpy

        # The slowest frequency is divided by the whole factor.
        return "llama3", str(numbers.values(packed(table).read_all(), table.dtype).max())
    kind = setting(state, "rope.scaling.type") or "none"
    return "default" if kind == "none" else kind, setting(state, "rope.scaling.factor")


def _agree(text: str, value: Any) -> bool:
    try:
        return math.isclose(float(text), float(value), rel_tol=1e-6)  # the file has float32
    except (TypeError, ValueError):
        return bool(text == value)
