"""Options that several commands share, declared once."""

import ast
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import click

from ckpttool._base.notes import allowed_codes
from ckpttool._base.spec import Spec
from ckpttool._cli import streams
from ckpttool._cli.values import PATH
from ckpttool._weights.rules import Grids, KeyRules

Command = Callable[..., Any]

_WORDS = {"true": True, "false": False, "none": None, "null": None}


class _KeyText(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """Text to match keys with. Keys are UTF-8, even where the locale is ASCII."""

    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value).encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")


KEY_TEXT = _KeyText()

force = click.option("--force", is_flag=True, help="Replace the output if it exists.")
no_verify = click.option(
    "--no-verify", is_flag=True, help="Skip CRC checks, for a file that was edited in place."
)
like = click.option(
    "--like", type=PATH, metavar="FILE", help="A checkpoint whose keys and shapes are the target."
)
save_recipe = click.option(
    "--save-recipe",
    type=PATH,
    metavar="FILE",
    help="Write the steps and the advice as a recipe, for review.",
)
select_b = click.option(
    "--select-b", type=KEY_TEXT, metavar="PATH", help="The weights to take from B."
)
tolerance = click.option(
    "--tolerance",
    type=float,
    metavar="X",
    help="The largest gap that passes, as a share of the largest output.  "
    "[default: the models' measured rounding]",
)
one_device = click.option(
    "--device", default="auto", metavar="D", help="auto, cpu or cuda:N.  [default: auto]"
)
# These three go above `key_rules`, which takes them in.
auto = click.option(
    "--auto", is_flag=True, help="Take every step that has one reading and loses nothing."
)
adapt = click.option(
    "--adapt", is_flag=True, help="As --auto, and resize or replace layers for transfer learning."
)
grid = click.option(
    "--grid",
    metavar="OLD:NEW",
    help="For --adapt, the file's and the model's grids of patches, such as 12x101:12x50.",
)


def key_rules(function: Command) -> Command:
    """Adds the KEYS options, and passes them on as `rules`."""

    @click.option(
        "--select",
        type=KEY_TEXT,
        metavar="PATH",
        help="The weights to take, by the path that inspect shows.",
    )
    @click.option(
        "--rename",
        nargs=2,
        type=KEY_TEXT,
        multiple=True,
        metavar="OLD NEW",
        help="Replace leading segments, or matches of re:PATTERN. Repeatable; first match wins.",
    )
    @click.option(
        "--exclude",
        type=KEY_TEXT,
        multiple=True,
        metavar="GLOB",
        help="Leave matching keys out. Repeatable.",
    )
    @click.option(
        "--recipe", type=PATH, metavar="FILE", help="Apply a recipe's steps, before --rename."
    )
    @click.option(
        "--fold",
        is_flag=True,
        help="Compute plain weights from weight or spectral norm, pruning, FP8 scales, or the "
        "LoRA layers of a whole PeftModel.",
    )
    @click.option(
        "--lora",
        type=PATH,
        metavar="PATH",
        multiple=True,
        help="Merge this LoRA adapter. Repeatable.",
    )
    @click.option(
        "--lora-alpha",
        type=float,
        metavar="X",
        multiple=True,
        help="The alpha of every LoRA; or, repeated, of each --lora in turn.  "
        "[default: that in its adapter_config.json]",
    )
    @click.option("--no-unwrap", is_flag=True, help="Keep wrappers such as module. in the keys.")
    @click.option(
        "--allow",
        multiple=True,
        metavar="CODE",
        help="Turn the refusal with this code into a warning. Repeatable.",
    )
    @no_verify
    @functools.wraps(function)
    def run(**options: Any) -> Any:
        rules = KeyRules(
            select=options.pop("select"),
            unwrap=not options.pop("no_unwrap"),
            renames=options.pop("rename"),
            excludes=options.pop("exclude"),
            verify=not options.pop("no_verify"),
            fold=options.pop("fold"),
            adapters=options.pop("lora"),
            lora_alphas=options.pop("lora_alpha"),
            auto=options.pop("auto", False) or options.get("adapt", False),
            adapt=options.pop("adapt", False),
            grid=None if (grids := options.pop("grid", None)) is None else Grids.parsed(grids),
            allow=allowed_codes(options.pop("allow")),
        )
        need("--adapt", rules.adapt, grid=rules.grid)
        alphas = rules.lora_alphas
        need("--lora or --fold", rules.adapters or rules.fold, lora_alpha=alphas)
        if alphas[1:] and len(alphas) != len(rules.adapters):
            raise click.UsageError("give --lora-alpha once for all, or once for each --lora")
        if not all(map(math.isfinite, alphas)) or "" in rules.adapters:
            raise click.UsageError("--lora takes a path, and --lora-alpha a finite number")
        if (path := options.pop("recipe")) is not None:
            from ckpttool._weights.recipes.files import recipe_from

            rules = rules._replace(recipe=recipe_from(path))
        return function(rules=rules, **options)

    return run


def spec(name: str, description: str, *, required: bool = False) -> Callable[[Command], Command]:
    """Adds `--NAME SPEC` and `--NAME-arg`, and passes them on as a `Spec` or None under `name`."""
    flag = f"--{name.replace('_', '-')}"

    def decorate(function: Command) -> Command:
        @click.option(flag, type=PATH, metavar="SPEC", required=required, help=description)
        @click.option(
            f"{flag}-arg",
            multiple=True,
            metavar="NAME=VALUE",
            help=f"An argument for {flag}: a Python literal, true, false or none, or else a "
            "string. Repeatable.",
        )
        @functools.wraps(function)
        def run(**options: Any) -> Any:
            text, arguments = options.pop(name), options.pop(f"{name}_arg")
            if arguments and text is None:
                raise click.UsageError(f"{flag}-arg needs {flag}")
            if text is not None:
                streams.expect_user_code()
            named = None if text is None else Spec(flag, text, _arguments(flag, arguments))
            return function(**{name: named}, **options)

        return run

    return decorate


def model(*, required: bool = False) -> Callable[[Command], Command]:
    description = (
        "The model: file.py:callable, package.module:callable, a file.py with one module class, "
        "timm:NAME, or hf:FOLDER for the architecture in its config.json."
    )
    return spec("model", description, required=required)


def _arguments(flag: str, pairs: Sequence[str]) -> dict[str, Any]:
    arguments = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name.isidentifier():
            raise click.UsageError(f"{flag}-arg takes NAME=VALUE, not {pair!r}")
        arguments[name] = _value(text)
    return arguments


class _Words(ast.NodeTransformer):
    """Reads `true`, `false`, `none` and `null` in any case, inside a list or a dict too."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id.lower()]) if node.id.lower() in _WORDS else node


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(_Words().visit(ast.parse(text.strip(), mode="eval")))
    except (ValueError, SyntaxError, TypeError):
        return text


def at_most_one(**given: object) -> None:
    """Refuse options that exclude each other. Keywords are their names."""
    flags = [
        name if name.isupper() else f"--{name.replace('_', '-')}" for name, v in given.items() if v
    ]
    if len(flags) > 1:
        raise click.UsageError(f"{flags[0]} and {flags[1]} cannot be used together")


def need(wanted: str, present: object, **given: object) -> None:
    """Refuse options that would do nothing without another. Keywords are their names."""
    for name, value in given.items():
        if value and not present:
            raise click.UsageError(f"--{name.replace('_', '-')} needs {wanted}")
