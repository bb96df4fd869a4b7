"""Naming what we do not read, with a next step for each."""

import re
from collections.abc import Collection

from ckpttool._base.errors import FETCH_AGAIN, CheckpointError, truncated, unsupported
from ckpttool._tensor.tree import Instance, walk

_ORIGINAL = "use the PyTorch checkpoint that it was made from"
_PORT = "load it in its own framework, and save the arrays with safetensors"


def _unpack(command: str) -> str:
    return f"unpack it with `{command}`, and pass the checkpoint inside"


_SIGNATURES = (
    (rb"GGUF", "a GGUF file", f"{_ORIGINAL}, or open it with transformers' gguf_file="),
    (rb"\x89HDF", "an HDF5 file, as Keras writes", _PORT),
    (rb"\x93NUMPY", "a NumPy array", "wrap it with torch.from_numpy, and save a dict of tensors"),
    (rb"\x1f\x8b", "a gzip file inside a checkpoint", _unpack("gunzip")),
    (rb"PK\x03\x04", "a ZIP archive inside a checkpoint", _unpack("unzip")),
    (rb"BZh[1-9]", "a bzip2 archive", _unpack("bunzip2")),
    (rb"\xfd7zXZ", "an xz archive", _unpack("unxz")),
    (rb"\x28\xb5\x2f\xfd", "a zstd archive", _unpack("unzstd")),
    (rb"7z\xbc\xaf", "a 7-Zip archive", _unpack("7z x")),
    (rb"Rar!", "a RAR archive", _unpack("unrar x")),
    (rb"PK\x05\x06", "an empty ZIP archive", FETCH_AGAIN),
    (rb"....TFL3", "a TensorFlow Lite model", _ORIGINAL),
    (rb"[\x03\x04]\0\0\0\x01\0\0\0", "a Lua Torch7 file", "convert it with the torchfile package"),
    # A protobuf that opens with a small ir_version, then another of ModelProto's fields.
    (rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", "an ONNX model", _ORIGINAL),
    # A msgpack map whose first key is a short word.
    (rb"[\x81-\x8f][\xa1-\xbf]\w+[\x80-\x8f\xc7-\xc9\xde]", "a Flax (msgpack) checkpoint", _PORT),
)

_EXPORT = "a torch.export archive", "save torch.export.load(path).state_dict"
PACKAGE = "a torch.package archive", "import its model, and save the state_dict()"
_ZIP_MEMBERS = (
    ("archive_format", *_EXPORT),
    ("serialized_exported_program.json", *_EXPORT),
    ("extern_modules", *PACKAGE),
    ("model.weights.h5", "a Keras model", _PORT),
    ("model.json", "TorchScript from before torch 1.3", "save its state_dict() with that torch"),
)


def refusal(head: bytes, name: str) -> CheckpointError:
    """The error for a file that no loader recognised."""
    if b"PK\x03\x04".startswith(head):
        return truncated(name, "it ends inside its first header")
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return CheckpointError(
            f"{name} is a Git LFS pointer, not the checkpoint that it stands for",
            code="lfs-pointer",
            hint="run `git lfs pull` in its repository",
        )
    if re.match(rb"<(!doctype|html|head|body|\?xml|!--|meta|script|title)", text):
        return CheckpointError(
            f"{name} is a web page (HTML or XML), not a checkpoint",
            code="web-page",
            hint=_raw_link(name),
        )
    for signature, what, hint in _SIGNATURES:
        if re.match(signature, head, re.DOTALL):
            return unsupported(name, f"{what}, which ckpttool does not read", hint)
    if not any(head):
        what = "starts with nothing but zeros, as an unfinished download does"
    elif all(32 <= byte < 127 or byte in b"\t\r\n" for byte in head):
        what = f"is text, not a checkpoint: it starts {head[:40].decode()!r}"
    else:
        what = f"is in no format that ckpttool knows: it starts {head[:8].hex(' ')}"
    hint = "check that this is the file that torch.save or safetensors wrote, and that it is whole"
    return CheckpointError(f"{name} {what}", code="unknown-format", hint=hint)


def _raw_link(page: str) -> str:
    if site := re.match(r"https://(huggingface\.co|github\.com)/.*/blob/", page):
        return "use " + page.replace("/blob/", "/raw/" if "git" in site[1] else "/resolve/", 1)
    return "take it from its raw link, logged in if the site needs that"


def zip_refusal(paths: Collection[str], name: str) -> CheckpointError | None:
    """The error for a ZIP that is another tool's own format."""
    names = {path.rpartition("/")[2] for path in paths if path.count("/") < 3}
    for member, what, hint in _ZIP_MEMBERS:
        is_ours = member == "model.json" and not any("/code/" in path for path in paths)
        if member in names and not is_ours:
            return unsupported(name, f"{what}, which ckpttool does not read", hint)
    return None


def refuse_other_pickles(root: object, name: str) -> None:
    """Raise if a plain pickle comes from Flax or JAX."""
    for value in walk(root):
        if isinstance(value, Instance) and value.class_name.startswith(
            ("flax.", "jax.", "jaxlib.")
        ):
            raise unsupported(name, "a Flax or JAX pickle, which ckpttool does not read", _PORT)
