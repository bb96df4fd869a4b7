"""The user's optimizer, live or named by `--optimizer`, and how it lists a model's parameters."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, phrase
from ckpttool._base.keys import ancestors, join
from ckpttool._base.spec import Spec
from ckpttool._torch.recording import Recorder
from ckpttool._torch.usercode import specs
from ckpttool._weights.resuming.placing import Built, Groups


def described(optimizer: Any, model: nn.Module, label: Words = "the optimizer") -> Built:
    """Record an optimizer's kind, and the keys and the settings of each of its groups."""
    groups, inner = optimizer.param_groups, getattr(optimizer, "optimizer", optimizer)
    settings = [
        {name: _plain(one) for name, one in group.items() if name not in ("params", "param_names")}
        for group in groups
    ]
    return Built(
        kind=type(inner).__name__,
        groups=_keys_of(optimizer, model, label),
        settings=Recorder("the optimizer").record(settings),
        defaults=list(getattr(optimizer, "defaults", ())),
    )


def described_spec(spec: Spec, model: nn.Module) -> Built:
    """The same for the optimizer that a SPEC builds from the model."""
    built = described(_build(spec, model), model, spec.label)
    return built._replace(
        groups_in=partial(_groups_in, spec, model),
        has_own_settings=not _is_class(specs.resolve(spec)),
    )


def _plain(setting: Any) -> Any:
    """Return a setting with Python's numbers in place of NumPy's."""
    if type(setting) in (list, tuple):
        return type(setting)(map(_plain, setting))
    return setting.item() if isinstance(setting, np.generic) else setting


def _groups_in(spec: Spec, model: nn.Module, order: Sequence[str], is_thawed: bool) -> Groups:
    """The keys in each group of the optimizer, built as if the model declared them in `order`."""
    state = model.state_dict(keep_vars=True)
    frozen = [one for one in model.parameters() if is_thawed and not one.requires_grad]
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            _declared_in(model, {id(state[key]): at for at, key in enumerate(order)})
        )
        for parameter in frozen:
            stack.callback(parameter.requires_grad_, False)
            parameter.requires_grad_(parameter.is_floating_point())
        optimizer = _build(spec, model)
    return _keys_of(optimizer, model, spec.label)


def _keys_of(optimizer: Any, model: nn.Module, label: Words) -> Groups:
    keys = {id(value): key for key, value in reversed(model.state_dict(keep_vars=True).items())}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(id(one) not in keys for group in groups for one in group):
        raise CheckpointError(
            phrase("{} has parameters that are not in the model's state dict", label),
            code="bad-optimizer",
            hint="build it from that very model, after any layer was replaced",
        )
    return [[keys[id(one)] for one in group] for group in groups]


def _is_class(maker: Any) -> bool:
    return isinstance(maker, type) and issubclass(maker, Optimizer)


def _build(spec: Spec, model: nn.Module) -> Any:
    maker: Any = specs.resolve(spec)
    with specs.blamed(spec):
        if _is_class(maker):
            rate = inspect.signature(maker).parameters.get("lr")
            needed = {"lr": 1e-3} if rate and rate.default is rate.empty else {}
            built = maker(model.parameters(), **needed)
        else:
            built = maker(model)
    if not hasattr(built, "param_groups"):  # a wrapper need not be an Optimizer
        raise CheckpointError(
            phrase("{} returned a {}, not an optimizer", spec.label, type(built).__name__),
            code="bad-optimizer",
            hint="name an optimizer's class, or a function that builds one from the model",
        )
    return built


@contextlib.contextmanager
def _declared_in(model: nn.Module, places: dict[int, int]) -> Iterator[None]:
    """Sort each module's children and parameters. `places` go by the `id` of a parameter."""
    firsts: dict[str, int] = {}
    for key, parameter in model.named_parameters():
        for path in (*ancestors(key), key) if id(parameter) in places else ():
            firsts[path] = min(firsts.get(path, len(places)), places[id(parameter)])
    tables: list[tuple[str, Any]] = [
        (path, table)
        for path, module in model.named_modules()
        for table in (module._modules, module._parameters)
    ]
    saved = [dict(table) for _, table in tables]
    for path, table in tables:
        # What has no place, such as an activation or a new layer, stays where it is.
        known = {name: firsts[join(path, name)] for name in table if join(path, name) in firsts}
        moved = iter(sorted(known, key=known.__getitem__))
        for name in [next(moved) if name in known else name for name in table]:
            table[name] = table.pop(name)
    own = model.named_parameters

    def named_parameters(*arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Sorting children is not enough where layers have moved to another parent."""
        pairs = own(*arguments, **options)
        return iter(sorted(pairs, key=lambda pair: places.get(id(pair[1]), len(places))))

    vars(model)["named_parameters"] = named_parameters
    try:
        yield
    finally:
        del vars(model)["named_parameters"]
        for (_, table), before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)
