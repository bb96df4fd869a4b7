"""Taking a diffusion LoRA's keys apart, as far as that needs no base model."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ckpttool._base.errors import CheckpointError, unsupported
from ckpttool._base.keys import folded
from ckpttool._base.text import clipped, listed
from ckpttool._weights.lora.keys import PREFIX

# The components that a prefix may stand for, where that is not just the prefix itself.
COMPONENTS = {
    "lora_unet": ("unet", "transformer"),
    "lora_transformer": ("transformer",),
    "lora_te": ("text_encoder",),
    "lora_te1": ("text_encoder",),
    "lora_te2": ("text_encoder_2",),
    "lora_te3": ("text_encoder_3",),
    "diffusion_model": ("unet", "transformer"),
}
USUAL_COMPONENT = r"unet|(?:transformer|text_encoder)(?:_[0-9])?"

_KOHYA = r"(lora_(?:unet|transformer|te[123]?))_(.+)"
_ENDS = {
    "kohya": r"\.(?:lora_(down|up)\.weight|(alpha))",
    "peft": (
        r"\.lora_(?:(A|B)(?:\.[^.]+)?\.weight|B(?:\.[^.]+)?\.(bias)|(magnitude)_vector(?:\..+)?)"
    ),
    "old diffusers": r"(?:\.lora|\.lora_linear_layer|_lora)\.(down|up)\.weight",
}
_ROLES = {"A": "down", "B": "up", "bias": "up bias"}
# A language model's keys may start with `transformer.` too.
_OF_A_PIPELINE = (
    r"(unet|text_encoder(_[0-9])?|diffusion_model)\.|transformer\.(single_)?transformer_blocks\."
    r"|lora_(unet|transformer|te[123]?)_"
)
_WITH_ADAPTERS_NAME = r"\.lora_[AB]\.[^.]+\.weight$"
_VARIANTS = {
    r"\.hada_": "a LoHa of LyCORIS",
    r"\.lokr_": "a LoKr of LyCORIS",
    r"\.lora_mid\.": "a LoCon of LyCORIS with a Tucker core",
    r"\.dora_scale$": "a DoRA of LyCORIS, whose norm each library takes in another way",
    r"\.(diff|diff_b|[wb]_norm)$": "an adapter of LyCORIS with whole differences",
    r"\.oft_": "an OFT adapter",
    r"^lycoris_": "an adapter of LyCORIS",
}


class UpdateName(NamedTuple):
    """The name of one update: `lora_te_text_model_fc.alpha` has `lora_te` and `text_model_fc`."""

    prefix: str  # empty if the keys name no component
    path: str

    @property
    def is_flat(self) -> bool:
        """Whether the path has `_` for its dots."""
        return self.prefix.startswith("lora_")

    def __str__(self) -> str:
        return ("_" if self.is_flat else ".").join(filter(None, self))


Layers = dict[UpdateName, dict[str, str]]  # each role's key


class _End(NamedTuple):
    stem: str
    role: str
    spelling: str


def _end_of(key: str) -> _End | None:
    for spelling, end in _ENDS.items():
        if (match := re.search(f"{end}$", key)) and match.start():
            word = next(filter(None, match.groups()))
            return _End(key[: match.start()], _ROLES.get(word, word), spelling)
    return None


def are_understood(keys: Iterable[str]) -> bool:
    """Whether every key is a part of a LoRA in a spelling that is read here."""
    return all(_end_of(key) and not key.startswith("lycoris_") for key in keys)


def has_other_spelling(keys: Collection[str]) -> bool:
    """Whether some key is a part of a LoRA, and not as peft spells it."""
    ends = list(filter(None, map(_end_of, keys)))
    stems = {end.stem for end in ends if end.role == "down"}  # a model may have an `alpha` too
    return any(end.spelling != "peft" and end.stem in stems for end in ends)


def is_pefts_own(keys: Iterable[str]) -> bool:
    """Whether these keys come straight from a model of peft's, and so imply no scale."""
    return any(re.search(PREFIX, key) or re.search(_WITH_ADAPTERS_NAME, key) for key in keys)


def is_of_a_pipeline(keys: Collection[str]) -> bool:
    """Whether the keys alone show that kohya or diffusers saved them, whose default scale is 1."""
    shown = (re.match(_OF_A_PIPELINE, key) or ".processor." in key for key in keys)
    return any(shown) and not is_pefts_own(keys)


def has_its_scale(keys: Collection[str]) -> bool:
    """Whether a LoRA with these keys can be merged without a config."""
    return is_of_a_pipeline(keys) or any(key.endswith(".alpha") for key in keys)


def layers_of(keys: Collection[str], components: Collection[str], name: str) -> Layers:
    """Group the keys by layer, or refuse them. `components` may be prefixes, as the usual are."""
    if strange := [key for key in keys if not are_understood([key])]:
        raise _not_understood(strange, name)
    layers: Layers = {}
    for key in keys:
        end = _end_of(key)
        assert end
        first = layers.setdefault(_layer_at(end.stem, components), {}).setdefault(end.role, key)
        if first != key:
            raise given_twice(name, first, key)
    return layers


def _layer_at(stem: str, components: Collection[str]) -> UpdateName:
    if match := re.fullmatch(_KOHYA, stem):
        return UpdateName(match[1], match[2].replace(".", "_"))
    first, _, rest = stem.partition(".")
    is_prefix = first in components or first in COMPONENTS or re.fullmatch(USUAL_COMPONENT, first)
    prefix, path = (first, rest) if is_prefix and rest else ("", stem)
    return UpdateName(prefix, re.sub(PREFIX, "", path, count=1).replace(".processor.", "."))


def given_twice(name: str, first: str, second: str) -> CheckpointError:
    message = f"{name} has one layer twice, as {clipped(first, 120)} and {clipped(second, 120)}"
    hint = "they may be copies or two LoRAs; save the one that is meant in a file of its own"
    return CheckpointError(message, code="ambiguous-adapter", hint=hint)


def _not_understood(keys: list[str], name: str) -> CheckpointError:
    what = "no LoRA in a spelling of peft, diffusers or kohya"
    for pattern, variant in _VARIANTS.items():
        if own := [key for key in keys if re.search(pattern, key)]:
            what, keys = variant, own
            break
    evidence = f"{what}, with keys such as {listed(folded(keys), 2)}"
    return unsupported(name, evidence, "merge it with the library that trained it")
