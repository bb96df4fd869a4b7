"""What steps compute is rounded once, at the end; and a cast says when it loses a variance."""

import pytest
import torch
from torch import nn

import ckpttool
from tests.models import Holder
from tests.oracle import assert_identical, pasted, stock_load

FOLD = {"fold": "*", "kind": "weight-norm"}
TURN = {"rearrange": "w.weight", "pattern": "a b -> b a"}
CHAINS = {
    "fold": [FOLD],
    "rows": [FOLD, {"concat": ["w.weight", "plain"], "to": "both"}],
    "columns": [FOLD, TURN, {"concat": ["plain", "w.weight"], "to": "both", "dim": 1}],
    "split": [FOLD, {"split": "w.weight", "to": ["left", "right"], "dim": 1}],
    "mean": [FOLD, {"resize": "w.weight", "kind": "rows", "size": 20}, TURN],
    "resampling": [FOLD, TURN, {"resample": "w.weight", "grid": [4, 4], "size": [3, 5]}],
}


def state(dtype):
    torch.manual_seed(0)
    shapes = {"w.weight_g": (16, 1), "w.weight_v": (16, 16), "plain": (16, 16)}
    return {key: torch.randn(shape).bfloat16().to(dtype) for key, shape in shapes.items()}


def model_of(weights, dtype):
    model = Holder()
    for key, value in weights.items():
        path, _, name = key.rpartition(".")
        if path:
            model.add_module(path, Holder())
        model.get_submodule(path).register_buffer(name, torch.zeros_like(value, dtype=dtype))
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
@pytest.mark.parametrize("steps", CHAINS.values(), ids=CHAINS)
def test_a_16_bit_file_gives_what_its_float32_copy_does(steps, dtype, save, run_cli, tmp_path):
    wide = ckpttool.load(state(torch.float32), recipe=steps)
    wanted = {key: value.to(dtype) for key, value in wide.items()}
    tables = (", ".join(f"{name} = {value!r}" for name, value in step.items()) for step in steps)
    (tmp_path / "r.toml").write_text(f"version = 1\nsteps = [{{{'}, {'.join(tables)}}}]")
    source, name = save(state(torch.bfloat16)), str(dtype).removeprefix("torch.")
    model, hollow = model_of(wanted, dtype), model_of(wanted, dtype).to("meta")

    run_cli("convert", source, "out.pth", "--recipe", "r.toml", "--dtype", name)
    ckpttool.load_into(model, source, recipe=steps)
    ckpttool.load_into(hollow, source, recipe=steps, device="cpu")

    for got in (stock_load(tmp_path / "out.pth"), model.state_dict(), hollow.state_dict()):
        torch.testing.assert_close(dict(got), wanted, rtol=0, atol=1e-6)


def norm_with(variance):
    norm = nn.BatchNorm1d(3)
    norm.running_var[0] = variance
    return norm.state_dict()


def test_a_variance_that_a_cast_loses_is_a_warning_whose_hint_keeps_it(save, run_cli, tmp_path):
    command = "convert", save(norm_with(1e-10)), "out.pth", "--dtype", "float16", "--force"
    (note,) = (n for n in run_cli(*command, "--json").json["notes"] if n["code"] == "underflow")

    result = run_cli(*command, *pasted(note["hint"], "--keep-dtype", 1), "--json")

    assert "underflow" not in result.codes
    assert stock_load(tmp_path / "out.pth")["running_var"].all()


@pytest.mark.parametrize(("variance", "dtype"), [(0, "float16"), (1e-10, "bfloat16")])
def test_a_variance_that_stays_as_it_was_is_none(variance, dtype, save, run_cli):
    result = run_cli("convert", save(norm_with(variance)), "out.pth", "--dtype", dtype, "--json")
    assert "underflow" not in result.codes


def test_loading_into_a_narrow_model_is_such_a_cast():
    with pytest.warns(ckpttool.CheckpointWarning):
        result = ckpttool.load_into(nn.BatchNorm1d(3).half(), norm_with(1e-10))
    assert "underflow" in [note.code for note in result.notes]


def test_fractions_are_not_cut_off_into_a_models_integers():
    model = model_of({"index": torch.zeros(3)}, torch.int64)
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load_into(model, {"index": torch.tensor([1, 2, 2.9999])})
    assert caught.value.code == "overflow" and not model.index.any()
    ckpttool.load_into(model, {"index": torch.tensor([1.0, 2, 3])})
    assert model.index.tolist() == [1, 2, 3]


def test_float16_is_rounded_as_torch_does_at_and_around_every_tie(tmp_path):
    halves = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).float()
    ties = (halves[1:] + halves[:-1]) / 2
    near = [ties.nextafter(torch.tensor(towards)) for towards in (0.0, 1e9)]
    values = torch.cat([halves, ties, *near, torch.tensor([1e-30, 1e-42, 65519.0])])
    state = {"a.weight": values, "b.weight": -values}
    ckpttool.convert(state, tmp_path / "half.pth", dtype="float16")
    assert_identical(stock_load(tmp_path / "half.pth"), {k: v.half() for k, v in state.items()})
