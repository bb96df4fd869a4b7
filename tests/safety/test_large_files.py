"""Past the ZIP format's 32-bit and 16-bit fields. Run with `scripts/test -m slow`."""

import os
import zipfile

import pytest
import torch
from safetensors import safe_open

import ckpttool
from tests.oracle import stock_load

pytestmark = pytest.mark.slow


def test_a_tensor_and_a_file_over_4_gib(save, run_cli, tmp_path):
    state = {
        "before": torch.randn(3),
        "huge": torch.arange((1 << 29) + 1000),
        "after": torch.randn(3),
    }
    source = save({f"module.{key}": value for key, value in state.items()})
    try:
        run_cli("fix", source, "-o", "b.pth")
        run_cli("convert", "b.pth", "c.safetensors")
        run_cli("diff", source, "c.safetensors")
        assert zipfile.ZipFile(tmp_path / "b.pth").testzip() is None
        for load in (stock_load, lambda path: stock_load(path, mmap=True), ckpttool.load):
            got = load(tmp_path / "b.pth")
            assert all(torch.equal(got[key], value) for key, value in state.items())
            del got
        with safe_open(tmp_path / "c.safetensors", "pt") as file:
            assert torch.equal(file.get_slice("huge")[-9:], state["huge"][-9:])
    finally:
        for path in tmp_path.iterdir():
            path.unlink()


def test_salvaging_past_4_gib(save, fixed):
    state = {"fc.weight": torch.randn(3, 3)}
    moments = [torch.empty((1 << 32) + 8, dtype=torch.uint8), torch.randn(9999)]
    first, last = ({"state": {0: {"exp_avg": one}}, "param_groups": []} for one in moments)
    source = save({"first": first, "model": state, "last": last})
    try:
        os.truncate(source, source.stat().st_size - 9999)
        assert torch.equal(fixed(source, "--salvage")["fc.weight"], state["fc.weight"])
    finally:
        source.unlink()


def test_more_than_65535_storages(save, fixed):
    got = fixed(save({f"module.w{n}": torch.tensor([n]) for n in range(70_000)}))
    assert {key: value.item() for key, value in got.items()} == {f"w{n}": n for n in range(70_000)}
