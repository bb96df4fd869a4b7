"""ONNX: a graph whose weights are its initializers and its larger constants."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, damaged, truncated, unsupported
from ckpttool._base.text import clipped
from ckpttool._base.values import DTYPE_ALIASES
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.foreign.libraries import library, onnx_messages
from ckpttool._io.local import LocalPath
from ckpttool._io.location import check_inside
from ckpttool._io.registry import Format, Source
from ckpttool._tensor import dtypes
from ckpttool._tensor.lazy import Hollow, LazyTensor
from ckpttool._tensor.storage import MemoryStorage, Storage
from ckpttool._tensor.tree import Ordered
from ckpttool._tensor.views import Slice

# A protobuf that opens with a small ir_version, and then another of ModelProto's fields.
_START = rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]"
_LARGEST = 2 * limits.GIB  # protobuf's own bound
_QUANTIZED = r"[Qq]uantize|Integer$|^QLinear|NBits$|Bnb4$"
_OF_SHAPES = ("int64", "int32", "bool")  # a constant of such a dtype is an index or a mask


class OnnxGraph(NamedTuple):
    """What running the file, or placing its weights, needs besides the weights."""

    model: Any  # the ModelProto
    tensors: dict[str, LazyTensor | Hollow]  # all of the outermost graph, by their own names
    files: dict[str, Storage]  # of external data, by their `location`
    nested: list[tuple[Any, Storage]]  # external tensors that are no outermost initializers

    @property
    def quantizers(self) -> list[str]:
        """The kinds of its nodes that work on a quantizer's codes."""
        kinds = {str(node.op_type) for node in self.model.graph.node}
        return sorted(kind for kind in kinds if re.search(_QUANTIZED, kind))

    @property
    def is_torchs(self) -> bool:
        """Whether one of torch's exporters made it."""
        return bool(self.model.producer_name == "pytorch")

    @property
    def is_optimized(self) -> bool:
        """Whether onnxruntime has saved it, with layers fused and weights changed."""
        return any(one.domain == "com.microsoft" for one in self.model.opset_import)


def key_for(name: str) -> str:
    """The key of a tensor, or the name of a layer, that has this name in the graph."""
    return name.removesuffix(":0").replace("/", ".").lstrip(".")


def subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _sniff(source: Source) -> bool:
    return re.match(_START, source.head) is not None


def _read(source: Source) -> Checkpoint:
    messages, name = onnx_messages(source.name), source.name
    if source.data.nbytes >= _LARGEST:
        raise limits.exceeded(name, "an ONNX file holds under 2 GiB, besides its external data")
    data = source.data.read_all()
    try:
        model = messages.ModelProto.FromString(data)
    except library("google.protobuf.message", name).DecodeError:
        raise truncated(name, "its ONNX graph ends early, or is damaged") from None
    del data
    if not model.HasField("graph") or (model.ir_version > 2 and not model.opset_import):
        raise truncated(name, "it lacks its ONNX graph, or the versions that follow that")
    reader, state = _Reader(source, model), Ordered()
    for own, tensor, is_weight in reader.tensors():
        key = key_for(own) or "unnamed"
        while key in state:  # as two branches may use one name
            key += f"_{len(state)}"
        if is_weight:
            state[key] = tensor
            limits.check_tensor_count(name, len(state))
    return Checkpoint(
        name=name, format="onnx", root=state, graph=reader.graph, blockers=["the ONNX format"]
    )


class _Reader:
    def __init__(self, source: Source, model: Any) -> None:
        self._source = source
        self.graph = OnnxGraph(model, {}, {}, [])
        self._taken = Counter[str]()  # the bytes of each external file

    @property
    def _onnx(self) -> Any:
        """The whole package, for rare dtypes and for values that are not stored as raw bytes."""
        return library("onnx", self._source.name)

    def tensors(self) -> Iterator[tuple[str, LazyTensor | Hollow, bool]]:
        """Each tensor's name and values, and whether it may be a weight."""
        model = self.graph.model
        pending = [model.graph, *model.functions]
        for graph in pending:
            is_outermost = graph is pending[0]
            for name, proto, is_constant in self._stored_in(graph):
                if proto.data_type == proto.STRING:
                    continue
                tensor = self._tensor(name, proto, is_nested=is_constant or not is_outermost)
                if is_outermost:
                    self.graph.tensors[name] = tensor
                is_large = tensor.numel > 1 and not (
                    tensor.dtype and tensor.dtype.name in _OF_SHAPES
                )
                yield name, tensor, is_large or not is_constant
            pending += (inner for node in graph.node for inner in subgraphs(node))

    def _stored_in(self, graph: Any) -> Iterator[tuple[str, Any, bool]]:
        yield from ((one.name, one, False) for one in getattr(graph, "initializer", ()))
        is_sparse = bool(getattr(graph, "sparse_initializer", ()))
        for node in graph.node:
            for attribute in node.attribute:
                is_sparse |= attribute.HasField("sparse_tensor") or bool(attribute.sparse_tensors)
                if node.op_type == "Constant" and node.output and attribute.HasField("t"):
                    yield node.output[0], attribute.t, True
                elif any(one.external_data for one in (attribute.t, *attribute.tensors)):
                    raise damaged(self._source.name, "a node's setting lies in another file")
        if is_sparse:
            what = "an ONNX model with sparse tensors, which ckpttool does not read"
            raise unsupported(self._source.name, what, "export it with dense weights")

    def _tensor(self, name: str, proto: Any, *, is_nested: bool) -> LazyTensor | Hollow:
        shape, label = tuple(proto.dims), f"its tensor {clipped(str(name), 120)}"
        if len(shape) > limits.DIMENSIONS or math.prod(filter(None, shape)) >= 1 << 48:
            raise limits.exceeded(self._source.name, f"{label} is impossibly large")
        try:
            kind = proto.DataType.Name(proto.data_type).lower()
            if (kind := DTYPE_ALIASES.get(kind, kind)) not in dtypes.BY_NAME:
                kind = self._onnx.helper.tensor_dtype_to_np_dtype(proto.data_type).name
        except (KeyError, ValueError):
            raise damaged(self._source.name, f"{label} has no known type") from None
        dtype = dtypes.BY_NAME.get(kind)
        nbytes = math.prod(shape) * dtype.itemsize if dtype else None
        if proto.data_location == proto.EXTERNAL:
            data = self._external(proto, label, nbytes)
            self.graph.nested.extend([(proto, data)] * is_nested)
        elif proto.HasField("raw_data") or not dtype:
            data = MemoryStorage(proto.raw_data)
        else:
            try:
                data = MemoryStorage(self._onnx.numpy_helper.to_array(proto).tobytes())
            except ValueError:
                data = MemoryStorage(b"")
        if not dtype:
            return Hollow(f"of ONNX's type {kind}", "export it without quantizing", None, shape)
        if not isinstance(name, str) or data.nbytes != nbytes or min(shape, default=0) < 0:
            raise damaged(self._source.name, f"{label} has not the bytes that its shape needs")
        return LazyTensor.dense(dtype, shape, data)

    def _external(self, proto: Any, label: str, nbytes: int | None) -> Storage:
        fields = {one.key: one.value for one in proto.external_data}
        place, numbers = fields.get("location"), [fields.get(n, "0") for n in ("offset", "length")]
        is_sound = all(re.fullmatch(r"[0-9]{1,18}", str(one)) for one in numbers)
        if not (is_sound and place and isinstance(place, str) and "\0" not in place):
            raise damaged(self._source.name, f"{label} does not say where its data lies")
        if place not in self.graph.files:
            self.graph.files[place] = self._beside(place)
        file, start = self.graph.files[place], int(numbers[0])
        size = int(numbers[1]) or (max(file.nbytes - start, 0) if nbytes is None else nbytes)
        if start + size > file.nbytes:
            raise truncated(clipped(place, 200), f"{self._source.name} has {label} past its end")
        self._taken[place] += size
        if self._taken[place] > file.nbytes + limits.EXPANSION_BYTES:
            raise limits.exceeded(self._source.name, "its tensors overlap many times over")
        return Slice(file, start, size)

    def _beside(self, relative: str) -> Storage:
        """A link may only lead to where the model itself really lies, as in the Hub's cache."""
        source, shown = self._source, clipped(relative, 200)
        check_inside(source.name, relative)
        if source.location is None:
            message = f"{source.name} keeps its weights in {shown}, beside it"
            raise CheckpointError(message, code="missing-shard", hint="unpack both into a folder")
        if isinstance(source.location, LocalPath):
            folder, real = os.path.dirname(source.location.name), os.path.realpath
            homes = real(folder), os.path.dirname(real(source.location.name))
            target = real(os.path.join(folder, relative))
            if not target.startswith(tuple(os.path.join(home, "") for home in homes)):
                message = f"{source.name} points outside its folder, through the link {shown}"
                hint = "if that file is the model's, put a copy of it in place of the link"
                raise CheckpointError(message, code="bad-index", hint=hint)
        return source.files.member(source.location, relative)


FORMAT = Format("onnx", "ONNX", _sniff, _read)
