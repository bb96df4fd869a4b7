"""Float8 weights with scales, against the weights that were quantized."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ckpttool
from tests.oracle import assert_identical

FP8 = torch.float8_e4m3fn


def quantized(shape, block, name="weight_scale_inv"):
    """The state of one layer, and the weight that it stands for."""
    counts = [-(-size // step) for size, step in zip(shape[-2:], block, strict=True)]
    weight, scale = torch.randn(shape).to(FP8), torch.rand(*shape[:-2], *counts) + 0.5
    spread = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    state = {"0.weight": weight, f"0.{name}": scale, "0.input_scale": torch.ones(())}
    return state, weight.float() * spread[..., : shape[-2], : shape[-1]]


@pytest.fixture
def folder(tmp_path):
    def write(state, block=None, name="fp8"):
        (tmp_path / name).mkdir()
        save_file(state, tmp_path / name / "model.safetensors")
        settings = {"quant_method": "fp8", "weight_block_size": block}
        config = {"dtype": "float16", "quantization_config": settings}
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("shape", "block", "stated"),
    [((256, 130), (128, 128), False), ((200, 200), (100, 100), True), ((192, 40), (32, 8), False),
     ((3, 130, 300), (128, 128), True), ((1500, 700), (128, 128), True), ((6, 5), (1, 5), False),
     ((6, 5), (6, 5), False), ((6, 256), (1, 128), True),
     ((6, 300), (1, 128), False), ((96, 96), (64, 64), True)],
)  # fmt: skip
def test_fold_applies_the_scales(shape, block, stated, folder, run_cli, tmp_path):
    state, wanted = quantized(shape, block)
    source = folder(state, block if stated else None)
    run_cli("convert", source, "out/", "--fold", "--dtype", "bfloat16")
    assert_identical(load_file(tmp_path / "out/model.safetensors"), {"0.weight": wanted.bfloat16()})
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"dtype": "bfloat16"}


def test_a_block_that_could_be_either_of_two_is_no_guess(folder, refusal):
    state, wanted = quantized((96, 96), (64, 64))
    assert refusal("convert", folder(state), "out/", "--fold") == "unsupported-value"
    steps = [{"fold": "*", "kind": "fp8", "block": [64, 64]}]
    assert_identical(ckpttool.load(state, recipe=steps), {"0.weight": wanted})


@pytest.mark.parametrize("name", ["weight_scale", "scale_weight"])
@pytest.mark.parametrize("shape", [(), (1,), (6,), (6, 1)])
def test_a_scale_for_the_tensor_or_for_each_row(name, shape):
    weight, scale = torch.randn(6, 6).to(FP8), torch.rand(shape) + 0.5
    state = ckpttool.load({"weight": weight, name: scale}, recipe=[{"fold": "*", "kind": "fp8"}])
    assert_identical(state, {"weight": weight.float() * scale.reshape(-1, 1)})


def test_whatever_would_ignore_the_scales_is_refused(folder, refusal, run_cli, tmp_path):
    source = folder(quantized((200, 200), (100, 100))[0], [100, 100])
    other = folder(quantized((200, 200), (100, 100))[0], [100, 100], "other")
    cast = "convert", source, "out.pth", "--dtype"
    assert refusal(*cast, "float32") == refusal(*cast, "float8_e4m3fn") == "scaled-fp8"
    assert refusal(*cast, "float32", "--exclude", "*scale*") == "scaled-fp8"
    assert refusal("average", source, other, "-o", "out.pth") == "scaled-fp8"
    model = nn.Sequential(nn.Linear(200, 200, bias=False))
    for options in ({"strict": False}, {"exclude": ["*scale*"]}):
        with pytest.raises(ckpttool.CheckpointError) as caught:
            ckpttool.load_into(model, source, **options)
        assert caught.value.code == "scaled-fp8"
    run_cli("convert", source, "kept/", "--dtype", "bfloat16", "--keep-dtype", "0.weight*")
    assert "quantization_config" in (tmp_path / "kept/config.json").read_text()


@pytest.mark.filterwarnings("ignore")
def test_the_advice_is_to_fold_and_gives_the_right_weights(folder, run_cli, save, fixed):
    state, wanted = quantized((200, 200), (100, 100))
    source, plain = folder(state, [100, 100]), save({"0.weight": wanted})
    (cause,) = run_cli("diff", source, "--like", plain, "--json", expect=1).json["result"]["causes"]
    assert (cause["code"], cause["flags"]) == ("scaled-fp8", ["--fold"])
    causes = run_cli("diff", plain, source, "--json", expect=1).json["result"]["causes"]
    assert causes[0]["code"] == "scaled-fp8" and not causes[0]["flags"]
    run_cli("diff", plain, source, "--fold")

    ckpttool.load_into(model := nn.Sequential(nn.Linear(200, 200, bias=False)), source, auto=True)

    assert torch.equal(model[0].weight, wanted)
    fixed(source, "--fold", "--save-recipe", "r.toml")
    assert_identical(fixed(save(state, "alone.pth"), "--recipe", "r.toml"), {"0.weight": wanted})


@pytest.mark.parametrize(
    ("folded", "kept"),
    [("fp8", None), ("fp8", "norm"), ("fp8", "lora"), ("norm", None), ("norm", "fp8")],
)
def test_fold_is_advised_only_if_the_target_keeps_no_parts(folded, kept, run_cli, save, fixed):
    scaled, weight = quantized((6, 5), (6, 5))
    g, v = torch.rand(3, 1) + 0.5, torch.randn(3, 6)
    shapes = {"base_layer": (2, 3), "lora_A.default": (1, 3), "lora_B.default": (2, 1)}
    stored = {
        "fp8": scaled,
        "norm": {"1.weight_g": g, "1.weight_v": v},
        "lora": {f"2.{name}.weight": torch.randn(shape) for name, shape in shapes.items()},
        None: {},
    }
    plain = {"fp8": {"0.weight": weight}, "norm": {"1.weight": g * v / v.norm(dim=1, keepdim=True)}}
    source, wanted = save(stored[folded] | stored[kept]), plain[folded] | stored[kept]
    like = "--like", save(wanted, "b.pth")

    said = run_cli("diff", source, *like, "--save-recipe", "r.toml", "--json", expect=1).json

    (cause,) = said["result"]["causes"]
    written = fixed(source, *like, *(cause["flags"] or ["--recipe", "r.toml"]))
    torch.testing.assert_close(
        *({key: value.float() for key, value in one.items()} for one in (written, wanted))
    )
    assert cause["flags"] == ([] if kept else ["--fold"])


def test_scales_that_do_not_cover_the_weight_are_refused(folder, refusal):
    source = folder(quantized((200, 200), (100, 100))[0], [64, 64])
    assert refusal("convert", source, "out.pth", "--fold") == "unsupported-value"


def test_casting_to_float8_is_a_warning_and_a_kept_key_keeps_its_tie(run_cli, save):
    shared = torch.randn(4, 4)
    path = save({"embed.weight": shared, "head.weight": shared, "fc.weight": torch.randn(4, 4)})
    flags = "--dtype", "float8_e4m3fn", "--keep-dtype", "embed.*", "--json"
    assert "unscaled-fp8" in run_cli("convert", path, "out.pth", *flags).codes
    assert [v.dtype for v in ckpttool.load("out.pth").values()] == [torch.float32] * 2 + [FP8]


def test_the_step_passes_plain_weights_but_not_lost_scales():
    weight, steps = torch.ones(2, 2).to(torch.float8_e4m3fn), [{"fold": "*", "kind": "fp8"}]
    scaled = {"fc.weight": weight, "fc.weight_scale": torch.tensor(3.0)}
    state = ckpttool.load(scaled, recipe=steps, dequantize=True)
    assert torch.equal(state["fc.weight"], torch.full((2, 2), 3.0))
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load({"fc.weight": weight}, recipe=steps)
    assert caught.value.code == "bad-recipe"
