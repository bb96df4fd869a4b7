"""What the workers are asked to do, and where each one sits. This module imports no torch."""

from dataclasses import dataclass

from ckpttool._base.spec import InputShape, Spec


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    model: Spec
    data: Spec | None = None
    forward: Spec | None = None
    batches: int | None = None  # the most to read, by all workers together
    batch_size: int | None = None
    inputs: tuple[InputShape, ...] = ()
    min_accuracy: float | None = None
    method: str = "pooled"
    must_update: bool = False  # whether layers that cannot be updated are an error
    agreement: bool = True
    data_parallel: bool = False
    memory: bool = False
    seed: int = 0


@dataclass(frozen=True, slots=True)
class Device:
    """A device under the user's name for it. Inside its worker, every GPU is `cuda:0`."""

    label: str
    uuid: str | None = None  # None is the CPU
    name: str | None = None


CPU = Device("cpu")


@dataclass(frozen=True, slots=True)
class Membership:
    """A worker's place among those that one command started."""

    rank: int
    size: int
    store: str  # the file through which they meet
