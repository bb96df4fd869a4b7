"""What stock `torch.load(weights_only=True)` would refuse."""

from collections.abc import Iterable

from ckpttool._tensor import dtypes
from ckpttool._tensor.tree import PLAIN_CLASSES, Global, is_torch_constant

_REBUILDS = (
    "tensor", "tensor_v2", "tensor_v3", "parameter", "parameter_with_state", "qtensor",
    "sparse_tensor", "nested_tensor", "meta_tensor_no_storage", "wrapper_subclass",
    "device_tensor_from_cpu_tensor", "device_tensor_from_numpy",
)  # fmt: skip
_ALLOWED = frozenset(
    {
        *PLAIN_CLASSES,
        *(f"torch._utils._rebuild_{name}" for name in _REBUILDS),
        *(
            f"{module}.{name.removesuffix('Storage')}{kind}"
            for module in ("torch", "torch.cuda")
            for name in dtypes.BY_STORAGE_CLASS
            for kind in ("Storage", "Tensor")
        ),
        "_codecs.encode",
        "builtins.bytearray",
        "builtins.complex",
        "builtins.set",
        "collections.OrderedDict",
        "torch.Size",
        "torch.Tensor",
        "torch._tensor._rebuild_from_type_v2",
        "torch.nn.parameter.Parameter",
        "torch.storage.TypedStorage",
        "torch.storage.UntypedStorage",
    }
)


def blockers(names: Iterable[Global], protocol: int = 2) -> list[str]:
    """The classes and functions that it does not know, and a protocol that it does not read."""
    found = {str(name) for name in names if not is_torch_constant(name)} - _ALLOWED
    other_protocol = [] if protocol in (2, 3) else [f"pickle protocol {protocol or '0 or 1'}"]
    return sorted(found) + other_protocol
