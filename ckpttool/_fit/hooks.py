"""Letting modules with their own loading code overrule what keys and shapes say.

`questions` says what to try on a copy of each such module, `_torch.rehearsal` tries it, and
`after_rehearsals` takes the answers in.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.keys import ancestors, folded
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._diff.changes import Cause, Change
from ckpttool._fit.target import Target
from ckpttool._fit.verdict import Verdict
from ckpttool._weights.state_dict import StateDict, saved_version


class Rehearsal(NamedTuple):
    """What `load_state_dict` said of the keys of one module."""

    missing: Sequence[str]
    unexpected: Sequence[str]
    failure: str | None = None  # the exception, if it raised even with real values


def questions(
    verdict: Verdict, state: StateDict, target: Target, *, ask_all: bool
) -> dict[str, StateDict]:
    """The weights to try on each hooked module, by its prefix.

    Unless told to `ask_all`, only modules whose keys or version do not match are asked, which
    spares the others from running their hooks twice when a real load follows.
    """
    if not target.hooked:
        return {}
    entries, doubts = _by_prefix(state.entries, target), _doubts(verdict, target)
    saved = {f"{path}.".lstrip("."): entry for path, entry in (state.metadata or {}).items()}
    metadata = _by_prefix(saved, target)

    def inside(prefix: str) -> StateDict:
        versions = {p[len(prefix) :].removesuffix("."): v for p, v in metadata[prefix].items()}
        return StateDict(
            entries=entries[prefix], metadata=None if state.metadata is None else versions
        )

    asked = (p for p in target.hooked if ask_all or doubts[p] or _is_old(state, target, p))
    return {prefix: inside(prefix) for prefix in asked}


def after_rehearsals(
    verdict: Verdict,
    state: StateDict,
    target: Target,
    asked: Mapping[str, StateDict],
    answers: Mapping[str, Rehearsal],
) -> Verdict:
    """The verdict in which each module that answered has had the last word on its own keys."""
    changes, doubts, excluded = (
        dict(verdict.changes),
        _doubts(verdict, target),
        set(target.excluded),
    )
    accepted: list[str] = []
    unknown, failures = [], []
    for prefix, inside in asked.items():
        doubted, answer = doubts[prefix], answers.get(prefix)
        if doubted and (answer is None or answer.failure):
            continue  # the keys explain it better
        if answer is None:
            unknown.append(prefix[:-1])
        elif answer.failure:
            advice = "the weights lack its version, in _metadata; save state_dict() as it is"
            where = prefix[:-1] or target.name
            cause = Cause(
                code="hook-fails",
                message=f"{where}: its own loading code raises {answer.failure}",
                keys=list(inside.entries),
                hint=advice if _is_old(state, target, prefix) else None,
            )
            failures.append(cause)
        else:
            found = [
                Change(key=key, kind="missing") for key in answer.missing if key not in excluded
            ]
            found += (Change(key=key, kind="unexpected") for key in answer.unexpected)
            if doubted and len(found) >= len(doubted):
                continue  # the hook mends nothing, and our list has the stored names
            before = {key: changes.pop(key) for key in doubted}
            changes.update({change.key: before.get(change.key, change) for change in found})
            accepted += (key for key in doubted if key not in changes)
    notes = list(verdict.notes)
    if accepted:
        notes.append(
            Note("hook", f"the model's own loading code deals with {listed(folded(accepted))}")
        )
    if unknown:
        message = (
            f"judged {listed(folded(unknown))} by keys and shapes alone: "
            "its loading code cannot be tried on a copy"
        )
        notes.append(Note("hook-unchecked", message))
    return Verdict(changes, notes, verdict.causes).refusing(failures, state, target)


def _doubts(verdict: Verdict, target: Target) -> dict[str, list[str]]:
    """The keys of each hooked module to which the verdict objects."""
    objections = {key: None for key, change in verdict.changes.items() if change.kind != "dtype"}
    return {prefix: list(keys) for prefix, keys in _by_prefix(objections, target).items()}


def _is_old(state: StateDict, target: Target, prefix: str) -> bool:
    ours, theirs = (saved_version(side.metadata, prefix[:-1]) for side in (state, target.weights))
    return (ours or 1) < (theirs or 1)


def _by_prefix(table: Mapping[str, Any], target: Target) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {prefix: {} for prefix in target.hooked}
    for key, value in table.items():
        for path in (*ancestors(key), ""):
            if (prefix := path and f"{path}.") in groups:
                groups[prefix][key] = value
                break
    return groups
