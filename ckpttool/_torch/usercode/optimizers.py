"""The user's optimizer, live or named by `--optimizer`, and how it lists a model's parameters."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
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
from ckpttool._weights.resuming.placing import Built


def described(optimizer: Any, model: nn.Module, label: Words = "the optimizer") -> Built:
    """Record an optimizer's kind, and the keys and the settings of each of its groups."""
    groups, inner = optimizer.param_groups, getattr(optimizer, "optimizer", optimizer)
    settings = [
        {name: _plain(one) for name, one in group.items() if name not in ("params", "param_names")}
        for group in groups
    ]
    own = model.state_dict(keep_vars=True)
    outside, recorder = _outside(groups, model, own, label), Recorder("the optimizer")
    keys = {id(value): key for key, value in reversed((own | outside).items())}
    return Built(
        kind=type(inner).__name__,
        groups=[[keys[id(one)] for one in group["params"]] for group in groups],
        settings=recorder.record(settings),
        defaults=list(getattr(optimizer, "defaults", ())),
        outside=recorder.record(outside),
    )


def described_spec(spec: Spec, model: nn.Module) -> Built:
    """The same for the optimizer that a SPEC builds from the model."""
    built = described(_build(spec, model), model, spec.label)
    return built._replace(
        rebuilt=partial(_rebuilt, spec, model),
        has_own_settings=not _is_class(specs.resolve(spec)),
    )


def _plain(setting: Any) -> Any:
    """Return a setting with Python's numbers in place of NumPy's."""
    if type(setting) in (list, tuple):
        return type(setting)(map(_plain, setting))
    return setting.item() if isinstance(setting, np.generic) else setting


def _rebuilt(spec: Spec, model: nn.Module, order: Sequence[str], is_thawed: bool) -> Built:
    """Describe the optimizer, built as if the model declared its keys in `order`."""
    state = model.state_dict(keep_vars=True)
    frozen = [one for one in model.parameters() if is_thawed and not one.requires_grad]
    with contextlib.ExitStack() as stack:
        places = {id(state[key]): at for at, key in enumerate(order) if key in state}
        stack.enter_context(_declared_in(model, places))
        for parameter in frozen:
            stack.callback(parameter.requires_grad_, False)
            parameter.requires_grad_(parameter.is_floating_point())
        optimizer = _build(spec, model)
    return described(optimizer, model, spec.label)


def _outside(
    groups: Sequence[dict[str, Any]], model: nn.Module, state: Mapping[str, Any], label: Words
) -> dict[str, Any]:
    """Return the parameters that are not the model's, such as a loss's, each under a key.

    If the optimizer also lacks some that the model trains, they are more likely a replaced layer's.
    """
    inside, found, held = set(map(id, state.values())), dict[str, Any](), set()
    for group in groups:
        for one, name in itertools.zip_longest(group["params"], group.get("param_names", ())):
            if id(one) not in inside:
                is_usable = name and name not in state and name not in found
                found[name if is_usable else f"outside parameter {len(found) + 1}"] = one
            held.add(id(one))
    trained = {id(one) for one in model.parameters() if one.requires_grad}
    if found and not (trained and trained <= held & inside):
        raise CheckpointError(
            phrase("{} has parameters that are not in the model's state dict", label),
            code="bad-optimizer",
            hint="build it from that very model, after any layer was replaced; if it is meant to "
            "train others too, freeze those of the model's that it leaves out",
        )
    return found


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
    found = {id(one): one for one in _optimizers_in(built)}
    if len(found) != 1:
        what = (
            f"{len(found)} optimizers, not one"
            if found
            else f"a {type(built).__name__}, not an optimizer"
        )
        raise CheckpointError(
            phrase("{} returned {}", spec.label, what),
            code="bad-optimizer",
            hint="name an optimizer's class, or a function that builds one from the model",
        )
    return found.popitem()[1]


def _optimizers_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the optimizers in any of the forms that Lightning's `configure_optimizers` returns."""
    if hasattr(value, "param_groups"):  # a wrapper need not be an Optimizer
        yield value
    elif isinstance(value, (list, tuple, dict)) and depth < 2:
        for one in value.values() if isinstance(value, dict) else value:
            yield from _optimizers_in(one, depth + 1)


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
