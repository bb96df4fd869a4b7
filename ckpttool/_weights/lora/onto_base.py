"""Putting an adapter's tensors onto a base model: first the whole ones, and then the factors."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.keys import ancestors, first_segments, folded, is_index, join, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.text import listed, shape_text
from ckpttool._io.folders.config import HEAD, embedding_keys, keys_like
from ckpttool._tensor.assembled import joined
from ckpttool._tensor.computed import cast
from ckpttool._tensor.lazy import Hollow, LazyTensor
from ckpttool._tensor.storage import MemoryStorage
from ckpttool._weights.lora.embeddings import share_of, ties_of
from ckpttool._weights.lora.keys import AdapterKeys, weight_key
from ckpttool._weights.lora.layers import Orientation, does_not_fit, merged_layer
from ckpttool._weights.lora.parameters import Parameter, merged_parameter
from ckpttool._weights.lora.settings import Settings

_BARTS_BIAS = "final_logits_bias"
_POOLER = r"pooler|pre_classifier|^(head\.)?dense\."
_NEW_END = r"pooler|head|classifier|score"  # which may hang on the network itself


def lacks(adapter: Settings, modules: Sequence[str]) -> CheckpointError:
    evidence = f"the model has no weight for {listed(folded(modules), 3)}"
    advice = phrase("; a quantized one needs {dequantize}, and a recipe can rename its keys")
    return does_not_fit(adapter, evidence, advice)


def spelt_as_in(base: Collection[str], key: str) -> str:
    """Return the base's spelling of a key. The first BERTs have `gamma` for `weight`."""
    old = join(parent(key), {"weight": "gamma", "bias": "beta"}.get(leaf(key), ""))
    return old if key not in base and old in base else key


class Merge:
    """Merges one adapter into one base."""

    def __init__(self, base: Mapping[str, Any], config: Mapping[str, Any], adapter: Settings):
        self._base, self._config, self._adapter = base, config, adapter
        self._result = dict(base)
        self._groups: list[list[str]] = []  # of tied keys
        self._apart: set[str] = set()  # keys that training changed without those tied to them

    def run(
        self,
        entries: Mapping[str, Any],
        found: AdapterKeys,
        prefix: str,
        parameters: Mapping[str, Parameter],
    ) -> tuple[dict[str, Any], list[Note]]:
        """Return the merged entries, and notes. `prefix` goes before the adapter's paths."""
        adapter, result = self._adapter, self._result
        # ZeRO leaves placeholders for what was not trained, and the base has those.
        held = (key for key in found.plain if not isinstance(entries[key], Hollow))
        whole = {
            spelt_as_in(self._base, join(prefix, found.plain[key])): entries[key] for key in held
        }
        layers = {
            join(prefix, parameters[own].name if own in parameters else f"{own}.weight"): own
            for own in found.layers
        }
        # peft passes over that setting unless it knows the embedding by its name.
        keeps_ties = adapter.config.get("ensure_weight_tying") and any(
            keys_like(HEAD, table) and embedding_keys(self._config, self._base) & table.keys()
            for table in (whole, layers)
        )
        copied: set[str] = set()
        if not keeps_ties:
            copies = {join(prefix, key) for key in found.copies}
            copied = {key for key in whole if key in copies or adapter.is_copy(parent(key))}
            updated = {key for key, own in layers.items() if set(found.layers[own]) != {"tokens"}}
            self._apart = copied | updated
        ties = ties_of(self._base, self._config, adapter, whole | layers, self._apart)
        result.update((key, result[source]) for key, source in ties.needed.items())
        self._groups = ties.groups
        for first, *others in self._groups:
            for key in others:
                result.setdefault(key, result[first])
                for table in (whole, layers) if keeps_ties else ():
                    if first in table:  # then this one only repeats its change
                        table.pop(key, None)
        # BERT's head has its bias under a second name, which the base's file has.
        twins = {
            key.replace(".decoder.", "."): key for key in whole if key.endswith(".decoder.bias")
        }
        twins = {key: own for key, own in twins.items() if key in self._base}
        added = [key for key in whole if key not in result and key not in twins.values()]
        self._refuse_inner(added, layers)
        notes = [*ties.notes, *self._added_notes(added)]
        self._change({key: self._replacing(key, new) for key, new in whole.items()}, whole, copied)
        self._follow_the_vocabulary(twins)
        orientation = Orientation(result, self._config, adapter)
        tensors = found.tensors(entries)
        for key, own in layers.items():
            module, parts = parent(key), tensors[own]
            if own in parameters and key in result:
                new = merged_parameter(key, result[key], parts, parameters[own], adapter)
                self._change({key: new}, layers, self._apart)
                continue
            if not weight_key(module, result):
                raise lacks(adapter, [module])
            share = share_of(module, parts, self._config, adapter)
            made = merged_layer(result, module, parts, adapter, orientation, own, share.factor)
            self._change(made, layers, self._apart)
            notes += share.notes
        notes += self._settle_ties()
        self._refuse_half_a_vocabulary()
        return result, notes + self._pooler_notes(added)

    def _refuse_half_a_vocabulary(self) -> None:
        keys = [*embedding_keys(self._config, self._base), *keys_like(HEAD, self._base)]
        before, after = ([one[key].shape[:1] for key in keys] for one in (self._base, self._result))
        has_both = len(keys) == 2 and keys_like(HEAD, keys[1:])
        if has_both and before[0] == before[1] and after[0] != after[1]:
            grown, other = keys if after[0] != before[0] else keys[::-1]
            evidence = f"{grown} has new rows, and those of {other} are in no file"
            raise does_not_fit(self._adapter, evidence, ", as it was after it was resized")

    def _follow_the_vocabulary(self, twins: Mapping[str, str]) -> None:
        """Give the biases of a head whose vocabulary grew the rows that peft did not save."""
        result = self._result
        for key, own in twins.items():
            if result[key].shape != result[own].shape:
                result[key] = result[own]
        rows = {result[key].shape[0] for key in embedding_keys(self._config, result)}
        if isinstance(bias := result.get(_BARTS_BIAS), LazyTensor) and len(rows) == 1:
            lacking = rows.pop() - bias.shape[-1]
            if lacking > 0 and bias.shape[:-1] == (1,):
                zeros = MemoryStorage(bytes(lacking * bias.dtype.itemsize))
                result[_BARTS_BIAS] = joined(
                    [bias, LazyTensor.dense(bias.dtype, (1, lacking), zeros)], 1
                )

    def _change(
        self, values: Mapping[str, Any], with_their_own: Collection[str], apart: Collection[str]
    ) -> None:
        """Put in new values. Tied keys follow those not set `apart`, unless they get their own."""
        for group in self._groups:
            if source := next((k for k in group if k in values and k not in apart), None):
                followers = (key for key in group if key not in with_their_own)
                self._result.update(dict.fromkeys(followers, values[source]))
        self._result.update(values)

    def _replacing(self, key: str, new: Any) -> Any:
        """Return `new` in the dtype of the tensor that it replaces. Only its rows may differ."""
        old = self._result.get(key)
        if not isinstance(old, LazyTensor) or not isinstance(new, LazyTensor):
            return new
        if old.shape[1:] != new.shape[1:] or len(old.shape) != len(new.shape):
            shapes = f"{shape_text(old.shape)}, and the adapter's is {shape_text(new.shape)}"
            raise does_not_fit(self._adapter, f"{key} is {shapes}")
        is_plain = old.dtype.kind == new.dtype.kind == "float" and not old.dtype.is_float8
        return cast(new, old.dtype, key) if is_plain else new

    def _settle_ties(self) -> list[Note]:
        result, notes = self._result, []
        for first, *others in self._groups:
            for key in others:
                ours, theirs = (getattr(result[one], "shape", None) for one in (key, first))
                if ours != theirs:
                    sizes = f"{key} would be {shape_text(ours)}, and {first} {shape_text(theirs)}"
                    raise does_not_fit(self._adapter, sizes, "; resize its embedding first")
                if result[key] is result[first]:
                    if key not in self._base:  # the file leaves it out, as before
                        del result[key]
                elif not self._apart.isdisjoint((first, key)):
                    message = f"{key} is no longer tied to {first}: training changed them apart"
                    notes.append(Note("untied", message))
        return notes

    def _refuse_inner(self, added: Sequence[str], layers: Collection[str]) -> None:
        """Refuse new keys inside the base. They are no head, so the base is not the right one."""
        paths = {path for key in self._base for path in ancestors(key)}
        blocks = {path for path in paths if is_index(leaf(path))}
        networks = {path.partition(".")[0] for path in blocks} & {*first_segments(layers)}
        if inner := [
            key
            for key in added
            if not blocks.isdisjoint(ancestors(key))
            or (key.partition(".")[0] in networks and not re.search(_NEW_END, key))
            or (join(parent(key), "weight") in layers and leaf(key) not in ("weight", "bias"))
        ]:
            evidence = f"the model has no place for {listed(folded(inner), 3)}"
            raise does_not_fit(self._adapter, evidence, ", under the names that it had then")

    def _pooler_notes(self, added: Collection[str]) -> list[Note]:
        """Warn if a BERT classifier's pooler is in neither file, since peft does not save it."""
        is_new = self._adapter.config.get("task_type") == "SEQ_CLS" and "classifier.weight" in added
        is_bert = any(key.endswith("embeddings.word_embeddings.weight") for key in self._base)
        if not (is_new and is_bert) or any(re.search(_POOLER, key) for key in self._result):
            return []
        message = f"{self._adapter.name} was trained with a pooler that is in neither file"
        hint = "its values were random, and are lost; save it too, with modules_to_save=['pooler']"
        return [Note("head-missing", message, hint)]

    def _added_notes(self, keys: Sequence[str]) -> list[Note]:
        if not keys:
            return []
        message = f"{self._adapter.name} adds {listed(folded(keys))}, which the base model lacks"
        hint = "open the result with the class that was trained, such as a classifier's"
        return [Note("adapter-adds", message, hint)]
