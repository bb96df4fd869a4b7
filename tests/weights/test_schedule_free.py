"""In train mode, a schedule-free optimizer holds a part of the weights that are to be evaluated."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckpttool
from tests.oracle import assert_identical, pasted, snapshot


def build():
    torch.manual_seed(0)
    sizes = [(8, 16), (16, 16), (16, 16), (16, 2)]
    return nn.Sequential(*(nn.Sequential(nn.Linear(*s), nn.LayerNorm(s[1])) for s in sizes))


def in_train_mode(model, listed=list, **settings):
    """An optimizer's state with a `z` for each parameter, and the weights that eval() gives."""
    wanted, state = copy.deepcopy(model), {}
    for number, parameter in enumerate(listed(wanted.parameters())):
        state[number] = {"z": parameter.data + 0.02 * torch.randn_like(parameter)}
        parameter.data.lerp_(state[number]["z"], 1 - 1 / 0.8)
    group = {"momentum": 0.8, "train_mode": True, "weight_sum": 0.1, "params": list(state)}
    return {"state": state, "param_groups": [group | settings]}, wanted.state_dict()


def trained():
    model = build()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def backwards(parameters):
    found = list(parameters)
    return [one for at in reversed(range(0, len(found), 2)) for one in found[at : at + 2]]


@pytest.mark.parametrize("listed", [list, lambda parameters: backwards(parameters)[4:]])
def test_the_weights_for_evaluation_are_computed(save, fixed, listed):
    model = trained()
    optimizer, wanted = in_train_mode(model, listed)
    source = save({"model": nn.DataParallel(model).state_dict(), "optimizer": optimizer})
    torch.testing.assert_close(fixed(source), wanted)
    notes = ckpttool.load_into(other := build(), source).notes
    torch.testing.assert_close(other.state_dict(), wanted)
    assert "evaluation-weights" in [note.code for note in notes]


def test_the_stored_weights_can_be_had_for_resuming(save, run_cli, fixed):
    model = trained()
    source = save({"model": model.state_dict(), "optimizer": in_train_mode(model)[0]})
    notes = run_cli("fix", source, "--json").json["notes"]
    (hint,) = (note["hint"] for note in notes if note["code"] == "evaluation-weights")
    assert_identical(fixed(source, *pasted(hint, "--allow", 1)), model.state_dict())
    assert_identical(fixed(source, "--keep-container")["model"], model.state_dict())


def test_other_sets_and_eval_mode_stay_as_they_are(save, fixed):
    model = trained()
    optimizer, wanted = in_train_mode(model)
    source = save({"best": wanted, "net": model.state_dict(), "optimizer": optimizer})
    assert_identical(fixed(source, "--select", "best"), wanted)
    torch.testing.assert_close(fixed(source, "--select", "net"), wanted)
    source = save({"model": wanted, "optimizer": in_train_mode(model, train_mode=False)[0]})
    assert_identical(fixed(source), wanted)


def test_a_trainers_optimizer_file_counts_too(save, fixed, tmp_path):
    model = trained()
    optimizer, wanted = in_train_mode(model, lambda parameters: list(parameters)[:-2])
    (tmp_path / "run").mkdir()
    save_file(model.state_dict(), tmp_path / "run/model.safetensors")
    save(optimizer, "run/optimizer.pt")
    for source in ("run", "run/model.safetensors"):
        torch.testing.assert_close(fixed(source), wanted)


def test_an_adapters_optimizer_file_counts_too(save, fixed, tmp_path):
    names = [f"base_model.model.fc.lora_{side}.weight" for side in "AB"]
    factors = nn.ParameterList([torch.randn(2, 8), torch.randn(6, 2)])
    optimizer, wanted = in_train_mode(factors)
    (tmp_path / "run").mkdir()
    save_file(dict(zip(names, factors, strict=True)), tmp_path / "run/adapter_model.safetensors")
    save(optimizer, "run/optimizer.pt")
    merged = fixed(save({"fc.weight": torch.zeros(6, 8)}), "--lora", "run", "--lora-alpha", 2)
    torch.testing.assert_close(merged["fc.weight"], wanted["1"] @ wanted["0"])


def test_what_cannot_be_computed_is_refused(save, refusal):
    model = trained()
    wrapper = in_train_mode(model)[0]
    del wrapper["param_groups"][0]["train_mode"]
    stranger = in_train_mode(model)[0]
    for state in stranger["state"].values():
        state["z"].normal_()
    for optimizer in (wrapper, stranger):
        source = save({"model": model.state_dict(), "optimizer": optimizer})
        assert refusal("fix", source) == "train-mode-weights"


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RAdam"])
def test_the_real_optimizers(save, fixed, name):
    make = getattr(pytest.importorskip("schedulefree"), f"{name}ScheduleFree")
    optimizer = make((model := build()).parameters(), lr=0.02)
    optimizer.train()
    for _ in range(30):
        optimizer.zero_grad()
        (model(batch := torch.randn(16, 8)) - batch[:, :2]).square().mean().backward()
        optimizer.step()
    source = save({"model": snapshot(model), "optimizer": optimizer.state_dict()})
    optimizer.eval()
    torch.testing.assert_close(fixed(source), model.state_dict())
