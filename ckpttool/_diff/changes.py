"""How keys differ, as plain data, and finding that from keys, shapes and dtypes alone."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ckpttool._base.hints import Words, phrase, said_as_hint
from ckpttool._base.keys import is_extra_state
from ckpttool._base.options import Option
from ckpttool._tensor import tree
from ckpttool._tensor.lazy import AnyTensor, Composite, LazyTensor, Shape
from ckpttool._tensor.storage import BLOCK
from ckpttool._tensor.views import packed
from ckpttool._weights.steps.base import RecipeStep, Step

Kind = Literal["missing", "unexpected", "shape", "dtype", "value"]
Certainty = Literal["proven", "likely", "guess"]

# The advice for a guess.
SETTLE = phrase("`{port}` settles it; or choose a reading in the file that {save_recipe} writes")
SETTLE_ELSEWHERE = phrase(  # where only another framework runs the old model
    "choose a reading in the file that {save_recipe} writes, and compare the outputs with the "
    "original's in its own framework"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """How one key differs. Each key has at most one, of the first kind that applies.

    Attributes:
        key: The key, after normalizing.
        kind: ``missing`` (only in b), ``unexpected`` (only in a), ``shape``, ``dtype``, ``value``.
        a: ``{"dtype", "shape"}`` for a tensor, ``{"value"}`` for anything else, None if absent.
        b: The same for the reference.
        max_abs: The largest ``|a - b|``, where numbers were compared and differ.
        rel_l2: ``||a - b|| / ||b||``, likewise.
    """

    key: str
    kind: Kind
    a: Mapping[str, Any] | None = None
    b: Mapping[str, Any] | None = None
    max_abs: float | None = None
    rel_l2: float | None = None


class Wording(NamedTuple):
    """How a user can ask for a remedy. `Evidence` derives it from the remedy's steps."""

    options: Sequence[Option] = ()
    steps: Sequence[RecipeStep] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Cause:
    """One explanation for a group of changes. The remedies of a diff work one after the other."""

    code: str
    message: str
    keys: Sequence[str]
    certainty: Certainty = "likely"
    remedy: Sequence[Step] = ()  # the steps that would mend it; for a guess, its first reading
    wording: Wording = field(default_factory=Wording)
    lossy: bool = False  # the remedy drops or changes trained values, or leaves a layer untrained
    adapts: bool = False  # the loss is one that transfer learning intends, such as a new head
    alternatives: Sequence[tuple[str, Sequence[Step]]] = ()  # words, and steps after the remedy
    hint: Words | None = None

    @property
    def options(self) -> Sequence[Option]:
        """The options that mend it. A guess has none."""
        return () if self.certainty == "guess" else self.wording.options

    @property
    def steps(self) -> Sequence[RecipeStep]:
        """The steps of a recipe that mends it. A guess has none."""
        return () if self.certainty == "guess" else self.wording.steps

    @property
    def is_structural(self) -> bool:
        """Whether it is about more than values or dtypes, and so needs a remedy or a decision."""
        return self.code not in ("value", "dtype")

    @property
    def is_about_positions(self) -> bool:
        """Whether it is about positions that were trained on another grid or window."""
        return self.code in ("grid-resized", "window-resized")

    @property
    def advice(self) -> str | None:
        """What to do where the steps do not settle it."""
        return said_as_hint(self.hint)

    def without_options(self) -> "Cause":
        """Return the cause without its options and its hint, for where they would mislead."""
        return replace(self, wording=self.wording._replace(options=()), hint=None)

    def is_taken(self, *, adapt: bool) -> bool:
        """Whether `auto` takes the remedy. With `adapt`, those of transfer learning count too."""
        is_wanted = not self.lossy or (adapt and self.adapts)
        return bool(self.remedy) and self.certainty != "guess" and is_wanted


class Summaries:
    """Calls `tree.summary` once for each dtype and shape, which saves 25 MiB on 50,000 changes."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Mapping[str, Any]] = {}

    def __call__(self, value: Any) -> Mapping[str, Any]:
        if type(value) is not LazyTensor:
            return tree.summary(value)
        kind = value.dtype.name, value.shape
        return self._known.get(kind) or self._known.setdefault(kind, tree.summary(value))


def changes_between(
    a: Mapping[str, Any], b: Mapping[str, Any], *, loading: bool
) -> dict[str, Change]:
    """Return the changes that show without reading data.

    When `loading`, a module's extra state may differ in any way.
    """
    changes, summary = {}, Summaries()
    for key, ours in a.items():
        if key not in b:
            changes[key] = Change(key=key, kind="unexpected", a=summary(ours))
        elif (kind := kind_of_change(ours, b[key])) and not (loading and is_extra_state(key)):
            changes[key] = Change(key=key, kind=kind, a=summary(ours), b=summary(b[key]))
    for key, theirs in b.items():
        if key not in a:
            changes[key] = Change(key=key, kind="missing", b=summary(theirs))
    return changes


def kind_of_change(a: Any, b: Any) -> Kind | None:
    if type(a) is type(b) is LazyTensor:
        return "shape" if a.shape != b.shape else None if a.dtype is b.dtype else "dtype"
    if not isinstance(a, AnyTensor) or not isinstance(b, AnyTensor):
        return None if form(a) == form(b) else "value"
    if a.shape is None or b.shape is None:  # a lazy parameter takes what it is given
        return None
    if a.shape != b.shape:
        return "shape"
    if form(a) != form(b):
        return "value"
    return None if a.dtype is b.dtype else "dtype"


def form(value: Any) -> str:
    """Return `dense`, `sparse` and so on. Torch casts between dtypes, but not between these."""
    if isinstance(value, Composite):
        return value.family
    return "dense" if isinstance(value, AnyTensor) else "not a tensor"


def has_numbers(value: object) -> bool:
    """Whether its values can be compared with those of another dtype."""
    return isinstance(value, LazyTensor) and value.dtype.kind != "opaque"


def are_codes(value: object) -> bool:
    """Whether it is a matrix of 8-bit integers, as a quantized layer's weight is."""
    dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", None)
    is_narrow = dtype is not None and dtype.name in ("int8", "uint8")
    return is_narrow and len(shape or ()) > 1 and form(value) == "dense"


def is_zero(value: object) -> bool:
    """Whether it is a small tensor with no bit set. This reads its data."""
    if not isinstance(value, LazyTensor) or value.nbytes > BLOCK:
        return False
    return bytes(packed(value).read(0, value.nbytes)) == bytes(value.nbytes)


def would_load(changes: Mapping[str, Change]) -> bool:
    """Whether strict loading would succeed. Torch casts as it copies, so dtypes may differ."""
    return all(change.kind == "dtype" for change in changes.values())


def fits_but_for_last_ones(ours: Shape, theirs: Shape) -> bool:
    """Whether the shapes are equal, apart from any trailing dimensions of size 1."""
    return _without_last_ones(ours) == _without_last_ones(theirs)


def _without_last_ones(shape: Shape) -> Shape:
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape
