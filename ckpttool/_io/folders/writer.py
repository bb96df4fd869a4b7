"""Writing a folder of safetensors files, with their index and config, whole or not at all."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence

from ckpttool._base import interrupts
from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.progress import Progress
from ckpttool._base.text import listed
from ckpttool._io import atomic, registry
from ckpttool._io.folders import swap
from ckpttool._io.folders.companions import Companions
from ckpttool._io.folders.names import INDEX_SUFFIX, PIPELINE_INDEX, keys_under, prefix_of
from ckpttool._io.folders.old_model import Present, present_in
from ckpttool._io.formats.safetensors import Safetensors, check_fits
from ckpttool._io.guard import Guard
from ckpttool._io.local import LocalPath
from ckpttool._io.location import FileSet
from ckpttool._io.registry import Contents, Source
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import Storage, shared_checks_last, spans
from ckpttool._tensor.tree import same_bytes

_FOR_READERS = r"(?i)(^|/)(readme|licen[cs]e|notice)[^/]*$|\.(md|rst|pdf|png|jpe?g|gif|svg)$"


def check_folder(folder: str, guards: Sequence[Guard], *, force: bool) -> Present:
    """Refuse a folder that must not or cannot be written. Returns what it holds."""
    atomic.check_parent(folder)
    present = _replaceable(folder, guards, force=force)
    swap.check_writable(os.path.realpath(folder))
    return present


def _replaceable(folder: str, guards: Sequence[Guard], *, force: bool) -> Present:
    if not os.path.lexists(folder):
        return Present([], [], [])
    if not os.path.isdir(folder):
        what = "a file" if os.path.exists(folder) else "a link to nothing"
        message = f"{folder} is {what}, but the output is a folder"
        raise CheckpointError(message, code="unwritable", hint="name a folder")
    present, is_work = present_in(folder), atomic.staging_pattern(os.path.realpath(folder))
    present = present._replace(kept=[name for name in present.kept if not is_work.fullmatch(name)])
    if any(present):
        for guard in guards:
            guard.refuse(folder, present.model)
        if os.path.islink(folder):
            raise atomic.behind_a_link(folder)
        if not force:
            raise atomic.exists(folder)
    return present


def _in_the_way(folder: str, names: Sequence[str], why: str) -> CheckpointError:
    hint = phrase("{force} replaces only a model; move that away, or write to another folder")
    message = f"{folder} holds {listed(names)}, {why}"
    return CheckpointError(message, code="output-exists", hint=hint)


class _Weights:
    """One model's safetensors files, with their index.

    The tensors fill shards of `most_bytes` in order; a larger tensor gets a shard of its own. If
    they fit one file and `may_be_whole`, that is `STEM.safetensors`, with no index.
    """

    def __init__(
        self,
        contents: Contents,
        stem: str,
        most_bytes: int = sys.maxsize,
        may_be_whole: bool = True,
    ) -> None:
        groups: list[dict[str, LazyTensor]] = [{}]
        used = 0
        for key, tensor in contents.entries.items():
            if groups[-1] and used + tensor.nbytes > most_bytes:
                groups.append({})
                used = 0
            groups[-1][key] = tensor
            used += tensor.nbytes
        whole, count = (
            f"{stem}.safetensors",
            0 if may_be_whole and len(groups) == 1 else len(groups),
        )
        self.shards = [f"{stem}-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
        self.main = whole + INDEX_SUFFIX * bool(count)  # by which loaders find the weights
        self._groups = dict(zip(self.shards or [whole], groups, strict=True))
        self._files = [Safetensors(contents._replace(entries=group)) for group in groups]
        self.nbytes = sum(file.nbytes for file in self._files)

    def write(self, folder: str, progress: Progress) -> None:
        for name, file in zip(self._groups, self._files, strict=True):
            with atomic.Sink(atomic.with_parent(folder, name)) as sink:
                file.write(sink, progress)
        if self.shards:
            groups = self._groups.items()
            weight_map = {key: os.path.basename(name) for name, keys in groups for key in keys}
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
            with atomic.Sink(os.path.join(folder, self.main)) as sink:
                sink.write(json.dumps(index, indent=2).encode() + b"\n")


def _laid_out(
    contents: Contents, companions: Companions, within: str, most_bytes: int, may_be_whole: bool
) -> Iterator[_Weights]:
    """Give each subfolder the keys that start with its name. The rest are the folder's own."""
    rest = contents.entries
    for path in [*companions.components, *sorted(companions.parts, reverse=True)]:  # inner first
        own, start = keys_under(path, rest), prefix_of(path)
        rest = {key: one for key, one in rest.items() if not key.startswith(start)}
        if own and (inner := companions.components.get(path)):
            part = Contents(own, None, inner.header)
            yield from _laid_out(part, inner, f"{within}{path}/", most_bytes, may_be_whole)
        elif own:
            yield _Weights(Contents(own, None, {}), f"{within}{path}/model")
    if rest or not companions.components:
        sharding = (most_bytes, may_be_whole) if companions.takes_shards else ()
        yield _Weights(contents._replace(entries=rest), within + companions.stem, *sharding)


class Folder:
    """A model's or a pipeline's folder that is laid out and ready to be written."""

    def __init__(
        self, contents: Contents, most_bytes: int, companions: Companions, *, may_be_whole: bool
    ) -> None:
        check_fits(contents.entries)
        self._weights = list(_laid_out(contents, companions, "", most_bytes, may_be_whole))
        self._companions = dict(companions.files)
        self.shards = [name for one in self._weights for name in one.shards]
        self.nbytes = sum(one.nbytes for one in self._weights)

    @property
    def names(self) -> list[str]:
        """The paths of its files. Last comes the one by which loaders find the rest."""
        names = [*self._companions, *self.shards, *(one.main for one in self._weights)]
        return sorted(names, key=lambda name: name == PIPELINE_INDEX)

    def check(self, folder: str, present: Present) -> None:
        """Raise if a file that must be kept would clash with the new model, or hide it."""
        kept, going = set(present.kept), set(present.model)
        taken = [name for name in self.names if name not in going and _is_taken(folder, name)]
        for name in taken:
            if name in self._companions and _may_stay(folder, name, self._companions[name]):
                del self._companions[name]
        if taken := [name for name in self.names if name in taken]:
            raise _in_the_way(folder, taken, "which is not known to be the old model's")
        odd = [name for name in present.settings if name not in self._companions]
        if odd and not present.weights and not swap.was_cut_short(os.path.realpath(folder)):
            raise _in_the_way(folder, odd, "which may belong to these weights or to others")
        if kept:
            with contextlib.closing(FileSet()) as files:
                listing = sorted({*kept, *self.names})
                after = Source(folder, None, LocalPath(folder), files, listing)
                if registry.is_one_checkpoint(after):
                    why = "a trainer's checkpoint that would be read instead of the new weights"
                    raise _in_the_way(folder, present.kept, why)

    def write(self, folder: str, before: Present, progress: Progress, *, force: bool) -> Present:
        """Replace the folder, which held `before`. Returns what it held in the end."""
        with swap.Swap(os.path.realpath(folder)) as work:
            old_weights = _stamps(folder, before.weights)
            work.begin()
            self._build(work.new, progress)
            with work.turn():
                interrupts.finish_regardless()
                present = _replaceable(folder, (), force=force)
                late = sorted(set(present.settings) - set(before.settings))
                # With other weights too, it is another run's model, and the later run wins.
                if late and _stamps(folder, present.weights) == old_weights:
                    raise _in_the_way(folder, late, "which appeared while the weights were written")
                self.check(folder, present)
                for name in self.names:  # a cleaner may have taken some
                    os.lstat(os.path.join(work.new, name))
                work.replace(present, self.names)
                work.clear_killed_runs(is_done=True)
        return present

    def _build(self, new: str, progress: Progress) -> None:
        with shared_checks_last():
            for weights in self._weights:
                weights.write(new, progress)
        for name, data in self._companions.items():
            with atomic.Sink(atomic.with_parent(new, name)) as sink:
                for span in spans(data.nbytes):
                    sink.write(data.read(*span))
            data.verify()
        for inner in {os.path.dirname(name) for name in self.names}:
            atomic.sync_folder(os.path.join(new, inner))


def _is_taken(folder: str, path: str) -> bool:
    """Whether something lies at the path, or a file or a link in the place of a folder above it."""
    above = (os.path.join(folder, path[: match.start()]) for match in re.finditer("/", path))
    is_blocked = any(os.path.islink(one) or os.path.isfile(one) for one in above)
    return is_blocked or os.path.lexists(os.path.join(folder, path))


def _may_stay(folder: str, path: str, new: Storage) -> bool:
    """Whether a kept file serves for the new one: it has the same bytes, or is only for reading."""
    if not os.path.isfile(place := os.path.join(folder, path)):
        return False
    with contextlib.closing(LocalPath(place).open()) as old:
        return bool(re.search(_FOR_READERS, path)) or same_bytes(old, new)


def _stamps(folder: str, names: Sequence[str]) -> set[tuple[int, int]]:
    found = set()
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(os.path.join(folder, name))
            found.add((status.st_ino, status.st_mtime_ns))
    return found
