"""Reading adapters' keys: which are a LoRA's factors, and what the others are called without it."""

import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckpttool._base.keys import ancestors, leaf, parent

PREFIX = r"(?:^|(?<=\.))base_model\.model\."

# A module's path, the part, the adapter's name (which its own file leaves out), and a tensor's.
_PART = (
    r"(.+?)\.(lora_[AB](?=\.)|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(?:\.(?!weight$|bias$)([^.]+))?(?:\.(weight|bias))?"
)
_ROLES = {
    "lora_A": "down",
    "lora_B": "up",
    "lora_embedding_A": "embedding down",
    "lora_embedding_B": "embedding up",
    "lora_magnitude_vector": "magnitude",
    "trainable_tokens_delta": "tokens",
}
_WRAPPERS = r"\.(?:token_adapter|base_layer|modules_to_save\.([^.]+))(?=\.|$)"
_NESTED = r"(?:\.base_layer)+$"  # how `target_parameters` puts several layers on one module
_FOR_TRAINING = r"\.lora_velora_embed(\.[^.]+)?$"  # VeLoRA's, which only saves memory
_FIRST_FACTOR = r"(?<![^._])lora[._](A|down|embedding_A)(?![^._])"  # in other libraries' keys too

# The adapters that are not merged here. Each word of `_METHODS` starts the name of a tensor or a
# module of LyCORIS or of one of peft's other methods.
_METHODS = (
    "adamss_", "adaption_prompt", "adaption_gate", "beft_bias", "boft_", "c3a_kernel", "deft_p",
    "deft_r", "delora_", "dora_scale", "fourierft_", "frod_", "glora_", "gralora_", "hada_",
    "hira_", "hra_u", "ia3_l", "lily_a", "lily_b", "lily_router", "ln_tuning_", "lokr_",
    "miss_block", "oft_", "osf_svd", "paca_delta", "paca_indices", "peanut_a", "peanut_b",
    "poly_router", "prompt_encoder.default", "psoft_", "pvera_", "randlora_", "road_theta",
    "road_alpha", "shadow_down", "shadow_up", "shira_", "supertuning_", "tinylora_", "unilora_",
    "vblora_", "vera_", "waveft_",
)  # fmt: skip
_ANY_PART = (
    r"(?i)(?<![^._])lora\d?[._]?([abe]|down|up|mid|embedding_[ab]|linear_layer)(?![^._])"
    rf"|(?<![^.])({'|'.join(_METHODS)})((?<=_)|(?![a-z]))|^(lora_(unet|te\d?|transformer)|lycoris)_"
)
_MOST_WITH_PROMPTS = 5  # keys in a file of peft's prompt tuning: the prompts, and maybe a head
_MOST_PARTS = 12  # of one layer's adapter
_WORDS = ("lora", "tokens_delta", "lycoris_", *_METHODS)


class AdapterKeys(NamedTuple):
    """The keys of an adapter or of a whole `PeftModel`, sorted. Paths lack peft's segments."""

    layers: dict[str, dict[str, str]]  # a layer's path -> each role -> its key
    plain: dict[str, str]  # every other key -> what a model without peft calls it
    copies: set[str]  # the plain names of `modules_to_save`
    stale: list[str]  # the originals of those, and whatever else only training needed
    names: set[str]  # of the adapters
    unknown: list[str]  # an adapter's, but not in a form of peft's LoRA

    def of_the_base(self) -> set[str]:
        """Return the keys of a whole model that its adapter's file need not hold."""
        return {*self.stale, *(key for key, new in self.plain.items() if new not in self.copies)}

    def tensors(self, entries: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Return the `layers` with their values in place of their keys."""
        return {
            path: {role: entries[key] for role, key in layer.items()}
            for path, layer in self.layers.items()
        }


def wrapped_module(layer: str) -> str:
    """Return the module that a layer adapts: `experts` for `experts.base_layer`."""
    return re.sub(_NESTED, "", layer)


def sort_keys(keys: Collection[str]) -> AdapterKeys:
    found = AdapterKeys({}, {}, set(), [], set(), [])
    for key in keys:
        bare = re.sub(PREFIX, "", key, count=1)
        if match := re.fullmatch(_PART, bare):
            role = _ROLES[match[2]] + " bias" * (match[4] == "bias")
            path = re.sub(_WRAPPERS, "", match[1])
            if match[1].endswith(".base_layer") and _is_nested(key, keys):
                path += match[1].removeprefix(wrapped_module(match[1]))
            if found.layers.setdefault(path, {}).setdefault(role, key) != key and not match[3]:
                found.unknown.append(key)
            found.names.update(filter(None, [match[3]]))
        elif re.search(_FOR_TRAINING, bare):
            found.stale.append(key)
        elif re.search(r"(^|\.)lora[._]", bare) or _is_part(bare):
            found.unknown.append(key)
        elif ".original_module." in bare or _is_repeated(key, keys):
            found.stale.append(key)
        else:
            found.plain[key] = re.sub(_WRAPPERS, "", bare)
            if names := set(filter(None, re.findall(_WRAPPERS, bare))):
                found.names.update(names)
                found.copies.add(found.plain[key])
    return found


def _is_nested(key: str, keys: Collection[str]) -> bool:
    """Whether the layer around this factor's own has that factor too."""
    return ".base_layer.lora_" in key and key.replace(".base_layer.lora_", ".lora_") in keys


def _is_repeated(key: str, keys: Collection[str]) -> bool:
    """Whether it is a copy, as when peft saves `head.bias` as `head.modules_to_save.bias`."""
    return ".modules_to_save." in key and key.replace(".modules_to_save.", ".") in keys


def _is_part(key: str) -> bool:
    return re.search(_ANY_PART, key) is not None


def weight_keys(module: str) -> tuple[str, str]:
    """Return the keys that a module's weight may have. The second is MultiheadAttention's."""
    return f"{module}.weight", f"{module}.in_proj_weight"


def weight_key(module: str, keys: Collection[str]) -> str | None:
    """Return the key of the weight that a module's LoRA changes, if it is among `keys`."""
    return next((key for key in weight_keys(module) if key in keys), None)


def may_have_adapter(keys: Collection[str]) -> bool:
    """Quickly rule out an adapter, which spares most weights the cost of `sort_keys`."""
    text = "\n".join(keys).lower()
    return any(word in text for word in _WORDS)


def foreign_keys(keys: Collection[str]) -> list[str]:
    """Return the keys of adapters other than peft's LoRA: `fc.lora_down.weight`, `fc.ia3_l`."""
    return list(filter(_is_part, sort_keys(keys).unknown)) if may_have_adapter(keys) else []


def has_adapter(keys: Collection[str]) -> bool:
    return may_have_adapter(keys) and bool((found := sort_keys(keys)).layers or found.unknown)


def is_adapter(keys: Collection[str]) -> bool:
    """Whether these are an adapter's keys without those of the model that it adapts."""
    if len(keys) <= _MOST_WITH_PROMPTS and "prompt_embeddings" in keys:
        return True
    if not may_have_adapter(keys):
        return False
    found = sort_keys(keys)
    plain = set(found.plain.values())
    if not found.layers:
        parts = list(filter(_is_part, found.unknown))
        weights = [key for key in plain if leaf(key).endswith("weight")]
        filled = {path for key in weights for path in ancestors(key) if path}
        modules = (_module_of(re.sub(PREFIX, "", key, count=1)) for key in parts)
        alone = sum(module not in filled for module in modules)
        return 2 * alone > max(len(parts), len(weights))
    # A whole model has the bare parameters that it adapts within the layers, as it has weights.
    within = (new for key, new in found.plain.items() if parent(key).endswith(".base_layer"))
    filled = {parent(key) for key in within if not key.endswith("bias")}
    # An adapter's own file holds the base weights of embeddings.
    return not all(
        (weight_key(path, plain) or wrapped_module(path) in filled)
        and (found.names or "down" in layer)
        for path, layer in found.layers.items()
    )


def _module_of(key: str) -> str:
    """Return the module that an adapter's key belongs to: `fc` for `fc.lora_down.weight`."""
    match = re.search(_ANY_PART, key)
    return key[: match.start()].rstrip("._") if match and match.start() else key.partition(".")[0]


def is_unmerged(keys: Collection[str]) -> bool:
    """Whether these are a whole model's keys, with a LoRA of peft's among them."""
    return may_have_adapter(keys) and bool(sort_keys(keys).layers) and not is_adapter(keys)


def factor_pairs(keys: Collection[str]) -> list[tuple[str, str]]:
    """Return the pairs of keys that an adapter may multiply, such as each A with its B."""
    seconds = {"A": "B", "down": "up", "embedding_A": "embedding_B"}
    matches = (re.search(_FIRST_FACTOR, key) for key in keys if "lora" in key)
    pairs = [
        (m.string, m.string[: m.start(1)] + seconds[m[1]] + m.string[m.end(1) :])
        for m in matches
        if m
    ]
    modules: dict[str, list[str]] = {}
    for key in foreign_keys(keys):
        modules.setdefault(_module_of(key), []).append(key)
    for own in modules.values():
        pairs += itertools.combinations(own[:_MOST_PARTS], 2)
    return [pair for pair in pairs if pair[1] in keys]


def spelt_without_name(key: str) -> str:
    """Return a `PeftModel`'s key without its prefix and adapter's name.

    `base_model.model.fc.lora_A.default.weight` becomes `fc.lora_A.weight`.
    """
    key = re.sub(PREFIX, "", key, count=1)
    if match := re.fullmatch(_PART, key):
        tensor = "" if match[2] == "lora_magnitude_vector" or not match[4] else f".{match[4]}"
        return f"{match[1]}.{match[2]}{tensor}"
    return re.sub(r"\.modules_to_save\.[^.]+|(?<=\.lora_velora_embed)\.[^.]+$", "", key)
