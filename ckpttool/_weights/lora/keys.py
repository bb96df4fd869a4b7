"""Reading peft's keys: which are a LoRA's factors, and what the others are called without it."""

import re
from collections.abc import Collection
from typing import NamedTuple

from ckpttool._conventions.reparametrizations import LORA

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
_FIRST_FACTOR = r"(?<![^._])lora[._](A|down|embedding_A)(?![^._])"  # in other libraries' keys too


class Keys(NamedTuple):
    """The keys of an adapter or of a whole `PeftModel`, sorted. Paths lack peft's segments."""

    layers: dict[str, dict[str, str]]  # a module's path -> each role -> its key
    plain: dict[str, str]  # every other key -> what a model without peft calls it
    copies: set[str]  # the plain names of `modules_to_save`
    stale: list[str]  # the originals of those, which training left behind
    names: set[str]  # of the adapters
    unknown: list[str]  # with "lora_" in them, but not in a form of peft's LoRA

    def of_the_base(self) -> set[str]:
        """The keys of a whole model that its adapter's file need not hold."""
        return {*self.stale, *(key for key, new in self.plain.items() if new not in self.copies)}


def sort_keys(keys: Collection[str]) -> Keys:
    found = Keys({}, {}, set(), [], set(), [])
    for key in keys:
        bare = re.sub(PREFIX, "", key, count=1)
        if match := re.fullmatch(_PART, bare):
            role = _ROLES[match[2]] + " bias" * (match[4] == "bias")
            layer = found.layers.setdefault(re.sub(_WRAPPERS, "", match[1]), {})
            if layer.setdefault(role, key) != key and not match[3]:
                found.unknown.append(key)  # `target_parameters` nests several in one module
            found.names.update(filter(None, [match[3]]))
        elif re.search(r"(^|\.)lora[._]", bare):
            found.unknown.append(key)
        elif ".original_module." in bare:
            found.stale.append(key)
        else:
            found.plain[key] = re.sub(_WRAPPERS, "", bare)
            if names := set(filter(None, re.findall(_WRAPPERS, bare))):
                found.names.update(names)
                found.copies.add(found.plain[key])
    return found


def weight_key(module: str, keys: Collection[str]) -> str | None:
    """The weight that a module's LoRA changes. MultiheadAttention calls its own another name."""
    return next((k for k in (f"{module}.weight", f"{module}.in_proj_weight") if k in keys), None)


def has_lora(keys: Collection[str]) -> bool:
    """A quick test, which spares most weights the sorting."""
    return any(LORA in key or "tokens_delta" in key for key in keys)


def is_adapter(keys: Collection[str]) -> bool:
    """Whether these are a LoRA's keys without those of the model that it adapts."""
    if not has_lora(keys):
        return False
    found = sort_keys(keys)
    if not found.layers:
        return 2 * sum(LORA in key for key in keys) > len(keys)
    plain = set(found.plain.values())
    # An adapter's own file holds the base weights of embeddings.
    return not all(
        weight_key(module, plain) and (found.names or "down" in layer)
        for module, layer in found.layers.items()
    )


def is_unmerged(keys: Collection[str]) -> bool:
    """Whether these are a whole model's keys, with a LoRA among them."""
    return has_lora(keys) and bool(sort_keys(keys).layers) and not is_adapter(keys)


def factor_pairs(keys: Collection[str]) -> list[tuple[str, str]]:
    """The keys of each A and its B."""
    seconds = {"A": "B", "down": "up", "embedding_A": "embedding_B"}
    matches = (re.search(_FIRST_FACTOR, key) for key in keys if "lora" in key)
    pairs = (
        (m.string, m.string[: m.start(1)] + seconds[m[1]] + m.string[m.end(1) :])
        for m in matches
        if m
    )
    return [pair for pair in pairs if pair[1] in keys]


def spelt_without_name(key: str) -> str:
    """A key of a `PeftModel` as the adapter's own file has it, but for the prefix."""
    key = re.sub(PREFIX, "", key, count=1)
    if match := re.fullmatch(_PART, key):
        tensor = "" if match[2] == "lora_magnitude_vector" or not match[4] else f".{match[4]}"
        return f"{match[1]}.{match[2]}{tensor}"
    return re.sub(r"\.modules_to_save\.[^.]+", "", key)
