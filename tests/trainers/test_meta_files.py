"""Meta's files, cut as fairscale's parallel layers cut them."""

import functools
import json
import random
import re

import pytest
import torch

from tests.lora.conftest import assert_same_logits, llama, opened
from tests.oracle import assert_identical
from tests.safety.mutation import exercise_folder

SHAPES = {
    "tok_embeddings": (24, 16), "layers.0.attention.wq": (16, 16), "layers.0.attention.wk": (8, 16),
    "layers.0.attention.wv": (8, 16), "layers.0.attention.wo": (16, 16),
    "layers.0.feed_forward.w1": (20, 16), "layers.0.feed_forward.w2": (16, 20),
    "layers.0.feed_forward.w3": (20, 16), "layers.0.ffn_norm": (16,), "norm": (16,),
    "output": (24, 16),
}  # fmt: skip


def write(folder, ranks=2, embedding_dim=1, seed=0):
    torch.manual_seed(seed)
    whole = {f"{name}.weight": torch.randn(shape) for name, shape in SHAPES.items()}

    def part(key, rank):
        name = key.split(".")[-2]
        if "norm" in name:
            return whole[key]
        if name in ("wk", "wv"):  # two heads, which more ranks than two repeat
            return whole[key].chunk(min(ranks, 2))[rank * min(ranks, 2) // ranks].clone()
        dim = embedding_dim if name == "tok_embeddings" else int(name in ("wo", "w2"))
        return whole[key].chunk(ranks, dim)[rank].clone()

    folder.mkdir(exist_ok=True)
    for rank in range(ranks):
        torch.save({key: part(key, rank) for key in whole}, folder / f"consolidated.{rank:02}.pth")
    (folder / "params.json").write_text(json.dumps({"dim": 16, "n_heads": 4, "n_kv_heads": 2}))
    return whole


@pytest.mark.parametrize("embedding_dim", [0, 1])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_files_are_joined(ranks, embedding_dim, fixed, run_cli, tmp_path):
    whole = write(tmp_path / "llama", ranks, embedding_dim)
    assert_identical(fixed("llama"), whole)
    alone = run_cli("fix", "llama/consolidated.00.pth", "-o", "part.pth", "--json", expect=None)
    assert alone.error == "one-rank" if ranks > 1 else alone.json["result"]["clean"]


def test_one_ranks_file_twice_is_refused(refusal, tmp_path):
    write(tmp_path / "llama")
    first = torch.load(tmp_path / "llama/consolidated.00.pth")
    torch.save(first, tmp_path / "llama/consolidated.01.pth")
    assert refusal("convert", "llama", "out.pth") == "rank-twice"


@pytest.mark.parametrize(("ranks", "gone"), [(2, 0), (2, 1), (4, 1), (4, 3)])
def test_a_missing_file_is_named(ranks, gone, run_cli, tmp_path):
    write(tmp_path / "llama", ranks)
    (tmp_path / "llama" / f"consolidated.{gone:02}.pth").unlink()
    found = run_cli("convert", "llama", "out.pth", "--json", expect=2).json["error"]
    assert found["code"] == "missing-shard" and f"consolidated.{gone:02}" in found["message"]


def test_another_models_file_and_unknown_matrices_are_refused(refusal, tmp_path):
    write(tmp_path / "llama")
    write(tmp_path / "other", seed=1)
    for path in (tmp_path / "llama").glob("*.pth"):
        torch.save({**torch.load(path), "vision.weight": torch.randn(2, 2)}, path)
    assert refusal("inspect", "llama") == "unsupported-format"
    write(tmp_path / "llama")
    (tmp_path / "other/consolidated.01.pth").replace(tmp_path / "llama/consolidated.01.pth")
    assert refusal("inspect", "llama") == "wrong-shard"


def test_a_transformers_config_does_not_make_these_keys_its_own(refusal, tmp_path):
    write(tmp_path / "llama")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert refusal("convert", "llama", "out/", "--config-from", ".") == "other-keys"


def test_mutated_files_end_in_a_result_or_an_error(tmp_path):
    write(tmp_path / "llama", 4)
    assert exercise_folder(tmp_path / "llama", tmp_path, random.Random(0), 60) > 0


def test_the_recipes_reading_has_the_stated_size_of_a_head(run_cli, tmp_path):
    model = llama()  # four heads of four rows, which is no usual size
    model.save_pretrained(tmp_path / "config")
    names = {"model.embed_tokens": "tok_embeddings", "lm_head": "output", "model.": "",
             "self_attn.": "attention.w", "_proj": "", "mlp.gate": "feed_forward.w1",
             "mlp.down": "feed_forward.w2", "mlp.up": "feed_forward.w3",
             "input_layernorm": "attention_norm",
             "post_attention_layernorm": "ffn_norm"}  # fmt: skip
    state = {}
    for key, value in model.state_dict().items():
        if "q_proj" in key or "k_proj" in key:
            value = value.view(-1, 2, 2, 16).transpose(1, 2).reshape(value.shape)
        state[functools.reduce(lambda k, pair: k.replace(*pair), names.items(), key)] = value
    write(tmp_path / "llama", 1)
    torch.save(state, tmp_path / "llama/consolidated.00.pth")

    run_cli("diff", "llama", "--model", "hf:config", "--save-recipe", "r.toml", expect=1)

    recipe = tmp_path / "r.toml"
    recipe.write_text(re.sub(r"(?m)^  # (?=[{\]]|  \[)", "  ", recipe.read_text()))
    run_cli("fix", "llama", "--recipe", recipe, "--model", "hf:config", "-o", "out/")
    assert_same_logits(opened(tmp_path / "out"), model)
