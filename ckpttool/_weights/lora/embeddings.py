"""What an adapter means for an embedding that is tied to a head, or that scales its output.

peft's own merge changes both sides of a tie, though training changed one. This merge unties them.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import unsupported
from ckpttool._base.keys import join, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._io.folders.config import HEAD, embedding_keys, keys_like, parts_of, text_part
from ckpttool._tensor.tree import same_value
from ckpttool._weights.lora.settings import TASK_HEADS, Settings
from ckpttool._weights.state_dict import tied_groups

_USUAL_HEAD = "lm_head.weight"
# The embeddings of the models whose head has that name.
_UNDER_LM_HEAD = (
    r"((.*\.)?(embed_tokens|wte)|transformer\.(w|word_embeddings|tokens_embed)|backbone\.embeddings)"
    r"\.weight"
)
_OTHER_HEADS = ("biogpt", "whisper", "trocr")  # causal models that call theirs something else
_HEADLESS_TASKS = (*TASK_HEADS, "FEATURE_EXTRACTION")


class Ties(NamedTuple):
    groups: list[list[str]]  # the first key of each has a value in the base
    notes: list[Note]
    needed: Mapping[str, str] = {}  # other tied keys that untying calls for, each with its source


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
    embeddings, heads = embedding_keys(config, base), keys_like(HEAD, base)
    new_heads = [key for key in keys_like(HEAD, touched) if key not in base]
    is_moved = any(key in apart for key in embeddings)
    stated = config.get("tie_word_embeddings", text_part(config).get("tie_word_embeddings"))
    is_tied = not heads if stated is None else bool(stated)
    if len(embeddings) == len(heads) == 1 and not same_value(base[embeddings[0]], base[heads[0]]):
        is_tied = False  # whatever the config says
    reads_tokens = config.get("is_encoder_decoder") and "num_mel_bins" not in config  # not speech
    is_shared = reads_tokens or _is_above_a_decoder(embeddings, base)
    if is_shared and (is_moved or (is_tied and keys_like(HEAD, apart))):
        raise _cannot_untie(adapter, "embeddings that its encoder, decoder and head share")
    if is_tied and any(
        key in touched and _has_a_rival(key, embeddings, base) for key in embeddings
    ):
        raise _cannot_untie(adapter, "several embeddings, one of them tied")
    if is_tied and config.get("is_encoder_decoder") and _is_the_encoders(embeddings, touched):
        raise _cannot_untie(adapter, "an embedding that its encoder and decoder share")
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
    # BERT's head has its bias under a second name, which the tie fills too.
    biases = (join(parent(key), "bias") for key in new_heads if key in apart)
    needed = {key: key.replace(".decoder.", ".") for key in biases if key not in base}
    needed = {key: source for key, source in needed.items() if source in base}
    return Ties([group, *(one for one in groups if set(one).isdisjoint(group))], notes, needed)


def _is_above_a_decoder(embeddings: Collection[str], base: Mapping[str, Any]) -> bool:
    """Whether a decoder lies beside the embedding, and may share it as ProphetNet's does."""
    starts = tuple(join(parent(parent(key)), "decoder.") for key in embeddings)
    return any(key.startswith(starts) and key.count(".") > 2 for key in base)


def _has_a_rival(key: str, embeddings: Collection[str], base: Mapping[str, Any]) -> bool:
    """Whether the other half of an encoder and a decoder has a table of its own, as in T5Gemma."""
    other = key.replace(".encoder.", ".decoder.")
    return other in embeddings and not same_value(base[key], base[other])


def _is_the_encoders(embeddings: Sequence[str], touched: Collection[str]) -> bool:
    """Whether the one stored table is touched, and is the encoder's own, as in T5Gemma 2."""
    return (
        len(embeddings) == 1 and embeddings[0] in touched and "encoder" in embeddings[0].split(".")
    )


def _architectures(config: Mapping[str, Any]) -> str:
    return str(config.get("architectures") or "ForCausalLM")


def _has_head(config: Mapping[str, Any], adapter: Settings) -> bool:
    if not config or adapter.config.get("task_type") in _HEADLESS_TASKS:
        return False
    is_named = any(word in _architectures(config) for word in ("LM", "Generation", "PreTraining"))
    return is_named or adapter.config.get("task_type") == "CAUSAL_LM"


def _has_usual_head(config: Mapping[str, Any], embedding: str) -> bool:
    is_decoder = bool(re.fullmatch(_UNDER_LM_HEAD, embedding)) and text_part(config) is config
    return is_decoder and config.get("model_type") not in _OTHER_HEADS


def _cannot_untie(adapter: Settings, what: str) -> Exception:
    return unsupported(
        adapter.name,
        f"a LoRA that changes one side of {what}, which transformers may tie again as it loads",
        "use it unmerged, with peft; a merge would change the other side too",
    )


# Embeddings that multiply their output. Before 0.18, peft left that factor off their update.

# Since transformers 5, which needs a later peft, these multiply within the embedding too.
_LATELY_SCALED = r".*gemma|minicpm3"


class Share(NamedTuple):
    """How much of a module's update belongs in its weight."""

    factor: float = 1.0
    notes: tuple[Note, ...] = ()


def share_of(
    module: str, roles: Collection[str], config: Mapping[str, Any], adapter: Settings
) -> Share:
    """Return the factor for a module's update, which old peft trained without its scale."""
    if not ({"embedding down", "tokens"} & {*roles} and adapter.may_be_before(18)):
        return Share()
    kind, width = str(config.get("model_type")), text_part(config).get("hidden_size")
    is_new = not str(config.get("transformers_version") or 4).startswith("4")
    is_gemma_3 = kind.startswith("gemma3") and leaf(module).startswith("embed_tokens")
    is_scaled = leaf(module) in ("embed_tokens", "shared") and (
        any(part.get("scale_embedding") for part in parts_of(config))
        or (is_new and re.match(_LATELY_SCALED, kind))
    )
    if not (is_gemma_3 or is_scaled):
        return Share()
    is_plain = {*roles} == {"embedding down", "embedding up"} and leaf(module) == "embed_tokens"
    if is_gemma_3 and is_plain and adapter.config and type(width) is int and width > 0:
        message = f"the update of {module} is divided by its scale, as peft before 0.18 trained it"
        return Share(width**-0.5, (Note("adapter-setting", message, level="info"),))
    message = (
        f"{module} may scale its output, and a peft before 0.18, which may have trained "
        f"{adapter.name}, left that out"
    )
    hint = "use it unmerged, with the peft and the transformers that trained it"
    return Share(1.0, (Note("adapter-setting", message, hint),))
