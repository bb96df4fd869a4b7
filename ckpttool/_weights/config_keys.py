"""Refusing a model's folder whose keys are not those that its config describes."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckpttool._base.hints import Words, phrase, spelt
from ckpttool._base.keys import first_segments, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import clipped, shape_text
from ckpttool._conventions.names import CHILD, LIBRARY_PREFIXES, TRANSPARENT
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.companions import Companions, SavedWeights
from ckpttool._io.folders.config import EMBEDDING, HEAD, keys_like, parts_of, text_part
from ckpttool._io.folders.names import prefix_of
from ckpttool._io.local import LocalPath
from ckpttool._io.location import Location
from ckpttool._tensor.lazy import LazyTensor, Shape

# What a config itself says about its model's keys. Each function gives a reason for doubt.

Shapes = Mapping[str, Shape]
Config = Mapping[str, Any]

METAS_EMBEDDING = "tok_embeddings.weight"
UNMERGED = r"\.(lora_(embedding_)?[AB]|base_layer|modules_to_save)\b"
# What wrappers and pruning leave in keys, and no class of transformers' has.
_FOREIGN = re.compile(
    "|".join(map(re.escape, (f"{CHILD}.", *LIBRARY_PREFIXES)))
    + rf"|.*\b({'|'.join(TRANSPARENT)})\.|.*\.weight_mask$"
)
# The names under which transformers' classes keep the bare network, besides the model's own.
_HOLDERS = r"model|transformer|backbone|(ro)?berta?|vit|\w*(encoder|decoder|_model)"
_WIDTHS = ("hidden_size", "n_embd", "d_model", "dim", "embed_dim")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "encoder_layers", "num_layers")
# Settings of models whose layers are shared, staged or followed by more.
_UNEVEN = (
    "num_hidden_groups", "num_layers_per_stack", "block_sizes", "layers_block_type", "depths",
    "num_nextn_predict_layers",
)  # fmt: skip


class _Family(NamedTuple):
    types: str
    holder: str  # the prefix that a class with a head adds
    outer: str  # modules that every such model has
    layers: str
    inner: str  # and those of each layer


_ATTENTION = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
_LLAMA = f"{_ATTENTION} self_attn.o_proj post_attention_layernorm"
_BERT = (
    "embeddings.word_embeddings embeddings.position_embeddings embeddings.LayerNorm",
    "encoder.layer",
    "attention.self.query attention.self.key attention.self.value attention.output.dense "
    "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm",
)
_FAMILIES = (
    _Family(
        "llama mistral ministral3 qwen2 qwen3 gemma gemma2 gemma3_text olmo2 olmo3 granite smollm3",
        "model", "embed_tokens norm", "layers", f"{_LLAMA} mlp.gate_proj mlp.up_proj mlp.down_proj",
    ),
    _Family("mixtral qwen2_moe qwen3_moe gpt_oss", "model", "embed_tokens norm", "layers", _LLAMA),
    _Family(
        "phi3", "model", "embed_tokens norm", "layers",
        "self_attn.qkv_proj self_attn.o_proj mlp.gate_up_proj mlp.down_proj",
    ),
    _Family(
        "gpt2", "transformer", "wpe ln_f", "h",
        "ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj",
    ),
    _Family(
        "gpt_neox", "gpt_neox", "embed_in final_layer_norm", "layers",
        "attention.query_key_value attention.dense mlp.dense_h_to_4h mlp.dense_4h_to_h",
    ),
    _Family("opt", "model", "decoder.embed_positions", "decoder.layers", f"{_ATTENTION} fc1 fc2"),
    _Family("bert", "bert", *_BERT),
    _Family("roberta xlm-roberta camembert", "roberta", *_BERT),
    _Family("electra", "electra", *_BERT),
    _Family(
        "distilbert", "distilbert", _BERT[0], "transformer.layer",
        "attention.q_lin attention.k_lin attention.v_lin attention.out_lin ffn.lin1 ffn.lin2",
    ),
    _Family(
        "t5 mt5", "transformer", "encoder.final_layer_norm", "encoder.block",
        "layer.0.SelfAttention.q layer.0.SelfAttention.o layer.1.DenseReluDense.wo",
    ),
)  # fmt: skip


def is_composite(config: Config) -> bool:
    return len([*parts_of(config)]) > 1


def is_holder(segment: str, config: Config) -> bool:
    """Whether a class of this config may keep its network under that name."""
    name, kind = (re.sub(r"[^a-z0-9]", "", str(x)) for x in (segment, config.get("model_type")))
    return bool(re.fullmatch(_HOLDERS, segment)) or (len(name) > 2 and name in kind) or kind in name


def _leftover_keys(shapes: Shapes) -> Iterator[str]:
    for key in shapes:
        if _FOREIGN.match(key) or re.search(UNMERGED, key):
            yield f"it has no key such as {key}"


def against_the_family(shapes: Shapes, config: Config) -> Iterator[str]:
    """Yield doubts from the modules that the commonest architectures are known to have."""
    kind, depth = str(config["model_type"]), _size(config, _DEPTHS)
    family = next((one for one in _FAMILIES if kind in one.types.split()), None)
    if (family or re.match("llama|mistral", kind)) and METAS_EMBEDDING in shapes:
        yield f"it has no key such as {METAS_EMBEDDING}"
    if not (family and depth and _is_stock(config)):
        return
    modules = {parent(key).removeprefix(f"{family.holder}.") for key in shapes}
    if "lm_head" in modules and config.get("tie_word_embeddings") is not False:
        modules.add("embed_tokens")  # of tied keys, a file may hold either
    layers = (f"{family.layers}.{number}." for number in range(min(depth, len(shapes) + 1)))
    wanted = [*family.outer.split(), *(at + one for at in layers for one in family.inner.split())]
    yield from (f"it would make up {one}" for one in wanted if one not in modules)
    if any(one.startswith(f"{family.layers}.{depth}.") for one in modules):
        yield f"it has no layer {depth}"


def without_a_head(shapes: Shapes, config: Config) -> Iterator[str]:
    """Yield a doubt if a language model's head is not tied, and no tensor could be that head."""
    rows = config.get("vocab_size")
    is_untied = config.get("tie_word_embeddings") is False and not is_composite(config)
    is_causal = re.search(r"CausalLM|LMHead", str(config.get("architectures")))
    if is_untied and is_causal and _is_stock(config) and "quantization_config" not in config:
        tables = [key for key, shape in shapes.items() if shape[1:] and shape[0] == rows]
        has_other = any(re.search(r"head|score|classifier|qa_outputs", key) for key in shapes)
        if tables and tables == keys_like(EMBEDDING, shapes) and not has_other:
            yield "it would make up the head, which is not tied"


def against_the_sizes(shapes: Shapes, config: Config) -> Iterator[str]:
    """Yield doubts from the config's width and depth, for when there are no weights to compare."""
    if "auto_map" in config or not any(_size(part, _WIDTHS) for part in parts_of(config)):
        return
    first, *others = first_segments(shapes)
    if not others and not is_holder(first, config) and not re.fullmatch("layers|blocks", first):
        yield f"it has no module {first}"
    twice = rf"\w+\.({_HOLDERS})\.(embed_tokens|wte|embeddings|layers|h)\."
    if not others and not is_composite(config):
        inner = (key for key in shapes if re.match(twice, key))
        yield from (f"it has no key {k}" for k in inner if "coder" not in k.split(".")[1])
    if "quantization_config" in config:
        return
    sizes = {size for shape in shapes.values() for size in shape}
    widths = [width for part in parts_of(config) if (width := _size(part, _WIDTHS))]
    if sizes.isdisjoint(widths) and "d_latents" not in config:
        yield f"its width is {widths[0]:,}, and no tensor's is"
    yield from _other_depth(shapes, config)


def _other_depth(shapes: Shapes, config: Config) -> Iterator[str]:
    parts = [part for part in parts_of(config) if part.keys().isdisjoint(_UNEVEN)]
    depth = max((_size(part, _DEPTHS) or 0 for part in parts), default=0)
    layers = {match.groups() for key in shapes if (match := re.match(r"(.*?)\b(\d+)\.", key))}
    is_one_stack = len({stack for stack, _ in layers}) == 1 and not is_composite(config)
    is_one_stack &= "decoder_layers" not in config
    if depth > 1 and (len(layers) < depth or (is_one_stack and len(layers) > depth)):
        yield f"it has {depth:,} layers, and the weights have {len(layers):,}"


def _is_stock(config: Config) -> bool:
    """Whether the class is the library's own, and not one of the user's around it."""
    classes = config.get("architectures")
    start = re.sub(r"[^a-z0-9]", "", str(config.get("model_type")))[:3]
    is_own = isinstance(classes, list) and classes and not str(classes[0]).lower().startswith(start)
    return "auto_map" not in config and not is_own


def _size(config: Config, names: tuple[str, ...]) -> int | None:
    return next((config[name] for name in names if type(config.get(name)) is int), None)


# Holding keys against those of the weights that were saved with the config.

# Keys that from_pretrained can do without, or passes over.
_OPTIONAL = re.compile(
    r"(position_ids|token_type_ids|inv_freq|attn\.bias|attention\.bias|masked_bias|causal_mask"
    r"|num_batches_tracked|relative_position_index|masked_spec_embed|mask_token|_float_tensor"
    r"|final_logits_bias|\.version|embed_positions\.weights)$|\bmtp\b"
)
_HEADS = re.compile(
    r"head|classifier|score|^cls\.|pooler|qa_outputs|^vocab_|predictions|^quantizer|^project_"
    r"|^embed_out|^proj_out|^output_projection|sequence_summary|^pred_layer|^lm_loss|unembed"
    r"|^decoder\.(bias|weight)$"
)
_SPELLINGS = (
    (r"\.gamma$", ".weight"), (r"\.beta$", ".bias"),
    (r"\.parametrizations\.weight\.original0$", ".weight_g"),
    (r"\.parametrizations\.weight\.original1$", ".weight_v"),
)  # fmt: skip
_QUANTIZERS_OWN = r"scale|zero_point"
# transformers 5 has other names in memory than in its files for these, and loads both. So it has
# for experts, and for models of several parts.
_RESPELT = (
    r"vit.*|[bd]eit|dinov.*|swin|segformer|audio-spec.*|ijepa|videomae|vivit|yolos|pixio|mimi.*"
    r"|nomic_bert|jina_emb.*|gte|exaone|nemotron_h|olmo_hybrid|molmo.*|timesfm.*"
)


def against_the_reference(
    shapes: Shapes, reference: Shapes, config: Config, *, is_source: bool
) -> Iterator[str]:
    """Yield doubts from comparing the keys with those that were saved with the config.

    `is_source` says that these weights were made from that reference.
    """
    ours, theirs = _plain(shapes, config), _plain(reference, config)
    holder = _main_prefix(theirs)
    options = [(ours, theirs)]  # from_pretrained adds or removes the bare network's prefix
    if not any(key.startswith(holder) for key in ours):
        options.append((ours, {key.removeprefix(holder): one for key, one in theirs.items()}))
    if is_holder((own := _main_prefix(ours))[:-1], config) and own != holder:
        options.append(({key.removeprefix(own): one for key, one in ours.items()}, theirs))
    ours, theirs = max(options, key=lambda pair: len(pair[0].keys() & pair[1].keys()))
    missing = [key for key in theirs if key not in ours]
    extra = [key for key in ours if key not in theirs]
    if not is_source or any(map(_is_head, extra)):  # it was trained for another task
        missing = [key for key in missing if not _is_head(key)]
    missing = [key for key in missing if not _may_be_tied(key, theirs, ours, config)]
    extra = [key for key in extra if _is_in_a_layer(key)]
    if any("quantization_config" in part for part in parts_of(config)):  # it has names of its own
        modules = set(map(parent, ours))
        missing, extra = [key for key in missing if is_source or parent(key) not in modules], []
    else:
        missing = [key for key in missing if not re.search(_QUANTIZERS_OWN, leaf(key))]
        for key in ours:
            if _is_in_a_layer(key) and theirs.get(key, ours[key]) != ours[key]:
                yield f"its {key} is {shape_text(theirs[key])}, not {shape_text(ours[key])}"
        yield from _unexplained_sizes(ours, theirs, config)
    if not is_source and _is_respelt(ours, theirs, config):
        return
    yield from (f"it would make up {key}" for key in missing)
    yield from (f"it has no key {key}" for key in extra)


def _unexplained_sizes(ours: Shapes, theirs: Shapes, config: Config) -> Iterator[str]:
    """Yield the changed shapes outside the layers that no new vocabulary or labels explain."""
    outer = [key for key in ours if key in theirs and not _is_in_a_layer(key)]
    tables = [key for key in keys_like(f"{EMBEDDING}|{HEAD}", outer) if ours[key] != theirs[key]]
    words, labels = text_part(config).get("vocab_size"), len(config.get("id2label") or "ab")
    before = {rows for key in tables for rows in theirs[key][:1]}
    for key in outer:
        changed = set(ours[key]) - set(theirs[key])
        is_stale = key.endswith("bias") and _is_head(key) and not before.isdisjoint(ours[key][-1:])
        if is_stale or (key not in tables and changed - {words, labels}):
            yield f"its {key} would not be {shape_text(ours[key])}"


def _plain(shapes: Shapes, config: Config) -> Shapes:
    """Return the shapes with old spellings replaced, and without the keys that are optional."""
    parts = (part for part in parts_of(config) if part.get("num_nextn_predict_layers"))
    drafting = [f"layers.{part.get('num_hidden_layers')}." for part in parts]
    plain = {}
    for key, shape in shapes.items():
        if not _OPTIONAL.search(key) and not any(layer in key for layer in drafting):
            for old, new in _SPELLINGS:
                key = re.sub(old, new, key)
            plain[key] = shape
    return plain


def _main_prefix(shapes: Shapes) -> str:
    counts = Counter(key.partition(".")[0] for key in shapes)
    return "".join(f"{name}." for name, _ in counts.most_common(1))


def _is_in_a_layer(key: str) -> bool:
    return bool(re.search(r"\b\d+\.", key)) and not _is_head(key)


def _is_head(key: str) -> bool:
    return bool(_HEADS.search(re.split(r"\b\d+\.", key)[0]))


def _may_be_tied(key: str, theirs: Shapes, ours: Shapes, config: Config) -> bool:
    """Whether a missing key may be tied to one that is there. A file may hold either of the two."""
    is_untied = {part.get("tie_word_embeddings") for part in parts_of(config)} - {None} == {False}
    tables = (
        EMBEDDING if is_untied else rf"{EMBEDDING}|{HEAD}|.*(predictions|lm_head|decoder)\.bias"
    )
    twins = (other for other in ours if re.fullmatch(tables, other))
    return bool(re.fullmatch(tables, key)) and any(
        len(ours[other]) == len(theirs[key]) for other in twins
    )


def _is_respelt(ours: Shapes, theirs: Shapes, config: Config) -> bool:
    """Whether the layers hold as many values under other names, as this model's may."""
    is_known = re.fullmatch(_RESPELT, str(config.get("model_type")))
    if not (is_known or is_composite(config) or any(re.search("expert|moe", k) for k in theirs)):
        return False
    sizes = (
        sum(math.prod(shape) for key, shape in side.items() if _is_in_a_layer(key))
        for side in (ours, theirs)
    )
    first, *others = first_segments(ours) or [""]
    is_known_start = others or first in first_segments(theirs) or is_holder(first, config)
    is_nested = any(key.startswith("model.model.") for key in ours)
    return bool(is_known_start) and not is_nested and len(set(sizes)) == 1


# The refusal of a model's folder whose keys are not those of its config.


def other_keys_notes(
    entries: Mapping[str, Any], companions: Companions, source: Checkpoint
) -> list[Note]:
    config, folder, shapes = companions.config, companions.config_folder, _shapes(entries)
    if not (config and folder and shapes):
        return []
    if absent := [
        p for p in companions.parts if not any(k.startswith(prefix_of(p)) for k in shapes)
    ]:
        reason: str | None = f"its module {absent[0]} would have no weights"
        hint: Words = "convert the whole folder that sentence-transformers saved, or write a file"
    elif "peft_type" in config:
        reason = next(_against_peft(shapes), None)
        hint = "write a file, or save the adapter with save_pretrained"
    elif {"model_type", "_class_name"} & config.keys():
        reason = next(_doubts(shapes, config, companions.saved, source), None)
        hint = _hint(shapes, config, folder)
    else:
        return []
    message = f"the keys are not those of the model whose config is in {folder.name}"
    return [Note("other-keys", f"{message}: {clipped(reason, 300)}", hint)] if reason else []


def _hint(shapes: Shapes, config: Config, folder: Location) -> Words:
    if any(re.search(UNMERGED, key) for key in shapes):
        return phrase("merge the LoRA layers first, with {fold}")
    if METAS_EMBEDDING in shapes:  # renamed alone, they would load and be wrong
        return phrase("Meta's code also orders the rows of q and k otherwise; `{port}` maps both")
    if "model_type" not in config or "auto_map" in config or not isinstance(folder, LocalPath):
        return "write a file instead, or take the config of the right model"
    asking = spelt([Option("model", (f"hf:{folder.name}",)), Option("auto")])
    return phrase("{} asks the model itself, and writes only if the keys fit", asking)


def _against_peft(shapes: Shapes) -> Iterator[str]:
    """Yield the keys that peft would ignore. It expects `base_model.model.fc.lora_A.weight`."""
    for key in shapes:
        is_named = re.search(r"\.lora_[AB]\.[^.]+\.weight$", key)
        if is_named or (".lora" in key and not key.startswith("base_model.model.")):
            yield f"peft would pass over {key}"


def _doubts(
    shapes: Shapes, config: Config, saved: SavedWeights, source: Checkpoint
) -> Iterator[str]:
    yield from _evident_doubts(shapes, config)
    reference, is_source = _shapes(saved.entries), saved.is_source
    if is_source and reference == shapes:
        return
    was_quantized = "quantization_config" in (source.beside.settings_if_sound() or ())
    is_unpacked = "qweight" in {*map(leaf, reference)} - {*map(leaf, shapes)}
    if is_unpacked or (was_quantized and "quantization_config" not in config):
        reference = {}  # its codes and scales are gone
    if reference and not any(_evident_doubts(reference, config)):  # else it is being mended
        yield from against_the_reference(shapes, reference, config, is_source=is_source)
    elif "model_type" in config:
        yield from against_the_sizes(shapes, config)


def _evident_doubts(shapes: Shapes, config: Config) -> Iterator[str]:
    if "auto_map" not in config:  # a model's own code may name its modules as it likes
        yield from _leftover_keys(shapes)
    if "model_type" in config:
        yield from against_the_family(shapes, config)
        yield from without_a_head(shapes, config)


def _shapes(entries: Any) -> Shapes:
    pairs = entries.items() if isinstance(entries, Mapping) else ()
    return {k: v.shape for k, v in pairs if isinstance(k, str) and isinstance(v, LazyTensor)}
