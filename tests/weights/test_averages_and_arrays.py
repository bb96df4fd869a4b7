"""Weights that are no state dict of their own: an average among others, a list, NumPy arrays."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import ckpttool
from tests.models import Holder, Language, Net, trained
from tests.oracle import assert_identical, pasted

pytestmark = pytest.mark.filterwarnings("ignore")

MODEL = "--model", "tests.models:Net"


def inside(average):
    return {f"ema.{key}": value for key, value in AveragedModel(average).state_dict().items()}


@pytest.mark.parametrize(
    "copy",
    [
        inside,
        lambda average: {f"model_ema.{k}": v for k, v in average.state_dict().items()},
        lambda average: {f"ema_{k.replace('.', '_')}": v for k, v in average.state_dict().items()},
    ],
)
def test_either_copy_can_be_had_by_pasting_the_hint(save, run_cli, fixed, copy):
    raw, average = trained(1), trained(2)
    source = save({"state_dict": {**raw.state_dict(), **copy(average)}})

    said = run_cli("fix", source, *MODEL, "--adapt", "--json", expect=1)

    (cause,) = said.json["result"]["diff"]["causes"]
    assert (cause["code"], cause["flags"]) == ("averaged-copy", [])
    for flag, model in (("--select", average), ("--exclude", raw)):
        result = fixed(source, *MODEL, *pasted(cause["advice"], flag, 1))
        assert_identical(result, model.state_dict())


def test_an_average_outside_the_prefix_is_not_dropped_in_silence(save, run_cli, fixed):
    """Latent diffusion's helper keeps the parameters alone, under names without dots."""
    raw, average = trained(1), trained(2)
    flat = {f"model_ema.{k.replace('.', '')}": v for k, v in average.named_parameters()}
    source = save({**Holder(model=raw).state_dict(), **flat, "model_ema.decay": torch.tensor(0.9)})
    notes = run_cli("fix", source, *MODEL, "--json").json["notes"]
    (hint,) = (note["hint"] for note in notes if note["code"] == "averaged-copy")
    wanted = {**raw.state_dict(), **dict(average.named_parameters())}
    assert_identical(fixed(source, *MODEL, *pasted(hint, "--select", 1)), wanted)


def test_a_layer_that_is_only_called_ema_is_no_copy(save, run_cli):
    model = Holder(ema=nn.Linear(3, 3), fc=nn.Linear(3, 3), net=trained())
    assert run_cli("fix", save(model.state_dict()), "--json").codes == []


@pytest.mark.parametrize(("count", "seed"), [(3, 2), (0, 1)])
def test_lightnings_swa_is_told_which_set_to_ship(save, run_cli, fixed, count, seed):
    callback = {"n_averaged": count, "average_model_state": trained(2).state_dict()}
    source = save({"state_dict": trained(1).state_dict(), "callbacks": {"SWA": callback}})
    hint = run_cli("fix", source, "--json", expect=2).json["error"]["hint"]
    flags = pasted(hint[hint.index("Lightning") :], "--select", 1)
    assert_identical(fixed(source, *flags), trained(seed).state_dict())
    codes = run_cli("fix", source, "--select", "callbacks/SWA", "--json").codes
    assert ("never-averaged" in codes) == (count == 0)


@pytest.mark.parametrize("moved", [0, 0.01])  # by the epoch that renews the statistics
def test_after_lightnings_swa_has_finished_the_model_is_to_ship(save, run_cli, fixed, moved):
    model, average = trained(2), trained(2)
    model.norm.running_mean += 1
    model.head.bias.data += moved
    swa = {"n_averaged": 3, "latest_update_epoch": 3, "average_model_state": average.state_dict()}
    loops = {"fit_loop": {"epoch_progress": {"current": {"started": 5 if moved else 4}}}}
    source = save({"state_dict": model.state_dict(), "callbacks": {"SWA": swa}, "loops": loops})
    hint = run_cli("fix", source, "--json", expect=2).json["error"]["hint"]
    notes = run_cli("fix", source, "--select", "callbacks/SWA", "--json").json["notes"]
    (other,) = (note["hint"] for note in notes if note["code"] == "bn-stale")
    for text in (hint[hint.index("Lightning") :], other):
        assert_identical(fixed(source, *pasted(text, "--select", 1)), model.state_dict())


@pytest.mark.parametrize("factory", [Net, Language])
@pytest.mark.parametrize("path", ["ema", "ema/shadow_params"])
def test_a_list_takes_names_and_buffers_from_its_neighbour(save, run_cli, fixed, factory, path):
    raw, average = trained(1, factory), trained(2, factory)
    ema = {"decay": 0.9, "shadow_params": [p.detach() for p in average.parameters()]}
    source = save({"model": nn.DataParallel(raw).state_dict(), "ema": ema})
    wanted = {**raw.state_dict(), **dict(average.named_parameters(remove_duplicate=False))}

    assert_identical(fixed(source, "--select", path), wanted)
    assert "average-named" in run_cli("convert", source, "b.pth", "--select", path, "--json").codes
    notes = run_cli("fix", source, "--json").json["notes"]
    (hint,) = (note["hint"] for note in notes if note["code"] == "average-left-behind")
    assert_identical(fixed(source, *pasted(hint, "--select", 1)), wanted)


def test_a_list_alone_takes_its_names_from_the_target(save, refusal):
    average, model = trained(2, Language), Language()
    source = save({"shadow_params": [p.detach() for p in average.parameters()]})
    assert refusal("fix", source, "--select", "shadow_params") == "no-weights"
    model.mix.requires_grad_(False)
    notes = ckpttool.load_into(model, source, select="shadow_params").notes
    assert "unproven" in [note.code for note in notes]
    assert_identical(model.state_dict(), average.state_dict())


def test_a_list_that_skips_one_of_two_like_layers_needs_the_frozen_model(save, refusal):
    raw, average, model = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(3))
    source = save({"model": raw.state_dict(), "ema": [p.detach() for p in average[1].parameters()]})
    assert refusal("fix", source, "--select", "ema") == "ambiguous-weights"
    model[0].requires_grad_(False)
    ckpttool.load_into(model, source, select="ema")
    assert_identical(model.state_dict(), nn.Sequential(raw[0], average[1]).state_dict())


ARRAYS = {
    "a.weight": np.arange(6, dtype="f4").reshape(2, 3),
    "b.weight": np.asfortranarray(np.arange(6, dtype="f8").reshape(2, 3)),
    "c.weight": np.arange(12, dtype=">f4").reshape(3, 4)[:, ::2],
    "c.mask": np.array([True, False]),
    "c.num_batches_tracked": np.array(7),
    "d.weight": np.ones(3, "f2"),
}
TENSORS = {k: torch.tensor(v.astype(v.dtype.newbyteorder("="))) for k, v in ARRAYS.items()}


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_arrays_are_weights_where_there_are_no_tensors(run_cli, fixed, tmp_path, protocol):
    content = {"model": ARRAYS, "score": np.float64(0.5), "names": np.array(["a", "b"])}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
    assert_identical(fixed("a.pkl"), TENSORS)
    assert "numpy-arrays" in run_cli("inspect", "a.pkl", "--json").codes


def test_beside_tensors_arrays_count_only_if_selected(net, save, fixed):
    content = {"model": net.state_dict(), "arrays": ARRAYS}
    assert_identical(fixed(save(content)), net.state_dict())
    assert_identical(fixed("a.pth", "--select", "arrays"), TENSORS)
    assert_identical(ckpttool.load(content, select="arrays"), TENSORS)
    assert content["arrays"] is ARRAYS and isinstance(ARRAYS["a.weight"], np.ndarray)


@pytest.mark.parametrize("order", [[0, 1, 4, 5, 2, 3, 6, 7], [6, 7, 2, 3, 4, 5, 0, 1]])
def test_a_list_in_another_order_is_placed_by_its_values(save, fixed, order):
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    average = {
        key: value + 0.01 * torch.randn_like(value) for key, value in model.state_dict().items()
    }
    shadows = [list(average.values())[at] for at in order]
    source = save({"model": model.state_dict(), "ema": {"shadow_params": shadows}})
    assert_identical(fixed(source, "--select", "ema"), average)


def test_the_inputs_mean_is_no_second_model(save, fixed):
    state = nn.Linear(64, 64).state_dict()
    source = save({"net": state, "norm": {"mean": torch.ones(3), "std": torch.ones(3)}})
    assert_identical(fixed(source), state)
