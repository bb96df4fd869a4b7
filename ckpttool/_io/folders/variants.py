"""Variants: the same model's weights once more, under names such as `model.fp16.safetensors`."""

import re
from collections.abc import Collection, Iterable, Sequence

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, joined_by, option, phrase
from ckpttool._base.text import listed
from ckpttool._io.location import SHARD_NAME

_STEM = r"(?P<stem>(?:(?:diffusion_)?pytorch_|adapter_)?model)"
_VARIANT, _SUFFIX = r"\.(?P<variant>[\w-]+)", r"(?P<suffix>\.safetensors|\.bin)"
# Each with what follows the suffix in the plain name. The last is that of diffusers before 0.31.
_SPELLINGS = (
    (_STEM + _VARIANT + _SUFFIX, ""),
    (rf"{_STEM}{_SUFFIX}\.index{_VARIANT}\.json", ".index.json"),
    (rf"{_STEM}{_SUFFIX}{_VARIANT}\.index\.json", ".index.json"),
)


def variants_in(names: Sequence[str]) -> dict[str, dict[str, str]]:
    """Each variant's files, by their plain names.

    `model.fp16.safetensors` gives `{"fp16": {"model.safetensors": "model.fp16.safetensors"}}`.
    A variant that has shards but no index has no files.
    """
    found: dict[str, dict[str, str]] = {}
    for name in names:
        whole = re.sub(SHARD_NAME, ".", name)
        for pattern, end in _SPELLINGS:
            if match := re.fullmatch(pattern, whole):
                files = found.setdefault(match["variant"], {})
                if whole == name:
                    files.setdefault(match["stem"] + match["suffix"] + end, name)
    return found


def choosing(variants: Iterable[str]) -> Words:
    """The option that reads each of them."""
    return joined_by(" or ", [option("variant", one) for one in sorted(variants)[:4]])


def only_variants(name: str, variants: Collection[str], usable: Iterable[str]) -> CheckpointError:
    """The error for a folder without plain weights. The hint offers the `usable` variants."""
    message = f"{name} has its weights only as a variant: {listed(sorted(variants))}"
    code = "ambiguous-folder" if len(variants) > 1 else "no-weights"
    return CheckpointError(message, code=code, hint=phrase("add {}", choosing(usable)))
