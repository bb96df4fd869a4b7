"""Each layout gives its library's values, and a folder that transformers opens."""

import copy
import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ckpttool
from ckpttool._tensor.computed import Computed
from tests.lora.conftest import gpt2, llama, opened
from tests.quantized import folders
from tests.quantized.folders import wide_llama


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that each tensor is computed in many parts, as a large one is."""
    monkeypatch.setattr(Computed, "block_size", 512)


def assert_dequantizes(folder, wanted, rtol=0):
    ckpttool.convert(folder, out := f"{folder}-out/", dequantize=True)
    with open(f"{out}config.json") as file:
        assert "quantization_config" not in json.load(file)
    torch.testing.assert_close(opened(out).state_dict(), dict(wanted), rtol=rtol, atol=0)
    twice = ckpttool.load(folder, dequantize=True, recipe=[{"fold": "*", "kind": "quantized"}])
    torch.testing.assert_close(twice, ckpttool.load(folder, dequantize=True), rtol=0, atol=0)
    (summary,) = ckpttool.inspect(folder).to_dict()["weights"]
    assert summary["quantized"]
    assert summary["parameters"] == sum(one.numel() for one in opened(out).parameters())


@pytest.mark.parametrize(
    ("build", "dtype", "settings"),
    [
        (wide_llama, torch.bfloat16, {"quant_type": "nf4", "use_double_quant": True}),
        (wide_llama, torch.float16, {"quant_type": "fp4"}),
        (wide_llama, torch.bfloat16, {"quant_type": "nf4", "quant_storage": "bfloat16"}),
        (llama, torch.float32, {"quant_type": "nf4"}),  # blocks cross rows, and the last is short
        (gpt2, torch.float32, {"quant_type": "nf4"}),  # Conv1D, square and not
    ],
)
def test_bitsandbytes_in_4_bits(tmp_path, build, dtype, settings):
    settings = {f"bnb_4bit_{name}": value for name, value in settings.items()}
    model = build().to(dtype)
    quantized = folders.by_bitsandbytes(model, tmp_path / "q", load_in_4bit=True, **settings)
    wanted = folders.dequantized_by_bitsandbytes(quantized, model).state_dict()
    assert_dequantizes(tmp_path / "q", wanted)


@pytest.mark.parametrize("build", [wide_llama, gpt2])
def test_bitsandbytes_in_8_bits(tmp_path, build):
    quantized = folders.by_bitsandbytes(model := build(), tmp_path / "q", load_in_8bit=True)
    wanted = folders.dequantized_by_bitsandbytes(quantized, model).state_dict()
    assert_dequantizes(tmp_path / "q", wanted, rtol=1e-6)


def grouped(bits, **more):
    return {"num_bits": bits, "strategy": "group", "group_size": 32} | more


@pytest.mark.parametrize(
    "groups",
    [
        *([(["Linear"], preset)] for preset in ("W8A8", "FP8", "FP8_DYNAMIC", "NVFP4", "MXFP4A16")),
        *([(["Linear"], grouped(bits, symmetric=False))] for bits in (2, 3, 4, 5, 8)),
        [(["Linear"], {"num_bits": 4, "strategy": "channel"})],
        [(["Linear"], {"num_bits": 8, "strategy": "tensor"})],
        [(["Linear"], {"type": "float", "strategy": "block", "block_structure": [16, 32]})],
        [(["re:.*mlp.*proj"], grouped(4)), (["re:.*attn.*proj"], grouped(8, group_size=16))],
        [(["re:.*mlp.*proj"], "NVFP4A16"), (["re:.*attn.*proj"], "FP8_DYNAMIC")],
    ],
    ids=str,
)
def test_compressed_tensors(tmp_path, groups):
    wanted = folders.by_compressed_tensors(wide_llama().bfloat16(), tmp_path / "q", *groups)
    assert_dequantizes(tmp_path / "q", wanted, rtol=2**-7)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("settings", [{"desc_act": True}, {"checkpoint_format": "gptq_v2"}])
def test_gptq(tmp_path, bits, settings):
    wanted = folders.as_gptq(wide_llama(), tmp_path / "q", bits, **settings)
    assert_dequantizes(tmp_path / "q", wanted)


@pytest.mark.pretrained  # GPTQModel is built from its source, with many dependencies
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_as_gptqmodel_packs_it(tmp_path, bits):
    library = pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    linear, groups = nn.Linear(96, 64, bias=False).half(), torch.randperm(96).int() // 32
    layer = TorchLinear(bits, 32, False, True, 96, 64, bias=False, register_buffers=True)
    scales, zeros = torch.rand(64, 3) / 2**bits + 1e-3, torch.randint(2**bits, (64, 3))
    layer.pack_block(linear, scales, zeros, groups)
    layer.post_init()
    wanted = layer.dequantize_weight().T.clone()
    convert_gptq_v2_to_v1_format_module(layer, library.QuantizeConfig(bits=bits, group_size=32))
    save_file({f"fc.{k}": v for k, v in layer.state_dict().items()}, tmp_path / "model.safetensors")
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": bits, "group_size": 32}))
    assert torch.equal(ckpttool.load(tmp_path, dequantize=True)["fc.weight"], wanted)


def test_gptq_with_its_settings_in_their_own_file(tmp_path):
    wanted = folders.as_gptq(wide_llama(), folder := tmp_path / "q")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    state = load_file(folder / "model.safetensors")
    save_file(
        {k: v.clone() for k, v in state.items() if "g_idx" not in k}, folder / "model.safetensors"
    )
    assert_dequantizes(folder, wanted)
    assert not (tmp_path / "q-out/quantize_config.json").exists()


def test_awq(tmp_path):
    assert_dequantizes(tmp_path / "q", folders.as_awq(wide_llama(), tmp_path / "q"))


def test_mxfp4(tmp_path):
    assert_dequantizes(tmp_path / "q", folders.as_mxfp4(tmp_path / "q"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_torchs_tensors(tmp_path, axis):
    if not hasattr(torch, "quantize_per_channel"):
        pytest.skip("this torch has no quantized tensors")
    plain = torch.randn(40, 6, 3)
    if axis is None:
        codes = torch.quantize_per_tensor(plain, 0.03, 120, torch.quint8)
    else:
        scales, zeros = torch.rand(plain.shape[axis]) / 9, torch.randint(9, plain.shape[axis:][:1])
        codes = torch.quantize_per_channel(plain, scales, zeros, axis, torch.qint8)
    torch.save({"a.weight": codes}, tmp_path / "q.pth")
    found = ckpttool.load(tmp_path / "q.pth", dequantize=True)
    torch.testing.assert_close(found["a.weight"], codes.dequantize())


def test_torchs_dynamically_quantized_modules(tmp_path):
    library = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4, bias=False))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantized = library.quantize_dynamic(copy.deepcopy(model), {nn.Linear})
        torch.save(quantized.state_dict(), tmp_path / "q.pth")
        ckpttool.load_into(model, tmp_path / "q.pth", dequantize=True)
        torch.testing.assert_close(model[2].weight, quantized[2].weight().dequantize())
        torch.testing.assert_close(model(x := torch.randn(5, 8)), quantized(x), atol=0.02, rtol=0)
