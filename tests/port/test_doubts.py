"""Ports whose equal outputs hold for less than they seem to."""

import pytest
import torch
from torch import nn

import ckpttool
from ckpttool._base.progress import SILENT
from ckpttool._port.porting import port_models
from ckpttool._run.passes.runner import Runner


class Between(nn.Module):
    """Two layers, with `between(self, x)` in the middle, and perhaps a saved tensor `k`."""

    def __init__(self, between=lambda own, x: x, k=None):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(6, 6), nn.Linear(6, 4), between
        if isinstance(k, nn.Parameter):
            self.k = k
        else:
            self.register_buffer("k", k)

    def forward(self, x):
        return self.second(self.between(self, self.first(x)))


def codes_of(old, new, batch):
    done = port_models(Runner(old, None), Runner(new, None), batch, tolerance=None, progress=SILENT)
    return {note.code for note in done.notes}


@pytest.mark.parametrize(
    ("between", "k"),
    [
        (lambda own, x: x[..., own.k], torch.tensor([2, 0, 1, 5, 3, 4])),
        (lambda own, x: x * own.k.item(), torch.tensor(0.4)),
        (lambda own, x: x * own.k, torch.tensor(1.0)),
        (lambda own, x: x * own.k, nn.Parameter(torch.tensor(1.0))),
    ],
    ids=["an order", "a factor", "a buffer of 1", "a parameter of 1"],
)
def test_a_recipe_that_rests_on_a_saved_value(between, k):
    assert "these-weights-only" in codes_of(Between(between, k), Between(), torch.randn(2, 5, 6))


def test_a_factor_that_is_the_inputs_length():
    batch, summing = torch.randn(2, 5, 6), Between(lambda own, x: x.sum(1))
    assert codes_of(Between(lambda own, x: x.sum(1) / x.shape[1]), summing, batch) == {
        "this-shape-only"
    }
    assert not codes_of(Between(lambda own, x: x.sum(1) / 5), summing, batch)


@pytest.mark.parametrize("rows", [(40, 48), (48, 40)])
def test_a_table_with_other_rows_is_named(rows):
    old, new = (nn.Sequential(nn.Embedding(count, 6), nn.Linear(6, 4)) for count in rows)
    assert codes_of(old, new, torch.randint(40, (2, 5))) == {"other-rows"}


def test_an_output_without_rows_proves_nothing():
    def detecting(model, x):
        return (scores := model(x)), scores[scores[:, 0] > 100]

    model, batch = Between(), torch.randn(5, 6)
    found = ckpttool.compare(model, model, batch, forward=detecting)
    assert not found.ok and "empty-outputs" in {note.code for note in found.notes}
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.port(model, Between(), batch, forward=detecting)
    assert caught.value.code == "not-equivalent"
