"""Notes on what a choice of weights leaves out: an average, or Lightning's inner network."""

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, option, phrase
from ckpttool._base.keys import join
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import listed
from ckpttool._conventions.norms import MEAN
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.location import Location
from ckpttool._io.opening import open_path
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._tensor.tree import same_value, walk
from ckpttool._weights.doubts import update_bn_hint
from ckpttool._weights.finding import parts
from ckpttool._weights.finding.candidates import Candidate, path_text
from ckpttool._weights.finding.select import any_of, choices, follow, left_behind, sounds_averaged
from ckpttool._weights.plan import Plan
from ckpttool._weights.wrappers.detect import unwrap

_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin", "optimizer.pth")
_TRAINERS_WEIGHTS = r"(^|[/\\])(pytorch_|adapter_)?model\.(safetensors|bin|pth?)$"


def for_evaluation(candidates: list[Candidate], checkpoint: Checkpoint) -> list[Candidate]:
    """The candidates as a schedule-free optimizer's `eval()` leaves them, if there is one."""
    is_bare = not any(one.steps or one.prefix or one.weights.strays for one in candidates)
    inside = [] if is_bare else _schedule_free(checkpoint.root)
    for optimizer in inside or _beside(checkpoint):
        from ckpttool._weights.resuming import schedule_free

        candidates = schedule_free.for_evaluation(candidates, optimizer, checkpoint)
    return candidates


def optimizer_file(checkpoint: Checkpoint) -> Location | None:
    """The file in which a trainer keeps the optimizer of these weights."""
    beside = checkpoint.beside
    is_trainers = beside.is_folder or re.search(_TRAINERS_WEIGHTS, checkpoint.name)
    folders = beside.own_folders if is_trainers and not checkpoint.is_archive else ()
    found = (f.child(name) for f in folders for name in _OPTIMIZER_FILES if f.has_any([name]))
    return next(found, None)


def _beside(checkpoint: Checkpoint) -> Sequence[dict[Any, Any]]:
    beside = checkpoint.beside
    if not beside.is_folder and any(folder.is_distant for folder in beside.own_folders):
        return []  # nothing is asked for beside a remote file that was named alone
    if not (path := optimizer_file(checkpoint)):
        return []
    # The weights are sound without it, so a file that cannot be read does not stop them.
    with contextlib.suppress(CheckpointError, OSError), contextlib.ExitStack() as stack:
        file = stack.enter_context(open_path(path))
        if found := _schedule_free(file.root):
            checkpoint.files = [*checkpoint.files, *file.every_file()]
            stack.pop_all()
        return found
    return []


def _schedule_free(root: Any) -> Sequence[dict[Any, Any]]:
    return [
        value
        for value in walk(root)
        if isinstance(value, dict)
        and type(groups := value.get("param_groups")) is list
        and any(
            isinstance(one, dict) and one.keys() & {"train_mode", "weight_sum"} for one in groups
        )
    ]


_SWA = "/average_model_state"


def passed_over_averages(
    checkpoint: Checkpoint, chosen: Candidate, left: Sequence[str], select_option: str
) -> list[Note]:
    """Warn of an EMA that was no candidate, for lack of buffers or names, but may be wanted."""
    named = [path for path in left if sounds_averaged(path)][:8]
    averages = [path for path in named if 2 * _size_at(checkpoint, path) >= chosen.numel]
    if not averages:
        return []
    message = f"{listed(averages)} may hold averaged weights, though not as a state dict that fits"
    hint = phrase("{} confirms the raw weights", option(select_option, chosen.path))
    if usable := [path for path in averages if _gives_as_much(checkpoint, path, chosen)]:
        hint = phrase("{} takes the average; {}", option(select_option, usable[0]), hint)
    return [Note("average-left-behind", message, hint)]


def _gives_as_much(checkpoint: Checkpoint, path: str, chosen: Candidate) -> bool:
    try:
        found = choices(checkpoint, path)
        return any(x.numel == chosen.numel for one in found for x in (one, *one.readings))
    except CheckpointError:
        return False


def every_set(checkpoint: Checkpoint, selected: str | None) -> list[str]:
    """The paths of all that may be a model: each set, and the averages in it or beside it."""
    from ckpttool._weights.finding.averages import averaged_copies

    candidates = choices(checkpoint, selected)
    if selected is not None:
        return [one.path for one in candidates] if candidates[1:] else [selected]
    paths = [one.path for one in candidates]
    for one in candidates:
        bare = unwrap(one.weights).weights.entries
        for copy in averaged_copies(bare) if may_hold_an_average(bare) else ():
            prefixes = (join(one.prefix, own) for own in (copy.root[:-1], copy.prefix) if own)
            paths += (path_text((*one.steps, prefix)) for prefix in prefixes)
        beside = filter(sounds_averaged, left_behind(checkpoint, one, one.weights.strays))
        new = [path for path in beside if not any(f"{p}/".startswith(f"{path}/") for p in paths)]
        paths += (path for path in new[:8] if 2 * _size_at(checkpoint, path) >= one.numel)
    return list(dict.fromkeys(paths))


def _size_at(checkpoint: Checkpoint, path: str) -> int:
    return sum(one.numel for one in walk(_at(checkpoint, path)) if isinstance(one, AnyTensor))


def may_hold_an_average(keys: Iterable[str]) -> bool:
    """Whether any key sounds like an average's. This spares nearly every file the real search."""
    text = " ".join(keys).lower()
    return any(word in text for word in ("ema", "swa", "averag", "shadow"))


def copy_notes(chosen: Candidate, plan: Plan, select_option: str) -> list[Note]:
    """Warn of an average among the raw weights, whether it is kept there or fitted away."""
    bare = (plan.unwrapped.weights if plan.unwrapped else plan.stored).entries
    if not may_hold_an_average(bare):
        return []
    from ckpttool._weights.finding.averages import averaged_copies

    notes, fates = [], plan.fates()
    stored = {new: old for old, new in plan.rule_keys.items()}
    for copy in averaged_copies(bare):
        own, raw = (fates.get(stored.get(key, key)) for key in next(iter(copy.names.items())))
        is_gone = [bool(fate and fate.destination is None) for fate in (own, raw)]
        if is_gone[1] or (own and "excluded" in own.reasons):
            continue  # the choice was made
        path = path_text((*chosen.steps, join(chosen.prefix, copy.prefix)))
        fate = "was left out" if is_gone[0] else "lies among the raw weights"
        hint = phrase("{} takes the average alone", option(select_option, path))
        notes.append(Note("averaged-copy", f"an averaged copy, at {path}, {fate}", hint))
    return notes


def lightning_notes(
    checkpoint: Checkpoint, chosen: Candidate, keys: Collection[str], select_option: str
) -> list[Note]:
    """The note on the network's prefix: Lightning saves its own module, with the network inside."""
    if "pytorch-lightning_version" not in (parts.mapping_of(checkpoint.root) or ()):
        return []
    nested = Counter(key.partition(".")[0] for key in keys if key.count(".") > 1)
    if not (names := [name for name, count in nested.items() if 4 * count > len(keys)]):
        return []
    starts = " or ".join(f"{name}." for name in names)
    options = any_of(select_option, [path_text((*chosen.steps, name)) for name in names])
    message = f"the keys are the LightningModule's, so its network's start with {starts}"
    return [Note("lightning-prefix", message, phrase("{} takes the network alone", options))]


def which_to_ship(checkpoint: Checkpoint, paths: Sequence[str], select_option: str) -> Words:
    """Advice on the two sets that Lightning's averaging callbacks save; otherwise nothing."""
    swa = next((path for path in paths if path.endswith(_SWA)), None)
    if swa and _is_unused(checkpoint, swa):
        words, path = "Lightning's SWA has not averaged anything yet, so ship", "state_dict"
    elif swa and _has_finished(checkpoint, swa):
        words, path = "Lightning's SWA has finished, so ship its result, with", "state_dict"
    elif swa:
        words, path = "the one to ship, after update_bn, is Lightning's average, with", swa
    elif {"state_dict", "current_model_state"} <= set(paths):
        words, path = "the one to ship is Lightning's average, with", "state_dict"
    else:
        return ""
    return phrase("{} {}", words, option(select_option, path))


def swa_notes(checkpoint: Checkpoint, chosen: Candidate, select_option: str) -> list[Note]:
    """Doubts about the average that Lightning's callback keeps, whose buffers it never updates."""
    path = path_text(chosen.steps)
    if not path.endswith(_SWA):
        return []
    way = option(select_option, path_text(("state_dict", chosen.prefix)).rstrip("/"))
    if _is_unused(checkpoint, path):
        message = "n_averaged is 0: Lightning's SWA has not begun, so these are untrained weights"
        return [Note("never-averaged", message, phrase("the trained ones are at {}", way))]
    if not any(key.endswith(MEAN) for key in chosen.weights.entries):
        return []
    message = "the BatchNorm statistics of Lightning's average are from before the training"
    if _has_finished(checkpoint, path):
        return [Note("bn-stale", message, phrase("{} has it with new ones", way))]
    hint = update_bn_hint(checkpoint.name, [Option("select", (chosen.path,))])
    return [Note("bn-stale", message, hint)]


def _has_finished(checkpoint: Checkpoint, path: str) -> bool:
    """Whether Lightning's SWA has ended, at which point it copies its average into the model.

    With BatchNorm one more epoch then renews the statistics, and takes one step of the optimizer.
    """
    last = _at(checkpoint, path.removesuffix(_SWA) + "/latest_update_epoch")
    started = _at(checkpoint, "loops/fit_loop/epoch_progress/current/started")
    epoch = started - 1 if isinstance(started, int) else _at(checkpoint, "epoch")
    if isinstance(last, int) and isinstance(epoch, int) and epoch > last:
        return True
    average, model = (parts.mapping_of(_at(checkpoint, one)) or {} for one in (path, "state_dict"))
    keys = [key for key in average if re.search("(weight|bias)(_orig|_g)?$|original.?$", str(key))]
    return all(same_value(average[key], model.get(key)) for key in keys or average)


def _is_unused(checkpoint: Checkpoint, path: str) -> bool:
    return bool(_at(checkpoint, path.removesuffix(_SWA) + "/n_averaged") == 0)


def _at(checkpoint: Checkpoint, path: str) -> Any:
    _, value, rest = follow(checkpoint.root, path)
    return None if rest else value
