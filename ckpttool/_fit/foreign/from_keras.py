"""Keras' layers: what kind each is, from the config, the names or the shapes, and its settings."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.keys import leaf, parent
from ckpttool._base.notes import Note
from ckpttool._conventions import norms
from ckpttool._diff.changes import Cause
from ckpttool._fit.foreign.eps import eps_notes
from ckpttool._fit.foreign.keras_graph import ListedLayer, every_node, listed_layers, snake_case
from ckpttool._fit.foreign.keras_names import (
    ROLES,
    class_of,
    numbering,
    path_and_name,
    stem_and_number,
)
from ckpttool._fit.foreign.layered import layouts
from ckpttool._fit.foreign.layered.flattening import Remains
from ckpttool._fit.foreign.layered.layouts import Conversion, ForeignLayer, GraphNode, Tensors
from ckpttool._fit.foreign.layered.remedies import Translation
from ckpttool._fit.target import Target
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.foreign.keras_file import KerasCheckpoint
from ckpttool._io.registry import keeps_order
from ckpttool._tensor.lazy import LazyTensor, without_ones
from ckpttool._weights.plan import Plan
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Unsuited
from ckpttool._weights.transforms.arithmetic import Reordering
from ckpttool._weights.transforms.rearrange import Rearrange

# Keras 2's names of each kind's weights, in the order in which Keras 3 numbers them.
_LEAVES = {
    "separable": ("depthwise_kernel", "pointwise_kernel", "bias"),
    "recurrent": ("kernel", "recurrent_kernel", "bias"),
    "depthwise": ("depthwise_kernel", "bias"),
    "batch_norm": ("gamma", "beta", "moving_mean", "moving_variance"),
    "norm": ("gamma", "beta"),
    "rms_norm": ("scale",),
    "embedding": ("embeddings",),
    "slope": ("alpha",),
    **dict.fromkeys(("dense", "conv", "transposed", "attention"), ("kernel", "bias")),
}
_DEFAULT_EPS = {"batch_norm": 1e-3, "norm": 1e-3, "rms_norm": 1e-6}


def converted(plan: Plan, target: Target) -> Plan:
    """Add nothing. The steps are the remedies of `objections`, which `auto` takes."""
    return plan


def differences(plan: Plan, target: Target) -> list[Note]:
    return eps_notes(_translation(plan.weights, target).norms(), "Keras", plan, target)


def objections(state: StateDict, target: Target) -> list[Cause]:
    return _translation(state, target).causes()


def _translation(state: StateDict, target: Target) -> Translation:
    file = state.origin
    while file and file.turned_to:  # the member of an archive
        file = file.turned_to
    assert file
    is_converted = not isinstance(file, KerasCheckpoint)
    file = file if isinstance(file, KerasCheckpoint) else _as_keras_file(file)
    stored = {key: value for key, value in file.weights.items() if isinstance(value, LazyTensor)}
    listed = listed_layers(file.config)
    remains = _remains(file, listed)._replace(may_be_small=is_converted)
    return Translation("Keras", _layers(file, listed, stored), stored, state, target, remains)


def _as_keras_file(file: Checkpoint) -> KerasCheckpoint:
    """What is left of a Keras file in another format: its keys, and perhaps their order."""
    keys = [str(key) for key, value in file.root.items() if isinstance(value, LazyTensor)]
    return KerasCheckpoint(
        name=file.name,
        format=file.format,
        root=file.root,
        weights={str(key): value for key, value in file.root.items()},
        is_listed=not all(leaf(parent(key)) == "vars" for key in keys),
        is_sorted=keys == sorted(keys) or not keeps_order(file.format),
    )


def _remains(file: KerasCheckpoint, listed: list[ListedLayer]) -> Remains:
    names = [*map(leaf, file.layer_names), *file.layer_names.values()]
    stems = {stem_and_number(name)[0] for name in names}
    stems.update(snake_case(node.kind) for node in every_node(listed))
    return Remains("flatten" in stems, "reshape" in stems)


class _Group(NamedTuple):
    """The tensors that one of Keras' layers holds itself."""

    path: str
    stored: Tensors
    node: GraphNode | None
    is_in_graph: bool
    name: str  # the layer's own, where the file has that

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.node.settings if self.node and self.is_in_graph else {}


def _layers(
    file: KerasCheckpoint, listed: list[ListedLayer], stored: Tensors
) -> list[ForeignLayer]:
    held: dict[str, dict[str, LazyTensor]] = {}
    for key in sorted(stored, key=lambda key: leaf(key) == "bias"):  # a layer's kernel first
        held.setdefault(f".{parent(key)}".removesuffix(".vars")[1:], {})[key] = stored[key]
    layers = list[ForeignLayer]()
    ranks = {top: rank for rank, top in enumerate(dict.fromkeys(p.split(".")[0] for p in held))}
    for path, tensors in held.items():
        group = _group(path, tensors, listed, file)
        for layer in _layers_of(group, file):
            layer.node, layer.is_in_graph = group.node, group.is_in_graph
            layer.rank = (
                ranks[path.split(".")[0]] if file.is_listed and not file.is_sorted else None
            )
            layer.numbering = numbering(path, file)
            is_a_functionals = leaf(parent(path)) == "layers" and not layer.numbering
            if is_a_functionals and not layer.node and class_of(group.name):
                layer.made = stem_and_number(group.name)
            layers.append(layer)
    last = {layer.node: layer for layer in layers if layer.is_in_graph}
    for layer in layers:
        is_norm = any(one.kind == layouts.NORM for one in layer.conversions)
        if is_norm and layer.is_in_graph and layer.node and len(layer.node.inputs) == 1:
            layer.follows = last.get(layer.node.inputs[0])
    return layers


def _group(path: str, tensors: Tensors, listed: list[ListedLayer], file: KerasCheckpoint) -> _Group:
    """Follow the path through the models within models, as far as the config goes."""
    found, rest = None, f"{path}."
    while listed:
        if file.is_listed:  # an inner layer's name may come after those of its models, once more
            names = ((one, re.escape(one.name.replace("/", "."))) for one in listed)
            starts = [r"{}\."] if found is None else [r"(.*\.)?{}\.", r"(.*\.)?{}_[0-9]+\."]
            own = [(one, name) for one, name in names if one.name.partition("/")[0] in rest]
            tries = ((x, start.format(name)) for start in starts for x, name in own)
        else:
            own = [(one, re.escape(one.group)) for one in listed if f".{one.group}." in rest]
            tries = ((one, rf"\w*layer\w*\.{group}\.") for one, group in own)
        matches = ((one, match) for one, pattern in tries if (match := re.match(pattern, rest)))
        if not (first := next(matches, None)):
            break
        found, listed, rest = first[0], first[0].inner, rest[first[1].end() :]
    name = file.layer_names.get(path, "")
    if found and not rest and name not in ("", found.name):
        found = None  # the config is not this file's
    is_own = bool(found and class_of(snake_case(found.node.kind)))
    return _Group(path, tensors, found and found.node, is_own, name)


def _kinds(group: _Group, is_listed: bool) -> Sequence[str]:
    """The kinds that a layer may be. There are several only where shapes alone must tell."""
    shapes = [tensor.shape for tensor in group.stored.values()]
    if group.node and group.is_in_graph:
        return [str(class_of(snake_case(group.node.kind)))]
    if re.fullmatch(ROLES, leaf(group.path)) and len(shapes[0]) == 3:
        is_output = "output" in leaf(group.path)
        if is_output or not shapes[1:] or len(shapes[1]) == 2:
            return ["attention"]
    leaves = set(map(leaf, group.stored))
    kinds = [kind for kind in _LEAVES if kind != "attention"]
    if is_listed:
        kinds = [kind for kind in kinds if leaves <= _known_leaves(kind)]
        kinds = [k for k in kinds if _LEAVES[k][0] in leaves or k == "batch_norm"] or kinds
    is_by_class = not is_listed and leaf(parent(group.path)) == "layers"
    named = class_of(leaf(group.path)) if is_by_class or is_listed else class_of(group.name)
    if named and (named in kinds or named == "other" or not is_listed):
        return [named]
    if leaf(group.path) == "cell":
        return ["recurrent"]
    if is_listed:
        return [kind for kind in kinds if kind != "depthwise" or "kernel" not in leaves]
    if not group.path:  # the model's own variables
        return []
    return [kind for kind in kinds if kind not in ("recurrent", "slope", "rms_norm")]


def _known_leaves(kind: str) -> set[str]:
    return {*_LEAVES[kind], *["kernel"] * (kind == "depthwise")}  # Keras 3's name for it


def _named(group: _Group, kind: str, is_listed: bool) -> dict[str, str] | None:
    """Each key, by Keras 2's name for it. None if the tensors are not those of that kind."""
    names, keys = _LEAVES.get(kind, ()), list(group.stored)
    if any(tensor.dtype.kind != "float" for tensor in group.stored.values()):  # quantized
        return None
    if is_listed:
        found = {names[0] if leaf(key) == "kernel" and names else leaf(key): key for key in keys}
        return found if found.keys() <= set(names) else None
    if [leaf(key) for key in keys] != list(map(str, range(len(keys)))):
        return None
    if "norm" in kind:  # which of them a norm has left out, only its config shows
        lacks = {"gamma": "scale", "beta": "center"}
        names = tuple(one for one in names if group.settings.get(lacks.get(one, ""), True))
        names = names[:1] if group.settings.get("rms_scaling") else names
        if len(keys) != len(names):
            return None
    return dict(zip(names, keys, strict=False)) if len(keys) <= len(names) else None


def _layers_of(group: _Group, file: KerasCheckpoint) -> Iterator[ForeignLayer]:
    kinds, ways = _kinds(group, file.is_listed), dict[str, list[Conversion]]()
    for kind in kinds:
        if keys := _named(group, kind, file.is_listed):
            with contextlib.suppress(Unsuited, KeyError):
                ways[kind] = _conversions(kind, keys, group)
    stated = str(group.settings.get("name", ""))
    path, name = path_and_name(group.path, stated, file, is_attention=kinds == ["attention"])
    ways = {kind: parts for kind, parts in ways.items() if parts}
    if not ways:
        yield from _loose(group, path, name, is_keras_own=len(kinds) == 1)
        return
    kind, parts = next(iter(ways.items()))
    is_custom = bool(group.node and not group.is_in_graph and group.path.count(".") <= 1)
    previous = None
    for number, part in enumerate(parts):
        eps = group.settings.get("epsilon")
        has_eps = type(eps) is float and 0 < eps < 1
        previous = ForeignLayer(
            keys=[key for key in group.stored if _uses(part, key)],
            conversions=[part] if parts[1:] else [one for one, *more in ways.values() if not more],
            path=f"{path}.{number}" if parts[1:] else path,
            name=f"{name}.{('depthwise', 'pointwise')[number]}" if parts[1:] else name,
            follows=previous,
            settings=_settings(kind, group) | ({"eps": eps} if has_eps else {}),
            has_stated_eps=has_eps,
            doubt="only the code of this layer shows the order of its axes" * is_custom,
            obstacle=_obstacle(kind, group, file),
        )
        yield previous


def _uses(conversion: Conversion, key: str) -> bool:
    return key in conversion.keys.values() or any(key in t.sources for t, _ in conversion.work)


def _loose(group: _Group, path: str, name: str, *, is_keras_own: bool) -> Iterator[ForeignLayer]:
    """A layer that is not understood. A custom one's tensors may be a model's bare parameters."""
    if is_keras_own:
        yield ForeignLayer(keys=list(group.stored), path=path)
        return
    for key in group.stored:
        own = "" if leaf(key).isdigit() else leaf(key)
        conversion = Conversion(layouts.PARAMETER, group.stored, **{"": key})
        yield ForeignLayer(
            keys=[key], conversions=[conversion], path=path, name=f"{name}.{own}".strip(".")
        )


def _conversions(kind: str, keys: Mapping[str, str], group: _Group) -> list[Conversion]:
    """A conversion for each torch layer that this one is; none if its shapes rule the kind out."""
    stored, bias = group.stored, keys.get("bias")
    first = keys.get(_LEAVES[kind][0], "")
    if "norm" in kind:
        is_plain = all(len(tensor.shape) == 1 for tensor in stored.values())
        return [layouts.norm(stored, [keys.get(name) for name in _LEAVES[kind]])] * is_plain
    shape = stored[first].shape
    if kind == "recurrent":
        return _recurrent(keys, stored)
    if kind == "embedding":
        return [Conversion(layouts.EMBEDDING, stored, weight=first)] * (len(shape) == 2)
    if kind == "slope":
        turns = [Rearrange.squeezing(shape, shape[-1:])] * (len(shape) > 1)
        is_by_channel = not without_ones(shape[:-1])
        return [Conversion(layouts.SLOPE, stored, weight=first).turn("weight", *turns)][
            :is_by_channel
        ]
    if kind == "attention":
        return [layouts.projection(stored, first, bias, is_output="output" in leaf(group.path))]
    if kind == "separable":
        pointwise = layouts.convolution(stored, keys["pointwise_kernel"], bias, layouts.CONVOLUTION)
        return [layouts.depthwise(stored, first, None), pointwise]
    if kind == "dense":
        found = layouts.linear(stored, first, bias)
    elif kind == "depthwise":
        found = layouts.depthwise(stored, first, bias)
    else:
        own = layouts.TRANSPOSED if kind == "transposed" else layouts.CONVOLUTION
        found = layouts.convolution(stored, first, bias, own)
    outputs = found.shapes["weight"][kind == "transposed"]
    return [found] * (not bias or stored[bias].shape == (outputs,))


def _recurrent(keys: Mapping[str, str], stored: Tensors) -> list[Conversion]:
    found = Conversion(
        layouts.RECURRENT,
        stored,
        weight_ih=keys["kernel"],
        weight_hh=keys["recurrent_kernel"],
        bias_ih=keys.get("bias"),
    )
    found.turn("weight_ih", layouts.TRANSPOSE).turn("weight_hh", layouts.TRANSPOSE)
    rows, hidden = found.shapes["weight_hh"]
    is_gru = rows == 3 * hidden
    if is_gru and found.shapes.get("bias_ih") == (2, rows):
        found.turn("bias_ih", Rearrange("two n -> (two n)")).split("bias_ih", "bias_hh")
    elif found.shapes.get("bias_ih") == (rows,):
        found.fill("bias_hh", rows)
    elif "bias" in keys:  # CuDNN's, whose matrices lie otherwise too
        return []
    reset_first = Reordering(((hidden, 2 * hidden), (0, hidden), (2 * hidden, rows)))
    for name in list(found.keys) if is_gru else ():  # from z, r, n to r, z, n
        found.turn(name, reset_first)
    return [found]


def _settings(kind: str, group: _Group) -> dict[str, Any]:
    """Those that a torch layer has too, under its names."""
    shape, stated = next(iter(group.stored.values())).shape, group.settings
    if kind == "attention":
        return {"num_heads": shape[0 if "output" in leaf(group.path) else 1]}
    if kind == "recurrent":
        return {"nonlinearity": stated.get("activation")}
    if kind not in _DEFAULT_EPS:
        return {}
    groups = shape[0] if stated.get("groups") == -1 else stated.get("groups")
    is_layer_norm = group.node and group.node.kind == "LayerNormalization"
    is_keras_own = group.is_in_graph or class_of(leaf(group.path))
    norm = norms.UNCENTERED if kind == "rms_norm" else is_keras_own and norms.CENTERED
    return {"eps": _DEFAULT_EPS[kind], "num_groups": 1 if is_layer_norm else groups, "norm": norm}


def _obstacle(kind: str, group: _Group, file: KerasCheckpoint) -> str:
    if file.backend == "theano" and kind in ("conv", "transposed", "depthwise", "separable"):
        return "Theano's kernels are flipped; load the file in Keras with TensorFlow, and save it"
    if group.settings.get("rms_scaling"):
        return "with rms_scaling it divides by the standard deviation, which RMSNorm does not"
    if kind != "recurrent":
        return ""
    keys = _named(group, kind, file.is_listed) or {}
    shapes = {name: group.stored[key].shape for name, key in keys.items()}
    (hidden, columns), bias = shapes["recurrent_kernel"], shapes.get("bias")
    if columns == hidden:
        return ""
    is_old = bool(re.match(r"(1|2\.[012])\.", file.version)) and "-tf" not in file.version
    gates = group.settings.get("recurrent_activation", "hard_sigmoid" if is_old else "sigmoid")
    if (group.settings.get("activation", "tanh"), gates) != ("tanh", "sigmoid"):
        return "its activations are not tanh and sigmoid, which torch's LSTM and GRU always use"
    resets_after = len(bias) == 2 if bias else group.settings.get("reset_after")
    if columns == 3 * hidden and not resets_after:
        return "only a GRU with reset_after=True computes as torch's does"
    return ""
