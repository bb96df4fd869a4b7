"""Writing a tree as `torch.save` would."""

from typing import Any

from ckpttool._base.progress import Progress
from ckpttool._io.atomic import Sink
from ckpttool._io.pickle import weights_only
from ckpttool._io.pickle.writer import PickleWriter
from ckpttool._io.zip.writer import ZipWriter
from ckpttool._tensor.blocks.streaming import streamed
from ckpttool._tensor.trimming import Trimming


class TorchZip:
    """A tree, pickled and ready to be written."""

    def __init__(self, root: Any, *, faithful: bool = False) -> None:
        writer = PickleWriter(faithful=faithful)
        self._pickle = writer.dump(root)
        if trimming := Trimming(writer.tensors):
            writer = PickleWriter(faithful=faithful, trimming=trimming)
            self._pickle = writer.dump(root)
        self._storages = writer.storages
        self.nbytes = sum(storage.nbytes for storage in writer.storages)
        self.blockers = weights_only.blockers(writer.globals) + sorted(writer.oddities)

    def write(self, sink: Sink, progress: Progress) -> None:
        # There is no `.format_version` entry: with one, torch may compute offsets rather than
        # read them, and a re-zipped copy would then load wrong values in silence.
        archive = ZipWriter(sink)
        archive.add("data.pkl", len(self._pickle), [self._pickle])
        archive.add("byteorder", 6, [b"little"])
        with streamed(self._storages, progress) as storages:
            for key, (storage, blocks) in enumerate(storages):
                archive.add(f"data/{key}", storage.nbytes, blocks, storage.crc)
        archive.add("version", 2, [b"3\n"])
        archive.finish()
