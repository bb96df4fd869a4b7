"""The step that makes plain weights of whatever is stored in parts."""

from collections.abc import Iterator
from dataclasses import dataclass

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._conventions.reparametrizations import FOLDABLE
from ckpttool._weights.lora.merging import MergeOwn
from ckpttool._weights.lora.settings import Stated
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Applied, Step, one_after_another
from ckpttool._weights.steps.rebuild import Rebuild, folding_jobs
from ckpttool._weights.steps.scales import ApplyScales
from ckpttool._weights.transforms.base import Unsuited
from ckpttool._weights.transforms.folds import Fold


@dataclass(frozen=True, eq=False)
class FoldAll(Step):
    """Fold every kind that the weights have: `weight_g` and `weight_v` become `weight`."""

    name = "fold"
    precedes_rules = True

    lora_alpha: float | None = None

    def apply(self, state: StateDict) -> Applied:
        done = one_after_another(state, (applied for _, applied in self.steps(state)))
        if done.edits:
            return done
        message = "found no weight norm, spectral norm, pruning, FP8 scales or LoRA to fold"
        return Applied(state, notes=[Note("folded", message)])

    def steps(self, state: StateDict) -> Iterator[tuple[Step, Applied]]:
        """The step for each kind that is there, with what it did."""
        for kind in (*FOLDABLE, "fp8", "lora"):
            step = self._step(kind, state)
            try:
                done = step.apply(state)
            except Unsuited as error:
                message = phrase("{fold} cannot fold {}: {}", kind, error)
                raise CheckpointError(message, code="unsupported-value") from None
            if isinstance(step, Rebuild):
                where = listed(folded(job.destinations[0] for job in step.jobs), 3)
                note = Note("folded", f"folded {kind.replace('-', ' ')} into {where}")
                done = done._replace(notes=[note])
            if done.edits:
                yield step, done
                state = done.state

    def _step(self, kind: str, state: StateDict) -> Step:
        if kind in FOLDABLE:
            return Rebuild(Fold(kind), folding_jobs(state, kind))
        return ApplyScales() if kind == "fp8" else MergeOwn(Stated(self.lora_alpha))
