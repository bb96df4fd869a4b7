"""`extras` has a checkpoint's small data, and a note names the rest."""

import argparse
import collections
import pathlib

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import ckpttool
from tests.oracle import flip_a_bit_of
from tests.repair.zoo import filled


class Stranger:
    def __reduce__(self):
        return pytest.fail, ("the file's code ran",)


def lacking(result):
    """The paths that the note names."""
    notes = (one.message for one in result.notes if one.code == "left-behind")
    return {
        path for text in notes if "extras" in text for path in text.split(" lacks ")[1].split(", ")
    }


@pytest.fixture
def model():
    return filled(nn.Sequential(nn.BatchNorm1d(2)))


def test_extras_are_ordinary_values(save, model):
    (cycle := []).append(cycle)
    path = save({
        "model": model.state_dict(), "opt": [optim.Adam(model.parameters()).state_dict()],
        "epoch": 3, "best": np.float32(0.5), "loss": torch.tensor(2.0, dtype=torch.bfloat16),
        "args": argparse.Namespace(size=torch.Size([2]), odd=Stranger()), "cycle": cycle,
        "log": [{"done": torch.tensor(True)}, None], "odd": [1, Stranger()],
        "large": torch.zeros(300_000), "other": nn.Linear(3, 3).state_dict(),
        "flipped": (flipped := torch.rand(9)),
    })  # fmt: skip
    flip_a_bit_of(flipped, path)
    wanted = {"epoch": 3, "best": 0.5, "loss": 2.0, "args": {"size": (2,)}}
    result = ckpttool.load_into(model, path)
    assert repr(result.extras) == repr(wanted | {"log": [{"done": True}, None]})
    assert lacking(result) == {
        "args/odd",
        "cycle",
        "odd",
        "large",
        "the weights at other",
        "flipped",
    }
    assert ckpttool.load_into(model, save({**model.state_dict(), "step": 1})).extras == {"step": 1}


def test_the_weights_are_no_extras_whatever_their_names(save):
    model = nn.ParameterDict({"alpha": torch.ones(3), "beta": torch.ones(())})
    result = ckpttool.load_into(model, save(dict(model.state_dict())))
    assert result.extras == {} and not lacking(result)


@pytest.mark.parametrize("protocol", [2, 5])
def test_small_data_comes_back_as_it_was_saved(tmp_path, model, protocol):
    data = {
        "best": torch.tensor([0.3]), "rng": torch.get_rng_state(), "numpy": np.random.get_state(),
        "table": np.asfortranarray(np.arange(6, dtype=np.float16).reshape(2, 3)),
        "mask": np.array([True, False]), "last": collections.deque([1, 2], 5),
        "out": pathlib.Path("/runs/a"), "elsewhere": pathlib.PureWindowsPath("C:/runs"),
        "steps": range(1, 9, 2), "log": collections.defaultdict(list, a=[1.0]),
        "device": torch.device("cuda", 1), "dtype": torch.float16,
    }  # fmt: skip
    content = {"model": model.state_dict(), **data, "name": np.str_("größe")}
    torch.save(content, tmp_path / "a.pth", pickle_protocol=protocol)
    result = ckpttool.load_into(model, tmp_path / "a.pth")
    assert repr(result.extras) == repr(data | {"name": "größe"}) and not lacking(result)
    assert torch.equal(result.extras["rng"], data["rng"])


class Table:
    def __init__(self, last):
        self.factors, self.helper = np.linspace(1, last, 9), Stranger()

    def __call__(self, step):
        return self.factors[step]


@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer, x: lr_scheduler.LambdaLR(optimizer, Table(1 / x)),
        lambda optimizer, x: lr_scheduler.MultiStepLR(optimizer, np.array([x, x + 2])),
        lambda optimizer, x: lr_scheduler.CosineAnnealingLR(optimizer, 4 * x),
    ],
)
def test_a_scheduler_goes_on(save, model, make, rate):
    def rates(scheduler, count):
        for _ in range(count):
            scheduler.optimizer.step(), scheduler.step()
            yield float(scheduler.optimizer.param_groups[0]["lr"])

    old, new = (make(optim.Adam(model.parameters(), rate(0.1 / x)), x) for x in (3, 7))
    list(rates(old, 2))
    path = save({"m": model.state_dict(), "o": old.optimizer.state_dict(), "s": old.state_dict()})
    new.load_state_dict(ckpttool.load_into(model, path, optimizer=new.optimizer).extras["s"])
    assert repr(new.base_lrs) == repr(old.base_lrs)
    assert list(rates(new, 5)) == list(rates(old, 5))
