"""Ports whose equal outputs hold for less than they seem to."""

import contextlib
import copy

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


def test_a_recipe_that_rests_on_the_new_models_saved_order():
    new = Between(lambda own, x: x[..., own.k], torch.tensor([2, 0, 1, 5, 3, 4]))
    assert "these-weights-only" in codes_of(Between(), new, torch.randn(2, 5, 6))


@pytest.mark.parametrize("shape", [(1, 6), (1, 1, 1, 6)])
def test_channels_at_zero_hide_no_order(shape):
    ported = 0
    for seed in range(5):
        torch.manual_seed(seed)
        order = [*range(seed), seed + 1, seed, *range(seed + 2, 6)]
        old = Between(lambda own, x: x.relu())
        new = Between(lambda own, x, order=order: x.relu()[..., order])
        with contextlib.suppress(ckpttool.CheckpointError):
            ckpttool.port(old, new, torch.randn(shape))
            torch.testing.assert_close(new(batch := torch.randn(50, 6)), old(batch))
            ported += 1
    assert ported >= 3


class Adapted(Between):
    def __init__(self, alpha):
        super().__init__(k=torch.tensor(alpha))
        self.down, self.up = nn.Linear(6, 2, bias=False), nn.Linear(2, 6, bias=False)

    def forward(self, x):
        return self.second(self.first(x) + self.up(self.down(x)) * (self.k / 2))


@pytest.mark.parametrize("alpha", [2.0, 16.0])
def test_a_merge_that_rests_on_a_saved_alpha(alpha):
    assert "these-weights-only" in codes_of(Adapted(alpha), Between(), torch.randn(5, 6))


def refusal(old, new, batch):
    before = copy.deepcopy(new.state_dict())
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.port(old, new, batch)
    torch.testing.assert_close(new.state_dict(), before, rtol=0, atol=0)
    assert caught.value.code == "not-equivalent"
    return caught.value


def in_fours(own, x):
    return x.unflatten(1, (-1, 4)).sum((1, 2))


@pytest.mark.parametrize(
    ("pooled", "length"),
    [(lambda own, x: x.sum(1), 5), (lambda own, x: x.sum(1), 2), (in_fours, 4)],
    ids=["any length", "two positions", "lengths in fours"],
)
def test_a_factor_that_is_the_inputs_length_is_refused(pooled, length):
    batch, summing = torch.randn(3, length, 6), Between(pooled)
    averaging = Between(lambda own, x: pooled(own, x) / x.shape[1])
    assert refusal(averaging, summing, batch).layer in ("first", "second")
    assert refusal(summing, averaging, batch).layer in ("first", "second")
    assert not codes_of(Between(lambda own, x: pooled(own, x) / length), summing, batch)


def test_a_factor_that_is_the_inputs_largest_value_is_refused():
    old = Between()
    old.register_forward_pre_hook(lambda _, given: given[0] / given[0].max())
    assert refusal(old, Between(), torch.randn(40, 6).clamp(-1, 1) * 255).layer == "first"


def test_a_constant_factor_is_not_blamed_for_other_lengths():
    old, new = Between(lambda own, x: x[:, -1] * 3), Between(lambda own, x: x[:, 3 + len(x) % 2])
    assert codes_of(old, new, torch.randn(3, 5, 6)) == {"this-shape-only"}


class Table(nn.Module):
    """Looks up the rows that `index(x, rows)` gives."""

    def __init__(self, rows, index):
        super().__init__()
        self.table, self.head, self.index = nn.Embedding(rows, 6), nn.Linear(6, 4), index
        self.other = nn.Embedding(20, 6)

    def forward(self, x):
        rows = self.table(self.index(x, self.table.num_embeddings))
        return self.head(rows + self.other(x[:, :1]))


@pytest.mark.parametrize("rows", [(40, 48), (48, 40)])
@pytest.mark.parametrize(
    "index",
    [
        lambda x, rows: x % rows,
        lambda x, rows: x.clamp(max=rows - 1),
        lambda x, rows: torch.arange(x.shape[1]).clamp(max=rows - 1),
        lambda x, rows: torch.where(x < 30, x, x + rows - 40),
    ],
    ids=["hashed", "unknown tokens last", "far positions alike", "new rows in the middle"],
)
def test_a_table_whose_size_chooses_the_row_is_refused(rows, index):
    old, new = (Table(count, index) for count in rows)
    assert refusal(old, new, torch.randint(20, (2, 5))).layer == "table"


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
