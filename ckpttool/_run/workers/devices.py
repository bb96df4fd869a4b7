"""Choosing devices without opening a CUDA context on any. This module imports no torch."""

import contextlib
import ctypes
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import Words, option, phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import byte_size, counted
from ckpttool._base.values import working_folder
from ckpttool._run.job import CPU, Device
from ckpttool._run.workers import cuda_driver

_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
)
_THE_CPU = option("device", "cpu")
_SURVEY_SECONDS = 120  # a driver without persistence mode takes seconds for each card


class FoundGpus(NamedTuple):
    gpus: Sequence[Device]  # in CUDA's order, within CUDA_VISIBLE_DEVICES
    why_none: str = ""


class ChosenDevices(NamedTuple):
    devices: Sequence[Device]  # one for each worker
    notes: Sequence[Note] = ()


def choose(device: str, gpus: int | None) -> ChosenDevices:
    """The devices for `--device` or `--gpus`."""
    if gpus is None and device not in ("auto", "all"):
        return ChosenDevices(_named(device))
    found = survey()
    if gpus is None and device == "auto" and not found.gpus:
        return _cpu_instead(found)
    if len(found.gpus) < (gpus or 1):
        raise _absent(option("gpus", str(gpus)) if gpus else option("device", "all"), found)
    if device == "all" or len(found.gpus) == (gpus or 1):
        return ChosenDevices(found.gpus)
    free = free_memory(found.gpus)
    freest = sorted(found.gpus, key=lambda gpu: -free[gpu])[: gpus or 1]
    chosen = [gpu for gpu in found.gpus if gpu in freest]
    text = ", ".join(f"{gpu.label} ({byte_size(free[gpu])})" for gpu in chosen)
    return ChosenDevices(chosen, [Note("device-chosen", f"chose by free memory: {text}")])


def choose_for_rank(
    device: str, gpus: int | None, local_rank: int, local_size: int
) -> ChosenDevices:
    """The one device of a process that torchrun started."""
    if gpus is not None:
        # Each rank would read the free memory at another moment, and two might take one card.
        raise bad_argument(
            phrase("{gpus} cannot be used under torchrun, which has already started the workers"),
            phrase(
                "set --nproc-per-node, and name the cards with {device} if they are not the first"
            ),
        )
    if device in ("auto", "all"):
        found = survey()
        if device == "auto" and not found.gpus:
            return _cpu_instead(found)
        if len(found.gpus) < local_size:
            raise _absent(f"a GPU for each of {counted(local_size, 'process', 'processes')}", found)
        return ChosenDevices([found.gpus[local_rank]])
    named = _named(device)
    if len(named) not in (1, local_size):
        raise bad_argument(
            phrase(
                "{device} names {} devices, but torchrun started {} on this machine",
                len(named),
                counted(local_size, "process", "processes"),
            ),
            "name one device for each, or one for all",
        )
    return ChosenDevices([named[local_rank % len(named)]])


def _named(text: str) -> list[Device]:
    words = [word.strip().lower() for word in text.split(",")]
    words = [f"cuda:{word}" if word.isdigit() else word for word in words]
    for word in words:
        if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", word):
            raise bad_argument(
                phrase("{device} cannot use {}", repr(word)),
                "give auto, all, or a list of cpu and cuda:N, such as cuda:5,cuda:6",
            )
    found = FoundGpus([]) if set(words) == {"cpu"} else survey()
    known = {"cpu": CPU, **{gpu.label: gpu for gpu in found.gpus}}
    if found.gpus:
        known["cuda"] = found.gpus[0]
    for word in words:
        if word not in known:
            raise _absent(option("device", word), found)
    return [known[word] for word in words]


def survey() -> FoundGpus:
    """List the GPUs from a child process, so that this one never starts CUDA."""
    try:
        ctypes.CDLL(cuda_driver.LIBRARY)
    except OSError:
        return FoundGpus([], "this machine has no NVIDIA driver")
    try:
        done = subprocess.run(
            [sys.executable, "-c", _BOOT, cuda_driver.__file__, *_libraries()],
            capture_output=True,
            text=True,
            timeout=_SURVEY_SECONDS,
            check=True,
        )
        answer = json.loads(done.stdout.splitlines()[-1])
    except (subprocess.SubprocessError, ValueError, IndexError) as error:
        said = str(getattr(error, "stderr", None) or error).strip().splitlines()[-1]
        raise CheckpointError(
            f"could not list the GPUs: {said}",
            code="no-gpu",
            hint=phrase("see whether nvidia-smi works, or use {}", _THE_CPU),
        ) from None
    gpus = [Device(f"cuda:{index}", *card) for index, card in enumerate(answer["cards"])]
    return FoundGpus(gpus, answer["why"])


def _libraries() -> list[str]:
    """Where this process finds modules, without the working directory and its `uuid.py`."""
    here = os.path.realpath(working_folder())
    return [folder for folder in sys.path if folder and os.path.realpath(folder) != here]


def free_memory(gpus: Sequence[Device]) -> dict[Device, int]:
    """Free bytes from NVML. It numbers the cards in its own way, so they are named by UUID."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = {gpu: pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid) for gpu in gpus}
        return {gpu: int(pynvml.nvmlDeviceGetMemoryInfo(handles[gpu]).free) for gpu in gpus}
    except pynvml.NVMLError as error:
        raise CheckpointError(
            f"cannot tell which GPU has the most free memory: NVML says {error}",
            code="no-gpu",
            hint=phrase("name the cards yourself, as in {}", option("device", "cuda:0")),
        ) from None
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _why_none(found: FoundGpus) -> str:
    return f"{found.why_none}{_visibility()}"


def _visibility() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if visible is None else f" (CUDA_VISIBLE_DEVICES={visible!r})"


def _cpu_instead(found: FoundGpus) -> ChosenDevices:
    return ChosenDevices([CPU], [Note("using-cpu", f"ran on the CPU, since {_why_none(found)}")])


def _absent(wanted: Words, found: FoundGpus) -> CheckpointError:
    if not found.gpus:
        evidence, hint = _why_none(found), phrase("use {} to run without a GPU", _THE_CPU)
    else:
        evidence = f"CUDA shows {counted(len(found.gpus), 'GPU')}{_visibility()}"
        labels = ", ".join(gpu.label for gpu in found.gpus)
        hint = phrase("choose among {}, or use {}", labels, option("device", "all"))
    return CheckpointError(
        phrase("cannot provide {}: {}", wanted, evidence), code="no-gpu", hint=hint
    )
