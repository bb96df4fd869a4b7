"""Reading GGUF, llama.cpp's format, from one file or from all the files of a split one."""

import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, unsupported
from ckpttool._base.hints import phrase
from ckpttool._base.notes import Note
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.registry import Format, Source
from ckpttool._tensor.dtypes import BY_SAFETENSORS_NAME, DType
from ckpttool._tensor.lazy import Hollow, LazyTensor
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.tree import Ordered
from ckpttool._tensor.views import Slice, numpy_layout

if TYPE_CHECKING:
    from ckpttool._io.foreign.gguf_header import GgufHeader

ARCHITECTURE = "general.architecture"
_SPLIT_NAME = r"(?is)(.*)-\d{5}-of-(\d{5})(\.gguf)"
# These say nothing of the weights, or would be untrue of a file that is written from them.
_NOT_KEPT = ("GGUF.", "tokenizer.", "split.", "quantize.", "general.alignment", "general.file_type",
             "general.quantization_version")  # fmt: skip


@dataclass(eq=False, kw_only=True)
class Blocks(Hollow):
    """A quantized tensor, which has values only once it is dequantized."""

    scheme: str  # such as `Q4_K`
    codes: Storage

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes


def _read(source: Source) -> Checkpoint:
    from ckpttool._io.foreign.gguf_header import read_header

    header = read_header(source.data, source.name)
    source.end = header.end
    checkpoint = Checkpoint(name=source.name, format=FORMAT.name, root=Ordered())
    parts, count = [(header, source.data)], header.settings.get("split.count", "1")
    if count not in ("0", "1"):
        if names := _split_names(source, count):
            assert source.location
            files = [source.files.member(source.location, name) for name in names]
            parts = [(read_header(file, file.name), file) for file in files]
            _check_split([part for part, _ in parts], source.name)
            checkpoint.shards = names
        else:
            message = f"{source.name} is one file of a split GGUF, and the others cannot be found"
            hint = "pass one by its path, with all in one folder, named NAME-00001-of-0000N.gguf"
            checkpoint.notes.append(Note("one-shard", message, hint))
    for part, data in parts:
        checkpoint.root.update(_tensors(part, data, source.name))
        limits.check_tensor_count(source.name, len(checkpoint.root))
    settings = sorted(parts[0][0].settings.items(), key=lambda item: item[0] != ARCHITECTURE)
    checkpoint.header = {key: text for key, text in settings if not key.startswith(_NOT_KEPT)}
    return checkpoint


def _split_names(source: Source, count: str) -> list[str]:
    """The names of all its files, if this one still has the name that it was written under."""
    match = source.location and re.fullmatch(_SPLIT_NAME, source.location.basename)
    if not match or match[2] != count.zfill(5):
        return []
    return [f"{match[1]}-{n + 1:05}-of-{match[2]}{match[3]}" for n in range(int(count))]


def _check_split(parts: list["GgufHeader"], name: str) -> None:
    names = [entry.name for part in parts for entry in part.entries]
    fields = "split.no", "split.count", "split.tensors.count"
    if len(set(names)) < len(names) or any(
        [*map(part.settings.get, fields)] != [str(number), str(len(parts)), str(len(names))]
        for number, part in enumerate(parts)
    ):
        raise CheckpointError(
            f"the {len(parts)} files of {name} do not make up one model",
            code="wrong-shard",
            hint="the folder mixes files from different saves; download or copy it again",
        )


def _tensors(header: "GgufHeader", data: Storage, name: str) -> dict[str, LazyTensor | Blocks]:
    tensors: dict[str, LazyTensor | Blocks] = {}
    remedy = phrase("{dequantize} computes plain weights")
    for key, kind, shape, start, nbytes in header.entries:
        dtype, storage = BY_SAFETENSORS_NAME.get(kind), Slice(data, start, nbytes)
        # The library's writer takes these as plain bytes, and its converter swaps some of them.
        if header.is_big_endian and (dtype is None or kind == "BF16"):
            what = f"a big-endian GGUF file with {kind} tensors, whose byte order it does not show"
            raise unsupported(name, what, "use the little-endian file that it was made from")
        if dtype:
            is_big_endian = header.is_big_endian
            tensors[key] = numpy_layout(
                dtype, shape, storage, is_big_endian=is_big_endian, is_fortran=False
            )
        else:
            tensors[key] = Blocks(
                "quantized", remedy, _dtype_of_codes(kind), shape, code="quantized", scheme=kind,
                codes=storage,
            )  # fmt: skip
    return tensors


@functools.cache
def _dtype_of_codes(scheme: str) -> DType:
    return DType(scheme, 1, "opaque")


FORMAT = Format(
    "gguf",
    "GGUF",
    sniff=lambda source: source.head.startswith(b"GGUF"),
    read=_read,
    keeps_order=False,  # converters and quantizers each have their own
)
