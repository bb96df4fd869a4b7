"""Which weights a file that is cut short has lost, and whether the others can be salvaged.

The rule is that salvaging gives just what the whole file would have given, or nothing. So a set
that is lost still counts when one is chosen: raw weights never stand in for a lost average.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError, restated
from ckpttool._base.hints import Words, command, joined_by, phrase
from ckpttool._base.keys import folded, join
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import counted, listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.deferred import LostData, is_lost
from ckpttool._io.salvage.remains import GLANCE_BYTES
from ckpttool._tensor.distant import is_distant
from ckpttool._tensor.storage import DamagedData
from ckpttool._tensor.tree import children, name_text, plain_tensors
from ckpttool._weights.finding import passed_over, select
from ckpttool._weights.finding.averages import averaged_copies
from ckpttool._weights.finding.candidates import Candidate, path_text
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.rules import TRAIN_MODE, KeyRules
from ckpttool._weights.wrappers.detect import unwrap

Sets = Mapping[str, Mapping[str, Any]]  # each set's entries, by its path

_MOST_ADVISED = 3  # sets; each takes another search of the file's tree


def account_for_loss(checkpoint: Checkpoint, selected: str | None, *, is_all_needed: bool) -> None:
    """Add the note on what is lost, or refuse any loss if all of the file is needed."""
    assert checkpoint.breakage
    error, count, is_certain = checkpoint.breakage
    sets = _sets_of(checkpoint)
    weights = [path for path, entries in sets.items() if _has_lost(entries)]
    tops = {path.partition("/")[0] for path in weights}
    others = [
        name
        for key, child in (() if TOP in tops else children(checkpoint.root))
        if (name := name_text(key)) not in tops and _has_lost(child)
    ]
    lost = [*[_named(weights)] * bool(weights), *[listed(others, 6)] * bool(others)]
    what = f"not all there: {'; '.join(lost) or counted(count, 'storage')}"
    message, hint = error.phrases
    if count and is_all_needed:
        if len(weights) < len(sets):
            hint = phrase("{}; or take just the weights, without {keep_container}", hint)
        raise CheckpointError(phrase("{}; {}", message, what), code=error.code, hint=hint)
    if is_certain or weights:
        message = phrase("{}; {}", message, what if count else "no tensor is lost")
        has_average = selected is None and any(map(select.sounds_averaged, weights + others))
        checkpoint.notes.append(Note("salvaged", message, level="warning" if has_average else None))


def refuse_lost(sets: Sets, checkpoint: Checkpoint) -> None:
    """Raise unless all of the sets, from which one is to be taken, are whole."""
    assert checkpoint.breakage
    if not (lost := [path for path, entries in sets.items() if _has_lost(entries)]):
        return
    error = checkpoint.breakage.error
    message, hint = error.phrases
    if whole := _selectable(_whole_paths(sets), checkpoint):
        raise CheckpointError(
            phrase("{}; of its {} sets, {} are not all there", message, len(sets), _named(lost)),
            code="ambiguous-weights",
            hint=phrase("if other weights will do, choose {}", select.any_of("select", whole)),
        )
    if whole := _selectable(_whole_paths(_sets_of(checkpoint)), checkpoint):
        hint = phrase("{}; or choose other weights, with {}", hint, select.any_of("select", whole))
    message = phrase("{}; {}", message, _loss_in({path: sets[path] for path in lost}))
    raise CheckpointError(message, code=error.code, hint=hint)


def for_evaluation_or_refused(
    candidates: list[Candidate], checkpoint: Checkpoint
) -> list[Candidate]:
    """As `for_evaluation`, but with a refusal if the optimizer's part in that is lost."""
    try:
        return passed_over.for_evaluation(candidates, checkpoint)
    except LostData:
        message = (
            "these are the weights that a schedule-free optimizer trains; those to evaluate need "
            "its state, which is not all there"
        )
    note = Note(TRAIN_MODE, message, "take an earlier checkpoint")
    return [
        one
        if select.sounds_averaged(one.path)
        else dataclasses.replace(one, notes=[*one.notes, note])
        for one in candidates
    ]


def whole_among(paths: Sequence[str], checkpoint: Checkpoint) -> list[str]:
    """Return the paths without those of averages that are lost, which no hint may offer."""
    averages = [path for path in paths if select.sounds_averaged(path)][:8]
    lost = {path for path in averages if _has_lost(select.follow(checkpoint.root, path)[1])}
    return [path for path in paths if path not in lost]


def error_with_advice(
    checkpoint: Checkpoint,
    rules: KeyRules,
    files: Sequence[str],
    rehearse: Callable[[Checkpoint, KeyRules], Plan],
) -> CheckpointError:
    """Return the file's error, with a hint that says whether its weights can be salvaged.

    `files` has its path, if it has one. Each command is tried with `rehearse` before it is advised.
    """
    assert checkpoint.breakage
    error, advice = checkpoint.breakage.error, list[Words]()
    with contextlib.suppress(CheckpointError):
        sets = _sets_of(checkpoint)
        is_open = rules.select is None and len(sets) > 1
        for path in _whole_paths(sets)[:_MOST_ADVISED] if is_open else [rules.select]:
            own = KeyRules(select=path, allow=rules.allow, verify=rules.verify)
            with contextlib.suppress(CheckpointError):
                plan = rehearse(checkpoint, own)
                line = command("fix", *files, options=[Option("salvage"), *own.options()])
                weights = _named([plan.selected])
                way = phrase("or `{}` takes {}", line, weights)
                advice.append(way if _seems_sound(plan) else f"{weights} fail their CRC check")
        if lost := {path: entries for path, entries in sets.items() if _has_lost(entries)}:
            advice.append(_loss_in(lost))
    for file in checkpoint.files:
        file.verify()  # a file that is still being written only looks cut short
    return restated(error, hint=joined_by("; ", [error.phrases[1] or "", *advice]))


def _seems_sound(plan: Plan) -> bool:
    """Whether the weights pass their CRC checks. Large or distant ones are not checked."""
    storages = {tensor.storage for tensor in plain_tensors(plan.weights.entries)}
    room = GLANCE_BYTES // (2 * _MOST_ADVISED)
    if sum(one.nbytes for one in storages) <= room and not any(map(is_distant, storages)):
        try:
            for storage in storages:
                storage.verify()
        except DamagedData:
            return False
    return True


def _sets_of(checkpoint: Checkpoint) -> Sets:
    """Return the file's sets. One that is not whole is split, if an average lies within it."""
    sets: dict[str, Mapping[str, Any]] = {}
    for one in select.choices(checkpoint, None):
        sets |= _parts_of(one) or {one.path: one.weights.entries}
    return sets


def _parts_of(candidate: Candidate) -> Sets:
    """`state_dict` becomes `state_dict/model` and `state_dict/ema`."""
    entries = candidate.weights.entries
    if not (passed_over.may_hold_an_average(entries) and _has_lost(entries)):
        return {}
    entries, parts = unwrap(candidate.weights).weights.entries, {}
    for copy in averaged_copies(entries):
        raw = [key for key in entries if key.startswith(copy.root)]
        for prefix, keys in ((copy.root[:-1], raw), (copy.prefix, copy.keys)):
            prefix = join(candidate.prefix, prefix) if prefix else candidate.prefix
            path = path_text((*candidate.steps, prefix) if prefix else candidate.steps)
            parts[path] = {key: entries[key] for key in keys}
    return parts


def _whole_paths(sets: Sets) -> list[str]:
    return [path for path, entries in sets.items() if not _has_lost(entries)]


def _selectable(paths: Sequence[str], checkpoint: Checkpoint) -> list[str]:
    """Return the first paths that give whole weights. An average may need the raw ones' buffers."""
    found = []
    for path in paths[:_MOST_ADVISED]:
        with contextlib.suppress(CheckpointError):
            if not any(_has_lost(one.weights.entries) for one in select.choices(checkpoint, path)):
                found.append(path)
    return found


def _has_lost(value: Any) -> bool:
    return any(is_lost(tensor.storage) for tensor in plain_tensors(value))


def _named(paths: Sequence[str]) -> str:
    return "the weights" if list(paths) == [TOP] else f"the weights at {listed(paths, 8)}"


def _loss_in(lost: Sets) -> str:
    """Words for the sets that are not whole, and if there is just one, for the keys it lacks."""
    entries, *others = lost.values()
    if others:
        return f"{_named(list(lost))} are not all there"
    keys = [key for key, value in entries.items() if _has_lost(value)]
    share = f"{len(keys):,} of their {counted(len(entries), 'key')}"
    return f"{_named(list(lost))} have lost {share}: {listed(folded(keys))}"
