"""Which arguments a constructor has: in its signature, in its config, and behind `**kwargs`."""

import ast
import contextlib
import dataclasses
import dis
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from ckpttool._torch.usercode import configs
from ckpttool._torch.usercode.configs import OpenConfig, parameters_of

REQUIRED: Any = inspect.Parameter.empty

# With a value, these load weights. They are switched off, as the file has all weights.
DOWNLOADS = re.compile(
    r"(^|[._])pre_?trained(_backbone|_base)?$|(^|\.)((encoder|backbone)_)?weights(_backbone)?$"
)
# Nor are these varied, or taken from a file: they name a place or code, or change no output.
_PLACES = re.compile(
    r"(^|[._])(pre_?trained|weights|path|dir|directory|file|filename|folder|root|url|repo|ckpt"
    r"|checkpoint|device|dtype|implementation|optimizer|scheduler|from|resume)([._]|$)"
)
_IDLE = re.compile(
    r"(^|\.)(_.*|use_cache|progress|verbose|seed|lr|learning_rate|weight_decay|inplace|scriptable"
    r"|exportable|no_jit|initializer_.*|weight_init|features_only|pretrained_strict|download"
    r"|trust_remote_code|.*checkpointing)$"
)
_MOST_NESTED = 3


class Argument(NamedTuple):
    name: str  # dotted within a config's part or a dict, as in `text_config.hidden_size`
    default: Any
    annotation: Any = REQUIRED
    example: Any = None  # what a default of None became, where a config shows that

    @property
    def is_left_alone(self) -> bool:
        if type(self.default) in (int, float, list, tuple):
            return bool(_IDLE.search(self.name))
        is_place = not isinstance(self.default, bool) and _PLACES.search(self.name)
        return bool(is_place or DOWNLOADS.search(self.name) or _IDLE.search(self.name))


def stated_by(function: Callable[..., Any]) -> Iterator[Argument]:
    """Those in the signature. A config's fields stand in for the config."""
    own, taken = parameters_of(function), configs.configs_of(function)
    for name, one in own.items():
        if name not in taken:
            yield from _with_parts(Argument(name, one.default, one.annotation))
            continue
        for field in fields_of(taken[name]):
            is_clear = len(taken) == 1 and field.name.partition(".")[0] not in own
            yield field if is_clear else field._replace(name=f"{name}.{field.name}")


def fields_of(config: Any, depth: int = 0) -> Iterator[Argument]:
    """Those of a config, or of its class."""
    kind = config if isinstance(config, type) else type(config)
    own, built = {} if kind is OpenConfig else parameters_of(kind), config
    if built is kind:
        try:
            built = kind()
        except Exception:  # it has required fields, and any code may run in it
            built = None
    if is_transformers := configs.is_transformers_config(kind):
        common = next(one for one in reversed(kind.__mro__) if configs.is_transformers_config(one))
        general = parameters_of(common).keys() - {"tie_word_embeddings"}
        own = {name: one for name, one in own.items() if name not in general}
        yield from [Argument("num_labels", getattr(built, "num_labels", 2), int)] * (not depth)
    held = getattr(built, "__dict__", {})
    for name, one in own.items():
        value = held[name] if name in held else getattr(built, name, one.default)
        if value is not None and type(value).__module__ == dataclasses.__name__:
            value = REQUIRED  # the mark of a default factory
        is_derived = is_transformers and one.default is None and not isinstance(value, Mapping)
        if is_derived and config is kind and not configs.is_config(value):
            yield Argument(name, None, one.annotation, value)
        else:
            yield from _with_parts(Argument(name, value, one.annotation), depth)
    if not own and built is not None:  # a plain class, whose attributes are the fields
        names = (name for name in dir(built) if not name.startswith("_"))
        values = ((name, getattr(built, name, None)) for name in names)
        yield from (Argument(name, value) for name, value in values if not callable(value))


def _with_parts(argument: Argument, depth: int = 0) -> Iterator[Argument]:
    """The argument; or its parts, if it is a dict or a config."""
    value, parts = argument.default, list[Argument]()
    if depth < _MOST_NESTED and not isinstance(value, type):
        if isinstance(value, Mapping) and all(str(name).isidentifier() for name in value):
            own = (Argument(*item) for item in value.items())
            parts = [part for one in own for part in _with_parts(one, depth + 1)]
        elif configs.is_config(value):
            parts = list(fields_of(value, depth + 1))
    yield from [one._replace(name=f"{argument.name}.{one.name}") for one in parts] or [argument]


@contextlib.contextmanager
def watching(function: Callable[..., Any], found: list[tuple[Any, Argument]]) -> Iterator[None]:
    """Add the arguments of each function to which a build hands `**kwargs` on, with its `self`."""
    passing: set[FrameType] = set()
    own = getattr(function, "__init__" if isinstance(function, type) else "", function)
    entry = getattr(getattr(own, "func", own), "__code__", None)
    asking = OpenConfig.get.__code__, OpenConfig.__getattr__.__code__

    def on_call(frame: FrameType, event: str, _: Any) -> None:
        code, caller = frame.f_code, frame.f_back
        if code in asking:
            config, name = frame.f_locals["self"], str(frame.f_locals["name"])
            asked = Argument(config.full_name(name), frame.f_locals.get("default"))
            found.extend([(None, asked)] * (name not in config))
        is_entry = code is entry and not passing
        if not is_entry and not (caller in passing and _is_unpacking(caller)):
            return
        own = [] if is_entry else list(_received(frame))
        if code.co_flags & inspect.CO_VARKEYWORDS:
            passing.add(frame)
            own += _taken_out(frame)
        found.extend((frame.f_locals.get("self"), one) for one in own)

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


def _is_unpacking(caller: FrameType) -> bool:
    """Whether it is now in a call with `**`."""
    code, at = caller.f_code.co_code, caller.f_lasti
    return dis.opname[code[at]] == "CALL_FUNCTION_EX"


def _received(frame: FrameType) -> Iterator[Argument]:
    code, values = frame.f_code, frame.f_locals
    owners = type(values.get("self")).__mro__
    functions = [
        frame.f_globals.get(code.co_name),
        *(vars(one).get(code.co_name) for one in owners),
    ]
    own = (one for one in functions if inspect.isfunction(one))
    function = next((one for one in own if inspect.unwrap(one).__code__ is code), None)
    stated = parameters_of(function) if function else {}
    for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        if name not in ("self", "cls") and name in values:
            annotation = stated[name].annotation if name in stated else REQUIRED
            yield Argument(name, values[name], annotation)


def _taken_out(frame: FrameType) -> Iterator[Argument]:
    """What the function reads as in `kwargs.get("heads", 8)`."""
    code = frame.f_code
    if {"get", "pop"} & {*code.co_names}:
        yield from _fields_read(code, {inspect.getargs(code).varkw or "": ""})


def read_while_running(model: nn.Module) -> Iterator[Argument]:
    """What the model's methods read from a config or the `kwargs` that it keeps.

    No build shows these, if the config has no class that lists its fields.
    """
    holders: dict[type, dict[str, str]] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, OpenConfig):
                holders.setdefault(type(module), {})[name] = value.full_name("")
            elif type(value) is dict and module is model and not name.startswith("_"):
                holders.setdefault(type(module), {})[name] = ""
    for kind, names in holders.items():
        for base in (one for one in kind.__mro__ if not one.__module__.startswith("torch.")):
            methods = (one for name, one in vars(base).items() if name != "__init__")
            for method in filter(inspect.isfunction, methods):
                yield from _fields_read(inspect.unwrap(method).__code__, names)


def _fields_read(code: CodeType, holders: Mapping[str, str]) -> Iterator[Argument]:
    """The fields that this code takes from a variable or an attribute of one of these names."""

    def path_of(node: ast.expr) -> str | None:
        """`self.cfg.model` has the path `model.`, and `self.cfg` the empty one."""
        match node:
            case ast.Name(name) | ast.Attribute(_, name) if name in holders:
                return holders[name]
            case ast.Attribute(owner, name) | ast.Subscript(owner, ast.Constant(str(name))):
                return None if (above := path_of(owner)) is None else f"{above}{name}."
        return None

    if holders.keys().isdisjoint((*code.co_names, *code.co_varnames)):
        return
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError):  # it has no source
        return
    inner = {id(getattr(node, "func", getattr(node, "value", None))) for node in nodes
             if isinstance(node, ast.Call | ast.Attribute | ast.Subscript)}  # fmt: skip
    for node in (node for node in nodes if isinstance(node, ast.expr)):
        match node:
            case ast.Call(
                ast.Attribute(owner, "get" | "pop"), [ast.Constant(str(key)), *rest]
            ) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(key)), *rest]) if (
                above := path_of(owner)
            ) is not None:
                with contextlib.suppress(ValueError):  # its default is computed
                    yield Argument(above + key, ast.literal_eval(rest[0]) if rest else None)
            case _ if id(node) not in inner and (path := path_of(node)):
                yield Argument(path[:-1], None)


def asked_for(error: BaseException) -> list[str]:
    """The arguments whose absence this error is about."""
    text = str(error)
    if isinstance(error, TypeError) and re.search(r"missing [0-9]+ required", text):
        return re.findall(r"'(\w+)'", text)
    is_absence = isinstance(error, KeyError) or text.startswith("the config lacks")
    return re.findall(r"'([A-Za-z][\w.]*)'$", text) if is_absence else []


def is_refused(error: BaseException, name: str) -> bool:
    """Whether the error says that the constructor does not take this argument after all."""
    pattern = rf"(unexpected|multiple values for) (keyword )?argument.*'{re.escape(name)}'"
    return isinstance(error, TypeError) and bool(re.search(pattern, str(error)))


def wants_a_part(error: BaseException) -> bool:
    """Whether a number was guessed where the code looks into a part of its config."""
    return bool(re.match(r"'int' object (has no attribute|is not subscriptable)", str(error)))
