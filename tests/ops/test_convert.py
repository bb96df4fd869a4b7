import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import ckpttool
from tests.models import Gain, Holder, Labelled, Language, trained
from tests.oracle import assert_identical, stock_load

DTYPES = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
# Torch 2.16 rounds float64 in one step, and so differs from earlier releases right beside a tie.
ROUNDS_THROUGH_FLOAT32 = torch.tensor(1 + 2**-11 + 2**-40, dtype=torch.float64).half() == 1


@pytest.mark.parametrize("to", DTYPES)
@pytest.mark.parametrize("start", DTYPES)
def test_casts_are_bit_identical_to_torch(save, run_cli, tmp_path, start, to):
    dtype = getattr(torch, to)
    # Every 16-bit pattern, the ties halfway between them, and numbers just beside those ties.
    patterns = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
    exact = torch.cat([patterns.view(kind).double() for kind in (torch.half, torch.bfloat16)])
    ties = (exact[1:] + exact[:-1]) / 2
    beside = ties * (1 + 1e-10) if ROUNDS_THROUGH_FLOAT32 else ties
    values = torch.cat([exact, ties, beside, torch.randn(300_000).double()]).to(
        getattr(torch, start)
    )
    values = values.double()[values.double().abs() <= torch.finfo(dtype).max].to(values.dtype)
    state = {
        "w": values,
        "steps": torch.tensor(3),
        "mask": torch.tensor([True]),
        "z": torch.tensor([1j]),
    }

    run_cli("convert", save(state), "b.pth", "--dtype", to)

    assert_identical(stock_load(tmp_path / "b.pth"), {**state, "w": values.to(dtype)})


def test_overflow_is_refused_by_key_but_infinities_pass(save, run_cli, tmp_path):
    mask = torch.tensor([float("-inf"), float("nan"), 65519.0])
    run_cli("convert", save({"mask": mask}), "b.pth", "--dtype", "float16")
    torch.testing.assert_close(stock_load(tmp_path / "b.pth")["mask"], mask.half(), equal_nan=True)
    source = save({"mask": mask, "big": torch.tensor([float("nan"), -65520.0])})
    assert (
        "big holds -65520" in run_cli("convert", source, "c.pth", "--dtype", "fp16", expect=2).said
    )
    assert (
        "mask holds -inf"
        in run_cli("convert", source, "c.pth", "--dtype", "float8_e4m3fn", expect=2).said
    )
    assert not (tmp_path / "c.pth").exists()


def test_ties_stay_tied_in_a_zip_and_are_written_out_in_safetensors(save, run_cli, tmp_path):
    model = trained(factory=Language)
    part = torch.randn(9)[2:5]
    source = save(
        {**model.state_dict(), "turned": model.mix.weight.detach().t(), "a": part, "b": part[:]}
    )
    want = {key: value.bfloat16() for key, value in stock_load(source).items()}
    for name in ("b.pth", "b.safetensors"):
        run_cli("convert", source, name, "--dtype", "bfloat16")
    got = stock_load(tmp_path / "b.pth")
    assert_identical(got, want)
    for one, other in (("embed.weight", "out.weight"), ("mix.weight", "turned"), ("a", "b")):
        assert got[one].data_ptr() == got[other].data_ptr()
    assert_identical(load_file(tmp_path / "b.safetensors"), want, ordered=False)


def test_safetensors_keeps_the_sources_metadata(net, run_cli, tmp_path):
    save_file(nn.DataParallel(net).state_dict(), tmp_path / "a.safetensors", {"author": "é"})
    run_cli("convert", "a.safetensors", "b.safetensors", "--no-unwrap")
    with safe_open(tmp_path / "b.safetensors", "pt") as file:
        assert file.metadata() == {"author": "é", "format": "pt"}
        assert "module.stem.weight" in file.keys()  # noqa: SIM118


def test_what_safetensors_cannot_hold_is_never_dropped_in_silence(net, save, run_cli):
    said = run_cli("convert", save(Labelled().state_dict()), "b.safetensors", expect=2).said
    assert "cannot hold _extra_state" in said and "--exclude _extra_state" in said
    assert run_cli("convert", save(net.state_dict()), "b.safetensors", "--json").codes == []
    command = "convert", save(Gain().state_dict()), "c.safetensors", "--json"
    assert run_cli(*command, expect=2).error == "version-dropped"
    assert run_cli(*command, "--allow", "version-dropped").codes == ["version-dropped"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["b.onnx"],
        ["b.GGUF"],
        ["b.pth", "--dtype", "int8"],
        ["b", "--max-shard-size", "big"],
        ["b", "--max-shard-size", "0"],
    ],
)
def test_bad_arguments_write_nothing(net, save, run_cli, tmp_path, arguments):
    run_cli("convert", save(net.state_dict()), *arguments, expect=2)
    assert [path.name for path in tmp_path.iterdir()] == ["a.pth"]


@pytest.mark.parametrize("suffix", [".jit", ".PTL", ".pte", ".torchscript", ".mlpackage", ".ort"])
def test_a_suffix_that_promises_a_program_is_refused(save, refusal, run_cli, tmp_path, suffix):
    source = save({"w": torch.ones(2)}, f"a{suffix}")
    assert refusal("convert", source, f"b{suffix}") == "unsupported-format"
    assert refusal("fix", source, "--keep-container", "-o", f"b{suffix}") == "unsupported-format"
    run_cli("fix", source)
    assert {path.name for path in tmp_path.iterdir()} == {source.name, "a.fixed.pth"}


@pytest.mark.parametrize(
    "arguments",
    [
        ["out.safetensor"],
        ["out.sft"],
        ["out.torchscript.pt"],
        ["out.mlpackage/"],
        ["out.safetensors", "--max-shard-size", "1KB"],
    ],
)
def test_a_name_that_suggests_another_format_is_refused(save, run_cli, refusal, arguments):
    command = "convert", save({"w": torch.ones(2)}), *arguments
    assert refusal(*command) == "misleading-name"
    assert "misleading-name" in run_cli(*command, "--allow", "misleading-name", "--json").codes


@pytest.mark.parametrize("name", ["from.safetensors.pth", "out.pth.tar", "out", "out.ep3"])
def test_any_other_name_is_torchs(save, run_cli, name):
    assert run_cli("convert", save({"w": torch.ones(2)}), name, "--json").codes == []


def test_only_the_exact_name_is_extra_state(save, run_cli, tmp_path):
    state = {"a._extra_state": torch.ones(2), "a.has_extra_state": torch.full((2,), 1e5)}
    paths = save(state), save({key: 3 * value for key, value in state.items()}, "b.pth")

    run_cli("convert", paths[0], "cast.pth", "--dtype", "float64")
    cast = stock_load(tmp_path / "cast.pth")
    assert [value.dtype for value in cast.values()] == [torch.float32, torch.float64]
    run_cli("average", *paths, "-o", "mean.pth")
    assert [value[0] for value in stock_load(tmp_path / "mean.pth").values()] == [3, 2e5]
    model = Holder(a=Holder(has_extra_state=nn.Parameter(torch.ones(2)))).half()
    with pytest.raises(ckpttool.CheckpointError, match="overflow"):
        ckpttool.load_into(model, paths[0], exclude="a._extra_state")
