import importlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from ckpttool._cli.commands import run

pytest_plugins = ["tests.code_coverage"]

ROOT = Path(__file__).parents[1]

# Child processes must find the package and the tests' models, installed or not.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
# A background job ignores Ctrl-C, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@dataclass
class Result:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def said(self):
        """The output with line wrapping undone."""
        return " ".join(self.output.split())

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def error(self):
        return self.json["error"]["code"]

    @property
    def codes(self):
        return [note["code"] for note in self.json["notes"]]


def _checked(result, expect):
    assert "Traceback" not in result.output and "internal error" not in result.output, result.output
    assert expect is None or result.exit_code == expect, result.output
    return result


@pytest.fixture
def run_cli(capfd, tmp_path, monkeypatch):
    """Run the command line in this process, from `tmp_path`, and insist on its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def invoke(*arguments, expect=0):
        capfd.readouterr()
        code = run([str(argument) for argument in arguments])
        return _checked(Result(code, *capfd.readouterr()), expect)

    return invoke


@pytest.fixture
def refusal(run_cli):
    """Run a command that cannot run, and return the code of its error."""
    return lambda *arguments: run_cli(*arguments, "--json", expect=2).error


@pytest.fixture(autouse=True, scope="session")
def data_parallel_sees_no_gpu():
    """With exactly one GPU, `nn.DataParallel(net)` moves `net` there, and with more it needs that.

    So the tests get the wrapper of a machine without any, unless they ask for the real one.
    """
    module = importlib.import_module("torch.nn.parallel.data_parallel")
    real = module._get_available_device_type
    module._get_available_device_type = lambda: None
    yield module, real
    module._get_available_device_type = real


@pytest.fixture
def real_data_parallel(data_parallel_sees_no_gpu, monkeypatch):
    module, real = data_parallel_sees_no_gpu
    monkeypatch.setattr(module, "_get_available_device_type", real)
    return module.DataParallel


@pytest.fixture
def run_process(tmp_path):
    """Like `run_cli`, in a process of its own."""

    def invoke(*arguments, expect=0, **options):
        command = [sys.executable, "-m", "ckpttool", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=300, **options
        )
        return _checked(Result(done.returncode, done.stdout, done.stderr), expect)

    return invoke


@pytest.fixture
def net():
    from tests.models import trained

    return trained()


@pytest.fixture
def save(tmp_path):
    """`torch.save` into the test's folder; returns the path."""
    import torch

    def write(value, name="a.pth", **options):
        torch.save(value, tmp_path / name, **options)
        return tmp_path / name

    return write


@pytest.fixture
def fixed(run_cli, tmp_path):
    """Run `fix`, and open its output with stock torch."""
    from tests.oracle import stock_load

    def fix(path, *flags):
        run_cli("fix", path, "-o", "fixed.pth", "--force", *flags)
        return stock_load(tmp_path / "fixed.pth")

    return fix


@pytest.fixture
def process_group(tmp_path):
    """One gloo rank, which is enough for the real DDP and FSDP wrappers."""
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    from tests.samples import write_all

    return write_all(tmp_path_factory.mktemp("samples"))
