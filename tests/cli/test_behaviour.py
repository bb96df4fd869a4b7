import os
import struct
import subprocess
import sys

import pytest
import torch

from ckpttool._cli.manual import COMMANDS
from tests.oracle import assert_identical, stock_load

posix = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX terminal or pipe")


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("swa.pth", "swa.fixed.pth"),
        ("v1.2.pth.tar", "v1.2.fixed.pth.tar"),
        ("weights", "weights.fixed"),
    ],
)
def test_the_default_output_is_beside_the_input(net, save, run_cli, tmp_path, name, output):
    (tmp_path / "runs").mkdir()
    assert "is clean" in run_cli("fix", save(net.state_dict(), f"runs/{name}")).said
    assert_identical(stock_load(tmp_path / "runs" / output), net.state_dict())


def test_dry_run_writes_nothing_and_replacing_needs_force(net, save, run_cli, tmp_path):
    source, output = save(net.state_dict()), tmp_path / "a.fixed.pth"
    assert "would write" in run_cli("fix", source, "--dry-run").said and not output.exists()
    output.write_text("old")
    assert "--force" in run_cli("fix", source, expect=2).said and output.read_text() == "old"
    assert run_cli("fix", source, "--force", "--quiet").output == ""
    assert_identical(stock_load(output), net.state_dict())


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_and_fits_a_terminal(run_cli, command):
    text = run_cli(command, "-h").stdout
    assert f"  ckpttool {command} " in text and max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    "arguments",
    [
        ["fix"],
        ["fix", "a", "--nope"],
        ["nope"],
        ["diff", "a"],
        ["diff", "a", "b", "--model", "m:f"],
        ["diff", "a", "b", "--rtol", "-1"],
    ],
)
def test_usage_errors_are_json_too(run_cli, arguments):
    result = run_cli(*arguments, "--json", expect=2)
    assert result.json["error"]["code"] == "usage" and result.json["ok"] is False


def test_non_finite_numbers_are_strings(save, run_cli):
    paths = save({"w": torch.tensor([torch.nan])}), save({"w": torch.ones(1)}, "b.pth")
    assert (
        run_cli("diff", *paths, "--json", expect=1).json["result"]["changes"][0]["max_abs"] == "inf"
    )


@posix
@pytest.mark.parametrize("arguments", [["inspect", "a.pth"], ["fix", "--help"]])
def test_a_closed_pipe_is_quiet(net, save, tmp_path, arguments):
    save(net.state_dict())
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ckpttool", *arguments]
    done = subprocess.run(command, cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def on_a_terminal(command, **environment):
    import fcntl
    import pty
    import termios

    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
    subprocess.run(
        [sys.executable, *map(str, command)],
        stdout=theirs,
        stderr=theirs,
        env=environment,
        check=True,
    )
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    return shown


@posix
def test_colour_is_only_for_a_terminal_that_wants_it(net, save, run_process):
    arguments = "fix", save(net.state_dict()), "--force"
    assert b"\x1b[" in on_a_terminal(["-m", "ckpttool", *arguments])
    assert b"\x1b[" not in on_a_terminal(["-m", "ckpttool", *arguments], NO_COLOR="1")
    assert "\x1b" not in run_process(*arguments).output


@posix
def test_long_work_shows_a_progress_bar(save):
    slowly = """if True:
        import time
        from ckpttool._cli.main import main
        from ckpttool._io.atomic import Sink
        Sink._start_write_back = lambda self: time.sleep(0.4)
        main()
    """
    assert b"writing:" in on_a_terminal(["-c", slowly, "fix", save({"w": torch.zeros(3 << 20)})])
