"""Saying what unwrapping removed, and why a `module` stayed.

`entries` are the weights after the user's own rules, which may have settled a doubt.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ckpttool._base.hints import command, either, option, phrase
from ckpttool._base.keys import ancestors, first_segments, folded
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import counted, listed
from ckpttool._conventions.names import AVERAGED_COUNTER, CHILD
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.wrappers.detect import Unwrapped

_SETTLES = either(
    "load_into settles it; ",
    phrase("`{}` settles it; ", command("fix", options=[Option("model", ("SPEC",))])),
)


def with_wrapper_notes(
    plan: Plan, *, has_target: bool = False, in_place: bool = False, is_reference: bool = False
) -> Plan:
    """Put the notes on wrappers before the plan's others. With a target, no doubts are noted."""
    found, entries = plan.unwrapped, plan.weights.entries
    if found is None:
        return plan
    notes = [_removed(found, list(plan.weights.counters))] if found.wrappers else []
    if not has_target:
        kept = _inner_modules(found, entries, in_place)
        kept += _leading_module(found, entries, plan.selected, in_place)
        # The options in their hints act on the first side of a comparison alone.
        notes += (n.provided("the two sides are swapped") if is_reference else n for n in kept)
    is_doubtful = any(note.level == "warning" for note in notes)
    return plan._replace(notes=[*notes, *plan.notes], is_doubtful=is_doubtful)


def _removed(found: Unwrapped, dropped: list[str]) -> Note:
    changed = [(old, new) for old, new in found.moves.items() if old != new]
    sample = changed[:: 1 + len(changed) // 1000]
    texts = dict.fromkeys(_removed_text(old, new) for old, new in sample)
    what = " and ".join(list(texts)[:2]) if changed else "its paths"
    where = counted(len(changed), "key") if changed else "_metadata"
    message = f"wrapped in {' > '.join(found.wrappers)}: removed {what} from {where}"
    return Note("unwrapped", message + (f", dropped {listed(dropped, 2)}" if dropped else ""))


def _removed_text(old: str, new: str) -> str:
    if old.endswith(f".{new}"):
        return old[: -len(new)]
    gone = Counter(old.split(".")) - Counter(new.split("."))
    return "".join(f"{segment}." for segment in gone.elements())


def _inner_modules(found: Unwrapped, entries: Mapping[str, Any], in_place: bool) -> list[Note]:
    paths = {path for key in entries if ".module." in key for path in ancestors(key)}
    left = {path for path in paths if path.endswith(".module")}
    if not (inner := [path for path in found.inner if f"{path}.module" in left]):
        return []
    message = (
        f"left the inner `module` of {listed(folded(inner), 3)}: "
        "the file cannot show whether it is a wrapper or a real child"
    )
    rule, what = (f"{inner[0]}.module", inner[0]), "it" if len(inner) == 1 else "the first"
    if 1 < len(inner) == len(left):  # no real child shares the name
        rule, what = (r"re:(\.module)+\.", "."), "them"
    hint = phrase("{}{} removes {}", "" if in_place else _SETTLES, option("rename", *rule), what)
    return [Note("inner-module", message, hint)]


def _leading_module(
    found: Unwrapped, entries: Mapping[str, Any], selected: str, in_place: bool
) -> list[Note]:
    """Say why a leading `module` was kept, and how to remove it."""
    bare = found.weights.entries
    if not all(any(key.startswith("module.") for key in keys) for keys in (entries, bare)):
        return []
    if in_place and AVERAGED_COUNTER in entries:
        message = "kept AveragedModel's own `module` and n_averaged, which resuming needs"
        return [Note("module-kept", message)]
    beside = [key for key in bare if not key.startswith("module.")]
    remove = option("rename", CHILD, "")
    if found.only_scalars_beside:
        message = (
            f"kept the leading `module`, since {listed(beside, 3)} stands beside it: "
            "the file cannot show whether that is the model's, or was saved with a wrapped one"
        )
        if in_place:
            return [Note("leading-module", message, phrase("{} removes it", remove))]
        path = "module" if selected == TOP else f"{selected}/module"
        hint = phrase("{}{} takes only what is inside", _SETTLES, option("select", path))
        return [Note("leading-module", message, hint)]
    siblings = listed(first_segments(beside), 3)
    why = f"{siblings} stands beside it" if beside else "a sibling or its class says so"
    message = f"kept the leading `module` as a real child: {why}"
    return [Note("module-kept", message, hint=phrase("{} removes it", remove))]
