"""A LoRA on bare parameters (`target_parameters`), which is how peft adapts experts.

The adapter's keys name only the module. Which parameter each pair of factors belongs to, and which
way round, is worked out here from the config and the shapes.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError, damaged
from ckpttool._base.keys import GlobSet, join, leaf, parent
from ckpttool._base.text import clipped, listed, shape_text
from ckpttool._io.folders.beside import ADAPTER_CONFIG
from ckpttool._io.folders.config import HEAD, keys_like, parts_of
from ckpttool._tensor.assembled import permuted, reshaped
from ckpttool._tensor.computed import cast, unrounded
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.views import packed
from ckpttool._weights.lora.keys import wrapped_module
from ckpttool._weights.lora.layers import does_not_fit, floating, with_update
from ckpttool._weights.lora.settings import Settings
from ckpttool._weights.lora.stored import Apart, LinkedBase, rows_of, stacked, transposed

Layers = Mapping[str, Mapping[str, Any]]  # a layer's path -> each role -> its tensor

_USUAL_ORDER = ("gate_up_proj", "up_proj", "down_proj")  # in which experts declare them
_TRANSPOSED_MODELS = ("gpt_oss",)  # whose experts declare `is_transposed`
_MOST_IN_A_MODULE = 6


class Parameter(NamedTuple):
    """What one pair of factors adapts."""

    name: str  # as the adapter spells it
    experts: int  # 1 for a matrix
    is_transposed: bool  # whether an expert's update is (B @ A).T


def parameters_of(
    layers: Layers,
    loaded: LinkedBase,
    config: Mapping[str, Any],
    adapter: Settings,
    prefix: str = "",
) -> dict[str, Parameter]:
    """Return the parameter of each layer that adapts one. `prefix` goes before their paths.

    `experts.base_layer` is `experts.gate_up_proj`, and `experts` is `experts.down_proj`.
    """
    wrappers: dict[str, list[str]] = {}
    for layer in sorted(layers, key=len, reverse=True):  # the innermost first
        wrappers.setdefault(wrapped_module(layer), []).append(layer)
    values: dict[str, dict[str, Any]] = {module: {} for module in wrappers}
    if adapter.has_parameters:
        tied = dict.fromkeys(keys_like(HEAD, [join(prefix, f"{one}.weight") for one in wrappers]))
        for key, value in (tied | loaded.entries()).items():
            name = key.removeprefix(f"{prefix}.")
            if parent(name) in values and adapter.is_parameter(name):
                values[parent(name)][name] = value
    found = {}
    for module, own in wrappers.items():
        if not values[module] and len(own) == 1:
            continue
        if not adapter.has_parameters:
            raise parameters_unknown(adapter, module)
        shapes = {name: getattr(value, "shape", ()) for name, value in values[module].items()}
        factors = [_factor_shapes(layers[layer], layer, adapter) for layer in own]
        ways = _paired(module, shapes, factors, loaded.order, adapter)
        declared = _declares_transposed(module, values[module], loaded, config)
        shown = {way[0] for name, way in ways.items() if len(way) == 1 and len(shapes[name]) == 3}
        for layer, (name, way) in zip(own, ways.items(), strict=True):
            is_transposed = _way_of_a_square(name, shown, declared, adapter) if way[1:] else way[0]
            found[layer] = Parameter(name, math.prod(shapes[name][:-2]) or 1, is_transposed)
    return found


def parameters_unknown(adapter: Settings, module: str) -> CheckpointError:
    return CheckpointError(
        f"{adapter.name} adapts parameters of {clipped(module, 120)}, but which is in no tensor",
        code="ambiguous-adapter",
        hint=f"put its {ADAPTER_CONFIG}, with target_parameters, beside it",
    )


def _factor_shapes(parts: Mapping[str, Any], layer: str, adapter: Settings) -> tuple[Shape, Shape]:
    if parts.keys() == {"down", "up"}:
        down, up = (floating(f"the LoRA of {layer}", parts[role]).shape for role in ("down", "up"))
        if len(down) == len(up) == 2 and down[0] == up[1]:
            return down, up
    raise damaged(adapter.name, f"the LoRA of {clipped(layer, 120)} is not a pair of factors")


def _ways(shape: Shape, down: Shape, up: Shape) -> list[bool]:
    """Return each value of `is_transposed` with which the factors fit a parameter."""
    update = up[0], down[1]
    if len(shape) != 3:
        return [False] * (shape in (update, ()))  # a tied head has no shape yet
    return [way for way in (False, True) if shape[1:] == (update[::-1] if way else update)]


def _paired(
    module: str,
    shapes: Mapping[str, Shape],
    factors: Sequence[tuple[Shape, Shape]],
    order: Sequence[str],
    adapter: Settings,
) -> dict[str, list[bool]]:
    """Return the parameters in the order of their `factors`, each with the ways that it fits."""
    fitting = []
    if len(shapes) == len(factors) <= _MOST_IN_A_MODULE:
        for names in itertools.permutations(shapes):
            pairs = zip(names, factors, strict=True)
            ways = {name: _ways(shapes[name], *own) for name, own in pairs}
            fitting += [ways] * all(ways.values())
    if len(fitting) == 1:
        return fitting[0]
    if not fitting:
        theirs = listed([f"{leaf(name)} {shape_text(shape)}" for name, shape in shapes.items()])
        ours = listed([shape_text((up[0], down[1])) for down, up in factors])
        has = f"has {theirs or 'none of its target_parameters'}"
        raise does_not_fit(adapter, f"{clipped(module, 120)} {has}, and the updates are {ours}")
    # peft wraps the parameters in the order in which the module declares them.
    order = order or [join(module, name) for name in _USUAL_ORDER]
    declared = [name for name in order if name in shapes]
    if usual := next((ways for ways in fitting if list(ways) == declared), None):
        return usual
    raise CheckpointError(
        f"nothing shows which LoRA of {clipped(module, 120)} is that of which parameter: "
        f"{listed([leaf(name) for name in shapes])}",
        code="ambiguous-adapter",
        hint="merge it with peft, by merge_and_unload()",
    )


def _declares_transposed(
    module: str, values: Mapping[str, Any], loaded: LinkedBase, config: Mapping[str, Any]
) -> bool | None:
    """Whether the module declares `is_transposed`, or None if only the built model would tell."""
    if loaded.transposed is not None:
        return module in loaded.transposed
    if any(isinstance(value, Apart) for value in values.values()):
        return False
    is_known = any(part.get("model_type") in _TRANSPOSED_MODELS for part in parts_of(config))
    return True if is_known else None


def _way_of_a_square(name: str, shown: set[bool], declared: bool | None, adapter: Settings) -> bool:
    """Whether the update of square experts is transposed. Raises if nothing shows it.

    `shown` is what the module's oblong parameters say; peft treats all of a module's alike.
    """
    if (stated := adapter.stated.transposed) is not None:
        return GlobSet(stated)(name)
    release = adapter.release()
    is_old = release < (0, 19) and (release < (0, 18) or not adapter.is_between_releases())
    # A file may hold an oblong parameter the other way round from the model, but not a square one.
    if len(shown) == 1 and (declared is not None or shown == {is_old}):
        return True in shown
    if is_old:
        return True
    is_settled = release > (0, 19, 1) or not adapter.is_between_releases()
    if declared is not None and is_settled:
        return declared != (release == (0, 19, 0))  # that one had its test backwards
    raise CheckpointError(
        f"the experts of {clipped(name, 120)} are square, so nothing shows which way round "
        "peft added their update",
        code="ambiguous-adapter",
        hint="say so in a recipe's step, as docs/lora.md shows: transposed = [globs] for the "
        "parameters whose update is transposed, or [] for none",
    )


def merged_parameter(
    key: str, value: Any, parts: Mapping[str, LazyTensor], parameter: Parameter, adapter: Settings
) -> LazyTensor | Apart:
    """Return the parameter with its update. Each expert has its own share of both factors."""
    down, up = parts["down"], parts["up"]
    shape = value.shape if isinstance(value, Apart) else floating(key, value).shape
    count = parameter.experts
    rank, odd = divmod(down.shape[0], count)
    # Half as many experts would pass for twice the rank.
    is_rank = count == 1 or adapter.parameter_rank(parameter.name) in (None, rank)
    fits = parameter.is_transposed in _ways(shape, down.shape, up.shape)
    if odd or not is_rank or not fits or math.prod(shape[:-2]) != count:
        factors = listed([shape_text(up.shape), shape_text(down.shape)])
        raise does_not_fit(adapter, f"{key} is {shape_text(shape)}, and its LoRA {factors}")
    scale = adapter.parameter_scale(parameter.name, rank)
    if len(shape) == 2:
        return with_update(value, down, up, scale, False, key)
    # A is [experts, rank, in], but B is [out, rank, experts].
    right = reshaped(down, (count, rank, down.shape[1]))
    left = permuted(up, [up.shape[:1], (rank, count)], (2, 0, 1))
    if parameter.is_transposed:
        left, right = transposed(right, 1, 2), transposed(left, 1, 2)

    def updated(number: int, start: int, rows: LazyTensor) -> LazyTensor:
        factors = rows_of(right, number), rows_of(left, number, start, rows.shape[0])
        return with_update(floating(key, rows), *factors, scale, False, key)

    if isinstance(value, Apart):
        return value.with_parts(updated)
    wide = unrounded(reshaped(value, shape))
    return stacked(
        value,
        lambda number: packed(cast(updated(number, 0, rows_of(wide, number)), value.dtype, key)),
        count,
        [wide.storage, down.storage, up.storage],
    )
