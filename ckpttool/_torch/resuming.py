"""Giving a live optimizer its saved state, and taking that back if the model's load fails."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._torch.loading import distributed_like
from ckpttool._torch.usercode import specs


def check_optimizer(optimizer: Any) -> None:
    """Refuse what is no optimizer. A wrapper need not be an `Optimizer`."""
    is_built = not isinstance(optimizer, type)
    if not is_built or not all(hasattr(optimizer, x) for x in ("param_groups", "load_state_dict")):
        message = f"the optimizer is a {type(optimizer).__name__}, not an optimizer"
        raise bad_argument(message, "pass the one that is to go on training, once it is built")


@contextlib.contextmanager
def resumed(
    optimizer: Any, saved: Mapping[str, Any], model: nn.Module, keys: Sequence[Sequence[str]]
) -> Iterator[None]:
    """Load the optimizer, whose groups have the model's `keys`; the block then loads the model.

    The optimizer goes first, as only its load can be undone: torch gives it new tables.
    """
    fields, state, groups = dict(vars(optimizer)), optimizer.state, optimizer.param_groups
    before = [(one, one.device) for group in groups for one in group["params"]]
    try:
        _load(optimizer, saved)
        yield
    except BaseException:
        optimizer.state, optimizer.param_groups = state, groups  # a wrapper passes these on
        vars(optimizer).clear()
        vars(optimizer).update(fields)
        raise
    own = model.state_dict(keep_vars=True)
    names = [key for group in keys for key in group]
    for key, (old, _) in zip(names, before, strict=True):
        own.setdefault(key, old)  # a parameter outside the model stays as it is
    after = [own[key] for key in names]
    if any(
        new is not old or new.device != at for new, (old, at) in zip(after, before, strict=True)
    ):
        # The model has moved, or has new parameters in place of those on the meta device.
        for group, members in zip(optimizer.param_groups, keys, strict=True):
            group["params"][:] = [own[key] for key in members]  # LBFGS holds this very list
        _load(optimizer, saved)


def _load(optimizer: Any, saved: Mapping[str, Any]) -> None:
    """Call `load_state_dict`, which casts and moves the state, and runs the optimizer's hooks."""
    state, groups, unused = dict(saved["state"]), [], {}
    for own, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        settings = {name: _beside(own.get(name), one) for name, one in group.items()}
        settings.pop("param_names", None)
        groups.append({**own, **settings})
        for parameter, number in zip(own["params"], group["params"], strict=True):
            if number in state:
                state[number] = {k: _spread(parameter, one) for k, one in state[number].items()}
            elif _is_unused(first := optimizer.state.get(parameter)):
                unused[number] = first
    try:
        optimizer.load_state_dict({**saved, "state": state | unused, "param_groups": groups})
    except (torch.cuda.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(
            f"the optimizer does not accept the saved state: {specs.describe(error)}",
            code="optimizer-unplaced",
            hint="check that it is the kind of optimizer that was trained with",
        ) from error


def _beside(own: Any, value: Any) -> Any:
    """Return a saved setting, on the device of the optimizer's own if both are tensors."""
    are_tensors = isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor)
    return value.to(own.device) if are_tensors and not own.is_meta else value


def _spread(parameter: torch.Tensor, value: Any) -> Any:
    """Return this rank's part of a state, if `fully_shard` split its parameter."""
    is_whole = isinstance(value, torch.Tensor) and hasattr(parameter, "placements") and value.ndim
    is_alike = is_whole and value.shape == parameter.shape and not parameter.is_meta
    return distributed_like(parameter, value) if is_alike else value


def _is_unused(state: Any) -> bool:
    """Whether it is the state that Adagrad makes before its first step, and then relies on."""
    step = state.get("step") if isinstance(state, dict) else None
    return isinstance(step, torch.Tensor) and not step.is_meta and not step
