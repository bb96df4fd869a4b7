"""`--dequantize` with the other options, and on what it does not understand."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from tests.lora.conftest import adapted, assert_same_logits, gpt2, llama, opened, saved
from tests.quantized import folders
from tests.quantized.folders import edit_settings, wide_llama
from tests.safety.mutation import exercise_folder

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.fixture
def gptq(tmp_path):
    """The model that the folder `q` stands for, which is also saved as `plain`."""
    wanted = folders.as_gptq(model := wide_llama(), tmp_path / "q")
    model.load_state_dict(wanted)
    return opened(saved(model, tmp_path / "plain"))


def edit_tensors(folder, change):
    state = {key: one.clone() for key, one in load_file(folder / "model.safetensors").items()}
    change(state)
    save_file(state, folder / "model.safetensors")


@pytest.mark.parametrize("build", [wide_llama, gpt2])
def test_an_adapter_that_was_trained_on_4_bits(tmp_path, run_cli, build):
    quantized = folders.by_bitsandbytes(build(), tmp_path / "q", **NF4)
    saved(tuned := adapted(quantized, target_modules="all-linear"), tmp_path / "lora")
    refused = run_cli("convert", "q", "out/", "--lora", "lora", "--json", expect=2)
    assert "--dequantize" in refused.json["error"]["hint"]
    run_cli("convert", "q", "out/", "--lora", "lora", "--dequantize")
    assert_same_logits(opened(tmp_path / "out"), tuned, 1e-3)


def test_the_sum_is_rounded_once(tmp_path, gptq):
    ckpttool.convert(tmp_path / "q", f"{tmp_path}/wide/", dequantize=True, dtype="float32")
    saved(tuned := adapted(opened(tmp_path / "wide")), tmp_path / "lora")
    ckpttool.convert(tmp_path / "q", f"{tmp_path}/out/", dequantize=True, lora=tmp_path / "lora")
    key = "model.layers.0.self_attn.q_proj.weight"
    wanted = tuned.merge_and_unload().state_dict()[key].half()
    assert (opened(tmp_path / "out").state_dict()[key] != wanted).float().mean() < 0.01


def test_what_is_refused_without_it_names_it(gptq, tmp_path, run_cli):
    cast = run_cli("convert", "q", "out/", "--dtype", "bfloat16", "--json", expect=2)
    assert "--dequantize" in cast.json["error"]["hint"]
    assert "--dequantize" in run_cli("fix", "q", "--like", "plain", "-o", "a.pth", expect=1).said
    run_cli("fix", "q", "--like", "plain", "-o", "a.pth", "--dequantize")
    run_cli("diff", "a.pth", "plain")


def test_diff_and_compare_see_through_it(tmp_path, run_cli):
    folders.by_bitsandbytes(wide_llama(), tmp_path / "q", **NF4)
    for sides in (("q", "q-plain"), ("q-plain", "q")):
        changes = run_cli("diff", *sides, "--dequantize", "--json", expect=1).json["result"][
            "changes"
        ]
        assert len(changes) == 7 and {one["kind"] for one in changes} == {"value"}
    assert "dequantized" in run_cli("convert", "q", "out/", "--dequantize", "--json").codes
    assert "configs-differ" not in run_cli("diff", "out", "q", "--dequantize", "--json").codes
    run_cli("compare", "out", "q", "--dequantize", "--input-shape", "1,5:int64")


def test_a_recipe_holds_it(gptq, tmp_path, run_cli):
    run_cli("diff", "q", "plain", "--dequantize", "--save-recipe", "r.toml")
    for number, source in enumerate((["q"], ["q", "--dequantize"], ["plain"])):
        run_cli("convert", *source, f"out{number}/", "--recipe", "r.toml")
        assert_same_logits(opened(tmp_path / f"out{number}"), gptq, 0)


def test_plain_weights_stay(tmp_path, run_cli):
    saved(llama(), tmp_path / "plain")
    run_cli("convert", "plain", "out/", "--dequantize")
    assert_same_logits(opened(tmp_path / "out"), llama(), 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"checkpoint_format": "marlin"},
        {"quant_method": "hqq"},
        {"quant_method": "awq", "version": "gemv"},
        {"bits": 8},
        {"pack_dtype": "int16"},
    ],
)
def test_other_packings_are_refused(gptq, tmp_path, refusal, run_cli, settings):
    edit_settings(tmp_path / "q", **settings)
    assert refusal("convert", "q", "out/", "--dequantize") == "unsupported-format"
    assert "uncounted-tensors" in run_cli("inspect", "q", "--json").codes


def test_an_unknown_setting_is_refused_by_name(gptq, tmp_path, run_cli):
    edit_settings(tmp_path / "q", rotation="hadamard")
    found = run_cli("convert", "q", "out/", "--dequantize", "--json", expect=2)
    assert found.error == "quantizer-setting" and "rotation" in found.json["error"]["message"]


def test_rotated_activations_are_refused(tmp_path, refusal):
    folders.by_compressed_tensors(wide_llama(), tmp_path / "q", (["Linear"], "W8A8"))
    rotation = {"config_groups": {"u": {"apply": [{"targets": ["Linear"], "location": "input"}]}}}
    edit_settings(tmp_path / "q", transform_config=rotation)
    assert refusal("convert", "q", "out/", "--dequantize") == "unsupported-format"


LAYER = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda state: state.pop(f"{LAYER}.qzeros"), "damaged"),
        (lambda state: state[f"{LAYER}.g_idx"].fill_(-1), "damaged"),
        (lambda state: state.update({f"{LAYER}.weight": torch.ones(96, 64)}), "collision"),
        (lambda state: state.update({"model.act.scales": torch.ones(96)}), "unsupported-format"),
    ],
)
def test_parts_that_do_not_add_up(gptq, tmp_path, refusal, change, code):
    edit_tensors(tmp_path / "q", change)
    assert refusal("convert", "q", "out/", "--dequantize") == code
    assert not (tmp_path / "out").exists()


def test_a_bare_file_needs_its_config(gptq, tmp_path, run_cli):
    (tmp_path / "q/model.safetensors").rename(tmp_path / "bare.safetensors")
    line = "convert", "bare.safetensors", "out/", "--dequantize"
    assert "--config-from" in run_cli(*line, "--json", expect=2).json["error"]["hint"]
    run_cli(*line, "--config-from", "q")
    assert_same_logits(opened(tmp_path / "out"), gptq, 0)


@pytest.mark.parametrize("name", folders.SAMPLES)
def test_mutations_end_in_a_result_or_an_error(tmp_path, name):
    folders.SAMPLES[name](tmp_path / "q")
    assert exercise_folder(tmp_path / "q", tmp_path, random.Random(0), 25, dequantize=True)


def test_each_component_of_a_pipeline_follows_its_own_config(gptq, tmp_path, run_cli):
    (pipe := tmp_path / "pipe").mkdir()
    (tmp_path / "q").rename(pipe / "first")
    wanted = folders.as_awq(wide_llama(), pipe / "second")
    index = dict.fromkeys(("first", "second"), ("transformers", "LlamaForCausalLM"))
    (pipe / "model_index.json").write_text(json.dumps({"_class_name": "Pipe", **index}))
    sets = run_cli("inspect", "pipe", "--json").json["result"]["weights"]
    assert [list(one["quantized"]) for one in sets] == [["GPTQ int4"], ["AWQ int4"]]
    run_cli("convert", "pipe", "out/", "--dequantize")
    assert_same_logits(opened(tmp_path / "out/first"), gptq, 0)
    torch.testing.assert_close(dict(opened(tmp_path / "out/second").state_dict()), wanted)


def test_a_whole_state_dict_with_conv1d_layers(tmp_path, run_cli):
    quantized = folders.by_bitsandbytes(gpt2(), tmp_path / "q", **NF4)
    torch.save((tuned := adapted(quantized, target_modules="all-linear")).state_dict(), "whole.pt")
    flags = "--dequantize", "--fold", "--lora-alpha", 7, "--config-from", "q"
    run_cli("convert", "whole.pt", "out/", *flags)
    assert_same_logits(opened(tmp_path / "out"), tuned, 1e-3)


def test_an_adapter_on_a_quantized_head(tmp_path, run_cli):
    settings = NF4 | {"llm_int8_skip_modules": ["o_proj"]}
    quantized = folders.by_bitsandbytes(wide_llama(), tmp_path / "q", **settings)
    saved(tuned := adapted(quantized, target_modules=["q_proj", "lm_head"]), tmp_path / "lora")
    run_cli("convert", "q", "out/", "--dequantize", "--lora", "lora")
    assert_same_logits(opened(tmp_path / "out"), tuned, 1e-3)
