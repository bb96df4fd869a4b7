"""A look at a few of a tensor's values. Importing this costs numpy's import, so do it late."""

import numpy as np

from ckpttool._tensor.blocks import numbers
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.views import packed


def first_values(tensor: LazyTensor, most: int = 4096) -> numbers.Array:
    """In row-major order and double precision. They are unverified, as that would read the rest."""
    data = packed(tensor).read(0, min(most, tensor.numel) * tensor.dtype.itemsize)
    return numbers.values(data, tensor.dtype).real.astype(np.float64)
