"""Several real worker processes over gloo, started by the command or by torchrun."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch.optim import swa_utils
from torch.testing import assert_close

from ckpttool import CheckpointError
from ckpttool._base.progress import Progress
from ckpttool._base.spec import Spec
from ckpttool._run.inputs import sharding
from ckpttool._run.job import CPU, Job, Membership
from ckpttool._run.workers import group
from ckpttool._run.workers.launch import run_workers
from tests.validate import models, probes
from tests.validate.running import (
    PATIENCE,
    assert_all_gone,
    spec,
    started,
    two_launchers,
    wait_until,
)


def load(path):
    return torch.load(path, weights_only=True)


def test_uneven_and_empty_shards_match_torch_and_prints_stay_off_stdout(saved):
    flags = ["--model", spec("Chatty"), "--model-arg", "norm=sync", "--data", spec("uneven")]
    flags += ["--data-arg", "sizes=(9,2,4)", "--device", "cpu,cpu,cpu,cpu", "--bn-method", "torch"]
    with started("-m", "ckpttool", "validate", saved.path, *flags, "--update-bn", "--json") as run:
        printed, errors = run.communicate(timeout=PATIENCE)

    assert run.returncode == 0, errors
    assert [use["batches"] for use in json.loads(printed)["result"]["devices"]] == [1, 1, 1, 0]
    assert "said by print" in errors and "said by the C library" in errors
    assert "said at exit" in errors
    swa_utils.update_bn(models.uneven((9, 2, 4)), saved.net)
    assert_close(load(saved.out), saved.net.state_dict(), rtol=1e-5, atol=1e-5)


def test_seed_fixes_the_result_for_any_number_of_workers(saved, validate, tmp_path):
    def run(*flags, device="cpu"):
        flags += ("--update-bn", "--force", "--bn-method", "torch", "--model-arg", "dropout=0.5")
        found = validate(saved.path, *flags, data="augmented", device=device)
        return load(saved.out), found.predictions

    alone, predictions = run("--seed", "5")
    logged = ("--data-arg", f"log={tmp_path}", "--data-arg", "loader_workers=1")
    together, shared_predictions = run("--seed", "5", *logged, device="cpu,cpu")

    assert_close(together, alone, rtol=1e-6, atol=1e-6)
    assert shared_predictions == predictions
    assert not torch.allclose(
        run("--seed", "6")[0]["first.running_var"], alone["first.running_var"]
    )
    reads = [list(map(int, log.read_text().split())) for log in tmp_path.glob("*.read")]
    assert sorted(map(len, reads)) == [7, 11]  # each worker read its own batches, and only once
    assert sorted(reads[0] + reads[1]) == list(range(18))


def test_workers_that_shuffle_differently_are_refused(saved, validate):
    found = validate(saved.path, data="differs_by_process", device="cpu,cpu", exit_code=2)
    assert "same sequence" in found.error["message"]


def troubled(saved, trouble):
    """Flags for a run that would never end by itself."""
    folder = saved.path.parent
    flags = ["--model-arg", f"trouble={trouble}", "--model-arg", f"folder={folder}", "--update-bn"]
    return [*flags, "--data-arg", f"folder={folder}", "--data-arg", "loader_workers=1"]


def assert_no_output(saved):
    left = {
        path.name for path in saved.path.parent.iterdir() if path.suffix not in (".pid", ".busy")
    }
    assert left == {saved.path.name}


@pytest.mark.parametrize(
    ("trouble", "code", "text"),
    [
        ("raise", "batch-failed", "batch 3: ValueError: five is too many"),
        ("kill", "worker-failed", "worker 1 (cpu) was killed by SIGKILL"),
        ("memory", "out-of-memory", "cpu ran out of memory"),
    ],
)
def test_one_workers_end_ends_the_run_with_its_cause(saved, validate, trouble, code, text):
    options = {"model": "Troubled", "data": "endless", "device": "cpu,cpu", "exit_code": 2}
    error = validate(saved.path, *troubled(saved, trouble), **options).error
    assert error["code"] == code and text in error["message"]
    assert_all_gone(saved.path.parent, at_least=4)
    assert_no_output(saved)


def test_a_batch_that_fails_in_a_lone_worker_ends_the_run_too(saved, validate):
    flags = ["--model-arg", "trouble=raise", "--model-arg", f"folder={saved.path.parent}"]
    flags += ["--data-arg", "sizes=(7,7,5)", "--update-bn"]
    error = validate(saved.path, *flags, model="Troubled", data="uneven", exit_code=2).error
    assert error["code"] == "batch-failed"
    assert_no_output(saved)


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_stopping_the_command_leaves_no_worker(saved, sent, status):
    flags = ["--model", spec("Troubled"), "--data", spec("endless"), "--device", "cpu,cpu"]
    with started("-m", "ckpttool", "validate", saved.path, *flags, *troubled(saved, "no")) as run:
        wait_until(lambda: len(list(saved.path.parent.glob("*.busy"))) == 2 or run.poll())
        run.send_signal(sent)
        _, errors = run.communicate(timeout=PATIENCE)
    assert run.returncode == status and "Traceback" not in errors, errors
    assert_all_gone(saved.path.parent, at_least=4)
    assert_no_output(saved)


def test_worker_that_is_stopped_while_writing_cleans_up(tmp_path):
    class Impatient(Progress):
        def start(self, *stage):
            assert (tmp_path / "half").exists()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_workers(partial(probes.half_write, tmp_path / "half"), [CPU], Impatient())
    assert not (tmp_path / "half").exists()


@pytest.mark.parametrize("data", ["uneven", "split_by_rank"])
def test_under_torchrun_rank_0_reports_and_writes(saved, data):
    flags = ["--model", spec("Net"), "--data", spec(data), "--update-bn", "--bn-method=torch"]
    first, second = two_launchers(saved.path, *flags)

    assert (first[0], second[0], second[1]) == (0, 0, ""), first[2] + second[2]
    assert [use["batches"] for use in json.loads(first[1])["result"]["devices"]] == [3, 2]
    swa_utils.update_bn(models.uneven(), saved.net)
    assert_close(load(saved.out), saved.net.state_dict(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("trouble", "cause"), [("raise", "five is too many"), ("kill", "lost contact")]
)
def test_under_torchrun_rank_0_reports_another_machines_end(saved, trouble, cause):
    flags = ["--model", spec("Troubled"), "--data", spec("endless"), *troubled(saved, trouble)]
    first, second = two_launchers(saved.path, *flags)

    assert first[0] and second[0] and second[1] == ""
    assert cause in json.loads(first[1])["error"]["message"]
    assert_all_gone(saved.path.parent, at_least=4)
    assert_no_output(saved)


def test_workers_start_where_network_interfaces_cannot_be_listed(saved, validate, monkeypatch):
    def refuse():
        raise OSError("not in this sandbox")

    monkeypatch.setattr(socket, "if_nameindex", refuse)
    found = validate(saved.path, data="uneven", device="cpu,cpu")
    assert [use["batches"] for use in found.devices] == [3, 2]


def test_a_rank_of_a_training_job_shows_the_data_one_process(saved, validate, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert validate(saved.path, data="split_by_rank").batchnorm["batches"] == 5


def test_workers_that_cannot_connect_give_up_soon(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(group, "_CONNECTING", timedelta(seconds=0.2))
    monkeypatch.setattr(group.dist, "ProcessGroupGloo", lambda *_: released.wait())
    with ThreadPoolExecutor(2) as pool:
        joins = [
            pool.submit(group.join, Membership(rank, 2, str(tmp_path / "store"))) for rank in (0, 1)
        ]
        errors = [join.exception(timeout=PATIENCE) for join in joins]
    released.set()
    assert [(type(error), error.code) for error in errors] == [(CheckpointError, "worker-lost")] * 2


def test_a_connected_team_outwaits_the_connection_timeout_and_shares_large_values(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(group, "_CONNECTING", timedelta(seconds=2))
    monkeypatch.setattr(group, "_LARGEST_VALUE", 100)

    def work(rank):
        joined = group.join(Membership(rank, 2, str(tmp_path / "store")))
        threading.Event().wait(3 * rank)
        return joined.gather(bytes([rank]) * 1000)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (0, 1))) == [[bytes(1000), b"\1" * 1000]] * 2


def test_a_rebuilt_loader_still_pins_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    data = Spec("data", spec("pinned"))
    shard = sharding.Shard(Job(model=data), data, 0, 1)
    assert shard._fetched(shard._source).pin_memory


@pytest.mark.parametrize("forward", [False, True])
def test_spawned_loader_workers_find_files_that_share_a_name(save, run_process, tmp_path, forward):
    sources = {
        "model": "def Net(): return torch.nn.BatchNorm1d(2)\ndef call(model, x): return model(x)",
        "data": "class Rows(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 4\n"
        "    def __getitem__(self, index): return torch.full((2,), float(index))\n"
        "def rows(): return torch.utils.data.DataLoader(\n"
        "    Rows(), 4, num_workers=1, multiprocessing_context='spawn')",
    }
    for folder, source in sources.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "main.py").write_text(f"import torch\n{source}\n")
    flags = ["--model", "model/main.py:Net", "--data", "data/main.py:rows", "--device", "cpu"]
    flags += ["--forward", "model/main.py:call"] * forward  # which is imported before the data
    run_process("validate", save(torch.nn.BatchNorm1d(2).state_dict()), *flags, "--update-bn")
    assert load(tmp_path / "a.bn.pth")["running_mean"].tolist() == [1.5, 1.5]
