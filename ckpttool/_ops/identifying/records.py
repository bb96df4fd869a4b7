"""What a file says of its model besides the weights: tables of settings, and pickled layers."""

import contextlib
import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckpttool._base.keys import join, leaf
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._tensor.tree import Instance
from ckpttool._weights.finding import parts
from ckpttool._weights.finding.pickled_modules import is_pickled_module, submodules

# Their `eps`, `momentum` and `size` are not the model's.
_NOT_THE_MODELS = re.compile(
    r"(?i)optim|sched|callback|loops|scaler|datamodule|^trainer|loss|criterion|^_modules$|rng|^log"
    r"|teacher|^_metadata$|^_parent$"
)
_MOST_TABLES, _MOST_ITEMS, _MOST_LAYERS, _MOST_DEPTH = 2000, 2000, 5000, 12


def tables_in(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """Each table of plain values, at any depth. Nested values also have dotted names."""
    header = {name: _parsed(text) for name, text in checkpoint.header.items()}
    pending = deque([checkpoint.root, checkpoint.beside.settings_if_sound(), header])
    found, seen = [], set[int]()
    while pending and len(seen) < _MOST_TABLES:
        if id(holder := pending.popleft()) not in seen:
            seen.add(id(holder))
            fields = _fields(holder)
            pending += (one for one in fields.values() if _fields(one))
            found.append(dict(_plain_fields(fields, "", 0)))
    return [table for table in found if table]


def _parsed(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _unboxed(value: Any) -> Any:
    """OmegaConf keeps each value, list and dict in an object."""
    own = value.attributes if isinstance(value, Instance) else {}
    return own.get("_content", own.get("_val", value))


def _fields(value: Any) -> dict[str, Any]:
    value = _unboxed(value)
    own = parts.mapping_of(value) or (value.attributes if isinstance(value, Instance) else {})
    if len(own) > _MOST_ITEMS or parts.training_state(value):
        return {}
    named = ((name, one) for name, one in own.items() if isinstance(name, str))
    is_plain = (bool, int, float, str, tuple).__contains__
    return {k: one for k, one in named if is_plain(type(one)) or not _NOT_THE_MODELS.search(k)}


def _plain_fields(fields: Mapping[str, Any], above: str, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        with contextlib.suppress(TypeError):
            yield join(above, name), _plain(value)
        if depth < 2 and len(inner := _fields(value)) < 200:
            yield from _plain_fields(inner, join(above, name), depth + 1)


def _plain(value: Any, depth: int = 0) -> Any:
    """Raises TypeError unless it is a number, a short string, None, or a short list of those."""
    value = _unboxed(value)
    if type(value) in (list, tuple) and len(value) <= 128 and depth < 2:
        return type(value)(_plain(one, depth + 1) for one in value)
    is_text = type(value) is str and len(value) <= 128
    if is_text or value is None or type(value) in (bool, float):
        return value
    if type(value) is int and abs(value) < 1 << 63:
        return value
    raise TypeError


class PickledLayer(NamedTuple):
    path: str
    kind: str  # its class, with its module
    settings: dict[str, Any]

    @property
    def text(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"{leaf(self.kind)}({settings})"


def layers_of(value: Any) -> list[PickledLayer]:
    """Those of a pickled module, in order. Empty for anything else."""
    found: list[PickledLayer] = []
    pending = [("", value)] if is_pickled_module(value) else []
    while pending and len(found) < _MOST_LAYERS:
        path, module = pending.pop()
        own = {k: v for k, v in _fields(module).items() if k[:1] != "_" and k != "training"}
        found.append(PickledLayer(path, module.class_name, dict(_plain_fields(own, "", 2))))
        if path.count(".") < _MOST_DEPTH:
            pending += reversed([(join(path, k), one) for k, one in submodules(module).items()])
    return found
