"""The steps that merge a LoRA: one from its own files, or the one inside a `PeftModel`'s state."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base.errors import CheckpointError, unsupported
from ckpttool._base.keys import first_segments, folded, join, parent
from ckpttool._base.notes import Note
from ckpttool._base.options import phrase
from ckpttool._base.text import counted, listed, shape_text
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.beside import ADAPTER_CONFIG
from ckpttool._io.folders.config import HEAD, keys_like
from ckpttool._tensor.computed import cast
from ckpttool._tensor.lazy import Hollow, LazyTensor
from ckpttool._weights.finding import select
from ckpttool._weights.lora import keys as peft
from ckpttool._weights.lora.layers import does_not_fit, merged_layer
from ckpttool._weights.lora.orientation import Orientation
from ckpttool._weights.lora.settings import Settings, Stated, alpha_unknown
from ckpttool._weights.lora.ties import ties_of
from ckpttool._weights.moves import moved, moved_metadata
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Edit, Step, moving, one_after_another, replacing
from ckpttool._weights.steps.rename import Move
from ckpttool._weights.wrappers.detect import unwrap

_MERGED = ("merged",)


@dataclass(frozen=True, eq=False)
class MergeOwn(Step):
    """`fc.base_layer.weight`, `fc.lora_A.default.weight` and its B become `fc.weight`."""

    name = "merge-own"
    reasons = _MERGED

    stated: Stated

    def apply(self, state: StateDict) -> Applied:
        entries, name = state.entries, state.origin.name if state.origin else "the state dict"
        if not peft.is_unmerged(entries):
            return Applied(state)
        found, config = peft.sort_keys(entries), state.settings(ADAPTER_CONFIG)
        # A config in a checkpoint's own folder is its own. One beside a file may be any file's.
        if self.stated.alpha is None and not (state.origin and state.origin.beside.is_folder):
            raise alpha_unknown(name, config)
        adapter = Settings(config, self.stated, name)
        _refuse_other_keys(found, name)
        base = moved(entries, found.plain)
        orientation, made = Orientation(base, state.settings() or {}, adapter), {}
        stored = {plain: key for key, plain in found.plain.items()}
        sources = {plain: [key] for plain, key in stored.items()}
        for module, layer in found.layers.items():
            parts = {role: entries[key] for role, key in layer.items()}
            own = merged_layer(base, module, parts, adapter, orientation, module)
            sources[next(iter(own))] += layer.values()
            made.update(own)
        edits = [Edit(tuple(old), (new,), self) for new, old in sources.items() if old != [new]]
        edits += (Edit((key,), (), self) for key in found.stale)
        metadata = moved_metadata(state.metadata, found.plain)
        result = state.but(entries={**base, **made}, metadata=metadata)
        return Applied(result, edits, _notes(adapter, found))

    def saved(self) -> dict[str, Any]:
        return self.stated.fields()


@dataclass(frozen=True, eq=False)
class MergeAdapters(Step):
    """Merge the adapters at these paths, in turn. They were opened with the checkpoint."""

    name = "merge"
    precedes_rules = True
    reasons = _MERGED

    paths: tuple[str, ...]
    stated: Stated

    def apply(self, state: StateDict) -> Applied:
        return one_after_another(state, self._in_turn(state))

    def _in_turn(self, state: StateDict) -> Iterator[Applied]:
        assert state.origin
        for path in self.paths:
            # Each has a step of its own, so that their edits are told apart.
            step = MergeAdapters((path,), self.stated)
            for done in step._merge(state, state.origin.adapters[path]):
                yield done
                state = done.state
            assert state.origin

    def _merge(self, state: StateDict, file: Checkpoint) -> Iterator[Applied]:
        name, config = self.paths[0], state.settings() or {}
        if peft.has_lora(state.entries) and peft.sort_keys(state.entries).layers:
            raise _has_its_own(state, name)
        entries = _adapter_weights(file, name)
        adapter = Settings(file.beside.settings(ADAPTER_CONFIG), self.stated, name)
        found = peft.sort_keys(entries)
        _refuse_other_keys(found, name)
        spell, prefix = _spelling(state.entries, found, adapter)
        heads = keys_like(HEAD, state.entries)
        longer = {key: key if key in heads else join(prefix, key) for key in state.entries}
        base = moved(state.entries, longer)
        # ZeRO leaves placeholders for what was not trained, and the base has those.
        own = ((k, new) for k, new in found.plain.items() if not isinstance(entries[k], Hollow))
        whole = {spell(new): entries[key] for key, new in own}
        layers = {spell(module): module for module in found.layers}
        result, notes = _merged(base, whole, layers, entries, found, adapter, config)
        if prefix and all(key in base or key.startswith(f"{prefix}.") for key in result):
            shorter = {new: old for old, new in longer.items()}
            result = {shorter.get(k) or k.removeprefix(f"{prefix}."): v for k, v in result.items()}
        elif prefix:  # the adapter adds a head, beside which the base's keys need their prefix
            yield (done := moving(Move(longer, _MERGED), state, longer))
            state = done.state
        changed = {
            key: value for key, value in result.items() if value is not state.entries.get(key)
        }
        notes = [*file.notes, *_notes(adapter, found), *notes]
        yield replacing(self, state, changed)._replace(notes=notes)

    def saved(self) -> dict[str, Any]:
        return {"adapters": self.paths, **self.stated.fields()}


def _merged(
    base: Mapping[str, Any],
    whole: Mapping[str, Any],
    layers: Mapping[str, str],
    entries: Mapping[str, Any],
    found: peft.Keys,
    adapter: Settings,
    config: Mapping[str, Any],
) -> tuple[dict[str, Any], list[Note]]:
    """The base with the adapter's `whole` tensors in place of its own, and then with its `layers`.

    Both are in the base's spelling; `layers` gives each module's path in the adapter.
    """
    is_low_rank = {module: set(found.layers[own]) != {"tokens"} for module, own in layers.items()}
    apart = {f"{module}.weight" for module in layers if is_low_rank[module]}
    apart |= {key for key in whole if adapter.is_copy(parent(key)) or key in found.copies}
    adapted = {f"{module}.weight" for module in layers}
    apart = set() if (keeps_ties := adapter.config.get("ensure_weight_tying")) else apart
    groups, notes = ties_of(base, config, adapter, [*whole, *adapted], apart)
    for first, *others in groups if keeps_ties else ():  # the others repeat the first one's change
        whole = {k: v for k, v in whole.items() if k not in others or first not in whole}
        adapted -= set(others) if first in adapted else set()
    layers = {module: own for module, own in layers.items() if f"{module}.weight" in adapted}
    result = {
        **base,
        **{key: base[group[0]] for group in groups for key in group if key not in base},
    }
    notes += _added_notes([key for key in whole if key not in result], adapter.name)

    def change(values: Mapping[str, Any], theirs: Collection[str]) -> None:
        """Tied keys follow, unless training changed one side alone, or they have `theirs`."""
        for group in groups:
            if source := next((k for k in group if k in values and k not in apart), None):
                result.update({key: values[source] for key in group if key not in theirs})
        result.update(values)

    change({key: _like(result.get(key), new, key, adapter) for key, new in whole.items()}, whole)
    orientation = Orientation(result, config, adapter)
    for module, own in layers.items():
        if not peft.weight_key(module, result):
            raise _lacks(adapter, [module])
        parts = {role: entries[name] for role, name in found.layers[own].items()}
        change(merged_layer(result, module, parts, adapter, orientation, own), adapted)
    for first, *others in groups:
        for key in others:
            if result[key] is result[first] and key not in base:
                del result[key]  # the file leaves it out, as before
            elif not apart.isdisjoint((first, key)):
                message = f"{key} is no longer tied to {first}, since training changed them apart"
                notes.append(Note("untied", message))
    _refuse_ragged_vocabulary(result, groups, adapter)
    return result, notes


def _refuse_ragged_vocabulary(
    result: Mapping[str, Any], groups: Sequence[Sequence[str]], adapter: Settings
) -> None:
    for group in groups:
        shapes = {key: getattr(result[key], "shape", None) for key in group if key in result}
        if len(set(shapes.values())) > 1:
            sizes = listed([f"{key} is {shape_text(shape)}" for key, shape in shapes.items()])
            raise does_not_fit(adapter, f"with it, {sizes}", "; resize its embedding first")


def _like(old: Any, new: Any, key: str, adapter: Settings) -> Any:
    """A tensor that replaces another takes its dtype, and may have more or fewer rows."""
    if not isinstance(old, LazyTensor) or not isinstance(new, LazyTensor):
        return new
    if old.shape[1:] != new.shape[1:] or len(old.shape) != len(new.shape):
        found = f"{key} is {shape_text(old.shape)}, and the adapter's is {shape_text(new.shape)}"
        raise does_not_fit(adapter, found)
    is_plain = old.dtype.kind == new.dtype.kind == "float" and not old.dtype.is_float8
    return cast(new, old.dtype, key) if is_plain else new


def _adapter_weights(file: Checkpoint, name: str) -> Mapping[str, Any]:
    sets = [unwrap(one.weights).weights.entries for one in select.choices(file, None)]
    own = [one for one in sets if any("lora" in key or "tokens_delta" in key for key in one)]
    if len(own) == 1:
        return own[0]
    if own:
        hint = "take one out first, with `ckpttool fix --select`"
        raise CheckpointError(f"{name} holds several adapters", code="ambiguous-weights", hint=hint)
    Settings(file.beside.settings(ADAPTER_CONFIG), Stated(1), name)  # names another kind
    hint = "name the folder that holds adapter_model.safetensors; the base model comes first"
    raise CheckpointError(f"{name} holds no LoRA", code="no-weights", hint=hint)


def _has_its_own(state: StateDict, name: str) -> CheckpointError:
    own = state.origin.name if state.origin else "the base"
    hint = phrase("the base model comes first; {fold} merges a whole PeftModel's own layers")
    return CheckpointError(f"{own} has LoRA layers itself, as {name} has", code="usage", hint=hint)


def _refuse_other_keys(found: peft.Keys, name: str) -> None:
    if len(found.names) > 1:
        first, *_, last = names = sorted(found.names)
        raise CheckpointError(
            f"{name} has {len(names)} adapters: {listed(names)}",
            code="ambiguous-adapter",
            hint=f"to merge {first} alone, first leave out each other one, in a recipe's step such "
            f'as {{ exclude = ["*.{last}", "*.{last}.*"] }}',
        )
    if found.unknown or not found.layers:
        what = f"no LoRA in peft's usual form, with keys such as {listed(found.unknown, 2)}"
        raise unsupported(name, what, "merge it with the library that trained it")


def _spelling(base: Mapping[str, Any], found: peft.Keys, adapter: Settings) -> tuple[Any, str]:
    """A function that spells the adapter's paths as the base does; and a prefix the base lacks.

    GPT-2's file has `h.0...` where the model that was trained has `transformer.h.0...`.
    """
    # A head may be tied, and so in no file.
    modules = [module for module in found.layers if not keys_like(HEAD, [f"{module}.weight"])]
    absent = [module for module in modules if not peft.weight_key(module, base)]
    if not absent:
        return str, ""
    ours = first_segments(modules)
    if len(ours) == 1 and all(peft.weight_key(m.partition(".")[2], base) for m in modules):
        return str, ours[0]
    starts = [
        s for s in first_segments(base) if all(peft.weight_key(f"{s}.{m}", base) for m in modules)
    ]
    if len(starts) == 1:
        return lambda path: join(starts[0], path), ""
    raise _lacks(adapter, absent)


def _lacks(adapter: Settings, modules: Sequence[str]) -> CheckpointError:
    advice = "; a recipe can rename its keys first. A quantized model cannot take a merge"
    return does_not_fit(
        adapter, f"the model has no weight for {listed(folded(modules), 3)}", advice
    )


def _added_notes(keys: Sequence[str], name: str) -> list[Note]:
    if not keys:
        return []
    message = f"{name} adds {listed(folded(keys))}, which the base model lacks"
    return [Note("adapter-adds", message, "build the model with the head that it was trained with")]


def _notes(adapter: Settings, found: peft.Keys) -> list[Note]:
    layers = f"{counted(len(found.layers), 'layer')} ({listed(folded(found.layers), 2)})"
    message = f"merged the LoRA of {adapter.name} into {layers}, scaled by {adapter.formula()}"
    return [Note("merged", message), *adapter.notes()]
