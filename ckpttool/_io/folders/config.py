"""What a transformers `config.json` says about the weights, and keeping that true."""

import copy
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ckpttool._tensor.equality import same_value
from ckpttool._tensor.lazy import LazyTensor, Shape

# Regular expressions for whole keys.
EMBEDDING = r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|shared)\.weight"
HEAD = (
    r"(.*\.)?(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector)\.weight"
    r"|(proj_out|output_projection)\.weight"
)
_CLASSIFIERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
_TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TIE = "tie_word_embeddings"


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


def made_true(
    config: Mapping[str, Any], entries: Mapping[str, Any], task: Any = None
) -> tuple[Any, list[str]]:
    """The config for these weights, and words on each change. It may compare two of them.

    `task` is that of an adapter which was merged into them.
    """
    true = copy.deepcopy(dict(config))
    tensors = {key: value for key, value in entries.items() if isinstance(value, LazyTensor)}
    text: Any = text_part(true)
    changes: dict[str, None] = {}

    def put(parts: Iterable[Any], name: str, value: Any) -> None:
        for part in parts:
            if part.get(name) != value:
                part[name] = value
                changes[f"{name} is now {json.dumps(value)}"] = None

    if _is_about_float8(true.get("quantization_config")) and not any(
        tensor.dtype.is_float8 for tensor in tensors.values()
    ):
        for part in parts_of(true):
            part.pop("quantization_config", None)
        changes["quantization_config is gone"] = None
    if dtype := _main_dtype(tensors):
        names = ("dtype", "torch_dtype")  # transformers 5's, and 4's
        for name in names:
            put((part for part in parts_of(true) if part.get(name)), name, dtype)
        if "model_type" in true and not any(map(true.get, names)):
            put([true], names[0], dtype)
    embeddings, heads = keys_like(EMBEDDING, tensors), keys_like(HEAD, tensors)
    sizes = {tensors[key].shape[:1] for key in (*embeddings, *heads)}
    if embeddings and len(sizes) == 1 and "vocab_size" in text and (size := sizes.pop()):
        put([text], "vocab_size", size[0])
    tied = [part for part in parts_of(true) if _TIE in part] or [true]
    may_be_tied = "model_type" in true and any(p.get(_TIE, True) for p in tied)
    if may_be_tied and len(embeddings) == len(heads) == 1 and not true.get("is_encoder_decoder"):
        is_tied = same_value(tensors[embeddings[0]], tensors[heads[0]])
        put(() if is_tied else tied, _TIE, False)
    if "model_type" in true and (count := _other_label_count(true, tensors)):
        true["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
        true["label2id"] = {name: int(number) for number, name in true["id2label"].items()}
        true.pop("num_labels", None)
        changes[f"id2label now has {count:,} labels"] = None
    classes, head = true.get("architectures"), _TASK_CLASSES.get(str(task))
    has_head = any(key in tensors for key in (*_CLASSIFIERS, "qa_outputs.weight"))
    is_other = isinstance(classes, list) and len(classes) == 1 and "Classif" not in str(classes)
    if head and has_head and classes and is_other:
        family = re.sub(r"(For[A-Z]\w*|LMHeadModel|Model)$", "", str(classes[0]))
        put([true], "architectures", [family + head])
    return true, list(changes)


def _other_label_count(config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> int | None:
    """The outputs of a classifier where the config has another number of labels."""
    shapes = [tensors[key].shape for key in _CLASSIFIERS if key in tensors]
    if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] > 100_000:
        return None
    labels = config.get("id2label")
    known = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
    is_choice = "MultipleChoice" in str(config.get("architectures"))  # which has one score
    return None if shapes[0][0] == known or is_choice else shapes[0][0]


def _is_about_float8(settings: Any) -> bool:
    if not isinstance(settings, dict):
        return False
    kinds = (str(settings.get(name)).lower() for name in ("quant_method", "format", "quant_algo"))
    return any("fp8" in kind or kind == "float-quantized" for kind in kinds)


def _main_dtype(tensors: Mapping[str, LazyTensor]) -> str | None:
    """The floating dtype of most elements. No model computes in float8, so that is left out."""
    counts: Counter[str] = Counter()
    for key, tensor in tensors.items():
        if tensor.dtype.kind == "float" and not tensor.dtype.is_float8 and "scale" not in key:
            counts[tensor.dtype.name] += tensor.numel
    return next((name for name, _ in counts.most_common(1)), None)
