"""Lists the GPUs as CUDA numbers them. Run as a program, it prints them as JSON.

Only the driver knows how CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER number the cards, and asking
it fixes that numbering for the life of a process. So a short-lived one asks. It opens no context.
"""

import ctypes
import json
import sys
import uuid
from typing import Any

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


def list_cards(cuda: Any) -> list[tuple[str, str]]:
    """The UUID and product name of each visible device. Raises OSError if the driver fails."""

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(cuda, function)(*arguments):
            raise OSError(f"the CUDA driver's {function} failed with error {status}")

    def identity(function: str, device: ctypes.c_int) -> uuid.UUID:
        raw = ctypes.create_string_buffer(16)
        call(function, raw, device)
        return uuid.UUID(bytes=raw.raw)

    if cuda.cuInit(0) == _NO_DEVICE:
        return []
    call("cuInit", 0)
    count, cards = ctypes.c_int(), []
    call("cuDeviceGetCount", ctypes.pointer(count))
    for index in range(count.value):
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        call("cuDeviceGet", ctypes.pointer(device), index)
        call("cuDeviceGetName", name, len(name), device)
        # The two calls differ only for a MIG instance, where the older one names the whole card.
        card, own = identity("cuDeviceGetUuid", device), identity("cuDeviceGetUuid_v2", device)
        cards.append((f"{'GPU' if own == card else 'MIG'}-{own}", name.value.decode()))
    return cards


def _survey() -> dict[str, Any]:
    try:
        cards = list_cards(ctypes.CDLL(LIBRARY))
    except (OSError, AttributeError) as error:
        return {"cards": [], "why": str(error)}
    if not cards:
        return {"cards": [], "why": "the CUDA driver shows no device"}
    import torch

    if not torch.cuda.is_available():
        return {"cards": [], "why": f"torch {torch.__version__} cannot use this machine's CUDA"}
    return {"cards": cards, "why": ""}


if __name__ == "__main__":
    print(json.dumps(_survey()))
