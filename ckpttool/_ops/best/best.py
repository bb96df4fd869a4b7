"""`best`: scoring a run's weights, its averages and means of its files, and keeping the winner."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ckpttool._base import urls
from ckpttool._base.errors import bad_argument
from ckpttool._base.hints import named, phrase
from ckpttool._base.progress import Progress, progress_bar
from ckpttool._base.spec import Arguments, Spec
from ckpttool._base.values import FilePath, at_most_one, is_module, is_path, need, several
from ckpttool._batchnorm.report import method_of
from ckpttool._io.output import check_destination
from ckpttool._ops.best.request import Contest
from ckpttool._ops.best.result import Chosen
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import Source
from ckpttool._ops.runs.order import guard_of, in_time_order, sources_of
from ckpttool._ops.writing import destination_of
from ckpttool._run.job import Device, job_of, refuse_iterators
from ckpttool._run.metrics.score import MetricChoice
from ckpttool._run.workers.launch import dispatch
from ckpttool._weights.resuming.in_place import refuse_changed_keys
from ckpttool._weights.rules import Keys

if TYPE_CHECKING:
    import torch
    from torch import nn
    from typing_extensions import Unpack


@operation(warns=True)
def best(
    sources: FilePath | Iterable[Source],
    model: nn.Module | Callable[..., nn.Module] | FilePath,
    data: Any,
    *,
    model_arg: Arguments = None,
    data_arg: Arguments = None,
    bn_data: Any = None,
    bn_data_arg: Arguments = None,
    test_data: Any = None,
    test_data_arg: Arguments = None,
    batch_size: int | None = None,
    batches: int | None = None,
    forward: Callable[[Any, Any], Any] | str | None = None,
    metric: Any = None,
    lower_is_better: bool | None = None,
    bn_method: str | None = None,
    device: str | torch.device | None = None,
    gpus: int | None = None,
    output: FilePath | None = None,
    keep_container: bool = False,
    force: bool = False,
    seed: int = 0,
    distributed: bool = False,
    progress: bool = False,
    **keys: Unpack[Keys],
) -> Chosen:
    """Score each set of weights in a run and means of its files, and keep the best.

    >>> ckpttool.best("run/", model, val_loader, bn_data=train_loader).winner.name
    'mean of the last 8 + new BN'

    Args:
        sources: The run's folder, or its files in any order. Open files and mappings go oldest
            first.
        model: A module, which gets the winner's weights; or its class or SPEC. Several devices
            need a SPEC.
        data: The validation data, which chooses: a DataLoader, a Dataset or a list of batches; or
            what returns one, as a function or a SPEC.
        model_arg: Keyword arguments for that class or SPEC, as `data_arg`, `bn_data_arg` and
            `test_data_arg` are for theirs.
        bn_data: The training data, from which a mean or an EMA gets new BatchNorm statistics.
        test_data: Scores the winner and the last epoch, and never chooses.
        metric: ``"accuracy"``, ``"loss"``, ``metric(output, batch)`` for a batch's mean, or a
            torchmetrics metric. The default is the accuracy, or the loss if there are no classes.
        lower_is_better: For a metric that measures an error.
        output: Where to write the winner. By default nothing is written.
        keep_container: Write the winner's last file again, with the winner as its weights.
        force: Replace the output if it exists.
        batch_size: As for `validate`, like `batches`, `forward`, `bn_method`, `device`, `gpus`,
            `seed`, `distributed` and `progress`.
        **keys: As for `load`. They apply to every source.

    Raises:
        CheckpointError: No file gives a sound model. Then `model` is as it was.
    """
    rules = key_rules(**keys)
    if is_module(sources):
        raise bad_argument("best takes the sources first, and then the model")
    spec, scored = Spec.of("model", model, model_arg), Spec.of("data", data, data_arg)
    if not (spec and scored):
        raise bad_argument(phrase("name the model with {model}, and what chooses with {data}"))
    job = dataclasses.replace(
        job_of(spec, scored, batch_size, None, None, forward),
        bn_data=Spec.of("bn_data", bn_data, bn_data_arg),
        test_data=Spec.of("test_data", test_data, test_data_arg),
        metric=MetricChoice.of(metric, lower_is_better),
        batches=batches,
        method=method_of(bn_method),
        seed=seed,
    )
    refuse_iterators(data, bn_data, test_data)
    for other in filter(None, (job.bn_data, job.test_data)):
        if other.is_same_as(scored):
            message = phrase("{} is the same as {data}, on which the winner is chosen", other.label)
            raise bad_argument(message, "give other samples, or the scores would look too good")
    at_most_one(device=device, gpus=gpus)
    need(named("bn_data"), job.bn_data, bn_method=bn_method)
    need(named("output"), output is not None, keep_container=keep_container, force=force)
    if keep_container:
        refuse_changed_keys(rules)
    if not (given := sources_of(sources := several(sources))):
        raise bad_argument("no file was given", "check the pattern that lists them")
    has_paths = all(map(is_path, given))
    guard = guard_of([*sources, *given], job.specs)
    destination = destination_of(output, "output", force=force, guard=guard)
    given = in_time_order(given, numbered_last=True) if has_paths else given
    contest = Contest(given, rules, job, destination, keep_container)
    with progress_bar(progress) as bar:
        found, notes = dispatch(
            functools.partial(_work, contest, urls.known()),
            precheck=lambda: check_destination(destination, []) if destination else None,
            device=device,
            gpus=gpus,
            progress=bar,
            joins_torchrun=distributed,
            live=job.live if has_paths else "source",
        )
    return dataclasses.replace(found, notes=[*notes, *found.notes])


def _work(contest: Contest, secrets: Any, device: Device, peers: Any, progress: Progress) -> Chosen:
    from ckpttool._ops.best.choosing import choose  # only a worker imports torch

    urls.learn(secrets)
    return choose(contest, device, peers, progress)
