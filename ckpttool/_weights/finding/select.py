"""Following a selected path, and explaining a file that has no weights or several sets."""

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import first_segments, join
from ckpttool._base.notes import Note
from ckpttool._base.options import joined, option, phrase
from ckpttool._base.text import listed
from ckpttool._conventions.names import AVERAGE
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.tree import Instance, children, describe, name_text, walk
from ckpttool._weights.finding import parts, pickled_modules
from ckpttool._weights.finding.candidates import (
    Candidate,
    Path,
    candidate_at,
    inner_models,
    models_among,
    path_text,
    tensor_sets,
    under_prefix,
)
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.wrappers.detect import unwrap


def choices(
    checkpoint: Checkpoint,
    select: str | None,
    select_option: str = "select",
    parameters: Mapping[str, Any] | None = None,
) -> list[Candidate]:
    """The models at or under the selected path. There may be none.

    A selected list of tensors may take its names from a model's trained `parameters`.
    """
    steps, value, rest = follow(checkpoint.root, select or TOP)
    if rest:
        return [_by_prefix(checkpoint, steps, value, rest, select_option)]
    is_list = isinstance(value, (list, tuple)) or "shadow_params" in (parts.mapping_of(value) or ())
    if select is not None and is_list:
        from ckpttool._weights.finding import averages

        if unnamed := averages.unnamed_list(value, steps):
            neighbours = models_among(tensor_sets(checkpoint.root, checkpoint.name))
            return list(filter(None, [averages.named_list(*unnamed, neighbours, parameters)]))
    sets = tensor_sets(value, checkpoint.name, steps)
    found = models_among(sets)
    if select is not None:  # what the user pointed at wins over anything inside it
        exact = [candidate for candidate in found if candidate.steps == steps]
        if exact or not found:
            return exact or list(filter(None, [candidate_at(value, steps, checkpoint.name)]))
    found.sort(key=lambda candidate: candidate.steps == steps)  # loose tensors beside models last
    return [inner for candidate in found for inner in inner_models(candidate) or [candidate]]


def follow(root: Any, select: str) -> tuple[Path, Any, str]:
    """Walk a slash path as far as it goes: the steps taken, the value there, and what is left."""
    steps: Path = ()
    value, rest = root, "" if select == TOP else select
    while rest and not pickled_modules.is_pickled_module(value):
        # A key may itself hold slashes, so the longest name that fits is taken.
        fitting = [
            (name, child)
            for name, child in ((name_text(key), child) for key, child in children(value))
            if f"{rest}/".startswith(f"{name}/")
        ]
        if not fitting:
            break
        name, value = max(fitting, key=lambda pair: len(pair[0]))
        steps, rest = (*steps, name), rest[len(name) + 1 :]
    return steps, value, rest


def _by_prefix(
    checkpoint: Checkpoint, steps: Path, value: Any, rest: str, select_option: str
) -> Candidate:
    whole, prefix = candidate_at(value, steps, checkpoint.name), rest.replace("/", ".").strip(".")
    names = [name_text(key) for key, _ in children(value)]
    if whole and sounds_averaged(prefix):
        from ckpttool._weights.finding import averages

        if flat := averages.flat_copy(whole, prefix):
            return flat
    if whole:
        found, bare = _under_either_spelling(whole, prefix)
        if found:
            return found
        names = first_segments([*bare.entries, *bare.strays])
    there = f"{path_text(steps) if steps else 'it'} holds {listed(names, 12) or describe(value)}"
    wanted, models = path_text((*steps, rest)), choices(checkpoint, None)
    near = [path for model in models if (path := _near_miss(model, wanted))]
    options = _any_of(select_option, near or [model.path for model in models])
    hint = phrase("{} {}", "try" if near else "its weights are at", options)
    raise CheckpointError(
        f"{checkpoint.name} has no {wanted}; {there}",
        code="no-such-path",
        hint=hint if models else "`ckpttool inspect` shows the paths",
    )


def _near_miss(model: Candidate, wanted: str) -> str | None:
    """`state_dict/ema`, for someone who asked for `ema` or `state_dict.ema`."""
    prefix = wanted.replace("/", ".").removeprefix(model.path.replace("/", ".") + ".")
    found, _ = _under_either_spelling(model, prefix)
    return found.path if found else None


def _under_either_spelling(candidate: Candidate, prefix: str) -> tuple[Candidate | None, StateDict]:
    """The keys under a prefix, as stored or else unwrapped; and all the unwrapped weights."""
    bare = dataclasses.replace(candidate, weights=unwrap(candidate.weights).weights)
    return under_prefix(candidate, prefix) or under_prefix(bare, prefix), bare.weights


def left_behind(checkpoint: Checkpoint, chosen: Candidate, strays: Iterable[str]) -> list[str]:
    """The paths of everything in the file that is not among the chosen weights."""

    def siblings() -> Iterator[Path]:
        value = checkpoint.root
        for depth, step in enumerate(chosen.steps):
            named = {name_text(key): child for key, child in children(value)}
            yield from ((*chosen.steps[:depth], name) for name in named if name != step)
            value = named[step]

    beside = list(strays)
    whole = chosen.prefix and candidate_at(chosen.holder, chosen.steps, checkpoint.name)
    if whole:
        taken = {id(value) for value in chosen.weights.entries.values()}
        bare = unwrap(whole.weights).weights
        others = [key for key, value in bare.entries.items() if id(value) not in taken]
        beside = first_segments([*others, *bare.strays])
    return [
        path_text(steps) for steps in (*siblings(), *((*chosen.steps, name) for name in beside))
    ]


def sounds_averaged(path: str) -> bool:
    """Names prove little, so this only ever decides on a warning."""
    return bool(re.search(AVERAGE, path.rpartition("/")[2]))


def passed_over_averages(
    checkpoint: Checkpoint, chosen: Candidate, left: Sequence[str], select_option: str
) -> list[Note]:
    """An EMA that lacks the buffers, or the names, is no candidate, yet may be the one meant."""

    def size(path: str) -> int:
        _, value, rest = follow(checkpoint.root, path)
        return 0 if rest else sum(item.numel for item in walk(value) if isinstance(item, AnyTensor))

    named = [path for path in left if sounds_averaged(path)][:8]
    if not (averages := [path for path in named if 2 * size(path) >= chosen.numel]):
        return []
    message = f"{listed(averages)} may hold averaged weights, though not as a state dict that fits"
    hint = phrase("{} confirms the raw weights", option(select_option, chosen.path))
    if lists := [path for path in averages if _is_named_list(checkpoint, path)]:
        hint = phrase("{} takes the average; {}", option(select_option, lists[0]), hint)
    return [Note("average-left-behind", message, hint)]


def _is_named_list(checkpoint: Checkpoint, path: str) -> bool:
    try:
        return any(isinstance(one.holder, (list, tuple)) for one in choices(checkpoint, path))
    except CheckpointError:
        return False


def may_hold_an_average(keys: Iterable[str]) -> bool:
    """A quick test, which spares nearly every file the search."""
    text = " ".join(keys).lower()
    return any(word in text for word in ("ema", "swa", "averag", "shadow"))


def copy_notes(chosen: Candidate, plan: Plan, select_option: str) -> list[Note]:
    """Warn of an average among the raw weights, whether it is kept there or fitted away."""
    bare = (plan.unwrapped.weights if plan.unwrapped else plan.stored).entries
    if not may_hold_an_average(bare):
        return []
    from ckpttool._weights.finding.averages import averaged_copies

    notes, fates = [], plan.fates()
    for copy in averaged_copies(bare):
        stored = {new: old for old, new in plan.rule_keys.items()}
        own, raw = (fates.get(stored.get(key, key)) for key in next(iter(copy.names.items())))
        is_gone = [bool(fate and fate.destination is None) for fate in (own, raw)]
        if is_gone[1] or (own and "excluded" in own.reasons):
            continue  # the choice was made
        path = path_text((*chosen.steps, join(chosen.prefix, copy.prefix)))
        fate = "was left out" if is_gone[0] else "lies among the raw weights"
        hint = phrase("{} takes the average alone", option(select_option, path))
        notes.append(Note("averaged-copy", f"an averaged copy, at {path}, {fate}", hint))
    return notes


def lightning_notes(
    checkpoint: Checkpoint, chosen: Candidate, keys: Collection[str], select_option: str
) -> list[Note]:
    """Lightning saves its own module, in which the user's network is usually one attribute."""
    if "pytorch-lightning_version" not in (parts.mapping_of(checkpoint.root) or ()):
        return []
    nested = Counter(key.partition(".")[0] for key in keys if key.count(".") > 1)
    if not (names := [name for name, count in nested.items() if 4 * count > len(keys)]):
        return []
    starts = " or ".join(f"{name}." for name in names)
    options = _any_of(select_option, [path_text((*chosen.steps, name)) for name in names])
    message = f"the keys are the LightningModule's, so its network's start with {starts}"
    return [Note("lightning-prefix", message, phrase("{} takes the network alone", options))]


def no_weights(checkpoint: Checkpoint, select: str | None) -> CheckpointError:
    """The error for a file without weights, which says what it holds instead."""
    steps, value, _ = follow(checkpoint.root, select or TOP)
    where = f"{path_text(steps)} in {checkpoint.name}" if steps else checkpoint.name
    inside = list(walk(value))
    hint = "`ckpttool inspect` shows what is in it"
    if checkpoint.unread:  # the model may have been in there
        return checkpoint.unread[0]
    if any(parts.training_state(item) == "optimizer state" for item in inside):
        what, hint = "optimizer state", "pass the file that model.state_dict() was saved to"
    elif any(isinstance(item, AnyTensor) and item.shape for item in inside):
        what = f"{'one tensor' if isinstance(value, AnyTensor) else 'tensors'} with no name"
        hint = "weights are a dict of named tensors, as model.state_dict() gives"
        if isinstance(value, (list, tuple)) or "shadow_params" in (parts.mapping_of(value) or ()):
            names = "a list takes its names from a target, or a set beside it, with the same shapes"
            hint = phrase("{}, if {select} names it", names)
    elif any(
        isinstance(item, Instance) and item.class_name.startswith("numpy.") for item in inside
    ):
        what, hint = (
            "NumPy values",
            "only arrays of numbers, in a dict by name, are read as weights",
        )
    else:
        held = listed([name_text(key) for key, _ in children(value)], 8)
        what = held or ("an empty dict" if value == {} else describe(value))
    return CheckpointError(
        f"{where} holds no model weights, only {what}", code="no-weights", hint=hint
    )


def ambiguous(
    name: str, paths: Sequence[str], select_option: str, detail: str = ""
) -> CheckpointError:
    # Raw and EMA weights both load cleanly, so a wrong guess would go unnoticed.
    hint = phrase("choose one with {}", _any_of(select_option, paths))
    if swa := [path for path in paths if path.endswith("/average_model_state")]:
        advice = "the one to ship, after update_bn, is Lightning's average, with {}"
        hint = phrase(f"{{}}; {advice}", hint, option(select_option, swa[0]))
    elif {"state_dict", "current_model_state"} <= set(paths):
        advice = "the one to ship is Lightning's average, with {}"
        hint = phrase(f"{{}}; {advice}", hint, option(select_option, "state_dict"))
    return CheckpointError(
        f"{name} holds {len(paths)} sets of weights{detail}: {listed(paths, 8)}",
        code="ambiguous-weights",
        hint=hint,
    )


def _any_of(select_option: str, paths: Sequence[str]) -> str:
    """The option with each of the first few paths."""
    shown = [*paths[:2], *(path for path in paths[2:4] if len(path) < 24)]
    options: list[str] = [option(select_option, path) for path in shown]
    return joined(" or ", options + ["the like"] * (len(shown) < len(paths)))
