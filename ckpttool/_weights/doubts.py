"""Warnings about weights that load, but may not be what the user wants."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ckpttool._base.hints import Text, Words, command, command_with_model_and_data, either, phrase
from ckpttool._base.keys import folded, join, parent
from ckpttool._base.limits import MIB
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import counted, listed
from ckpttool._conventions.norms import MEAN, VARIANCE
from ckpttool._tensor.distant import expecting, is_distant
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.views import packed
from ckpttool._weights.leftovers import how_to_merge_foreign, reparametrized
from ckpttool._weights.lora.keys import foreign_keys, is_adapter
from ckpttool._weights.plan import TOP, Fate, Plan
from ckpttool._weights.state_dict import StateDict

_ONE = {
    "float64": struct.pack("<d", 1),
    "float32": struct.pack("<f", 1),
    "float16": struct.pack("<e", 1),
    "bfloat16": struct.pack("<f", 1)[2:],
}


def update_bn_hint(file: str, options: Iterable[Option] = ()) -> Text:
    line = command_with_model_and_data("validate", file, [*options, Option("update_bn")])
    return either("ckpttool.update_bn(loader, model)", line)


def statistics_notes(
    entries: Mapping[str, Any], counters: Iterable[Any], hint: Words
) -> list[Note]:
    """Doubts about BatchNorm statistics, and about the AveragedModel that `counters` belong to.

    This reads the few small tensors that it judges.
    """
    notes, counters = [], list(counters)
    if any(_is_filled_with(counter, bytes(8)) for counter in counters):
        message = (
            "n_averaged is 0: nothing was averaged, so these are the weights from before SWA began"
        )
        notes.append(Note("never-averaged", message, "call update_parameters during training"))
    layers = [parent(key) for key in entries if key.endswith(MEAN)]
    groups = {layer: [join(layer, MEAN), join(layer, VARIANCE)] for layer in layers}
    fresh = _those_that(_is_fresh, groups, entries)
    if fresh:
        message = (
            f"BatchNorm statistics were never updated (mean 0, variance 1) in {len(fresh)} of "
            f"{counted(len(layers), 'layer')}: {listed(folded(fresh), 3)}"
        )
        notes.append(Note("bn-never-updated", message, hint))
    elif layers and counters:
        message = (
            "averaged weights need new BatchNorm statistics, "
            "and the file cannot show whether update_bn ran"
        )
        notes.append(Note("bn-unknown", message, hint))
    return notes


def _those_that(
    test: Callable[..., bool], groups: Mapping[str, Sequence[str]], entries: Mapping[str, Any]
) -> list[str]:
    """The names of the groups of keys whose small tensors pass the test.

    Each group of a remote file takes a request, so there the first or the last must pass.
    """
    values = {name: [entries.get(key) for key in keys] for name, keys in groups.items()}
    lists = list(values.values())
    tensors = [x for own in lists for x in own if isinstance(x, LazyTensor) and x.nbytes <= MIB]
    is_remote = bool(tensors) and is_distant(tensors[0].storage)
    if is_remote and not any(test(*own) for own in (lists[0], lists[-1])):
        return []
    with expecting(map(packed, tensors)):
        return [name for name, own in values.items() if test(*own)]


def _is_fresh(mean: Any, variance: Any) -> bool:
    if not isinstance(variance, LazyTensor) or variance.dtype.name not in _ONE:
        return False
    return _is_filled_with(mean, b"\0") and _is_filled_with(variance, _ONE[variance.dtype.name])


def _is_filled_with(value: Any, element: bytes) -> bool:
    if not isinstance(value, LazyTensor) or not 0 < value.nbytes <= MIB:
        return False
    # Unverified, as checking a small view would mean reading all of the storage behind it.
    return packed(value).read(0, value.nbytes) == element * (value.nbytes // len(element))


def spectral_norms(entries: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """Map each weight under spectral norm to the keys of its stored weight and its two vectors."""
    found = reparametrized(entries).items()
    return {plain: keys for plain, (scheme, keys) in found if scheme.kind == "spectral-norm"}


def with_averaged_vectors(entries: Mapping[str, Any]) -> list[str]:
    """Return the weights under spectral norm whose vectors are not of length 1."""
    vectors = {plain: keys[1:] for plain, keys in spectral_norms(entries).items()}
    return _those_that(_is_averaged, vectors, entries)


def _is_averaged(*vectors: Any) -> bool:
    from ckpttool._tensor.blocks.numbers import first_values
    from ckpttool._weights.transforms.folds import is_averaged

    plain = (one for one in vectors if isinstance(one, LazyTensor) and one.dtype.kind == "float")
    return any(is_averaged(first_values(one, one.numel)) for one in plain if 0 < one.nbytes <= MIB)


def vectors_found(weights: Iterable[str]) -> Note:
    message = f"found spectral norm's vectors again, for the mean in {listed(folded(weights), 2)}"
    return Note("vectors-found", message)


def spectral_norm_notes(plan: Plan, *, folds_later: bool) -> list[Note]:
    """Flag vectors that were averaged, or say that folding finds them again."""
    stored = plan.stored.entries
    if not (weights := with_averaged_vectors(stored)):
        return []
    fates, parts = plan.fates(), spectral_norms(stored)
    kept = {w: fates.get(parts[w][1], Fate(w, ())) for w in weights}
    kept = {weight: fate for weight, fate in kept.items() if fate.destination}
    found = [weight for weight, fate in kept.items() if folds_later or "folded" in fate.reasons]
    notes = [vectors_found(found)] if found else []
    if stale := sorted(kept.keys() - found):
        message = (
            "spectral norm's vectors are not of length 1, as after averaging, so in eval mode "
            f"these layers amplify: {listed(folded(stale), 2)}"
        )
        file = plan.stored.origin.name if plan.stored.origin else "FILE"
        options = [Option("select", (plan.selected,))] * (plan.selected != TOP)
        line = command(
            "average", file, file, options=[*options, Option("output", ("settled.pth",))]
        )
        hint = phrase("`{}` finds them again, and changes no weight", line)
        notes.append(Note("spectral-norm-stale", message, hint))
    return notes


def adapter_notes(state: StateDict) -> list[Note]:
    if not is_adapter(state.entries):
        return []
    return [Note("adapter", "these weights are an adapter, not a full model", how_to_use(state))]


def how_to_use(adapter: StateDict) -> Words:
    """Return the hint for someone who took an adapter for a whole model."""
    from ckpttool._weights.lora.settings import base_of
    from ckpttool._weights.spellings.keys import are_understood

    entries, origin = adapter.entries, adapter.origin
    if (foreign_keys(entries) and not are_understood(entries)) or "prompt_embeddings" in entries:
        return "merge it into its base model with the library that trained it"
    config = origin.adapter_settings(must_be_sound=False) if origin else None
    path = origin.beside.named if origin and origin.beside.named else "ADAPTER"
    line = merging_command(path, "merged/", adapter)
    return phrase("`{}` merges it into its base model{}", line, base_of(config))


def how_to_merge_other(state: StateDict) -> Words:
    """Return the hint for weights that have, or are, an adapter other than peft's LoRA."""
    from ckpttool._weights.spellings.keys import are_understood

    if are_understood(state.entries):
        return how_to_use(state)
    return how_to_merge_foreign(foreign_keys(state.entries))


def merging_command(path: str, output: str, adapter: StateDict) -> Text:
    """Return the command that merges the adapter at `path`, with an alpha if it needs one."""
    from ckpttool._weights.spellings.keys import has_its_scale

    config = adapter.origin.adapter_settings(must_be_sound=False) if adapter.origin else None
    alpha = [Option("lora_alpha", ("ALPHA",))] * (not (config or has_its_scale(adapter.entries)))
    return command("convert", "BASE", output, options=[Option("lora", (path,)), *alpha])


def unproven(subject: str, weights: StateDict | None = None) -> Note:
    """Return the warning for a result that rests on `likely` steps."""
    message = f"{subject} is unproven: it rests on names, shapes and conventions, not on values"
    return Note("unproven", message, how_to_prove(weights))


def how_to_prove(weights: StateDict | None) -> Words:
    """Return the hint for an unproven result. `compare` cannot run another framework's model."""
    if not (weights and weights.origin and weights.origin.runs_elsewhere):
        return phrase("`{compare}` proves it, by running the old and the new model on one input")
    hint = "run the original in its own framework on one input, and compare the outputs"
    if weights.origin.is_from_gguf:
        return hint
    return phrase("{}; or export it to ONNX, which the commands `compare` and `port` run", hint)
