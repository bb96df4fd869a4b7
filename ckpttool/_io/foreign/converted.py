"""Telling Keras' and Flax's weights by their keys, once they are in a file of another format."""

import re
from collections.abc import Mapping
from typing import Any

from ckpttool._base.keys import join, leaf, parent
from ckpttool._tensor.lazy import LazyTensor

_KERAS_3 = r"(.+\.)?vars\.[0-9]+"
_KERAS_2 = r"([^.]+)\.(.+\.)?\1(_[0-9]+)?\.[^.]+|(sequential|functional)(_[0-9]+)?\..+"
_ONLY_KERAS = frozenset({"recurrent_kernel", "depthwise_kernel", "moving_variance"})
_LINEN = r"params\..+|(.+\.)?[A-Z]\w*_[0-9]+\.(kernel|embedding)"


def framework_by_keys(root: Mapping[Any, Any]) -> str | None:
    """`keras` or `flax`. A `kernel` alone shows neither, since a torch layer may have one too."""
    shapes = {str(key): one.shape for key, one in root.items() if isinstance(one, LazyTensor)}
    leaves = set(map(leaf, shapes))
    matrices = {leaf(key) for key, shape in shapes.items() if len(shape) > 1}
    if not shapes or not {"weight", "weight_ih_l0"}.isdisjoint(matrices):
        return None
    if all(re.fullmatch(_KERAS_3, key) for key in shapes) or leaves & _ONLY_KERAS:
        return "keras"
    if 2 * sum(bool(re.fullmatch(_KERAS_2, key)) for key in shapes) > len(shapes):
        return "keras"
    if any(re.fullmatch(_LINEN, key) for key in shapes):
        return "flax"

    def is_a_convolution(key: str) -> bool:
        """Whether it is a kernel with its outputs last, where torch has them first."""
        shape, bias = shapes[key], shapes.get(join(parent(key), "bias"))
        return leaf(key) == "kernel" and len(shape) > 2 and bias == shape[-1:] != shape[:1]

    # NNX's modules have only the names that their authors gave them.
    is_nnx = {"scale", "mean", "var"} <= leaves or any(map(is_a_convolution, shapes))
    return "flax" if is_nnx and "weight" not in leaves else None
