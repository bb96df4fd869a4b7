"""Any dtype, shape and stride survives a round trip."""

import random
import tempfile

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from ckpttool._tensor import dtypes, strides, views
from ckpttool._tensor.blocks import numbers
from tests.oracle import assert_identical, can_save, stock_load

PLAIN = [
    dtype
    for dtype in dtypes.BY_NAME.values()
    if hasattr(torch, dtype.name) and not dtype.name.startswith(("q", "bits"))
]


def random_bits(dtype, count, seed):
    generator = torch.Generator().manual_seed(seed)
    top = 2 if dtype.name == "bool" else 256
    data = torch.randint(top, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return data.view(getattr(torch, dtype.name))


def library_holds(tensor):
    """Older releases of safetensors know fewer dtypes."""
    try:
        safetensors.torch.load(safetensors.torch.save({"w": tensor}))
    except (KeyError, ValueError):
        return False
    return True


def random_view(flat, rng):
    shape = [rng.choice([0, 1, 1, 2, 3, 3, 5, 7]) for _ in range(rng.randrange(5))]
    stride = [rng.choice([0, 1, 2, 3, 7, 35, 100]) for _ in shape]
    return flat.as_strided(shape, stride, rng.randrange(20))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", PLAIN, ids=lambda dtype: dtype.name)
def test_any_view_of_any_dtype_survives(save, fixed, run_cli, tmp_path, dtype):
    rng, flat = random.Random(dtype.name), random_bits(dtype, 2500, 0)
    if not can_save(flat.dtype):
        pytest.skip("this torch cannot save that dtype")
    state = {f"view{n}": random_view(flat, rng) for n in range(30)}
    source = save(state)

    for got in (
        fixed(source),
        stock_load(tmp_path / "fixed.pth", mmap=True),
        ckpttool.load(source),
    ):
        assert_identical(got, state)
        assert [got[key].stride() for key in state] == [view.stride() for view in state.values()]
    assert ckpttool.diff(source, state).ok
    if dtype.safetensors and dtype.safetensors != "F4" and library_holds(flat):
        run_cli("convert", source, "out.safetensors")
        assert_identical(load_file(tmp_path / "out.safetensors"), state, ordered=False)
        assert_identical(ckpttool.load(tmp_path / "out.safetensors"), state)


@pytest.mark.parametrize("seed", range(6))
def test_views_are_gathered_right_across_block_boundaries(
    monkeypatch, save, run_cli, tmp_path, seed
):
    rng = random.Random(seed)
    monkeypatch.setattr(views, "_WHOLE_UP_TO", rng.choice([16, 64, 256]))
    monkeypatch.setattr(strides, "_TILE", rng.choice([8, 40, 200]))
    monkeypatch.setattr(strides, "_LARGEST_READ", rng.choice([8, 100, 1000]))
    monkeypatch.setattr(strides, "_CHEAP_GAP", rng.choice([0, 50]))
    flat = torch.randn(2500)
    state = {f"view{n}": random_view(flat, rng) for n in range(60)}
    run_cli("convert", save(state), "out.safetensors")
    assert_identical(load_file(tmp_path / "out.safetensors"), state, ordered=False)


def test_large_transposed_and_channels_last_tensors_are_packed(save, run_cli, tmp_path):
    state = {
        "transposed": torch.randn(1100, 5000).t(),
        "channels_last": torch.randn(64, 64, 31, 31).to(memory_format=torch.channels_last),
    }
    run_cli("convert", save(state), "out.safetensors")
    assert_identical(load_file(tmp_path / "out.safetensors"), state, ordered=False)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no float4")
def test_float4_is_counted_in_halves_by_safetensors(run_cli, tmp_path):
    state = {"w": random_bits(dtypes.BY_NAME["float4_e2m1fn_x2"], 12, 0).view(3, 4)}
    save_file(state, tmp_path / "a.safetensors")
    run_cli("convert", "a.safetensors", "b.safetensors")
    assert_identical(load_file(tmp_path / "b.safetensors"), state)
    assert_identical(ckpttool.load(tmp_path / "a.safetensors"), state)


def test_pending_conjugation_and_negation_are_carried_out(save, fixed):
    z = torch.randn(5, dtype=torch.complex64)
    state = {"z": z, "conj": z.conj(), "neg": torch._neg_view(torch.randn(4))}
    assert_identical(fixed(save(state)), state)
    assert_identical(ckpttool.load(state), state)


def special_tensors():
    dense = torch.randn(4, 6).relu()
    scales, zeros = torch.rand(4, dtype=torch.float64) + 0.1, torch.arange(4)
    return {
        "qint8": torch.quantize_per_tensor(dense, 0.1, 3, torch.qint8),
        "qint32": torch.quantize_per_tensor(dense, 0.1, 3, torch.qint32),
        "quint4": torch.quantize_per_tensor(dense, 0.2, 1, torch.quint4x2),
        "channels": torch.quantize_per_channel(dense, scales, zeros, 0, torch.quint8),
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 2)),
    }


@pytest.mark.filterwarnings("ignore")
def test_quantized_and_sparse_tensors_survive(save, fixed, run_cli):
    state = special_tensors()
    source = save(state)
    for got in (fixed(source), ckpttool.load(source), ckpttool.load(state)):
        assert_identical(got, state)
    assert ckpttool.diff(source, state).ok
    assert [change.key for change in ckpttool.diff(source, special_tensors()).changes] == list(
        state
    )
    assert (
        "cannot hold qint8 (quantized" in run_cli("convert", source, "x.safetensors", expect=2).said
    )


@pytest.mark.filterwarnings("ignore")
def test_nested_tensors_survive(save):
    parts = [torch.randn(2, 3), torch.randn(1, 3)]
    got = ckpttool.load(save({"w": torch.nested.nested_tensor(parts)}))["w"]
    assert_identical(dict(enumerate(got.unbind())), dict(enumerate(parts)))


def test_sparse_indices_out_of_range_are_refused(save):
    wild = torch.sparse_coo_tensor([[99]], [1.0], (2,), check_invariants=False)
    with pytest.raises(ckpttool.CheckpointError, match="cannot build w"):
        ckpttool.load(save({"w": wild}))


def test_a_transposed_tensor_is_packed_without_room_for_a_temporary_file(
    save, run_cli, tmp_path, monkeypatch
):
    state = {"w": torch.randn(1100, 2100).t()}
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
        run_cli("convert", save(state), "out.safetensors")
    assert_identical(load_file(tmp_path / "out.safetensors"), state)


@pytest.mark.parametrize("name", [name for name in numbers.FORMATS if hasattr(torch, name)])
def test_float8_is_read_and_rounded_as_by_torch(name):
    dtype = getattr(torch, name)
    every = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    torch.testing.assert_close(
        torch.from_numpy(numbers.every_value(name)), every, rtol=0, atol=0, equal_nan=True
    )
    halves = torch.arange(1 << 16) << 16  # with their neighbours: every tie, and both its sides
    wide = torch.cat([halves - 1, halves, halves + 1]).to(torch.int32).view(torch.float32)
    wide = wide[(wide.abs() <= every.nan_to_num(0, 0, 0).max()) & (wide.abs() > 1e-37)]
    ours = torch.from_numpy(numbers.bits_of(wide.numpy(), name))
    assert torch.equal(ours, wide.to(dtype).view(torch.uint8))
