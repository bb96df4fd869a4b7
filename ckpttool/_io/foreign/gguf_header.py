"""A GGUF file's settings and its table of tensors, as the gguf library reads them.

The library's reader maps a local path, trusts every size, and makes arrays for each token of the
vocabulary. So it is given our bytes instead, with their bounds checked, and lists are stepped over.
"""

import struct
from typing import Any, NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, damaged, truncated, unsupported
from ckpttool._base.text import byte_size, clipped
from ckpttool._io.foreign.libraries import library
from ckpttool._tensor.lazy import Shape
from ckpttool._tensor.storage import Storage

_WINDOW = limits.MIB  # of the header, read at once
_LONGEST_SETTING = 1024  # bytes; a chat template or a whole tokenizer is longer
_NEWER = "use the checkpoint that it was made from; or, if the file is new, a newer gguf package"


class GgufEntry(NamedTuple):
    name: str
    kind: str  # such as `F16` or `Q4_K`
    shape: Shape  # in torch's order
    start: int
    nbytes: int


class GgufHeader(NamedTuple):
    settings: dict[str, str]  # the numbers and the short texts
    entries: list[GgufEntry]
    is_big_endian: bool
    end: int  # of the last tensor, with its padding


def read_header(data: Storage, name: str) -> GgufHeader:
    gguf = library("gguf", name)
    import numpy as np

    version = bytes(data.read(0, min(data.nbytes, 8)))[4:]
    number = min(int.from_bytes(version, "little"), int.from_bytes(version, "big"))
    if len(version) == 4 and number not in gguf.READER_SUPPORTED_VERSIONS:
        raise _unknown(name, f"of version {number}")
    kind = type("Reader", (_Bounded, gguf.GGUFReader), {})
    try:
        with np.errstate(over="raise"):
            reader = kind(gguf, data, name)
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise damaged(name, f"its header is wrong ({clipped(str(error), 120)})") from None
    entries = [
        GgufEntry(t.name, t.tensor_type.name, (*t.shape.tolist()[::-1],), t.data_offset, t.n_bytes)
        for t in reader.tensors
    ]
    end = int(reader.data_offset)
    for entry in sorted(entries, key=lambda entry: (entry.start, entry.nbytes)):
        if entry.start < end:
            raise damaged(name, f"{clipped(entry.name, 120)} overlaps another tensor")
        end = entry.start + entry.nbytes
    settings = {}
    for key, field in reader.fields.items():
        value = field.parts[-1]
        if field.types == [gguf.GGUFValueType.STRING]:
            if value.nbytes <= _LONGEST_SETTING:
                settings[key] = value.tobytes().decode(errors="replace")
        elif field.types[0] != gguf.GGUFValueType.ARRAY:
            settings[key] = str(value[0])
    is_big_endian = reader.endianess == gguf.GGUFEndian.BIG
    return GgufHeader(settings, entries, is_big_endian, end + -end % int(reader.alignment))


class _Bounded:
    """The methods of `gguf.GGUFReader` that we replace."""

    byte_order: Any
    gguf_scalar_to_np: Any

    def __init__(self, gguf: Any, data: Storage, name: str) -> None:
        self._gguf, self._storage, self._name = gguf, data, name
        self._window, self._window_start = b"", 0
        self._values, self._is_past_header = 0, False
        self._library: Any = super()
        gguf.GGUFReader.__init__(self, gguf.__file__)  # it must map a file, which `_get` ignores

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        import numpy as np

        dtype = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        offset, count = int(offset), int(count)
        if not self._is_past_header:
            at = self._in_window(offset, count * dtype.itemsize)
            return np.frombuffer(self._window, dtype, count, at).copy()
        if (end := offset + count * dtype.itemsize) > self._storage.nbytes:
            evidence = f"it has {self._storage.nbytes:,} bytes, and a tensor ends at {end:,}"
            raise truncated(self._name, evidence)
        return np.broadcast_to(np.zeros((), dtype), count)  # the library only gives it a shape

    def _in_window(self, offset: int, size: int) -> int:
        """Where in the window these bytes of the header are, once it has been moved to them."""
        if not 0 <= offset - self._window_start <= len(self._window) - size:
            self._check_header_reaches(offset + size)
            size = min(max(size, _WINDOW), self._storage.nbytes - offset)
            self._window, self._window_start = bytes(self._storage.read(offset, size)), offset
        return offset - self._window_start

    def _check_header_reaches(self, end: int) -> None:
        if end > limits.HEADER_BYTES:
            most = byte_size(limits.HEADER_BYTES)
            raise limits.exceeded(self._name, f"its header takes more than {most}")
        if end > self._storage.nbytes:
            size = byte_size(self._storage.nbytes)
            raise truncated(self._name, f"it ends inside its header, after {size}")

    def _push_field(self, field: Any, skip_sum: bool = False) -> Any:
        if field.name == "GGUF.tensor_count":
            limits.check_tensor_count(self._name, field.contents())
        elif field.name == "GGUF.kv_count":
            self._count_values(field.contents())
        return self._library._push_field(field, skip_sum)

    def _count_values(self, count: int) -> None:
        self._values += count
        if self._values > limits.SETTINGS:
            raise limits.exceeded(self._name, f"it has more than {limits.SETTINGS:,} settings")

    def _get_field_parts(self, start: int, raw_type: int) -> Any:
        """Step over a list of numbers or of texts, and leave any other value to the library."""
        types = self._gguf.GGUFValueType
        if raw_type != types.ARRAY:
            return self._library._get_field_parts(start, raw_type)
        item_type, count = int(self._get(start, "u4")[0]), int(self._get(start + 4, "u8")[0])
        if item_type == types.ARRAY:
            self._count_values(count)
            return self._library._get_field_parts(start, raw_type)
        if item_type == types.STRING:
            end = self._after_texts(start + 12, count)
        else:
            end = start + 12 + count * self.gguf_scalar_to_np[types(item_type)]().itemsize
        self._check_header_reaches(end)
        return end - start, [], [], [types.ARRAY]

    def _after_texts(self, offset: int, count: int) -> int:
        self._check_header_reaches(offset + 8 * count)
        is_big_endian = self._get(0, "u8").dtype.str[0] == ">"
        length_at = struct.Struct(">Q" if is_big_endian else "<Q").unpack_from
        while count:
            at, window = self._in_window(offset, 8), self._window
            while count and at + 8 <= len(window):
                at, count = at + 8 + length_at(window, at)[0], count - 1
            offset = self._window_start + at
        return offset

    def _get_tensor_info_field(self, start: int) -> Any:
        field = self._library._get_tensor_info_field(start)
        _, _, rank, _, kind, _ = field.parts
        if rank[0] > limits.DIMENSIONS:
            raise limits.exceeded(self._name, f"a tensor has {rank[0]:,} dimensions")
        if int(kind[0]) not in self._gguf.GGML_QUANT_SIZES:
            raise _unknown(self._name, f"with tensors of type {kind[0]}")
        return field

    def _build_tensors(self, start: int, fields: Any) -> None:
        self._is_past_header = True
        self._library._build_tensors(start, fields)


def _unknown(name: str, what: str) -> CheckpointError:
    return unsupported(name, f"a GGUF file {what}, which the gguf package does not read", _NEWER)
