"""`ckpttool.load`."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ckpttool._base.notes import warn_about
from ckpttool._ops.pipeline import RecipeSource, Source, open_source, prepare, rules_from

if TYPE_CHECKING:
    import torch


def load(
    source: Source,
    *,
    select: str | None = None,
    rename: Mapping[str, str] | None = None,
    exclude: Iterable[str] = (),
    unwrap: bool = True,
    device: "str | int | torch.device" = "cpu",
    recipe: RecipeSource | None = None,
    allow: Iterable[str] = (),
) -> dict[str, Any]:
    """Read a checkpoint's weights as a plain state dict, without running any of its code.

    >>> model.load_state_dict(ckpttool.load("swa_model.pth"))

    Args:
        source: A file, a folder of shards, or a mapping in memory, which is never changed.
        select: The slash path of the weights, where the source holds several sets.
        rename: OLD to NEW: whole leading segments, or ``"re:PATTERN"``. The first match wins.
        exclude: Globs of keys to leave out.
        unwrap: Whether to remove DataParallel, DDP, AveragedModel and compile wrappers.
        device: Where the tensors go. They own their memory, so the file may be overwritten.
        recipe: Steps to apply before `rename`: a TOML file's path, or a list of dicts.
        allow: Codes of refusals that are to be warnings, such as ``["one-shard"]``.

    Raises:
        CheckpointError: The source is damaged, ambiguous, a mere part, or holds no weights.
        FileNotFoundError: There is no such file.
    """
    from ckpttool._torch.materializing import state_dict_of, usable_device

    place = usable_device(device)
    rules = rules_from(select, rename, exclude, unwrap, recipe, allow)
    with open_source(source, rules) as checkpoint:
        plan = prepare(checkpoint, rules)
        state = state_dict_of(plan.weights, place)
    warn_about(plan.notes)
    return state
