"""Matching keys, shapes and dtypes; and whether `load_state_dict` would accept the result."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool._base.keys import ancestors, folded, is_extra_state, join, parent
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._diff.changes import Cause, Change, Kind, summary
from ckpttool._tensor.equality import same_value
from ckpttool._tensor.lazy import AnyTensor, Composite, LazyTensor
from ckpttool._weights.rules import exclude_words
from ckpttool._weights.state_dict import StateDict, Target, saved_version


def changes_between(
    a: Mapping[str, Any], b: Mapping[str, Any], *, loading: bool
) -> dict[str, Change]:
    """Everything that shows without reading data. When `loading`, extra state may be anything."""
    changes = {}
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
    """Dense, sparse and so on. Unlike a change of dtype, torch cannot copy across these."""
    if isinstance(value, Composite):
        return value.family
    return "dense" if isinstance(value, AnyTensor) else "not a tensor"


def would_load(changes: Mapping[str, Change]) -> bool:
    return all(change.kind == "dtype" for change in changes.values())


def changes_on_loading(
    weights: StateDict, target: Target, *, rehearse_all: bool
) -> tuple[dict[str, Change], list[Note], list[Cause]]:
    """What strict `load_state_dict` would object to, and changes of dtype.

    Modules with their own loading rules are asked by a rehearsal: all of them, or only those whose
    keys or version do not match, which spares the others from running their hooks twice.
    """
    changes = changes_between(weights.entries, target.weights.entries, loading=True)
    notes = []
    forgiven = [
        key
        for key in target.counters - weights.entries.keys()
        if key in changes
        and join(parent(key), "running_mean") not in changes  # else the whole layer is the matter
        and (saved_version(weights.metadata, parent(key)) or 1) < 2
    ]
    if forgiven:
        for key in forgiven:
            del changes[key]
        layers = counted(len(forgiven), "layer")
        message = f"no num_batches_tracked in {layers}, which torch allows in old files"
        notes.append(Note("old-batchnorm", message))
    failures: list[Cause] = []
    fillable = (
        key for key in weights.entries if key not in changes or changes[key].kind == "dtype"
    )
    expanded = [key for key in fillable if key in target.expanded] if target.expanded else []
    for key in expanded:
        sides = summary(weights.entries[key]), summary(target.weights.entries[key])
        changes[key] = Change(key=key, kind="value", a=sides[0], b=sides[1])
    if target.hooked:
        notes += _ask_the_hooks(weights, target, changes, failures, rehearse_all)
    if expanded := [key for key in expanded if key in changes]:
        failures.append(
            Cause(
                code="expanded-tensor",
                message=f"{listed(folded(expanded))}: made with expand() in {target.name}, "
                "so torch cannot load values there",
                keys=expanded,
                flags=exclude_words(expanded, {**weights.entries, **target.weights.entries}),
                advice="the model then keeps its own values; to load the file's, "
                "add .clone() after .expand() in the model",
            )
        )
    return changes, notes, failures


def _ask_the_hooks(
    weights: StateDict,
    target: Target,
    changes: dict[str, Change],
    failures: list[Cause],
    rehearse_all: bool,
) -> list[Note]:
    entries, objections = (
        _by_prefix(weights.entries, target.hooked),
        _by_prefix(changes, target.hooked),
    )
    metadata = _by_prefix(
        {f"{p}.".lstrip("."): v for p, v in (weights.metadata or {}).items()}, target.hooked
    )
    accepted: list[str] = []
    unknown, excluded = [], set(target.excluded)
    doubts = {
        prefix: [key for key, change in objections[prefix].items() if change.kind != "dtype"]
        for prefix in target.hooked
    }

    def is_old(prefix: str) -> bool:
        ours, theirs = (saved_version(w.metadata, prefix[:-1]) for w in (weights, target.weights))
        return (ours or 1) < (theirs or 1)

    def inside(prefix: str) -> StateDict:
        versions = {p[len(prefix) :].removesuffix("."): v for p, v in metadata[prefix].items()}
        return StateDict(
            entries=entries[prefix], metadata=None if weights.metadata is None else versions
        )

    asked = [prefix for prefix in target.hooked if rehearse_all or doubts[prefix] or is_old(prefix)]
    verdicts = target.rehearse({prefix: inside(prefix) for prefix in asked}) if asked else {}
    for prefix in asked:
        doubted, path, verdict = doubts[prefix], prefix.removesuffix("."), verdicts.get(prefix)
        if verdict is None:
            unknown += [] if doubted else [path]
            continue
        if verdict.failure:
            if not doubted:  # else the keys explain it better
                message = f"{path or target.name}: its own loading code raises {verdict.failure}"
                advice = (
                    "the weights lack its version, in _metadata; save state_dict() as it is"
                    if is_old(prefix)
                    else None
                )
                failures.append(
                    Cause(
                        code="hook-fails",
                        message=message,
                        keys=list(entries[prefix]),
                        advice=advice,
                    )
                )
            continue
        found = [Change(key=k, kind="missing") for k in verdict.missing if k not in excluded]
        found += (Change(key=key, kind="unexpected") for key in verdict.unexpected)
        if found and doubted and len(found) >= len(doubted):
            continue  # the hook mends nothing, and our list has the stored names
        before = {key: changes.pop(key) for key in doubted}
        changes.update({change.key: before.get(change.key, change) for change in found})
        accepted += (key for key in doubted if key not in changes)
    notes = []
    if accepted:
        notes.append(
            Note("hook", f"the model's own loading code deals with {listed(folded(accepted))}")
        )
    if unknown:
        where = listed(folded(unknown))
        message = (
            f"judged {where} by keys and shapes alone: its loading code cannot be tried on a copy"
        )
        notes.append(Note("hook-unchecked", message))
    return notes


def _by_prefix(table: Mapping[str, Any], prefixes: Sequence[str]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {prefix: {} for prefix in prefixes}
    for key, value in table.items():
        for path in (*ancestors(key), ""):
            if (prefix := path and f"{path}.") in groups:
                groups[prefix][key] = value
                break
    return groups


def tie_conflicts(entries: Mapping[str, Any], target: Target) -> list[Cause]:
    """Groups that are one parameter in the target, but have different values here."""
    groups = ([key for key in group if key in entries] for group in target.ties)
    return [
        Cause(
            code="tie-conflict",
            message=f"{listed(keys)} are one parameter in {target.name}, but have different values",
            keys=keys,
            advice="torch would keep whichever comes last; exclude the one that should lose",
        )
        for keys in groups
        if not all(same_value(entries[keys[0]], entries[key]) for key in keys[1:])
    ]
