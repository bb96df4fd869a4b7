"""Asking transformers what becomes of a file's keys as it loads them.

The model is built from its config, without memory, remote code or the network. Its conversions are
then redone on lazy tensors, so that no weight is read and each can be undone.
"""

import contextlib
import importlib
import importlib.util
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ckpttool._base.errors import unsupported
from ckpttool._base.keys import ancestors, parent
from ckpttool._base.notes import ignoring_warnings
from ckpttool._base.text import clipped
from ckpttool._io.folders.config import parts_of
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._torch.usercode.libraries import harmless, offline
from ckpttool._torch.usercode.specs import describe
from ckpttool._weights.lora import stored
from ckpttool._weights.lora.settings import Settings
from ckpttool._weights.lora.stored import Apart, Converted, Link, LinkedBase
from ckpttool._weights.steps.base import Unsuited

_REGISTRIES = {  # by peft's task_type
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
}
_DEPTH = r"(^|_)(layers?|depth|blocks)$"  # the settings that count a model's blocks
_MOST_BLOCKS = 1000


class _Sources(NamedTuple):
    """The keys that transformers collects for one of the model's tensors, or for several."""

    converter: Any  # None if they are only renamed
    keys: dict[str | None, list[str]]  # by the converter's pattern that they matched


def as_transformers_loads(
    base: Mapping[str, Any],
    config: Mapping[str, Any],
    adapter: Settings,
    layers: Collection[str],
    held: Collection[str],
) -> LinkedBase | None:
    """Link the base's keys to an adapter's `layers`, and to the keys that it `held` whole.

    Returns None if no class for this config has those layers, and raises `Unsuited` if
    transformers cannot say.
    """
    try:
        with offline(), ignoring_warnings():
            model = _model_with(layers, config, adapter)
            if model is None:
                return None
            shapes = {
                key: tuple(getattr(value, "shape", ())) for key, value in model.state_dict().items()
            }
            collected = _collected(model, shapes, base)
    except Unsuited:
        raise
    except Exception as error:  # its code, on a config from a file, may raise anything
        raise Unsuited(f"it failed with {clipped(describe(error), 200)}") from None
    links, wanted = [], {*layers, *map(parent, held)}
    for first, sources in collected.items():
        names = _names(first, sources.converter)
        try:
            links += _links(base, names, sources, shapes, model.config)
        except Unsuited as reason:
            if not wanted.isdisjoint(map(parent, names)):
                what = f"a LoRA on {first}, which transformers converts as it loads, but {reason}"
                hint = "merge it with peft, by merge_and_unload()"
                raise unsupported(adapter.name, what, hint) from None
    marked = {path for path, one in model.named_modules() if getattr(one, "is_transposed", False)}
    return LinkedBase(base, links, list(shapes), marked)


def as_the_model_has_them(model: Any, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return a file's entries as `from_pretrained` would rename, fuse and stack them."""
    shapes = {key: tuple(getattr(one, "shape", ())) for key, one in model.state_dict().items()}
    links: list[Link] = []
    is_converting = importlib.util.find_spec("transformers.conversion_mapping")  # from version 5
    for first, sources in _collected(model, shapes, entries).items() if is_converting else ():
        with contextlib.suppress(Unsuited):  # those keys stay, and will not fit
            links += _links(
                entries, _names(first, sources.converter), sources, shapes, model.config
            )
    linked = LinkedBase(entries, links).entries()
    return {key: one.whole() if isinstance(one, Apart) else one for key, one in linked.items()}


def _model_with(layers: Collection[str], settings: Mapping[str, Any], adapter: Settings) -> Any:
    """Build the first of the likely classes that has these layers."""
    hf = importlib.import_module("transformers")
    if int(hf.__version__.partition(".")[0]) < 5:
        raise Unsuited("version 5 has it; `pip install -U transformers`")
    if settings["model_type"] not in hf.CONFIG_MAPPING:
        raise Unsuited(f"this one lacks the model_type {clipped(settings['model_type'], 80)}")
    for part in parts_of(settings):
        for name, value in part.items():
            if type(value) is int and value > _MOST_BLOCKS and re.search(_DEPTH, name):
                raise Unsuited(f"the config's {clipped(name, 80)} is too large to build")
    plain = json.loads(json.dumps(settings), object_hook=harmless)
    config = hf.CONFIG_MAPPING[settings["model_type"]].from_dict(plain)
    for kind in dict.fromkeys(_likely_classes(hf, config, adapter.config)):
        # A model of several parts may be opened as its language model alone.
        is_text_only = kind.config_class is config.sub_configs.get("text_config")
        with torch.device("meta"):
            model = kind(config.get_text_config() if is_text_only else config)
        if {path for key in model.state_dict() for path in ancestors(key)}.issuperset(layers):
            return model
    return None


def _likely_classes(hf: Any, config: Any, trained: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the classes that the adapter's config suggests, and then those that the base's does."""

    def named(name: Any) -> list[Any]:
        kind = getattr(hf, name, None) if isinstance(name, str) else None
        return [kind] * (isinstance(kind, type) and issubclass(kind, hf.PreTrainedModel))

    def registered(registry: str) -> list[Any]:
        found = getattr(hf, registry).get(type(config), ())
        return list(found) if isinstance(found, (list, tuple)) else [found]

    if isinstance(saved := trained.get("auto_mapping"), dict):
        kinds = named(saved.get("base_model_class"))
        own = type(config), config.sub_configs.get("text_config")
        yield from (kind for kind in kinds if kind.config_class in own)  # else it is another base's
    if registry := _REGISTRIES.get(str(trained.get("task_type"))):
        yield from registered(registry)
    for name in config.architectures or ():
        yield from named(name)
    yield from registered("MODEL_MAPPING")


def _collected(model: Any, own: Mapping[str, Any], keys: Collection[str]) -> dict[str, _Sources]:
    """Return the file's keys by the first of the model's `own` that they go into."""
    loading = importlib.import_module("transformers.core_model_loading")
    mapping = importlib.import_module("transformers.conversion_mapping")
    transforms = mapping.get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    found: dict[str, _Sources] = {}
    prefix = model.base_model_prefix
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if name in own:
            sources = found.setdefault(name, _Sources(by_pattern.get(pattern), {}))
            sources.keys.setdefault(pattern, []).append(key)
    return found


def renamed_on_loading(model: Any, keys: Collection[str]) -> dict[str, str]:
    """Return each key with the name that `from_pretrained` gives it, where it only renames."""
    if not importlib.util.find_spec("transformers.conversion_mapping"):  # before version 5
        return {key: key for key in keys}
    loading = importlib.import_module("transformers.core_model_loading")
    mapping = importlib.import_module("transformers.conversion_mapping")
    transforms = mapping.get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
    return {key: loading.rename_source_key(key, renamings, [])[0] for key in keys}


def _names(first: str, converter: Any) -> list[str]:
    """Return all the keys that a converter makes: for `q_proj`, also `k_proj` and `v_proj`."""
    ours, *others = converter.target_patterns if converter else [first]
    return [first, *(first.replace(ours, other, 1) for other in others)]


def _links(
    base: Mapping[str, Any],
    names: Sequence[str],
    sources: _Sources,
    shapes: Mapping[str, Shape],
    config: Any,
) -> list[Link]:
    """Redo one conversion on lazy tensors. Raises `Unsuited`."""
    converter, count = sources.converter, sum(map(len, sources.keys.values()))
    if converter is None and count == 1:
        (key,) = sources.keys[None]
        return [Link([key], {names[0]: base[key]})]
    if converter is None or not sources.keys.keys() <= {*converter.source_patterns}:
        raise Unsuited("the base has it under several keys")
    patterns = [pattern for pattern in converter.source_patterns if pattern in sources.keys]
    keys = [sources.keys[pattern] for pattern in patterns]
    if _stacks_experts(converter.operations, len(keys)):
        size = -(-len(keys[0]) // len(names))  # ERNIE's are dealt to two modules
        links = [
            stored.apart_link(base, name, [own[place * size :][:size] for own in keys])
            for place, name in enumerate(names)
        ]
    else:
        labels = [pattern for pattern, own in zip(patterns, keys, strict=True) for _ in own]
        made = _Made(converter.target_patterns, [shapes.get(name, ()) for name in names], config)
        flat = [key for own in keys for key in own]
        links = [_converted(base, flat, labels, names, converter.operations, made)]
    if any(one.shape != shapes.get(name) for link in links for name, one in link.loaded.items()):
        raise Unsuited("its shape is then not the model's")
    return links


def _stacks_experts(operations: Sequence[Any], kinds: int) -> bool:
    """Whether these stack each of some `kinds` of matrices, and then join the stacks by rows."""
    stack, join = ("MergeModulelist", 0), ("Concatenate", 1)
    ernies = "ErnieFuseAndSplitTextVisionExperts", {"stack_dim": 0, "concat_dim": 1}
    found = [(type(one).__name__, getattr(one, "dim", vars(one))) for one in operations]
    return found in ([stack, join], [ernies]) or (found == [stack] and kinds == 1)


class _Made(NamedTuple):
    """What a converter is to make."""

    labels: Sequence[str]
    shapes: Sequence[Shape]
    config: Any


def _converted(
    base: Mapping[str, Any],
    keys: Sequence[str],
    labels: Sequence[str],
    names: Sequence[str],
    operations: Sequence[Any],
    made: _Made,
) -> Link:
    values: Sequence[Any] = [base[key] for key in keys]
    for value in values:
        stored.need_alike([value])
    undoing = []
    for operation in operations:
        try:
            values, undo = _redone(operation, values, labels, made)
        except (AttributeError, IndexError, TypeError, ZeroDivisionError):
            raise Unsuited(f"its {type(operation).__name__} does not suit the tensor") from None
        labels = labels if len(labels) == len(values) else made.labels
        undoing.append(undo)
    if len(values) != len(names):
        raise Unsuited("not into as many tensors as the model has")

    def store(new: Sequence[Any]) -> Sequence[Any]:
        for undo in reversed(undoing):
            new = undo(new)
        return new

    return Link(keys, dict(zip(names, values, strict=True)), store)


def _redone(
    operation: Any, values: Sequence[LazyTensor], labels: Sequence[str], made: _Made
) -> Converted:
    """Do what one of transformers' operations does. `labels` are its names for the values."""
    first = values[0]
    dim = getattr(operation, "dim", 0) % max(len(first.shape), 1)
    match type(operation).__name__, len(values):
        case "Concatenate", _:
            return stored.joining(values, dim)
        case "Chunk" | "Split", 1:
            return stored.cutting(first, dim, [shape[dim] for shape in made.shapes])
        case "Transpose", 1:
            if getattr(operation, "check_dims", False) and first.shape == made.shapes[0]:
                return values, list
            dims = operation.dim0, operation.dim1
            return _each(values, lambda _, tensor, __: stored.transposed(tensor, *dims))
        case "Interleave", 1:
            return _each(
                values,
                lambda _, one, is_back: stored.interleaved(
                    one, dim, 1, operation.inverse == is_back
                ),
            )
        case "PermuteForRope", _:
            return _for_rope(operation, values, labels, made.config)
        case "Inkling2UnpadVocab", 1:
            rows = made.shapes[0][0]
            (kept, padding), undo = stored.cutting(first, 0, [rows, first.shape[0] - rows])
            return [kept], lambda new: undo([*new, padding])
        case "Inkling2LoopDequantizeExperts", 1:  # it has no scales
            return values, list
    raise Unsuited(f"its {type(operation).__name__} cannot be undone here")


def _for_rope(
    operation: Any, values: Sequence[LazyTensor], labels: Sequence[str], config: Any
) -> Converted:
    heads = getattr(config, operation.subconfig_key or "", config).num_attention_heads
    chosen = operation.permute_layer_names

    def change(place: int, tensor: LazyTensor, is_back: bool) -> LazyTensor:
        is_chosen = chosen is None or any(name in labels[place] for name in chosen)
        if not is_chosen or len(tensor.shape) > 2:
            return tensor
        return stored.interleaved(tensor, 0, heads, operation.inverse == is_back)

    return _each(values, change)


def _each(
    values: Sequence[LazyTensor], change: Callable[[int, LazyTensor, bool], LazyTensor]
) -> Converted:
    """Apply `change(a value's place, the value, whether it is on its way back)` to each."""

    def applied(some: Sequence[LazyTensor], is_back: bool) -> list[LazyTensor]:
        return [change(place, one, is_back) for place, one in enumerate(some)]

    return applied(values, False), lambda new: applied(new, True)
