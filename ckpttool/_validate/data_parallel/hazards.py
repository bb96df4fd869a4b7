"""What each `nn.DataParallel` hazard means, and its remedy. This module imports no torch."""

from collections.abc import Sequence

from ckpttool._base.codes import NOTES
from ckpttool._base.keys import layer_text
from ckpttool._base.notes import Note
from ckpttool._base.text import counted
from ckpttool._validate.results import Check, Hazard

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
