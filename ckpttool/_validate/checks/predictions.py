"""A classifier's predictions, and what new BatchNorm statistics do to them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional

from ckpttool._base.notes import Note
from ckpttool._base.options import phrase
from ckpttool._base.text import listed, shape_text
from ckpttool._torch.batches import labels_of, tensors_in
from ckpttool._torch.restoring import is_plain
from ckpttool._validate.results import Predictions


def truth_of(batch: Any) -> Tensor | None:
    """The labels. Those of a causal language model repeat its input, and mean the next token."""
    labels = labels_of(batch)
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if labels is None or not isinstance(ids, Tensor) or ids.shape != labels.shape or ids.ndim < 2:
        return labels
    if not ((labels == ids) | (labels < 0)).all():
        return labels
    return functional.pad(labels[..., 1:].long(), (0, 1), value=-1)


def classes(output: Any, labels: Tensor | None) -> tuple[Tensor, Tensor | None] | None:
    """The predicted classes and the labels that fit them; None if the output has no classes."""
    scores = next(iter(_possible_scores(output)), None)
    if scores is None or not scores.is_floating_point():
        return None
    # Beyond two dimensions only labels can show that these are scores, and along which axis.
    is_sequence = scores.ndim == 3 and isinstance(output, Mapping)  # as in transformers
    for axis in (2, 1) if is_sequence else (1, scores.ndim - 1):
        shape = scores.shape[:axis] + scores.shape[axis + 1 :]
        if (
            scores.shape[axis] > 1
            and labels is not None
            and _squeezed(labels.shape) == _squeezed(shape)
        ):
            truth = labels.cpu().reshape(shape).long()
            # Labels that are no class, such as -100 and 255, mark what should be ignored.
            return scores.argmax(axis).cpu(), truth.where(truth < scores.shape[axis], -1)
    if scores.ndim == 2 and scores.shape[1] > 1:
        return scores.argmax(1).cpu(), None
    return None


def has_nan(output: Any) -> bool:
    return any(bool(scores.isnan().any()) for scores in _possible_scores(output)[:1])


def _possible_scores(output: Any) -> list[Tensor]:
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    return [tensor for tensor in tensors_in(output) if is_plain(tensor) and tensor.ndim > 1]


def choice_notes(output: Any, labels: Tensor | None) -> list[Note]:
    """Features look like scores, so say which output was taken if another would do too."""
    shapes = [shape_text(t.shape) for t in _possible_scores(output) if classes(t, labels)]
    if len(shapes) < 2:
        return []
    message = f"of the outputs {listed(shapes)}, predictions and accuracy come from the first"
    return [Note("several-scores", message, phrase("{forward} can return the scores alone"))]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def compare(before: Tensor, after: Tensor, truth: Tensor | None) -> Predictions:
    total, changed = before.numel(), int((before != after).sum())
    if truth is None:
        return Predictions(total, changed)
    counts = (truth >= 0, before == truth, after == truth)
    return Predictions(total, changed, *(int(count.sum()) for count in counts))
