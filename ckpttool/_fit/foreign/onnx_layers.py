"""What an ONNX graph does with each stored tensor, and the key that torch would have for it."""

import ast
import contextlib
import functools
import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckpttool._base.keys import join, leaf, parent
from ckpttool._conventions.norms import MEAN, VARIANCE
from ckpttool._io.foreign.onnx_file import OnnxGraph, key_for
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import first_element
from ckpttool._tensor.views import packed
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.complete import FillTies
from ckpttool._weights.steps.keys import Move, Rename
from ckpttool._weights.steps.rebuild import in_place, rebuilds
from ckpttool._weights.transforms.arithmetic import Reordering
from ckpttool._weights.transforms.base import Task
from ckpttool._weights.transforms.joins import Split
from ckpttool._weights.transforms.rearrange import Rearrange

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# For each of torch's gates, its place among ONNX's.
GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
DEFAULT_EPS = 1e-5
NORMS = tuple(f"{kind}Normalization" for kind in ("Batch", "Layer", "Instance", "Group", "RMS"))
# Torch's names for a node's inputs, from the second on.
_LEAVES = {
    **dict.fromkeys((*PRODUCTS, *NORMS), ("weight", "bias")),
    "BatchNormalization": ("weight", "bias", MEAN, VARIANCE),
}
# All but the first input of these are sizes, bounds or scales of the code.
_SET_BY_NUMBERS = ("Resize", "Upsample", "Clip", "Range", "Pad", "Dropout", "NonMaxSuppression")
_ONES = (b"\x80\x3f", *(struct.pack(f"<{code}", 1) for code in "efd"))  # the first is bfloat16's
_FOLDED = "pkg.onnxscript.optimizer.folded_from"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_MOST_AXES = 16
_MOST_ANCESTORS = 256  # nodes between a recurrent layer and its stored weights


class TensorUse(NamedTuple):
    """One input of a node, which is a stored tensor."""

    node: int
    slot: int
    operator: str  # of its layer
    source: str  # its key now
    keys: tuple[str, ...]  # as torch would have it; a recurrent layer's weights come apart
    is_named: bool  # the exporter kept a parameter's name, and so its values but for a fold
    is_weight: bool = True  # it is a layer's; any other may be a constant of the code
    is_in_out: bool = False  # a matrix that torch keeps transposed
    scope: str | None = None  # the module in which its layer ran


def graph_of(state: StateDict) -> OnnxGraph:
    assert state.origin
    graph: OnnxGraph = (state.origin.turned_to or state.origin).graph
    return graph


def setting(node: Any, name: str, default: int = 0) -> int:
    return next((int(one.i) for one in node.attribute if one.name == name), default)


def eps_of(norm: Any) -> float:
    return next((float(one.f) for one in norm.attribute if one.name == "epsilon"), DEFAULT_EPS)


def is_like_torchs(node: Any) -> bool:
    """Whether it is a recurrent layer with no setting that torch's lack."""
    usual = {"hidden_size", "direction", "linear_before_reset", "input_forget", "layout"}
    usual |= {"activations"} if node.op_type == "RNN" else set()
    return (
        node.op_type in GATES
        and all(one.name in usual and one.s != b"reverse" for one in node.attribute)
        and not (setting(node, "input_forget") or setting(node, "layout") or any(node.input[7:]))
        and (node.op_type != "GRU" or bool(setting(node, "linear_before_reset")))
    )


class Uses:
    """Finds the uses of the tensors that are still as they are stored, under any key."""

    def __init__(self, state: StateDict) -> None:
        graph, self._entries = graph_of(state), state.entries
        self._nodes = graph.model.graph.node
        self._makers = {name: node for node in self._nodes for name in node.output}
        own = ((k, v) for k, v in reversed(state.entries.items()) if isinstance(v, LazyTensor))
        keys = {value.view: key for key, value in own if _may_be_learnt(key, value)}
        stored = ((n, v) for n, v in graph.tensors.items() if isinstance(v, LazyTensor))
        self._sources = {name: keys[value.view] for name, value in stored if value.view in keys}
        described = *graph.model.graph.value_info, *graph.model.graph.initializer
        computed = {x.name for x in described for one in x.metadata_props if one.key == _FOLDED}
        computed.update(self._makers)
        self._named = {
            name: key
            for name, key in self._sources.items()
            if name not in computed and _is_a_parameters(name, graph.is_torchs)
        }
        # One exporter says which tensors are still parameters, with their values.
        self.untouched = {x.name for x in described for one in x.metadata_props if one.key == _KIND}
        self._users: dict[str, list[int]] = {}
        for number, node in enumerate(self._nodes):
            if node.op_type == "Identity" and node.output and self._source(node, 0):
                # Equal tensors are stored once, and this is another one's name.
                self._sources[name := node.output[0]] = self._sources[node.input[0]]
                if _is_a_parameters(name, graph.is_torchs):
                    self._named[name] = key_for(name)
            else:
                for name in node.input:
                    self._users.setdefault(name, []).append(number)
        self._owners = {key: key for key in self._named.values() if key in state.entries}
        self._depths = Counter[str]()  # the recurrent layers in each module so far

    @functools.cached_property
    def all(self) -> list[TensorUse]:
        found: dict[tuple[int, int], TensorUse] = {}
        for number, node in enumerate(self._nodes):
            if not node.domain and is_like_torchs(node):
                found |= {use[:2]: use for use in self._of_recurrent(number, node)}
            elif not node.domain:
                found |= {use[:2]: use for use in self._of_layer(number, node)}
            for slot, name in enumerate(node.input):
                is_alias = node.op_type == "Identity" and self._users.keys() >= {*node.output}
                if (source := self._sources.get(name)) and not is_alias:
                    key = self._free(self._named.get(name, source), source)
                    is_table = node.op_type == "Gather" and not slot and leaf(key) == "weight"
                    fields = node.op_type, source, (key,), name in self._named, is_table
                    found.setdefault((number, slot), TensorUse(number, slot, *fields))
        return list(found.values())

    def behind(self, name: str) -> list[str]:
        """The keys of the stored tensors from which a value is computed, in the order of use."""
        found, pending = [], [name]
        for _ in range(_MOST_ANCESTORS):
            if pending and (name := pending.pop()) in self._sources:
                found.append(self._sources[name])
            elif maker := self._makers.get(name):
                pending += reversed(maker.input)
            name = ""
        return list(dict.fromkeys(found))

    def _source(self, node: Any, slot: int) -> str | None:
        return self._sources.get(node.input[slot]) if slot < len(node.input) else None

    def _shape(self, node: Any, slot: int) -> tuple[int, ...]:
        return self._entries[key].shape if (key := self._source(node, slot)) else ()

    def _of_layer(self, number: int, node: Any) -> Iterator[TensorUse]:
        operator, shape = node.op_type, self._shape(node, 1)
        leaves = enumerate(_LEAVES.get(operator, ()), 1)
        places = {name: (number, slot) for slot, name in leaves if self._source(node, slot)}
        if operator in PRODUCTS and (len(shape) < 2 or (operator == "MatMul" and shape[2:])):
            return
        if operator == "MatMul":
            places |= self._bias_after(node, shape[1])
        names = {own: self._nodes[at].input[slot] for own, (at, slot) in places.items()}
        # A vector that several layers share has the name of just one of them.
        kept = {
            own: key
            for own, name in names.items()
            if (key := self._named.get(name)) and (key.endswith(own) or operator == "MatMul")
            if len(self._users[name]) == 1 or (own == "weight" and operator in PRODUCTS)
        }
        starts = (key.removesuffix(own) for own, key in kept.items() if key.endswith(own))
        scope = _scope(node)
        start = next(starts, f"{scope}." if scope else f"node_{number}.")
        is_in_out = operator == "MatMul" or (operator == "Gemm" and not setting(node, "transB"))
        for own, place in places.items():
            source = self._sources[names[own]]
            key = self._free(kept.get(own, start + own), source)
            is_named, is_turned = names[own] in self._named, is_in_out and own == "weight"
            yield TensorUse(*place, operator, source, (key,), is_named, True, is_turned, scope)

    def _bias_after(self, node: Any, size: int) -> dict[str, tuple[int, int]]:
        users = [at for name in node.output for at in self._users.get(name, ())]
        if len(users) != 1 or (after := self._nodes[users[0]]).op_type != "Add":
            return {}
        slots = [slot for slot in (0, 1) if self._shape(after, slot) == (size,)]
        return {"bias": (users[0], slots[0])} if slots else {}

    def _of_recurrent(self, number: int, node: Any) -> Iterator[TensorUse]:
        path = _scope(node) or f"node_{number}"
        depth, size = self._depths[path], len(GATES[node.op_type]) * setting(node, "hidden_size")
        self._depths[path] += 1
        for slot, names in enumerate((["weight_ih"], ["weight_hh"], ["bias_ih", "bias_hh"]), 1):
            shape, source = self._shape(node, slot), self._source(node, slot)
            is_sound = len(shape) == 4 - len(names) and shape[:2] in (
                (1, size * len(names)),
                (2, size * len(names)),
            )
            if source and is_sound:
                ends = ("", "_reverse")[: shape[0]]
                keys = (join(path, f"{name}_l{depth}{end}") for end in ends for name in names)
                own = tuple(self._free(key, source) for key in keys)
                yield TensorUse(number, slot, node.op_type, source, own, False, scope=_scope(node))

    def _free(self, key: str, source: str) -> str:
        """The key, or one beside it if that is another tensor's."""
        while self._owners.setdefault(key, key if key in self._entries else source) != source:
            key = join(f"{parent(key)}_", leaf(key))
        return key


def _may_be_learnt(key: str, value: LazyTensor) -> bool:
    """Integers may be a buffer's, as a table of ids is. A few without a name are a shape."""
    if value.dtype.kind == "float":
        return not value.dtype.is_float8
    is_index = value.dtype.name in ("int64", "int32", "bool")
    return is_index and (value.numel > _MOST_AXES or _is_a_parameters(key, is_torchs=True))


def _is_a_parameters(name: str, is_torchs: bool) -> bool:
    """Torch's exporters call what they compute `onnx::Conv_53`, `val_12` or `0.weight_bias`."""
    is_made_up = re.search(r"[:/]|^[^.]*\d$|weight_bias$|Fusion", name)
    return not is_made_up and (is_torchs or "." in name)


def _scope(node: Any) -> str | None:
    """The path of the module in which the node ran, as either of torch's exporters records it."""
    for one in node.metadata_props:
        if one.key == "pkg.torch.onnx.name_scopes":
            with contextlib.suppress(ValueError, SyntaxError, LookupError, TypeError):
                return str(ast.literal_eval(one.value[:4096])[-2]) or None
    parts: list[str] = []
    for part in node.name.split("/")[1:-1] if str(node.name).startswith("/") else ():
        # `/blocks/blocks.0/query/MatMul` is in `blocks.0.query`.
        parts[len(parts) - bool(parts and part.startswith(f"{parts[-1]}.")) :] = [part]
    return ".".join(parts) or None


def steps_for(uses: Sequence[TensorUse], state: StateDict) -> list[Step]:
    """The steps that give each use its keys, in torch's layout. A source that none keeps goes."""
    sources = {use.keys[0]: use.source for use in uses}
    moves = {source: key for key, source in reversed(sources.items())}
    moves |= {key: key for key, source in sources.items() if key == source}
    ties = {key: moves[source] for key, source in sources.items() if key != moves[source]}
    own = list({use.keys[0]: use for use in uses}.values())
    turned = [use.keys[0] for use in own if is_transposed(use)]
    rows, orders, splits = {}, {}, []
    for use in (use for use in own if use.operator in GATES and use.is_weight):
        key, shape, gates = use.keys[0], state.entries[use.source].shape, GATES[use.operator]
        size = shape[0] * shape[1] // len(use.keys) // len(gates)
        rows[key] = Rearrange("a b ... -> (a b) ...")
        places = (part * len(gates) + gate for part in range(len(use.keys)) for gate in gates)
        orders[key] = Reordering(tuple((at * size, (at + 1) * size) for at in places))
        splits += [(Task((key,), use.keys), Split())] * (len(use.keys) > 1)
    return [
        Move({old: new for old, new in moves.items() if old != new}, Rename.reasons),
        FillTies(ties),
        *in_place(dict.fromkeys(turned, Rearrange.permuting((1, 0)))),
        *in_place(rows),
        *in_place(orders),
        *rebuilds(splits),
    ]


def is_transposed(use: TensorUse) -> bool:
    """Whether `steps_for` transposes it. A matrix that kept its name lies as torch has it."""
    return use.is_in_out and not use.is_named


def is_constant(use: TensorUse, state: StateDict) -> bool:
    """Whether it is a number of the code, or ones or zeros that stand for an absent weight."""
    value = state.entries[use.source]
    if not value.numel or (use.operator in _SET_BY_NUMBERS and use.slot and not use.is_named):
        return True
    is_initial_state = use.operator in GATES and not use.is_weight
    if (use.is_named and not is_initial_state) or (use.is_weight and len(value.shape) > 1):
        return False
    if value.numel == 1 and not use.is_weight:  # a single slope or gain was a parameter
        return use.operator != "PRelu" and not use.source.startswith("onnx::")
    first = first_element(value)[1]
    is_neutral = first in _ONES or not any(first)
    return is_neutral and packed(value).read(0, value.nbytes) == first * value.numel
