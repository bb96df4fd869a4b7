"""Merging one module's LoRA, after checking that it fits the module's weight.

The merged tensors are computed a block of rows at a time in float32, and rounded once.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from math import prod
from typing import Any

from ckpttool._base.errors import CheckpointError, damaged, unsupported
from ckpttool._base.hints import Words, phrase
from ckpttool._base.keys import GlobSet, join, leaf, parent
from ckpttool._base.text import clipped, listed, shape_text
from ckpttool._conventions.layouts import CONV1D_MODELS, CONV1D_NAMES
from ckpttool._io.folders.beside import ADAPTER_CONFIG
from ckpttool._io.folders.config import HEAD, keys_like, parts_of
from ckpttool._tensor.assembled import joined, narrowed, permuted, reshaped
from ckpttool._tensor.computed import cast, elementwise, quietly, unrounded
from ckpttool._tensor.dtypes import FLOAT64
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import describe
from ckpttool._weights.lora.keys import weight_key
from ckpttool._weights.lora.settings import Settings, base_of
from ckpttool._weights.transforms.base import ColumnSums, computed


def _matrix(tensor: LazyTensor, is_transposed: bool) -> LazyTensor:
    shape = tensor.shape[0], prod(tensor.shape[1:])
    flat = reshaped(tensor, shape)
    return permuted(flat, [shape[:1], shape[1:]], (1, 0)) if is_transposed else flat


def with_update(
    weight: LazyTensor,
    down: LazyTensor,
    up: LazyTensor,
    scale: float,
    is_transposed: bool,
    key: str,
) -> LazyTensor:
    """Return W + scale * (B @ A), with the product transposed if the weight is stored so."""
    left, right = (_matrix(t, is_transposed) for t in ((down, up) if is_transposed else (up, down)))

    def updated(blocks: Iterator[Any]) -> Any:
        rows, update = next(blocks), next(blocks) @ next(blocks)
        update *= scale
        if rows.itemsize > update.itemsize:
            return rows + update
        update += rows
        return update

    return computed(
        [weight, left], updated, weight.shape, key, rows=weight.shape[0], shared=[right]
    )


def with_magnitude(
    weight: LazyTensor, magnitude: LazyTensor, is_transposed: bool, key: str
) -> LazyTensor:
    """Apply DoRA: scale each output unit's weights to the length that was learnt for it."""
    wide, magnitude = unrounded(weight), reshaped(magnitude, (magnitude.numel,))

    def by_row(blocks: Iterator[Any]) -> Any:
        rows = next(blocks)
        return rows * (next(blocks) / (rows * rows).sum(1, keepdims=True) ** 0.5)

    def by_column(blocks: Iterator[Any]) -> Any:
        rows = next(blocks)
        return rows * (next(blocks) / next(blocks)).astype(rows.dtype)

    by_rows = functools.partial(computed, rows=weight.shape[0], dtype=weight.dtype)
    if not is_transposed:
        return by_rows([wide, magnitude], by_row, weight.shape, key)
    lengths = ColumnSums(wide, lambda x: x * x, lambda total: total**0.5)
    norms = LazyTensor.dense(FLOAT64, magnitude.shape, lengths)
    return by_rows([wide], by_column, weight.shape, key, shared=[magnitude, norms])


def with_bias(bias: LazyTensor, update: LazyTensor, scale: float, key: str) -> LazyTensor:
    add = quietly(lambda blocks: next(blocks) + scale * next(blocks))
    return elementwise([bias, update], add, bias.dtype, key)


def with_rows(weight: LazyTensor, rows: Sequence[int], new: LazyTensor, key: str) -> LazyTensor:
    """Return the weight with each of these rows replaced by the next row of `new`."""
    parts: list[LazyTensor] = []
    new, start = cast(new, weight.dtype, key), 0
    for row, place in sorted({row: place for place, row in enumerate(rows)}.items()):
        parts += narrowed(weight, 0, start, row - start), narrowed(new, 0, place, 1)
        start = row + 1
    return joined([*parts, narrowed(weight, 0, start, weight.shape[0] - start)], 0)


# Telling a square `nn.Linear` from GPT-2's `Conv1D`, which stores its weight transposed.
#
# The config's `fan_in_fan_out` is no answer: peft flips it layer by layer, and saves the last
# value.


class Orientation:
    def __init__(self, base: Mapping[str, Any], config: Mapping[str, Any], adapter: Settings):
        self._base, self._adapter = base, adapter
        self._types = [part["model_type"] for part in parts_of(config) if "model_type" in part]

    @functools.cached_property
    def _evident(self) -> dict[bool, set[str]]:
        """The names of the layers that their bias shows to be transposed, and of the others."""
        found: dict[bool, set[str]] = {True: set(), False: set()}
        for key, value in self._base.items():
            shape = getattr(value, "shape", None) or ()
            bias = getattr(self._base.get(f"{parent(key)}.bias"), "shape", None)
            is_oblong = leaf(key) == "weight" and len(set(shape)) == len(shape) == 2
            if is_oblong and bias in (shape[:1], shape[1:]):
                found[bias == shape[1:]].add(leaf(parent(key)))
        return found

    def is_transposed(self, module: str) -> bool:
        """Whether a square layer stores its weight transposed. Raises if nothing shows it."""
        if (stated := self._adapter.stated.transposed) is not None:
            return GlobSet(stated)(module)
        if f"{module}.bias" not in self._base:  # Conv1D always has one
            return False
        transposed, plain = self._evident[True], self._evident[False]
        is_flagged = bool(self._adapter.config.get("fan_in_fan_out"))
        if leaf(module) in CONV1D_NAMES:
            signs = {bool(transposed & CONV1D_NAMES), not plain & CONV1D_NAMES}
            if len(signs) == 1:
                return signs.pop()
            if any(kind in CONV1D_MODELS for kind in self._types) and not plain & CONV1D_NAMES:
                return True
            if self._types and not is_flagged and not transposed:
                return False
        elif transposed <= CONV1D_NAMES and (transposed or not is_flagged):
            return False
        raise CheckpointError(
            f"{module} is square, so nothing shows whether it is a Linear or a Conv1D, "
            "whose weight is transposed",
            code="ambiguous-adapter",
            hint="say so in a recipe's step, as docs/lora.md shows: transposed = [globs] for the "
            "Conv1D layers, or [] for none",
        )


def does_not_fit(adapter: Settings, evidence: str, advice: Words = "") -> CheckpointError:
    hint = phrase("pass the model that it was trained on{}{}", base_of(adapter.config), advice)
    return CheckpointError(f"{adapter.name} does not fit: {evidence}", code="mismatch", hint=hint)


def merged_layer(
    base: Mapping[str, Any],
    module: str,
    parts: Mapping[str, Any],
    adapter: Settings,
    orientation: Orientation,
    own_name: str,
    share: float,
) -> dict[str, LazyTensor]:
    """The module's new tensors, with this `share` of its update.

    `parts` are by role; `own_name` is its path in the adapter.
    """
    key = weight_key(module, base)
    assert key is not None
    weight = floating(key, base[key])
    parts = {role: floating(f"the LoRA of {module}", value) for role, value in parts.items()}
    made = {key: weight}
    if _has_more_inside(module, parts, base):
        what = f"a LoRA on {clipped(module, 120)}, whose other parts do not act on the update"
        raise unsupported(adapter.name, what, "use it unmerged, with peft")
    if tokens := parts.pop("tokens", None):
        made[key] = weight = _with_tokens(weight, tokens, adapter, own_name, key)
    if not parts:
        return made
    kind = "embedding " * ("embedding down" in parts)
    down, up = parts.pop(f"{kind}down", None), parts.pop(f"{kind}up", None)
    magnitude, bias = parts.pop("magnitude", None), parts.pop("up bias", None)
    is_lacking = adapter.config.get("use_dora") and not magnitude
    is_lacking = is_lacking or (adapter.config.get("lora_bias") and not bias)
    if not (down and up) or parts or is_lacking:
        raise damaged(adapter.name, f"a part of the LoRA of {clipped(module, 120)} is missing")
    shape = (*up.shape[:1], *down.shape[1:])
    is_sound = len(down.shape) > 1 and up.shape[1:2] == down.shape[:1]
    is_sound &= all(size == 1 for size in up.shape[2:]) and len(up.shape) == len(down.shape)
    fits = weight.shape == shape and not kind, weight.shape == shape[::-1] and len(shape) == 2
    if not is_sound or not any(fits) or (magnitude and magnitude.numel != shape[0]):
        factors = listed([shape_text(one.shape) for one in (up, down, magnitude) if one])
        raise does_not_fit(adapter, f"{key} is {shape_text(weight.shape)}, and its LoRA {factors}")
    is_transposed = orientation.is_transposed(module) if all(fits) else fits[1]
    scale = share * adapter.scale(own_name, down.shape[0])
    made[key] = with_update(weight, down, up, scale, is_transposed, key)
    if magnitude:
        made[key] = with_magnitude(made[key], magnitude, is_transposed, key)
    if bias:
        name = join(module, "bias")
        if getattr(base.get(name), "shape", None) != bias.shape:
            raise does_not_fit(adapter, f"its lora_bias needs {name}, of {shape_text(bias.shape)}")
        made[name] = with_bias(floating(name, base[name]), bias, scale, name)
    return made


def _has_more_inside(module: str, roles: Collection[str], keys: Collection[str]) -> bool:
    """Whether an embedding has layers of its own, or a head has a scale as Dory's does."""
    if {"tokens", "embedding down"} & {*roles} and any(parent(parent(k)) == module for k in keys):
        return True
    is_head = "down" in roles and bool(keys_like(HEAD, [f"{module}.weight"]))
    return is_head and f"{module}.logit_scale" in keys


def floating(what: str, value: Any) -> LazyTensor:
    is_dense = isinstance(value, LazyTensor) and value.dtype.kind == "float"
    if is_dense and not value.dtype.is_float8 and value.numel and value.shape:
        return value  # type: ignore[no-any-return]
    hint: Words = phrase("{dequantize} computes plain weights first")
    if is_dense and value.dtype.is_float8:
        hint = phrase("{fold} applies its scales first; or {}", hint)
    message = f"{clipped(what, 120)} is {describe(value)}, and a merge needs plain floating values"
    raise CheckpointError(message, code="unsupported-value", hint=getattr(value, "remedy", hint))


def _with_tokens(
    weight: LazyTensor, new: LazyTensor, adapter: Settings, module: str, key: str
) -> LazyTensor:
    if (rows := adapter.token_rows(module)) is None:
        raise CheckpointError(
            f"{adapter.name} has trainable tokens, but which rows they are is in no tensor",
            code="ambiguous-adapter",
            hint=f"put its {ADAPTER_CONFIG}, with trainable_token_indices, beside it",
        )
    if new.shape != (len(rows), *weight.shape[1:]) or not all(
        0 <= r < weight.shape[0] for r in rows
    ):
        found = f"{key} is {shape_text(weight.shape)}, and its tokens are {shape_text(new.shape)}"
        raise does_not_fit(adapter, f"{found}, for rows up to {max(rows, default=0):,}")
    return with_rows(weight, rows, new, key)
