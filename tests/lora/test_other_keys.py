"""A folder is refused just where `from_pretrained` would not find its keys."""

import re

import pytest
import torch

from tests.lora.conftest import adapted, assert_same_logits, llama, opened, saved, transformers

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 24, "num_key_value_heads": 2}
TEXT = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Two whose modules ckpttool knows, one that it does not, and two that transformers respells.
CLASSES = ["LlamaForCausalLM", "BertForMaskedLM", "PhiForCausalLM"]
CLASSES += ["MixtralForCausalLM", "ViTForImageClassification"]

CHANGES = {
    "none": lambda state: state,
    "prefixed": lambda state: {f"net.{key}": value for key, value in state.items()},
    "a layer short": lambda state: {k: v for k, v in state.items() if ".1." not in k},
    "a layer more": lambda state: {
        **state,
        **{k.replace(".1.", ".2."): v.clone() for k, v in state.items() if ".1." in k},
    },
    "another model": lambda state: torch.nn.Linear(3, 3).state_dict(),
}


def built(name, **settings):
    kind = getattr(transformers(), name)
    own = {"image_size": 8, "patch_size": 4} if "ViT" in name else TEXT
    torch.manual_seed(0)
    return kind(kind.config_class(**SIZES, **own, **settings)).eval()


def is_found(model, folder):
    _, loading = type(model).from_pretrained(folder, output_loading_info=True)
    return not loading["missing_keys"] and not loading["unexpected_keys"]


@pytest.mark.parametrize("has_weights", [True, False])
@pytest.mark.parametrize("name", CLASSES)
def test_the_verdict_is_that_of_from_pretrained(name, has_weights, run_cli, save, tmp_path):
    base = saved(model := built(name), tmp_path / "base")
    assert "other-keys" not in run_cli("convert", base, "copy/", "--json").codes
    if not has_weights:
        (base / "model.safetensors").unlink()
    for change, changed in CHANGES.items():
        flags = "--config-from", base, "--force", "--allow", "other-keys", "--json"
        said = run_cli("convert", save(changed(model.state_dict())), "out/", *flags)
        assert ("other-keys" not in said.codes) == is_found(model, "out") == (change == "none")


@pytest.mark.parametrize(
    "flags",
    [
        "--rename model.layers model.blocks",
        "--exclude *.bias",
        "--exclude lm_head.*",
        "--rename model net",
    ],
)
def test_rules_that_break_a_folder_are_refused(flags, refusal, tmp_path):
    saved(built("PhiForCausalLM"), tmp_path / "base")
    assert refusal("convert", "base", "out/", *flags.split()) == "other-keys"
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["BertModel", "BertForSequenceClassification"])
def test_another_head_on_the_same_network_passes(name, run_cli, save, tmp_path):
    base = saved(built("BertForMaskedLM"), tmp_path / "base")
    run_cli("convert", save((model := built(name)).state_dict()), "out/", "--config-from", base)
    assert is_found(model, "out")


def test_the_hint_writes_the_right_folder(run_cli, save, tmp_path):
    saved(model := llama(), tmp_path / "base")
    path = save(CHANGES["prefixed"](model.state_dict()))
    said = run_cli("convert", path, "out/", "--config-from", "base", "--json", expect=2)
    flags = re.search(r"--model \S+ --auto", said.json["error"]["hint"])[0]
    run_cli("fix", path, *flags.split(), "-o", "fitted/")
    assert_same_logits(opened("fitted"), model, 0)


def test_whispers_head_is_untied(tmp_path, run_cli):
    sizes = {"vocab_size": 37, "d_model": 12, "encoder_layers": 1, "decoder_layers": 1}
    tokens = dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0
    )
    config = transformers().WhisperConfig(**sizes, **tokens, max_source_positions=4)
    saved(model := transformers().WhisperForConditionalGeneration(config), tmp_path / "base")
    saved(tuned := adapted(model, target_modules=["q_proj", "proj_out"]), tmp_path / "lora")
    run_cli("convert", "base", "out/", "--lora", "lora")
    merged = opened(tmp_path / "out", "WhisperForConditionalGeneration")
    batch = {"input_features": torch.randn(1, 80, 8), "decoder_input_ids": torch.tensor([[1, 5]])}
    torch.testing.assert_close(merged(**batch).logits, tuned(**batch).logits, rtol=0, atol=1e-4)
