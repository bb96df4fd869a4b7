"""The user's instructions about a checkpoint: what to select, unwrap, rename and exclude."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import named, option, phrase
from ckpttool._base.notes import allowed_codes
from ckpttool._base.options import Option
from ckpttool._base.values import FilePath, bad_value, need, path_of, several, sizes_in

RenameRule = tuple[str, str]
GridSizes = str | Iterable[Iterable[int]]

TRAIN_MODE = "train-mode-weights"


class Grids(NamedTuple):
    """The patches along each axis of the input, in the file and in the model."""

    old: tuple[int, ...]
    new: tuple[int, ...]

    def __str__(self) -> str:
        return ":".join("x".join(map(str, sizes)) for sizes in self)

    @classmethod
    def parsed(cls, given: GridSizes) -> "Grids":
        """From `"12x101:12x50"` or `((12, 101), (12, 50))`."""
        try:
            sides = given.split(":") if isinstance(given, str) else [str([*s]) for s in given]
        except TypeError:
            sides = []
        grids = [grid for side in sides if (grid := sizes_in(side))]
        if len(sides) != 2 or len(grids) != 2 or not len(grids[0]) == len(grids[1]) <= 3:
            message = phrase("{grid} takes two grids, both of 1, 2 or 3 axes, not {}", repr(given))
            hint = phrase(
                "write the file's and then the model's: {}", option("grid", "12x101:12x50")
            )
            raise bad_argument(message, hint)
        return cls(*grids)


class Recipe(NamedTuple):
    """Steps as plain data. `recipes.files` reads and checks one."""

    name: str
    steps: Sequence[Any]
    is_unproven: bool = False
    identity: Hashable = None  # of its file, which no output may replace


class Repair(NamedTuple):
    """Which of a diff's advice is to be taken."""

    auto: bool = False  # that which loses nothing
    adapt: bool = False  # and that of transfer learning; it comes with `auto`
    grid: Grids | None = None  # for `adapt`

    @classmethod
    def of(cls, auto: bool, adapt: bool, grid: GridSizes | None) -> "Repair":
        need(named("adapt"), adapt, grid=grid)
        return cls(auto or adapt, adapt, None if grid is None else Grids.parsed(grid))

    def options(self) -> list[Option]:
        grid = [Option("grid", (str(self.grid),))] * (self.grid is not None)
        return grid + [Option("adapt" if self.adapt else "auto")] * self.auto


class Keys(TypedDict, total=False):
    """The keywords that choose and change a checkpoint's keys. `checked_keys` has the defaults."""

    select: str | None
    rename: Mapping[str, str] | Iterable[RenameRule] | None
    exclude: str | Iterable[str]
    recipe: FilePath | Sequence[Mapping[str, Any]] | None
    variant: str | None
    dequantize: bool
    fold: bool
    lora: FilePath | Iterable[FilePath]
    lora_alpha: float | Iterable[float] | None
    lora_scale: float | Iterable[float] | None
    unwrap: bool
    allow: str | Iterable[str]
    verify: bool


class KeyRules(NamedTuple):
    """The `Keys`, once they are checked."""

    select: str | None = None
    unwrap: bool = True
    renames: Sequence[RenameRule] = ()
    excludes: Sequence[str] = ()
    recipe: Recipe | None = None
    variant: str | None = None  # of a folder's files
    dequantize: bool = False
    fold: bool = False
    adapters: Sequence[str] = ()  # the paths of LoRAs to merge
    lora_alphas: Sequence[float] = ()  # one for all, or one for each of the adapters
    lora_scales: Sequence[float] = ()  # likewise
    allow: Sequence[str] = ()  # the codes of refusals that are to be warnings
    verify: bool = True  # whether CRCs are checked
    repair: Repair = Repair()
    keep_averaged: bool = False  # whether unwrapping leaves an AveragedModel's own level
    is_reference: bool = False  # whether they are for the other side of a comparison
    is_resuming: bool = False  # whether an optimizer is to go on from the weights

    @property
    def allowed(self) -> Sequence[str]:
        """The user's `allow`, which hints repeat, and the refusals that do not apply here.

        A schedule-free optimizer goes on from the weights as they were saved.
        """
        return (*self.allow, TRAIN_MODE) if self.is_resuming else self.allow

    @property
    def select_option(self) -> str:
        """What messages call the option that sets `select`."""
        return "select_b" if self.is_reference else "select"

    def selecting(self, path: str) -> "KeyRules":
        """The same rules for one of a file's sets of weights; "." is the file itself."""
        return self._replace(select=None if path == "." else path)

    def for_reference(self, select: str | None) -> "KeyRules":
        """The rules for the other side of a comparison, which is not renamed."""
        return self._replace(select=select, renames=(), recipe=None, adapters=(), is_reference=True)

    @property
    def every_adapter(self) -> list[str]:
        """The paths of the LoRAs that the recipe and the options name, each once."""
        own = (step.get("lora") for step in self.recipe.steps) if self.recipe else ()
        return list(dict.fromkeys(filter(None, (*own, *self.adapters))))

    def options(self) -> list[Option]:
        """What asks for these rules, for a hint that repeats them."""
        return [
            *[Option("select", (self.select or "",))] * (self.select is not None),
            *[Option("no_unwrap", ())] * (not self.unwrap),
            *([Option("recipe", (self.recipe.name,))] if self.recipe else []),
            *[Option("variant", (self.variant or "",))] * (self.variant is not None),
            *[Option("dequantize")] * self.dequantize,
            *[Option("fold", ())] * self.fold,
            *(Option("lora", (path,)) for path in self.adapters),
            *(Option("lora_alpha", (repr(alpha),)) for alpha in self.lora_alphas),
            *(Option("lora_scale", (repr(scale),)) for scale in self.lora_scales),
            *(Option("rename", rule) for rule in self.renames),
            *(Option("exclude", (glob,)) for glob in self.excludes),
            *(Option("allow", (code,)) for code in self.allow),
            *[Option("no_verify")] * (not self.verify),
        ]


def checked_keys(
    *,
    select: str | None = None,
    rename: Mapping[str, str] | Iterable[RenameRule] | None = None,
    exclude: str | Iterable[str] = (),
    recipe: Any = None,
    variant: str | None = None,
    dequantize: bool = False,
    fold: bool = False,
    lora: FilePath | Iterable[FilePath] = (),
    lora_alpha: float | Iterable[float] | None = None,
    lora_scale: float | Iterable[float] | None = None,
    unwrap: bool = True,
    allow: str | Iterable[str] = (),
    verify: bool = True,
) -> KeyRules:
    """Return the rules that the `Keys` ask for, all but the recipe, which is yet to be read."""
    try:
        pairs = rename.items() if isinstance(rename, Mapping) else rename or ()
        listed = (() if isinstance(pair, str) else pair for pair in pairs)  # "fc" is no pair
        renames = [(_segment(old), _segment(new)) for old, new in listed]
    except (TypeError, ValueError):
        raise bad_argument("rename maps OLD to NEW", 'write rename={"old": "new"}') from None
    try:
        globs = [exclude] if isinstance(exclude, str) else [*map(_segment, exclude or ())]
    except TypeError:
        raise bad_argument("exclude lists globs", 'write exclude=["head.*"]') from None
    adapters = [path_of(one, "lora") for one in several(lora)]
    numbers = {"lora_alpha": several(lora_alpha), "lora_scale": several(lora_scale)}
    for name, own in numbers.items():
        need(phrase("{lora} or {fold}"), adapters or fold, **{name: own or None})
        if own[1:] and len(own) != len(adapters):
            raise bad_argument(phrase("give {} once for all, or once for each {lora}", named(name)))
    if variant is not None and not re.fullmatch(r"[\w-]+", str(variant)):
        raise bad_value("variant", variant, "a word such as fp16")
    if "" in adapters:
        raise bad_value("lora", "", "a path")
    return KeyRules(
        select=None if select is None else str(select),
        unwrap=unwrap,
        renames=tuple(renames),
        excludes=tuple(globs),
        fold=fold,
        adapters=tuple(adapters),
        lora_alphas=tuple(map(float, numbers["lora_alpha"])),
        lora_scales=tuple(map(float, numbers["lora_scale"])),
        variant=None if variant is None else str(variant),
        dequantize=dequantize,
        allow=allowed_codes(allow),
        verify=verify,
    )


def _segment(value: object) -> str:
    """A number stands for its text, as an index in a `Sequential` does."""
    if not isinstance(value, str) and type(value) is not int:
        raise TypeError
    return str(value)
