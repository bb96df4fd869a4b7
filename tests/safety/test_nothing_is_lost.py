"""Real processes, for every command that writes."""

import errno
import json
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import time

import pytest
import torch

import ckpttool
from tests.models import Holder
from tests.oracle import assert_identical

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")

MODULE = "tests.safety.test_nothing_is_lost"
COMMANDS = {
    "fix": ["fix", "in.pth", "-o", "{}"],
    "keep-container": ["fix", "in.pth", "--keep-container", "-o", "{}"],
    "convert": ["convert", "in.pth", "{}"],
    "shards": ["convert", "in.pth", "{}", "--max-shard-size", "3MB"],
    "average": ["average", "in.pth", "in.pth", "-o", "{}"],
    "update-bn": [
        "validate",
        "in.pth",
        "--model",
        f"{MODULE}:Bulky",
        "--data",
        f"{MODULE}:batches",
        "--device",
        "cpu",
        "--update-bn",
        "-o",
        "{}",
    ],
}

# The real command line, held for a moment in the middle of writing, which it announces.
PAUSING = """
import select, sys
from ckpttool._cli.main import main
from ckpttool._io.atomic import Sink

def write(self, data, real=Sink.write, state={"paused": False}):
    if self.position > 1 << 19 and not state["paused"]:
        state["paused"] = True
        print("writing", file=sys.stderr, flush=True)
        while not select.select([sys.stdin], [], [], 0.02)[0]:
            pass  # a read would sleep through a signal that another thread took
    real(self, data)

Sink.write = write
main()
"""


class Bulky(Holder):
    def __init__(self):
        super().__init__(norm=torch.nn.BatchNorm1d(2))
        for number in range(10):
            self.register_buffer(f"w{number}", torch.rand(1 << 19))

    def forward(self, x):
        return self.norm(x)


def batches():
    return [torch.arange(8.0).view(4, 2)]


class Work:
    def __init__(self, folder, name):
        self.folder, self.name = folder, name
        self.out = folder / ("out.safetensors" if name == "convert" else "out")
        self.state = Bulky().state_dict()
        torch.save(self.state, folder / "in.pth")
        self.original = (folder / "in.pth").read_bytes()

    def arguments(self, out=None):
        return [word.format(out or self.out.name) for word in COMMANDS[self.name]]

    def start(self, *flags):
        """A process that is in the middle of writing, until it is sent a line."""
        command = [sys.executable, "-c", PAUSING, *self.arguments(), *flags]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(command, cwd=self.folder, text=True, **pipes)
        assert "writing\n" in iter(process.stderr.readline, "")
        return process

    def assert_whole(self):
        assert torch.equal(ckpttool.load(self.out)["w9"], self.state["w9"])

    def assert_untouched(self, *others):
        assert (self.folder / "in.pth").read_bytes() == self.original
        assert {path.name for path in self.folder.iterdir()} == {"in.pth", *others}


@pytest.fixture(params=COMMANDS)
def work(request, tmp_path):
    return Work(tmp_path, request.param)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing_behind(work, number):
    process = work.start("--json")
    process.send_signal(number)
    assert process.wait(timeout=60) == 130
    printed, errors = process.communicate()
    assert json.loads(printed)["error"]["code"] == "interrupted" and "Traceback" not in errors
    work.assert_untouched()


@pytest.mark.filterwarnings("ignore")
def test_kill_at_random_moments_leaves_the_old_or_the_whole_new(work, run_cli):
    old, rng = {"old": torch.ones(2)}, random.Random(work.name)
    torch.save(old, work.folder / "old.pth")
    for delay in [
        None,
        *(rng.uniform(0, 0.06) for _ in range(1 if work.name == "update-bn" else 4)),
    ]:
        run_cli(
            "convert",
            "old.pth",
            work.out,
            "--force",
            *(["--max-shard-size", "1GB"] * (work.name == "shards")),
        )
        process = work.start("--force")
        if delay is not None:
            print(file=process.stdin, flush=True)
            time.sleep(delay)
        process.kill()
        process.communicate()
        if delay is None or "old" in ckpttool.load(work.out):
            assert_identical(ckpttool.load(work.out), old)
        else:
            work.assert_whole()
    assert (work.folder / "in.pth").read_bytes() == work.original


def test_a_write_that_fails_midway_leaves_nothing_behind(work, run_process):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    assert (
        run_process(*work.arguments(), "--json", expect=2, preexec_fn=limit).json["error"]["code"]
        == "disk-full"
    )
    work.assert_untouched()


@pytest.mark.parametrize(("options", "code"), [("size=1m", "disk-full"), ("ro", "unwritable")])
def test_a_full_or_read_only_disk(work, options, code):
    isolated = ["unshare", "--mount", "--map-root-user"]
    (work.folder / "disk").mkdir()
    mount = f"mount -t tmpfs -o {options} none disk"
    if (
        not shutil.which("unshare")
        or subprocess.run([*isolated, "sh", "-c", mount], cwd=work.folder).returncode
    ):
        pytest.skip("cannot mount a small disk here")
    script = f'{mount}; "$@"; echo "exit $? left [$(ls -A disk)]"'
    command = [sys.executable, "-m", "ckpttool", *work.arguments(f"disk/{work.out.name}"), "--json"]
    done = subprocess.run(
        [*isolated, "sh", "-c", script, "sh", *command],
        cwd=work.folder,
        capture_output=True,
        text=True,
    )
    assert f'"code": "{code}"' in done.stdout and done.stdout.endswith("exit 2 left []\n")
    work.assert_untouched("disk")


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_input_is_refused_as_output_under_any_name(work, run_cli, link):
    if link:
        link(work.folder / "in.pth", work.out)
    run_cli(*work.arguments(None if link else "./in.pth"), "--force", expect=2)
    work.assert_untouched(*([work.out.name] if link else []))


def test_a_shard_of_the_input_is_refused_as_output(net, save, run_cli, tmp_path):
    run_cli("convert", save(net.state_dict()), "model", "--max-shard-size", "300B")
    before = {path: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    for arguments in (
        [next(tmp_path.glob("model/*.safetensors"))],
        ["model", "--max-shard-size", "1GB"],
    ):
        assert (
            run_cli("convert", "model", *arguments, "--force", "--json", expect=2).error
            == "output-is-input"
        )
    assert {path: path.read_bytes() for path in (tmp_path / "model").iterdir()} == before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("flags", "codes"), [((), [0, 2]), (("--force",), [0, 0])])
def test_two_runs_that_race_leave_one_whole_output(work, flags, codes):
    processes = [work.start(*flags) for _ in range(2)]
    for process in processes:
        print(file=process.stdin, flush=True)
    for process in processes:
        process.communicate(timeout=120)
    assert sorted(process.returncode for process in processes) == codes
    work.assert_whole()
    work.assert_untouched(work.out.name)
    assert not list(work.folder.rglob("*.partial"))


def test_permissions_follow_the_umask(work, run_cli):
    previous = os.umask(0o027)
    try:
        run_cli(*work.arguments())
    finally:
        os.umask(previous)
    for path in (work.out, *work.out.glob("*")):
        assert path.stat().st_mode & 0o777 == (0o750 if path.is_dir() else 0o640)


@pytest.mark.parametrize("change", ["shrinks", "is rewritten"])
def test_an_input_that_changes_midway_is_an_error(work, change):
    process = work.start("--json")
    if change == "shrinks":
        os.truncate(work.folder / "in.pth", 1 << 20)
    else:
        torch.save(Bulky().state_dict(), work.folder / "in.pth")
    printed = process.communicate("\n", timeout=120)[0]
    assert process.returncode == 2 and json.loads(printed)["error"]["code"] == "input-changed"
    assert [path.name for path in work.folder.iterdir()] == ["in.pth"]


def test_data_is_synced_before_it_takes_its_name_and_the_folder_after(work, run_cli, monkeypatch):
    events, real = [], os.fsync

    def fsync(descriptor):
        status = os.fstat(descriptor)
        events.append((stat.S_ISDIR(status.st_mode), status.st_ino, work.out.exists()))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    run_cli(*work.arguments())
    for file in [work.out] if work.out.is_file() else work.out.iterdir():
        assert (False, file.stat().st_ino, False) in events
    assert events[-1] == (True, work.folder.stat().st_ino, True)


@pytest.mark.parametrize(
    ("number", "code"), [(errno.EINVAL, 0), (errno.ENOTSUP, 0), (errno.EIO, 2)]
)
def test_only_a_sync_that_fails_loses_the_output(work, run_cli, monkeypatch, number, code):
    def fsync(descriptor):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    run_cli(*work.arguments(), expect=code)
    work.assert_untouched() if code else work.assert_whole()


def test_safetensors_is_written_with_less_address_space_than_its_size(save, run_process, tmp_path):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (300 << 20, 300 << 20))

    save({"w": torch.zeros(80 << 20)})
    run_process("convert", "a.pth", "out.safetensors", preexec_fn=limit)
    run_process("diff", "a.pth", "out.safetensors")


@pytest.mark.skipif(
    not os.path.isdir("/proc/self"), reason="needs a folder that even root cannot write"
)
def test_an_unwritable_folder_is_found_before_any_work(net, save, refusal):
    source = save(net.state_dict())
    assert refusal("fix", source, "--dry-run", "-o", "/proc/out.pth") == "unwritable"
    assert refusal("convert", source, "/proc/out", "--max-shard-size", "1GB") == "unwritable"
    never_imported = "--model", "absent:Net", "--data", "absent:data"
    assert (
        refusal("validate", source, *never_imported, "--update-bn", "-o", "/proc/o") == "unwritable"
    )


# The real command line, which signals itself as its output is about to take its place.
SIGNALLING = """
import os, signal
from ckpttool._cli.main import main

def replace(source, target, real=os.replace):
    os.kill(os.getpid(), signal.SIGTERM)
    real(source, target)

os.replace = replace
main()
"""


@pytest.mark.parametrize("name", ["fix", "shards"])
def test_a_late_signal_lets_the_run_finish(tmp_path, run_cli, name):
    work = Work(tmp_path, name)
    run_cli(*work.arguments())
    names = sorted(tmp_path.rglob("*"))
    work.state = Bulky().state_dict()
    torch.save(work.state, tmp_path / "in.pth")

    command = [sys.executable, "-c", SIGNALLING, *work.arguments(), "--force"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0
    assert sorted(tmp_path.rglob("*")) == names
    work.assert_whole()
