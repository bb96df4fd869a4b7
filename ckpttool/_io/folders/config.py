"""What a transformers `config.json` says about the weights."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ckpttool._tensor.lazy import Shape

# Regular expressions for whole keys.
EMBEDDING = r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|shared)\.weight"
HEAD = r"(.*\.)?(lm_head|embed_out)\.weight"


def text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's settings, which a model of several parts keeps one level down."""
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) and "vocab_size" in inner else config


def parts_of(config: Mapping[str, Any]) -> Iterator[Any]:
    """The config, and those of the models within it."""
    yield config
    for value in config.values():
        if isinstance(value, dict) and "model_type" in value:
            yield from parts_of(value)


def keys_like(pattern: str, keys: Collection[str]) -> list[str]:
    return [key for key in keys if key.endswith(".weight") and re.fullmatch(pattern, key)]


def stated_shapes(config: Mapping[str, Any], keys: Collection[str]) -> dict[str, Shape]:
    """The least shapes that the config gives to the embedding and the head."""
    text = text_part(config)
    rows, width = text.get("vocab_size"), text.get("hidden_size") or text.get("n_embd")
    if type(rows) is not int or type(width) is not int:
        return {}
    # Some models project a narrower embedding up.
    for name in ("embedding_size", "word_embed_proj_dim"):
        width = text[name] if type(text.get(name)) is int else width
    found = [keys_like(pattern, keys) for pattern in (EMBEDDING, HEAD)]
    return {own[0]: (rows, width) for own in found if len(own) == 1}
