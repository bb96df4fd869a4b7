"""Running a whole graph, or one node of it, with onnxruntime."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckpttool._base.errors import CheckpointError
from ckpttool._base.text import clipped
from ckpttool._io.foreign.libraries import library
from ckpttool._io.foreign.onnx_file import OnnxGraph, subgraphs


class Sessions:
    """The file as onnxruntime runs it when it is deployed, and its nodes one by one."""

    def __init__(self, graph: OnnxGraph, name: str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports each model that it runs
        self._runtime, self.onnx = library("onnxruntime", name), library("onnx", name)
        self._model, self._of_nodes = graph.model, dict[Any, Any]()
        for tensor, data in graph.nested:
            tensor.raw_data, tensor.data_location = data.read_all(), tensor.DEFAULT
            del tensor.external_data[:]
        # It is handed every byte, so it opens no file itself.
        options, files = self._options(), [one.read_all() for one in graph.files.values()]
        if files:
            sizes = [len(one) for one in files]
            options.add_external_initializers_from_files_in_memory([*graph.files], files, sizes)
        try:
            self._whole = self._session(graph.model, options)
        except Exception as error:  # its errors have no common base
            raise CheckpointError(
                f"onnxruntime cannot load {name}: {clipped(' '.join(str(error).split()), 400)}",
                code="model-failed",
                hint="a newer onnxruntime may know it; custom operators are never loaded",
            ) from None

    def whole(self, inputs: Mapping[str, Tensor]) -> list[Any]:
        arrays = {name: _to_numpy(value) for name, value in inputs.items()}
        return _to_torch(self._whole.run(None, arrays))

    def one(self, node: Any, values: Mapping[str, Any]) -> list[Any]:
        """The results of a node on its `needed` values. Nodes that are alike share a session."""
        helper, arrays = self.onnx.helper, {name: _to_numpy(one) for name, one in values.items()}
        node = self.onnx.NodeProto.FromString(node.SerializeToString())
        if not any(subgraphs(node)):
            names = {name: f"in{number}" for number, name in enumerate(arrays)}
            arrays = {names[name]: array for name, array in arrays.items()}
            node.input[:] = [names.get(name, "") for name in node.input]
            node.output[:] = [name and f"out{n}" for n, name in enumerate(node.output)]
            for field in ("name", "doc_string", "metadata_props"):
                node.ClearField(field)
        inputs = [self._described(name, array) for name, array in arrays.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], "node", inputs, outputs)
        if (kind := graph.SerializeToString()) not in self._of_nodes:
            model = helper.make_model(
                graph,
                ir_version=self._model.ir_version,
                opset_imports=self._model.opset_import,
                functions=self._model.functions,
            )
            self._of_nodes[kind] = self._session(model, self._options(threads=1))
        return _to_torch(self._of_nodes[kind].run(None, arrays))

    def _described(self, name: str, value: Any) -> Any:
        helper, is_list = self.onnx.helper, isinstance(value, list)
        dtype = (value[0] if value else np.zeros(0, "f4")).dtype if is_list else value.dtype
        make = helper.make_tensor_sequence_value_info if is_list else helper.make_tensor_value_info
        return make(name, helper.np_dtype_to_tensor_dtype(dtype), None)

    def _options(self, threads: int = 0) -> Any:
        options = self._runtime.SessionOptions()
        options.log_severity_level = 4  # an error is raised, and need not be printed too
        options.intra_op_num_threads = threads or torch.get_num_threads()
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return options

    def _session(self, model: Any, options: Any) -> Any:
        data, providers = model.SerializeToString(), ["CPUExecutionProvider"]
        return self._runtime.InferenceSession(data, options, providers, enable_fallback=False)


def _to_numpy(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_numpy(one) for one in value]
    return np.asarray(value.numpy(force=True), order="C")


def _to_torch(values: Sequence[Any]) -> list[Any]:
    """What torch has no form for, such as text or a map, becomes None."""

    def converted(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return torch.from_numpy(value) if value.dtype.kind in "biufc" else None
        return _to_torch(value) if isinstance(value, list) else None

    return [converted(value) for value in values]


def needed(node: Any) -> Iterator[str]:
    """The names that a node reads: its inputs, and what its branches take from around them."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {one.name for one in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = (
            *(n for inner in graph.node for n in needed(inner)),
            *(x.name for x in graph.output),
        )
        yield from (name for name in used if name not in own)


class ForeignNode:
    """A node as one operation of torch's, so that whatever watches those sees it too."""

    def __init__(self, sessions: Sessions, node: Any) -> None:
        self._sessions, self._node = sessions, node
        self.names = list(dict.fromkeys(needed(node)))
        _NODES[id(self)] = self

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        """One result for each output that has a name."""
        is_plain = bool(values) and all(isinstance(value, Tensor) for value in values)
        if is_plain and "Sequence" not in self._node.op_type and not any(subgraphs(self._node)):
            return list(torch.ops.ckpttool.onnx_node(values, id(self)))
        return self.results(values)

    def results(self, values: Sequence[Any]) -> list[Any]:
        return self._sessions.one(self._node, dict(zip(self.names, values, strict=True)))


_NODES: "weakref.WeakValueDictionary[int, ForeignNode]" = weakref.WeakValueDictionary()
_OPERATIONS = torch.library.Library("ckpttool", "FRAGMENT")
_OPERATIONS.define("onnx_node(Tensor[] values, int node) -> Tensor[]")
_OPERATIONS.impl("onnx_node", lambda values, node: _NODES[node].results(values), "CPU")
