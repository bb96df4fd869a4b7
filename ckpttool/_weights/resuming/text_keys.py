"""Undoing what a distributed checkpoint does to training state: every key becomes text.

Optimizers and MultiStepLR accept such a state, and then ignore it in silence.
"""

from typing import Any

from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._tensor.tree import Global, Instance, name_text, walk
from ckpttool._weights.finding import parts


def restore(root: Any) -> list[Note]:
    """Edit the tree where the structure proves that keys were numbers, and name the other cases."""
    restored: dict[str, None] = {}
    doubtful: list[str] = []
    for holder in [value for value in walk(root) if isinstance(value, dict)]:
        if _numbers_its_parameters(holder):
            state = holder.setdefault("state", {})  # an empty one is not saved
            if _has_digit_keys(state):
                holder["state"] = _numbered(state)
                restored["the optimizer's state"] = None
        elif parts.training_state(holder) == "scheduler state":
            if _has_digit_keys(milestones := holder.get("milestones")):
                counter = Global("collections", "Counter")
                holder["milestones"] = Instance(counter, (_numbered(milestones),))
                restored["the scheduler's milestones"] = None
        elif "param_groups" not in holder:
            doubtful += (
                name_text(name)
                for name, table in holder.items()
                if _has_digit_keys(table) and not parts.holds_tensors(table)
            )
    notes = []
    if restored:
        notes.append(Note("keys-restored", f"made the keys of {listed([*restored])} numbers again"))
    if doubtful:
        message = (
            "a distributed checkpoint stores keys as text, "
            f"and those of {listed(doubtful)} may have been numbers"
        )
        notes.append(Note("keys-as-text", message, "the code that resumes must convert them"))
    return notes


def _numbers_its_parameters(holder: dict[Any, Any]) -> bool:
    """True of `optimizer.state_dict()`; `get_state_dict` names them, and loses nothing."""
    groups = holder.get("param_groups")
    if not isinstance(groups, list):
        return False
    lists = [group.get("params") if isinstance(group, dict) else None for group in groups]
    return all(isinstance(ids, list) and all(type(i) is int for i in ids) for ids in lists)


def _has_digit_keys(table: Any) -> bool:
    return (
        isinstance(table, dict)
        and bool(table)
        and all(isinstance(key, str) and key.isdecimal() and len(key) < 20 for key in table)
    )


def _numbered(table: Any) -> dict[int, Any]:
    return {int(key): value for key, value in table.items()}
