"""What only a real GPU can show."""

import copy

import pytest
import torch
from torch.optim import swa_utils
from torch.testing import assert_close

import ckpttool
from tests.validate import models
from tests.validate.running import run_ranks

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

TF32 = {"rtol": 5e-3, "atol": 5e-3}  # convolutions on the GPU keep ten bits of mantissa


@pytest.mark.parametrize("device", ["cuda:0", "cuda:0,cuda:0", "cpu,cuda:0", "all", "auto"])
def test_gpus_agree_with_the_cpu_and_give_torchs_statistics(saved, validate, device):
    flags = ("--update-bn", "--bn-method", "torch", "--memory", "--data-parallel")
    found = validate(saved.path, *flags, data="uneven", device=device)

    on_gpus = [c for c in found.all_checks if c["name"] == "agreement" and c["device"] != "cpu"]
    assert on_gpus[0]["status"] == "passed"
    assert found.devices[-1]["name"] and found.devices[-1]["peak_bytes"] > 0
    swa_utils.update_bn(models.uneven(), saved.net)
    assert_close(torch.load(saved.out, weights_only=True), saved.net.state_dict(), **TF32)


def test_gpus_flag_takes_a_card(saved, validate):
    (use,) = validate(saved.path, "--gpus", "1", device=None).devices
    assert use["name"] == torch.cuda.get_device_name(use["device"])


def test_layer_that_differs_on_the_gpu_is_named(saved, validate):
    torch.save(models.differs_on_gpu().state_dict(), saved.path)
    options = {"model": "differs_on_gpu", "device": "cuda:0", "exit_code": 1}
    check = validate(saved.path, "--input-shape", "4,6", **options).checks["agreement"]
    assert (check["status"], check["layer"]) == ("failed", "1")


def test_full_card_ends_the_run(saved, validate, tmp_path):
    flags = ("--model-arg", "trouble=memory", "--model-arg", f"folder={tmp_path}", "--update-bn")
    flags += ("--data-arg", f"folder={tmp_path}")
    options = {"model": "Troubled", "data": "endless", "device": "cuda:0,cuda:0", "exit_code": 2}
    assert validate(saved.path, *flags, **options).error["code"] == "out-of-memory"
    assert not saved.out.exists()


def test_library_matches_torch_and_never_waits_for_the_gpu_between_batches():
    ours = models.Net().cuda()
    theirs = copy.deepcopy(ours)
    batches = [batch.cuda() for batch in models.uneven((3,) * 70)]

    def watched():
        yield batches[0]  # the first call may set up cuDNN
        torch.cuda.set_sync_debug_mode("error")
        yield from batches[1:]
        torch.cuda.set_sync_debug_mode("default")

    try:
        ckpttool.update_bn(watched(), ours, method="torch")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    swa_utils.update_bn(batches, theirs)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-5)


def test_library_pools_over_nccl(tmp_path):
    ranks = run_ranks(tmp_path, min(torch.cuda.device_count(), 2), "nccl")
    torch.manual_seed(0)
    net = models.Net()
    swa_utils.update_bn(models.uneven(), net)
    for rank in ranks:
        for case in ("torch", "synced"):
            assert rank[case]["error"] is None
            assert_close(rank[case]["state"], net.state_dict(), **TF32)
