"""Which files a run has, the order in which they were saved, and what they record of it."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.spec import Spec
from ckpttool._base.text import naturally
from ckpttool._base.values import is_path, path_of, several
from ckpttool._conventions.names import EPOCH, STEP
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.names import USUAL_NAMES, evident_files
from ckpttool._io.formats.model_folder import checkpoints_of_run
from ckpttool._io.guard import Guard
from ckpttool._io.opening import locate, open_path
from ckpttool._io.registry import opened
from ckpttool._ops.pipeline import source_of
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import children, number_in

_HOLDERS = ("meta", "metadata", "extra_state", "state", "trainer", "app")
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]+)?"
_SCORE_TABLES = ("metrics", "scores", "results", "stats", "logs", "train_metrics")
_SCORE = (
    r"(?i)(^|[_/ -])(loss|acc(uracy)?|prec|top|score|metric|f1|auc|auroc|m?ap|m?iou|dice|psnr|ssim"
    r"|bleu|wer|cer|ppl|perplexity|r?mse|mae|err(or)?|fitness|reward|fid)[0-9@_-]*$"
)
_IN_NAME = {
    EPOCH: r"(?i)(?<![a-z])(?:epoch|ep)[-_= ]?([0-9]{1,15})",
    STEP: r"(?i)(?:(?<![a-z])(?:steps?|iter(?:ation)?s?)[-_= ]?|^checkpoint-)([0-9]{1,15})",
}


class Counters(NamedTuple):
    """How far training had come when a checkpoint was saved."""

    epoch: float | None = None
    step: float | None = None


def counters_of(path: str, checkpoint: Checkpoint | None) -> Counters:
    """The epoch and the step that the file records, or else those in its name."""
    fields = list(_fields(checkpoint)) if checkpoint else []

    def recorded(pattern: str) -> float | None:
        numbers = (_number(value) for key, value in fields if re.fullmatch(pattern, key))
        return next((number for number in numbers if number is not None), None)

    def named(pattern: str) -> int | None:
        found = re.search(_IN_NAME[pattern], last_name(path))
        return int(found[1]) if found else None

    found = Counters(recorded(EPOCH), recorded(STEP))
    return Counters(named(EPOCH), named(STEP)) if found == Counters() else found


def scores_of(path: str, checkpoint: Checkpoint) -> dict[str, float]:
    """The scores that the file records, or else those in its name, as `val_loss=0.12`."""
    fields = [*_fields(checkpoint, longest=40)]
    tables = [value for key, value in fields if key in _SCORE_TABLES]
    fields += (item for table in tables for item in children(table))
    found: list[tuple[Any, Any]] = [one for one in fields if re.search(_SCORE, str(one[0]))]
    callbacks = (one for key, value in fields if key == "callbacks" for _, one in children(value))
    monitored = (dict(children(one)) for one in callbacks)  # Lightning's ModelCheckpoint
    found += ((one.get("monitor"), one.get("current_score")) for one in monitored)
    found += _last_logged(dict(fields))
    numbers = {key: _plain_number(value) for key, value in found if isinstance(key, str)}
    named = re.findall(rf"([A-Za-z][\w/]*)=(-?{_NUMBER})", last_name(path))
    in_name = {key: float(value) for key, value in named if re.search(_SCORE, key)}
    return in_name | {key: number for key, number in numbers.items() if number is not None}


def _last_logged(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The losses and metrics that transformers' Trainer logged at the step of its save."""
    for _, entry in children(state.get("log_history")):
        if isinstance(entry, dict) and entry.get("step") == state.get("global_step"):
            yield from (item for item in entry.items() if re.search(_SCORE, str(item[0])))


def short_names(names: Sequence[str]) -> list[str]:
    """The names without the folder that all of them share."""
    shared = os.path.commonprefix([name.rstrip("/") for name in names])  # noqa: RUF071
    return [name[max(shared.rfind("/"), shared.rfind(os.sep)) + 1 :] for name in names]


def last_name(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def _fields(checkpoint: Checkpoint, longest: int = 20) -> Iterator[tuple[str, Any]]:
    holders = [checkpoint.root, checkpoint.header]
    holders += (value for key, value in children(checkpoint.root) if key in _HOLDERS)
    if checkpoint.beside.is_folder:
        holders.append(checkpoint.beside.settings_if_sound("trainer_state.json"))
    for holder in holders:
        yield from (
            item for item in children(holder) if isinstance(item[0], str) and not item[0][longest:]
        )


def _plain_number(value: Any) -> float | None:
    if isinstance(value, LazyTensor):
        value = number_in(value)
    if isinstance(value, str) and re.fullmatch(_NUMBER, value):
        value = float(value)
    return float(value) if type(value) in (int, float) and abs(value) < 1e15 else None


def _number(value: Any) -> float | None:
    if (number := _plain_number(value)) is None:
        return None
    return int(number) if number.is_integer() else round(number, 2)


def files_of(sources: Any) -> Sequence[str]:
    """The sources' paths. A run's folder that is given alone stands for its checkpoints."""
    if not (paths := [path_of(source_of(one)) for one in several(sources)]):
        raise bad_argument("no file was given", "check the pattern that lists them")
    if len(paths) > 1 or (place := locate(paths[0])).listing() is None:
        return paths
    with opened(place) as folder:
        found = checkpoints_of_run(folder)
    return sorted((one.name for one in found), key=naturally) or paths


def sources_of(given: Any) -> list[Any]:
    """The sources as they are given; or the checkpoints of a lone run's folder, oldest first."""
    sources = list(map(source_of, several(given)))
    if len(sources) != 1 or not is_path(sources[0]) or not (files := files_of(sources))[1:]:
        return sources
    place = locate(sources[0])  # a Trainer saves its final model beside the checkpoints
    final = [name for name in evident_files(place.listing() or ())[:1] if name in USUAL_NAMES]
    paths = [*files, *(place.child(name).name for name in final)]
    return [*in_time_order(paths, numbered_last=True)]


def guard_of(given: Sequence[Any], specs: Iterable[Spec] = ()) -> Guard:
    """Protects the sources as they were named, so all of a run's folder too."""
    return Guard(filter(is_path, map(source_of, given)), specs)


def in_time_order(paths: Sequence[str], *, numbered_last: bool = False) -> list[str]:
    """Sort by name. One without a number, such as `best.pth`, is placed by the step it records.

    With `numbered_last`, it goes before a file of the same step; and with no record, before all
    numbered files, unless its name says that it is the last. So a copy is never the last epoch.
    """
    paths = sorted(dict.fromkeys(paths), key=naturally)
    series = [path for path in paths if re.search("[0-9]", last_name(path))]
    named = {path: counters_of(path, None) for path in series}
    forms = {re.split("[^A-Za-z]", last_name(path))[0] for path in series}
    folders = {path.rstrip("/\\").removesuffix(last_name(path)) for path in series}
    if len(forms) == len(folders) == 1 and len(set(named.values())) == len(series) > 1:
        # As in loss_0.12_epoch_5.pth, whose first number says nothing of time.
        series.sort(key=lambda path: [number or 0 for number in named[path]])
    loose = [path for path in paths if path not in named]
    recorded = {path: _recorded(path) for path in paths} if loose else {}
    unplaced = 0
    for path in loose:
        gaps = [(at, time_between(recorded[one], recorded[path])) for at, one in enumerate(series)]
        if known := [(at, gap) for at, gap in gaps if gap is not None]:
            earlier = (at for at, gap in known if gap > 0 or (gap == 0 and not numbered_last))
            place = max((at + 1 for at in earlier), default=known[0][0])
        elif re.search(r"(?i)last|latest|final", last_name(path)):
            place = len(series)
        elif numbered_last:
            place, unplaced = unplaced, unplaced + 1
        else:
            place = sum(paths.index(one) < paths.index(path) for one in series)
        series.insert(place, path)
    return series


def _recorded(path: str) -> Counters:
    try:
        with open_path(path) as checkpoint:
            return counters_of(path, checkpoint)
    except (CheckpointError, FileNotFoundError):  # its row will say why
        return counters_of(path, None)


def time_between(before: Counters, after: Counters) -> float | None:
    """The steps between two files, or else the epochs. None if they have no counter in common."""
    for a, b in zip(before[::-1], after[::-1], strict=True):
        if a is not None and b is not None:
            return b - a
    return None
