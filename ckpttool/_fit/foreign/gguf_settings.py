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
_LONG_ROPE = {f"rope_factors_{size}.weight": f"{size}_factor" for size in ("long", "short")}
ROPE_TABLES = (_LLAMA3_ROPE, *_LONG_ROPE)
_BASE, _USUAL_BASE = "rope.freq_base", "10000"  # llama.cpp's, where a file states none
# transformers' names, with the file's.
_SCALING = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}
_OPTIONAL = {
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
# Some configs have these beside the rope's other settings, and not among them.
_BESIDE_ROPE = ("rope_theta", "original_max_position_embeddings", "partial_rotary_factor")

_Setting = tuple[str, str | None, Any]  # its name, the file's value, and the model's


def setting_notes(state: StateDict, config: Mapping[str, Any], name: str) -> list[Note]:
    """Refuse what the file states otherwise. If it says nothing of its rope, that only warns."""
    is_silent = not setting(state, _BASE) and _rope_type(state) == "default"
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


def _settings(state: StateDict, config: Mapping[str, Any]) -> Iterator[_Setting]:
    eps = (setting(state, f"attention.layer_norm{kind}_epsilon") for kind in ("_rms", ""))
    names = "rms_norm_eps", "layer_norm_epsilon", "norm_epsilon", "layer_norm_eps", "norm_eps"
    name = next(filter(config.get, names), "")
    yield name, next(filter(None, eps), None), config.get(name)
    heads = config.get("num_attention_heads") or config.get("n_head")
    yield "num_attention_heads", setting(state, "attention.head_count"), heads
    rope = _as_dict(config.get("rope_parameters") or config.get("rope_scaling"))
    local = _as_dict(rope.get("sliding_attention"))  # Gemma 3 has a rope for each kind of layer
    rope = _as_dict(rope.get("full_attention")) or rope
    rope = {**rope, **{name: config[name] for name in _BESIDE_ROPE if config.get(name)}}
    if rope.get("rope_theta") and architecture_of(state):
        yield from _rope_settings(state, rope)
        base = local.get("rope_theta") or config.get("rope_local_base_freq")
        yield "the sliding layers' rope_theta", setting(state, f"{_BASE}_swa"), base
    if config.get("model_type") not in gguf_layouts.KNOWN.get(architecture_of(state), ()):
        return  # other models have other names for the rest
    for name, own in _OPTIONAL.items():
        stated = setting(state, own)
        yield name, "None" if stated == "0" else stated, config.get(name) or "None"
    with contextlib.suppress(KeyError, TypeError, ValueError, ArithmeticError):
        size = float(config.get("head_dim") or config["hidden_size"] // heads)
        size *= rope.get("partial_rotary_factor") or 1
        yield "the rope's dimensions", setting(state, "rope.dimension_count"), int(size)


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _rope_settings(state: StateDict, rope: Mapping[str, Any]) -> Iterator[_Setting]:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    yield "rope_theta", setting(state, _BASE) or _USUAL_BASE, rope["rope_theta"]
    yield "rope_type", _rope_type(state), kind
    for name, own in _SCALING.items() if kind != "default" else ():
        yield f"the rope's {name}", setting(state, f"rope.scaling.{own}"), rope.get(name)
    for key, table in stored_tensors(state).items():
        if key in ROPE_TABLES and isinstance(table, LazyTensor) and 0 < table.nbytes <= SMALL:
            from ckpttool._tensor.blocks import numbers  # imports numpy

            ours = numbers.values(packed(table).read_all(), table.dtype).tolist()
            with contextlib.suppress(KeyError, TypeError, ValueError, ArithmeticError):
                name = _LONG_ROPE.get(key, "")
                theirs = rope[name] if name else _llama3_factors(rope, len(ours))
                a, b = max(zip(ours, theirs, strict=True), key=lambda x: abs(x[0] / x[1] - 1))
                yield f"the rope's {name or 'factor'} for one frequency", f"{a:.6g}", f"{b:.6g}"


def _llama3_factors(rope: Mapping[str, Any], count: int) -> Iterator[float]:
    """What each frequency is divided by: 1 for the fast ones, and the factor for the slow ones."""
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    for number in range(count):
        wavelength = math.tau * rope["rope_theta"] ** (number / count)
        turns = rope["original_max_position_embeddings"] / wavelength
        kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
        yield 1 / (kept + (1 - kept) / rope["factor"])


def _rope_type(state: StateDict) -> str:
    """As transformers names it."""
    stored = stored_tensors(state)
    if _LLAMA3_ROPE in stored or stored.keys() & _LONG_ROPE:
        return "llama3" if _LLAMA3_ROPE in stored else "longrope"
    kind = setting(state, "rope.scaling.type") or "none"
    return "default" if kind == "none" else kind


def _agree(text: str, value: Any) -> bool:
    try:
        return math.isclose(float(text), float(value), rel_tol=1e-4)  # the file's are rounded
    except (TypeError, ValueError):
        return bool(text == value)
