"""What an adapter's changes mean for a head that is tied to the embedding.

peft's own merge changes both, though training changed one side. The merge here unties them.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckpttool._base.errors import unsupported
from ckpttool._base.keys import leaf, parent
from ckpttool._base.notes import Note
from ckpttool._io.folders.config import EMBEDDING, HEAD, keys_like, text_part
from ckpttool._weights.lora.settings import TASK_HEADS, Settings
from ckpttool._weights.state_dict import tied_groups

_USUAL_HEAD = "lm_head.weight"
_OTHER_HEADS = ("biogpt", "whisper", "trocr")  # causal models that call theirs something else
_HEADLESS_TASKS = (*TASK_HEADS, "FEATURE_EXTRACTION")


class Ties(NamedTuple):
    groups: list[list[str]]  # the first key of each has a value in the base
    notes: list[Note]


def ties_of(
    base: Mapping[str, Any],
    config: Mapping[str, Any],
    adapter: Settings,
    touched: Collection[str],
    apart: Collection[str],
) -> Ties:
    """The base's tied keys, with a head that its file leaves out where the adapter needs it.

    The adapter has values for the `touched` keys, and changed those that are `apart` on their own.
    """
    groups = tied_groups(base)
    embeddings, heads = keys_like(EMBEDDING, base), keys_like(HEAD, base)
    new_heads = [key for key in keys_like(HEAD, touched) if key not in base]
    is_moved = any(key in apart for key in embeddings)
    stated = config.get("tie_word_embeddings", text_part(config).get("tie_word_embeddings"))
    is_tied = not heads if stated is None else bool(stated)
    if config.get("is_encoder_decoder") and (is_moved or (is_tied and keys_like(HEAD, apart))):
        raise _cannot_untie(adapter, "embeddings that its encoder, decoder and head share")
    if not is_tied or not embeddings or (embeddings[1:] and not config.get("is_encoder_decoder")):
        if is_tied and is_moved and not heads and _has_head(config, adapter):
            raise _cannot_untie(adapter, "an embedding to which its head may be tied")
        return Ties(groups, [])
    group, notes = [*embeddings, *heads, *new_heads], []
    if is_moved and not heads and not new_heads:
        if not config and adapter.config.get("task_type") not in _HEADLESS_TASKS:
            message = (
                f"{adapter.name} changes {embeddings[0]}, and no config says if a head shares it"
            )
            hint = (
                "a tied head would change too, unlike in training; keep config.json beside the base"
            )
            notes.append(Note("tie-unknown", message, hint))
        elif _has_head(config, adapter):
            if not _has_usual_head(config, embeddings[0]):
                raise _cannot_untie(adapter, "an embedding to which its head is tied")
            group.append(_USUAL_HEAD)
    return Ties([group, *(other for other in groups if set(other).isdisjoint(group))], notes)


def _architectures(config: Mapping[str, Any]) -> str:
    return str(config.get("architectures") or "ForCausalLM")


def _has_head(config: Mapping[str, Any], adapter: Settings) -> bool:
    if not config or adapter.config.get("task_type") in _HEADLESS_TASKS:
        return False
    is_named = any(word in _architectures(config) for word in ("LM", "Generation", "PreTraining"))
    return is_named or adapter.config.get("task_type") == "CAUSAL_LM"


def _has_usual_head(config: Mapping[str, Any], embedding: str) -> bool:
    is_decoder = leaf(parent(embedding)) in ("embed_tokens", "wte") and text_part(config) is config
    return is_decoder and config.get("model_type") not in _OTHER_HEADS


def _cannot_untie(adapter: Settings, what: str) -> Exception:
    return unsupported(
        adapter.name,
        f"a LoRA that changes one side of {what}, which transformers may tie again as it loads",
        "use it unmerged, with peft; a merge would change the other side too",
    )
