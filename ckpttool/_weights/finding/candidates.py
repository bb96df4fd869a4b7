"""Finding the sets of weights in a container. Structure decides, and names break ties."""

import dataclasses
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool._base import limits
from ckpttool._base.hints import option, phrase
from ckpttool._base.keys import join
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._conventions.names import (
    BOOKKEEPING,
    EMA_PYTORCH_BUFFERS,
    EMA_PYTORCH_MODELS,
    PARAMETER,
)
from ckpttool._tensor.lazy import AnyTensor, LazyTensor
from ckpttool._tensor.tree import SCALARS, children, name_text
from ckpttool._weights.finding import parts, pickled_modules
from ckpttool._weights.plan import TOP
from ckpttool._weights.state_dict import StateDict

Path = tuple[str, ...]

_NEGLIGIBLE = 0.01  # of the largest set's elements


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Candidate:
    """A set of tensors that may be the model."""

    steps: Path
    holder: Any  # the mapping or pickled module that holds it
    weights: StateDict
    prefix: str = ""  # for a part of a flat dict; the keys are already without it
    notes: Sequence[Note] = ()
    readings: Sequence["Candidate"] = ()  # other meanings of its path, for a target to choose
    helper: "Candidate | None" = None  # all that was selected, if this is just the average in it

    @property
    def path(self) -> str:
        """As `--select` takes it."""
        return path_text((*self.steps, self.prefix) if self.prefix else self.steps)

    @property
    def numel(self) -> int:
        values = self.weights.entries.values()
        return sum(value.numel for value in values if isinstance(value, AnyTensor))


def path_text(steps: Path) -> str:
    return "/".join(steps) or TOP


def candidate_at(value: Any, steps: Path, name: str) -> Candidate | None:
    if pickled_modules.is_pickled_module(value):
        weights, notes = pickled_modules.flatten(value, name)
        return Candidate(steps=steps, holder=value, weights=weights, notes=notes)
    if parts.holds_tensors(value):
        return Candidate(steps=steps, holder=value, weights=parts.as_weights(value))
    return None


def tensor_sets(root: Any, name: str, steps: Path = ()) -> list[Candidate]:
    """Every set of named tensors under `root`, outside optimizer, scheduler and generator state."""
    found, pending, seen, size = [], deque([(steps, root)]), {id(root)}, 0
    while pending:
        steps, value = pending.popleft()
        limits.check_nesting(name, len(steps))
        if parts.training_state(value):
            if value is root:  # the weights may have been saved into the optimizer's own dict
                pending += (
                    ((*steps, name_text(key)), child)
                    for key, child in children(value)
                    if key not in ("state", "param_groups") and parts.looks_like_weights(child)
                )
            continue
        candidate = candidate_at(value, steps, name)
        if candidate and candidate.weights.entries:
            found.append(candidate)
        if candidate and candidate.weights.wrappers is not None:
            size += len(candidate.weights.entries) + len(candidate.weights.wrappers)
            limits.check_tensor_count(name, size)  # pickled modules can share their children
            continue
        for key, child in children(value):
            if isinstance(child, (*SCALARS, AnyTensor)) or id(child) in seen:
                continue
            if not (candidate and key in candidate.weights.entries):
                seen.add(id(child))
                pending.append(((*steps, name_text(key)), child))
    return found


def models_among(sets: Sequence[Candidate]) -> list[Candidate]:
    """Leave out the sets that are no model. A small `head` beside a large `encoder` stays."""
    if len(sets) == 1 and _has_shape(sets[0]):
        return list(sets)
    largest = max((candidate.numel for candidate in sets), default=0)
    containers = {c.steps[:depth] for c in sets if _has_shape(c) for depth in range(len(c.steps))}

    def is_model(candidate: Candidate) -> bool:
        negligible = candidate.numel < _NEGLIGIBLE * largest
        if negligible and any(re.search(BOOKKEEPING, name) for name in candidate.steps):
            return False
        # Loose tensors beside a model: losses, class weights, the inputs' mean.
        if candidate.steps in containers or (negligible and not _has_matrix(candidate)):
            return any(
                value.shape
                and (re.search(PARAMETER, key) or (len(value.shape) > 1 and not negligible))
                for key, value in candidate.weights.entries.items()
                if isinstance(value, AnyTensor) and not _is_class_weights(key, value)
            )
        return _has_shape(candidate)

    # Scalars alone are a model, such as a learnt temperature, only where nothing else is.
    return list(filter(is_model, sets)) or [
        candidate
        for candidate in sets
        if not candidate.weights.strays
        and not any(re.search(BOOKKEEPING, name) for name in candidate.steps)
    ]


def _is_class_weights(key: str, value: AnyTensor) -> bool:
    """Such as skorch's `criterion__weight`, whose name sounds like a parameter's."""
    return "." not in key and len(value.shape or ()) == 1 and key.startswith(("criterion", "loss"))


def doubt_notes(candidate: Candidate, select_option: str) -> list[Note]:
    """Warn of a few tensors among settings, such as a constructor's arguments, taken as weights."""
    weights = candidate.weights
    is_outnumbered = len(weights.strays) >= max(3, len(weights.entries))
    is_among_settings = is_outnumbered or any(
        re.search(BOOKKEEPING, name) for name in candidate.steps[-1:]
    )
    if not is_among_settings or weights.metadata is not None or weights.wrappers is not None:
        return []
    if any(re.search(PARAMETER, name) for name in weights.entries):
        return []
    message = (
        f"{listed(list(weights.entries))} may be no model's weights: "
        "none is named like a parameter, and they lie among settings"
    )
    hint = phrase("if they are, {} confirms it", option(select_option, candidate.path))
    return [Note("doubtful-weights", message, hint)]


def _has_shape(candidate: Candidate) -> bool:
    return any(
        isinstance(v, AnyTensor) and v.shape != () for v in candidate.weights.entries.values()
    )


def _has_matrix(candidate: Candidate) -> bool:
    values = candidate.weights.entries.values()
    return any(len(getattr(value, "shape", None) or ()) > 1 for value in values)


def inner_models(candidate: Candidate) -> list[Candidate]:
    """The two models that ema-pytorch keeps in one flat dict, if that is what this is."""
    if not candidate.weights.entries.keys() >= EMA_PYTORCH_BUFFERS:
        return []
    found = (under_prefix(candidate, prefix) for prefix in EMA_PYTORCH_MODELS)
    return [inner for inner in found if inner]


def under_prefix(candidate: Candidate, prefix: str) -> Candidate | None:
    """The keys under a dotted prefix, without it."""

    def within(table: Any) -> Any:
        if table is None:
            return None
        inside = (
            (key, value) for key, value in table.items() if f"{key}.".startswith(f"{prefix}.")
        )
        return {key[len(prefix) + 1 :]: value for key, value in inside}

    whole = candidate.weights
    entries = within(whole.entries)
    entries.pop("", None)  # a tensor of that very name is not under it
    if not entries:
        return None
    weights = StateDict(
        entries=entries, metadata=within(whole.metadata), wrappers=within(whole.wrappers)
    )
    return dataclasses.replace(candidate, weights=weights, prefix=join(candidate.prefix, prefix))


def other_tensors(root: Any, steps: Path, sets: Sequence[StateDict]) -> dict[str, LazyTensor]:
    """By slash path, the floating tensors that no set of weights lists: the optimizer's, mostly."""
    found = {}
    seen = {id(v) for one in sets for v in one.entries.values() if isinstance(v, AnyTensor)}
    pending = [(path_text(steps) if steps else "", root, False)]
    while pending:
        path, value, in_optimizer = pending.pop()
        if id(value) in seen or isinstance(value, SCALARS):
            continue
        seen.add(id(value))
        if isinstance(value, LazyTensor):
            # A lone number elsewhere is a score, and the best one so far starts at infinity.
            if value.dtype.kind in ("float", "complex") and (value.shape or in_optimizer):
                found[path or TOP] = value
            continue
        in_optimizer |= parts.training_state(value) == "optimizer state"
        above = path and f"{path[-400:]}/"
        pending += reversed([(above + name_text(k), v, in_optimizer) for k, v in children(value)])
    return found
