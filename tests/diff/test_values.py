import math

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckpttool
from tests.models import Language, Net, trained

NAN, INF = math.nan, math.inf


def change(a, b, **options):
    changes = ckpttool.diff({"w": a}, {"w": b}, **options).changes
    return changes[0] if changes else None


def test_each_kind_of_change(save):
    ones = torch.ones(2)
    a = {
        "same": ones,
        "extra": ones,
        "shape": torch.ones(3),
        "dtype": ones.half(),
        "value": ones * 3,
    }
    b = dict.fromkeys(["same", "shape", "dtype", "value", "gone"], ones)

    diff = ckpttool.diff(save(a), save(b, "b.pth"))

    assert {c.key: c.kind for c in diff.changes} == {
        "extra": "unexpected",
        "shape": "shape",
        "dtype": "dtype",
        "value": "value",
        "gone": "missing",
    }
    assert not diff.ok and "1 missing" in str(diff)
    with pytest.raises(TypeError, match=r"\.ok"):
        bool(diff)


def test_without_values_ok_means_would_load(net):
    half = trained(1).half().state_dict()
    assert not ckpttool.diff(half, net.state_dict()).ok
    for diff in (ckpttool.diff(half, net.state_dict(), values=False), ckpttool.diff(half, net)):
        assert diff.ok and {change.kind for change in diff.changes} == {"dtype"}
    assert ckpttool.diff(net, trained(1)).ok and not ckpttool.diff(net, trained(1), values=True).ok
    assert ckpttool.diff(nn.DataParallel(net), net, values=True).ok
    with pytest.raises(ckpttool.CheckpointError, match="meta"):
        ckpttool.diff(net, Net().to("meta"), values=True)


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float64,
        torch.float32,
        torch.float16,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.complex64,
    ],
)
@pytest.mark.parametrize("changed", [slice(None), slice(-1, None)])
def test_the_numbers_match_torch_in_float64(dtype, changed):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    b = torch.randn(1_200_000, dtype=wide)
    a = b.clone()
    a[changed] += 1
    a, b = a.to(dtype), b.to(dtype)

    found, gap = change(a, b), a.to(wide) - b.to(wide)

    assert found.max_abs == pytest.approx(gap.abs().max().item(), rel=1e-6)
    assert found.rel_l2 == pytest.approx((gap.norm() / b.to(wide).norm()).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("a", "b", "dtype", "max_abs"),
    [
        ([NAN, INF, 0.0], [-NAN, INF, -0.0], torch.float32, None),
        ([NAN, 1.0], [NAN, 3.0], torch.float32, 2.0),
        ([NAN, 1.0], [1.0, 1.0], torch.float32, INF),
        ([INF], [-INF], torch.float32, INF),
        ([2.0**-149], [0.0], torch.float32, 2.0**-149),
        ([2.0**127], [-(2.0**127)], torch.float32, 2.0**128),
        ([2**62 + 1], [2**62], torch.int64, 1),
        ([2**63 - 1], [-(2**63)], torch.int64, 2**64 - 1),
        ([0], [255], torch.uint8, 255),
        ([True], [False], torch.bool, 1),
        ([complex(NAN, 1)], [complex(NAN, 2)], torch.complex64, INF),
    ],
)
def test_awkward_values_are_exact(a, b, dtype, max_abs):
    found = change(torch.tensor(a, dtype=dtype), torch.tensor(b, dtype=dtype))
    assert (found and found.max_abs) == max_abs


def test_tolerances_are_those_of_isclose():
    a, b = torch.tensor([101.0, 0.5]), torch.tensor([100.0, 0.0])
    for rtol, atol in [(0.02, 0), (0, 0.5), (0.005, 0.5), (0, 1), (0.004, 0.5)]:
        assert (change(a, b, rtol=rtol, atol=atol) is None) == torch.allclose(a, b, rtol, atol)
    assert change(a, torch.tensor([INF, 0.0]), rtol=1, atol=1)


def test_strides_do_not_matter_but_a_transpose_does():
    square = torch.randn(5, 5)
    assert change(square.t().contiguous().t(), square) is None
    assert "transposed" in str(ckpttool.diff({"w": square.t()}, {"w": square}))


def test_other_entries_are_compared_too():
    def kinds(a, b, key):
        states = ({"w": torch.ones(1), key: value} for value in (a, b))
        return [(c.key, c.kind) for c in ckpttool.diff(*states).changes]

    assert kinds({"a": [NAN, torch.ones(2)]}, {"a": [NAN, torch.ones(2)]}, "_extra_state") == []
    assert kinds({"a": torch.ones(2)}, {"a": torch.zeros(2)}, "_extra_state") == [
        ("_extra_state", "value")
    ]
    assert kinds(3, 4, "epoch") == [("epoch", "value")]


def test_a_difference_in_ties_is_a_note(save, tmp_path):
    state = trained(factory=Language).state_dict()
    save_file({key: value.clone() for key, value in state.items()}, tmp_path / "b.safetensors")
    diff = ckpttool.diff(save(state), tmp_path / "b.safetensors")
    assert diff.ok and [note.code for note in diff.notes] == ["ties-differ"]


def test_the_report_says_which_file_is_wrapped(net, save, run_cli):
    save(nn.DataParallel(net).state_dict(), "swa_model.pth")
    save(net.state_dict(), "last_epoch_model.pth")
    said = run_cli("diff", "swa_model.pth", "last_epoch_model.pth").said
    assert "swa_model.pth is wrapped, which is why only last_epoch_model.pth loads" in said


def test_the_chart_folds_blocks_and_fits_a_screen(save, run_cli):
    b = {f"layers.{n}.{name}.weight": torch.ones(4) for n in range(200) for name in "abcdefghijkl"}
    a = {key: value * (1.5 if int(key.split(".")[1]) >= 150 else 1) for key, value in b.items()}
    save(a), save(b, "b.pth")

    lines = run_cli("diff", "a.pth", "b.pth", expect=1).stdout.splitlines()

    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert [line.split() for line in lines[-2:]] == [
        ["layers.{0..149}", "same"],
        ["layers.{150..199}", "0.5", "#" * 20],
    ]
    listing = run_cli("diff", "a.pth", "b.pth", "--all", expect=1).stdout
    assert all(key in listing for key in a if a[key][0] != 1)
