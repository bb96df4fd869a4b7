"""Building the optimizer that `--optimizer` names, to see how it lists a model's parameters."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.keys import ancestors, join
from ckpttool._base.spec import Spec
from ckpttool._torch.usercode import specs


def groups_in(spec: Spec, model: nn.Module, order: Sequence[str]) -> list[list[str]]:
    """The keys in each group of the optimizer, built as if the model declared them in `order`."""
    state = model.state_dict(keep_vars=True)
    keys = {id(value): key for key, value in reversed(state.items())}
    with _declared_in(model, {id(state[key]): at for at, key in enumerate(order)}):
        groups = [group["params"] for group in _build(spec, model).param_groups]
    if any(id(one) not in keys for group in groups for one in group):
        raise CheckpointError(
            phrase("{} has parameters that are not in the model's state dict", spec.label),
            code="bad-optimizer",
            hint="build it from the model that the function is given",
        )
    return [[keys[id(one)] for one in group] for group in groups]


def _build(spec: Spec, model: nn.Module) -> Any:
    maker: Any = specs.resolve(spec)
    is_class = isinstance(maker, type) and issubclass(maker, Optimizer)
    with specs.blamed(spec):
        if is_class:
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
