import contextlib
import json
import os
import pickle
import random
import shlex
import shutil
import struct
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

import ckpttool
from ckpttool._base import limits
from tests.models import Holder
from tests.oracle import assert_identical, rezip, stock_load
from tests.safety.mutation import exercise, mutated
from tests.samples import NAMES


class Touch:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("form", ["zip", "legacy", "pickle"])
@pytest.mark.parametrize("among_the_weights", [False, True])
def test_no_command_runs_a_files_code(net, save, run_cli, tmp_path, form, among_the_weights):
    touch, state = Touch(tmp_path / "ran"), net.state_dict()
    content = (
        {**state, "_extra_state": touch} if among_the_weights else {"model": state, "x": touch}
    )
    source = save(content, _use_new_zipfile_serialization=form == "zip")
    if form == "pickle":
        source.write_bytes(pickle.dumps(content))
    model, refusal = ("--model", "tests.models:Net"), 2 if among_the_weights else 0

    run_cli("inspect", source, "--stats")
    run_cli("diff", source, source)
    run_cli("fix", source, "--keep-container", "-o", "kept.pth")
    run_cli("fix", source, expect=refusal)
    run_cli("diff", source, *model, expect=refusal)
    run_cli("convert", source, "b.safetensors", expect=refusal)
    run_cli("average", source, source, "-o", "c.pth", expect=refusal)
    run_cli(
        "validate", source, *model, "--input-shape", "2,3,8,8", "--device", "cpu", expect=refusal
    )
    for call in (lambda: ckpttool.load(source), lambda: ckpttool.load_into(net, source)):
        with (
            pytest.raises(ckpttool.CheckpointError)
            if among_the_weights
            else contextlib.nullcontext()
        ):
            call()

    assert not (tmp_path / "ran").exists()
    pickle.loads(pickle.dumps(touch))
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", NAMES)
def test_mutated_files_end_in_a_result_or_an_error(samples, tmp_path, name):
    rng, source = random.Random(name), tmp_path / "input"
    if samples[name].is_dir():
        shutil.copytree(samples[name], source)
        victim = next(
            path for path in source.iterdir() if path.name.endswith((".json", ".metadata"))
        )
    else:
        victim = shutil.copy(samples[name], source)
    original, outcomes = victim.read_bytes(), set()
    for number in range(120):
        if zipfile.is_zipfile(samples[name]) and number % 2:  # past the CRC, into the pickle
            rezip(
                samples[name],
                victim,
                edit=lambda n, d: (n, mutated(d, rng) if n.endswith("data.pkl") else d),
            )
        else:
            victim.write_bytes(mutated(original, rng) if number else original)
        exercise(source, tmp_path, samples["zip"])
        try:
            ckpttool.load(source)
            outcomes.add("loaded")
        except ckpttool.CheckpointError:
            outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}


@pytest.mark.parametrize("name", ["zip", "deflated"])
def test_a_mutated_zip_without_its_directory_is_right_or_refused(samples, tmp_path, name):
    rng, output, outcomes = random.Random(name), tmp_path / "out.pth", set()
    data, want = samples[name].read_bytes(), ckpttool.load(samples[name])
    for _ in range(200):
        (tmp_path / "a").write_bytes(mutated(data[: -rng.randrange(30, 1500)], rng))
        try:
            ckpttool.fix(tmp_path / "a", output, salvage=True, force=True)
        except ckpttool.CheckpointError:
            outcomes.add("refused")
        else:
            assert_identical(stock_load(output), want)
            outcomes.add("salvaged")
    assert outcomes == {"salvaged", "refused"}


def in_a_zip(body):
    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a/data.pkl", b"\x80\x02" + body + b".")

    return write


def raw(data):
    return lambda path: path.write_bytes(data)


def inflating(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", b"N.")
        archive.getinfo("a/data.pkl").file_size = 1 << 40


def shared_modules(path):
    module = nn.Linear(1, 1)
    for _ in range(60):
        module = Holder(a=module, b=module)
    torch.save(module, path)


COLLIDING = b"".join(pickle.dumps(n * (2**61 - 1), 2)[2:-1] + b"N" for n in range(1, 200))
PAST_A_LIMIT = {
    "marks": in_a_zip(b"(" * 100_000),
    "stack": in_a_zip(b"N" * 3_000_000),
    "depth": in_a_zip(b"N" + b"\x85" * 100_000),
    "deep key": in_a_zip(b"}N" + b"\x85" * 500_000 + b"Ns"),
    "wide key": in_a_zip(b"}N" + b"2\x86" * 100 + b"Ns"),
    "colliding keys": in_a_zip(b"}(" + COLLIDING + b"u"),
    "copies": in_a_zip(
        b"c__builtin__\nset\nq\x00](" + b"N" * 50_000 + b"e\x85q\x01" + b"h\x00h\x01R" * 1000
    ),
    "pickle inflation": in_a_zip(b"N0" * 10_000_000),
    "inflation": inflating,
    "header": raw(struct.pack("<Q", 1 << 30) + b"{}"),
    "header nesting": raw(struct.pack("<Q", 200_005) + b'{"a":' + b"[" * 200_000),
    "tensor count": raw(struct.pack("<Q", 12_000_006) + b'{"a":[' + b"[]," * 4_000_000),
    "shared modules": shared_modules,
    "key depth": lambda path: torch.save({"module." * 1000 + "w": torch.ones(1)}, path),
    "expansion": lambda path: torch.save({"w": torch.ones(1).expand(1 << 20, 1 << 20)}, path),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused(run_cli, tmp_path, name):
    PAST_A_LIMIT[name](tmp_path / "a")
    assert (
        run_cli("convert", "a", "b.safetensors", "--json", expect=2).json["error"]["code"]
        == "limit"
    )


@pytest.mark.parametrize("name", ["zip", "legacy", "safetensors", "shards", "tar", "dcp", "pickle"])
def test_every_format_counts_its_tensors(samples, monkeypatch, name):
    monkeypatch.setattr(limits, "TENSORS", 5)
    with pytest.raises(ckpttool.CheckpointError, match="more than 5 tensors"):
        ckpttool.load(samples[name])


def test_cycles_and_heavy_sharing_never_hang(net, save, run_cli):
    shared, cycle = [0], {}
    for _ in range(80):
        shared = [shared, shared]
    cycle["again"] = cycle
    source = save(
        {"model": {**net.state_dict(), "_extra_state": [shared, cycle]}, "more": [shared, cycle]}
    )
    for arguments in (
        ["inspect"],
        ["fix"],
        ["fix", "--keep-container", "--force"],
        ["diff", source],
    ):
        run_cli(*arguments, source)
    shared, cycle = ckpttool.load(source)["_extra_state"]
    assert shared[0] is shared[1] and cycle["again"] is cycle


NASTY = "\x1b[2J\x1b]0;owned\x07\nerror: fake\r\u202e'\"$(id)"


def test_text_from_a_file_stays_text(save, run_cli):
    weights = {f"{NASTY}.weight": torch.randn(2, 2)}
    source = save({NASTY: weights, "other": {"w": torch.ones(2)}, f"{NASTY}2": NASTY})
    save({"fc.weight": weights[f"{NASTY}.weight"]}, "b.pth")
    outputs = [
        run_cli("inspect", source, "--stats").output,
        run_cli("fix", source, expect=2).output,
        run_cli("fix", source, "--select", NASTY).output,
        run_cli("diff", source, "b.pth", "--select", NASTY, "--all", expect=1).output,
        str(ckpttool.diff(weights, {"w": torch.ones(1)})),
    ]
    for text in outputs:
        assert all(
            line.isprintable() and not line.startswith("error: fake") for line in text.split("\n")
        )


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_suggestion_for_a_nasty_key_works_in_a_shell(save, run_cli, tmp_path):
    weight = torch.randn(2, 2)
    save({f"{NASTY}.weight": weight}), save({"fc.weight": weight}, "b.pth")
    lines = run_cli("diff", "a.pth", "b.pth", expect=1).stdout.splitlines()
    (flags,) = (line.removeprefix("  try: ") for line in lines if line.startswith("  try: "))
    command = f"{shlex.quote(sys.executable)} -m ckpttool diff a.pth b.pth {flags}"
    assert subprocess.run(["bash", "-c", command], cwd=tmp_path).returncode == 0


def test_non_ascii_keys_and_paths_in_an_ascii_locale(save, run_process, tmp_path):
    state = {"层.weight": torch.ones(2), "été.bias": torch.zeros(2)}
    save({"模型": {f"module.{key}": value for key, value in state.items()}}, "权重.pth")
    ascii_only = {
        "env": {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    }

    assert run_process("inspect", "权重.pth", **ascii_only).stdout.isascii()
    done = run_process(
        "fix", "权重.pth", "--select", "模型", "--rename", "层", "图", "--json", **ascii_only
    )
    run_process("convert", "权重.pth", "权重.safetensors", "--exclude", "été.*", **ascii_only)

    assert json.loads(done.stdout)["result"]["weights"][0]["path"] == "模型"
    assert_identical(
        stock_load(tmp_path / "权重.fixed.pth"),
        {"图.weight": torch.ones(2), "été.bias": torch.zeros(2)},
    )
    assert list(ckpttool.load(tmp_path / "权重.safetensors")) == ["层.weight"]
