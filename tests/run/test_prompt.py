"""`compare --prompt`, against figures computed here from transformers' own models."""

import json
import shutil

import pytest
import torch

from tests.lora.conftest import adapted, llama, opened, saved, transformers
from tests.oracle import pasted

TEXT = "w5 w9 w30 w7 w2 w11 w20"


def with_tokenizer(folder, words=30, swapped=(), begins=False):
    tokenizers = pytest.importorskip("tokenizers")
    numbers = {f"w{number}": number for number in range(words + 1)}
    numbers.update(zip(swapped, [numbers[word] for word in reversed(swapped)], strict=True))
    own = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "w0"))
    own.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if begins:
        template = tokenizers.processors.TemplateProcessing
        own.post_processor = template(single="w1 $A", special_tokens=[("w1", 1)])
    transformers().PreTrainedTokenizerFast(tokenizer_object=own).save_pretrained(folder)
    return folder


@pytest.fixture
def base(tmp_path):
    return with_tokenizer(saved(llama(), tmp_path / "base"))


def test_the_figures_are_those_of_the_next_tokens(base, tmp_path, run_cli):
    tuned = with_tokenizer(saved(adapted(llama()).merge_and_unload(), tmp_path / "tuned"))
    tokens = torch.tensor([[int(word[1:]) for word in TEXT.split()]])
    a, b = (opened(one)(tokens).logits[0].detach().log_softmax(-1) for one in (tuned, base))
    result = run_cli("compare", tuned, base, "--prompt", TEXT, "--json", expect=1).json["result"]
    changed = int((a.argmax(-1) != b.argmax(-1)).sum())
    assert changed and result["predictions"] == {"total": 7, "changed": changed}
    wanted = torch.nn.functional.kl_div(a, b, log_target=True, reduction="batchmean")
    assert result["kl"] == pytest.approx(float(wanted), rel=1e-4)
    assert f"{7 - changed} of 7" in run_cli("compare", tuned, base, "--prompt", TEXT, expect=1).said


def test_a_bare_file_takes_its_models_tokenizer(base, run_cli, refusal):
    torch.save(llama().state_dict(), "bare.pth")
    line = "compare", "bare.pth", base, "--prompt", TEXT, "--model"
    assert run_cli(*line, f"hf:{base}", "--json").json["result"]["kl"] == 0
    assert refusal(*line, "tests.lora.conftest:llama") == "usage"


@pytest.mark.parametrize("fault", [{"swapped": ("w3", "w4")}, {"begins": True}])
def test_tokenizers_must_agree(base, tmp_path, run_cli, fault):
    other = with_tokenizer(shutil.copytree(base, tmp_path / "other"), **fault)
    found = run_cli("compare", other, base, "--prompt", TEXT, "--json", expect=2)
    assert found.error == "other-tokens"
    run_cli("compare", other, base, *pasted(found.json["error"]["hint"], "--input-shape", 1))


def test_added_tokens_are_named(base, tmp_path, run_cli):
    other = with_tokenizer(shutil.copytree(base, tmp_path / "other"), words=32)
    assert "added-tokens" in run_cli("compare", other, base, "--prompt", TEXT, "--json").codes


def test_no_tokenizer_is_made_up(base, tmp_path, refusal):
    bare = saved(llama(), tmp_path / "bare")
    assert refusal("compare", bare, bare, "--prompt", TEXT) == "no-tokenizer"
    assert refusal("compare", base, base, "--prompt", "") == "usage"


def test_a_tokenizers_own_code_is_not_run(base, tmp_path, run_cli):
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    run_cli("compare", base, base, "--prompt", TEXT, expect=None)
    assert not (tmp_path / "ran").exists()


def test_an_encoder_and_a_decoder(tmp_path, run_cli):
    sizes = {"vocab_size": 37, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1}
    model = transformers().T5ForConditionalGeneration(transformers().T5Config(**sizes))
    folder = with_tokenizer(saved(model, tmp_path / "t5"))
    assert run_cli("compare", folder, folder, "--prompt", TEXT, "--json").json["result"]["kl"] == 0


@pytest.mark.parametrize("name", ["Mixtral", "GPTNeoX"])
def test_folders_whose_keys_transformers_converts(tmp_path, run_cli, name):
    sizes = {"vocab_size": 37, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1}
    config = getattr(transformers(), f"{name}Config")(**sizes, num_attention_heads=8)
    model = getattr(transformers(), f"{name}ForCausalLM")(config)
    base = with_tokenizer(saved(model, tmp_path / "base"))
    saved(tuned := adapted(model, target_modules="all-linear"), tmp_path / "lora")
    merged = with_tokenizer(saved(tuned.merge_and_unload(), tmp_path / "merged"))
    run_cli("compare", base, merged, "--lora", "lora", "--prompt", TEXT)
    run_cli("compare", base, merged, "--prompt", TEXT, expect=1)


def test_an_adapter_that_unties_the_head(tmp_path, run_cli):
    base = with_tokenizer(saved(model := llama(tie_word_embeddings=True), tmp_path / "base"))
    saved(adapted(model, modules_to_save=["embed_tokens", "lm_head"]), tmp_path / "lora")
    run_cli("convert", base, "out/", "--lora", "lora")
    line = "compare", base, "out", "--lora", "lora", "--prompt", TEXT
    hint = run_cli(*line, "--json", expect=2).json["error"]["hint"]
    run_cli(*line, *pasted(hint, "--model", 1))


def test_tables_that_transformers_does_not_save(tmp_path, run_cli):
    sizes = {"vocab_size": 37, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers().MarianConfig(**sizes, pad_token_id=0, decoder_start_token_id=0)
    folder = with_tokenizer(saved(transformers().MarianMTModel(config), tmp_path / "marian"))
    run_cli("convert", folder, "half/", "--dtype", "bfloat16")
    run_cli("compare", "half", folder, "--prompt", TEXT)


@pytest.mark.parametrize("fault", [{"swapped": ("w3", "w4")}, {"words": 32}])
def test_diff_sees_another_vocabulary(base, tmp_path, run_cli, fault):
    other = shutil.copytree(base, tmp_path / "other")
    assert "configs-differ" not in run_cli("diff", base, other, "--json").codes
    assert "configs-differ" in run_cli("diff", base, with_tokenizer(other, **fault), "--json").codes
