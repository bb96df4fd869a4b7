import shlex

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

from tests.models import Holder, Language, Net, trained
from tests.oracle import assert_identical, stock_load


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
    paths = [save(trained(seed, Language).state_dict(), f"{seed}.pth") for seed in range(2)]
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
def test_an_input_that_spoils_the_average_is_announced(save, run_cli, bad):
    good = {"a": torch.ones(3), "b": torch.ones(3)}
    paths = save(good), save({**good, "b": torch.tensor([1, bad, 1])}, "b.pth")
    (note,) = run_cli("average", *paths, "-o", "out.pth", "--json").json["notes"]
    assert note["code"] == "not-finite" and note["message"].endswith("average of b")
    assert run_cli("average", *paths, "-o", "first.pth", "--weights", "1,0", "--json").codes == []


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


def test_boolean_masks_that_differ_bring_a_warning(save, run_cli):
    paths = (save({"w": torch.ones(2), "mask": torch.arange(2) == n}, f"{n}.pth") for n in (0, 1))
    assert run_cli("average", *paths, "-o", "out.pth", "--json").codes == ["masks-differ"]


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_averaged_spectral_norm_brings_a_warning(save, run_cli, norm):
    paths = (save(norm(nn.Linear(3, 3)).state_dict(), f"{n}.pth") for n in (0, 1))
    assert run_cli("average", *paths, "-o", "out.pth", "--json").codes == ["spectral-norm-stale"]
