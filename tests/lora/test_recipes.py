"""The recipe steps for LoRA and FP8, bases with other names, and the hints for them."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ckpttool
from tests.lora.conftest import adapted, assert_same_logits, llama, opened, saved, transformers

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def factors(module, name=""):
    return {f"{module}.lora_{side}{name}.weight": torch.randn(shape)
            for side, shape in (("A", (2, 4)), ("B", (4, 2)))}  # fmt: skip


def test_a_recipe_of_version_1_keeps_its_meaning(tmp_path):
    inside, apart = factors("wrapped", ".default"), factors("base_model.model.conv1d")
    save_file(apart, tmp_path / "adapter.safetensors")
    plain, eight = torch.randn(4, 4), torch.randn(4, 4).to(torch.float8_e4m3fn)
    state = {"scaled.weight": eight, "scaled.weight_scale_inv": torch.tensor([[2.0], [3.0]])}
    state |= {"wrapped.base_layer.weight": plain, **inside, "conv1d.weight": plain.clone()}

    recipe = shutil.copy(Path(__file__).with_name("version1.toml"), tmp_path)

    got = ckpttool.load(state, recipe=recipe)

    (a, b), (c, d) = inside.values(), apart.values()
    wanted = {
        "scaled.weight": eight.float() * torch.tensor([[2.0], [2.0], [3.0], [3.0]]),
        "wrapped.weight": plain + 4 / 2**0.5 * b @ a,
        "conv1d.weight": plain + 6 / 2 * (d @ c).T,
    }
    torch.testing.assert_close(dict(got), wanted)


def test_the_command_that_compare_suggests_keeps_the_merge(run_cli, save, tmp_path):
    (tmp_path / "one.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    net = nn.Sequential()\n"
        "    net.add_module('body', nn.Sequential(nn.Linear(4, 4, bias=False)))\n"
        "    return net\n"
    )
    weight, adapter = torch.randn(4, 4), factors("base_model.model.old.0")
    save_file(adapter, tmp_path / "adapter.safetensors")
    a, b = adapter.values()
    save({"old.0.weight": weight}, "a.pth"), save({"body.0.weight": weight + b @ a}, "b.pth")
    (tmp_path / "r.toml").write_text(
        'version = 1\nsteps = [{lora = "adapter.safetensors", alpha = 2, transposed = []}]'
    )
    model = "--model", "one.py:build", "--input-shape", "2,4"

    said = run_cli("compare", "a.pth", "b.pth", *model, "--recipe", "r.toml", "--json", expect=2)

    run_cli(*shlex.split(said.json["error"]["hint"].split("`")[1])[1:])
    run_cli("compare", "fitted.pth", "b.pth", *model)


@pytest.mark.parametrize("settings", [{"target_modules": ["dense", "lm_head", "embed_out"]},
    {"target_modules": ["dense"], "modules_to_save": ["lm_head", "embed_out"]}])  # fmt: skip
def test_a_head_that_the_file_names_otherwise_is_merged(settings, run_cli, tmp_path):
    config = transformers().GPTNeoXConfig(**SIZES, vocab_size=37)
    base = transformers().GPTNeoXForCausalLM(config).eval()
    tuned = adapted(base, **settings)
    base, adapter = saved(base, tmp_path / "base"), saved(tuned, tmp_path / "adapter")
    assert "adapter-adds" not in run_cli("convert", base, "out/", "--lora", adapter, "--json").codes
    assert_same_logits(opened(tmp_path / "out"), tuned)


def test_the_hint_for_a_base_whose_keys_transformers_renames(run_cli, tmp_path):
    config = transformers().ViTConfig(**SIZES, image_size=8, patch_size=4)
    base, image = transformers().ViTForImageClassification(config).eval(), torch.randn(1, 3, 8, 8)
    tuned = adapted(base, target_modules=["q_proj", "query"])
    saved(base, tmp_path / "base"), saved(tuned, tmp_path / "adapter")
    first = run_cli("convert", "base", "out/", "--lora", "adapter", "--json", expect=None)
    if first.exit_code:  # older releases rename nothing
        run_cli(*shlex.split(first.json["error"]["hint"].split("`")[1])[1:])
        run_cli("convert", "renamed", "out/", "--lora", "adapter")
    merged = opened(tmp_path / "out", "AutoModelForImageClassification")
    torch.testing.assert_close(merged(image).logits, tuned(image).logits)


def test_a_classifiers_config_names_its_class(run_cli, tmp_path):
    base = saved(llama(tie_word_embeddings=True, pad_token_id=0), tmp_path / "base")
    model = transformers().AutoModelForSequenceClassification.from_pretrained(base)
    tuned = adapted(model, task_type="SEQ_CLS")
    run_cli("convert", base, "out/", "--lora", saved(tuned, tmp_path / "adapter"))
    (name,) = json.loads((tmp_path / "out/config.json").read_text())["architectures"]
    assert_same_logits(opened(tmp_path / "out", name), tuned)


def test_a_folder_with_unmerged_layers_is_refused_until_they_are_folded(run_cli, tmp_path):
    tuned, run = adapted(llama(), use_rslora=True), tmp_path / "run"
    saved(tuned, run / "lora_adapter")  # as verl lays it out
    tuned.config.save_pretrained(run / "huggingface")
    torch.save(tuned.state_dict(), run / "model.pt")
    fix = "fix", run, "--json"
    assert run_cli(*fix, "--auto", "-o", "plain/", expect=2).error == "other-keys"
    run_cli(*fix, "--fold", "-o", "out/")
    assert_same_logits(opened(tmp_path / "out"), tuned)
