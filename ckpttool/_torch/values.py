"""Looking at a live tensor's values, and writing them."""

import torch
from torch import Tensor, nn

from ckpttool._torch.recording import STORAGE_DEVICES


def is_plain(tensor: Tensor) -> bool:
    """Whether it has ordinary elements in an ordinary storage."""
    if nn.parameter.is_lazy(tensor):
        return False
    special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout == torch.strided and not special


def same_values(a: Tensor, b: Tensor) -> bool:
    """Equality under which NaN equals itself."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.is_floating_point() and a.element_size() == 1:  # float8 has few kernels
        return torch.equal(a.view(torch.uint8), b.view(torch.uint8))
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def overwrite(buffer: Tensor, value: Tensor) -> None:
    """Write a buffer's values, also one that was made in inference mode."""
    is_special = buffer.is_inference() or buffer.requires_grad
    (buffer.data if is_special or buffer.device.type in STORAGE_DEVICES else buffer).copy_(value)
