"""The graph in a Keras config. It is read as data: no class is looked up, and nothing is run."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckpttool._base import limits
from ckpttool._fit.foreign.layered.layouts import GraphNode

_MOST_LAYERS = 5000  # of one model; a larger graph would be slow to search
_DEEPEST = 16  # models within models


class ListedLayer(NamedTuple):
    name: str
    group: str  # as Keras 3 stores it: by its class, and by how many of those come before it
    node: GraphNode
    inner: list["ListedLayer"]  # if it is a model itself


def listed_layers(config: Mapping[str, Any] | None) -> list[ListedLayer]:
    """The model's layers. There are none for a subclass, whose graph only its code knows."""
    found = _layers(config or {}, [], 0)
    for node in every_node(found):
        for source in node.inputs:
            source.users.append(node)
    return found


def every_node(layers: list[ListedLayer]) -> Iterator[GraphNode]:
    for layer in layers:
        yield layer.node
        yield from every_node(layer.inner)


def _layers(model: Mapping[str, Any], inputs: list[GraphNode], depth: int) -> list[ListedLayer]:
    entries = model.get("config")  # the first versions have a Sequential's list right there
    entries = entries.get("layers") if isinstance(entries, dict) else entries
    if not isinstance(entries, list) or len(entries) > _MOST_LAYERS or depth > _DEEPEST:
        return []
    entries = [one for one in entries if isinstance(one, dict)]
    nodes = {_name(entry): _node(entry) for entry in entries}
    has_edges = any("inbound_nodes" in entry for entry in entries)
    found: list[ListedLayer] = []
    counts = Counter[str]()
    for entry in entries:
        node, kind = nodes[_name(entry)], snake_case(str(entry.get("class_name")))
        if has_edges:
            names = dict.fromkeys(_callers(entry.get("inbound_nodes"), 0))
            node.inputs = [nodes[name] for name in names if name in nodes] or inputs
        else:
            node.inputs = [found[-1].node] if found else inputs
        if inner := _layers(entry, node.inputs, depth + 1):
            used = {one for layer in inner for one in layer.node.inputs}
            node.inputs = [layer.node for layer in inner if layer.node not in used]
        group = f"{kind}_{counts[kind]}" if counts[kind] else kind
        counts[kind] += 1
        found.append(ListedLayer(_name(entry), group, node, inner))
    return found


def _settings(entry: Any) -> dict[str, Any]:
    settings = entry.get("config") if isinstance(entry, dict) else None
    return settings if isinstance(settings, dict) else {}


def _name(entry: Mapping[str, Any]) -> str:
    return str(entry.get("name") or _settings(entry).get("name"))


def _node(entry: Mapping[str, Any]) -> GraphNode:
    """A wrapper, such as `Bidirectional`, counts as the layer inside it."""
    kind, settings = str(entry.get("class_name")), _settings(entry)
    if kind in ("TimeDistributed", "Bidirectional", "RNN"):
        inner = settings.get("layer") or settings.get("cell")
        if _settings(inner) and isinstance(inner, dict) and "layers" not in _settings(inner):
            kind = str(inner.get("class_name")).removesuffix("Cell")
            settings = {**settings, **_settings(inner)}
    return GraphNode(kind, settings)


def _callers(value: Any, depth: int) -> Iterator[str]:
    """The names in each `[name, node, tensor]`, which all versions use, at any depth."""
    if isinstance(value, list) and [type(one) for one in value[:3]] == [str, int, int]:
        yield value[0]
    if isinstance(value, (list, dict)) and depth < limits.NESTING:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _callers(item, depth + 1)


def snake_case(kind: str) -> str:
    """A class's name as Keras spells it in names: `Conv2DTranspose` is `conv2d_transpose`."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", kind[:200]).lower()
