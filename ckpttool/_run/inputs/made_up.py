"""Inputs that the user did not give: random ones of a given shape, and variations of theirs."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ckpttool._run.inputs.batches import (
    HOST,
    Arguments,
    Forward,
    copied,
    mapped,
    needed_by,
    tensors_in,
)
from ckpttool._run.job import InputShape
from ckpttool._run.passes.failures import may_fail
from ckpttool._run.passes.runner import Runner, prepared
from ckpttool._run.verdict.outputs import Outputs, has_nan, outputs_of
from ckpttool._torch.recording import is_plain

# Making up a batch from the shapes that the user gave.


def random_batch(
    inputs: Sequence[InputShape],
    models: Sequence[nn.Module],
    call: Forward,
    *,
    uniform: bool = False,
) -> Any:
    """Normal or `uniform` noise, from the global generator.

    Integers spread over the rows of the embeddings that they reach. Otherwise they are 0 and 1.
    """
    floats = (p for p in models[0].parameters() if p.is_floating_point() and p.element_size() > 1)
    usual = next((parameter.dtype for parameter in floats), torch.float32)
    tensors = [_noise(one, usual, uniform=uniform) for one in inputs]
    if all(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
        return _batch(inputs, tensors)
    spread, lookups = list(tensors), Lookups(tensors)
    with contextlib.ExitStack() as stack:
        runners = [stack.enter_context(_on_host(model, call)) for model in models]

        def works(own: Sequence[Tensor], watcher: Lookups) -> bool:
            return all(watcher.watch(runner, _batch(inputs, own)) for runner in runners)

        if not works(tensors, lookups):  # a table may have one row
            zeros = [one * 0 if n in lookups.too_short else one for n, one in enumerate(tensors)]
            if not lookups.too_short or not works(tensors := zeros, lookups):
                return _batch(inputs, tensors)
        for number, rows in lookups.rows.items():
            own = tensors[number]
            most = min(rows, torch.iinfo(own.dtype).max)
            spread[number] = torch.randint(most, own.shape, device=HOST).to(own.dtype)
        # The model may also use them in a way that allows less.
        is_fine = not lookups.rows or works(spread, Lookups([]))
    return _batch(inputs, spread if is_fine else tensors)


@contextlib.contextmanager
def _on_host(model: nn.Module, call: Forward) -> Iterator[Runner]:
    """A wrong index is an exception on the CPU, but the end of the process on a GPU."""
    devices = {parameter.device for parameter in model.parameters()}
    home = devices.pop() if len(devices) == 1 else None
    try:
        with prepared(runner := Runner(model.to(HOST) if home else model, call)):
            yield runner
    finally:
        model.to(home)


def _noise(one: InputShape, usual: torch.dtype, *, uniform: bool) -> Tensor:
    dtype = getattr(torch, one.dtype) if one.dtype else usual
    if one.name and one.name.endswith("attention_mask"):  # a random one may hide a whole row
        return torch.ones(one.shape, dtype=dtype, device=HOST)
    if dtype.is_floating_point or dtype.is_complex:
        return (torch.rand if uniform else torch.randn)(one.shape, dtype=dtype, device=HOST)
    return torch.randint(2, one.shape, device=HOST).to(dtype)


def _batch(inputs: Sequence[InputShape], tensors: Sequence[Tensor]) -> Any:
    pairs = list(zip(inputs, tensors, strict=True))
    args = tuple(tensor for one, tensor in pairs if one.name is None)
    kwargs = {one.name: tensor for one, tensor in pairs if one.name}
    if not args:
        return kwargs
    return Arguments(args, kwargs) if len(tensors) > 1 else args[0]


class Lookups(TorchFunctionMode):
    """Finds the smallest embedding that gets each of the `inputs`, or a part of it, as it is.

    It raises for an index past the end, before any device sees that.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self.rows: dict[int, int] = {}
        self._inputs = {
            number: tensor.flatten().long()
            for number, tensor in enumerate(inputs)
            if not tensor.is_floating_point() and not tensor.is_complex()
            if tensor.dtype != torch.bool
        }

    @property
    def too_short(self) -> list[int]:
        return [number for number, rows in self.rows.items() if rows < 2]

    def watch(self, runner: Runner, batch: Any) -> bool:
        """Run the model once. Returns whether that worked."""
        with may_fail():
            runner.run(batch, [self])
            return True
        return False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (functional.embedding, functional.embedding_bag) and args[0].numel():
            indices, rows = args[0], len(args[1])
            seen = (one for one in (indices, indices._base) if one is not None)
            flat = [one.flatten().cpu().long() for one in seen]
            for number, own in self._inputs.items():
                if any(torch.equal(one, own) for one in flat):
                    self.rows[number] = min(rows, self.rows.get(number, rows))
            if int(indices.max()) >= rows:
                raise IndexError
        elif func is Tensor.__getitem__ and _is_past_the_end(*args):
            raise IndexError
        return func(*args, **(kwargs or {}))


def _is_past_the_end(table: Tensor, index: Any) -> bool:
    is_lookup = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
    return is_lookup and table.ndim > 0 and bool((index >= len(table)).any())


# Making another input that a model will accept, from the one that the user gave.


def on_other_inputs(runner: Runner, batch: Any, given: Any = None) -> Iterator[tuple[Any, Outputs]]:
    """Another input on which the model works, with its outputs, and then a bolder one.

    `given` is tried first. Nothing runs until it is asked for.
    """
    own = copied(needed_by(runner.call, batch), HOST)
    for inputs in (variations(own, given), _bolder(own)):
        yield from itertools.islice(working(runner, inputs), 1)


def working(runner: Runner, inputs: Iterable[Any]) -> Iterator[tuple[Any, Outputs]]:
    """Yield each input on which the model gives finite outputs, with those outputs."""
    for other in inputs:
        outputs = None
        with may_fail():
            guards = [Lookups([])] * (runner.device != HOST)
            outputs = outputs_of(runner.run(other, guards, is_repeat=True))
        if outputs is not None and not has_nan(outputs):
            yield other, outputs


def _bolder(batch: Any) -> Iterator[Any]:
    """To an image model all noise looks much alike. Sorted, it is a smooth ramp."""
    floats = [t for t in tensors_of(batch) if t.is_floating_point() and not _is_mask(t)]
    if floats:
        yield changed(batch, {id(t): t.flatten().sort()[0].view(t.shape) for t in floats[:1]})


def variations(batch: Any, given: Any = None) -> Iterator[Any]:
    """Yield variations of the batch, each gentler than the last, as masks may not bear a redraw."""
    if given is not None:
        yield given
    generator = torch.Generator().manual_seed(1)
    tensors = tensors_of(batch)
    named = batch.kwargs if isinstance(batch, Arguments) else batch
    masks = [v for k, v in named.items() if "mask" in str(k)] if isinstance(named, Mapping) else []
    tensors = [t for t in tensors if not any(t is mask for mask in masks)] or tensors
    data = [t for t in tensors if not _is_mask(t)] or tensors
    floats = [t for t in data if t.is_floating_point()]
    redrawn = partial(_redrawn, generator=generator)
    # A wrong index kills a GPU's context, so integers are left alone where floats can change.
    main = floats or data
    first = main[:1]
    for chosen, change in (
        (main, redrawn),
        (first * (len(main) > 1), redrawn),
        (first, _one_replaced),
    ):
        if chosen:
            yield changed(batch, {id(tensor): change(tensor) for tensor in chosen})
    if floats and len(floats) < len(data):
        yield changed(batch, {id(tensor): redrawn(tensor) for tensor in data})


def untied(batch: Any) -> Any:
    """The batch with its rows of floats a little smaller, so that no two channels are equal."""
    generator = torch.Generator().manual_seed(2)
    rows = (t for t in tensors_of(batch) if t.is_floating_point() and t.ndim <= 3)
    shares = ((t, torch.rand(t.shape, generator=generator, device=HOST)) for t in rows)
    return changed(
        batch, {id(t): (t - t * x / 16).to(t.dtype) for t, x in shares if not _is_mask(t)}
    )


def tensors_of(batch: Any) -> list[Tensor]:
    """Return the batch's non-empty tensors, also those inside an object such as a PyG batch."""
    found = list(tensors_in(batch))

    def collect(tensor: Any) -> Any:
        found.extend(tensors_in(tensor))
        return tensor

    mapped(batch, lambda t: t, lambda value: hasattr(value, "apply") and value.apply(collect))
    return [tensor for tensor in found if is_plain(tensor) and tensor.numel()]


def changed(batch: Any, new: dict[int, Tensor]) -> Any:
    def change(tensor: Tensor) -> Tensor:
        return new.get(id(tensor), tensor)

    return mapped(batch, change, lambda v: copy.copy(v).apply(change) if hasattr(v, "apply") else v)


def _is_mask(tensor: Tensor) -> bool:
    """Whether it holds at most two values."""
    if tensor.is_complex() or tensor.dtype == torch.bool:
        return not tensor.is_complex()
    flat = tensor.flatten()
    return len(flat[:64].unique()) <= 2 and len(flat.unique()) <= 2


def _redrawn(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Resample a tensor from its own values, which keeps it in the range that the model expects."""
    picks = torch.randint(tensor.numel(), (tensor.numel(),), generator=generator, device=HOST)
    drawn = tensor.flatten().index_select(0, picks).view(tensor.shape)
    if not torch.equal(drawn, tensor):
        return drawn
    if tensor.is_floating_point():
        return tensor + torch.rand(tensor.shape, generator=generator, device=HOST).to(tensor.dtype)
    other = ~tensor if tensor.dtype == torch.bool else torch.where(tensor > 0, tensor - 1, 1)
    return torch.where(
        torch.arange(tensor.numel(), device=HOST).view(tensor.shape) % 3 == 0, other, tensor
    )


def _one_replaced(tensor: Tensor) -> Tensor:
    """The element in the middle takes the value of its neighbour."""
    flat = tensor.flatten().clone()
    flat[len(flat) // 2] = flat[len(flat) // 2 - 1]
    return flat.view(tensor.shape)
