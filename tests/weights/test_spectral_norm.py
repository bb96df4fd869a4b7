"""Spectral norm's vectors belong to one matrix, so an average needs its own."""

import shlex

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import ckpttool
from tests.oracle import assert_identical, snapshot, stock_load

NORMS = [nn.utils.spectral_norm, parametrizations.spectral_norm]
IMAGES = torch.randn(4, 3, 9, 9, generator=torch.Generator().manual_seed(0))


def critic(norm=nn.utils.spectral_norm):
    return nn.Sequential(
        norm(nn.Conv2d(3, 8, 3)),
        norm(nn.ConvTranspose2d(8, 8, 2)),  # only the vectors show its dim
        norm(nn.Conv2d(8, 5, 3), dim=1),
        norm(nn.Linear(6, 20)),
        norm(nn.Linear(20, 1)),
    )


def plain():
    return critic(lambda layer, **_: layer)


def states_of_a_run(norm):
    torch.manual_seed(0)
    model, states = critic(norm), []
    for _ in range(3):
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        for _ in range(10):
            model(IMAGES)
        states.append(snapshot(model))
    return states


def mean_of(states):
    mean = states[0].copy()
    mean.update({key: torch.stack([state[key] for state in states]).mean(0) for key in mean})
    mean._metadata = states[0]._metadata
    return mean


@torch.no_grad()
def outputs(model, state, settling=0):
    model.load_state_dict(state)
    for _ in range(settling):
        model.train()(IMAGES[:1])
    return model.eval()(IMAGES)


@pytest.fixture(scope="module", params=NORMS, ids=["hook", "parametrization"])
def run(request):
    """The norm, the states, and what their mean gives once torch has found its vectors."""
    states = states_of_a_run(request.param)
    return request.param, states, outputs(critic(request.param), mean_of(states), 400)


def assert_close(got, want):
    assert (got - want).norm() < 2e-3 * want.norm()


def test_an_average_gets_vectors_of_its_own(run, save, run_cli, tmp_path):
    norm, states, wanted = run
    paths = [save(state, f"{n}.pth") for n, state in enumerate(states)]
    assert "vectors-found" in run_cli("average", *paths, "-o", "out.pth", "--json").codes
    assert_close(outputs(critic(norm), stock_load(tmp_path / "out.pth")), wanted)
    run_cli("average", paths[0], paths[0], "-o", "same.pth")
    assert_identical(stock_load(tmp_path / "same.pth"), states[0])


def test_averaged_vectors_are_found_again_for_folding(run, save, run_cli, tmp_path):
    _, states, wanted = run
    source = save(mean_of(states))
    codes = run_cli("fix", source, "--fold", "--json").codes
    assert "vectors-found" in codes and "spectral-norm-stale" not in codes
    assert_close(outputs(plain(), stock_load(tmp_path / "a.fixed.pth")), wanted)
    ckpttool.load_into(model := plain(), source, auto=True)
    assert_close(model(IMAGES), wanted)


def test_validate_flags_averaged_vectors_and_its_hint_mends_them(save, run_cli, tmp_path):
    states = states_of_a_run(NORMS[0])
    model = "--model", f"{__name__}:critic", "--input-shape", "2,3,9,9", "--device", "cpu"
    source = save({"model": states[0], "ema": mean_of(states)})
    assert run_cli("validate", source, "--select", "model", *model, "--json").codes == [
        "left-behind"
    ]

    notes = run_cli("validate", source, "--select", "ema", *model, "--json").json["notes"]

    (hint,) = (note["hint"] for note in notes if note["code"] == "spectral-norm-stale")
    run_cli(*shlex.split(hint.split("`")[1])[1:])
    got = outputs(critic(), stock_load(tmp_path / "settled.pth"))
    assert_close(got, outputs(critic(), mean_of(states), 400))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_is_not_taken_for_averaging(run, save, run_cli, dtype):
    source = save({key: value.to(dtype).float() for key, value in run[1][0].items()})
    assert run_cli("fix", source, "--fold", "--json").codes == ["folded"]


def test_vectors_that_cannot_be_found_are_not_averaged(save, refusal):
    def layer():
        return prune.identity(nn.utils.spectral_norm(nn.Linear(3, 3)), "weight_orig")

    paths = (save(layer().state_dict(), f"{n}.pth") for n in (0, 1))
    assert refusal("average", *paths, "-o", "out.pth") == "unsupported-value"
