"""Modules that need the version in `_metadata` to load their weights rightly."""

from ckpttool._base.keys import folded, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._conventions import norms
from ckpttool._weights.state_dict import StateDict, saved_version


def versioned_paths(weights: StateDict, exempt: frozenset[str] | None = None) -> list[str]:
    """Modules that would take weights without a version for old ones, and upgrade them wrongly."""
    paths = [
        path for path in weights.metadata or () if (saved_version(weights.metadata, path) or 1) > 1
    ]
    if exempt is not None or not paths:
        return [path for path in paths if path not in (exempt or ())]
    # Without classes, a norm layer is one at version 2 with nothing but a norm layer's vectors.
    others = {parent(path) for path in weights.metadata or () if path} | {
        parent(key)
        for key, value in weights.entries.items()
        if leaf(key) not in norms.TENSORS or len(getattr(value, "shape", None) or ()) > 1
    }
    return [path for path in paths if path in others or saved_version(weights.metadata, path) != 2]


def dropped_version_notes(weights: StateDict) -> list[Note]:
    """For output in a format without `_metadata`."""
    if not (paths := versioned_paths(weights)):
        return []
    message = f"this format drops module versions, so {listed(folded(paths))} may load wrongly"
    return [Note("version-dropped", message, "write a .pth file to keep them")]
