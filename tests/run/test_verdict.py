"""The default verdict, on outputs of many kinds, with faults far above the rounding of float64."""

import copy

import pytest
import torch
from torch import nn

import ckpttool
from tests.port.models import trained
from tests.port.test_port import refusal

COLUMN = torch.arange(8)
ENDINGS = {
    "plain": lambda y: y,
    "masked by -1e4": lambda y: y - 1e4 * (COLUMN == 0).to(y.dtype),
    "masked by the least number": lambda y: y.masked_fill(COLUMN == 0, torch.finfo(y.dtype).min),
    "pixels beside scores": lambda y: y.sigmoid() * torch.where(COLUMN < 4, 640, 1).to(y.dtype),
    "an outlier": lambda y: y + (3000 * (COLUMN == 1)).to(y.dtype),
    "many scales": lambda y: y * torch.logspace(2, -2, 8).to(y.dtype),
    "with classes": lambda y: {"logits": y, "best": y.argmax(-1), "fixed": torch.ones(3)},
    "complex": lambda y: torch.view_as_complex(y.float().unflatten(-1, (4, 2))),
}
CASTS = {
    "float32": lambda model: model,
    "float16": lambda model: model.half(),
    "bfloat16": lambda model: model.bfloat16(),
    "stored in bfloat16": lambda model: model.bfloat16().float(),
}


class Ended(nn.Sequential):
    def __init__(self, ending="plain", activation=nn.Tanh):
        super().__init__(
            nn.Linear(8, 32), activation(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)
        )
        self.ending = ending

    def forward(self, x):
        return ENDINGS[self.ending](super().forward(x))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("rows", [1, 24])
@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_cast_is_the_same_and_a_transposed_weight_is_not(ending, cast, rows):
    b, x = trained(Ended(ending)), torch.randn(rows, 8)
    a = CASTS[cast](copy.deepcopy(b))
    assert ckpttool.compare(a, b, x).ok and ckpttool.compare(b, a, x).ok
    a[2].weight.data = a[2].weight.data.T.contiguous()
    found = ckpttool.compare(a, b, x)
    assert (found.ok, found.first_layer) == (False, "2")


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("ending", [name for name in ENDINGS if name != "complex"])
def test_the_channel_at_fault_is_named(ending, cast):
    b = trained(Ended(ending))
    a = copy.deepcopy(b)
    a[4].bias.data[6] += 1
    found = ckpttool.compare(CASTS[cast](a), b, torch.randn(24, 8)).judged
    assert (found.verdict, found.fault.axis, found.fault.channel) == ("differs", 1, 6)
    assert found.dtypes == (cast if cast.isalnum() else "float32", "float32")


@pytest.mark.parametrize("ending", ["masked by -1e4", "an outlier", "pixels beside scores"])
def test_no_large_value_hides_other_code_from_port(ending):
    old, x = trained(Ended(ending)), torch.randn(24, 8)
    ckpttool.port(old, Ended(ending), x)

    def last(model, x):
        return model(x) + 0.05 * (model is not old) * (COLUMN == 6)

    assert "tolerance=" not in refusal(old, Ended(ending), x, forward=last).hint


def test_code_is_checked_in_float32_where_both_have_the_same_16_bit_weights():
    b = trained(Ended(activation=nn.GELU)).bfloat16().float()
    a, x = copy.deepcopy(b), torch.randn(24, 8)
    a[1].approximate = "tanh"
    assert ckpttool.compare(a, b, x).first_layer == "1"


def test_autocast_counts_as_its_dtype():
    b, x = trained(Ended()), torch.randn(24, 8)

    def forward(model, x):
        with torch.autocast("cpu", enabled=model is not b):
            return model(x).float()

    found = ckpttool.compare(copy.deepcopy(b), b, x, forward=forward)
    assert found.ok and found.judged.dtypes == ("bfloat16", "float32")


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 16), nn.Linear(8, 16 * 8)

    def forward(self, x):
        return self.experts(x).view(-1, 16, 8)[range(len(x)), self.router(x).argmax(-1)]


@pytest.mark.parametrize("seed", range(5))
def test_a_near_tie_between_experts_is_rounding(seed):
    b, x = trained(Routed(), seed), torch.randn(3000, 8)
    a = copy.deepcopy(b).bfloat16().float()
    assert not torch.equal(a.router(x).argmax(-1), b.router(x).argmax(-1))
    assert ckpttool.compare(a, b, x).judged.verdict != "differs"


def test_a_batch_without_tensors_is_judged_by_its_outputs_alone():
    model, x = trained(Ended()), torch.randn(4, 8)
    found = ckpttool.compare(model, model, None, forward=lambda model, _: model(x))
    assert found.ok and [note.code for note in found.notes] == ["one-input"]
    assert not ckpttool.compare(model, model, None, forward=lambda model, _: 0 * model(x)).ok


@pytest.mark.parametrize("tuned", [slice(None), slice(1)], ids=["all layers", "one"])
@pytest.mark.parametrize("is_rounded", [False, True])
def test_a_slight_fine_tune_is_not_taken_for_the_rounding_of_its_base(tuned, is_rounded):
    torch.manual_seed(0)
    base = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).bfloat16().float()
    merged, in_16_bits, x = copy.deepcopy(base), copy.deepcopy(base), torch.randn(16, 64)
    for exact, coarse in list(zip(merged, in_16_bits, strict=True))[tuned]:
        update = 0.006 * exact.weight.std() * torch.randn(64, 64)
        exact.weight.data += update.detach()
        coarse.weight.data = (coarse.weight.bfloat16() + update.bfloat16()).float().detach()

    assert ckpttool.compare(in_16_bits, merged, x).ok
    assert not ckpttool.compare(base, in_16_bits if is_rounded else merged, x).ok
