"""One set of weights through every step: unwrap, rename, exclude, fit."""

import dataclasses
from collections.abc import Callable, Mapping

from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._fit import spelling
from ckpttool._weights import checks
from ckpttool._weights.moves import moved, moved_metadata
from ckpttool._weights.rules import Excluder, Renamer
from ckpttool._weights.state_dict import KeyEdit, Plan, StateDict, Target
from ckpttool._weights.wrappers import wording
from ckpttool._weights.wrappers.detect import Unwrapped, unwrap


class Draft:
    """Weights on their way to a plan, with a record of what happened to each stored key."""

    def __init__(self, stored: StateDict) -> None:
        self.weights = stored
        self._stored = stored
        self._source = {key: key for key in stored.entries}  # current key -> stored key
        self._reasons: dict[str, tuple[str, ...]] = {}
        self._rule_keys: Mapping[str, str] = {}  # stored key -> as the rules see it
        self._unwrapped: Unwrapped | None = None
        self._keeps_averaged = False
        self._notes: list[Note] = []
        self._excluded: list[str] = []
        self._target: Target | None = None

    def unwrap(self, *, keep_averaged: bool = False) -> None:
        self._unwrapped = found = unwrap(self.weights, keep_averaged=keep_averaged)
        self._rule_keys, self._keeps_averaged = found.moves, keep_averaged
        self._record(found.moves, "unwrapped")
        self.weights = found.weights

    def rename(self, renamer: Renamer) -> None:
        moves = {key: renamer(key) for key in self.weights.entries}
        if changed := [key for key, new in moves.items() if key != new]:
            self._move(moves, "renamed")
            example = f"{changed[0]} to {moves[changed[0]]}"
            self._notes.append(
                Note("renamed", f"renamed {counted(len(changed), 'key')}, such as {example}")
            )

    def exclude(self, excluder: Excluder) -> None:
        kept = {key: key for key in self.weights.entries if not excluder(key)}
        self._excluded += (key for key in self.weights.entries if key not in kept)
        self._move(kept, "excluded")

    def respell(self, target: Target, several: Callable[[list[str]], Exception]) -> None:
        """Take the spelling that fits best; in a draw, the unwrapped one, then the stored one."""
        counters = self._unwrapped.counters if self._unwrapped else []
        kept = {*self._source.values(), *counters}
        as_stored = {key: key for key in self._stored.entries if key in kept}
        was_renamed = any("renamed" in reasons for reasons in self._reasons.values())
        best = spelling.score(self.weights.entries, target)
        stored_score = -len(as_stored) - 1 if was_renamed else spelling.score(as_stored, target)
        perfect = len(target.weights.entries)
        if max(best, stored_score) < perfect:
            bare_target = unwrap(target.weights, everywhere=True)
            moves, notes = spelling.respell(self.weights, target, bare_target.moves, several)
            # An AveragedModel target takes the file's own counter.
            wanted = bare_target.counters
            carried = (
                dict(zip(wanted, counters, strict=True)) if len(wanted) == len(counters) else {}
            )
            if spelling.score([*moves.values(), *carried], target) > max(best, stored_score):
                self._respell(moves, notes, target)
                self._restore(carried, "fitted")
                return
        if stored_score > best:
            message = f"kept the stored keys, wrappers and all, since {target.name} spells them so"
            self._notes.append(Note("fitted", message))
            self._reasons = {key: why for key, why in self._reasons.items() if key not in kept}
            self._source, self._unwrapped = as_stored, None
            self.weights = dataclasses.replace(
                self._stored, entries=moved(self._stored.entries, as_stored)
            )

    def _respell(self, moves: Mapping[str, str], notes: list[Note], target: Target) -> None:
        changed = [key for key, new in moves.items() if key != new]
        if changed and not notes:
            example = f"{changed[0]} as {moves[changed[0]]}"
            message = (
                f"spelt {counted(len(changed), 'key')} as {target.name} does, such as {example}"
            )
            notes = [Note("fitted", message)]
        self._notes += notes
        self._move(moves, "fitted")

    def _restore(self, sources: Mapping[str, str], reason: str) -> None:
        """Put dropped entries back, first in order as AveragedModel has its counter."""
        restored = {key: self._stored.entries[source] for key, source in sources.items()}
        self.weights = dataclasses.replace(
            self.weights, entries={**restored, **self.weights.entries}
        )
        self._source.update(sources)
        self._reasons.update(dict.fromkeys(sources.values(), (reason,)))

    def complete(self, target: Target) -> None:
        """Give the target what it needs beyond names."""
        self._target = target
        entries, strays = dict(self.weights.entries), dict(self.weights.strays)
        entries.update({key: strays.pop(key) for key in [*strays] if key in target.weights.entries})
        if reshaped := spelling.reshaped(entries, target):
            entries.update(reshaped)
            for source in filter(None, map(self._source.get, reshaped)):
                self._reasons[source] = (*self._reasons.get(source, ()), "reshaped")
            message = f"changed trailing dimensions of size 1 to fit: {listed(folded(reshaped))}"
            self._notes.append(Note("reshaped", message))
        if fills := spelling.tied_fills(entries, target):
            entries.update({key: entries[source] for key, source in fills.items()})
            pairs = listed([f"{key} from {source}" for key, source in fills.items()], 2)
            self._notes.append(Note("tie-filled", f"filled in what {target.name} ties: {pairs}"))
        metadata = spelling.metadata_for(self.weights.metadata, target)
        self.weights = StateDict(entries=entries, metadata=metadata, strays=strays)
        self._notes += checks.missing_version_notes(self.weights, target)

    def _move(self, moves: Mapping[str, str], reason: str) -> None:
        entries = moved(self.weights.entries, moves)
        metadata = moved_metadata(self.weights.metadata, moves)
        self._record(moves, reason)
        self.weights = dataclasses.replace(self.weights, entries=entries, metadata=metadata)

    def _record(self, moves: Mapping[str, str], reason: str) -> None:
        reasons = self._reasons
        touched = (source for key, source in self._source.items() if moves.get(key) != key)
        reasons.update({source: (*reasons.get(source, ()), reason) for source in touched})
        self._source = {new: self._source[old] for old, new in moves.items()}

    def plan(self, selected: str) -> Plan:
        final = {source: key for key, source in self._source.items()}
        reasons, found = self._reasons, self._unwrapped
        notes = [*self._unwrapping_notes(final, selected), *self._notes]
        if self._excluded:
            names = listed(folded(self._excluded))
            notes.append(
                Note("excluded", f"excluded {counted(len(self._excluded), 'key')}: {names}")
            )
        counters = (self._stored.entries[key] for key in (found.counters if found else ()))
        notes += checks.statistics_notes(self.weights.entries, counters)
        notes += checks.adapter_notes(self.weights.entries)
        as_the_rules_see_it = found.weights if found else self._stored
        sources = () if self.weights is as_the_rules_see_it else self._source.items()
        seen = ((key, self._rule_keys.get(source, source)) for key, source in sources)
        return Plan(
            weights=self.weights,
            selected=selected,
            edits=[
                KeyEdit(k, final.get(k), reasons[k]) for k in self._stored.entries if k in reasons
            ],
            wrappers=found.wrappers if found else (),
            notes=notes,
            rule_keys={key: as_seen for key, as_seen in seen if key != as_seen},
            target=self._target,
        )

    def _unwrapping_notes(self, final: Mapping[str, str], selected: str) -> list[Note]:
        found, entries = self._unwrapped, self.weights.entries
        if found is None:
            return []
        dropped = [key for key in found.counters if key not in final]
        notes = [wording.removed(found, dropped)] if found.wrappers else []
        if self._target is None:  # which would have settled these
            notes += wording.inner_modules(found, entries, self._keeps_averaged)
            notes += wording.leading_module(found, entries, selected, self._keeps_averaged)
        return notes
