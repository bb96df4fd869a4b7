"""A live model as a target: its keys, its ties, and the hooks that bend the rules of loading."""

import copy
import dataclasses
import warnings
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm

from ckpttool._core.errors import CheckpointError
from ckpttool._core.keys import is_extra_state, join
from ckpttool._core.spec import Spec
from ckpttool._core.text import clipped
from ckpttool._core.tree import plain_tensors, saved_metadata
from ckpttool._core.weights import Rehearsal, Target, Weights
from ckpttool._torch import building, usercode
from ckpttool._torch.records import Recorder, has_plain_storage, memory_of
from ckpttool._torch.tensors import state_dict_of

# The norm layers' one rule, that old files may lack the counter, is applied without them.
_KNOWN_LOADERS = {cls._load_from_state_dict for cls in (nn.Module, _NormBase, _InstanceNorm)}
_SMALL = 64 << 10  # a rehearsal has real values up to this size, for hooks that look at them
_AFFORDABLE = 256 << 20  # and up to this size, a failed one is tried again with all of them


def target_from_spec(spec: Spec) -> Target:
    model = building.build_hollow_model(spec)
    try:
        return target_of(model, "the model")
    except CheckpointError:  # get_extra_state may need real values
        with usercode.blamed(spec):
            return target_of(building.build_model(spec), "the model")


def target_of(model: nn.Module, name: str) -> Target:
    try:
        state = model.state_dict(keep_vars=True)
    except Exception as error:
        message = f"state_dict() failed on {name}: {usercode.describe(error)}"
        raise CheckpointError(
            message, code="bad-model", hint="the error is in the model's code"
        ) from error
    recorded = Recorder(name).record(state)
    metadata = saved_metadata(recorded)
    norms = {
        path for path, m in model.named_modules(remove_duplicate=False) if isinstance(m, _NormBase)
    }
    # An activation checkpoint's segment is in a module's path but not in its keys.
    paths = {path.replace("_checkpoint_wrapped_module.", "") for path in norms}
    hooked = dict(_hooked(model, ""))
    return Target(
        name=name,
        weights=Weights(entries=dict(recorded), metadata=metadata),
        ties=_ties(state),
        counters=frozenset({join(path, "num_batches_tracked") for path in paths} & state.keys()),
        exempt=frozenset(norms),
        hooked=list(hooked),
        rehearse=partial(_rehearse, hooked),
    )


def _ties(state: Mapping[str, Any]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and not is_extra_state(key):
            identity: Hashable = id(value)
            if has_plain_storage(value) and value.numel():
                identity = memory_of(value), value.storage_offset(), value.shape, value.stride()
            groups.setdefault(identity, []).append(key)
    return [group for group in groups.values() if len(group) > 1]


def _hooked(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that take part in loading, by their prefix."""
    if (
        type(module)._load_from_state_dict not in _KNOWN_LOADERS
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
        or (not prefix and type(module).load_state_dict is not nn.Module.load_state_dict)
    ):
        yield prefix, module
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from _hooked(child, f"{prefix}{name}.")


def _rehearse(hooked: Mapping[str, nn.Module], weights: Weights, prefix: str) -> Rehearsal | None:
    """Load `weights`, which are those under `prefix`, into a copy; None if that cannot be done."""
    inside = {key[len(prefix) :]: value for key, value in weights.entries.items()}
    weights, module = dataclasses.replace(weights, entries=inside), hooked[prefix]
    verdict = _attempt(module, state_dict_of(weights, hollow_above=_SMALL), "meta", prefix)
    if verdict and not verdict.failure:
        return verdict
    # The failure may only be for want of real values.
    if any(hasattr(parameter, "placements") for parameter in module.parameters()):
        return None  # plain tensors never load into sharded ones
    sizes = sum(t.nbytes for t in plain_tensors(inside)), sum(t.nbytes for t in _tensors(module))
    return (
        None
        if max(sizes) > _AFFORDABLE
        else _attempt(module, state_dict_of(weights), "cpu", prefix)
    )


def _attempt(
    module: nn.Module, state: Mapping[str, Any], device: str, prefix: str
) -> Rehearsal | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # every copy into a meta tensor warns
        try:
            double = _blank_copy(module, device)
        except Exception:
            return None
        try:
            result = double.load_state_dict(state, strict=False)
        except Exception as error:
            return Rehearsal((), (), clipped(usercode.describe(error), 300))
    if result is None:  # an override that tells nothing
        return None
    missing, unexpected = ([prefix + key for key in keys] for keys in result)
    return Rehearsal(missing, unexpected)


def _tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    for part in module.modules():
        for value in (*part._parameters.values(), *part._buffers.values(), *vars(part).values()):
            if (
                isinstance(value, torch.Tensor)
                and has_plain_storage(value)
                and not value.is_quantized
            ):
                yield value


def _blank_copy(module: nn.Module, device: str) -> nn.Module:
    stand_ins: dict[int, Any] = {}
    for value in _tensors(module):
        is_real = device != "meta" and not value.is_meta
        blank = (
            value.detach().to(device, copy=True)
            if is_real
            else torch.ones_like(value, device=device)
        )
        is_parameter = isinstance(value, nn.Parameter)
        stand_ins[id(value)] = nn.Parameter(blank, value.requires_grad) if is_parameter else blank
    return copy.deepcopy(module, stand_ins)
