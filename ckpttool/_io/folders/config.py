"""What a transformers `config.json` says about the weights, and keeping that true."""

import copy
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ckpttool._io.folders.beside import Beside
from ckpttool._io.location import Location
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.tree import same_value

ROLES = ("bos", "eos", "pad")  # of the special tokens whose ids the model's configs repeat


def special_tokens(beside: Beside, folder: Location | None) -> dict[str, str]:
    """For each role that has one, the token's text."""
    files = ("special_tokens_map.json", "tokenizer_config.json")
    named = (beside.settings_in(folder, name) for name in files)
    tokens = ((role, settings.get(f"{role}_token")) for settings in named for role in ROLES)
    texts = ((role, one.get("content") if isinstance(one, dict) else one) for role, one in tokens)
    return {role: text for role, text in texts if isinstance(text, str)}


def new_ids(beside: Beside, new: Location, old: Location | None) -> dict[str, int]:
    """The ids of the special tokens that the `new` tokenizer changes: `{"eos_token_id": 2}`."""
    before = special_tokens(beside, old)
    changed = {r: text for r, text in special_tokens(beside, new).items() if before.get(r) != text}
    found: dict[str, int] = {}
    for vocabulary in _vocabularies(beside, new) if changed else ():
        for role, text in changed.items():
            if type(number := vocabulary.get(text)) is int:
                found.setdefault(f"{role}_token_id", number)
        if len(found) == len(changed):
            break
    return found


def with_ids(settings: Mapping[str, Any], ids: Mapping[str, int]) -> dict[str, Any]:
    """A generation config with these ids. The old end tokens stay listed, as under Trainer."""
    changed: dict[str, Any] = dict(ids)
    old = settings.get("eos_token_id")
    ends = [old] if type(old) is int else old if type(old) is list else []
    if (end := ids.get("eos_token_id")) is not None and ends:
        changed["eos_token_id"] = old if end in ends else [end, *ends]
    return {**settings, **changed}


def _vocabularies(beside: Beside, folder: Location) -> Iterator[Mapping[Any, Any]]:
    """Each table from tokens to ids, the smaller ones first."""
    added = beside.settings_in(folder, "tokenizer_config.json").get("added_tokens_decoder")
    pairs = added.items() if isinstance(added, dict) else ()
    yield {str(x.get("content")): int(n) for n, x in pairs if n.isdecimal() and type(x) is dict}
    yield beside.settings_in(folder, "added_tokens.json")
    whole = beside.settings_in(folder, "tokenizer.json")
    entries = whole["added_tokens"] if type(whole.get("added_tokens")) is list else ()
    yield {str(one.get("content")): one.get("id") for one in entries if type(one) is dict}
    words = whole["model"].get("vocab") if type(whole.get("model")) is dict else None
    if isinstance(words, list):  # a unigram model's pairs of a token and its score
        words = {str(one[0]): n for n, one in enumerate(words) if type(one) is list and one}
    yield words if isinstance(words, dict) else beside.settings_in(folder, "vocab.json")


# Regular expressions for whole keys.
EMBEDDING = (
    r"(.*\.)?(embed_tokens|wte|word_embeddings?|embed_in|tok_embeddings|tokens_embed|shared)\.weight"
    r"|((backbone|transformer|rwkv)\.)?(embeddings|w)\.weight"
)
HEAD = (
    r"(.*\.)?(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector)\.weight"
    r"|(proj_out|output_projection)\.weight"
)
_CLASSIFIERS = (
    "classifier.weight", "classifier.1.weight", "classifier.out_proj.weight", "score.weight",
    "score.out_proj.weight", "classification_head.out_proj.weight", "logits_proj.weight",
    "qa_outputs.weight",
)  # fmt: skip
_TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_NO_TABLE_OF_WORDS = r"\.[0-9]+\.|pos|wpe|type|head|classifier|score|out|decoder\.weight$"
_WITH_SPARE_ROWS = "mllama|moshi|kyutai"  # in their embeddings, beyond `vocab_size`
QUANTIZER_SETTINGS = ("quantization_config", "compression_config")
_CODES = r"(weight|weight_packed|_blocks|bitsandbytes__\w+)$"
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


def is_timms(config: Mapping[str, Any]) -> bool:
    return "architecture" in config and isinstance(config.get("pretrained_cfg"), dict)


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


def embedding_keys(config: Mapping[str, Any], entries: Mapping[str, Any]) -> list[str]:
    """The keys of the token embeddings, found by name or else by having `vocab_size` rows."""
    if named := keys_like(EMBEDDING, entries):
        return named
    rows = text_part(config).get("vocab_size")
    shapes: dict[str, Any] = {
        key: getattr(value, "shape", None) or () for key, value in entries.items()
    }
    tables = (key for key, shape in shapes.items() if len(shape) == 2 and shape[0] == rows)
    return [key for key in tables if not re.search(_NO_TABLE_OF_WORDS, key)]


def made_true(
    config: Mapping[str, Any],
    entries: Mapping[str, Any],
    saved: Mapping[str, Any],
    is_source: bool,
    *,
    task: Any = None,
) -> tuple[dict[str, Any], list[str]]:
    """Return the config updated to suit `entries`, and a phrase for each change.

    If the weights that were `saved` with the config are known, only what differs from them is
    changed. `is_source` says that `entries` were made from those, and `task` is a merged adapter's.
    This may read the embedding and the head, to see whether they are still tied.
    """
    true = copy.deepcopy(dict(config))
    tensors, old = (
        {key: value for key, value in one.items() if type(key) is str and type(value) is LazyTensor}
        for one in (entries, saved)
    )
    changes: dict[str, None] = {}

    def put(parts: Iterable[Any], name: str, value: Any) -> None:
        changes.update(dict.fromkeys(_put(parts, name, value)))

    if true.pop("transformers_weights", None):
        changes["transformers_weights is gone"] = None
    was_quantized = _has_codes(old) if old else _is_read(true.get("quantization_config"))
    if was_quantized and not _has_codes(tensors):
        gone = [part.pop(name, None) for part in parts_of(true) for name in QUANTIZER_SETTINGS]
        if any(gone) or any(key.endswith("qweight") for key in old):  # or it lay in its own file
            changes["quantization_config is gone"] = None
    if (dtype := _main_dtype(tensors)) and dtype != _main_dtype(old):
        names = ("dtype", "torch_dtype")  # transformers 5's, and 4's
        for name in names:
            put((part for part in parts_of(true) if part.get(name)), name, dtype)
        if "model_type" in true and not any(map(true.get, names)):
            put([true], names[0], dtype)
    if size := _vocabulary_size(config, tensors, old):
        put([text_part(true)], "vocab_size", size)
    tied = [part for part in parts_of(true) if _TIE in part] or [true]
    may_be_tied = "model_type" in true and any(p.get(_TIE, True) for p in tied)
    if may_be_tied and not true.get("is_encoder_decoder") and _is_untied(config, tensors):
        put(() if is_source and _is_untied(config, old) else tied, _TIE, False)
    if "model_type" in true and (count := _other_label_count(true, tensors, old)):
        true["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
        true["label2id"] = {name: int(number) for number, name in true["id2label"].items()}
        true.pop("num_labels", None)
        changes[f"id2label now has {count:,} labels"] = None
    if is_timms(true):
        changes.update(dict.fromkeys(_follow_timms_classifier(true, tensors, old)))
    classes, head = true.get("architectures"), _TASK_CLASSES.get(str(task))
    has_head = any(key in tensors for key in _CLASSIFIERS)
    is_for_text = "Classif" not in str(classes) or re.search("Sequence|Token", str(classes))
    if head and has_head and isinstance(classes, list) and len(classes) == 1 and is_for_text:
        family = re.sub(r"(For[A-Z]\w*|LMHeadModel|Model)$", "", str(classes[0]))
        put([true], "architectures", [family + head])
    return true, list(changes)


def set_ids(config: dict[str, Any], ids: Mapping[str, int], keys: Collection[str]) -> list[str]:
    """Put in the ids of new special tokens, and return words on each change.

    RoBERTa counts its positions from the pad id with which it was built, so an old one stays,
    unless a classifier finds the last token by it.
    """
    if text_part(config).get("pad_token_id") is not None and "score.weight" not in keys:
        ids = {name: number for name, number in ids.items() if name != "pad_token_id"}
    parts = [config] if (text := text_part(config)) is config else [config, text]
    changes = (
        _put([part for part in parts if name in part] or parts[-1:], name, number)
        for name, number in ids.items()
    )
    return list(dict.fromkeys(change for own in changes for change in own))


def _put(parts: Iterable[Any], name: str, value: Any) -> list[str]:
    changed = [part for part in parts if part.get(name) != value]
    for part in changed:
        part[name] = value
    return [f"{name} is now {json.dumps(value)}"] * bool(changed)


def _vocabulary_size(
    config: Mapping[str, Any], new: Mapping[str, LazyTensor], old: Mapping[str, LazyTensor]
) -> int | None:
    """The new `vocab_size`. It grows by the rows added, as some embeddings have spare rows."""
    ours, theirs = (_rows(config, one) for one in (new, old))
    size = text_part(config).get("vocab_size")
    if type(size) is not int or not (ours[0] or theirs[1]):
        return None
    if any(theirs):
        growths = {a - b for own in zip(ours, theirs, strict=True) for a in own[0] for b in own[1]}
        return size + growths.pop() if len(growths) == 1 else None
    if re.match(_WITH_SPARE_ROWS, str(config.get("model_type"))) and not ours[1]:
        return None
    return min(rows) if len(rows := ours[0] | ours[1]) == 1 else None


def _rows(config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> list[set[int]]:
    """The counts of rows that the embeddings have, and those that the heads have."""
    tables = embedding_keys(config, tensors), keys_like(HEAD, tensors)
    return [{rows for key in keys for rows in tensors[key].shape[:1]} for keys in tables]


def _is_untied(config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> bool:
    embeddings, heads = embedding_keys(config, tensors), keys_like(HEAD, tensors)
    is_pair = len(embeddings) == len(heads) == 1
    return is_pair and not same_value(tensors[embeddings[0]], tensors[heads[0]])


def _has_codes(tensors: Mapping[str, LazyTensor]) -> bool:
    """Whether any weight is in float8, or in a quantizer's integers."""
    return any(
        one.dtype.is_float8 or (one.dtype.kind == "int" and re.search(_CODES, key))
        for key, one in tensors.items()
    )


def _other_label_count(
    config: Mapping[str, Any], tensors: Mapping[str, LazyTensor], old: Mapping[str, LazyTensor]
) -> int | None:
    """The outputs of a new classifier, where the config has another number of labels."""
    heads, before = ({k: one[k].shape for k in _CLASSIFIERS if k in one} for one in (tensors, old))
    shapes = [shape for key, shape in heads.items() if before.get(key) != shape]
    if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] > 100_000:
        return None
    labels = config.get("id2label")
    known = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
    # The former has one score, and the latter's `classifier` makes an embedding.
    is_other = re.search("MultipleChoice|XVector", str(config.get("architectures")))
    return None if shapes[0][0] == known or is_other else shapes[0][0]


def _follow_timms_classifier(
    config: dict[str, Any], tensors: Mapping[str, LazyTensor], old: Mapping[str, LazyTensor]
) -> list[str]:
    names = config["pretrained_cfg"].get("classifier")
    key = f"{names[0] if names and isinstance(names, list) else names}.weight"
    rows, before = (one[key].shape[:1] if key in one else None for one in (tensors, old))
    if not rows or rows == before or not (changes := _put([config], "num_classes", rows[0])):
        return []
    for part in (config, config["pretrained_cfg"]):
        for name in ("label_names", "label_descriptions"):
            part.pop(name, None)
    return changes


def _is_read(settings: Any) -> bool:
    """Whether it is a quantizer whose codes `_has_codes` would see."""
    if not isinstance(settings, dict):
        return False
    kinds = (str(settings.get(name)).lower() for name in ("quant_method", "format", "quant_algo"))
    return any(re.search("fp8|mxfp4|bitsandbytes|gptq|awq|compressed|-quantized", x) for x in kinds)


def _main_dtype(tensors: Mapping[str, LazyTensor]) -> str | None:
    """The floating dtype of most elements. No model computes in float8, so that is left out."""
    counts: Counter[str] = Counter()
    for key, tensor in tensors.items():
        if tensor.dtype.kind == "float" and not tensor.dtype.is_float8 and "scale" not in key:
            counts[tensor.dtype.name] += tensor.numel
    return next((name for name, _ in counts.most_common(1)), None)
