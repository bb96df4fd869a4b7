"""The steps that make plain weights of whatever is stored in parts."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from math import prod
from typing import Any, ClassVar

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.keys import GlobSet, folded, globs_for, join, parent
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import clipped, listed, shape_text
from ckpttool._conventions.names import FOLDABLE
from ckpttool._tensor.assembled import narrowed, reshaped
from ckpttool._tensor.computed import keeping_ties
from ckpttool._tensor.dtypes import FLOAT32
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.tree import describe
from ckpttool._weights.leftovers import reparametrized
from ckpttool._weights.lora.keys import is_unmerged
from ckpttool._weights.lora.merging import MergeOwn
from ckpttool._weights.lora.settings import Stated
from ckpttool._weights.quantized import scale_keys
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import (
    Applied,
    Binder,
    Bound,
    Edit,
    RecipeStep,
    Step,
    Unsuited,
    one_after_another,
    one_or_list,
)
from ckpttool._weights.steps.rebuild import Rebuild
from ckpttool._weights.transforms.base import Task, computed
from ckpttool._weights.transforms.folds import Fold

_USUAL_BLOCK = 128
_FOR_ACTIVATIONS = ("input_scale", "activation_scale", "scale_input")  # a plain layer has no use


@dataclass(frozen=True, eq=False)
class FoldParts(Rebuild):
    """Fold one kind of reparametrization: `fc.weight_g` and `fc.weight_v` become `fc.weight`."""

    transform: Fold

    def options(self) -> list[Option]:
        return [Option("fold")]

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        own = dict.fromkeys(task.destinations[0] for task in self.tasks)
        others = [t for t in _tasks(state, self.transform.kind) if t.destinations[0] not in own]
        names = [k for t in others for k in (*t.sources, *t.destinations, parent(t.sources[0]))]
        globs = globs_for(list(own), names) if others else ["*"]
        return [{"fold": one_or_list(globs), **self.transform.settings()}]


def _tasks(state: StateDict, kind: str) -> list[Task]:
    """Return a task for each weight that is stored under this kind of reparametrization."""
    found = reparametrized(state.entries).items()
    return [Task(keys, (plain,)) for plain, (scheme, keys) in found if scheme.kind == kind]


@dataclass(frozen=True, eq=False)
class ApplyScales(Step):
    """`fc.weight` in float8 and `fc.weight_scale_inv` become `fc.weight` in float32."""

    name = "apply-scales"
    reasons = ("folded",)

    block: Shape | None = None  # the rows and columns that share a scale; by default the config's

    def apply(self, state: StateDict) -> Applied:
        entries = state.entries
        if not (scales := scale_keys(entries)):
            return Applied(state)
        stated, used = self.block or stated_block(state), set()

        def scaled(key: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
            weight, scale = inputs
            block = _block(weight, scale, stated, key)
            used.add(block if scale.shape[-1] > 1 else None)
            return _multiplied(weight, scale, block, key)

        pairs = {key: _checked(key, scale, entries) for key, scale in scales.items()}
        made, edits = keeping_ties(pairs, scaled), []
        for key, scale in scales.items():
            others = (join(parent(key), name) for name in _FOR_ACTIVATIONS)
            edits.append(Edit((key, scale, *filter(entries.__contains__, others)), (key,), self))
        gone = {key for edit in edits for key in edit.sources[1:]}
        rest = {key: made.get(key, value) for key, value in entries.items() if key not in gone}
        message = f"multiplied {listed(folded(scales), 3)} by their scales, giving float32"
        if not stated and (blocks := sorted(filter(None, used))):
            sizes = listed([f"{rows}x{columns}" for rows, columns in blocks])
            message += f"; no config says how large the blocks are, so they were taken as {sizes}"
        return Applied(state.but(entries=rest), edits, [Note("folded", message)])

    def options(self) -> list[Option]:
        return [Option("fold")]

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        block = self.block or stated_block(state)
        return [{"fold": "*", "kind": "fp8", **({"block": list(block)} if block else {})}]


def stated_block(state: StateDict) -> Shape | None:
    """Return the block size in the config, as transformers or compressed-tensors writes it."""
    configs = ((model.settings() or {}).get("quantization_config") for model in state.models())
    settings: Any = next(filter(None, configs), None)
    try:
        groups = (group["weights"] for group in settings.get("config_groups", {}).values())
        found = [settings.get("weight_block_size"), *(g.get("block_structure") for g in groups)]
    except (AttributeError, KeyError, TypeError):
        return None
    blocks = (one for one in found if isinstance(one, list) and [*map(type, one)] == [int, int])
    return next((tuple(block) for block in blocks if min(block) > 0), None)


def _checked(key: str, name: str, entries: Mapping[str, Any]) -> list[LazyTensor]:
    weight, scale = entries[key], entries[name]
    if not isinstance(scale, LazyTensor) or scale.dtype.kind != "float" or not scale.numel:
        raise Unsuited(f"{clipped(name, 120)} is {describe(scale)}, and no factor")
    if f"{key}_zero_point" in entries:
        raise Unsuited(f"{clipped(key, 120)} also has a zero point")
    if len(weight.shape) < 2 or not weight.numel:
        raise Unsuited(f"{clipped(key, 120)} is {describe(weight)}, and no matrix")
    # As many dimensions as the weight: one scale for all, for each matrix, or for each row.
    shape = scale.shape if scale.numel > 1 else ()
    if len(shape) < len(weight.shape) and shape == weight.shape[: len(shape)]:
        scale = reshaped(scale, shape + (1,) * (len(weight.shape) - len(shape)))
    return [weight, scale]


def _block(weight: LazyTensor, scale: LazyTensor, stated: Shape | None, key: str) -> Shape:
    """Return how many rows and columns of the weight share one scale."""
    sizes, counts = weight.shape[-2:], scale.shape[-2:]
    is_stack = len(scale.shape) == len(weight.shape) and (
        scale.shape[:-2] == weight.shape[:-2] or scale.numel == 1
    )
    pairs = list(zip(sizes, counts, strict=True)) if is_stack else []
    is_plain = all(count in (1, size) for size, count in pairs)
    block = stated if stated and not is_plain else tuple(starmap(_evident_step, pairs))
    if pairs and all(s and -(-n // s) == c for (n, c), s in zip(pairs, block, strict=True)):
        return tuple(map(min, block, sizes))
    blocks = f" in blocks of {shape_text(stated)}" if stated else ""
    if pairs and not stated:
        blocks = " in one evident way; a recipe's fold step can state the block"
    found = f"{clipped(key, 120)} is {shape_text(weight.shape)}"
    raise Unsuited(f"{found}, which scales of {shape_text(scale.shape)} do not cover{blocks}")


def _evident_step(size: int, count: int) -> int:
    """Return a block's length along one axis, or 0 if that is in doubt.

    For example, 96 rows with two scales may be 48 and 48, or 64 and 32.
    """
    even = size // count if size % count == 0 else 0
    power = 1 << (-(-size // count) - 1).bit_length()
    if count == 1 or -(-size // power) != count:
        return even
    return power if power == _USUAL_BLOCK or even in (0, power) else 0


def _multiplied(weight: LazyTensor, scale: LazyTensor, block: Shape, key: str) -> LazyTensor:
    rows, columns = weight.shape[-2:]
    count, (high, wide) = prod(weight.shape[:-2]), scale.shape[-2:]
    # Each row of scales is repeated for the rows of its block, by a stride of 0.
    repeated = dataclasses.replace(
        reshaped(scale, scale.shape),
        shape=(count, high, block[0], wide),
        stride=(high * wide * (scale.numel > 1), wide, 0, 1),
    )
    by_row = narrowed(reshaped(repeated, (count, high * block[0], wide)), 1, 0, rows)

    def product(blocks: Iterator[Any]) -> Any:
        values, factors = next(blocks), next(blocks)
        return values * (factors.repeat(block[1], 1)[:, :columns] if wide > 1 else factors)

    return computed([weight, by_row], product, weight.shape, key, rows=count * rows, dtype=FLOAT32)


def _lacks_scales(entries: Mapping[str, Any]) -> bool:
    """Whether there are float8 weights, and no scale is found for any."""
    tensors = (value for value in entries.values() if isinstance(value, LazyTensor))
    return any(tensor.dtype.is_float8 for tensor in tensors) and not scale_keys(entries)


def kinds_in_parts(entries: Mapping[str, Any]) -> set[str]:
    """Return the ways in which these weights are stored in parts, such as `pruning` and `fp8`."""
    others = {"fp8": scale_keys(entries), "lora": is_unmerged(entries)}
    kinds = {scheme.kind for scheme, _ in reparametrized(entries).values()}
    return kinds | {kind for kind, is_there in others.items() if is_there}


@dataclass(frozen=True, eq=False)
class FoldAll(Step):
    """Fold every kind that the weights have: `weight_g` and `weight_v` become `weight`."""

    name = "fold"
    precedes_rules = True
    KINDS: ClassVar = (*FOLDABLE, "fp8", "lora")

    lora_alpha: float | None = None
    lora_scale: float | None = None

    def apply(self, state: StateDict) -> Applied:
        done = one_after_another(state, (applied for *_, applied in self._steps(state)))
        if done.edits:
            return done
        message = "found no weight norm, spectral norm, pruning, FP8 scales or LoRA to fold"
        return Applied(state, notes=[Note("folded", message)])

    def in_recipe(self, state: StateDict) -> list[RecipeStep]:
        return [data for step, before, _ in self._steps(state) for data in step.in_recipe(before)]

    @staticmethod
    def read(fields: Fields) -> Binder:
        """Read `fold`, which gives the step for just one kind."""
        globs, kind = fields.texts("fold"), fields.choice("kind", FoldAll.KINDS)
        if kind not in FOLDABLE and globs != ["*"]:
            raise Unsuited(f'the kind {kind} is for a whole model, so write fold = "*"')
        if kind == "lora":
            step = MergeOwn(Stated.read(fields))
            return lambda state: Bound(step, [] if is_unmerged(state.entries) else globs)
        if kind == "fp8":
            block = fields.sizes("block") if fields.has("block") else None
            if block and len(block) != 2:
                raise Unsuited("block has two sizes: its rows and its columns")
            return lambda state: Bound(ApplyScales(block), globs * _lacks_scales(state.entries))
        has_dim = kind == "spectral-norm" and fields.has("dim")
        transform = Fold(kind, fields.integer("dim") if has_dim else None)

        def bind(state: StateDict) -> Bound:
            matcher = GlobSet(globs)
            tasks = [
                task
                for task in _tasks(state, kind)
                if sum(
                    map(matcher, (*task.destinations, parent(task.destinations[0]), *task.sources))
                )
            ]
            return Bound(
                FoldParts(transform, tasks), [g for g in globs if g not in matcher.matched]
            )

        return bind

    def _steps(self, state: StateDict) -> Iterator[tuple[Step, StateDict, Applied]]:
        """Yield the step for each kind that is there, with the weights it got and what it did."""
        for kind in self.KINDS:
            step = self._step(kind, state)
            try:
                done = step.apply(state)
            except Unsuited as error:
                message = phrase("{fold} cannot fold {}: {}", kind, error)
                raise CheckpointError(message, code="unsupported-value") from None
            if isinstance(step, Rebuild):
                where = listed(folded(task.destinations[0] for task in step.tasks), 3)
                note = Note("folded", f"folded {kind.replace('-', ' ')} into {where}")
                done = done._replace(notes=[note])
            if done.edits:
                yield step, state, done
                state = done.state

    def _step(self, kind: str, state: StateDict) -> Step:
        if kind in FOLDABLE:
            return FoldParts(Fold(kind), _tasks(state, kind))
        if kind == "fp8":
            return ApplyScales()
        return MergeOwn(Stated(self.lora_alpha, scale=self.lora_scale))
