"""Only the bytes that kept keys use are written and loaded."""

import itertools
import random

import pytest
import torch

import ckpttool
from tests.oracle import assert_identical, stock_load
from tests.tensor.test_tensors import random_view


@pytest.fixture(params=["fix", "keep-container", "load", "load from memory"])
def without_secret(request, save, fixed):
    def run(state):
        if request.param.startswith("load"):
            source = state if "memory" in request.param else save(state)
            return ckpttool.load(source, exclude=["secret"])
        flags = ["--keep-container"] * (request.param == "keep-container")
        return fixed(save(state), "--exclude", "secret", *flags)

    return run


def stored(tensor):
    """Every element of the tensor's storage."""
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


def test_a_flat_buffer_is_left_behind_and_ties_stay(without_secret):
    flat = torch.arange(5000.0)
    kept = {"a": flat[8:24].view(4, 4), "tie": flat[8:24].view(4, 4), "b": flat[20:30]}
    kept |= {"far": flat[4000:4003], "none": flat[:0]}

    result = without_secret({"secret": flat[100:], **kept})

    assert_identical(result, kept)
    assert [len(stored(result[key])) for key in kept] == [22, 22, 22, 3, 0]
    result["a"].fill_(-1)
    assert (result["tie"] == -1).all() and result["b"].tolist()[3:5] == [-1, 24]


def test_interleaved_values_go_too(without_secret):
    q, secret, v = torch.arange(1.0, 61).view(5, 12).split(4, dim=1)
    result = without_secret({"q": q, "secret": secret, "v": v.t()})
    assert_identical(result, {"q": q, "v": v.t()})
    assert [len(stored(tensor)) for tensor in result.values()] == [20, 20]


@pytest.mark.parametrize("seed", range(10))
def test_any_views_keep_their_values_and_overlaps_and_nothing_else(without_secret, seed):
    rng, flat = random.Random(seed), torch.arange(1.0, 2501)
    kept = {f"view{n}": random_view(flat, rng) for n in range(rng.choice([2, 3, 6]))}
    used = {key: set(view.flatten().tolist()) for key, view in kept.items()}

    result = without_secret({"secret": flat, **kept})

    assert_identical(result, kept)
    for key, tensor in result.items():
        assert set(stored(tensor).tolist()) <= {0.0}.union(*used.values()), key
    for a, b in itertools.combinations(kept, 2):
        if used[a] & used[b]:
            assert result[a].untyped_storage().data_ptr() == result[b].untyped_storage().data_ptr()


def test_a_buffer_that_is_used_in_full_stays_one(save, run_cli, tmp_path):
    first, second = torch.arange(10.0).split([4, 6])
    run_cli("fix", save({"a": first, "b": second}))
    result = stock_load(tmp_path / "a.fixed.pth")
    assert len(stored(result["a"])) == 10 and result["b"].storage_offset() == 4
