import shlex

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

from tests.models import Holder, Language, Net, trained
from tests.oracle import assert_identical, flip_a_bit_of, pasted, snapshot, stock_load


def drifting(model, count):
    """The states of one run."""
    states = []
    for _ in range(count):
        for parameter in model.parameters():
            parameter.data += 0.3 * parameter.std() * torch.randn_like(parameter)
        states.append(snapshot(model))
    return states


def test_differently_wrapped_inputs_agree_with_averaged_model(save, run_cli, tmp_path):
    models = [trained(seed) for seed in range(3)]
    models[2].norm.num_batches_tracked += 10
    swa = AveragedModel(models[0], use_buffers=True)
    for model in models:
        swa.update_parameters(model)
    save(nn.DataParallel(models[0]).state_dict())
    save({"model": models[1].state_dict(), "epoch": 1}, "b.pth")
    save_file(models[2].state_dict(), tmp_path / "c.safetensors")

    said = run_cli("average", "a.pth", "b.pth", "c.safetensors", "-o", "swa.pth").said

    result = Net()
    result.load_state_dict(stock_load(tmp_path / "swa.pth"), strict=True)
    swa.module.norm.num_batches_tracked.fill_(11)
    torch.testing.assert_close(result.state_dict(), swa.module.state_dict())
    assert "ckpttool validate swa.pth --model your_model.py:Net --data" in said


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64]
)
def test_weighted_sums_are_in_float64_and_keep_the_dtype(save, run_cli, tmp_path, dtype):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    tensors = [(torch.randn(600, 500, dtype=wide) * 1000).to(dtype).t() for _ in range(3)]
    paths = [save({"w": tensor}, f"{n}.pth") for n, tensor in enumerate(tensors)]
    run_cli("average", *paths, "-o", "out.pth", "--weights", "1,5,2")
    a, b, c = (tensor.to(wide) for tensor in tensors)
    assert_identical(stock_load(tmp_path / "out.pth"), {"w": ((a + 5 * b + 2 * c) / 8).to(dtype)})


def test_ties_stay_tied_and_no_batchnorm_means_no_advice(save, run_cli, tmp_path):
    paths = [save(state, f"{n}.pth") for n, state in enumerate(drifting(Language(), 2))]
    assert run_cli("average", *paths, "-o", "out.pth", "--json").codes == []
    got = stock_load(tmp_path / "out.pth")
    assert got["embed.weight"].data_ptr() == got["out.weight"].data_ptr()


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: Net(classes=9), "head was replaced"),
        (lambda: Net().half(), "float16 against float32"),
    ],
)
def test_inputs_that_do_not_match_are_explained(net, save, run_cli, tmp_path, other, words):
    paths = save(net.state_dict()), save(other().state_dict(), "b.pth")
    assert words in run_cli("average", *paths, "-o", "out.pth", expect=2).said
    assert not (tmp_path / "out.pth").exists()


@pytest.mark.parametrize("weights", ["1", "1,2,3", "0,0", "-1,2", "nan,1", "inf,1", "a,b"])
def test_bad_weights_are_refused(net, save, run_cli, weights):
    source = save(net.state_dict())
    assert (
        "--weights"
        in run_cli("average", source, source, "-o", "out.pth", "--weights", weights, expect=2).said
    )


@pytest.mark.filterwarnings("ignore")
def test_quantized_weights_are_not_averaged_in_silence(save, run_cli):
    paths = [
        save({"w": torch.quantize_per_tensor(torch.randn(9), 0.1, 0, torch.qint8)}, f"{n}.pth")
        for n in range(2)
    ]
    assert (
        run_cli("average", *paths, "-o", "out.pth", "--json", expect=2).error == "unsupported-value"
    )


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("output", ["out.pth", "out.safetensors", "out/"])
def test_an_input_that_spoils_the_average_is_refused(save, run_cli, tmp_path, bad, output):
    good = {"a": torch.ones(3), "b": torch.ones(3)}
    paths = save(good).name, save({**good, "b": torch.tensor([1, bad, 1])}, "b.pth").name
    command = "average", *paths, "-o", output, "--json"

    error = run_cli(*command, expect=2).json["error"]

    assert error["code"] == "not-finite" and "b.pth" in error["message"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.pth", "b.pth"]
    assert "not-finite" in run_cli(*command, *pasted(error["hint"], "--allow", 1)).codes
    assert run_cli("average", *paths, "-o", "first.pth", "--weights", "1,0", "--json").codes == []


def test_an_infinity_that_all_inputs_share_is_kept(save, run_cli, tmp_path):
    paths = (save({"w": torch.tensor([n, -torch.inf])}, f"{n}.pth") for n in (0, 2))
    assert run_cli("average", *paths, "-o", "out.pth", "--json").codes == []
    assert stock_load(tmp_path / "out.pth")["w"].tolist() == [1, -torch.inf]


def test_damage_is_not_taken_for_nan(save, refusal):
    weight = torch.tensor([torch.nan, *range(99)])
    flip_a_bit_of(weight, save({"w": weight}, "b.pth"))
    first = save({"w": torch.ones(100)})
    assert refusal("average", first, "b.pth", "-o", "out.pth", "--allow", "not-finite") == "damaged"


def test_inputs_with_no_common_start_bring_a_warning(save, run_cli):
    def codes(states):
        paths = [save(state, f"{n}.pth") for n, state in enumerate(states)]
        return run_cli("average", *paths, "-o", "out.pth", "--force", "--json").codes

    def model():
        return nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 8))

    run = drifting(model(), 6)
    assert codes([run[0], run[5], run[2]]) == []
    assert codes([run[0], model().state_dict(), run[1]]) == ["unrelated-inputs"]
    assert codes([run[0], {**run[1], "2.weight": torch.randn(8, 32)}]) == []


def test_the_command_suggested_for_other_names_makes_the_inputs_match(net, save, run_cli):
    paths = save(Holder(model=net).state_dict()), save(trained(1).state_dict(), "b.pth")
    report = run_cli("average", *paths, "-o", "out.pth", "--json", expect=2).json
    assert [cause["flags"] for cause in report["result"]["causes"]] == [[]]
    run_cli(*shlex.split(report["error"]["hint"].partition(": ckpttool ")[2]))
    run_cli("average", paths[0], "b.fixed.pth", "-o", "out.pth")


def test_a_select_that_suits_only_some_inputs_points_to_fix(net, save, run_cli):
    paths = save({"ema": net.state_dict()}), save(net.state_dict(), "b.pth")
    said = run_cli("average", *paths, "-o", "out.pth", "--select", "ema", expect=2).said
    assert "b.pth has no ema" in said and "ckpttool fix" in said


def pruned(seed, mask_seed):
    model = trained(seed)
    mask = torch.rand(3, 6, generator=torch.Generator().manual_seed(mask_seed)) > 0.5
    prune.custom_from_mask(model.head, "weight", mask)
    model.mask_token = nn.Parameter(torch.randn(3))
    return model.state_dict()


def test_masks_are_kept_if_equal_and_refused_if_not(save, run_cli, refusal, tmp_path):
    a, b = pruned(0, 0), pruned(1, 0)
    run_cli("average", save(a), save(b, "b.pth"), "-o", "out.pth", "--weights", "1,2")
    mean = torch.load(tmp_path / "out.pth", weights_only=True)
    assert torch.equal(mean["head.weight_mask"], a["head.weight_mask"])
    torch.testing.assert_close(mean["mask_token"], (a["mask_token"] + 2 * b["mask_token"]) / 3)
    assert (
        refusal("average", "a.pth", save(pruned(1, 1), "b.pth"), "-o", "no.pth") == "masks-differ"
    )


@pytest.mark.parametrize(
    ("key", "make", "code"),
    [
        ("mask", lambda n: torch.arange(2) == n, "masks-differ"),
        ("g_idx", lambda n: torch.arange(3).roll(n), "masks-differ"),
        ("fc.weight", lambda n: torch.full((2, 2), n, dtype=torch.int8), "unsupported-value"),
        ("fc.qweight", lambda n: torch.full((2, 2), n, dtype=torch.int32), "quantized"),
    ],
)
def test_integers_that_go_with_the_weights_must_be_equal(save, run_cli, refusal, key, make, code):
    paths = [save({"w": torch.ones(2), key: make(n)}, f"{n}.pth") for n in (0, 1)]
    assert refusal("average", *paths, "-o", "out.pth") == code
    run_cli("average", paths[0], paths[0], "-o", "out.pth")


def test_what_has_no_mean_comes_from_the_last_input_with_a_share(save, run_cli, tmp_path):
    states = [{"mask": torch.eye(3)[n], "seen": torch.tensor([n, n])} for n in range(3)]
    paths = [save(state, f"{n}.pth") for n, state in enumerate(states)]
    run_cli("average", *paths, "-o", "out.pth", "--weights", "1,1,0", "--allow", "masks-differ")
    assert_identical(stock_load(tmp_path / "out.pth"), states[1])
