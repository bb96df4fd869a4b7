"""A model's folder is replaced as a whole, and no input or stranger's file goes with it."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import ckpttool
from ckpttool._io.folders import swap, writer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's exchange of folders")

REPLACE = "convert", "new", "out/", "--max-shard-size", "100B", "--force"
OLD = {
    "tokenizer.json": "{}",
    "tf_model.h5": "the same model",
    "model-00009-of-00009.safetensors": "of an earlier save",
    "modules.json": '[{"path": ""}, {"path": "dense"}]',
    "dense/model.safetensors": "a sub-model",
}
MINE = {
    "README.md": "words",
    "logs/a/events": "losses",
    "dense/notes.txt": "remarks",
    "model.best.safetensors.bak": "a copy",
    "checkpoint-5/config.json": "{}",
}
NEW = {"config.json", "model.safetensors.index.json"}
NEW |= {f"model-0000{number}-of-00002.safetensors" for number in (1, 2)}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def model(folder, value):
    put(folder, {"config.json": json.dumps({"model_type": "x", "theta": value})})
    save_file({key: torch.full((4, 4), value) for key in "ab"}, folder / "model.safetensors")
    return folder


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def values_in(folder):
    found = {tensor[0, 0].item() for tensor in ckpttool.load(folder).values()}
    return found | {json.loads((folder / "config.json").read_text())["theta"]}


def assert_mine_are_there(out):
    assert {name: (out / name).read_text() for name in MINE} == MINE


def assert_replaced(out):
    assert values_in(out) == {2} and contents(out).keys() == {*NEW, *MINE}
    assert_mine_are_there(out)
    assert not list(out.parent.rglob("*.partial"))


@pytest.fixture
def out(tmp_path):
    model(tmp_path / "new", 2.0)
    put(model(tmp_path / "out", 1.0), OLD | MINE)
    save_file({"weight": torch.ones(2, 2)}, tmp_path / "out/dense/model.safetensors")
    return tmp_path / "out"


@pytest.fixture(params=["swapped", "no exchange", "no links"])
def system(request, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    if request.param == "no exchange":
        monkeypatch.setattr(swap, "_exchanged", lambda *_: False)
    if request.param == "no links":
        monkeypatch.setattr(os, "link", refuse)


def meanwhile(monkeypatch, owner, name, meddle):
    """Meddle once, right after a step of the writing."""
    real = getattr(owner, name)

    def step(*arguments):
        monkeypatch.setattr(owner, name, real)
        result = real(*arguments)
        meddle()
        return result

    monkeypatch.setattr(owner, name, step)


def test_the_old_model_goes_and_the_rest_is_kept_and_named(out, system, run_cli):
    put(out, {"model.fp16.safetensors": "half", "pytorch_model.bin.index.json": "{"})
    out.chmod(0o710)
    logs = (out / "logs").stat().st_ino
    notes = {note["code"]: note["message"] for note in run_cli(*REPLACE, "--json").json["notes"]}
    assert_replaced(out)
    assert all(name.partition("/")[0] in notes["files-kept"] for name in MINE)
    assert out.stat().st_mode & 0o777 == 0o710 and (out / "logs").stat().st_ino == logs


def test_new_weights_without_a_config_do_not_get_the_old_one(out, run_cli, save):
    run_cli("convert", save({"w": torch.ones(2)}), "out", "--max-shard-size", "1GB", "--force")
    assert not (out / "config.json").exists()


def test_the_working_folder_stays_the_same_folder(out, run_cli, monkeypatch):
    monkeypatch.chdir(out)
    run_cli("convert", "../new", "./", *REPLACE[3:])
    assert_replaced(out)
    assert os.path.samefile(".", out)


# For each N, a process on a copy of the work, which dies before its Nth change to the disk.
KILLING = """
import itertools, os, shutil, sys
from ckpttool._cli.commands import run
from ckpttool._io.folders import swap

def count(event, _, calls=itertools.count()):
    if event in ("os.rename", "os.link", "os.remove", "ctypes.dlsym") and next(calls) == moment:
        os._exit(9)

if sys.argv.pop(1) == "in place":
    swap._exchanged = lambda *_: False
os.fsync = lambda _: None
run(["convert", "start/new", "imports/", "--max-shard-size", "1GB"])
for moment in itertools.count():
    shutil.copytree("start", str(moment))
    if not os.fork():
        os.chdir(str(moment))
        sys.addaudithook(count)
        os._exit(run(sys.argv[1:]))
    if os.waitstatus_to_exitcode(os.wait()[1]) != 9:
        break
"""


@pytest.mark.parametrize("way", ["swapped", "in place"])
def test_the_same_command_mends_a_run_killed_at_any_moment(
    out, run_cli, tmp_path, monkeypatch, way
):
    (tmp_path / "start").mkdir()
    for name in ("new", "out"):
        (tmp_path / name).rename(tmp_path / "start" / name)
    command = [sys.executable, "-c", KILLING, way, *REPLACE]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=300)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    seen = set()
    for work in tmp_path.glob("[0-9]*"):
        out = work / "out"
        assert_mine_are_there(out)
        has_weights = any(out.glob("model.safetensors*"))
        if way == "swapped" or has_weights:
            seen.add(tuple(values_in(out)))
        monkeypatch.chdir(work)
        run_cli(*REPLACE)
        assert_replaced(out)
    assert seen == {(1,), (2,)}


@pytest.mark.parametrize("call", ["fsync", "rename"])
def test_a_full_disk_at_any_moment_leaves_the_old_folder(out, system, run_cli, monkeypatch, call):
    before, real = contents(out.parent), getattr(os, call)
    for moment in itertools.count():
        calls = itertools.count()

        def failing(*arguments, calls=calls, moment=moment):
            if next(calls) == moment:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(*arguments)

        monkeypatch.setattr(os, call, failing)
        if not run_cli(*REPLACE, expect=None).exit_code:
            break
        assert contents(out.parent) == before
    assert_replaced(out)


@pytest.mark.parametrize("lost", ["", "new/model-00001-of-00002.safetensors"])
def test_a_work_folder_that_vanishes_is_an_error(out, refusal, monkeypatch, lost):
    def clean():
        (work,) = out.parent.glob(".out*.partial")
        (work / lost).unlink() if lost else shutil.rmtree(work)

    before = contents(out.parent)
    meanwhile(monkeypatch, writer.Folder, "_build", clean)
    assert refusal(*REPLACE) == "unwritable"
    assert contents(out.parent) == before


@pytest.mark.parametrize("step", [(writer.Folder, "_build"), (swap, "_copy_rights")])
def test_a_file_that_appears_meanwhile_is_kept(out, run_cli, monkeypatch, step):
    late = {"late.txt": "late", "more/late.txt": "later", "README.md": "saved anew"}

    def appear():
        (out / "README.md").unlink()
        put(out, late)

    meanwhile(monkeypatch, *step, appear)
    run_cli(*REPLACE)
    assert {name: (out / name).read_text() for name in late} == late and values_in(out) == {2}


@pytest.mark.parametrize("flags", [(), ("--force",)])
def test_a_config_that_appears_meanwhile_is_not_replaced(out, refusal, monkeypatch, flags):
    fresh = out.with_name("fresh")
    meanwhile(monkeypatch, writer.Folder, "_build", lambda: put(fresh, {"config.json": "mine"}))
    assert refusal("convert", "new", "fresh/", *flags) == "output-exists"
    assert contents(fresh) == {"config.json": b"mine"}


@pytest.mark.parametrize(
    "files", [{"vocab.txt": "whose?"}, {".metadata": "", "__0_0.distcp": "read first"}]
)
def test_what_can_neither_go_nor_stay_is_refused(out, refusal, tmp_path, files):
    put(tmp_path / "other", files)
    assert refusal("convert", "new", "other/", "--force") == "output-exists"
    assert contents(tmp_path / "other").keys() == files.keys()


@pytest.mark.parametrize("name", ["latest/", "latest/.", "latest//./"])
def test_nothing_is_replaced_behind_a_link(out, refusal, name):
    out.with_name("latest").symlink_to("out")
    before = contents(out)
    assert refusal("convert", "new", name, *REPLACE[3:]) == "output-exists"
    assert contents(out) == before


def test_a_link_to_an_empty_folder_is_written_through(out, run_cli, tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "link").symlink_to("scratch")
    run_cli("convert", "new", "link/")
    assert (tmp_path / "link").is_symlink() and values_in(tmp_path / "scratch") == {2}


@pytest.mark.parametrize(
    "command",
    [
        "fix out -o o.pth --save-recipe out/config.json",
        "fix out -o o.pth --save-recipe out/logs/a/events",
        "fix out -o o.pth --save-recipe link",
        "fix out/model.safetensors -o o.pth --save-recipe out/tokenizer.json",
        "fix new --like out -o out/README.md",
        "fix new --like out/model.safetensors -o out/",
        "fix new --model hf:out -o o.pth --save-recipe out/config.json",
        "fix new --model net.py:Net -o o.pth --save-recipe net.py",
        "convert out out/dense/",
        "convert new out/ --lora out",
        "convert new out/dense/model.safetensors --config-from out",
        "average new out -o out/checkpoint-5/",
    ],
)
def test_no_part_of_any_input_is_replaced(out, refusal, tmp_path, command):
    (tmp_path / "net.py").write_text("raise SystemExit")
    os.link(out / "tokenizer.json", tmp_path / "link")
    before = contents(tmp_path)
    assert refusal(*command.split(), "--force") == "output-is-input"
    assert contents(tmp_path) == before


def test_outputs_do_not_replace_each_other(out, refusal, run_cli):
    command = "fix", "new", "-o", "out/", "--force", "--save-recipe"
    assert refusal(*command, "out/model.safetensors") == refusal(*command, "out") == "usage"
    run_cli(*command, "out/steps.toml")
    assert values_in(out) == {2} and (out / "steps.toml").exists()


def test_an_input_that_is_kept_may_lie_in_the_output(out, run_cli):
    model(out / "checkpoint-9", 3.0)
    run_cli("convert", "out/checkpoint-9", "out/", "--force")
    assert values_in(out) == values_in(out / "checkpoint-9") == {3}


@pytest.mark.parametrize(
    "command",
    [
        "validate a.pth --model own.py:net --data own.py:data --update-bn -o code.pth",
        "port a.pth --from own.py:net --model own.py:net --input-shape 2,2 --save-recipe own.py",
    ],
)
def test_no_output_replaces_the_users_code(save, refusal, tmp_path, command):
    put(tmp_path, {"own.py": "net = data = None"})
    os.link(tmp_path / "own.py", tmp_path / "code.pth")
    save({"weight": torch.ones(2)})
    assert refusal(*command.split(), "--force") == "output-is-input"
    assert (tmp_path / "own.py").read_text() == "net = data = None"


def test_what_goes_without_a_successor_is_named(out, run_cli):
    notes = run_cli(*REPLACE, "--json").json["notes"]
    (message,) = (note["message"] for note in notes if note["code"] == "files-removed")
    assert all(name in message for name in OLD) and "config.json" not in message


def test_a_recipe_does_not_replace_other_weights(save, refusal):
    other = save({"weight": torch.ones(2)}, "b.pth")
    before = other.read_bytes()
    assert (
        refusal("fix", save({"weight": torch.ones(2)}), "--save-recipe", other, "--force")
        == "usage"
    )
    assert other.read_bytes() == before


@pytest.mark.parametrize("system", ["swapped", "no exchange"], indirect=True)
def test_carried_files_replace_nothing_of_the_users(out, system, run_cli, refusal, tmp_path):
    put(tmp_path / "new", {"README.md": "a card", "words/a.txt": "a", "words/b.txt": "b"})
    put(out, {"words/a.txt": "a"})
    for _ in range(2):
        run_cli(*REPLACE)
        assert_mine_are_there(out)
        assert (out / "words/b.txt").read_text() == "b"
    put(out, {"words/b.txt": "edited"})
    assert refusal(*REPLACE) == "output-exists" and (out / "words/b.txt").read_text() == "edited"
