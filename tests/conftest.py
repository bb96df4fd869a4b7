import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from ckpttool._cli.main import run

ROOT = Path(__file__).parents[1]

# Child processes must find the package and the tests' models, installed or not.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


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
def run_process(tmp_path):
    """Like `run_cli`, in a process of its own."""

    def invoke(*arguments, expect=0, **options):
        command = [sys.executable, "-m", "ckpttool", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=300, **options
        )
        return _checked(Result(done.returncode, done.stdout, done.stderr), expect)

    return invoke
