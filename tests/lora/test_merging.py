"""`--lora`, judged by the outputs of the model that peft trained."""

import dataclasses
import json
import random
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ckpttool
from ckpttool._weights.lora import settings as known
from tests.lora.conftest import (
    adapted,
    assert_same_logits,
    gpt2,
    llama,
    opened,
    saved,
    transformers,
)
from tests.oracle import assert_identical, flip_a_bit_of, stock_load
from tests.safety.mutation import exercise_folder


def tied():
    return llama(tie_word_embeddings=True)


def biased():
    return llama(attention_bias=True)


EMBED = ["embed_tokens", "q_proj"]
CASES = {
    "plain": (llama, {}),
    "every linear": (llama, {"target_modules": "all-linear"}),
    "rslora": (llama, {"use_rslora": True}),
    "dora": (llama, {"use_dora": True, "target_modules": ["q_proj", "down_proj"]}),
    "dora on an embedding": (llama, {"use_dora": True, "target_modules": EMBED}),
    "patterns": (
        llama,
        {
            "rank_pattern": {"v_proj": 5},
            "alpha_pattern": {"proj": 99, r"^model.layers.1.*.q_proj": 2, "q_proj": 20},
        },
    ),
    "embedding and head": (llama, {"target_modules": [*EMBED, "lm_head"]}),
    "modules to save": (llama, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "biases": (biased, {"bias": "all", "lora_bias": True}),
    "own biases": (biased, {"bias": "lora_only"}),
    "tokens": (llama, {"trainable_token_indices": [30, 5, 2]}),
    "tokens by layer": (llama, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [7]}}),
    "tied tokens": (tied, {"trainable_token_indices": [30, 5, 2]}),
    "tied embedding": (tied, {"target_modules": EMBED}),
    "tied head": (tied, {"target_modules": ["lm_head", "q_proj"]}),
    "tied, both": (tied, {"target_modules": [*EMBED, "lm_head"]}),
    "tied, head saved": (tied, {"modules_to_save": ["lm_head"]}),
    "tied, embedding saved": (tied, {"modules_to_save": ["embed_tokens"]}),
    "tie kept": (tied, {"target_modules": EMBED, "ensure_weight_tying": True}),
    "tie kept, saved": (tied, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "conv1d": (gpt2, {"target_modules": ["c_attn", "c_proj"]}),
    "conv1d and head": (gpt2, {"target_modules": ["c_proj", "lm_head"]}),
    "conv1d with dora": (gpt2, {"target_modules": ["c_proj", "c_fc"], "use_dora": True}),
    "gaussian": (llama, {"init_lora_weights": "gaussian"}),
    "orthogonal": (llama, {"init_lora_weights": "orthogonal", "r": 4}),
    "mica": (llama, {"init_lora_weights": "mica"}),
    "nora": (llama, {"init_lora_weights": "nora"}),
}


@pytest.fixture
def pair(tmp_path):
    """Save a base and its adapter as `base` and `adapter`; returns the trained model."""

    def make(build=llama, **settings):
        base = build()
        saved(base, tmp_path / "base")
        saved(trained := adapted(base, **settings), tmp_path / "adapter")
        return trained

    return make


@pytest.fixture
def merge(run_cli):
    def convert(*flags, expect=0, out="out/"):
        flags = "--lora", "adapter", *flags, "--force", "--json"
        return run_cli("convert", "base", out, *flags, expect=expect)

    return convert


def edit_config(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("name", CASES)
def test_the_merged_folder_computes_what_was_trained(name, pair, merge):
    build, settings = CASES[name]
    trained = pair(build, **settings)
    said = merge()
    assert_same_logits(opened("out"), trained)
    assert "merged" in said.codes and all(n["level"] == "info" for n in said.json["notes"])
    is_untied = name.startswith(("tied e", "tied h", "tied,", "conv1d and"))
    assert ("untied" in said.codes) == is_untied
    assert opened("out").config.tie_word_embeddings == (build in (tied, gpt2) and not is_untied)


@pytest.mark.parametrize("name", [n for n in CASES if "tokens" not in n and n != "patterns"])
def test_a_whole_peft_state_is_folded(name, run_cli, refusal, save, tmp_path):
    build, settings = CASES[name]
    trained = adapted(build(), **settings)
    path = save(nn.DataParallel(trained).state_dict())
    said = run_cli("fix", path, "--json")
    assert "unmerged-lora" in said.codes and "adapter" not in said.codes
    assert refusal("convert", path, "out.pth", "--fold") == "alpha-unknown"

    run_cli(
        "convert", path, "out.pth", "--fold", "--lora-alpha", 7 * 3**0.5 if name == "rslora" else 7
    )

    plain = (
        build(tie_word_embeddings=False)
        if build is gpt2
        else biased()
        if build is biased
        else llama()
    )
    plain.load_state_dict(stock_load(tmp_path / "out.pth"))
    assert_same_logits(plain, trained)


def test_a_bfloat16_base_gets_pefts_bits_or_else_all_of_the_update(pair, merge, tmp_path):
    trained = pair(lambda: llama().bfloat16(), target_modules="all-linear")
    merge("--dtype", "float32", out="wide/")
    exact = trained.get_base_model().model.layers[0].mlp.up_proj
    wanted = exact.base_layer.weight.float() + exact.get_delta_weight("default")
    wide = load_file(tmp_path / "wide/model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    torch.testing.assert_close(wide, wanted, rtol=0, atol=1e-6)

    merge()

    ours, theirs = opened("out").state_dict(), trained.merge_and_unload().state_dict()
    differing = sum((ours[key] != value).sum() for key, value in theirs.items())
    assert ours["lm_head.weight"].dtype == torch.bfloat16 and differing <= 2  # beside a tie


@pytest.mark.parametrize("build", [llama, tied])
@pytest.mark.parametrize(
    "settings", [{}, {"trainable_token_indices": [38]}, CASES["tied, both"][1]]
)
def test_a_grown_vocabulary_comes_with_its_size_and_tokenizer(build, settings, merge, tmp_path):
    saved(base := build(), tmp_path / "base")
    base.resize_token_embeddings(40)
    saved(trained := adapted(base, **settings), tmp_path / "adapter", save_embedding_layers=True)
    for name in ("base", "adapter"):
        (tmp_path / name / "tokenizer.json").write_text(name)
    for flags in ([], ["--config-from", "base"]):
        merge(*flags)
        assert_same_logits(opened("out"), trained)
        assert (tmp_path / "out/tokenizer.json").read_text() == "adapter"


@pytest.mark.parametrize("targets", [["c_attn", "c_proj"], ["c_proj", "wte"]])
def test_a_base_without_its_prefix(targets, merge, tmp_path):
    saved((base := gpt2()).transformer, tmp_path / "base")
    saved(
        trained := adapted(base, target_modules=targets, task_type="CAUSAL_LM"),
        tmp_path / "adapter",
    )
    merge()
    assert_same_logits(opened("out"), trained)


def test_an_adapter_of_the_bare_network(merge, tmp_path):
    saved(base := llama(), tmp_path / "base")
    saved(trained := adapted(base.model), tmp_path / "adapter")
    merge()
    base.model = trained
    assert_same_logits(opened("out"), base)


def test_a_new_head_comes_with_its_labels(merge, tmp_path):
    saved(base := tied(), tmp_path / "base")
    model = llama("LlamaForSequenceClassification", num_labels=3, tie_word_embeddings=True)
    model.model = base.model
    saved(
        trained := adapted(model, task_type="SEQ_CLS", target_modules=EMBED), tmp_path / "adapter"
    )
    assert "adapter-adds" in merge().codes
    assert_same_logits(opened("out", "AutoModelForSequenceClassification"), trained)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.c1, self.c2 = nn.Conv1d(2, 4, 3), nn.Conv2d(1, 4, (3, 2), stride=(1, 2))
        self.c3, self.fc = nn.Conv3d(1, 2, 1), nn.Linear(4, 4)
        self.attention = nn.MultiheadAttention(4, 2)

    def forward(self, x):
        x = self.c3(self.c2(self.c1(x)[:, None])[:, None]).reshape(-1, 1, 4)
        return self.fc(self.attention(x, x, x)[0])


@pytest.mark.parametrize("use_dora", [False, True])
def test_convolutions_and_attention_in_a_plain_module(use_dora, fixed, save, tmp_path):
    base, x = Mixed(), torch.randn(1, 2, 10)
    targets = ["c1", "c2", "c3", "fc"] + ["attention"] * (not use_dora)
    saved(trained := adapted(base, target_modules=targets, use_dora=use_dora), tmp_path / "adapter")
    for source, flags in (
        (save(base.state_dict()), ["--lora", "adapter"]),
        (save(trained.state_dict(), "whole.pth"), ["--fold", "--lora-alpha", 7]),
    ):
        shutil.copy(tmp_path / "adapter/adapter_config.json", tmp_path)  # for peft's version
        (model := Mixed()).load_state_dict(fixed(source, *flags))
        torch.testing.assert_close(model(x), trained(x))


@pytest.mark.parametrize(
    ("version", "times"), [(None, 2), ("0.21.3", 2), ("0.22.0", 1), ("1.0", 1)]
)
def test_an_attentions_output_counts_as_its_peft_trained_it(version, times, fixed, save, tmp_path):
    """The factors are those that peft 0.15.0 to 0.22.0 give, by their own outputs."""
    base, config = Mixed(), tmp_path / "adapter/adapter_config.json"
    trained = adapted(base, target_modules=["attention"], alpha_pattern={"attention": 5})
    saved(trained, tmp_path / "adapter")
    config.write_text(json.dumps({**json.loads(config.read_text()), "peft_version": version}))
    update = trained.attention.base_layer.out_proj.get_delta_weight("default")
    merged = fixed(save(base.state_dict()), "--lora", "adapter")["attention.out_proj.weight"]
    torch.testing.assert_close(merged, base.attention.out_proj.weight + times * update)


def test_large_matrices_are_merged_block_by_block(fixed, save, tmp_path):
    base = nn.Sequential(nn.Embedding(3001, 301), nn.Linear(301, 2003))
    trained = adapted(base, target_modules=["0", "1"], use_dora=True)
    saved(trained, tmp_path / "adapter", save_embedding_layers=False)
    state = fixed(save(base.state_dict()), "--lora", "adapter")
    torch.testing.assert_close(state, trained.merge_and_unload().state_dict())


def test_adapters_are_merged_in_turn(pair, merge, tmp_path):
    first = pair(use_dora=True).merge_and_unload()
    saved(second := adapted(first, seed=2, target_modules=["q_proj", "up_proj"]), tmp_path / "next")
    merge("--lora", "next")
    assert_same_logits(opened("out"), second)


def test_alpha_comes_from_the_config_or_the_flag(pair, merge, tmp_path):
    trained = pair()
    (tmp_path / "adapter/adapter_config.json").unlink()
    assert merge(expect=2).error == "alpha-unknown"
    merge("--lora-alpha", "7")
    assert_same_logits(opened("out"), trained)


@pytest.mark.parametrize(
    "fields",
    [{"init_lora_weights": "pissa_niter_4"}, {"init_lora_weights": "olora"}, {"peft_type": "IA3"},
     {"use_qalora": True}, {"layer_replication": [[0, 2]]},
     {"alora_invocation_tokens": [1]}],
)  # fmt: skip
def test_variants_are_refused_by_name(fields, pair, merge, tmp_path):
    pair()
    edit_config(tmp_path / "adapter", **fields)
    assert merge(expect=2).error == "unsupported-format" and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("fields", "code"),
    [({"lora_alpha": "8"}, "damaged"), ({"alpha_pattern": {"(": 1}}, "damaged"),
     ({"target_parameters": [1]}, "damaged"),
     ({"use_dora": True}, "damaged"), ({"alpha_pattern": {"(a*)*b": 1}}, "limit")],
)  # fmt: skip
def test_a_config_that_makes_no_sense_is_refused(fields, code, pair, merge, tmp_path):
    pair()
    edit_config(tmp_path / "adapter", **fields)
    assert merge(expect=2).error == code


def test_an_unknown_setting_stops_the_merge_unless_it_is_off(pair, merge, tmp_path):
    trained = pair()
    edit_config(tmp_path / "adapter", use_next_years_trick=True)
    assert merge(expect=2).error == "adapter-setting" and not (tmp_path / "out").exists()
    assert "adapter-setting" in merge("--allow", "adapter-setting").codes
    edit_config(tmp_path / "adapter", use_next_years_trick=False, next_years_config=None)
    merge()
    assert_same_logits(opened("out"), trained)


def test_every_field_of_pefts_config_is_understood_or_refused_by_name():
    fields = dataclasses.fields(pytest.importorskip("peft").LoraConfig)
    assert {field.name for field in fields} <= {*known._KNOWN, *known._VARIANTS}


def test_each_layer_may_have_a_pattern_and_the_first_that_matches_wins(fixed, save, tmp_path):
    base, x = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3)) for _ in range(22))), torch.randn(2, 3)
    patterns = {"(3|4).0": 1, "^1.0": 2, r"\d5\.0": 3} | {f"{n}.0": n / 4 for n in range(2, 20)}
    trained = adapted(base, target_modules=r"\d+\.0", alpha_pattern=patterns)
    saved(trained, tmp_path / "adapter")
    edit_config(tmp_path / "adapter", alpha_pattern=patterns)  # peft sorts them as it saves
    base.load_state_dict(fixed(save(base.state_dict()), "--lora", "adapter"))
    torch.testing.assert_close(base(x), trained(x))


def test_a_classifier_needs_its_head_in_one_of_the_files(merge, tmp_path):
    model = llama("LlamaForSequenceClassification", num_labels=3)
    saved(adapted(model, task_type="SEQ_CLS", modules_to_save=["norm"]), tmp_path / "adapter")
    state = load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    save_file({key: value for key, value in state.items() if "score" not in key}, path)
    saved(llama(), tmp_path / "base")
    assert merge(expect=2).error == "head-missing" and not (tmp_path / "out").exists()
    saved(model, tmp_path / "base")
    merge()


@pytest.mark.parametrize("key", ["self_attn.q_proj.alpha", "first_norm.weight"])
def test_a_key_with_no_place_inside_the_base_is_not_added(key, pair, merge, tmp_path):
    pair()
    state = load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    save_file(state | {f"base_model.model.model.layers.0.{key}": torch.ones(16)}, path)
    assert merge(expect=2).error == "mismatch"


def test_the_wrong_base_is_refused_and_the_named_one_is_only_mentioned(pair, merge, tmp_path):
    pair()
    edit_config(tmp_path / "adapter", base_model_name_or_path="some/base; echo")
    for wrong in (llama(hidden_size=32), llama(num_hidden_layers=1), gpt2()):
        saved(wrong, tmp_path / "base")
        found = merge(expect=2).json["error"]
        assert found["code"] == "mismatch" and "'some/base; echo'" in found["hint"]


def test_a_quantized_base_and_swapped_arguments_are_refused(pair, merge, refusal, tmp_path):
    pair()
    assert refusal("convert", "adapter", "out/", "--lora", "base") == "usage"
    assert refusal("convert", "base", "out/", "--lora", "base") == "no-weights"
    assert refusal("convert", "base", "out/", "--lora-alpha", "2") == "usage"
    assert refusal("fix", "base", "-o", "o.pth", "--lora", "adapter", "--keep-container") == "usage"
    assert refusal("convert", "base", "adapter/adapter_model.safetensors", "--lora", "adapter",
                   "--force") == "output-is-input"  # fmt: skip
    state = load_file(path := tmp_path / "base/model.safetensors")
    save_file({key: value.to(torch.int8) for key, value in state.items()}, path)
    assert merge(expect=2).error == "unsupported-value"


def test_a_tie_that_cannot_be_cut_or_is_unknown_is_refused(pair, merge, tmp_path):
    pair(tied, target_modules=EMBED)
    (tmp_path / "base/config.json").unlink()
    assert merge(expect=2).error == "tie-unknown"
    sizes = {"vocab_size": 9, "d_model": 8, "d_kv": 2, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    t5 = transformers().T5ForConditionalGeneration(transformers().T5Config(**sizes))
    pair(lambda: t5, target_modules=["q", "lm_head"])
    assert merge(expect=2).error == "unsupported-format"


def test_a_square_layer_in_doubt_is_settled_by_a_recipe(refusal, save, tmp_path):
    conv1d = transformers().pytorch_utils.Conv1D
    base, x = nn.Sequential(conv1d(4, 4), nn.Linear(4, 4), conv1d(6, 4)), torch.randn(3, 4)
    saved(trained := adapted(base, target_modules=["0", "1"]), tmp_path / "adapter")
    path = save(base.state_dict())
    assert refusal("fix", path, "--lora", "adapter") == "ambiguous-adapter"
    ckpttool.load_into(base, path, recipe=[{"lora": "adapter", "transposed": ["0"]}])
    torch.testing.assert_close(base(x), trained(x))


def test_several_adapters_in_one_state_are_settled_as_the_hint_says(run_cli, save):
    trained = adapted(llama())
    trained.add_adapter("other", trained.peft_config["default"])
    flags = "--fold", "--lora-alpha", "7", "--json"
    found = run_cli("fix", path := save(trained.state_dict()), *flags, expect=2).json["error"]
    assert found["code"] == "ambiguous-adapter"
    globs = json.loads(found["hint"][found["hint"].index("[") :].rstrip(" }"))
    steps = [{"exclude": globs, "optional": True}, {"fold": "*", "kind": "lora", "alpha": 7}]
    ckpttool.load_into(model := llama(), path, recipe=steps)
    assert_same_logits(model, trained)


def test_a_saved_recipe_replays_the_merge_from_anywhere(pair, run_cli, fixed, tmp_path):
    pair()
    (tmp_path / "recipes").mkdir()
    flags = "--lora", "adapter", "--lora-alpha", "3"
    wanted = fixed("base", *flags, "--save-recipe", "recipes/merge.toml")
    assert_identical(fixed("base", "--recipe", "recipes/merge.toml"), wanted)
    assert_identical(
        ckpttool.load(tmp_path / "base", recipe=tmp_path / "recipes/merge.toml"), wanted
    )
    run_cli("diff", "base", "fixed.pth", *flags)


def test_an_adapter_taken_for_a_model_gets_the_command_that_merges_it(pair, run_cli):
    trained = pair()
    said = run_cli("fix", "adapter", "-o", "a.pth", "--json")
    hint = said.json["notes"][said.codes.index("adapter")]["hint"]
    run_cli(*shlex.split(hint.split("`")[1].replace("BASE", "base"))[1:])
    assert_same_logits(opened("merged"), trained)


def test_a_damaged_adapter_is_named(pair, merge, tmp_path):
    trained = pair()
    (tmp_path / "adapter/adapter_model.safetensors").unlink()
    saved(trained, tmp_path / "adapter", safe_serialization=False)
    path = tmp_path / "adapter/adapter_model.bin"
    flip_a_bit_of(next(iter(stock_load(path).values())), path)
    found = merge(expect=2).json["error"]
    assert found["code"] == "damaged" and path.name in found["message"]


@pytest.mark.parametrize("victim", ["adapter", "base"])
def test_mutated_files_end_in_a_result_or_an_error(victim, pair, tmp_path):
    pair(tied, target_modules=EMBED, use_dora=True, alpha_pattern={"q_proj": 2})
    (tmp_path / "adapter/README.md").unlink()
    rules = {"source": tmp_path / "base", "lora": [str(tmp_path / "adapter")]}
    assert exercise_folder(tmp_path / victim, tmp_path, random.Random(0), 100, **rules) > 0
