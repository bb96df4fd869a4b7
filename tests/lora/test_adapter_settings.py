"""Where an adapter's scale is kept, and what other versions of peft and other files spell."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.lora.conftest import adapted, assert_same_logits, llama, opened, saved, transformers
from tests.lora.test_model_folders import names_in


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def edit_adapter(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_an_old_pefts_update_is_not_scaled_with_the_embedding(
    run_cli, refusal, peft, tmp_path, monkeypatch
):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    if not hasattr(transformers(), "Gemma3TextConfig"):
        pytest.skip("needs a later transformers")
    model = transformers().Gemma3ForCausalLM(
        transformers().Gemma3TextConfig(vocab_size=37, **sizes)
    )
    monkeypatch.setattr(
        peft.tuners.lora.Embedding, "_get_embed_scale", lambda _: None, raising=False
    )
    trained = adapted(model, target_modules=["embed_tokens"])
    saved(model, tmp_path / "base")
    edit_adapter(saved(trained, tmp_path / "run"), peft_version=None)
    run_cli("convert", "base", "out/", "--lora", "run")
    assert_same_logits(opened("out"), trained)
    (tmp_path / "run/adapter_config.json").unlink()
    assert refusal("convert", "base", "o/", "--lora", "run", "--lora-alpha", 7) == "adapter-setting"


@pytest.mark.parametrize("component", ["", "unet."])
def test_diffusers_keeps_the_scale_in_the_header(save, fixed, refusal, run_cli, component):
    down, up = torch.randn(4, 6), torch.randn(5, 4)
    factors = {f"{component}fc.lora_A.weight": down, f"{component}fc.lora_B.weight": up}
    for name, alpha in (("l.safetensors", 6), ("m.safetensors", 2)):
        config = {f"{component}lora_alpha": alpha, f"{component}use_rslora": True}
        save_file(factors, name, {"lora_adapter_metadata": json.dumps(config)})
    merged = fixed(save({"fc.weight": torch.zeros(5, 6)}), "--lora", "l.safetensors")
    torch.testing.assert_close(merged["fc.weight"], 3 * up @ down)
    assert "configs-differ" in run_cli("diff", "l.safetensors", "m.safetensors", "--json").codes
    assert refusal("convert", "l.safetensors", "l.pth") == "adapter-setting"


@pytest.mark.parametrize("settings", [{"bias": "all"}, {"modules_to_save": ["LayerNorm"]}])
def test_a_base_that_says_gamma_and_beta(run_cli, tmp_path, settings):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers().BertConfig(vocab_size=37, num_hidden_layers=1, **sizes)
    model = transformers().BertForSequenceClassification(config)
    path = saved(model, tmp_path / "base") / "model.safetensors"
    old = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for key, value in load_file(path).items()
    }
    save_file(old, path, {"format": "pt"})
    trained = adapted(model, target_modules=["query"], task_type="SEQ_CLS", **settings)
    run_cli("convert", "base", "out/", "--lora", saved(trained, tmp_path / "run"))
    assert load_file("out/model.safetensors").keys() == old.keys()
    assert_same_logits(opened("out", "AutoModelForSequenceClassification"), trained)


def test_alphas_pair_up_with_the_adapters(run_cli, refusal, tmp_path):
    model, flags = llama(), []
    saved(model, tmp_path / "base")
    for seed, alpha in ((1, 11), (2, 2)):
        trained = adapted(model, seed, lora_alpha=alpha)
        edit_adapter(saved(trained, tmp_path / f"run{seed}"), lora_alpha=1)
        model, flags = (
            trained.merge_and_unload(),
            [*flags, "--lora", f"run{seed}", "--lora-alpha", alpha],
        )
    run_cli("fix", "base", "-o", "out/", *flags, "--save-recipe", "r.toml")
    run_cli("convert", "base", "again/", "--recipe", "r.toml")
    for out in ("out", "again"):
        assert_same_logits(opened(out), model)
    assert refusal("convert", "base", "three/", *flags, "--lora-alpha", 5) == "usage"


def test_an_adapter_is_never_cut_into_shards(run_cli, peft, tmp_path):
    saved(trained := adapted(llama()), tmp_path / "run")
    run_cli("convert", "run", "out", "--max-shard-size", "100B")
    assert names_in(tmp_path / "out") == names_in(tmp_path / "run")
    assert_same_logits(peft.PeftModel.from_pretrained(llama(), "out"), trained, 0)


def test_velora_is_a_plain_lora(run_cli, peft, tmp_path):
    if not hasattr(peft, "VeloraConfig"):
        pytest.skip("needs a later peft")
    trained = adapted(llama(), velora_config=peft.VeloraConfig(num_groups=4))
    saved(llama(), tmp_path / "base")
    run_cli("convert", "base", "out/", "--lora", saved(trained, tmp_path / "run"))
    assert_same_logits(opened("out"), trained)
