"""Finding random values that a model holds, and that no checkpoint saves."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckpttool._base.keys import join
from ckpttool._base.notes import Note
from ckpttool._base.spec import Spec
from ckpttool._base.text import listed
from ckpttool._run.inputs.batches import HOST, copied, mapped, needed_by, tensors_in
from ckpttool._run.inputs.sharding import reseed
from ckpttool._run.passes.failures import may_fail
from ckpttool._run.passes.runner import Runner, prepared
from ckpttool._run.verdict.outputs import Outputs, further_than, gaps_of, outputs_of
from ckpttool._torch.loading import load_state
from ckpttool._torch.operations import memory_id
from ckpttool._torch.recording import is_plain, same_values
from ckpttool._torch.usercode.specs import build_model, parameters_on_meta

_TORCHS_OWN = frozenset(vars(nn.Module()))
_NOTICED = 1e-4  # of an output's values; a GPU's passes may differ by a little
_DEPTH = 3

_Place = tuple[dict[str, Any], str]  # a module's attributes or buffers, and a name in them


def unsaved_note(spec: Spec, seed: int, runner: Runner, batch: Any) -> Note | None:
    """Build the model again, with other random numbers, and try what then differs in it.

    Without a `batch` it cannot be tried, so the note is only a warning.
    """
    places = _unsaved(runner.model)
    others = _built_otherwise(spec, seed, runner.model, places) if places else {}
    if batch is not None and others:
        with prepared(runner):
            outputs = outputs_of(runner.run(batch))
        others = {
            path: value
            for path, value in others.items()
            if _moves(outputs, runner, batch, places[path], value)
        }
    names = [*others, *(_drawn_in_first_pass(seed, runner, batch) if batch is not None else ())]
    if not names:
        return None
    effect = "may give" if batch is None else "gives"
    message = (
        f"{runner.name} holds random values that no checkpoint saves, in {listed(names)}, "
        f"so each process {effect} other outputs"
    )
    hint = (
        "keep them with register_buffer, or layers in an nn.ModuleList, and save again; for this "
        "file, build the model under the seed with which it was trained"
    )
    return Note("unsaved-values", message, hint, level="warning" if batch is None else "error")


def _drawn_in_first_pass(seed: int, runner: Runner, batch: Any) -> list[str]:
    """What a first pass draws and keeps, so that later passes repeat it, and no other process."""

    def passes(number: int, count: int) -> tuple[list[dict[str, Any]], Outputs]:
        kept: list[dict[str, Any]] = []

        def call(model: nn.Module, given: Any) -> Any:
            for _ in range(count):
                output = runner.call(model, copied(given, runner.device))
                kept.append(_values(_unsaved(model)))
            return output

        reseed(seed, "first pass", number, cuda=runner.device.type == "cuda")
        with prepared(own := Runner(runner.model, call, as_in_use=True)):
            return kept, outputs_of(own.run(needed_by(runner.call, batch)))

    with may_fail():
        before = _values(_unsaved(runner.model))
        (ours,), outputs = passes(0, 1)
        if all(
            value is before.get(path) and not isinstance(value, dict | list)
            for path, value in ours.items()
        ):
            return []
        (theirs, later), others = passes(1, 2)
        if further_than(_NOTICED, outputs, others, gaps_of(outputs, others)):
            shared = (path for path in ours if path in theirs and path in later)
            lasting = (path for path in shared if _are_equal(theirs[path], later[path]))
            return [path for path in lasting if not _are_equal(ours[path], theirs[path])]
    return []


def _unsaved(model: nn.Module) -> dict[str, _Place]:
    """The attributes and buffers that hold numbers which are not in the state dict."""
    saved = {
        memory_id(one) for one in tensors_in(model.state_dict(keep_vars=True)) if is_plain(one)
    }
    found = {}
    for path, module in model.named_modules():
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        # Weight norm and pruning make `weight` anew from `weight_v` or `weight_orig`.
        remade = {name.rpartition("_")[0] for name, _ in module.named_parameters(recurse=False)}
        for table in () if is_scripted else (vars(module), module._buffers):
            for name in table.keys() - _TORCHS_OWN - remade:
                if any(memory_id(one) not in saved for one in _numbers(table[name])):
                    found[join(path, name)] = table, name
    return dict(sorted(found.items()))


def _values(places: Mapping[str, _Place]) -> dict[str, Any]:
    return {path: table[name] for path, (table, name) in places.items()}


def _numbers(value: Any, depth: int = _DEPTH) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield from [value] * (is_plain(value) or value.is_meta)
    elif isinstance(value, np.ndarray):
        yield from [torch.tensor(value.astype(complex))] if value.dtype.kind in "biufc" else ()
    elif isinstance(value, nn.Module):
        yield from (one for one in value.parameters() if not nn.parameter.is_lazy(one))
    elif isinstance(value, list) and value[2:] and all(isinstance(one, Real) for one in value):
        yield torch.tensor(list(map(float, value)), dtype=torch.float64)
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers(item, depth - 1)


def _built_otherwise(
    spec: Spec, seed: int, model: nn.Module, places: Mapping[str, _Place]
) -> dict[str, Any]:
    """The values that another process would have instead. A hollow model clears most of them."""

    def differing(prepare: Callable[[nn.Module], Any]) -> dict[str, Any]:
        reseed(seed, "another model", cuda=torch.cuda.is_initialized())
        prepare(twin := build_model(spec))
        ours, theirs = _values(places), _values(_unsaved(twin))
        return {p: theirs[p] for p in ours if p in theirs and not _are_equal(ours[p], theirs[p])}

    with may_fail(), parameters_on_meta():
        if not differing(lambda twin: None):
            return {}
    with may_fail():  # loading code may set them
        return differing(lambda twin: load_state(twin, model.state_dict()))
    return {}


def _are_equal(a: Any, b: Any) -> bool:
    ours, theirs = list(_numbers(a)), list(_numbers(b))
    return len(ours) == len(theirs) and all(
        not other.is_meta and same_values(one.to(HOST), other.to(HOST, one.dtype))
        for one, other in zip(ours, theirs, strict=True)
    )


def _moves(outputs: Outputs, runner: Runner, batch: Any, place: _Place, value: Any) -> bool:
    table, name = place
    device = next(_numbers(table[name])).device
    with contextlib.ExitStack() as undo, may_fail():
        undo.callback(table.__setitem__, name, table[name])
        table[name] = mapped(value, lambda tensor: tensor.to(device))
        with prepared(runner):
            other = outputs_of(runner.run(batch))
        return bool(further_than(_NOTICED, other, outputs, gaps_of(other, outputs)))
    return False
