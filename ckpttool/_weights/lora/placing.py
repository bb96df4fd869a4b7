"""Finding where in the base each of an adapter's tensors belongs."""

import contextlib
import importlib.util
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError, restated
from ckpttool._base.hints import phrase
from ckpttool._base.keys import first_segments, folded, join, leaf, parent
from ckpttool._base.text import listed
from ckpttool._io.folders.config import HEAD, keys_like, text_part
from ckpttool._weights.finding import select
from ckpttool._weights.lora.conventions import by_convention
from ckpttool._weights.lora.keys import AdapterKeys, weight_key, weight_keys, wrapped_module
from ckpttool._weights.lora.layers import does_not_fit
from ckpttool._weights.lora.onto_base import lacks, spelt_as_in
from ckpttool._weights.lora.parameters import Parameter, parameters_of, parameters_unknown
from ckpttool._weights.lora.settings import TASK_HEADS, Settings
from ckpttool._weights.lora.stored import LinkedBase
from ckpttool._weights.state_dict import StateDict, moved, prefixes_with
from ckpttool._weights.steps.base import Unsuited
from ckpttool._weights.wrappers.detect import unwrap

_NEW_MODULES = {"pooler", "pre_classifier", *(name for own in TASK_HEADS.values() for name in own)}
_IN_A_HEAD = rf"{HEAD}|(.*\.)?(lm_head|predictions)\..*"  # its bias too


class PrefixGap(NamedTuple):
    """A leading segment that only one side has. GPT-2's file has `h.0` for `transformer.h.0`."""

    lacking: str = ""  # in the base
    added: str = ""  # in the base, to the adapter's paths


class Placing(NamedTuple):
    """How the base's keys become the adapter's: first by the `moves`, and then as `loaded`."""

    gap: PrefixGap
    moves: dict[str, str]
    loaded: LinkedBase
    parameters: dict[str, Parameter]


def place(
    state: StateDict, entries: Mapping[str, Any], found: AdapterKeys, adapter: Settings
) -> Placing:
    """Place the adapter with these `entries` in the base, or raise."""
    finder = _Finder(entries, found, adapter, state.settings() or {})
    try:
        return finder.placing(state.entries)
    except CheckpointError as error:
        if error.code == "mismatch" and _fits_as_stored(finder, state):
            hint = phrase(
                "it fits the keys as they are stored, but a recipe has changed those: {lora} is "
                "merged after it. Merge in the recipe's first step instead, with {} (in a file, "
                "the path is relative to the recipe)",
                f"{{ lora = {json.dumps(adapter.name, ensure_ascii=False)} }}",
            )
            raise restated(error, hint=hint) from None
        raise


def _fits_as_stored(finder: "_Finder", state: StateDict) -> bool:
    """Whether the adapter has a place among keys that an earlier step took away."""
    present = set(map(id, state.entries.values()))
    with contextlib.suppress(CheckpointError):
        for choice in select.choices(state.origin, None) if state.origin else ():
            stored = unwrap(choice.weights).weights.entries
            is_same_set = not present.isdisjoint(map(id, stored.values()))
            if is_same_set and stored.keys() - state.entries.keys():
                return bool(finder.placing(stored))
    return False


class _Finder:
    def __init__(
        self,
        entries: Mapping[str, Any],
        found: AdapterKeys,
        adapter: Settings,
        config: Mapping[str, Any],
    ) -> None:
        self._found, self._adapter, self._config = found, adapter, config
        self._layers = found.tensors(entries)
        self._modules = list(dict.fromkeys(map(wrapped_module, found.layers)))

    def placing(self, base: Mapping[str, Any]) -> Placing:
        """Go by the names and shapes where they leave one reading, and else ask transformers."""
        try:
            usual = self._by_names(base)
        except CheckpointError as error:
            return self._by_transformers(base, error)
        if not (strangers := self._strangers(usual)):
            return usual
        evidence = f"the model has no place for {listed(folded(strangers), 3)}"
        try:
            return self._by_transformers(base, does_not_fit(self._adapter, evidence))
        except CheckpointError as error:
            if usual.loaded.links or error.code != "mismatch":
                raise
            return usual  # nothing suggests renaming, so they may be a head of the user's own

    def _by_names(self, base: Mapping[str, Any]) -> Placing:
        gap, heads = _prefix_gap(base, self._modules), keys_like(HEAD, base)
        moves = {key: key if key in heads else join(gap.lacking, key) for key in base}
        moves |= _head_as_trained(base, self._found, gap.added)
        layers = [join(gap.added, module) for module in self._modules]
        others = [join(gap.added, parent(key)) for key in self._found.plain.values()]
        return self._checked(gap, moves, by_convention(moved(base, moves), layers, others))

    def _by_transformers(self, base: Mapping[str, Any], failure: CheckpointError) -> Placing:
        """Place it by transformers' own mapping. Where that is no help, raise the `failure`."""
        if not isinstance(self._config.get("model_type"), str):
            raise failure
        if failure.code not in ("mismatch", "ambiguous-adapter"):
            raise failure
        try:
            if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
                raise Unsuited("install it, with `pip install torch transformers`")
            from ckpttool._torch.conversions import as_transformers_loads

            held = self._found.plain.values()
            loaded = as_transformers_loads(base, self._config, self._adapter, self._modules, held)
        except Unsuited as reason:
            template = "{}. The mapping of transformers may settle it, but is not at hand: {}"
            raise restated(failure, hint=phrase(template, failure.phrases[1], reason)) from None
        if loaded is None:
            raise failure
        return self._checked(PrefixGap(), {key: key for key in base}, loaded)

    def _checked(self, gap: PrefixGap, moves: dict[str, str], loaded: LinkedBase) -> Placing:
        """Return the placing, if every layer has its weight or its parameter in it."""
        adapter, entries = self._adapter, loaded.entries()
        paths = set(map(parent, entries))
        bare = [
            module
            for module in self._modules
            if not weight_key(join(gap.added, module), entries)
            and not (keys_like(HEAD, [f"{module}.weight"]) and self._may_lack_a_head(loaded))
        ]
        experts = [module for module in bare if leaf(module) == "experts"]
        if experts and not adapter.config:
            raise parameters_unknown(adapter, experts[0])
        if absent := [module for module in bare if join(gap.added, module) not in paths]:
            raise lacks(adapter, absent)
        parameters = parameters_of(self._layers, loaded, self._config, adapter, gap.added)
        if absent := [module for module in bare if module not in parameters]:
            raise lacks(adapter, absent)
        return Placing(gap, moves, loaded, parameters)

    def _may_lack_a_head(self, loaded: LinkedBase) -> bool:
        """Whether a head that seems to be in no file may really be so, and not just renamed."""
        name, config = "tie_word_embeddings", self._config
        return bool(loaded.order) or config.get(name, text_part(config).get(name)) is not False

    def _strangers(self, placing: Placing) -> list[str]:
        """Return the adapter's whole tensors that are neither in the base nor a usual head's."""
        entries = placing.loaded.entries()
        return [
            key
            for key in self._found.plain.values()
            if spelt_as_in(entries, join(placing.gap.added, key)) not in entries
            and _NEW_MODULES.isdisjoint(key.split("."))
            and not (re.fullmatch(_IN_A_HEAD, key) and self._may_lack_a_head(placing.loaded))
        ]


def _prefix_gap(base: Collection[str], layers: Sequence[str]) -> PrefixGap:
    # A head may be tied, and so in no file.
    modules = [module for module in layers if not keys_like(HEAD, [f"{module}.weight"])]
    if all(weight_key(module, base) for module in modules):
        return PrefixGap()
    ours = first_segments(modules)
    if len(ours) == 1 and all(weight_key(module.partition(".")[2], base) for module in modules):
        return PrefixGap(lacking=ours[0])
    prefixes = prefixes_with(list(map(weight_keys, modules)), base)
    starts = [prefix[:-1] for prefix in prefixes if prefix.count(".") == 1]
    return PrefixGap(added=starts[0]) if len(starts) == 1 else PrefixGap()


def _head_as_trained(base: Mapping[str, Any], found: AdapterKeys, prefix: str) -> dict[str, str]:
    """Return moves that give the base's head the adapter's name for it.

    GPT-NeoX's file, for example, calls it `embed_out`.
    """
    touched = {*found.plain.values(), *(f"{module}.weight" for module in found.layers)}
    ours, theirs = keys_like(HEAD, touched), keys_like(HEAD, base)
    if len(ours) != 1 or len(theirs) != 1:
        return {}
    old, new = parent(theirs[0]), join(prefix, parent(ours[0]))
    return {key: join(new, leaf(key)) for key in base if parent(key) == old}
