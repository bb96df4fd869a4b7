"""Adapters on models whose files transformers renames, cuts, joins or reorders as it loads them."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import ckpttool
from tests.lora.conftest import adapted, assert_same_logits, llama, opened, saved, transformers

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2}
PICTURE = {"image_size": 8, "patch_size": 4}
PIXELS = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def loading():
    transformers()
    return pytest.importorskip("transformers.core_model_loading")


@pytest.fixture
def vit(loading, tmp_path):
    library = transformers()
    model = library.ViTForImageClassification(library.ViTConfig(**SIZES, **PICTURE))
    saved(model, tmp_path / "base")
    tuned = adapted(model, target_modules=["q_proj", "fc2"], modules_to_save=["fc1"])
    saved(tuned, tmp_path / "adapter")
    return tuned


def assert_keys_stay():
    before, after = (load_file(f"{name}/model.safetensors") for name in ("base", "out"))
    assert before.keys() == after.keys()


def assert_sees_as(tuned):
    model = opened("out", "ViTForImageClassification")
    torch.testing.assert_close(model(PIXELS).logits, tuned(PIXELS).logits, rtol=0, atol=1e-4)


def test_wrappers_need_no_torch_and_two_towers_are_told_apart(loading, run_cli, tmp_path):
    library = transformers()
    config = library.LlavaConfig(
        vision_config=library.CLIPVisionConfig(**SIZES, **PICTURE),
        text_config=library.LlamaConfig(**SIZES, vocab_size=37),
    )
    saved(model := library.LlavaForConditionalGeneration(config), tmp_path / "base")
    tuned = adapted(model, modules_to_save=["multi_modal_projector", "lm_head"])
    saved(tuned, tmp_path / "adapter")
    code = (
        "import sys, ckpttool; ckpttool.convert('base', 'out/', lora='adapter'); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_keys_stay()
    got = opened("out", "LlavaForConditionalGeneration").state_dict()
    torch.testing.assert_close(got, tuned.merge_and_unload().state_dict())


def test_other_names_follow_transformers_mapping(vit, run_cli):
    run_cli("convert", "base", "out/", "--lora", "adapter")
    assert_keys_stay()
    assert_sees_as(vit)


def test_without_transformers_they_are_refused(vit, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert refusal("convert", "base", "out/", "--lora", "adapter") == "mismatch"


def test_code_that_the_config_names_is_not_run(vit, run_cli, tmp_path):
    (tmp_path / "base/own.py").write_text("open('ran', 'w')")
    config = json.loads((path := tmp_path / "base/config.json").read_text())
    named = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    path.write_text(json.dumps(config | named | {"attn_implementation": "no_such_kernel"}))
    run_cli("convert", "base", "out/", "--lora", "adapter")
    assert not (tmp_path / "ran").exists()
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    assert_sees_as(vit)


@pytest.mark.parametrize(
    "fields", [{"model_type": "unknown"}, {"hidden_size": "wide"}, {"num_hidden_layers": 10**9}]
)
def test_a_config_that_cannot_be_built_is_refused(fields, vit, refusal, tmp_path):
    path = tmp_path / "base/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    assert refusal("convert", "base", "out/", "--lora", "adapter") == "mismatch"


def conversions(loading):
    """Ways to store a Llama, from the operations that transformers' own mappings use."""
    converter, qkv = loading.WeightConverter, ["q_proj", "k_proj", "v_proj"]
    mlp = ["gate_proj.weight", "up_proj.weight"]
    rope = loading.PermuteForRope(permute_layer_names=qkv[:2])
    return {
        "fused and permuted": converter("wqkv", qkv, [loading.Chunk(0), rope]),
        "interleaved": converter("w13.weight", mlp, [loading.Interleave(0), loading.Chunk(0)]),
        "apart": converter(["top.weight", "low.weight"], "up_proj.weight", [loading.Concatenate()]),
        "transposed": converter("kernel", "o_proj.weight", [loading.Transpose()]),
    }


@pytest.fixture
def stored_with(loading, monkeypatch, tmp_path):
    """Save a Llama whose file this conversion loads, and an adapter. Returns the PeftModel."""
    from transformers import conversion_mapping

    def save(conversion, **settings):
        conversion_mapping.get_checkpoint_conversion_mapping("llama")  # which fills the table
        table = conversion_mapping._checkpoint_conversion_mapping_cache
        monkeypatch.setitem(table, "llama", [conversion])
        model = llama(num_key_value_heads=2, num_attention_heads=2, intermediate_size=24)
        saved(model, tmp_path / "base")
        saved(tuned := adapted(model, **settings), tmp_path / "adapter")
        return tuned

    return save


@pytest.mark.parametrize("way", ["fused and permuted", "interleaved", "apart", "transposed"])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "v_proj", "o_proj", "up_proj"], "use_dora": True},
        {"target_modules": ["down_proj"], "modules_to_save": ["k_proj", "o_proj", "up_proj"]},
    ],
)
def test_converted_projections(way, settings, loading, stored_with, run_cli):
    tuned = stored_with(conversions(loading)[way], **settings)
    assert load_file("base/model.safetensors").keys() != llama().state_dict().keys()
    run_cli("convert", "base", "out/", "--lora", "adapter", "--allow", "other-keys")  # for a Llama
    assert_keys_stay()
    assert_same_logits(opened("out"), tuned)


def test_an_unknown_conversion_is_refused_by_name(loading, stored_with, run_cli):
    class Scramble(loading.Transpose):
        pass

    stored_with(loading.WeightConverter("kernel", "q_proj.weight", [Scramble()]))
    with pytest.raises(ckpttool.CheckpointError, match="Scramble") as caught:
        ckpttool.convert("base", "out/", lora="adapter")
    assert caught.value.code == "unsupported-format"


def test_the_hint_blames_a_recipe_that_ran_first(run_cli, tmp_path):
    saved(model := llama(), tmp_path / "base")
    saved(adapted(model), tmp_path / "adapter")
    step = '{ rename = "model.layers", to = "model.blocks" }'
    (recipe := tmp_path / "r.toml").write_text(f"version = 1\nsteps = [{step}]")
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load("base", recipe=recipe, lora="adapter")
    hint = caught.value.hint
    assert caught.value.code == "mismatch" and "transformers" not in hint
    pasted = hint[hint.index("{") : hint.index("}") + 1]
    recipe.write_text(f"version = 1\nsteps = [{pasted}, {step}]")
    wanted = ckpttool.load("base", lora="adapter", rename={"model.layers": "model.blocks"})
    torch.testing.assert_close(ckpttool.load("base", recipe=recipe), wanted)
