"""The flag: where a picture is written, what it may replace, and what is refused at once."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from PIL import Image

import ckpttool
from tests.models import trained

MODEL = "--model", "tests.models:Net", "--device", "cpu"
DATA = "--data", "tests.plot.test_pictures:batches"


@pytest.fixture
def files(net, save):
    return save(net.state_dict()).name, save(trained(1).state_dict(), "b.pth").name


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (["diff", "a.pth", "b.pth"], 1),
        (["compare", "a.pth", "b.pth", *MODEL, *DATA], 1),
        (["best", "a.pth", "b.pth", *MODEL, *DATA], 0),
    ],
    ids=["diff", "compare", "best"],
)
def test_a_picture_changes_neither_the_json_nor_the_exit_code(files, run_cli, command, code):
    plain = run_cli(*command, "--json", expect=code)
    drawn = run_cli(*command, "--json", "--plot", "it.svg", expect=code)
    assert (drawn.json, drawn.stderr) == (plain.json, plain.stderr)
    assert ElementTree.parse("it.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    ("name", "start"), [("it.PNG", b"\x89PNG"), ("it.svg", b"<?xml"), ("it.pdf", b"%PDF")]
)
def test_our_picture_is_replaced_until_someone_edits_it(
    files, run_cli, refusal, tmp_path, name, start
):
    path = tmp_path / name
    assert name in run_cli("diff", "a.pth", "a.pth", "--plot", name).stdout.splitlines()[-1]
    first = path.read_bytes()
    run_cli("history", "a.pth", "--plot", name)
    assert path.read_bytes().startswith(start) and path.read_bytes() != first
    if name == "it.PNG":
        with Image.open(path) as image:
            assert image.info["Software"].startswith("ckpttool")
            image.verify()

    path.write_bytes(edited := path.read_bytes() + b"\n% a remark\n")
    assert refusal("inspect", "a.pth", "--plot", name) == "output-exists"
    assert path.read_bytes() == edited
    assert sorted(os.listdir(tmp_path)) == ["a.pth", "b.pth", name]


def test_a_picture_may_lie_in_the_runs_folder(run, run_cli, refusal):
    arguments = "history", "run", "--plot", "run/history.png"
    assert run_cli(*arguments, expect=1).stdout == run_cli(*arguments, expect=1).stdout
    assert refusal("history", *run.iterdir(), "--plot", "run/history.png") == "output-is-input"


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--plot", "it.jpg"], "usage"),
        (["--plot", ""], "usage"),
        (["--plot", "nowhere/it.png"], "unwritable"),
        (["--plot", "folder.png"], "unwritable"),
        (["--plot", "mine.png"], "output-exists"),
        (["--plot", "mine.png", "-o", "best.pth", "--force"], "output-exists"),
        (["--plot", "link.png"], "output-exists"),
        (["--plot", "mine.png", "--lora", "./mine.png"], "output-is-input"),
        (["--plot", "it.png", "-o", "./it.png"], "usage"),
    ],
)
def test_a_bad_place_is_refused_before_the_input_is_opened(refusal, tmp_path, flags, code):
    Image.new("RGB", (2, 2)).save(tmp_path / "mine.png")
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "link.png").symlink_to("gone.png")
    assert refusal("best", "gone.pth", *MODEL, *DATA, *flags) == code


def test_a_file_that_appears_during_the_work_is_kept_and_so_is_the_report(files, run_cli, tmp_path):
    (tmp_path / "intruding.py").write_text(
        "import pathlib, tests.models\n"
        "def build():\n"
        "    pathlib.Path('it.png').write_text('mine')\n"
        "    return tests.models.Net()\n"
    )
    flags = "--model", "intruding.py:build", "--plot", "it.png", "--json"
    done = run_cli("diff", "a.pth", *flags, expect=2)
    assert (done.error, done.json["ok"]) == ("output-exists", False)
    assert done.json["result"]["changes"] == [] and (tmp_path / "it.png").read_text() == "mine"


def test_without_matplotlib_the_extra_is_named_first(files, run_cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "ckpttool._plot.figure", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    done = run_cli("inspect", "gone.pth", "--plot", "it.png", "--json", expect=2)
    assert done.error == "missing-extra" and "ckpttool[plot]" in done.json["error"]["hint"]
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.inspect("a.pth").plot()
    assert caught.value.code == "missing-extra"


def test_a_backend_that_is_not_installed_gives_a_clear_error(files, run_process):
    environment = {**os.environ, "MPLBACKEND": "no-such-backend"}
    done = run_process("inspect", "a.pth", "--plot", "it.png", "--json", expect=2, env=environment)
    assert done.error == "usage"


def test_without_the_flag_no_drawing_code_is_imported(files, tmp_path):
    code = (
        "import sys; from ckpttool._cli.commands import run\n"
        "for one in ('inspect a.pth', 'diff a.pth b.pth', 'history a.pth b.pth'):\n"
        "    run([*one.split(), '--quiet'])\n"
        "print(*{'ckpttool._plot', 'matplotlib'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split() == []
