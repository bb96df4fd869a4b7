"""One worker's model, into which each candidate is put to be scored."""

import functools
from collections.abc import Sequence

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import said
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.spec import Spec
from ckpttool._base.text import listed
from ckpttool._batchnorm.on_workers import renew
from ckpttool._batchnorm.recalibration import find_layers
from ckpttool._conventions.names import AVERAGED_COUNTER
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._ops.load_into import load_checkpoint
from ckpttool._ops.running.new_statistics import new_buffers
from ckpttool._run.metrics.meters import Measured, NoLabels
from ckpttool._run.metrics.metric import Metric
from ckpttool._run.metrics.score import LOSS, MetricChoice
from ckpttool._run.passes.restoring import modes_kept
from ckpttool._run.passes.runner import Runner
from ckpttool._run.passes.worker import Worker
from ckpttool._tensor.tree import plain_tensors
from ckpttool._torch.loading import load_state
from ckpttool._torch.materializing import state_dict_of
from ckpttool._torch.recording import is_plain, overwrite
from ckpttool._validate.checks.soundness import check_finite, infinite_by_design
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import KeyRules


class NotFinite(CheckpointError):
    """A set of weights holds NaN or infinity."""


class Trials:
    """The model always gets a plan's values as they would be written, so a file scores the same."""

    def __init__(self, worker: Worker, rules: KeyRules) -> None:
        self.job, self.rules, self._worker = worker.job, rules, worker
        self.metric = Metric(self.job.metric)
        self._model = worker.build().to(worker.device)
        self._masks = infinite_by_design(self._model)
        self._held: Plan | None = None  # what the model has now
        self._excluded: Sequence[str] = ()
        self.passes = 0  # over the validation data

    @functools.cached_property
    def has_statistics(self) -> bool:
        """Ask once weights are loaded, since a lazy layer has none before."""
        try:
            with modes_kept(self._model):  # a layer that train() leaves in eval mode is frozen
                self._model.train()
                return any(one.module.training for one in find_layers(self._model))
        except CheckpointError:  # scripted layers, which matter only if they are to be updated
            if self.job.bn_data:
                raise
            return False

    @property
    def can_renew(self) -> bool:
        return self.job.bn_data is not None and self.has_statistics

    @property
    def notes(self) -> list[Note]:
        message = f"{listed(folded(self._excluded))} ran at the model's initial values"
        initial = [Note("left-as-built", message, level="warning")] * bool(self._excluded)
        return [*self.metric.notes, *initial]

    def fit(self, file: Checkpoint, path: str) -> Plan:
        """Load the set at this path as `load_into` does, and return its plan."""
        self._held = None
        loaded = load_checkpoint(self._model, file, self.rules._replace(select=path))
        if (check := check_finite(self._model, self._masks)).status == "failed":
            raise NotFinite(f"in {file.name}, {said(check.detail)}", code="non-finite")
        self._excluded, entries = loaded.target.excluded, loaded.plan.weights.entries
        if not any(one.storage.is_rounded for one in plain_tensors(entries)):
            self._held = loaded.plan  # else it got values that were not rounded to the file's dtype
        return loaded.plan

    def lacks_counter(self, plan: Plan) -> bool:
        """Whether the model is an AveragedModel, which could not load these keys alone."""
        is_averaged = hasattr(self._model, AVERAGED_COUNTER)
        return is_averaged and AVERAGED_COUNTER not in plan.weights.entries

    def put(self, plan: Plan) -> None:
        if plan is not self._held:
            self._held = None
            load_state(self._model, state_dict_of(plan.weights))
            self._held = plan

    def renewed(self, plan: Plan) -> Plan:
        """The plan with new statistics, which come from the training data."""
        assert self.job.bn_data
        self.put(plan)
        self._held = None
        buffers = renew(self._worker, self._model, self.job.bn_data, self.rules.allow)
        step = new_buffers(plan, self._excluded, buffers)
        plan, own = plan.then([step]), self._model.state_dict()
        if all(str(own[key].dtype).endswith(f".{v.dtype.name}") for key, v in step.values.items()):
            self._held = plan
        return plan

    def score(self, plan: Plan, data: Spec | None = None) -> Measured:
        """On the validation data, unless other `data` is given."""
        self.put(plan)
        self.passes += data is None
        try:
            return self._scored(data)
        except NoLabels:
            if self.job.metric.name or self.metric.scale.name == LOSS or self.metric.has_scored:
                raise
        self.metric = Metric(MetricChoice(LOSS))  # the labels are no classes
        return self._scored(data)

    def _scored(self, data: Spec | None) -> Measured:
        worker, data = self._worker, data or self.job.data
        assert data
        runner = Runner(self._model, worker.call, as_in_use=True, device=worker.device)
        return worker.score(runner, data, self.metric)

    def score_scrambled(self) -> Measured:
        """The score of a model that has learnt nothing, as its matrices are reversed."""
        self.passes += 1
        self._reverse()
        try:
            return self._scored(None)
        finally:
            self._reverse()

    def _reverse(self) -> None:
        for one in self._model.parameters():
            if is_plain(one) and one.ndim > 1 and one.element_size() > 1:
                overwrite(one, one.detach().flatten().flip(0).view(one.shape))
