"""The public `update_bn`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ckpttool._base.notes import warn_about
from ckpttool._batchnorm.report import BatchNormReport

if TYPE_CHECKING:
    import torch


def update_bn(
    loader: Iterable[Any],
    model: torch.nn.Module,
    device: torch.device | str | int | None = None,
    *,
    method: str = "pooled",
    distributed: bool | None = None,
    forward: Callable[[Any, Any], Any] | None = None,
) -> BatchNormReport:
    """Recompute a model's BatchNorm statistics in one pass over `loader`.

    It stands in for `torch.optim.swa_utils.update_bn`. Nothing changes unless the whole pass
    succeeds, and then only the BatchNorm buffers do. Layers that no batch reaches keep their
    statistics, with a `CheckpointWarning`.

    Args:
        loader: Any iterable of batches. A tensor is the input, as is the first item of a tuple
            or list. A mapping becomes keyword arguments.
        model: The model, in any wrappers: ``AveragedModel(DistributedDataParallel(net))`` will do.
        device: Where to move each batch. The default is the model's device, if it has only one.
        method: ``"pooled"`` weighs every sample equally and keeps dropout off. ``"torch"``
            weighs every batch equally and runs in training mode, as torch does.
        distributed: True pools over the default process group: every rank must call this with
            its own shard, of any length, and all end with the same statistics. False stays local.
            None stays local too, and warns if there are several ranks.
        forward: ``forward(model, batch)``, to replace the rule for batches.

    Returns:
        Which layers were updated, and how far off each had been.

    Raises:
        CheckpointError: The loader was empty, the statistics were not finite, or another rank
            failed. An exception from the loader or the model passes through unchanged.

    Example:
        >>> import torch, ckpttool
        >>> model = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
        >>> batches = [torch.tensor([[1.0], [2.0]]), torch.tensor([[3.0], [4.0], [5.0]])]
        >>> ckpttool.update_bn(batches, model).batches
        2
        >>> model[0].running_mean, model[0].running_var
        (tensor([3.]), tensor([2.5000]))
    """
    from ckpttool._batchnorm.update import update_in_place

    report, notes = update_in_place(
        loader, model, device, method=method, distributed=distributed, forward=forward
    )
    warn_about(notes)
    return dataclasses.replace(report, notes=notes)
