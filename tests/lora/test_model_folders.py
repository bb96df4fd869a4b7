"""An output that ends in `/`, judged by `from_pretrained`."""

import json
import os

import pytest
import torch

from ckpttool._io import output
from tests.lora.conftest import assert_same_logits, llama, opened, saved
from tests.trainers import zero_files

BESIDE = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "merges.txt"]
BESIDE += ["additional_chat_templates/tools.jinja"]


@pytest.fixture
def run(tmp_path):
    """Trainer's folder."""
    folder = saved(llama(tie_word_embeddings=True), tmp_path / "run")
    (folder / "additional_chat_templates").mkdir()
    for name in (*BESIDE, "optimizer.pt", "trainer_state.json", "modeling.py", "README.md"):
        (folder / name).write_text(name)
    return folder


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_the_folder_has_all_but_the_trainers_state(run, run_cli, tmp_path):
    said = run_cli("convert", "run", "out/", "--dtype", "bfloat16", "--json")
    assert {"copied", "config-changed"} <= set(said.codes)
    own = {"model.safetensors", "config.json", "generation_config.json", "modeling.py", "README.md"}
    assert names_in(tmp_path / "out") == {*own, *BESIDE}
    assert all((tmp_path / "out" / name).read_text() == name for name in BESIDE)
    model, wanted = opened("out"), llama(tie_word_embeddings=True).state_dict()
    assert model.dtype == torch.bfloat16 and model.lm_head.weight is model.model.embed_tokens.weight
    assert all(torch.equal(v, wanted[k].bfloat16()) for k, v in model.state_dict().items())


@pytest.mark.parametrize("source", ["run", "run/global_step2", "."])
def test_masters_get_a_float32_config_from_the_folder_above(source, run_cli, tmp_path):
    zero_files.write(model := llama(), tmp_path / "run", 3)
    llama(dtype="bfloat16").config.save_pretrained(tmp_path / "run")
    run_cli("convert", source, "out/")
    assert_same_logits(opened("out"), model, 0)


def test_kept_keys_and_a_resized_vocabulary(run, run_cli, refusal, tmp_path):
    steps = '[{ resize = "model.embed_tokens.weight", kind = "rows", size = 40 }]'
    (tmp_path / "r.toml").write_text(f"version = 1\nsteps = {steps}")
    flags = "--recipe", "r.toml", "--dtype", "float16", "--keep-dtype"
    assert refusal("convert", "run", "out/", *flags, "*nrom*") == "bad-rule"
    assert refusal("convert", "run", "out/", "--keep-dtype", "*") == "usage"
    run_cli("convert", "run", "out/", *flags, "*norm*")
    entries = run_cli("inspect", "out", "--json").json["result"]["weights"][0]["entries"]
    assert all(
        one["dtype"] == ("float32" if "norm" in one["key"] else "float16") for one in entries
    )
    assert opened("out").config.vocab_size == 40


def test_force_replaces_our_own_files_between_one_file_and_shards(
    run, run_cli, refusal, monkeypatch, tmp_path
):
    out = tmp_path / "out"
    run_cli("convert", "run", "out/")
    (out / "notes.txt").write_text("mine")
    assert refusal("convert", "run", "out/") == "output-exists"
    before = names_in(out)
    (out / "vocab.txt").write_text("another tokenizer's")

    with monkeypatch.context() as small:
        small.setattr(output, "SHARD_BYTES", 5000)
        said = run_cli("convert", "run", "out/", "--force", "--json")
    assert said.json["result"]["output"]["shards"][1:] and "files-kept" in said.codes
    assert "model.safetensors" not in names_in(out)
    assert_same_logits(opened(out), opened(run), 0)

    run_cli("convert", "run", "out/", "--force", "--dtype", "float64")
    assert names_in(out) == before and (out / "notes.txt").read_text() == "mine"
    assert opened(out).dtype == torch.float64


def test_the_source_and_its_config_are_never_replaced(run, refusal, save, tmp_path):
    before = {name: (run / name).read_bytes() for name in names_in(run)}
    assert refusal("convert", "run", "run/", "--force") == "output-is-input"
    path = save(llama().state_dict())
    assert refusal("convert", path, "run/", "--force", "--config-from", "run") == "output-is-input"
    assert refusal("convert", path, "out/", "--config-from", "nowhere") == "not-found"
    assert {name: (run / name).read_bytes() for name in names_in(run)} == before


def test_a_failure_leaves_no_folder_and_an_old_one_whole(run, run_cli, refusal, save, tmp_path):
    state = llama().state_dict()
    state["model.norm.weight"].fill_(1e9)
    path = save(state)
    run_cli("convert", "run", "old/")
    before = {name: (tmp_path / "old" / name).read_bytes() for name in names_in(tmp_path / "old")}
    for out in ("new/", "old/"):
        flags = "--dtype", "float16", "--config-from", "run", "--force"
        assert refusal("convert", path, out, *flags) == "overflow"
    assert sorted(os.listdir(tmp_path)) == ["a.pth", "old", "run"]
    assert {n: (tmp_path / "old" / n).read_bytes() for n in names_in(tmp_path / "old")} == before


def test_shards_get_the_config_of_a_models_folder(run, run_cli, tmp_path):
    run_cli("convert", "run/model.safetensors", "bare", "--max-shard-size", "5GB")
    weights = {"model-00001-of-00001.safetensors", "model.safetensors.index.json"}
    assert names_in(tmp_path / "bare") == weights
    for source, out in (("run", "a"), ("run/model.safetensors", "b/")):
        run_cli("convert", source, out, "--max-shard-size", "5KB")
        assert_same_logits(opened(out), opened(run), 0)


def test_what_the_source_lacks_is_a_warning(run, run_cli, save):
    assert "no-config" in run_cli("convert", save(llama().state_dict()), "a/", "--json").codes
    edit_config(run, auto_map={"AutoModel": "absent.Model"})
    assert "code-not-copied" in run_cli("convert", "run", "b/", "--json").codes


def test_the_models_own_code_is_copied_and_not_run(run, run_cli, tmp_path):
    code = {
        "modeling.py": "from .layers import Block\nfrom . import (\n  sizes,\n)\nraise SystemExit",
        "layers.py": "from .kernels.fast import go\nfrom ..outside import x",
        "kernels/fast.py": "from ..layers import Block",
        "sizes.py": "",
        "words.py": "",
    }
    (run / "kernels").mkdir()
    for name, text in {**code, "train.py": "", "../outside.py": ""}.items():
        (run / name).write_text(text)
    (run / "model.safetensors").rename(run / "best.safetensors")  # so it may lie anywhere
    edit_config(run, auto_map={"AutoModel": "modeling.Model", "AutoConfig": "a/b--far.Config"})
    (run / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["words.W", null]}}')
    for _ in range(2):
        said = run_cli("convert", "run/best.safetensors", "out/", "--force", "--json")
        assert not {"code-not-copied", "files-kept"} & set(said.codes)
        assert {name for name in names_in(tmp_path / "out") if name.endswith(".py")} == set(code)


def test_a_folder_fitted_to_a_config_gets_that_config(run, run_cli, save):
    model = llama(tie_word_embeddings=True)
    path = save({f"net.{key}": value for key, value in model.state_dict().items()})
    run_cli("fix", path, "--model", "hf:run", "-o", "out/")
    assert_same_logits(opened("out"), model, 0)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}}, "rope_theta"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ({"transformers_version": "4.40.0", "rope_parameters": None, "rope_theta": 5e5}, "theta"),
        ({"transformers_version": "4.40.0", "rope_parameters": None, "rope_theta": 1e4}, None),
        ({"use_cache": False, "_name_or_path": "x"}, None),
    ],
)
def test_diff_names_the_settings_that_change_outputs(fields, named, run, run_cli, tmp_path):
    run_cli("convert", "run", "out/")
    edit_config(tmp_path / "out", **fields)
    notes = run_cli("diff", "run", "out", "--json").json["notes"]
    found = [note["message"] for note in notes if note["code"] == "configs-differ"]
    assert [named in message for message in found] == [True] * bool(named)
