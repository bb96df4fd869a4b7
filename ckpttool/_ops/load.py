"""`ckpttool.load`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ckpttool._base.notes import warn_about
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import Source, open_source, prepare
from ckpttool._weights.rules import Keys

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack


@operation()
def load(
    source: Source, *, device: str | int | torch.device = "cpu", **keys: Unpack[Keys]
) -> dict[str, Any]:
    """Read a checkpoint's weights as a plain state dict, without running any of its code.

    >>> model.load_state_dict(ckpttool.load("swa_model.pth"))

    Args:
        source: A path, a URL, an open binary file, or a mapping, which is never changed.
        device: Where the tensors go. They own their memory, so the file may be overwritten.
        select: The slash path of the weights, where the source holds several sets.
        rename: OLD to NEW: whole leading segments, or ``"re:PATTERN"``. The first match wins.
        exclude: Globs of keys to leave out.
        recipe: Steps to apply before `rename`: a TOML file's path, or a list of dicts.
        fold: Compute plain weights from weight norm, pruning, FP8 scales or LoRA layers.
        lora: The path of a LoRA adapter to merge, or several.
        lora_alpha: The alpha of every LoRA, or of each, where no config says it.
        lora_scale: The strength of every LoRA, or of each.
        dequantize: Compute plain weights from a quantized model's codes and scales.
        variant: Read a folder's files of this variant, such as ``"fp16"``.
        unwrap: Whether to remove DataParallel, DDP, AveragedModel and compile wrappers.
        allow: Codes of refusals that are to be warnings, such as ``["one-shard"]``.
        verify: Whether to check CRCs.

    Raises:
        CheckpointError: The source is damaged, ambiguous, a mere part, or holds no weights.
        FileNotFoundError: There is no such file.
    """
    from ckpttool._torch.materializing import state_dict_of, usable_device

    place = usable_device(device)
    rules = key_rules(**keys)
    with open_source(source, rules) as checkpoint:
        if checkpoint.in_out:  # Paddle's values come as they are stored, with a warning
            rules = rules._replace(allow=(*rules.allow, "foreign-layout"))
        plan = prepare(checkpoint, rules)
        state = state_dict_of(plan.weights, place)
    warn_about(plan.notes, depth=2)
    return state
