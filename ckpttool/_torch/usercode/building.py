"""Building the model that `--model` names, with or without memory for its weights."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.quiet import ignoring_warnings
from ckpttool._base.spec import Spec
from ckpttool._torch.usercode import specs


def build_model(spec: Spec) -> nn.Module:
    """The real model, as its constructor makes it."""
    model = specs.call(spec)
    if not isinstance(model, nn.Module):
        raise CheckpointError(
            phrase("{} returned a {}, not an nn.Module", spec.label, type(model).__name__),
            code="bad-model",
            hint="name a model class, or a function that returns the model",
        )
    return model


def build_hollow_model(spec: Spec) -> nn.Module:
    """The model with its parameters on the meta device, where they take no memory."""
    specs.resolve(spec)  # tensors made at import time must stay real
    # A factory that loads weights would warn once for each, about a device that we chose.
    with ignoring_warnings(".*copying from a non-meta parameter"):
        return _build_as_hollow_as_possible(spec)


def _build_as_hollow_as_possible(spec: Spec) -> nn.Module:
    with contextlib.suppress(CheckpointError), torch.device("meta"):
        return build_model(spec)
    try:
        # A constructor that calls .item() or .to(device) needs its other tensors real.
        with parameters_on_meta():
            return build_model(spec)
    except CheckpointError as error:
        # The meta device shows in too many kinds of error to tell. These it never causes.
        if isinstance(error.__cause__, ImportError | NameError | OSError | SystemExit | None):
            raise
    return build_model(spec)


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return parameter
        if id(parameter) not in moved:  # one Parameter registered twice stays tied
            hollow = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            moved[id(parameter)] = hollow
            weakref.finalize(parameter, moved.pop, id(parameter), None)
        return moved[id(parameter)]

    moved: dict[int, nn.Parameter] = {}
    with register_module_parameter_registration_hook(move):  # type: ignore[arg-type]
        yield
