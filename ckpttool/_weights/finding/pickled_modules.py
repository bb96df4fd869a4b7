"""Deriving `state_dict()` from a pickled `nn.Module` whose class is nowhere to be found."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from ckpttool._base import limits
from ckpttool._base.errors import damaged
from ckpttool._base.keys import join, leaf
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._conventions.names import AVERAGING_CLASSES, CHILD, COMPILED, TRANSPARENT
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.tree import Instance, name_text, walk
from ckpttool._weights.state_dict import StateDict


def is_pickled_module(value: Any) -> bool:
    if not isinstance(value, Instance):
        return False
    tables = (value.attributes.get(name) for name in ("_parameters", "_modules"))
    return all(isinstance(table, dict) for table in tables) or _compiled_model(value) is not None


def submodules(module: Instance) -> dict[str, Instance]:
    if compiled := _compiled_model(module):
        return {COMPILED: compiled}
    return {name: child for name, child in _table(module, "_modules") if is_pickled_module(child)}


def wrapper_name(module: Instance) -> str | None:
    """The class's name, if it is a wrapper that keeps the model in `module`."""
    name = leaf(module.class_name)
    is_parallel = name.endswith("DataParallel") or "device_ids" in module.attributes
    is_wrapper = is_parallel or name in AVERAGING_CLASSES
    return name if is_wrapper and CHILD in submodules(module) else None


def wrapped_model(module: Instance) -> Instance | None:
    """The model inside any wrapper that has no tensors of its own."""
    inner = submodules(module)
    if len(inner) != 1 or next(_own_tensors(module), None):
        return None
    ((name, child),) = inner.items()
    return child if name in TRANSPARENT or wrapper_name(module) else None


def flatten(module: Instance, name: str) -> tuple[StateDict, list[Note]]:
    """Build the state dict of a pickled `nn.Module` from its attributes, without its code."""
    limits.check_tensor_count(name, _size(module, {}, name, 0))
    entries: dict[str, Any] = {}
    wrappers: dict[str, str | None] = {}
    shaped_by_code: dict[str, bool] = {}  # whether the tensors may differ for that
    scripted: list[str] = []
    pending = [("", module)]
    while pending:
        path, current = pending.pop()
        wrappers[path] = wrapper_name(current)
        entries.update((join(path, key), value) for key, value in _own_tensors(current))
        inner = submodules(current)
        if not inner.keys() & TRANSPARENT and (code := _own_saving_code(current)):
            shaped_by_code[path or "the top module"] = any(map(_may_change_tensors, code))
        scripted += (join(path, part) for part in _scripted_parts(current))
        pending += reversed([(join(path, key), child) for key, child in inner.items()])
    message = "read a pickled module without its code, so extra state and module versions are lost"
    notes = [Note("pickled-module", message)]
    hint = "where its classes exist, load the module and save its state_dict()"
    if doubted := [path for path, matters in shaped_by_code.items() if matters]:
        message = f"state_dict() may differ, as code shapes it in {listed(doubted)}"
        notes.append(Note("shaped-by-code", message, hint))
    elif shaped_by_code:
        message = f"the saving code in {listed([*shaped_by_code])} has no tensors of its own"
        notes.append(Note("shaped-by-code", message, level="info"))
    if scripted:
        message = f"left out the tensors of {listed(scripted)}, which lie inside TorchScript bytes"
        notes.append(Note("scripted-part", message, hint))
    return StateDict(entries=entries, wrappers=wrappers), notes


def _scripted_parts(module: Instance) -> Iterator[str]:
    """The children with tensors that the module saved as TorchScript archives, as e3nn's do."""
    for name, value in module.attributes.items():
        if name in ("_parameters", "_buffers", "_modules"):
            continue
        for part, saved in islice(value.items(), 64) if type(value) is dict else [(name, value)]:
            for item in saved[:4] if type(saved) is tuple else [saved]:
                if isinstance(item, bytes) and item[:2] == b"PK" and _lists_a_tensor(item):
                    yield name_text(part)


def _lists_a_tensor(archive: bytes) -> bool:
    directory = int.from_bytes(archive[-6:-2], "little")  # from the ZIP's end record
    return b"/data/0" in archive[directory : directory + 4096]


def _size(module: Instance, known: dict[int, int | None], name: str, depth: int) -> int:
    """Count the keys before making them: with shared children, a few bytes can mean billions."""
    limits.check_nesting(name, depth)
    if id(module) not in known:
        known[id(module)] = None
        # Everything that a visit looks at counts, names by their length.
        tables = (_table(module, table) for table in ("_parameters", "_buffers", "_modules"))
        own = sum(1 + len(key) // 64 for table in tables for key, _ in table)
        inner = sum(_size(child, known, name, depth + 1) for child in submodules(module).values())
        known[id(module)] = min(own + inner, 2 * limits.TENSORS)
    size = known[id(module)]
    if size is None:
        raise damaged(name, "a pickled module contains itself")
    return size


def _own_tensors(module: Instance) -> Iterator[tuple[str, Any]]:
    transient = module.attributes.get("_non_persistent_buffers_set")
    skipped = transient if isinstance(transient, (set, frozenset)) else ()
    for table in ("_parameters", "_buffers"):
        for key, value in _table(module, table):
            if value is not None and (table == "_parameters" or key not in skipped):
                yield key, value


def _table(module: Instance, name: str) -> Iterator[tuple[str, Any]]:
    table = module.attributes.get(name)
    if isinstance(table, dict):
        yield from ((str(key), value) for key, value in table.items() if isinstance(key, str))


def _compiled_model(value: Instance) -> Instance | None:
    if value.arguments and leaf(value.class_name) == "OptimizedModule":
        inner = value.arguments[0]
        return inner if isinstance(inner, Instance) else None
    return None


def _own_saving_code(module: Instance) -> list[Any]:
    """Its hooks, its children that pickle themselves, and itself if it packs its weights."""
    hooks = module.attributes.get("_state_dict_hooks")
    children = (child for _, child in _table(module, "_modules") if child is not None)
    return [
        *(hooks.values() if isinstance(hooks, dict) else ()),
        *[module] * (".quantized." in module.class_name),
        *(child for child in children if not is_pickled_module(child)),
    ]


def _may_change_tensors(code: Any) -> bool:
    """Whether saving code could change the tensors. Spectral norm's hook only adds a version."""
    name = code.class_name if isinstance(code, Instance) else ""
    if name.startswith("torch.fx."):
        return any(isinstance(value, AnyTensor) for value in walk(code))
    return not name.endswith(".SpectralNormStateDictHook")
