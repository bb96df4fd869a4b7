"""The accuracy check: how many labelled predictions are right, on all of the batches."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ckpttool._base.notes import Note
from ckpttool._base.options import phrase
from ckpttool._base.text import counted
from ckpttool._torch.restoring import restored_afterwards
from ckpttool._validate.checks import predictions
from ckpttool._validate.results import Accuracy, Check

_VOID = 255  # segmentation's label for pixels to ignore


class Scorer:
    """Counts in eval mode with the statistics that the model has now, also while they change."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._counts = [0] * 6  # the fields of an `Accuracy`
        self._layers: list[tuple[nn.Module, dict[str, Any]]] = []
        for layer in model.modules():
            if isinstance(layer, _BatchNorm):
                own = {name: b if b is None else b.clone() for name, b in layer._buffers.items()}
                self._layers.append((layer, {**vars(layer), "_buffers": own}))

    @contextlib.contextmanager
    def as_loaded(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.no_grad())
            undo.enter_context(restored_afterwards(self._model))
            for layer, attributes in self._layers:
                undo.callback(object.__setattr__, layer, "__dict__", vars(layer))
                object.__setattr__(layer, "__dict__", attributes)
            self._model.eval()
            yield

    def add(self, output: Any, batch: Any) -> None:
        labels = predictions.truth_of(batch)
        found, truth = predictions.classes(output, labels) or (None, None)
        right = labelled = beyond = 0
        if found is not None and truth is not None and labels is not None:
            given = labels.cpu().reshape(truth.shape).long()
            is_meant = (truth >= 0) | ((given >= 0) & (given != _VOID))
            right, labelled = int((found == truth).sum()), int(is_meant.sum())
            beyond = labelled - int((truth >= 0).sum())
        total = 0 if found is None else found.numel()
        counts = right, labelled, beyond, total, 1, predictions.has_nan(output)
        self._counts = [old + new for old, new in zip(self._counts, counts, strict=True)]

    def pooled(self, gather: Callable[[Any], Sequence[Any]]) -> Accuracy | None:
        """With the other workers' counts. None if no prediction had a label."""
        found = Accuracy(*map(sum, zip(*gather(self._counts), strict=True)))
        return found if found.labelled else None


def accuracy_check(found: Accuracy | None, least: float | None, is_updated: bool) -> Check:
    if found is None:
        hint = phrase(
            "a batch is (input, labels) or has `labels`, with integer classes, and the model gives "
            "a score for each of two or more classes; {forward} can return those scores"
        )
        return Check("accuracy", "failed", "no integer labels fit the model's scores", hint=hint)
    detail = (
        f"{found.share:.2%}: {found.right:,} of {counted(found.labelled, 'prediction')} "
        f"in {counted(found.batches, 'batch', 'batches')}"
    )
    if unlabelled := found.total - found.labelled:
        detail += f" ({unlabelled:,} more have a label that means 'ignore')"
    detail += ", with the new statistics" * is_updated
    if found.spoiled:
        detail = f"the scores hold NaN in {found.spoiled:,} of {found.batches:,} batches"
        return Check("accuracy", "failed", detail, hint="look for NaN or infinity in the data")
    if least is not None and found.share < least:
        return Check("accuracy", "failed", f"{detail}; at least {least:.2%} was asked for")
    return Check("accuracy", "passed", detail)


def label_notes(found: Accuracy | None) -> list[Note]:
    if found is None or not found.beyond:
        return []
    message = (
        f"{counted(found.beyond, 'label')} name a class that the model lacks, and count as wrong"
    )
    return [Note("labels-beyond", message, "check the size of the head; -100 marks one to ignore")]
