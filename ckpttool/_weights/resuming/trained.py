"""Which of a file's sets of weights an optimizer trained: the raw ones, and no average."""

from collections.abc import Sequence

from ckpttool._base.hints import Words, phrase
from ckpttool._base.notes import Note
from ckpttool._conventions.names import AVERAGED_COUNTER, CHILD
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._weights.finding import parts
from ckpttool._weights.finding.averages import likeliest_sources
from ckpttool._weights.finding.passed_over import every_set
from ckpttool._weights.finding.select import any_of, follow, sounds_averaged

# Lightning's WeightAveraging saves its average as the usual set, and the raw weights beside it.
_USUAL, LIGHTNINGS_RAW = "state_dict", "current_model_state"


def which_to_resume(checkpoint: Checkpoint, paths: Sequence[str]) -> Words:
    """Advice on the sets among which the user is to choose, if some are averages."""
    averages = [path for path in paths if is_average(checkpoint, path)]
    raw = _sources(checkpoint, averages[0], paths) if averages else []
    return _advice(raw) if raw else ""


def average_notes(checkpoint: Checkpoint, selected: str) -> list[Note]:
    """Warn if training is to go on from an average, although the raw weights are there."""
    if not is_average(checkpoint, selected):
        return []
    if not (raw := _sources(checkpoint, selected, every_set(checkpoint, None))):
        return []
    message = f"{selected} is an average, and the optimizer's state is that of the raw weights"
    return [Note("average-resumed", message, _advice(raw))]


def _advice(raw: Sequence[str]) -> Words:
    return phrase("to resume, take the weights that were trained, with {}", any_of("select", raw))


def _is_lightnings(checkpoint: Checkpoint, path: str) -> bool:
    return path.partition("/")[0] == _USUAL and LIGHTNINGS_RAW in (
        parts.mapping_of(checkpoint.root) or ()
    )


def is_average(checkpoint: Checkpoint, path: str) -> bool:
    """Whether the set at this path is one, by its name, its counter or its place."""
    _, holder, prefix = follow(checkpoint.root, path)
    if not prefix and AVERAGED_COUNTER in (parts.mapping_of(holder) or ()):
        return True
    owner = path.removesuffix(f"/{CHILD}").removesuffix(f"/{_USUAL}")
    return sounds_averaged(owner) or _is_lightnings(checkpoint, path)


def _sources(checkpoint: Checkpoint, average: str, paths: Sequence[str]) -> Sequence[str]:
    """Return those of the paths that the average most likely came from."""
    if _is_lightnings(checkpoint, average):
        return [LIGHTNINGS_RAW + average.removeprefix(_USUAL)]
    raw = [path for path in paths if not is_average(checkpoint, path)]
    beside = [path for path in raw if not average.startswith(f"{path}/")]
    return likeliest_sources(beside or raw, average)
