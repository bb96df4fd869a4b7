"""The library leaves its caller's process as it was, and works at any moment of its life."""

import gc
import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import ckpttool
from ckpttool._base.notes import ignoring_warnings
from ckpttool._io.opening import open_path


def python(code, *arguments):
    command = [sys.executable, "-c", f"if True:\n{code}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


@pytest.fixture
def shards(save, run_cli, tmp_path):
    source = save({f"{n}.weight": torch.full((200, 200), float(n)) for n in range(100)})
    run_cli("convert", source, "shards", "--max-shard-size", "170KB")
    return tmp_path / "shards"


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits")
def test_more_shards_than_descriptors_load_within_the_limit(shards):
    code = """
        import resource, sys, ckpttool, torch
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 4000))
        state = ckpttool.load(sys.argv[1])
        assert [tensor.mean().item() for tensor in state.values()] == list(range(100))
        assert ckpttool.diff(sys.argv[1], sys.argv[1]).ok
        print(resource.getrlimit(resource.RLIMIT_NOFILE))
    """
    assert python(code, shards) == "(40, 4000)\n"


@pytest.mark.parametrize("change", ["replaced", "removed", "left behind by chdir"])
def test_a_shard_is_opened_again_only_if_it_is_the_same_file(shards, change):
    first = min(shards.glob("model-*"))
    with open_path("shards") as checkpoint:
        storage = checkpoint.root["0.weight"].storage
        if change == "left behind by chdir":
            os.chdir(shards)
            assert storage.read_all() == bytes(storage.nbytes)
            return
        data = first.read_bytes()
        first.rename(shards / "old")
        if change == "replaced":
            first.write_bytes(data)
        with pytest.raises(ckpttool.CheckpointError) as caught:
            storage.read_all()
    assert caught.value.code == "input-changed"


def test_it_loads_in_an_exit_hook_and_in_a_thread_that_outlives_the_main_one(save):
    code = """
        import atexit, sys, threading, ckpttool, torch
        def load():
            print(ckpttool.load(sys.argv[1])["w"].sum().item())
        atexit.register(load)
        if sys.version_info[:2] != (3, 12):  # its first releases let no such thread run on
            threading.Thread(target=lambda: (threading.main_thread().join(), load())).start()
    """
    assert set(python(code, save({"w": torch.ones(1 << 21)})).split()) == {"2097152.0"}


def test_the_collector_is_never_switched_off(net, save, monkeypatch):
    monkeypatch.setattr(gc, "disable", lambda: pytest.fail("it was switched off"))
    assert ckpttool.load_into(net, save(net.state_dict())).ok


def test_threads_leave_the_warning_filters_as_they_were():
    def build():
        return nn.Sequential(*(parametrizations.weight_norm(nn.Linear(4, 4)) for _ in range(10)))

    state, before, results = build().state_dict(), list(warnings.filters), []

    def work(model):
        results.extend(ckpttool.diff(state, model).ok for _ in range(5))

    threads = [threading.Thread(target=work, args=[build()]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert warnings.filters == before and results == [True] * 20


def test_only_the_quiet_threads_own_warnings_are_ignored():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with ignoring_warnings():
            warnings.warn("ours", stacklevel=1)
            other = threading.Thread(target=warnings.warn, args=["theirs"])
            other.start()
            other.join()
    assert [str(warning.message) for warning in caught] == ["theirs"]
