"""Holding keys against those of the weights that were saved with the config."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from ckpttool._base.keys import first_segments
from ckpttool._base.text import shape_text
from ckpttool._io.folders.config import EMBEDDING, HEAD, keys_like, parts_of, text_part
from ckpttool._weights.config_keys.stated import Config, Shapes, is_composite, is_holder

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
    """Reasons for doubt. `is_source` says that these weights were made from the reference."""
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
        modules = {key.rpartition(".")[0] for key in ours}
        missing, extra = (
            [k for k in missing if is_source or k.rpartition(".")[0] not in modules],
            [],
        )
    else:
        missing = [key for key in missing if not re.search(_QUANTIZERS_OWN, key.rpartition(".")[2])]
        for key in ours:
            if _is_in_a_layer(key) and theirs.get(key, ours[key]) != ours[key]:
                yield f"its {key} is {shape_text(theirs[key])}, not {shape_text(ours[key])}"
        yield from _unexplained_sizes(ours, theirs, config)
    if not is_source and _is_respelt(ours, theirs, config):
        return
    yield from (f"it would make up {key}" for key in missing)
    yield from (f"it has no key {key}" for key in extra)


def _unexplained_sizes(ours: Shapes, theirs: Shapes, config: Config) -> Iterator[str]:
    """Outside the layers, only the counts of words and labels may change, and then everywhere."""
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
    """Under one spelling, and without what does not matter."""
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
    """Of tied keys, a file may hold any one."""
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
