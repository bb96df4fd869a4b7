"""GGUF's names as a model's: `blk.0.attn_q.weight` is `model.layers.0.self_attn.q_proj.weight`."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ckpttool._base.hints import option, phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, counted, listed
from ckpttool._diff.changes import Cause
from ckpttool._fit.fitting import completed
from ckpttool._fit.foreign.gguf_settings import ROPE_TABLES, setting_notes
from ckpttool._fit.target import Target
from ckpttool._io.folders.config import text_part
from ckpttool._io.foreign.libraries import library
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps import gguf_layouts
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.complete import FillTies
from ckpttool._weights.steps.gguf_layouts import architecture_of, stored_tensors
from ckpttool._weights.steps.keys import Drop, Exclude, Move, Rename
from ckpttool._weights.steps.rebuild import in_place
from ckpttool._weights.transforms.arithmetic import Plus

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"


def converted(plan: Plan, target: Target) -> Plan:
    if not stored_tensors(plan.weights):
        return plan
    named = plan.then(_naming(plan.weights, target))
    if new := [edit for edit in named.edits[len(plan.edits) :] if isinstance(edit.step, Move)]:
        (old,), (key,), _ = new[0]
        message = f"gave {counted(len(new), 'key')} the model's names, such as {old} as {key}"
        named = named.noting(Note("mended", message))
    plan = completed(gguf_layouts.undone(named, target.weights.entries), target)
    doubts = _pending(plan.weights, target).doubts.items() if _is_allowed(plan.weights) else ()
    notes = (Note("foreign-layout", f"{listed(folded(keys), 3)}: {why}") for why, keys in doubts)
    return plan.noting(*(note for note in notes if note not in plan.notes))


def objections(state: StateDict, target: Target) -> list[Cause]:
    if (causes := _as_advice(state, target)) or _is_allowed(state):
        return causes
    if (found := _pending(state, target)).wrong:
        keys, hint = list(found.wrong), found.advice()
        causes.append(Cause(code="transposed", message=found.words(), keys=keys, hint=hint))
    hint = phrase(
        "if they are right, or a recipe has made them so, add {}, and check the outputs",
        option("allow", "foreign-layout"),
    )
    for reason, keys in found.doubts.items():
        message = f"{listed(folded(keys), 3)}: {reason}"
        causes.append(Cause(code="transposed", message=message, keys=keys, hint=hint))
    return causes


def differences(plan: Plan, target: Target) -> list[Note]:
    state = plan.weights
    return setting_notes(state, _config_of(target), target.name) if stored_tensors(state) else []


def _pending(state: StateDict, target: Target) -> gguf_layouts.Unconverted:
    """What is yet to be undone. All is in doubt if the target is another kind of model."""
    found = gguf_layouts.pending(state, target.weights.entries)
    architecture, kind = architecture_of(state), _config_of(target).get("model_type")
    if kind and (kinds := gguf_layouts.KNOWN.get(architecture)) and kind not in kinds:
        origins = gguf_layouts.origins(state).items()
        if keys := [key for key, sources in origins if sources and key in target.weights.entries]:
            reason = (
                f"the file's architecture is {architecture}, but {target.name} has the model_type "
                f"{clipped(str(kind), 40)}, which may compute other outputs from the same weights"
            )
            found.doubts[reason] = keys
    return found


def _config_of(target: Target) -> Mapping[str, Any]:
    return text_part(target.file.beside.settings_if_sound() or {}) if target.file else target.config


def _as_advice(state: StateDict, target: Target) -> list[Cause]:
    """What `converted` would do, for a diff, which would otherwise advise the renames alone."""
    named = Plan.of(state, TOP).then(_naming(state, target))
    moves = next((step.keys for step in named.steps if isinstance(step, Move)), {})
    found = _pending(named.weights, target)
    if not moves or found.doubts:
        return []
    # Adding 1 has rounded the norms, so values cannot prove them as they do the rest.
    norms = {old: new for old, new in moves.items() if isinstance(found.wrong.get(new), Plus)}
    rest = Move({old: new for old, new in moves.items() if old not in norms}, Rename.reasons)
    steps = [rest if isinstance(step, Move) else step for step in named.steps]
    offsets = {key: one for key, one in found.wrong.items() if one and key in norms.values()}
    steps += in_place({k: one for k, one in found.wrong.items() if one and k not in offsets})
    keys = [key for key in found.wrong if key in state.entries]
    message = "the keys and the layouts are GGUF's"
    causes = [Cause(code="renamed", message=message, keys=keys, remedy=steps)]
    if norms:
        message = f"{listed(folded(norms), 3)}: GGUF has 1 added to these"
        steps = [Move(norms, Rename.reasons), *in_place(offsets)]
        causes.append(Cause(code="renamed", message=message, keys=[], remedy=steps))
    return causes


def _is_allowed(state: StateDict) -> bool:
    return state.origin is not None and "foreign-layout" in state.origin.allowed


def _naming(state: StateDict, target: Target) -> list[Step]:
    """The steps that give the target's names to the keys that still have GGUF's."""
    wanted, stored = target.weights.entries, stored_tensors(state)
    ours = {
        name: key
        for key, sources in gguf_layouts.origins(state).items()
        for name, _ in sources
        if f".{key}".endswith(f".{name}")
    }
    if not (loose := {name: key for name, key in ours.items() if key not in wanted}):
        return []
    theirs, excluded = (_by_gguf_name(state, target, keys) for keys in (wanted, target.excluded))
    free = {name: key for name, key in theirs.items() if key not in state.entries}
    moves = {key: free[name] for name, key in loose.items() if name in free}
    left_out = [key for name, key in loose.items() if name in excluded and name not in theirs]
    tables = [key for name, key in loose.items() if name in ROPE_TABLES]
    steps = [Drop((*left_out,), Exclude.reasons), Drop((*tables,)), Move(moves, Rename.reasons)]
    if _HEAD not in stored and _HEAD in free and ours.get(_EMBEDDING) in moves:
        steps.append(FillTies({free[_HEAD]: free[_EMBEDDING]}))  # as llama.cpp does
    return steps


def _by_gguf_name(state: StateDict, target: Target, keys: Iterable[str]) -> dict[str, str]:
    """Those of the target's keys that GGUF has a name for, under any prefix, if no other has it."""
    matches = (re.search(gguf_layouts.BLOCK, name) for name in stored_tensors(state))
    blocks = min(len({match[1] for match in matches if match}), len(target.bare_keys))
    names = _names(architecture_of(state), blocks, state.origin.name if state.origin else "")
    found: dict[str, list[str]] = {}
    for key in keys:
        *path, leaf = target.bare_keys.get(key, key).split(".")
        ends = (".".join(path[start:]) for start in range(len(path)))
        spellings = (prefix + end for end in ends for prefix in ("", "model.", "transformer."))
        if name := next((names[one] for one in spellings if one in names), None):
            found.setdefault(f"{name}.{leaf}", []).append(key)
    return {name: own[0] for name, own in found.items() if not own[1:]}


@functools.lru_cache(maxsize=4)
def _names(architecture: str, blocks: int, file_name: str) -> Mapping[str, str]:
    """GGUF's name for each layer's name in the implementations that the converter knows."""
    gguf = library("gguf", file_name) if architecture else None
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()} if gguf else {}
    if not gguf or kinds.get(architecture) not in gguf.MODEL_TENSORS:
        return {}
    mapping = gguf.get_tensor_name_map(kinds[architecture], blocks).mapping
    return {"lm_head": "output", **{layer: name for layer, (_, name) in mapping.items()}}
