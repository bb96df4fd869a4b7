"""A gzip file, which is read as whatever it holds."""

from collections.abc import Iterator

from zlib_ng import gzip_ng, zlib_ng

from ckpttool._base.errors import damaged, truncated
from ckpttool._base.notes import Note
from ckpttool._base.text import byte_size
from ckpttool._io import accounting
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.inflation import Allowance, AsFile, Unpacked, allowance_for
from ckpttool._io.registry import Format, Source
from ckpttool._tensor.blocks.scratch import Scratch
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.storage import BLOCK, Storage


def _read(source: Source) -> Checkpoint:
    copy, allowance = Scratch(f"inflate {source.name}"), allowance_for(source.data)
    with expecting([source.data]):  # deflate allows no random access
        copy.append(_inflated(source.data, source.name, allowance))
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


def _inflated(source: Storage, name: str, allowance: Allowance) -> Iterator[bytes]:
    """The file's contents, in blocks that count against the limit on inflation."""
    try:
        with gzip_ng.open(AsFile(source)) as file:  # type: ignore[no-untyped-call]
            while block := file.read(BLOCK):
                allowance.spend(name, len(block))
                yield block
    except EOFError:
        evidence = f"its gzip stream ends early, after {byte_size(source.nbytes)}"
        raise truncated(name, evidence) from None
    except (gzip_ng.BadGzipFile, zlib_ng.error, OverflowError):  # type: ignore[misc]
        raise damaged(name, "it cannot be inflated, or fails its CRC check") from None


FORMAT = Format("gzip", "gzip", lambda s: s.may_be_archive and s.head[:2] == b"\x1f\x8b", _read)
