"""Making up a batch from the shapes that the user gave."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ckpttool._base.spec import InputShape
from ckpttool._torch.batches import HOST, Arguments, Forward, mapped, tensors_in
from ckpttool._torch.restoring import restored_afterwards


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
    spread, lookups = list(tensors), _Lookups(tensors)
    with torch.random.fork_rng([]):
        if not all(lookups.watch(model, call, _batch(inputs, tensors)) for model in models):
            return _batch(inputs, tensors)
    for number, rows in lookups.rows.items():
        own = tensors[number]
        most = min(rows, torch.iinfo(own.dtype).max)
        spread[number] = torch.randint(most, own.shape, device=HOST).to(own.dtype)
    batch = _batch(inputs, spread)
    if not lookups.rows or all(_Lookups([]).watch(model, call, batch) for model in models):
        return batch
    return _batch(inputs, tensors)  # the model also uses them in a way that allows less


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


class _Lookups(TorchFunctionMode):
    """Finds the smallest embedding that gets each of the `inputs`, or a part of it, as it is."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self.rows: dict[int, int] = {}
        self._inputs = {
            number: tensor
            for number, tensor in enumerate(inputs)
            if not tensor.is_floating_point() and not tensor.is_complex()
            if tensor.dtype != torch.bool
        }
        self._given: dict[int, Tensor] = {}

    def watch(self, model: nn.Module, call: Forward, batch: Any) -> bool:
        """Run the model once. Returns whether that worked."""
        device = next((parameter.device for parameter in model.parameters()), HOST)
        twins = {id(tensor): tensor.to(device, copy=True) for tensor in tensors_in(batch)}
        self._given = {n: twins[id(tensor)] for n, tensor in self._inputs.items()}
        with contextlib.suppress(Exception), torch.no_grad(), restored_afterwards(model), self:
            model.eval()
            call(model, mapped(batch, lambda tensor: twins[id(tensor)]))
            return True
        return False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (functional.embedding, functional.embedding_bag) and args[0].numel():
            indices, rows = args[0], len(args[1])
            if int(indices.max()) >= rows:  # on a GPU, the real lookup would end the process
                raise IndexError
            for number, given in self._given.items():
                is_part = given is indices or given is indices._base
                own = self._inputs[number].flatten().long()
                if is_part or torch.equal(indices.flatten().cpu().long(), own):
                    self.rows[number] = min(rows, self.rows.get(number, rows))
        return func(*args, **(kwargs or {}))
