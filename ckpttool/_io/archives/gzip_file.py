"""A gzip file, which is read as whatever it holds."""

from collections.abc import Iterator

from zlib_ng import zlib_ng

from ckpttool._base.errors import damaged, truncated
from ckpttool._base.notes import Note
from ckpttool._base.text import byte_size
from ckpttool._io import accounting
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.inflation import Allowance, Unpacked, allowance_for
from ckpttool._io.registry import Format, Source
from ckpttool._tensor.blocks.scratch import Scratch
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.storage import BLOCK, Storage, spans

_GZIP = 31  # zlib's word for a header, deflate and a CRC
_STEP = 64 << 10  # each call copies the input that it has not used


def _read(source: Source) -> Checkpoint:
    copy, allowance = Scratch(f"inflate {source.name}"), allowance_for(source.data)
    with expecting([source.data]):  # deflate allows no random access
        copy.append(inflated(source.data, source.name, allowance))
    source.data.verify()
    file = Unpacked(source.name, copy, source.data, allowance)
    inner = Source(source.name, file if copy.nbytes else None, beside=source.beside, is_packed=True)
    inner.wanted = source.wanted
    checkpoint = accounting.read(inner)
    checkpoint.inner_format, checkpoint.format = checkpoint.weights_format, "gzip"
    checkpoint.blockers = ["the archive around it"]
    message = f"inflated {source.name} to {byte_size(copy.nbytes)}, in a temporary file"
    checkpoint.notes.insert(0, Note("inflated", message))
    return checkpoint


def inflated(source: Storage, name: str, allowance: Allowance) -> Iterator[bytes]:
    """All of its streams, as `cat a.gz b.gz` and bgzip make several. Zeros may follow each."""
    inflater, is_inside = zlib_ng.decompressobj(_GZIP), False
    try:
        for start, size in spans(source.nbytes, _STEP):
            data, block = bytes(source.read(start, size)), b""
            while (data := data if is_inside else data.lstrip(b"\0")) or len(block) == BLOCK:
                block = inflater.decompress(data, BLOCK)
                allowance.spend(name, len(block))
                yield block
                data, is_inside = inflater.unconsumed_tail, not inflater.eof
                if inflater.eof:
                    data, block = inflater.unused_data, b""
                    inflater = zlib_ng.decompressobj(_GZIP)
    except zlib_ng.error:  # type: ignore[misc]
        raise damaged(name, "it cannot be inflated, or fails its CRC check") from None
    if is_inside:
        raise truncated(name, f"its gzip stream ends early, after {byte_size(source.nbytes)}")


FORMAT = Format("gzip", "gzip", lambda s: s.may_be_archive and s.head[:2] == b"\x1f\x8b", _read)
