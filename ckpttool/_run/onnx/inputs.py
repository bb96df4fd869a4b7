"""The inputs that an ONNX graph declares: feeding them, and making some up."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import option, phrase, spelt
from ckpttool._base.options import Option
from ckpttool._base.text import listed, shape_text
from ckpttool._io.foreign.onnx_file import OnnxGraph
from ckpttool._run.job import InputShape

# For an axis that the graph leaves open: the batch, then those of an image, or else any other.
_SAMPLES, _PIXELS, _POSITIONS = 2, 224, 16


class DeclaredInput(NamedTuple):
    name: str
    shape: tuple[int | None, ...] | None  # None is left open
    dtype: str
    rows: int | None  # of the smallest table in which it is looked up

    def takes(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(own in (None, n) for own, n in pairs)

    @property
    def usual(self) -> tuple[int, ...]:
        sizes = self.shape or ()
        other = _PIXELS if len(sizes) == 4 else _POSITIONS
        return tuple(size or (other if axis else _SAMPLES) for axis, size in enumerate(sizes))

    @property
    def is_a_cache(self) -> bool:
        sizes = self.shape or ()
        return self.name.startswith("past_key_values") and len(sizes) == 4 and all(sizes[1::2])

    def by_default(self, given: Mapping[str, Any]) -> Tensor | None:
        """What one of transformers' models takes for this input, if it only gets the tokens."""
        if not isinstance(tokens := given.get("input_ids"), Tensor) or tokens.ndim != 2:
            return None
        if self.is_a_cache:
            return torch.zeros(len(tokens), self.usual[1], 0, self.usual[3])
        return {
            "attention_mask": torch.ones_like(tokens),
            "token_type_ids": torch.zeros_like(tokens),
            "position_ids": torch.arange(tokens.shape[1]).expand(tokens.shape),
        }.get(self.name)

    def __str__(self) -> str:
        sizes = "x".join(str(size or "?") for size in self.shape or ())
        return f"{self.name} ({self.dtype} {sizes}".strip() + ")"


class GraphInputs:
    def __init__(self, graph: OnnxGraph, file_name: str, onnx: Any) -> None:
        self._file, self.wanted = file_name, list[DeclaredInput]()
        rows: dict[str, int] = {}
        for node in graph.model.graph.node:
            table = graph.tensors.get(node.input[0]) if node.op_type == "Gather" else None
            if table and table.shape and len(table.shape) == 2:
                rows[node.input[1]] = min(table.shape[0], rows.get(node.input[1], table.shape[0]))
        for one in (one for one in graph.model.graph.input if one.name not in graph.tensors):
            kind = one.type.tensor_type
            dtype = kind.elem_type and onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
            if (
                not isinstance(getattr(torch, dtype or "", None), torch.dtype)
                or dtype == "bfloat16"
            ):
                message = f"{file_name} takes {one.name}, which onnxruntime cannot get from torch"
                raise CheckpointError(message, code="model-failed", hint="export it in float32")
            sizes = tuple(max(axis.dim_value, 0) or None for axis in kind.shape.dim)
            shape = sizes if kind.HasField("shape") else None
            self.wanted.append(DeclaredInput(one.name, shape, dtype, rows.get(one.name)))

    def bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        """The graph's inputs by name. Keywords that it does not take, such as labels, are left."""
        names = [one.name for one in self.wanted]
        if not args and len(kwargs) == len(names) == 1:
            args = list(kwargs.values())
        given = {**kwargs, **dict(zip(names, args, strict=False))}
        found = {}
        for one in self.wanted:
            value, dtype = given.get(one.name, one.by_default(given)), getattr(torch, one.dtype)
            if not isinstance(value, Tensor) or len(args) > len(names):
                raise self._refusal(f"was given {listed([*given]) or 'nothing'}")
            if not one.takes(value.shape) or value.is_floating_point() > dtype.is_floating_point:
                kind = str(value.dtype).removeprefix("torch.")
                raise self._refusal(f"its {one.name} was {kind} {shape_text(value.shape)}")
            found[one.name] = value.to(dtype)
            if one.rows:  # this shows whoever makes up tokens how many there are
                functional.embedding(value.long().clamp(min=0), torch.empty(one.rows, 0))
        return found

    def _refusal(self, why: str) -> CheckpointError:
        hint = phrase(
            "give no input, and those shapes serve; real data must have them in every batch, the "
            "last one too, and name its tensors as the graph does"
        )
        message = f"{self._file} takes {listed([*map(str, self.wanted)], 8)}, but {why}"
        return CheckpointError(message, code="model-failed", hint=hint)

    def shapes(self, given: Sequence[InputShape], other: nn.Module) -> tuple[InputShape, ...]:
        """The `given` inputs with the graph's dtypes, or else the graph's own for `other` too."""
        integers = {n: one.dtype for n, one in enumerate(self.wanted) if "float" not in one.dtype}
        places = {one.name: number for number, one in enumerate(self.wanted)}
        if given:
            own = (places.get(one.name, -1) if one.name else n for n, one in enumerate(given))
            pairs = zip(given, own, strict=True)
            return tuple(one._replace(dtype=one.dtype or integers.get(n)) for one, n in pairs)
        if not self.wanted or any(one.shape is None for one in self.wanted):
            example = option("input_shape", "1,3,224,224")
            raise bad_argument(phrase("{} states no input's shape; give {}", self._file, example))
        theirs = getattr(other, "inputs", None)
        known = (
            {one.name for one in theirs.wanted}
            if isinstance(theirs, GraphInputs)
            else {
                name
                for name, one in inspect.signature(other.forward).parameters.items()
                if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)
            }
        )
        needed = {n: one for n, one in enumerate(self.wanted) if not one.is_a_cache}
        is_by_name = known >= {one.name for one in needed.values()}
        return tuple(
            InputShape(one.name if is_by_name else None, one.usual, integers.get(number))
            for number, one in needed.items()
        )


def as_options(inputs: Sequence[InputShape]) -> Any:
    texts = (
        f"{one.name}=" * bool(one.name)
        + ",".join(map(str, one.shape))
        + f":{one.dtype}" * bool(one.dtype)
        for one in inputs
    )
    return spelt(Option("input_shape", (text,)) for text in texts)


def with_padding(batch: Any) -> Any:
    """The last sample ends early. An export that was traced without padding may ignore its mask."""
    for name, mask in batch.items() if isinstance(batch, dict) else ():
        if name.endswith("attention_mask") and mask.ndim == 2:
            mask[-1, mask.shape[1] - mask.shape[1] // 4 :] = 0
    return batch
