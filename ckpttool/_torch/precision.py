"""Switching off the shortcuts with which torch computes float32 in fewer bits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_OPERATIONS = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Compute without TF32 on GPUs, or bfloat16 on CPUs, which would hide real differences.

    Torch has older settings, and since 2.9 one for each operation. Reading an older one raises if
    the two kinds disagree, so both are set, and the user's mixture is put back afterwards.
    """
    core: Any = torch._C
    operations = _OPERATIONS if hasattr(core, "_get_fp32_precision_getter") else []
    before = [core._get_fp32_precision_getter(*operation) for operation in operations]

    def set_each(values: list[str]) -> None:
        for operation, value in zip(operations, values, strict=True):
            core._set_fp32_precision_setter(*operation, value)

    def older(read: Any) -> Any:
        """An older setting can be read only while the newer ones agree with it."""
        for cuda, cpu in (("ieee", "ieee"), ("tf32", "tf32"), ("tf32", "bf16")):
            set_each([cuda if backend == "cuda" else cpu for backend, _ in operations])
            with contextlib.suppress(RuntimeError):
                return read()
        raise AssertionError("no setting of the operations agrees with the older one")

    matmul = older(torch.get_float32_matmul_precision)
    cudnn = older(lambda: torch.backends.cudnn.allow_tf32)
    try:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        set_each(["ieee"] * len(operations))
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        torch.backends.cudnn.allow_tf32 = cudnn
        set_each(before)
