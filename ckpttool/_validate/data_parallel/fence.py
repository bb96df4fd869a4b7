"""The only way into the probe, which leans on private names that any torch release may change."""

from typing import Any

import torch
from torch import Tensor, nn

from ckpttool._base.notes import Note
from ckpttool._run.inputs.batches import Forward, default_forward
from ckpttool._torch.usercode.specs import one_line
from ckpttool._validate.results import Check, Hazard


class _KnownFault(nn.Linear):
    """A layer with exactly one hazard, which a working probe finds."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + torch.ones(2)


def probe_if_possible(
    model: nn.Module, batch: Any, call: Forward, seed: int
) -> tuple[Check, list[Hazard], list[Note]]:
    """Run the probe, or skip it with the reason if it cannot drive this torch."""
    try:
        from ckpttool._validate.data_parallel.probe import probe

        *_, notes = probe(_KnownFault(2, 2), torch.ones(4, 2), default_forward, seed)
        codes = [note.code for note in notes]
        said = notes[-1].message if notes else "no finding"
        obstacle = None if codes == ["host-tensor"] else f"a known fault gave: {said}"
    except Exception as error:
        obstacle = one_line(error)
    if obstacle is None:
        return probe(model, batch, call, seed)
    why = f"the probe cannot drive torch {torch.__version__}: {obstacle}"
    return Check("data-parallel", "skipped", why), [], [Note("probe-inconclusive", why)]
