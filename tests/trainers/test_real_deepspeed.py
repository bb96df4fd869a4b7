"""Folders that DeepSpeed itself saved, against its live model. Run with `-m deepspeed`."""

import shutil
import socket

import pytest
import torch

import ckpttool
from tests.oracle import assert_identical, stock_load
from tests.trainers import zero_files
from tests.trainers.deepspeed_job import RUNS
from tests.trainers.models import TOKENS, built, run_ranks

pytestmark = pytest.mark.deepspeed


@pytest.fixture(scope="module", params=[2, 3])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    run_ranks("tests.trainers.deepspeed_job", request.param, folder, port)
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_the_result_is_the_live_model(saved, name, fixed):
    live, ours, theirs = stock_load(saved / f"{name}.pth"), built(1), built(2)
    assert_identical(state := fixed(saved / name), live)
    ours.load_state_dict(state)
    theirs.load_state_dict(live)
    assert torch.equal(ours(TOKENS), theirs(TOKENS))
    assert not torch.equal(ours(TOKENS), built()(TOKENS))


@pytest.mark.parametrize("name", list(RUNS)[1:])
def test_each_file_is_missed_and_is_told_from_another_steps(saved, name, tmp_path):
    folder = shutil.copytree(saved / name / "global_step2", tmp_path / "step")
    for path in sorted(folder.iterdir()):
        own = path.read_bytes()
        shutil.copy(saved / name / "global_step1" / path.name, path)
        with pytest.raises(ckpttool.CheckpointError, match=path.name) as caught:
            ckpttool.load(folder)
        assert caught.value.code == "wrong-shard"
        path.unlink()
        with pytest.raises(ckpttool.CheckpointError) as caught:
            ckpttool.load(folder)
        assert caught.value.code == "missing-shard"
        path.write_bytes(own)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_default_tests_write_the_same_flat_buffers(saved, stage, tmp_path):
    real, model = sorted(saved.glob(f"stage{stage}/global_step2/*optim*")), built()
    model.load_state_dict(stock_load(saved / f"stage{stage}.pth"))
    tag = zero_files.write(model, tmp_path, stage, len(real))
    field = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    for path in real:
        ours, theirs = (
            torch.load(one, weights_only=False)["optimizer_state_dict"][field]
            for one in (tag / path.name, path)
        )
        assert len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
