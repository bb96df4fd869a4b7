"""Making up a batch from the shapes that the user gave."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ckpttool._run.inputs.batches import HOST, Arguments, Forward
from ckpttool._run.job import InputShape
from ckpttool._run.passes.failures import may_fail
from ckpttool._run.passes.runner import Runner, prepared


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
        return func(*args, **(kwargs or {}))
