"""Checkpoints inside ZIP, tar and gzip files, and NumPy's .npz."""

import gzip
import io
import json
import os
import pickle
import random
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save

import ckpttool
from ckpttool._base import limits
from tests.models import trained
from tests.oracle import assert_identical, flip_a_bit_of, pasted, stock_load
from tests.safety.mutation import exercise, mutated
from tests.samples import NAMES, write_archives
from tests.trainers import zero_files
from tests.trainers.models import built

KINDS = ["stored", "deflated", "tar", "tar.gz"]


def saved(value):
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def packed(kind, members):
    stream = io.BytesIO()
    if kind.startswith("tar"):
        with tarfile.open(fileobj=stream, mode="w:gz" if "gz" in kind else "w") as archive:
            for name, data in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    else:
        method = zipfile.ZIP_STORED if kind == "stored" else zipfile.ZIP_DEFLATED
        with zipfile.ZipFile(stream, "w", method) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    return stream.getvalue()


def files_of(path, prefix=""):
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    return {
        f"{prefix}{one.relative_to(path if path.is_dir() else path.parent)}": one.read_bytes()
        for one in found
        if one.is_file()
    }


@pytest.fixture
def pack(tmp_path):
    def write(kind, members, name="all"):
        (tmp_path / name).write_bytes(packed(kind, members))
        return tmp_path / name

    return write


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", NAMES)
def test_every_format_in_every_archive(pack, samples, fixed, net, name, kind):
    members = {"./README": b"text", **files_of(samples[name], "./out/"), "out/._x.pth": b"\0\5"}
    assert_identical(fixed(pack(kind, members)), net.state_dict(), ordered=False)


@pytest.mark.parametrize("name", ["zip", "legacy", "safetensors", "pickle"])
def test_gzip_in_several_streams(samples, run_cli, fixed, net, tmp_path, name):
    data = samples[name].read_bytes()
    (tmp_path / "a.gz").write_bytes(gzip.compress(data[:99]) + gzip.compress(data[99:]) + bytes(9))
    assert_identical(fixed("a.gz"), net.state_dict(), ordered=False)
    assert "inflated" in run_cli("inspect", "a.gz", "--json").codes


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (lambda data: data[:5], "truncated"),
        (lambda data: data[:-3], "truncated"),
        (lambda data: data + data[:20], "truncated"),
        (lambda data: data + b"garbage after it", "damaged"),
        (lambda data: data[:-8] + bytes(4) + data[-4:], "damaged"),
    ],
)
def test_a_broken_gzip_file_is_refused(samples, refusal, tmp_path, spoil, code):
    (tmp_path / "a.gz").write_bytes(spoil(gzip.compress(samples["zip"].read_bytes())))
    assert refusal("inspect", "a.gz") == code


def test_a_gzip_header_with_an_endless_name_is_refused(refusal, tmp_path):
    (tmp_path / "a.gz").write_bytes(b"\x1f\x8b\x08\x08" + b"a" * (20 << 20))
    assert refusal("inspect", "a.gz") in ("damaged", "truncated")  # by zlib-ng's version


def test_gzip_of_long_runs(tmp_path):
    state = {"zeros": torch.zeros(1 << 20), "noise": torch.randn(1 << 16)}
    (tmp_path / "a.gz").write_bytes(gzip.compress(save(state)))
    assert_identical(ckpttool.load(tmp_path / "a.gz"), state, ordered=False)


@pytest.mark.parametrize("prefix", ["", "run/"])
def test_zero_in_an_archive(pack, fixed, tmp_path, prefix):
    zero_files.write(built(), tmp_path / "run", 3, 2, torch.bfloat16)
    assert_identical(fixed(pack("tar.gz", files_of(tmp_path / "run", prefix))), fixed("run"))


def test_the_layout_of_stable_baselines3(pack, fixed, run_cli, net):
    members = {
        "data": b'{"policy_class": {}}',
        "pytorch_variables.pth": saved({"log_ent_coef": torch.zeros(1)}),
        "policy.pth": saved(net.state_dict()),
        "actor.optimizer.pth": saved(torch.optim.Adam(net.parameters()).state_dict()),
        "_stable_baselines3_version": b"2.3.0",
    }
    assert_identical(fixed(pack("stored", members)), net.state_dict())
    parts = run_cli("inspect", "all", "--json").json["result"]["parts"]
    assert {part["path"] for part in parts} == set(members)


def test_several_models_need_a_choice(pack, fixed, run_cli, net):
    other = trained(1).state_dict()
    path = pack(
        "deflated", {"a/best.pth": saved(net.state_dict()), "a/last.pth": saved({"ema": other})}
    )
    error = run_cli("fix", path, "--json", expect=2).json["error"]
    assert error["code"] == "ambiguous-weights"
    assert_identical(fixed(path, *pasted(error["hint"], "--select", 1)), net.state_dict())
    for choice in ("a/last.pth", "a/last.pth/ema"):
        assert_identical(fixed(path, "--select", choice), other)
    assert run_cli("fix", path, "--select", "best", "--json", expect=2).error == "no-such-path"


def test_a_damaged_member_is_not_passed_over(pack, fixed, refusal, net):
    whole = saved(net.state_dict())
    path = pack("tar", {"best.pth": whole[:900], "first.pth": whole})
    assert refusal("fix", path) == "truncated"
    assert_identical(fixed(path, "--select", "first.pth"), net.state_dict())


@pytest.mark.parametrize("write", [saved, save, pickle.dumps])
def test_a_flipped_bit_in_a_zip(pack, refusal, net, write):
    flip_a_bit_of(net.stem.weight, pack("stored", {"m.bin": write(net.state_dict())}))
    assert refusal("fix", "all") == "damaged"


def test_archives_that_are_cut_or_damaged(refusal, tmp_path, net):
    members = {name: saved(net.state_dict()) for name in ("a.pth", "b.pth")}
    tar, zipped = packed("tar", members), packed("tar.gz", members)
    for data, code in (
        (zipped[:-20], "truncated"),
        (zipped[:-6] + b"xx" + zipped[-4:], "damaged"),
        (tar[:2000], "truncated"),
        (tar[: tar.index(b"b.pth") + 100], "truncated"),
        (tar.replace(b"b.pth", b"c.pth"), "damaged"),
        (gzip.compress(b""), "empty"),
    ):
        (tmp_path / "all").write_bytes(data)
        assert refusal("inspect", "all") == code


def test_no_name_reaches_the_disk(run_cli, tmp_path, net, save):
    (tmp_path / "in").mkdir()
    with tarfile.open(tmp_path / "in" / "a.tar", "w") as archive:
        archive.add(save(net.state_dict()), "../../\x1b[31mevil.pth")
    assert "\x1b" not in run_cli("fix", "in/a.tar").output
    assert_identical(stock_load(tmp_path / "in" / "a.fixed.pth"), net.state_dict())
    assert {p.name for p in tmp_path.rglob("*")} == {
        "in",
        "a.tar",
        "a.fixed.pth",
        "a.pth",
    }


def test_limits_hold_across_levels(refusal, fixed, tmp_path, monkeypatch, net):
    data = saved(net.state_dict())
    for depth in range(1, 8):
        (tmp_path / "deep").write_bytes(data := packed("stored", {"inner": data}))
        if depth == 3:
            assert_identical(fixed("deep"), net.state_dict())
    assert refusal("inspect", "deep") == "limit"
    monkeypatch.setattr(limits, "FREE_INFLATION_BYTES", 1 << 20)
    zeros = save({"w": torch.zeros(1 << 21)})
    parts = {f"{n}.gz": gzip.compress(save({"w": torch.zeros(1 << 17)})) for n in range(4)}
    for bomb in (gzip.compress(zeros), packed("deflated", {"a": zeros}), packed("deflated", parts)):
        (tmp_path / "bomb").write_bytes(bomb)
        assert refusal("inspect", "bomb") == "limit"


def test_too_many_checkpoints_need_a_choice(pack, refusal, fixed):
    path = pack("stored", {f"{n}.pth": saved({"w": torch.full([2], n)}) for n in range(300)})
    assert refusal("inspect", path) == "limit"
    assert fixed(path, "--select", "299.pth")["w"].tolist() == [299, 299]


@pytest.mark.parametrize(
    ("name", "kind", "output"),
    [
        ("model.tar.gz", "tar.gz", "model.fixed.pth"),
        ("model.tgz", "tar.gz", "model.fixed.pth"),
        ("agent.zip", "deflated", "agent.fixed.pth"),
        ("asr.nemo", "tar", "asr.fixed.pth"),
        ("m.pt.gz", "gzip", "m.fixed.pt"),
        ("torch.zip", None, "torch.fixed.zip"),
    ],
)
def test_the_outputs_name(run_cli, tmp_path, net, name, kind, output):
    data = saved(net.state_dict())
    data = gzip.compress(data) if kind == "gzip" else packed(kind, {"m": data}) if kind else data
    (tmp_path / name).write_bytes(data)
    run_cli("fix", name)
    assert_identical(stock_load(tmp_path / output), net.state_dict())


def test_a_models_folder_comes_out_whole(pack, run_cli, refusal, tmp_path, net):
    members = {
        "m/config.json": b'{"model_type": "x"}',
        "m/model.safetensors": save(net.state_dict()),
    }
    path = pack("tar.gz", {**members, "m/code/inference.py": b"import os"})
    run_cli("convert", path, "out/")
    assert {one.name for one in (tmp_path / "out").iterdir()} == {
        "code",
        "config.json",
        "model.safetensors",
    }
    assert_identical(load_file(tmp_path / "out/model.safetensors"), net.state_dict(), ordered=False)
    assert refusal("fix", path, "--keep-container") == "usage"


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(tmp_path, run_cli, write):
    numbers = np.arange(24_000).reshape(20, 30, 40)
    arrays = {name: numbers.astype(name) for name in ("f2", "<f8", ">f4", ">i8", "u1", "?", "c8")}
    arrays |= {
        "a/fortran": np.asfortranarray(numbers),
        "one": np.array(2.5),
        "none": np.ones((0, 3)),
    }
    write(
        tmp_path / "a.npz",
        **arrays,
        objects=np.array([{}]),
        words=np.array(["a"]),
        rows=np.ones(2, "i4,f4"),
        wide_rows=np.ones(2, ",".join(["f4"] * 900)),
    )
    with pytest.warns(ckpttool.CheckpointWarning):
        state = ckpttool.load(tmp_path / "a.npz", allow=["arrays-left-out"])
    native = {k: torch.from_numpy(v.astype(v.dtype.newbyteorder("="))) for k, v in arrays.items()}
    assert_identical(state, native)
    assert run_cli("fix", "a.npz", "--json", expect=2).error == "arrays-left-out"


def test_an_npz_of_objects_runs_nothing(tmp_path, refusal):
    class Evil:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    np.savez(tmp_path / "a.npz", model=np.array([Evil()]))
    assert refusal("fix", "a.npz") == "no-weights" and not (tmp_path / "ran").exists()


def test_mutated_archives_end_in_a_result_or_an_error(samples, tmp_path):
    rng, refused = random.Random(0), 0
    for path in write_archives(tmp_path, samples):
        data = path.read_bytes()
        for _ in range(40):
            path.write_bytes(mutated(data, rng))
            exercise(path, tmp_path, samples["zip"])
            try:
                ckpttool.diff(path, path)
            except ckpttool.CheckpointError:
                refused += 1
    assert refused > 40


def test_links_lead_only_to_members(tmp_path, save, net, fixed, refusal):
    (tmp_path / "run").mkdir()
    save(trained(1).state_dict(), "run/first.pth")
    os.link(save(net.state_dict(), "run/epoch2.pth"), tmp_path / "run/hard.pth")
    (tmp_path / "run/soft.pth").symlink_to("hard.pth")
    (tmp_path / "run/model.pth").symlink_to(save(net.state_dict()))
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "run", "./run")
    for name in ("hard", "soft"):
        assert_identical(fixed("a.tar", "--select", f"run/{name}.pth"), net.state_dict())
    assert (
        refusal("fix", "a.tar")
        == refusal("fix", "a.tar", "--select", "run/model.pth")
        == "unknown-format"
    )


def test_the_config_is_that_of_the_chosen_member(pack, run_cli, tmp_path, net):
    members = {}
    for folder, state in (("", net.state_dict()), ("checkpoint-1/", net.state_dict())):
        members[f"{folder}model.safetensors"] = save(state)
        members[f"{folder}config.json"] = json.dumps({"from": folder}).encode()
    for flags, folder in (([], ""), (["--select", "checkpoint-1"], "checkpoint-1/")):
        run_cli("convert", pack("tar.gz", members), "out/", "--force", *flags)
        assert json.loads((tmp_path / "out/config.json").read_text())["from"] == folder


@pytest.mark.parametrize("name", ["shards", "dcp"])
def test_shards_without_their_index(pack, samples, refusal, name):
    members = {k: v for k, v in files_of(samples[name]).items() if not k.endswith(("json", "data"))}
    assert refusal("fix", pack("tar", members)) == "bad-index"


@pytest.mark.parametrize("old", [b"<f4", b"\x00\x00\x80?"])
def test_damage_to_an_npz_is_noticed(tmp_path, refusal, old):
    np.savez(path := tmp_path / "a.npz", w=np.ones(99_999, "f4"))
    path.write_bytes(path.read_bytes().replace(old, old.replace(b"f", b"i").replace(b"?", b"@"), 1))
    assert refusal("fix", path) == "damaged"
