"""Finding, with no GPU, what `nn.DataParallel` would break or lose."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from ckpttool._base.codes import NOTES
from ckpttool._base.hints import Words, phrase
from ckpttool._base.keys import layer_text, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.text import counted
from ckpttool._conventions.names import COMPILED
from ckpttool._run.inputs.batches import HOST, Forward, copied, mapped, tensors_in
from ckpttool._run.passes.failures import raise_unless_the_models_fault
from ckpttool._run.passes.restoring import train_alone
from ckpttool._tensor.lazy import extent
from ckpttool._torch.recording import is_plain, same_values
from ckpttool._torch.usercode.specs import describe
from ckpttool._validate.data_parallel.replica_run import ReplicaRun
from ckpttool._validate.data_parallel.simulation import Places
from ckpttool._validate.results import Check, Hazard

# What each `nn.DataParallel` hazard means, and its remedy. This module imports no torch.

_REMEDIES = {
    "buffer-rebound": (
        "replicas are discarded after each call, and the new tensor with them; "
        "update the buffer in place, with += or copy_"
    ),
    "buffer-diverges": (
        "only the first device's update survives; "
        "update the buffer outside forward, from the whole batch"
    ),
    "fixed-device": ("follow the input instead, with .to(x.device) or device=x.device"),
    "needs-cuda": (
        "DataParallel allows this, but the model cannot run on a CPU; use .to(x.device)"
    ),
    "host-tensor": (
        "make it with device=x.device, or keep it with register_buffer so that it moves"
    ),
    "stale-reference": (
        "replicas follow only registered attributes; use nn.ModuleList or nn.ParameterList, "
        "and make helper objects and bound methods inside forward"
    ),
    "replica-raises": (
        "a replica is a shallow copy whose parameters() is empty; "
        "take the dtype and device from the input or from a named weight"
    ),
    "shared-storage": (
        "they part when the model is moved or cast; to tie them, assign the one Parameter to both"
    ),
    "scalar-output": (
        "DataParallel returns one value for each device; return one for each sample, "
        "and reduce outside the model"
    ),
}


def hazard_note(hazard: Hazard, class_name: str) -> Note:
    module = f"{hazard.module} ({class_name})" if hazard.module else class_name
    source = f" ({hazard.source})" if hazard.source else ""
    return Note(hazard.code, f"{module} {hazard.evidence}{source}", _REMEDIES[hazard.code])


def verdict(hazards: Sequence[Hazard], modes: Sequence[str]) -> Check:
    """The check's outcome, given the modes in which replicas ran to the end."""
    errors = [hazard for hazard in hazards if NOTES[hazard.code][0] == "error"]
    if errors:
        first = errors[0]
        detail = f"{first.code} in {layer_text(first.module)}"
        if len(hazards) > 1:
            detail += f", the first of {len(hazards)} findings"
        return Check("data-parallel", "failed", detail, first.module)
    if not modes:
        return Check("data-parallel", "skipped", "the model could not be run on half a batch")
    found = counted(len(hazards), "warning") if hazards else "no findings"
    return Check("data-parallel", "passed", f"{found} in {' and '.join(modes)} mode")


def probe(
    model: nn.Module, batch: Any, call: Forward, seed: int
) -> tuple[Check, list[Hazard], list[Note]]:
    """Run two replicas on different data, in each mode. The model is not fit for use afterwards."""
    model = _bare(model)
    hazards, modes, notes = list(_shared_storages(model)), [], []
    places = Places()
    for mode in ("training", "eval"):
        if mode == "training":
            train_alone(model)
        else:
            model.eval()
        found, obstacle = _probe_mode(model, batch, call, places, seed)
        hazards += found
        if obstacle:
            message = phrase("{data_parallel} could not probe {} mode: {}", mode, obstacle)
            hint = phrase(
                "give data that the model accepts in that mode, with {forward} if need be"
            )
            notes.append(Note("probe-inconclusive", message, hint))
        else:
            modes.append(mode)
    # A faulty line in a repeated block is one finding.
    distinct: dict[tuple[str, object], Hazard] = {}
    for hazard in hazards:
        distinct.setdefault((hazard.code, hazard.source or hazard), hazard)
    hazards = list(distinct.values())
    kinds = {name: type(module).__name__ for name, module in model.named_modules()}
    found_notes = [hazard_note(hazard, kinds.get(hazard.module, "Module")) for hazard in hazards]
    return verdict(hazards, modes), hazards, [*found_notes, *notes]


def _bare(model: nn.Module) -> nn.Module:
    """The model without its own DataParallel, and with compiled parts put back as they were."""
    while isinstance(model, nn.DataParallel) or COMPILED in model._modules:
        model = next(model.children())
    if not isinstance(model, torch.jit.ScriptModule):
        for name, child in model._modules.items():
            model._modules[name] = None if child is None else _bare(child)
    return model


def _probe_mode(
    model: nn.Module, batch: Any, call: Forward, places: Places, seed: int
) -> tuple[list[Hazard], Words | None]:
    """The hazards, and whatever stopped the probe without being one."""
    try:
        call(_Interceptor(model), copied(batch, HOST))
        return [], phrase(
            "{forward} never calls the model itself, and only that call is replicated"
        )
    except _Called as called:
        halves = _halves(called.args)
    except (Exception, SystemExit) as error:
        raise_unless_the_models_fault(error)
        return [], describe(error)
    runs = [ReplicaRun(model, half, places, seed) for half in halves]
    hazards = [hazard for run in runs for hazard in run.hazards]
    for run, half in zip(runs, halves, strict=True):
        if run.error is not None:
            if ReplicaRun(model, half, places, seed, replicated=False).error is not None:
                return hazards, describe(run.error)  # replication is not to blame
            return [*hazards, run.raised(run.error)], None
    return [*hazards, *_diverging(*runs)], None


class _Called(BaseException):
    """Carries out the positional and keyword arguments that DataParallel would scatter."""


class _Interceptor:
    """Stands in for the model before `--forward`, whose own lines would run outside any replica."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _Called(args, kwargs)

    __call__ = forward


def _halves(inputs: Any) -> list[Any]:
    """Two sets of inputs that differ. A half of one sample would stop BatchNorm from training."""

    def half(which: int) -> Any:
        return mapped(inputs, lambda tensor: tensor.chunk(2)[which] if tensor.ndim else tensor)

    rows = {len(tensor) for tensor in tensors_in(inputs) if tensor.ndim}
    if len(rows) == 1 and min(rows) >= 4:
        return [half(0), half(1)]
    return [inputs, mapped(inputs, lambda t: t * 0.5 + 0.25 if t.is_floating_point() else t)]


def _diverging(first: ReplicaRun, second: ReplicaRun) -> Iterator[Hazard]:
    for key, (_, source) in {**second.updated, **first.updated}.items():
        values = [run.updated[key][0] for run in (first, second) if key in run.updated]
        if len(values) == 1 or not same_values(*values):
            evidence = f"updates its buffer {leaf(key)} differently in each replica"
            yield Hazard(
                code="buffer-diverges", module=parent(key), source=source, evidence=evidence
            )


def _shared_storages(model: nn.Module) -> Iterator[Hazard]:
    """Distinct Parameters that overlap. Slices of one flat buffer, as in cuDNN's RNNs, do not."""
    spans = []
    for name, parameter in model.named_parameters():
        if is_plain(parameter) and parameter.numel():
            size = extent(parameter.shape, parameter.stride()) * parameter.element_size()
            start = parameter.data_ptr()
            spans.append((start, start + size, name))
    spans.sort(key=lambda span: span[0])
    for (_, end, first), (start, _, second) in itertools.pairwise(spans):
        if start < end:
            evidence = f"has a Parameter {leaf(second)} on the same storage as {first}"
            yield Hazard(
                code="shared-storage", module=parent(second), source=None, evidence=evidence
            )
