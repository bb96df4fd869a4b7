"""Running real processes, and checking that none is left."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

HERE = Path(__file__).parent
PATIENCE = 120  # seconds; only a hang reaches it


def spec(name):
    """The SPEC of a callable in models.py, or with `module:name` in another file of this folder."""
    if name.startswith("tests."):
        return name
    module, _, name = name.rpartition(":")
    return f"{HERE / (module or 'models')}.py:{name}"


@contextlib.contextmanager
def started(*arguments):
    """A Python process that does not outlive the block."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def run_ranks(folder, size, backend):
    with contextlib.ExitStack() as stack:
        commands = [(HERE / "ranks.py", rank, size, folder, backend) for rank in range(size)]
        for process in [stack.enter_context(started(*command)) for command in commands]:
            _, errors = process.communicate(timeout=PATIENCE)
            assert process.returncode == 0, errors
    return [torch.load(folder / f"{rank}.pth", weights_only=True) for rank in range(size)]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def is_running(pid):
    """Zombies don't count: in a container, nobody may be there to collect an orphan."""
    status = Path(f"/proc/{pid}/status")
    with contextlib.suppress(OSError):
        if "State:\tZ" in status.read_text():
            return False
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def assert_all_gone(folder, at_least):
    """Every process that left a `.pid` file in `folder` ends."""
    pids = [int(path.stem) for path in folder.glob("*.pid")]
    assert len(pids) >= at_least
    wait_until(lambda: not any(map(is_running, pids)))


def two_launchers(*arguments, device="cpu"):
    """Run the command as a job of two machines, both on loopback: (status, stdout, stderr) each."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    command = ["-m", "ckpttool", "validate", *arguments, "--device", device, "--json"]
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(started(*launcher, f"--node-rank={node}", *command))
            for node in range(2)
        ]
        outputs = [node.communicate(timeout=PATIENCE) for node in nodes]
    return [(node.returncode, *output) for node, output in zip(nodes, outputs, strict=True)]
