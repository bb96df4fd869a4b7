"""Writing safetensors, streamed: the library itself needs every tensor in memory at once."""

import json
from collections.abc import Mapping
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError
from ckpttool._base.globs import globs_for
from ckpttool._base.hints import phrase, spelt
from ckpttool._base.options import Option
from ckpttool._base.progress import Progress
from ckpttool._base.text import listed
from ckpttool._io.atomic import Sink
from ckpttool._io.registry import Contents
from ckpttool._tensor.blocks.streaming import streamed
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import describe
from ckpttool._tensor.views import check_expansion, packed


def check_fits(entries: Mapping[str, Any]) -> None:
    """Refuse, by key, whatever the format cannot hold."""
    unfit = [key for key, value in entries.items() if not _fits(key, value)]
    if unfit:
        named = listed([f"{key} ({describe(entries[key])})" for key in unfit[:50]] + unfit[50:])
        excluding = spelt([Option("exclude", (text,)) for text in globs_for(unfit, entries)])
        raise CheckpointError(
            f"safetensors cannot hold {named}",
            code="unsupported-value",
            hint=phrase("write a .pth file, or leave them out with {}", excluding),
        )
    check_expansion(entries.values())


def _fits(key: str, value: Any) -> bool:
    if not isinstance(value, LazyTensor) or not value.dtype.safetensors or key == "__metadata__":
        return False
    is_unicode = key.isascii() or not any("\ud800" <= char <= "\udfff" for char in key)
    return is_unicode and (value.dtype.safetensors != "F4" or bool(value.shape))


class Safetensors:
    """Tensors that are laid out and ready to be written."""

    def __init__(self, contents: Contents) -> None:
        tensors, metadata = contents.entries, contents.header
        check_fits(tensors)
        # The data goes widest dtype first, which keeps every tensor aligned.
        self._storages, starts, self.nbytes = [], {}, 0
        for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
            self._storages.append(packed(tensor))
            starts[key] = self.nbytes
            self.nbytes += tensor.nbytes
        header: dict[str, Any] = {"__metadata__": {**metadata, "format": "pt"}}
        for key, tensor in tensors.items():
            shape = tensor.shape
            if tensor.dtype.safetensors == "F4":  # counted in halves of torch's elements
                shape = (*shape[:-1], 2 * shape[-1])
            offsets = starts[key], starts[key] + tensor.nbytes
            header[key] = {
                "dtype": tensor.dtype.safetensors,
                "shape": shape,
                "data_offsets": offsets,
            }
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode(
            errors="replace"
        )
        self._header = text + b" " * (-len(text) % 8)
        if len(self._header) > limits.HEADER_BYTES:
            raise CheckpointError(
                f"{len(tensors):,} tensors need a larger header than safetensors allows",
                code="unsupported-value",
                hint=phrase("write a .pth file, or shards with convert {max_shard_size}"),
            )

    def write(self, sink: Sink, progress: Progress) -> None:
        sink.write(len(self._header).to_bytes(8, "little") + self._header)
        with streamed(self._storages, progress) as storages:
            for _, blocks in storages:
                for block in blocks:
                    sink.write(block)
