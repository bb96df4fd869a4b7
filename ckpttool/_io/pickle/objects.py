"""What a pickle's names and calls mean to us: a few plain types, and inert records for the rest."""

import _compat_pickle
from collections.abc import Callable, Iterable
from typing import Any

from ckpttool._base import limits
from ckpttool._tensor import dtypes
from ckpttool._tensor.tree import (
    PLAIN_CLASSES,
    ByteString,
    Global,
    Instance,
    Ordered,
    Size,
    is_torch_constant,
)

# What stock `torch.load(weights_only=True)` would refuse.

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
    """What `weights_only=True` would stop at: unknown classes and functions, or the protocol."""
    found = {str(name) for name in names if not is_torch_constant(name)} - _ALLOWED
    other_protocol = [] if protocol in (2, 3) else [f"pickle protocol {protocol or '0 or 1'}"]
    return sorted(found) + other_protocol


_LARGEST_KEY = 256  # objects in a key that is a tuple
_MOST_COLLISIONS = 64


class Builder:
    """Builds the objects of Python's own pickles. Subclasses add torch's."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.globals: dict[tuple[str, str], Global] = {}  # everything that was named
        self._copied = 0
        self._position = 0
        self._keys_by_hash: dict[int, set[Any]] = {}
        # Looked up by id(): each name has one Global, and hashing it would cost more.
        self._makers: dict[int, Callable[..., Any]] = {}

    def maker_of(self, name: str) -> Callable[..., Any] | None:
        """Our own stand-in for a callable. It may return NotImplemented to stay inert."""
        makers: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": self._ordered,
            "_codecs.encode": self._encode,
            "builtins.bytes": lambda *parts: NotImplemented if parts else b"",
            "builtins.bytearray": self._bytearray,
            "builtins.set": self._set,
            "builtins.frozenset": lambda items=(): frozenset(self._set(items)),
            "builtins.complex": lambda real, imaginary: complex(real + 0.0, imaginary + 0.0),
            "torch.Size": self._size,
        }
        return makers.get(name)

    def persistent(self, identifier: Any) -> Any:
        raise ValueError("a persistent id outside a torch file")

    def embeds_storage(self, maker: Any) -> bool:
        """Whether the bytes about to be passed to `maker` are tensor data."""
        return False

    def named(self, module: Any, name: Any, protocol: int) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError("a name that is not text")
        if len(module) + len(name) > 4096 or "\n" in module + name:
            raise ValueError("an impossible name")
        if protocol < 3:  # these spell names as Python 2 did
            renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
            module, name = _compat_pickle.NAME_MAPPING.get((module, name), renamed)
        if (module, name) not in self.globals:
            found = self.globals[module, name] = Global(module, name)
            if maker := self.maker_of(str(found)):
                self._makers[id(found)] = maker
        return self.globals[module, name]

    def call(self, maker: Any, arguments: Any, position: int = 0) -> Any:
        if type(arguments) is not tuple:
            raise TypeError("arguments that are not a tuple")
        self._position = position or self._position
        own = self._makers.get(id(maker))
        made = NotImplemented if own is None else own(*arguments)
        return Instance(maker, arguments) if made is NotImplemented else made

    def new(self, cls: Any, arguments: Any, keywords: Any = None) -> Any:
        if keywords:
            return Instance(Global("copyreg", "__newobj_ex__"), (cls, arguments, keywords))
        made = self.call(cls, arguments)
        if isinstance(made, Instance):
            made.is_new = True
        return made

    def set_state(self, target: Any, state: Any) -> None:
        if isinstance(target, Instance):
            target.state = state
        elif isinstance(target, Ordered) and isinstance(state, dict):
            target.attributes = state
        else:
            raise TypeError(f"state for a {type(target).__name__}")

    def append(self, target: Any, items: list[Any]) -> None:
        list.extend(target.items if isinstance(target, Instance) else target, items)

    def set_items(self, target: Any, items: list[Any]) -> None:
        mapping = target.entries if isinstance(target, Instance) else target
        if not isinstance(mapping, dict) or len(items) % 2:
            raise TypeError("entries for something that is no dict")
        keys = [key if type(key) is str else self._hashable(key) for key in items[::2]]
        dict.update(mapping, zip(keys, items[1::2], strict=True))

    def add(self, target: Any, items: Iterable[Any]) -> None:
        set.update(target, map(self._hashable, items))

    def _hashable(self, key: Any) -> Any:
        """Return `key` if it is safe to hash: deep tuples crash Python, and collisions stall it."""
        if isinstance(key, str) or (type(key) is int and -1 << 32 < key < 1 << 32):
            return key
        parts = [key]
        for part in parts:
            if isinstance(part, (tuple, frozenset)):
                parts += part if len(part) <= _LARGEST_KEY else [None] * _LARGEST_KEY
            if len(parts) > _LARGEST_KEY or (isinstance(part, int) and part.bit_length() > 2040):
                raise limits.exceeded(self.name, "it has an enormous dict key")
        rivals = self._keys_by_hash.setdefault(hash(key), set())
        rivals.add(key)
        if len(rivals) > _MOST_COLLISIONS:
            raise limits.exceeded(self.name, "its dict keys are made to collide")
        return key

    def _copying(self, source: Any) -> Any:
        """Count a copy of `source` against a limit, as a pickle can ask for one in a few bytes."""
        self._copied += len(source)
        if self._copied > 4 * self._position + limits.MIB:
            raise limits.exceeded(self.name, "its pickle copies the same data over and over")
        return source

    def _ordered(self, pairs: Any = ()) -> Ordered:
        made = Ordered()
        if pairs:  # Python 2 passes the items as an argument
            for key, value in self._copying(pairs):
                self.set_items(made, [key, value])
        return made

    def _encode(self, text: Any, encoding: Any = None) -> Any:
        """Protocol 2's spelling of bytes. Any other codec would mean importing it."""
        if not isinstance(text, str) or encoding not in ("latin1", "latin-1"):
            return NotImplemented
        return self._copying(text).encode("latin-1")

    def _bytearray(self, data: Any = b"", encoding: Any = None) -> Any:
        if isinstance(data, str):
            data = data.raw if isinstance(data, ByteString) else data.encode("latin-1")
        return bytearray(self._copying(data)) if isinstance(data, bytes) else NotImplemented

    def _set(self, items: Any = ()) -> set[Any]:
        made: set[Any] = set()
        self.add(made, self._copying(items))
        return made

    def _size(self, sizes: Any = ()) -> Size:
        if not all(type(size) is int for size in self._copying(sizes)):
            raise TypeError("a size that is no integer")
        return Size(sizes)
