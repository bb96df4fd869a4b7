"""A pipeline's models: each as a set of weights, or all of them as one."""

from collections.abc import Iterator
from typing import Any

from ckpttool._base.keys import join
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._weights.finding import parts
from ckpttool._weights.finding.candidates import Candidate, Path
from ckpttool._weights.state_dict import Metadata, StateDict


def each_of(checkpoint: Checkpoint, steps: Path) -> list[Candidate]:
    """The models of the pipeline at this path. Empty if no pipeline is there."""
    pipeline = _pipeline_at(checkpoint, steps)
    return list(_models(pipeline, steps)) if pipeline else []


def joined(checkpoint: Checkpoint, steps: Path) -> Candidate | None:
    """The pipeline at this path as one set, in which `unet` has `unet.conv_in.weight`."""
    if not (pipeline := _pipeline_at(checkpoint, steps)):
        return None
    entries: dict[str, Any] = {}
    metadata: Metadata = {}
    for model in _models(pipeline, ()):
        name, own = ".".join(model.steps), model.weights
        entries |= {f"{name}.{key}": value for key, value in (own.entries | own.strays).items()}
        metadata |= {join(name, path): entry for path, entry in (own.metadata or {}).items()}
    weights = StateDict(entries=entries, metadata=metadata or None)
    return Candidate(steps=steps, holder=pipeline.root, weights=weights)


def _pipeline_at(checkpoint: Checkpoint, steps: Path) -> Checkpoint | None:
    for step in steps:
        if step not in checkpoint.members:
            return None
        checkpoint = checkpoint.members[step]
    return checkpoint if checkpoint.components else None


def _models(pipeline: Checkpoint, steps: Path) -> Iterator[Candidate]:
    for name, part in pipeline.members.items():
        if part.components:
            yield from _models(part, (*steps, name))
        else:
            weights = parts.as_weights(part.root)
            yield Candidate(steps=(*steps, name), holder=part.root, weights=weights)
