"""Following a selected path, and explaining a file that has no weights or several sets."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, joined_by, option, phrase
from ckpttool._base.keys import first_segments
from ckpttool._base.text import listed
from ckpttool._conventions.names import AVERAGE
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.ranks.lone_part import holds_master_weights
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.tree import Instance, children, describe, name_text, walk
from ckpttool._weights.finding import components, parts, pickled_modules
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
from ckpttool._weights.plan import TOP
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.wrappers.detect import unwrap


def choices(
    checkpoint: Checkpoint,
    select: str | None,
    select_option: str = "select",
    parameters: Sequence[Mapping[str, Any]] = (),
) -> list[Candidate]:
    """The models at or under the selected path. There may be none.

    A selected list of tensors may take its names from one of a model's lists of `parameters`.
    """
    steps, value, rest = follow(checkpoint.root, select or TOP)
    if rest:
        return [_by_prefix(checkpoint, steps, value, rest, select_option)]
    if models := components.each_of(checkpoint, steps):
        return models
    if select is not None and _is_a_list(value):
        from ckpttool._weights.finding import averages

        if unnamed := averages.unnamed_list(value, steps):
            neighbours = models_among(tensor_sets(checkpoint.root, checkpoint.name))
            return list(filter(None, [averages.named_list(*unnamed, neighbours, parameters)]))
    sets = tensor_sets(value, checkpoint.name, steps)
    found = models_among(sets)
    if select is not None:  # what the user pointed at wins over anything inside it
        exact = [candidate for candidate in found if candidate.steps == steps]
        if not found:
            return list(filter(None, [candidate_at(value, steps, checkpoint.name)]))
        if exact or (len(found) == 1 and re.search(AVERAGE, select)):
            return [_as_model(checkpoint, (exact or found)[0])]
    found.sort(key=lambda candidate: candidate.steps == steps)  # loose tensors beside models last
    return [inner for candidate in found for inner in inner_models(candidate) or [candidate]]


def whole_pipeline(checkpoint: Checkpoint, select: str | None) -> list[Candidate]:
    """The selected pipeline's models as one set, where `choices` has each. Empty if it is none."""
    steps, _, rest = follow(checkpoint.root, select or TOP)
    return [whole] if not rest and (whole := components.joined(checkpoint, steps)) else []


def _is_a_list(value: Any) -> bool:
    """Whether it is a list, or torch-ema's dict around one."""
    return isinstance(value, (list, tuple)) or "shadow_params" in (parts.mapping_of(value) or ())


def _as_model(checkpoint: Checkpoint, selected: Candidate) -> Candidate:
    """The selected set. An average loses its helper's keys, and gains those that it lacks."""
    if not re.search(AVERAGE, selected.path) and not inner_models(selected):
        return selected
    from ckpttool._weights.finding import selected_average

    return selected_average.as_model(selected, checkpoint.root, checkpoint.name)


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
    if whole:
        found, bare = _under_either_spelling(whole, prefix)
        if found:
            return _as_model(checkpoint, found)
        if sounds_averaged(prefix):
            from ckpttool._weights.finding.selected_average import flat_average

            if flat := flat_average(whole, prefix, checkpoint.root, checkpoint.name):
                return flat
        names = first_segments([*bare.entries, *bare.strays])
    there = f"{path_text(steps) if steps else 'it'} holds {listed(names, 12) or describe(value)}"
    wanted, models = path_text((*steps, rest)), choices(checkpoint, None)
    near = [path for model in models if (path := _near_miss(model, wanted))]
    options = any_of(select_option, near or [model.path for model in models])
    hint = phrase("{} {}", "try" if near else "its weights are at", options)
    raise CheckpointError(
        f"{checkpoint.name} has no {wanted}; {there}",
        code="no-such-path",
        hint=hint if models else phrase("`{inspect}` shows the paths"),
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
    """Whether the last name is like `ema` or `swa`. Names prove little, so this chooses no set."""
    return bool(re.search(AVERAGE, path.rpartition("/")[2]))


def no_weights(checkpoint: Checkpoint, select: str | None) -> CheckpointError:
    """The error for a file without weights, which says what it holds instead."""
    steps, value, _ = follow(checkpoint.root, select or TOP)
    where = f"{path_text(steps)} in {checkpoint.name}" if steps else checkpoint.name
    inside = list(walk(value))
    hint: Words = phrase("`{inspect}` shows what is in it")
    if checkpoint.unread:  # the model may have been in there
        return checkpoint.unread[0]
    if holds_master_weights(checkpoint.root):
        return CheckpointError(
            f"{checkpoint.name} holds one rank's part of ZeRO's float32 weights, without their "
            "names; at stage 3 these files have the only copy, so keep them",
            code="no-weights",
            hint="pass its folder, with the files of every rank",
        )
    if any(parts.training_state(item) == "optimizer state" for item in inside):
        what, hint = "optimizer state", "pass the file that model.state_dict() was saved to"
    elif any(isinstance(item, AnyTensor) and item.shape for item in inside):
        what = f"{'one tensor' if isinstance(value, AnyTensor) else 'tensors'} with no name"
        hint = "weights are a dict of named tensors, as model.state_dict() gives"
        if _is_a_list(value):
            names = "a list takes its names from a target, or a set beside it, with the same shapes"
            path = path_text((*steps, "shadow_params") if isinstance(value, dict) else steps)
            hint = (
                names if select else phrase("{}; choose it with {}", names, option("select", path))
            )
    elif any(
        isinstance(item, Instance) and item.class_name.startswith("numpy.") for item in inside
    ):
        what = "NumPy values"
        hint = "only arrays of numbers, in a dict by name, are read as weights"
    else:
        held = listed([name_text(key) for key, _ in children(value)], 8)
        what = held or ("an empty dict" if value == {} else describe(value))
    return CheckpointError(
        f"{where} holds no model weights, only {what}", code="no-weights", hint=hint
    )


def ambiguous(
    name: str, paths: Sequence[str], select_option: str, detail: str = "", advice: Words = ""
) -> CheckpointError:
    # Raw and EMA weights both load cleanly, so a wrong guess would go unnoticed.
    hint = phrase("choose one with {}", any_of(select_option, paths))
    if advice:
        hint = phrase("{}; {}", hint, advice)
    return CheckpointError(
        f"{name} holds {len(paths)} sets of weights{detail}: {listed(paths, 8)}",
        code="ambiguous-weights",
        hint=hint,
    )


def any_of(select_option: str, paths: Sequence[str]) -> Words:
    """The option with each of the first few paths."""
    shown = [*paths[:2], *(path for path in paths[2:4] if len(path) < 24)]
    options: list[Words] = [option(select_option, path) for path in shown]
    return joined_by(" or ", options + ["the like"] * (len(shown) < len(paths)))
