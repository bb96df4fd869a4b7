"""Taking parameters out of ZeRO's flat buffers, of which each rank saved a part."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from ckpttool._base.errors import CheckpointError
from ckpttool._base.text import clipped
from ckpttool._io.ranks.joining import ONE_STEP, check_agree, does_not_belong
from ckpttool._tensor.assembled import Chain, Stripes
from ckpttool._tensor.dtypes import DType
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.views import packed

_SAMPLES, _SAMPLE_SIZE = 5, 64  # places in each rank's part, and elements at each
_SPACING = {"bfloat16": 2.0**-7, "float16": 2.0**-10}  # of neighbouring values, at most


class Group(NamedTuple):
    """One of the optimizer's flat buffers."""

    shapes: Mapping[str, Shape]  # their order is the layout
    parts: Mapping[str, LazyTensor]  # by file, in the order of the ranks
    paddings: Sequence[int]  # the elements after each parameter


def _dtype(parts: Mapping[str, LazyTensor]) -> DType:
    check_agree({file: part.dtype.name for file, part in parts.items()}, "flat buffer's dtype")
    return next(iter(parts.values())).dtype


def _starts(group: Group) -> Iterator[tuple[str, int, int]]:
    """Each parameter's name, start and size in the whole buffer of stage 1 or 2."""
    start = 0
    for (name, shape), padding in zip(group.shapes.items(), group.paddings, strict=True):
        yield name, start, prod(shape)
        start += prod(shape) + padding


def end_to_end(group: Group) -> dict[str, LazyTensor]:
    """Stages 1 and 2: the parameters lie end to end, and the whole is cut evenly among ranks."""
    dtype, ranks = _dtype(group.parts), len(group.parts)
    needed = sum(map(prod, group.shapes.values())) + sum(group.paddings)
    # The end is padded, and most optimizers save their part without that padding.
    width, left = next(iter(group.parts.values())).numel, needed
    for file, part in group.parts.items():
        if not min(width, left) <= part.numel <= width or width * ranks < needed:
            raise _wrong_size(file, part.numel, needed, ranks)
        left = max(0, left - width)
    if sum(part.numel for part in group.parts.values()) - needed >= 2 * ranks + _SAMPLE_SIZE:
        raise _wrong_size(next(iter(group.parts)), width, needed, ranks)
    whole, size = Chain([packed(part) for part in group.parts.values()]), dtype.itemsize
    return {
        name: LazyTensor.dense(dtype, group.shapes[name], whole.part(start * size, count * size))
        for name, start, count in _starts(group)
    }


def in_stripes(group: Group) -> dict[str, LazyTensor]:
    """Stage 3: each parameter is cut on its own, and every rank has an equal stripe of each."""
    dtype, ranks = _dtype(group.parts), len(group.parts)
    widths = [-(-prod(shape) // ranks) for shape in group.shapes.values()]
    for file, part in group.parts.items():
        if part.numel != sum(widths):
            raise _wrong_size(file, part.numel, sum(map(prod, group.shapes.values())), ranks)
    parts, start, size, found = [*map(packed, group.parts.values())], 0, dtype.itemsize, {}
    for (name, shape), width in zip(group.shapes.items(), widths, strict=True):
        storage: Storage = Stripes(parts, start * size, width * size, prod(shape) * size)
        found[name], start = LazyTensor.dense(dtype, shape, storage), start + width
    return found


def _wrong_size(file: str, held: int, needed: int, ranks: int) -> CheckpointError:
    evidence = f"it has {held:,} weights of a group of {needed:,}, which {ranks:,} ranks share"
    return does_not_belong(file, evidence)


def check_same_step(
    groups: Sequence[Group],
    masters: Mapping[str, LazyTensor],
    module: Mapping[str, object],
    model_file: str,
) -> None:
    """Check that the files of stage 1 or 2 come from one step.

    The model file has a rounded copy of the master weights, so a few values of each are compared.
    """
    agrees: dict[str, list[bool]] = {}
    for group in groups:
        for file, name, start, count in _samples(group):
            own = module.get(name)
            if isinstance(own, LazyTensor) and own.shape == masters[name].shape:
                agrees.setdefault(file, []).append(_is_rounded(masters[name], own, start, count))
    # A few may differ: training code can clamp a weight after the step, and a bit can flip.
    odd = [file for file, own in agrees.items() if 2 * sum(own) < len(own)]
    if odd and len(odd) == len(agrees):
        raise CheckpointError(
            f"{model_file} does not belong with the optimizer files: its weights are not theirs",
            code="wrong-shard",
            hint=f"{ONE_STEP}; if they were changed on purpose, pass that file itself",
        )
    if odd:
        raise does_not_belong(odd[0], f"its weights are not those in {clipped(model_file, 300)}")


def _samples(group: Group) -> Iterator[tuple[str, str, int, int]]:
    """A few runs of elements in each rank's part: its file, a parameter, a start in it, a count."""
    places: list[tuple[int, int, str]] = []
    start = 0
    for file, part in group.parts.items():
        end = start + part.numel
        places += ((at, end, file) for at in range(start, end, part.numel // _SAMPLES + 1))
        start = end
    places.reverse()
    for name, start, count in _starts(group):
        while places and places[-1][0] < start + count:
            at, end, file = places.pop()
            if at >= start:  # else it is padding
                yield file, name, at - start, min(_SAMPLE_SIZE, end - at, start + count - at)


def _is_rounded(master: LazyTensor, own: LazyTensor, start: int, count: int) -> bool:
    ours, theirs = (
        bytes(packed(t).read(start * t.dtype.itemsize, count * t.dtype.itemsize))
        for t in (master, own)
    )
    if own.dtype.name not in _SPACING or master.dtype.kind != "float":
        return ours == theirs or own.dtype is not master.dtype
    import numpy as np

    from ckpttool._tensor.blocks.numbers import values

    # Not every optimizer rounds to the nearest value.
    wide, narrow = values(ours, master.dtype), values(theirs, own.dtype)
    with np.errstate(all="ignore"):
        return not (abs(wide - narrow) > _SPACING[own.dtype.name] * abs(wide) + 2.0**-24).any()
