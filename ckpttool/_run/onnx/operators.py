"""ONNX's operators in torch: those that take weights, and those that only move values.

They let `port` see what is done with each weight. An operator returns None for a form that it does
not know, which onnxruntime then runs, like every other node. No verdict rests on them.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ckpttool._fit.foreign.onnx_layers import DEFAULT_EPS

Settings = Mapping[str, Any]  # a node's attributes; and `outputs`, their number


def _numbers(given: Tensor | None, settings: Settings, name: str) -> Any:
    """A list that is an input in newer versions of an operator, and an attribute in older ones."""
    return settings.get(name) if given is None else given.reshape(-1).tolist()


def _reshape(settings: Settings, x: Tensor, shape: Tensor | None = None) -> Tensor:
    sizes = _numbers(shape, settings, "shape")
    is_copied = not settings.get("allowzero")
    return x.reshape([x.shape[at] if is_copied and not n else n for at, n in enumerate(sizes)])


def _flatten(settings: Settings, x: Tensor) -> Tensor:
    axis = settings.get("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(settings: Settings, x: Tensor, axes: Tensor | None = None) -> Tensor:
    own = _numbers(axes, settings, "axes")
    return x.squeeze() if own is None else x.squeeze(own)


def _unsqueeze(settings: Settings, x: Tensor, axes: Tensor | None = None) -> Tensor:
    own = _numbers(axes, settings, "axes")
    for axis in sorted(axis % (x.ndim + len(own)) for axis in own):
        x = x.unsqueeze(axis)
    return x


def _slice(settings: Settings, x: Tensor, *bounds: Tensor | None) -> Tensor | None:
    given = zip((*bounds, *[None] * 4), ("starts", "ends", "axes", "steps"), strict=False)
    starts, ends, axes, steps = (_numbers(one, settings, name) for one, name in given)
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    if min(steps) < 0:
        return None
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = torch.ops.aten.slice(x, axis, start, end, step)
    return x


def _split(settings: Settings, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis, own = settings.get("axis", 0), _numbers(sizes, settings, "split")
    return tuple(x.split(own or -(-x.shape[axis] // settings["outputs"]), axis))


def _gather(settings: Settings, x: Tensor, indices: Tensor) -> Tensor:
    axis = settings.get("axis", 0) % x.ndim
    if not indices.ndim:
        return x.select(axis, int(indices))
    indices = indices.long() % x.shape[axis] if bool((indices < 0).any()) else indices.long()
    if x.ndim == 2 and not axis:
        return functional.embedding(indices, x)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return x.index_select(axis, indices.reshape(-1)).reshape(shape)


def _elementwise(operation: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor | None]:
    def run(settings: Settings, a: Tensor, b: Tensor) -> Tensor | None:
        return operation(a, b) if a.is_floating_point() and "broadcast" not in settings else None

    return run


def _window(settings: Settings, x: Tensor, weight: Tensor) -> tuple[Any, Any, Any, Any]:
    """The strides, the dilations, and the padding before and after."""
    rank = x.ndim - 2
    strides, dilations = (settings.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads, mode = settings.get("pads", [0] * 2 * rank), settings.get("auto_pad", b"")
    if not mode.startswith(b"SAME"):
        return strides, dilations, pads[:rank], pads[rank:]
    axes = zip(x.shape[2:], weight.shape[2:], strides, dilations, strict=True)
    totals = [max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in axes]
    halves = [total // 2 for total in totals], [-(-total // 2) for total in totals]
    return strides, dilations, *(halves if mode == b"SAME_UPPER" else halves[::-1])


def _convolution(settings: Settings, x: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    strides, dilations, before, after = _window(settings, x, weight)
    if before != after:
        pairs = zip(before[::-1], after[::-1], strict=True)
        x, before = functional.pad(x, [n for pair in pairs for n in pair]), [0] * len(before)
    none, groups = [0] * len(before), settings.get("group", 1)
    return torch.convolution(x, weight, bias, strides, before, dilations, False, none, groups)


def _transposed(settings: Settings, x: Tensor, weight: Tensor, bias: Any = None) -> Tensor | None:
    strides, dilations, before, after = _window(settings, x, weight)
    is_sized = "output_shape" in settings or settings.get("auto_pad", b"").startswith(b"SAME")
    if before != after or is_sized:
        return None
    more, groups = settings.get("output_padding", [0] * len(before)), settings.get("group", 1)
    return torch.convolution(x, weight, bias, strides, before, dilations, True, more, groups)


def _gemm(settings: Settings, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    a, b = a.t() if settings.get("transA") else a, b.t() if settings.get("transB") else b
    alpha, beta = settings.get("alpha", 1), settings.get("beta", 1)
    if c is None:
        return a @ b if alpha == 1 else a @ b * alpha
    return torch.addmm(c, a, b, alpha=alpha, beta=beta)


def _batch_norm(settings: Settings, x: Tensor, *own: Tensor) -> Tensor | None:
    weight, bias, mean, variance = own
    if settings["outputs"] > 1 or settings.get("training_mode") or weight.ndim != 1:
        return None
    return functional.batch_norm(x, mean, variance, weight, bias, eps=_eps(settings))


def _layer_norm(settings: Settings, x: Tensor, weight: Tensor, bias: Any = None) -> Tensor | None:
    if settings["outputs"] > 1 or weight.shape != x.shape[settings.get("axis", -1) :]:
        return None
    return functional.layer_norm(x, weight.shape, weight, bias, _eps(settings))


def _group_norm(settings: Settings, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | None:
    groups = settings.get("num_groups", x.shape[1])
    is_by_channel = len(weight) == x.shape[1]
    return torch.group_norm(x, groups, weight, bias, _eps(settings)) if is_by_channel else None


def _rms_norm(settings: Settings, x: Tensor, weight: Tensor) -> Tensor:
    axes = tuple(range(settings.get("axis", -1) % x.ndim, x.ndim))
    return x * (x.square().mean(axes, keepdim=True) + _eps(settings)).rsqrt() * weight


def _eps(settings: Settings) -> float:
    return float(settings.get("epsilon", DEFAULT_EPS))


def recurrent(
    operator: str, settings: Settings, x: Tensor, parts: list[list[Tensor]], *rest: Any
) -> tuple[Tensor, ...]:
    """`parts` are its three inputs of weights, each cut into the tensors that torch has."""
    lengths, *given = (*rest, None, None, None)[:3]
    if lengths is not None and bool((lengths != len(x)).any()):
        raise ValueError("its recurrent layer gets sequences of several lengths")
    (inputs, hidden, biases), size = parts, settings["hidden_size"]
    own = [[inputs[at], hidden[at], *biases[2 * at : 2 * at + 2]] for at in range(len(inputs))]
    states = [x.new_zeros(len(own), x.shape[1], size) if one is None else one for one in given]
    name = operator.lower()
    if operator == "RNN":
        name += "_" + settings.get("activations", [b"Tanh"])[0].decode().lower()
    y, *last = getattr(torch, name)(
        x, states if operator == "LSTM" else states[0], [one for row in own for one in row],
        bool(biases), 1, 0.0, False, len(own) == 2, False,
    )  # fmt: skip
    return y.unflatten(2, (len(own), size)).transpose(1, 2), *last


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": _elementwise(torch.add),
    "BatchNormalization": _batch_norm,
    "Concat": lambda settings, *parts: torch.cat(parts, settings["axis"]),
    "Conv": _convolution,
    "ConvTranspose": _transposed,
    "Div": _elementwise(torch.div),
    "Einsum": lambda settings, *parts: torch.einsum(settings["equation"].decode(), *parts),
    "Expand": lambda _, x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": _flatten,
    "Gather": _gather,
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "Identity": lambda _, x: x,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "MatMul": lambda _, a, b: a @ b,
    "Mul": _elementwise(torch.mul),
    "RMSNormalization": _rms_norm,
    "Reshape": _reshape,
    "Shape": lambda s, x: torch.tensor(x.shape[s.get("start", 0) : s.get("end")], dtype=torch.long),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Sub": _elementwise(torch.sub),
    "Transpose": lambda settings, x: x.permute(settings.get("perm") or [*range(x.ndim)][::-1]),
    "Unsqueeze": _unsqueeze,
}
