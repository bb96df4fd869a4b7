"""The name of an output that the user has not named."""

import contextlib
import os

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import phrase
from ckpttool._base.urls import is_url
from ckpttool._io import registry
from ckpttool._io.file_set import FileSet
from ckpttool._io.local import LocalPath
from ckpttool._io.output import NOT_WRITTEN, SCRIPTED

_ARCHIVES = (".zip", ".tar", ".tgz", ".nemo")
_FILES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".pkl", ".th", ".npz", ".gz", *_ARCHIVES)


def default_path(source: str, tag: str) -> str:
    """`swa.pth` becomes `swa.<tag>.pth`: beside it, or for a URL in the working folder."""
    if names_a_folder(source):
        what = "may be a folder" if is_url(source) else "is a folder"
        raise bad_argument(
            f"{source} {what} or its index", phrase("name the output file with {output}")
        )
    stem, suffix = _stem_and_suffix(source)
    return f"{stem}.{tag}{suffix}"


def kept_name(source: str) -> str:
    """Its own name, as far as that is true of what is written. A folder's ends in a slash."""
    if names_a_folder(source):
        name = _last_name(source) if is_url(source) else os.path.basename(os.path.abspath(source))
        if name.endswith((".json", ".metadata")):
            raise bad_argument(f"{source} is a folder's index", "pass the folder")
        return f"{name}/"
    return os.path.basename("".join(_stem_and_suffix(source)))


def names_a_folder(source: str) -> bool:
    if is_url(source):
        return not _last_name(source).lower().endswith(_FILES)
    return os.path.isdir(source) or source.endswith((".json", ".metadata"))


def _last_name(url: str) -> str:
    from urllib.parse import unquote  # slow to import

    path = url.partition("?")[0].rstrip("/")
    path = unquote(path.partition("#")[0]) if url.lower().startswith("http") else path
    return path.replace("\\", "/").rpartition("/")[2].replace("\0", "").lstrip(".")


def _stem_and_suffix(source: str) -> tuple[str, str]:
    """`.pth.tar` counts as one suffix, and an archive's gives way to torch's."""
    name = _last_name(source) if is_url(source) else source
    is_zipped = name.lower().endswith(".gz")
    stem, suffix = os.path.splitext(name[:-3] if is_zipped else name)
    inner_stem, inner = os.path.splitext(stem)
    if suffix == ".tar" and inner in (".pth", ".pt", ".ckpt"):
        return inner_stem, inner + suffix
    if inner.lower() in SCRIPTED[:2]:  # yolo.torchscript.pt
        stem = inner_stem
    if suffix.lower() in _ARCHIVES and (is_zipped or is_url(source) or _is_archive(source)):
        return (inner_stem if inner in _FILES else stem), ".pth"
    return stem, ".pth" if suffix.lower() in NOT_WRITTEN or (is_zipped and not suffix) else suffix


def _is_archive(path: str) -> bool:
    """`torch.save` may have been given such a name too."""
    with contextlib.suppress(CheckpointError, OSError), contextlib.closing(FileSet()) as files:
        source = registry.Source.at(LocalPath(path), files)
        return registry.format_of(source) in ("zip", "tar", "gzip")
    return False
