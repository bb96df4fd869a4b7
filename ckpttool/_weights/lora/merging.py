"""The steps that merge a LoRA: one from its own files, or the one inside a `PeftModel`'s state."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ckpttool._base.errors import CheckpointError, unsupported
from ckpttool._base.hints import phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.beside import ADAPTER_CONFIG
from ckpttool._weights.doubts import how_to_merge_other, how_to_use
from ckpttool._weights.lora import keys as peft
from ckpttool._weights.lora.embeddings import share_of
from ckpttool._weights.lora.layers import Orientation, does_not_fit, merged_layer
from ckpttool._weights.lora.onto_base import Merge
from ckpttool._weights.lora.parameters import (
    Parameter,
    merged_parameter,
    parameters_of,
    parameters_unknown,
)
from ckpttool._weights.lora.placing import place
from ckpttool._weights.lora.reading import read_adapter
from ckpttool._weights.lora.settings import Settings, Stated, alpha_unknown
from ckpttool._weights.lora.stored import LinkedBase
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.state_dict import StateDict, moved, moved_metadata
from ckpttool._weights.steps.base import (
    Applied,
    Binder,
    Bound,
    Edit,
    RecipeStep,
    Step,
    Unsuited,
    moving,
    one_after_another,
    replacing,
)
from ckpttool._weights.steps.keys import Move

_MERGED = ("merged",)


@dataclass(frozen=True, eq=False)
class MergeOwn(Step):
    """`fc.base_layer.weight`, `fc.lora_A.default.weight` and its B become `fc.weight`."""

    name = "merge-own"
    reasons = _MERGED

    stated: Stated

    def apply(self, state: StateDict) -> Applied:
        entries, name = state.entries, state.origin.name if state.origin else "the state dict"
        _refuse_what_would_stay(state, name)
        if not peft.is_unmerged(entries):
            return Applied(state)
        found, config = peft.sort_keys(entries), state.settings(ADAPTER_CONFIG)
        # A config in a checkpoint's own folder is its own. One beside a file may be any file's.
        if self.stated.alpha is None and not (state.origin and state.origin.beside.is_folder):
            raise alpha_unknown(name, config)
        adapter = Settings(config, self.stated, name, found.layers)
        _refuse_other_keys(found, name)
        base = moved(entries, found.plain)
        model, tensors = state.settings() or {}, found.tensors(entries)
        orientation = Orientation(base, model, adapter)
        parameters = parameters_of(tensors, LinkedBase(base), model, adapter)
        notes = _notes(adapter, found, parameters)
        notes += _live_scale_notes(state, tensors, adapter, parameters)
        stored = {plain: key for key, plain in found.plain.items()}
        sources = {plain: [key] for plain, key in stored.items()}
        made: dict[str, Any] = {}
        for module, layer in found.layers.items():
            parts = tensors[module]
            if parameter := parameters.get(module):
                key = parameter.name
                own = {key: merged_parameter(key, base[key], parts, parameter, adapter)}
            elif peft.weight_key(module, base):
                share = share_of(module, layer, model, adapter)
                own = {
                    **merged_layer(base, module, parts, adapter, orientation, module, share.factor)
                }
                notes += share.notes
            else:
                raise parameters_unknown(adapter, module)
            sources[next(iter(own))] += layer.values()
            made.update(own)
        edits = [Edit(tuple(old), (new,), self) for new, old in sources.items() if old != [new]]
        edits += (Edit((key,), (), self) for key in found.stale)
        metadata = moved_metadata(state.metadata, found.plain)
        result = state.but(entries={**base, **made}, metadata=metadata)
        return Applied(result, edits, notes)

    def saved(self) -> dict[str, Any]:
        return self.stated.fields()

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        return [{"fold": "*", "kind": "lora", **self.stated.fields()}]


@dataclass(frozen=True, eq=False)
class MergeAdapters(Step):
    """Merge the adapters at these paths, in turn. They were opened with the checkpoint."""

    name = "merge"
    precedes_rules = True
    reasons = _MERGED

    paths: tuple[str, ...]
    stated: tuple[Stated, ...]  # for each path

    def one_by_one(self) -> list["MergeAdapters"]:
        pairs = zip(self.paths, self.stated, strict=True)
        return [MergeAdapters((path,), (stated,)) for path, stated in pairs]

    def apply(self, state: StateDict) -> Applied:
        return one_after_another(state, self._in_turn(state))

    def _in_turn(self, state: StateDict) -> Iterator[Applied]:
        assert state.origin
        adapters = state.origin.adapters
        for step in self.one_by_one():  # so that their edits are told apart
            for done in step._merge(state, adapters[step.paths[0]]):
                yield done
                state = done.state

    def _merge(self, state: StateDict, file: Checkpoint) -> Iterator[Applied]:
        name, config = self.paths[0], state.settings() or {}
        if peft.may_have_adapter(state.entries) and peft.sort_keys(state.entries).layers:
            raise _has_its_own(state)
        entries, found, adapter, read = read_adapter(file, name, self.stated[0], state)
        _refuse_other_keys(found, name)
        (prefix, added), longer, loaded, parameters = place(state, entries, found, adapter)
        merged, notes = Merge(loaded.entries(), config, adapter).run(
            entries, found, added, parameters
        )
        try:
            result = loaded.stored(merged)
        except Unsuited as reason:
            raise does_not_fit(adapter, str(reason)) from None
        shorter = {new: old for old, new in longer.items()}
        if not prefix:
            result = {shorter.get(key, key): value for key, value in result.items()}
        elif all(key in shorter or key.startswith(f"{prefix}.") for key in result):
            result = {shorter.get(k) or k.removeprefix(f"{prefix}."): v for k, v in result.items()}
        else:  # the adapter adds a head, beside which the base's keys need their prefix
            yield (done := moving(Move(longer, _MERGED), state, longer))
            state = done.state
        changed = {
            key: value for key, value in result.items() if value is not state.entries.get(key)
        }
        notes = [*read, *_notes(adapter, found, parameters), *notes, *adapter.head_notes(merged)]
        yield replacing(self, state, changed)._replace(notes=notes)

    def saved(self) -> dict[str, Any]:
        """A setting is given once if all adapters share it, and else as a list, as `alphas` is."""
        found: dict[str, Any] = {"adapters": self.paths}
        for name, first in self.stated[0].fields().items():
            values = [getattr(one, name) for one in self.stated]
            found |= {name: first} if values == [first] * len(values) else {f"{name}s": values}
        return found

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        return [{"lora": one.paths[0], **one.stated[0].fields()} for one in self.one_by_one()]

    @staticmethod
    def read(fields: Fields) -> Binder:
        if not (path := fields.text("lora")):
            raise Unsuited("lora must be the adapter's path")
        step = MergeAdapters((path,), (Stated.read(fields),))
        return lambda state: Bound(step)


def _has_its_own(state: StateDict) -> CheckpointError:
    own = state.origin.name if state.origin else "the base"
    hint = phrase("the base model comes first; {fold} merges a whole PeftModel's own layers")
    return CheckpointError(f"{own} has LoRA layers itself", code="usage", hint=hint)


def _refuse_what_would_stay(state: StateDict, name: str) -> None:
    """Refuse an adapter that folding cannot merge, as it would otherwise stay in the result."""
    if foreign := peft.foreign_keys(state.entries):
        what = f"{name} has an adapter that is not peft's LoRA: {listed(folded(foreign), 2)}"
        raise CheckpointError(what, code="unsupported-format", hint=how_to_merge_other(state))
    if peft.is_adapter(state.entries):
        message = f"{name} is an adapter alone, with no weights to fold it into"
        raise CheckpointError(message, code="usage", hint=how_to_use(state))


def _refuse_other_keys(found: peft.AdapterKeys, name: str) -> None:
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


def _live_scale_notes(
    state: StateDict,
    layers: Mapping[str, Mapping[str, Any]],
    adapter: Settings,
    parameters: Mapping[str, Parameter],
) -> list[Note]:
    """Refuse a scale that is not the one which the live model's own layers have."""
    scales, odd = state.origin.lora_scales if state.origin else {}, []
    for module, parts in layers.items() if scales else ():
        down = parts.get("down") or parts.get("embedding down")
        if not down or (own := scales.get(getattr(down, "view", None))) is None:
            continue
        if parameter := parameters.get(module):
            rank = down.shape[0] // parameter.experts
            stated = adapter.stated_parameter_scale(parameter.name, max(rank, 1))
        else:
            stated = adapter.stated_scale(module, down.shape[0])
        if not math.isclose(own, stated):
            odd.append(module)
    message = f"the model has merged {listed(folded(odd), 2)} already, or scales it another way"
    hint = "give copy.deepcopy(model).merge_and_unload() as the source, with nothing to fold"
    return [Note("adapter-setting", message, hint)] * bool(odd)


def _notes(
    adapter: Settings, found: peft.AdapterKeys, parameters: Mapping[str, Parameter]
) -> list[Note]:
    names = [parameters[own].name if own in parameters else own for own in found.layers]
    layers = f"{counted(len(names), 'layer')} ({listed(folded(names), 2)})"
    message = f"merged the LoRA of {adapter.name} into {layers}, scaled by {adapter.formula()}"
    return [Note("merged", message), *adapter.notes()]
