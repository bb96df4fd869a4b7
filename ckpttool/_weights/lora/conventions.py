"""The usual differences between a file's keys and a model's names, which need no library to undo.

Each is applied only to a module that the adapter names, and only if one of the base's fits it.
"""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ckpttool._base.keys import join, leaf, parent
from ckpttool._weights.lora.keys import weight_key
from ckpttool._weights.lora.stored import Link, LinkedBase, apart_link, fused_link, need_alike
from ckpttool._weights.steps.base import Unsuited

_OUTER_WRAPPERS = r"^((model|language_model|backbone)\.)+"
# Not at the start, where they tell CLIP's two halves apart.
_INNER_WRAPPERS = r"(?<=\w)\.(vision|text)_model(?=\.)"
_ONE_EXPERT = r"(.+\.experts)\.([0-9]{1,9})\.(\w+)"
# The names of one expert's layers, by the parameter whose rows they are. The gate comes first.
_EXPERTS = (
    {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
    {"up_proj": ("up_proj",), "down_proj": ("down_proj",)},
)


def by_convention(
    base: Mapping[str, Any], layers: Collection[str], others: Collection[str]
) -> LinkedBase:
    """Link the base's keys to these modules: the adapter's `layers`, and `others` that it holds.

    `language_model.model.layers.0.block_sparse_moe.experts.{0..7}.w2.weight` becomes
    `model.language_model.layers.0.mlp.experts.down_proj`.
    """
    wanted = dict.fromkeys([*layers, *others])
    stored = _Modules(base, wanted, keeps_start=any(weight_key(one, base) for one in layers))
    links: dict[str, list[Link]] = {}  # by the module in the files
    for module in wanted:
        with contextlib.suppress(Unsuited):  # the module is then found to be absent
            if (path := stored.find(module)) is not None and path not in links:
                moved = stored.keys.get(path, ()) if path != module else ()
                own = [Link([key], {join(module, leaf(key)): base[key]}) for key in moved]
                links[path] = [*own, *_from_apart(base, path, module, stored.experts.get(path, {}))]
            elif path is None and (match := re.fullmatch(_ONE_EXPERT, module)):
                path = stored.find(match[1])
                if path is not None and path not in links:
                    links[path] = list(_from_fused(base, path, match[1], match[3], stored))
    return LinkedBase(base, [link for own in links.values() for link in own])


class _Modules:
    """The modules that the base's keys imply."""

    def __init__(self, base: Collection[str], wanted: Collection[str], keeps_start: bool) -> None:
        self._wanted, self._keeps_start = wanted, keeps_start
        self.keys: dict[str, list[str]] = {}
        for key in base:
            self.keys.setdefault(parent(key), []).append(key)
        self.experts: dict[str, dict[str, int]] = {}  # each layer's name, and how many there are
        for path in self.keys:
            if ".experts." in path and (match := re.fullmatch(_ONE_EXPERT, path)):
                counts = self.experts.setdefault(match[1], {})
                counts[match[3]] = counts.get(match[3], 0) + 1
        self._alike: dict[str, list[str]] = {}

    def find(self, module: str) -> str | None:
        """Return the one path that this module has in the files, if there is one."""
        if module in self.keys or module in self.experts:
            return module
        for path in () if self._alike else self.keys | self.experts:
            self._alike.setdefault(self._bare(path), []).append(path)
        alike = self._alike.get(self._bare(module), [])
        return alike[0] if len(alike) == 1 and alike[0] not in self._wanted else None

    def _bare(self, path: str) -> str:
        path = path if self._keeps_start else re.sub(_OUTER_WRAPPERS, "", path)
        return re.sub(_INNER_WRAPPERS, "", path).replace(".block_sparse_moe.", ".mlp.")


def _from_apart(
    base: Mapping[str, Any], path: str, module: str, counts: Mapping[str, int]
) -> Iterator[Link]:
    """Link each expert's own layers to the parameters in which transformers 5 fuses them."""
    for names in _EXPERTS:
        if counts.keys() == {layer for own in names.values() for layer in own}:
            numbers = range(max(counts.values()))
            for name, own in names.items():
                keys = [[f"{path}.{number}.{layer}.weight" for number in numbers] for layer in own]
                yield apart_link(base, join(module, name), keys)


def _from_fused(
    base: Mapping[str, Any], path: str, module: str, layer: str, stored: _Modules
) -> Iterator[Link]:
    """Link fused parameters to each expert's own layers, of which `layer` is one."""
    names = next((one for one in _EXPERTS if any(layer in own for own in one.values())), {})
    if names.keys() != {leaf(key) for key in stored.keys.get(path, ())} or not names:
        return
    first, down = (base[join(path, name)] for name in names)
    for tensor in (first, down):
        need_alike([tensor])
    if len(down.shape) == 3 and first.shape == (down.shape[0], 2 * down.shape[2], down.shape[1]):
        for name, own in names.items():
            keys = [[f"{module}.{n}.{one}.weight" for one in own] for n in range(down.shape[0])]
            yield fused_link(base, join(path, name), keys)
