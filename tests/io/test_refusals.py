import io
import os
import zipfile

import pytest
import torch
from torch import nn

import ckpttool
from tests.oracle import rezip


def zipped(**members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


CODES = {
    "is empty": "empty",
    "Git LFS pointer": "lfs-pointer",
    "web page": "web-page",
    "is text": "unknown-format",
    "nothing but zeros": "unknown-format",
    "not a shard index": "bad-index",
    "no format that ckpttool knows": "unknown-format",
}


@pytest.mark.parametrize(
    ("words", "data"),
    [
        ("is empty", b""),
        ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"),
        ("web page", b"\n<!DOCTYPE html><html>Sign in</html>"),
        ("is text", b"Entry not found"),
        ("nothing but zeros", bytes(4096)),
        ("not a shard index", b'{"error": "no access"}'),
        ("GGUF", b"GGUF\x01\0\0\0" + bytes(30)),
        ("TensorFlow Lite", b"\x1c\0\0\0TFL3" + bytes(30)),
        ("Keras", zipped(**{"m/config.json": "{}", "m/model.weights.h5": ""})),
        ("Flax", b"\x80\x03cflax.core.frozen_dict\nFrozenDict\n}\x85R."),
        ("without a checkpoint", zipped(**{"notes.txt": "x"})),
        ("no format that ckpttool knows", bytes(range(200, 256))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_checkpoint_is_named(run_cli, refusal, tmp_path, words, data):
    (tmp_path / "a.pth").write_bytes(data)
    result = run_cli("fix", "a.pth", expect=2)
    assert words in result.stderr and "\nhint: " in result.stderr and not result.stdout
    assert refusal("fix", "a.pth") == CODES.get(words, "unsupported-format")
    assert [path.name for path in tmp_path.iterdir()] == ["a.pth"]


@pytest.mark.parametrize("name", ["zip", "legacy", "safetensors", "pickle", "deflated"])
@pytest.mark.parametrize("share", [0.05, 0.5, 0.999])
def test_half_a_download_is_called_truncated(samples, run_cli, tmp_path, name, share):
    data = samples[name].read_bytes()
    (tmp_path / "a.pth").write_bytes(data[: int(len(data) * share)])
    assert run_cli("fix", "a.pth", "--json", expect=2).json["error"]["code"] == "truncated"


@pytest.mark.parametrize("edit", [lambda data: data[:-4], lambda data: data + bytes(4)])
def test_a_storage_of_the_wrong_size_is_refused(save, run_cli, tmp_path, edit):
    rezip(
        save({"w": torch.ones(4)}),
        tmp_path / "b.pth",
        edit=lambda n, d: (n, edit(d) if "data/" in n else d),
    )
    assert run_cli("fix", "b.pth", "--json", expect=2).error == "damaged"


def test_bzip2_entries_are_named(samples, run_cli, tmp_path):
    rezip(samples["zip"], tmp_path / "b.pth", method=zipfile.ZIP_BZIP2)
    assert "bzip2" in run_cli("fix", "b.pth", expect=2).said


@pytest.mark.filterwarnings("ignore")
def test_torch_export_is_named(run_cli, tmp_path):
    torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(1, 2),)), tmp_path / "a.pt2")
    assert "torch.export" in run_cli("fix", "a.pt2", expect=2).said


def test_paths_that_are_no_file(refusal, tmp_path):
    assert refusal("inspect", "gone.pth") == "not-found"
    assert refusal("inspect", tmp_path) == "no-weights"
    assert refusal("inspect", os.devnull) == "unreadable"
    with pytest.raises(FileNotFoundError):
        ckpttool.load(tmp_path / "gone.pth")
