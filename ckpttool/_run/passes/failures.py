"""Telling a model's own exception from one after which nothing more can run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, option, phrase
from ckpttool._base.text import listed, shape_text
from ckpttool._run.inputs.batches import tensors_in
from ckpttool._run.job import Device, Job
from ckpttool._torch.recording import bare_name, is_plain
from ckpttool._torch.usercode import specs
from ckpttool._torch.usercode.specs import raising_line

# The CPU's allocator, and CUDA's libraries outside torch's allocator, raise a plain RuntimeError.
_FULL = (
    "DefaultCPUAllocator", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED",
    "_ALLOCATION_FAILED", "CUFFT_ALLOC_FAILED", "CUDA driver error: out of memory",
)  # fmt: skip
# After these, every later call on the device fails too.
_BROKEN = (
    "device-side assert", "an illegal memory access", "an illegal instruction",
    "misaligned address", "unspecified launch failure", "uncorrectable ECC",
    "_STATUS_EXECUTION_FAILED", "_STATUS_NOT_INITIALIZED", "_STATUS_INTERNAL_ERROR",
)  # fmt: skip


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or _says(error, _FULL)


def is_fatal(error: BaseException) -> bool:
    """Whether the device is full or broken, which is no verdict on a model or on its weights."""
    return is_out_of_memory(error) or _says(error, _BROKEN)


def _says(error: BaseException, signs: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def raise_unless_the_models_fault(error: BaseException) -> None:
    """A malformed batch stops the run, as a fatal error does."""
    if isinstance(error, CheckpointError) or is_fatal(error):
        raise error


@contextlib.contextmanager
def may_fail() -> Iterator[None]:
    """Ignore a model's exception on an input or on weights that we made up."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if is_fatal(error):
            raise


@contextlib.contextmanager
def explaining_failures(job: Job, device: Device) -> Iterator[None]:
    """Turn a fatal error, or an exception from the user's model, into an error that says so."""
    try:
        yield
    except Exception as error:
        causes = [cause for cause in (error, error.__cause__) if cause is not None]
        if fatal := next(filter(is_fatal, causes), None):
            raise _of_the_device(device, fatal) from None
        if isinstance(error, CheckpointError) or not raising_line(error):
            raise
        with specs.blamed(job.model):  # its train() or state_dict(), say
            raise


def _of_the_device(device: Device, error: BaseException) -> CheckpointError:
    if is_out_of_memory(error):
        return CheckpointError(
            f"{device.label} ran out of memory: {specs.describe(error)}",
            code="out-of-memory",
            hint="use smaller batches, fewer workers on that device, or one with more free memory",
        )
    return CheckpointError(
        f"{device.label} failed, and can run nothing more: {specs.describe(error)}",
        code="device-failed",
        hint=phrase(
            "an index past a table's end does that; {} would name the layer",
            option("device", "cpu"),
        ),
    )


def input_hint(batch: Any) -> Words:
    """Return the hint for a model that raised on this batch."""
    tensors = filter(is_plain, tensors_in(batch))
    given = [f"{bare_name(tensor.dtype)} {shape_text(tensor.shape)}" for tensor in tensors]
    return phrase(
        "the batch held {}; {input_dtype} sets a random input's dtype, {input_shape} may be "
        "repeated with names, as in input_ids=2,16:int64, {forward} says how to call the model, "
        "and {data} gives real input",
        listed(given, 3) or "no tensor",
    )
