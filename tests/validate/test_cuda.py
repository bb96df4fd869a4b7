"""What only a real GPU can show."""

import copy

import pytest
import torch
from torch.optim import swa_utils
from torch.testing import assert_close

import ckpttool
from ckpttool._run.workers import devices
from tests.validate import models
from tests.validate.running import run_ranks, spec, two_launchers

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


def test_real_nvml_gives_each_cards_free_memory():
    gpus = devices.survey().gpus
    assert [gpu.name for gpu in gpus] == list(map(torch.cuda.get_device_name, range(len(gpus))))
    assert len(gpus) == torch.cuda.device_count()
    for index, free in enumerate(devices.free_memory(gpus).values()):
        assert 0 < free <= 1.1 * torch.cuda.get_device_properties(index).total_memory


def test_the_real_data_parallel_saves_loads_and_is_updated(real_data_parallel, saved):
    model = real_data_parallel(copy.deepcopy(saved.net).cuda())
    ckpttool.update_bn(models.uneven(), model)
    ckpttool.update_bn(models.uneven(), saved.net)
    torch.save(model.state_dict(), saved.path)
    assert_close(ckpttool.load(saved.path), saved.net.state_dict(), **TF32)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_models(saved, validate, dtype):
    flags = "--model-arg", f"name={dtype}", "--data-arg", f"name={dtype}", "--update-bn"
    found = validate(saved.path, *flags, model="in_dtype", data="uneven_in_dtype", device="cuda:0")
    assert found.checks["agreement"]["status"] == "passed"
    ckpttool.update_bn(models.uneven(), saved.net)
    written = torch.load(saved.out, weights_only=True)
    assert_close(written, saved.net.state_dict(), rtol=5e-2, atol=5e-2)


@pytest.mark.parametrize(("model", "error"), [("Autocast", 5e-2), ("channels_last", 5e-3)])
def test_autocast_and_channels_last(saved, validate, model, error):
    found = validate(saved.path, "--update-bn", model=model, data="uneven", device="cuda:0")
    assert found.checks["agreement"]["status"] == "passed"
    ckpttool.update_bn(models.uneven(), saved.net)
    written = torch.load(saved.out, weights_only=True)
    assert_close(written, saved.net.state_dict(), rtol=error, atol=error)


def test_loader_workers_and_pinned_memory(saved, validate):
    flags = "--data-arg", "loader_workers=2", "--update-bn"
    validate(saved.path, *flags, data="pinned", device="cuda:0,cuda:0")
    ckpttool.update_bn(models.pinned(), saved.net)
    assert_close(torch.load(saved.out, weights_only=True), saved.net.state_dict(), **TF32)


def test_under_torchrun(saved):
    flags = "--model", spec("Net"), "--data", spec("uneven"), "--update-bn"
    first, second = two_launchers(saved.path, *flags, device="cuda:0")
    assert (first[0], second[0]) == (0, 0), first[2] + second[2]
    ckpttool.update_bn(models.uneven(), saved.net)
    assert_close(torch.load(saved.out, weights_only=True), saved.net.state_dict(), **TF32)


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
        for case in ("torch", "synced", "sharded"):
            assert rank[case]["error"] is None
            assert_close(rank[case]["state"], net.state_dict(), **TF32)


def test_a_near_tie_that_flips_fails_no_sound_model(validate, save):
    path, shape = save(models.Chooser().state_dict()), ("--input-shape", "2,300,8")
    found = validate(path, *shape, model="chooser_in_16_bits", device="cuda:0")
    assert found.checks["agreement"]["status"] == "passed"


def test_cudnn_hides_no_weight_of_an_rnn():
    from tests.port.test_port import Memory, assert_equivalent, sequences

    old, new = Memory(False).cuda(), Memory(True).cuda()
    ckpttool.port(old, new, sequences())
    assert_equivalent(new.cpu(), old.cpu(), sequences())


def test_what_is_built_on_the_gpu_is_seeded(run_cli, save):
    path = save(models.built_on_the_gpu().state_dict())
    flags = "--model", spec("built_on_the_gpu"), "--input-shape", "4,6", "--exclude", "1.*"
    run_cli("compare", path, path, *flags, "--device", "cuda:0")


def out_of_range():
    return [{"words": torch.full((2, 3), 99), "kinds": torch.zeros(2, 3, dtype=torch.long)}]


def test_a_real_assert_ends_the_run(validate, save):
    options = {"model": "Tables", "data": "test_cuda:out_of_range", "device": "cuda:0"}
    found = validate(save(models.Tables().state_dict()), **options, exit_code=2)
    assert found.error["code"] == "device-failed"
