"""Filling a model that is on the meta device, with no second copy of its weights.

Each tensor is read straight into the memory that the model will keep, in the model's dtype. Only
once all are read and checked do they take the place of the meta tensors.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import folded, is_extra_state, join, leaf
from ckpttool._base.text import listed
from ckpttool._conventions.names import AVERAGED_COUNTER
from ckpttool._conventions.norms import COUNTER
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.views import Slice, packed
from ckpttool._torch import loading
from ckpttool._torch.materializing import state_dict_of
from ckpttool._torch.targets import tied_keys
from ckpttool._weights.state_dict import StateDict

_COUNTERS = (COUNTER, AVERAGED_COUNTER)  # a file may lack these, which start at 0


class _Slot(NamedTuple):
    """A place in a module that holds a meta tensor."""

    path: str
    module: nn.Module
    name: str
    old: Tensor


def fill(
    model: nn.Module,
    weights: StateDict,
    device: torch.device,
    unloaded: Collection[str],
    check: Callable[[Sequence[str], Sequence[str]], None],
) -> None:
    """Load the weights, and leave the model on `device`; or raise, and leave it on `meta`.

    The model's `unloaded` keys get no value. `check` is given torch's missing and unexpected keys.
    """
    slots, own = list(_meta_slots(model)), model.state_dict(keep_vars=True)
    keys = _keys_by_tensor(own)
    present = {key for key in own if key not in unloaded}
    _refuse_unfilled([slot for slot in slots if present.isdisjoint(keys.get(id(slot.old), ()))])
    sources = {
        id(slot.old): next((k for k in keys.get(id(slot.old), ()) if k in weights.entries), None)
        for slot in slots
    }
    state = _read(weights, own, keys, sources, device)
    new: dict[int, Tensor] = {}
    for slot in slots:
        if id(slot.old) not in new:
            new[id(slot.old)] = _replacement(
                slot.old, state.get(sources[id(slot.old)] or ""), device
            )
    try:
        for slot in slots:
            setattr(slot.module, slot.name, new[id(slot.old)])  # by which an RNN hears of it too
        # The model's own loading code has its turn. Copying a tensor onto itself costs nothing.
        missing, unexpected = loading.load_state(model, state)
        lacking = (s for s in slots if set(keys.get(id(s.old), ())) <= set(missing))
        _refuse_unfilled(list(lacking) if missing else [])
        check(missing, unexpected)
        place = torch.empty(0, device=device).device  # with its index
        if any(tensor.device != place for tensor in (*model.parameters(), *model.buffers())):
            model.to(device)
    except BaseException:
        for slot in slots:
            setattr(slot.module, slot.name, slot.old)
        raise


def _meta_slots(model: nn.Module) -> Iterator[_Slot]:
    for path, module in model.named_modules():
        tensors = {**module._parameters, **module._buffers}
        for name, value in (*tensors.items(), *vars(module).items()):
            # Weight norm and pruning compute their plain attribute anew on every call.
            is_derived = f"{name}_orig" in tensors or f"{name}_g" in tensors
            if isinstance(value, Tensor) and value.is_meta and not is_derived:
                yield _Slot(join(path, name), module, name, value)


def _keys_by_tensor(own: Mapping[str, Any]) -> dict[int, list[str]]:
    """For each of the model's tensors, by its id, its keys and those that are tied to them."""
    groups = {key: group for group in tied_keys(own) for key in group}
    return {id(value): groups.get(key, [key]) for key, value in own.items()}


def _refuse_unfilled(slots: Sequence[_Slot]) -> None:
    if paths := [slot.path for slot in slots if leaf(slot.path) not in _COUNTERS]:
        raise CheckpointError(
            f"the checkpoint has no values for {listed(folded(paths), 8)}, which the model has "
            "on the meta device",
            code="meta-model",
            hint="build those modules with memory and put them into the model first; accelerate's "
            "init_empty_weights() keeps every buffer's values. to_empty() would leave garbage",
        )


def _read(
    weights: StateDict,
    own: Mapping[str, Any],
    keys: Mapping[int, Sequence[str]],
    sources: Mapping[int, str | None],
    device: torch.device,
) -> dict[str, Any]:
    """The state dict, in which the meta tensors' keys have the tensors that the model will keep."""
    entries, aliases = dict(weights.entries), {}
    for identity, key in sources.items():
        if key is not None and not is_extra_state(key):
            entries[key] = _as_kept(weights.entries[key], own[key], key)
            aliases.update({k: key for k in keys[identity] if k != key and k in entries})
    state = state_dict_of(
        weights.but(entries={k: v for k, v in entries.items() if k not in aliases}), device
    )
    for key in dict.fromkeys(filter(None, sources.values())):
        value, like = state[key], own[key]
        if value.dtype != like.dtype:
            loading.refuse_overflow(key, value, like.dtype)
            value = value.to(like.dtype)
        if hasattr(like, "placements"):
            value = loading.distributed_like(like, value)
        elif (
            value.layout == torch.strided and not is_lazy(like) and value.stride() != like.stride()
        ):
            value = torch.empty_like(like, device=device).copy_(value)  # channels_last, say
        state[key] = value
    state.update({alias: state[key] for alias, key in aliases.items()})
    return state


def _as_kept(value: Any, like: Tensor, key: str) -> Any:
    """A dense tensor in the model's dtype, that shares its memory with no other key."""
    if not isinstance(value, LazyTensor):
        return value
    value = loading.cast_like(like, value, key)
    return LazyTensor.dense(value.dtype, value.shape, Slice(packed(value), 0, value.nbytes))


def _replacement(old: Tensor, value: Tensor | None, device: torch.device) -> Tensor:
    """Return the tensor that takes a hollow one's place. A counter has no `value`."""
    is_plain = type(old) in (Tensor, nn.Parameter) or hasattr(old, "placements")
    if not is_plain and (value is None or not is_lazy(old)):  # a lazy one takes the value's shape
        raise CheckpointError(
            f"the model has a {type(old).__name__} on the meta device, which cannot be filled",
            code="meta-model",
            hint="build the model with memory",
        )
    if value is None or (is_plain and value.shape != old.shape):
        value = torch.zeros_like(old, device=device)
    new = nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
    if type(old) is nn.Parameter:
        vars(new).update(vars(old))  # libraries mark their parameters
    return new
