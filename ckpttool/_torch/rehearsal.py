"""Trying a module's own loading code on a copy, to learn which keys it accepts."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ckpttool._base.notes import ignoring_warnings
from ckpttool._base.text import clipped
from ckpttool._fit.verdict import Rehearsal
from ckpttool._tensor.tree import plain_tensors
from ckpttool._torch.materializing import state_dict_of
from ckpttool._torch.model_copy import SMALL, copy_of, own_tensors
from ckpttool._torch.operations import EagerDispatchMode, memory_id
from ckpttool._torch.recording import has_plain_storage
from ckpttool._torch.usercode import specs
from ckpttool._weights.state_dict import StateDict

_AFFORDABLE = 256 << 20  # up to this size, a failed rehearsal is tried again with real values


def rehearse(model: nn.Module, weights: Mapping[str, StateDict]) -> dict[str, Rehearsal]:
    """Load each prefix's weights into a copy of its module. `model` is left as it was.

    A prefix has no verdict if its module cannot be copied, or needs more real values than are
    affordable, or if any hook finds a way to the real model.
    """
    with _Shield(model) as shield:
        verdicts = {
            prefix: _rehearse_one(_module_at(model, prefix), inside, prefix, shield)
            for prefix, inside in weights.items()
        }
    return {} if shield.was_hit else {prefix: v for prefix, v in verdicts.items() if v}


def needing_no_version(model: nn.Module, paths: Sequence[str]) -> list[str]:
    """The modules that end up the same with and without `_metadata`, as where it only renames."""
    with _Shield(model) as shield:
        found = [path for path in paths if _needs_no_version(model, path, shield)]
    return [] if shield.was_hit else found


def _needs_no_version(model: nn.Module, path: str, shield: "_Shield") -> bool:
    def loaded(*, with_versions: bool) -> Any:
        double = copy_of(module, within=shield.parts)
        state, noise = double.state_dict(), torch.Generator().manual_seed(0)
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                state[key] = torch.rand(value.shape, generator=noise, device="cpu")
        with shield.refusing_writes():
            double.load_state_dict(state if with_versions else dict(state))
        fields = (vars(part).items() for part in double.modules())
        settings = [{k: v for k, v in own if isinstance(v, int | float | str)} for own in fields]
        return double.state_dict(), settings

    with contextlib.suppress(Exception), ignoring_warnings():  # any failure leaves the doubt
        module = model.get_submodule(path)
        is_plain = all(map(has_plain_storage, module.parameters()))
        if is_plain and sum(tensor.nbytes for tensor in own_tensors(module)) <= _AFFORDABLE:
            ours, theirs = loaded(with_versions=True), loaded(with_versions=False)
            torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0)
            return bool(ours[1] == theirs[1])
    return False


def _module_at(model: Any, prefix: str) -> nn.Module:
    for name in prefix.split(".")[:-1]:
        model = model._modules[name]  # a wrapper may pass `getattr` on to the model inside
    return model  # type: ignore[no-any-return]


def _rehearse_one(
    module: nn.Module, weights: StateDict, prefix: str, shield: "_Shield"
) -> Rehearsal | None:
    """Load into a copy of one module, to see what its hooks do. None if that tells nothing."""
    inside = {key[len(prefix) :]: value for key, value in weights.entries.items()}
    weights = dataclasses.replace(weights, entries=inside)

    def attempt(*, hollow: bool) -> Rehearsal | None:
        state = state_dict_of(weights, hollow_above=SMALL if hollow else None)
        with ignoring_warnings():  # every copy into a meta tensor warns
            try:
                double = copy_of(module, within=shield.parts, hollow=hollow)
            except Exception:
                return None
            try:
                with shield.refusing_writes():
                    result = double.load_state_dict(state, strict=False)
            except Exception as error:
                return Rehearsal((), (), clipped(specs.describe(error), 300))
        if result is None:  # an override that tells nothing
            return None
        missing, unexpected = ([prefix + key for key in keys] for keys in result)
        return Rehearsal(missing, unexpected)

    verdict = attempt(hollow=True)
    if verdict and not verdict.failure:
        return verdict
    # The failure may only be for want of real values.
    if any(hasattr(parameter, "placements") for parameter in module.parameters()):
        return None  # plain tensors never load into sharded ones
    sizes = (
        sum(t.nbytes for t in tensors) for tensors in (plain_tensors(inside), own_tensors(module))
    )
    return None if max(sizes) > _AFFORDABLE else attempt(hollow=False)


class _Shield:
    """Undoes what a hook does to the real model, which it may reach through any other object.

    Attributes are put back afterwards. Values are too large to keep, so writing them raises.
    """

    def __init__(self, model: nn.Module) -> None:
        self.was_hit = False
        modules, tensors = list(model.modules()), list(own_tensors(model))
        self.parts = {id(part) for part in (*modules, *tensors)}
        tables = (
            table
            for module in modules
            for table in (vars(module), module._parameters, module._buffers, module._modules)
        )
        self._tables: list[Any] = [
            (table, dict(table)) for table in tables if isinstance(table, dict)
        ]
        self._data = [(tensor, tensor.data) for tensor in tensors]
        self._memory = {memory_id(tensor) for tensor in tensors}

    def __enter__(self) -> "_Shield":
        return self

    def __exit__(self, *_: object) -> None:
        for table, before in self._tables:
            if table.keys() != before.keys() or any(table[k] is not v for k, v in before.items()):
                self.was_hit = True
                table.clear()
                table.update(before)
        for tensor, data in self._data:
            if memory_id(tensor) != memory_id(data) or tensor.shape != data.shape:
                self.was_hit = True
                tensor.data = data

    @contextlib.contextmanager
    def refusing_writes(self) -> Iterator[None]:
        def check(tensor: Any) -> None:
            is_plain = isinstance(tensor, torch.Tensor) and has_plain_storage(tensor)
            if is_plain and memory_id(tensor) in self._memory:
                self.was_hit = True
                raise RuntimeError("a load hook writes to the real model during a rehearsal")

        with _Writes(check):
            yield


class _Writes(EagerDispatchMode):
    """Calls `check` with each tensor that an operation of this thread is about to write to."""

    def __init__(self, check: Callable[[Any], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given = (
                    args[position] if position < len(args) else (kwargs or {}).get(argument.name)
                )
                for tensor in given if isinstance(given, list | tuple) else [given]:
                    self._check(tensor)
        return func(*args, **(kwargs or {}))
