"""The command line under closed or full streams, early signals, and other systems' shells."""

import json
import os
import subprocess
import sys

import pytest
import torch

from ckpttool._base.text import shell_word
from ckpttool._cli import commands

posix = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")


@pytest.fixture
def shell(net, save, tmp_path):
    save(net.state_dict())

    def run(line):
        command = ["sh", "-c", f'"$0" -m ckpttool {line}', sys.executable]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr
        return done

    return run


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    "line", ["diff a.pth a.pth", "diff a.pth a.pth --json", "fix gone.pth --json", "fix --help"]
)
def test_a_report_that_is_lost_is_an_error(shell, line):
    done = shell(f"{line} >/dev/full")
    assert done.returncode == 2 and done.stderr.startswith("error: ")
    assert shell(f"{line} >/dev/full 2>/dev/full").returncode == 2


@posix
@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams_leave_the_exit_code_and_the_output_right(shell, closing):
    assert shell(f"fix a.pth -o b.pth {closing}").returncode == 0
    assert shell(f"diff a.pth b.pth --json {closing}").returncode == 0
    assert shell(f"fix gone.pth {closing}").returncode == 2


@posix
@pytest.mark.parametrize("module", ["click", "ckpttool._ops.fix"])
def test_ctrl_c_during_start_up_is_an_interruption(tmp_path, module):
    code = f"""if True:
        import os, signal, sys
        class Finder:
            def find_spec(name, *rest):
                if name == {module!r}:
                    os.kill(os.getpid(), signal.SIGINT)
        sys.meta_path.insert(0, Finder)
        from ckpttool._cli.main import main
        main()
    """
    command = [sys.executable, "-c", code, "fix", "a.pth", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
    assert json.loads(done.stdout)["error"]["code"] == "interrupted"


def test_what_user_code_prints_at_exit_stays_off_stdout(save, run_process, tmp_path):
    (tmp_path / "net.py").write_text(
        "import atexit, os, threading, torch\n"
        "atexit.register(print, 'hook')\n"
        "atexit.register(os.system, 'echo child')\n"
        "def late(): threading.main_thread().join(), print('thread')\n"
        "threading.Thread(target=late).start()\n"
        "def Net(): return torch.nn.Linear(2, 2)\n"
    )
    source = save(torch.nn.Linear(2, 2).state_dict())
    result = run_process("diff", source, "--model", "net.py:Net", "--json")
    assert result.json["ok"] and sorted(result.stderr.split()) == ["child", "hook", "thread"]


def test_modules_in_the_working_directory_are_not_run(net, save, run_process, tmp_path):
    for name in ("json", "logging", "uuid", "click", "queue"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('it ran')")
    run_process("fix", save(net.state_dict()))


@pytest.mark.parametrize(("depth", "code"), [(195, 0), (205, 2)])
def test_a_deep_container_is_kept_or_refused(net, save, run_process, depth, code):
    nested = []
    for _ in range(depth):
        nested = [nested]
    source = save({"model": net.state_dict(), "nested": nested})
    result = run_process("fix", source, "--keep-container", "--json", expect=code)
    assert not code or result.error == "limit"


def test_on_windows_patterns_of_files_are_expanded_but_not_those_of_keys(tmp_path, monkeypatch):
    for name in ("e1.pth", "e2.pth", "head.txt"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    rest = ["--exclude", "head.*", "--rename", "e*", "e?.pth", "--force", "none*.pth"]
    commands.cli.get_command(None, "average")  # imported while the platform is still the true one
    monkeypatch.setattr(sys, "platform", "win32")
    assert commands._expanded(["average", "e*.pth", *rest]) == [
        "average",
        "e1.pth",
        "e2.pth",
        *rest,
    ]


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\runs\a.pth", r"C:\runs\a.pth"),
        ("head.*", '"head.*"'),
        (r"re:\.gamma$", r'"re:\.gamma$"'),
        ("a & b", '"a & b"'),
        ("", '""'),
    ],
)
def test_on_windows_flags_get_double_quotes(monkeypatch, word, quoted):
    monkeypatch.setattr(sys, "platform", "win32")
    assert shell_word(word) == quoted


@pytest.mark.parametrize("word", ['a" & calc', "$(calc)", "%PATH%", "a`nb", "a\nb"])
def test_on_windows_what_acts_inside_quotes_is_not_shown(monkeypatch, word):
    monkeypatch.setattr(sys, "platform", "win32")
    assert not set(shell_word(word)[1:-1]) & set('"$%`\n')


@pytest.mark.parametrize(
    ("raised", "code", "status"),
    [
        (KeyboardInterrupt(), "interrupted", 130),
        (OSError("no"), "system", 2),
        (MemoryError(), "out-of-memory", 2),
        (ZeroDivisionError(), "internal", 2),
    ],
)
def test_any_exception_becomes_a_code(monkeypatch, capfd, raised, code, status):
    def fail(*arguments, **options):
        raise raised

    monkeypatch.setattr("ckpttool._ops.inspect.open_source", fail)
    assert commands.run(["inspect", "a.pth", "--json"]) == status
    assert json.loads(capfd.readouterr().out)["error"]["code"] == code
