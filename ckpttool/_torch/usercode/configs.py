"""Calling a constructor that takes a config, with that config's fields among the arguments."""

import copy
import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

_USUAL_NAMES = ("config", "cfg", "conf", "args", "opt", "opts", "options", "hparams", "params")
_USUAL_ENDS = ("Config", "Cfg", "Args", "Arguments", "Options", "Params", "Settings")
_ANY_NUMBER = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class OpenConfig(dict[str, Any]):
    """Stands for argparse's namespace or a dict, where a constructor names no class for it."""

    @classmethod
    def of(cls, fields: Mapping[str, Any], path: str) -> "OpenConfig":
        own = (
            (k, cls.of(v, f"{path}{k}.") if isinstance(v, dict) else v) for k, v in fields.items()
        )
        made = cls(own)
        vars(made)["_path"] = path
        return made

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the config lacks {self.full_name(name)!r}")
        return self[name]

    def __missing__(self, name: str) -> Any:
        raise KeyError(self.full_name(name))

    def full_name(self, name: str) -> str:
        """With the part that it is in, as in `model.width`."""
        return f"{vars(self).get('_path', '')}{name}"

    def get(self, name: str, default: Any = None) -> Any:
        """In Python, so that a tracer sees what is asked for."""
        return super().get(name, default)


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those that have a name, with their annotations evaluated where that is possible."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except (TypeError, ValueError, NameError, AttributeError):
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):  # it is written in C
            return {}
    return {name: one for name, one in signature.parameters.items() if one.kind not in _ANY_NUMBER}


def is_transformers_config(value: Any) -> bool:
    """Of a class, or of an instance."""
    return hasattr(value, "model_type") and hasattr(value, "attribute_map")


def is_config(value: Any) -> bool:
    """Likewise."""
    kind = value if isinstance(value, type) else type(value)
    is_named = kind.__name__.endswith(_USUAL_ENDS) and not hasattr(kind, "forward")
    return is_named or dataclasses.is_dataclass(kind) or is_transformers_config(kind)


def configs_of(function: Callable[..., Any]) -> dict[str, Any]:
    """For each parameter that takes a config: its default one, or else its class."""
    found: dict[str, Any] = {}
    for name, one in parameters_of(function).items():
        stated = getattr(function, "config_class", None) if name == "config" else None
        kinds = (stated, one.annotation, *typing.get_args(one.annotation))
        if is_config(one.default):
            found[name] = one.default
        elif kind := next((k for k in kinds if isinstance(k, type) and is_config(k)), None):
            found[name] = kind
        elif name in _USUAL_NAMES and one.default is one.empty:
            found[name] = OpenConfig
    return found


def call_with(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call it. `config.width` is a field of a config, as is `width` where there is just one."""
    own, configs = parameters_of(function), configs_of(function)
    configs = {name: base for name, base in configs.items() if name not in arguments}
    only = next(iter(configs)) if len(configs) == 1 else None
    spelt = {}
    for name, value in arguments.items():
        first = name.partition(".")[0]
        is_field = only and first not in own and _has_field(configs[only], first)
        spelt[f"{only}.{name}" if is_field else name] = value
    given, inner = _by_first_name(spelt)
    for name in configs:
        if own[name].default is own[name].empty:
            inner.setdefault(name, {})
    for name, changes in inner.items():
        default = own[name].default if name in own else None
        given[name] = _changed(given.get(name, configs.get(name, default)), changes)
    return function(**given)


def _has_field(config: Any, name: str) -> bool:
    if config is OpenConfig or is_transformers_config(config):
        return True
    return hasattr(config, name) or (isinstance(config, type) and name in parameters_of(config))


def _by_first_name(
    changes: Mapping[str, Any],
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The plain names; and the dotted ones, by their first part."""
    inner: dict[str, dict[str, Any]] = {}
    for name, value in changes.items():
        first, _, rest = name.partition(".")
        if rest:
            inner.setdefault(first, {})[rest] = value
    return {name: value for name, value in changes.items() if "." not in name}, inner


def _changed(base: Any, changes: Mapping[str, Any]) -> Any:
    """A config like `base`, which may be its class, with these fields."""
    fields, inner = _by_first_name(changes)
    if inner:
        whole = _changed(base, fields)
        for name, own in inner.items():
            part = whole.get(name) if isinstance(whole, Mapping) else getattr(whole, name)
            fields[name] = _changed(OpenConfig if part is None else part, own)
    if is_transformers_config(base):
        return _of_transformers(base, fields)
    if base is OpenConfig:
        return OpenConfig.of(fields, "")
    if isinstance(base, type):
        return base(**fields)
    if base is None or base is inspect.Parameter.empty or isinstance(base, Mapping):
        return OpenConfig.of({**(base if isinstance(base, Mapping) else {}), **fields}, "")
    if dataclasses.is_dataclass(base):
        return dataclasses.replace(typing.cast(Any, base), **fields)
    made = copy.copy(base)
    vars(made).update(fields)
    return made


def _of_transformers(base: Any, fields: Mapping[str, Any]) -> Any:
    """Made anew, since some fields derive from others. It would take a misspelt name in silence."""
    kind = base if isinstance(base, type) else type(base)
    known = parameters_of(kind)
    if others := [name for name in fields if name not in known and name != "num_labels"]:
        usual = kind() if base is kind else base
        if odd := [name for name in others if not hasattr(usual, name)]:
            raise TypeError(f"{kind.__name__} got an unexpected keyword argument {odd[0]!r}")
    return kind(**({} if base is kind else _not_derived(base)) | _with_plain_dicts(fields))


def _with_plain_dicts(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {k: _with_plain_dicts(v) if isinstance(v, OpenConfig) else v for k, v in fields.items()}


def _not_derived(config: Any) -> dict[str, Any]:
    """The fields with which a config, such as another's `text_config`, must have been made."""
    kind, known = type(config), parameters_of(type(config))
    held = {name: one for name, one in vars(config).items() if name in known}
    stated = {k: one for k, one in held.items() if known[k].default not in (None, one)}
    remade = vars(kind(**copy.deepcopy(stated)))
    return copy.deepcopy(stated | {k: one for k, one in held.items() if remade.get(k) != one})
