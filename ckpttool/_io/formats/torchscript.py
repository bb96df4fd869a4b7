"""Reading the parameters and buffers of a TorchScript archive."""

import re
from collections.abc import Callable
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import damaged, unsupported
from ckpttool._base.keys import join
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.formats import torch_zip
from ckpttool._io.registry import Format, Source
from ckpttool._io.zip.reader import Entries
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.tree import Global, Instance, Ordered

# Only the archive's source text says which attributes are parameters or buffers.
_MODULE_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(  __buffers__ = \[.*\]\n)?"
    r"((?:  (?!def ).*\n)*)",
    re.M,
)
# Until torch 1.5 there was no list of buffers: they were the other attributes of this type.
_TENSOR_ATTRIBUTE = re.compile(r'^  (?:(\w+) :|__annotations__\["(.*)"\] =) Tensor$', re.M)
_QUOTED = re.compile(r'"([^"]*)"')


def _sniff(source: Source) -> bool:
    return source.entries is not None and torch_zip.is_torchscript(source.entries)


def _read(source: Source) -> Checkpoint:
    assert source.entries
    archive, folder = source.entries, torch_zip.only_folder(source.entries)
    checkpoint = torch_zip.read_folder(archive, folder, _ScriptBuilder(archive, folder))
    flattener = _Flattener(archive, folder)
    if flattener.saved_names(checkpoint.root) is None:
        raise damaged(archive.name, "its top object is no TorchScript module")
    flattener.add(checkpoint.root, "", 0)
    if not flattener.state and any(
        path.startswith(f"{folder}constants/") for path in archive.entries
    ):
        what = "a frozen TorchScript model, whose weights have lost their names"
        raise unsupported(archive.name, what, "save the model without torch.jit.freeze")
    if flattener.packed:
        message = (
            f"packed quantized weights are left out, as in state_dict(): {listed(flattener.packed)}"
        )
        checkpoint.notes.append(Note("packed-weights", message))
    checkpoint.format, checkpoint.root = "torchscript", flattener.state
    checkpoint.blockers = ["the TorchScript format"]
    return checkpoint


def _tensor_names(parameters: str, buffers: str, attributes: str) -> list[str]:
    names = _QUOTED.findall(parameters + buffers)
    if not buffers:
        names += map("".join, _TENSOR_ATTRIBUTE.findall(attributes))
    return list(dict.fromkeys(names))


class _ScriptBuilder(torch_zip.ZipBuilder):
    def maker_of(self, name: str) -> Callable[..., Any] | None:
        if name.startswith("torch.jit._pickle."):  # these only tag a list or dict with its type
            return lambda value, *_: value
        return super().maker_of(name)


class _Flattener:
    def __init__(self, archive: Entries, folder: str) -> None:
        self.state = Ordered()
        self.packed: list[str] = []
        self._archive = archive
        self._folder = folder
        self._sources: dict[str, dict[str, list[str]]] = {}
        self._visits = 0

    def saved_names(self, value: Any) -> list[str] | None:
        """A module's parameters, then its buffers; None for anything else."""
        if not isinstance(value, Instance) or not isinstance(value.maker, Global):
            return None
        path = f"{self._folder}code/{value.maker.module.replace('.', '/')}.py"
        if path not in self._sources and path in self._archive.entries:
            source = self._archive.open_document(path).read_all().decode(errors="replace")
            self._sources[path] = {
                name: _tensor_names(*lists) for name, *lists in _MODULE_CLASS.findall(source)
            }
        return self._sources.get(path, {}).get(value.maker.name)

    def add(self, module: Instance, path: str, depth: int) -> None:
        attributes, names = module.attributes, self.saved_names(module) or ()
        self._visits += 1 + (len(attributes) + len(names)) // 8 + len(path) // 256
        limits.check_nesting(self._archive.name, depth)
        limits.check_tensor_count(self._archive.name, self._visits)
        if not isinstance(module.state, dict):  # it has its own __getstate__
            self.packed.append(path)
        for name in names:
            if isinstance(attributes.get(name), AnyTensor):
                self.state[join(path, name)] = attributes[name]
        for name, child in attributes.items():
            if not isinstance(name, str) or not isinstance(child, Instance):
                continue
            if self.saved_names(child) is not None:
                self.add(child, join(path, name), depth + 1)
            elif ".classes.quantized." in child.class_name:
                self.packed.append(join(path, name))


FORMAT = Format("torchscript", "TorchScript", _sniff, _read)
