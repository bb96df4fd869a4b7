"""The accuracy check: how many labelled predictions are right, on all of the batches."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ckpttool._base.options import phrase
from ckpttool._base.text import counted
from ckpttool._torch.restoring import restored_afterwards
from ckpttool._validate.checks import predictions
from ckpttool._validate.results import Accuracy, Check


class Scorer:
    """Counts in eval mode with the statistics that the model has now, also while they change."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._counts = [0, 0, 0, 0]  # the fields of an `Accuracy`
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
        found, truth = predictions.classes(output, predictions.truth_of(batch)) or (None, None)
        counts = [0, 0, 0 if found is None else found.numel(), 1]
        if found is not None and truth is not None:
            counts[:2] = int((found == truth).sum()), int((truth >= 0).sum())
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
        return Check("accuracy", "failed", "no prediction has a label that fits", hint=hint)
    detail = (
        f"{found.share:.2%}: {found.right:,} of {counted(found.labelled, 'prediction')} "
        f"in {counted(found.batches, 'batch', 'batches')}"
    )
    if unlabelled := found.total - found.labelled:
        detail += f" ({unlabelled:,} more have no class for a label)"
    detail += ", with the new statistics" * is_updated
    if least is not None and found.share < least:
        return Check("accuracy", "failed", f"{detail}; at least {least:.2%} was asked for")
    return Check("accuracy", "passed", detail)
