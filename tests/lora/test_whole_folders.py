"""Which file of a folder is read, what goes along, and what changes in the config."""

import json
import os
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from tests.lora.conftest import (
    TOKENS,
    adapted,
    assert_same_logits,
    llama,
    opened,
    saved,
    transformers,
)
from tests.lora.test_model_folders import edit_config, names_in


@pytest.fixture
def base(tmp_path):
    return saved(llama(), tmp_path / "base")


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file(content, folder / name)
        elif name.endswith((".pt", ".bin")) and not isinstance(content, str):
            torch.save(content, folder / name)
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def settings(path):
    return json.loads(path.read_text(encoding="utf-8"))


def test_all_goes_along_but_weights_state_and_secrets(base, run_cli, tmp_path):
    carried = [
        "LICENSE",
        "odd.vocabulary",
        "second/vocab.txt",
        "lm/5gram.bin",
        "scheduler_config.json",
    ]
    left = [".env", "optimizer.pt", "trainer_state.json", "tf_model.h5", "runs/a/events"]
    left += ["onnx/model.onnx", "onnx/config.json", "flax_model.msgpack.index.json"]
    left += ["id_rsa", "key.pem", "credentials.json", "prod.env", "token", "hf_token.txt"]
    carried += ["tokens.txt", "special_tokens_map.json"]
    before = names_in(base)
    put(base, dict.fromkeys([*carried, *left], "words"))
    put(tmp_path, {"private": "a key"})
    os.symlink(tmp_path / "private", base / "notes.txt")
    os.mkfifo(base / "pipe")
    notes = run_cli("convert", "base", "out/", "--json").json["notes"]
    assert names_in(tmp_path / "out") == {*before, *carried}
    (message,) = (note["message"] for note in notes if note["code"] == "files-left")
    assert all(name.partition("/")[0] in message for name in [*left, "notes.txt", "pipe"])


def test_a_lone_file_does_not_bring_its_neighbours(base, run_cli, tmp_path):
    put(base, {"taxes.pdf": "mine", "mine.pt": llama().state_dict()})
    run_cli("convert", "base/mine.pt", "out/")
    assert "taxes.pdf" not in names_in(tmp_path / "out")


@pytest.mark.parametrize(
    "name", ["pytorch_model_fsdp.bin", "model.fp16.safetensors", "ema.pt", "output.pt", "shards"]
)
def test_the_weights_are_those_that_from_pretrained_reads(base, run_cli, tmp_path, name):
    other = llama(initializer_range=0.5)
    if name == "shards":
        for path in saved(other, tmp_path / "old", max_shard_size="9KB").glob("model*"):
            shutil.copy(path, base)
    else:
        put(base, {name: torch.ones(3) if name == "output.pt" else other.state_dict()})
    run_cli("convert", "base", "out/")
    assert_same_logits(opened("out"), opened(base), 0)


def test_a_head_beside_the_model_is_still_refused(base, refusal):
    put(base, {"value_head.pt": {"v.weight": torch.ones(1, 16)}})
    assert refusal("convert", "base", "out/") == "unread-weights"


def test_the_config_may_name_the_weights(base, run_cli, refusal):
    (base / "model.safetensors").rename(base / "own.safetensors")
    put(base, {"model.safetensors": llama(initializer_range=0.5).state_dict()})
    edit_config(base, transformers_weights="own.safetensors")
    run_cli("convert", "base", "out/")
    assert_same_logits(opened("out"), llama(), 0)
    edit_config(base, transformers_weights="../out/model.safetensors")
    assert refusal("convert", "base", "again/") == "bad-index"


def test_a_config_changes_only_with_the_weights(base, run_cli, tmp_path):
    edit_config(
        base, vocab_size=29, dtype="bfloat16", tie_word_embeddings=True
    )  # as with spare rows
    run_cli("convert", "base", "out/")
    assert (tmp_path / "out/config.json").read_bytes() == (base / "config.json").read_bytes()
    keys = ("lm_head.weight", "model.embed_tokens.weight")
    steps = ", ".join(f'{{ resize = "{key}", kind = "rows", size = 40 }}' for key in keys)
    put(tmp_path, {"r.toml": f"version = 1\nsteps = [{steps}]"})
    run_cli("convert", "base", "grown/", "--recipe", "r.toml")
    assert settings(tmp_path / "grown/config.json")["vocab_size"] == 32


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_goes(base, run_cli, encoding):
    for path in base.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding)
    run_cli("convert", "base", "out/")
    assert_same_logits(opened("out"), llama(), 0)
    transformers().GenerationConfig.from_pretrained("out")


def tokenizer(folder, **special):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(37)}, "w0")
    own = transformers().PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    own.add_special_tokens({"eos_token": "w2"} | special)
    own.save_pretrained(folder)
    return own


def test_new_end_and_pad_tokens_reach_the_configs(base, run_cli, tmp_path):
    tokenizer(base)
    new, model = tokenizer(tmp_path / "run", eos_token="<end>", pad_token="w9"), opened(base)
    model.resize_token_embeddings(len(new))
    trained = adapted(model, modules_to_save=["embed_tokens", "lm_head"])
    saved(trained, tmp_path / "run", save_embedding_layers=True)
    run_cli("convert", "base", "out/", "--lora", "run")
    assert_same_logits(merged := opened("out"), trained)
    assert merged.generation_config.eos_token_id == [new.eos_token_id, 2]
    assert merged.generation_config.pad_token_id == merged.config.pad_token_id == 9


@pytest.mark.parametrize("main", ["", "0_Transformer"])
def test_a_sentence_transformers_modules_are_part_of_it(run_cli, refusal, tmp_path, main):
    saved(llama("LlamaModel"), tmp_path / "st" / main)
    dense = {"linear.weight": torch.randn(4, 16)}
    modules = [{"path": path} for path in (main, "1_Pooling", "2_Dense", "3_Normalize")]
    files = {"modules.json": modules, "1_Pooling/config.json": {"pooling_mode": "cls"}}
    put(tmp_path / "st", files | {"2_Dense/config.json": {}, "2_Dense/model.safetensors": dense})
    run_cli("convert", "st", "out/", "--dtype", "bfloat16")
    assert names_in(tmp_path / "out") == names_in(tmp_path / "st")
    assert opened(tmp_path / "out" / main, "AutoModel").dtype == torch.bfloat16
    written = load_file("out/2_Dense/model.safetensors")
    torch.testing.assert_close(written, {"linear.weight": dense["linear.weight"].bfloat16()})
    assert refusal("convert", "st", "less/", "--exclude", "2_Dense.*") == "other-keys"

    other = shutil.copytree(tmp_path / "st", tmp_path / "other")
    put(other, {"1_Pooling/config.json": {"pooling_mode": "mean"}})
    assert "configs-differ" in run_cli("diff", "st", "other", "--json").codes
    put(other, {"2_Dense/model.safetensors": {"linear.weight": torch.randn(4, 16)}})
    assert [change.key for change in ckpttool.diff("st", other).changes] == [
        "2_Dense.linear.weight"
    ]


@pytest.mark.parametrize(
    ("codes", "scales"),
    [("fc.qweight", "fc.scales"), ("fc.weight", "fc.weight.absmax"), ("fc.weight", "fc.SCB"),
     ("fc.weight", "fc.weight_scale"), ("up_blocks", "up_scales")],
)  # fmt: skip
def test_quantized_weights_are_only_copied(run_cli, refusal, tmp_path, codes, scales):
    config = {"model_type": "x", "dtype": "float16", "quantization_config": {"quant_method": "q"}}
    for name, scale in (("a", 1.0), ("b", 2.0)):
        state = {codes: torch.ones(4, 4, dtype=torch.uint8), scales: torch.full((4,), scale)}
        put(tmp_path / name, {"config.json": config, "model.safetensors": state})
    run_cli("convert", "a", "out/")
    assert ckpttool.diff("a", "out").ok and settings(tmp_path / "out/config.json") == config
    assert refusal("convert", "a", "half/", "--dtype", "bfloat16") == "quantized"
    assert refusal("average", "a", "b", "-o", "mean/") == "quantized"


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "{{ messages }}"},
        {"tokenizer_config.json": {"eos_token": "w5"}},
        {"generation_config.json": {"eos_token_id": 5}},
    ],
)
def test_diff_warns_of_what_changes_the_text(base, run_cli, tmp_path, files):
    tokenizer(base)
    other = shutil.copytree(base, tmp_path / "other")
    assert "configs-differ" not in run_cli("diff", "base", "other", "--json").codes
    put(other, files)
    assert "configs-differ" in run_cli("diff", "base", "other", "--json").codes


@pytest.mark.parametrize("flags", [[], ["--model", "hf:base"]])
def test_compare_builds_each_folder_from_its_own_config(base, run_cli, tmp_path, flags):
    other = shutil.copytree(base, tmp_path / "other")
    command = "compare", "other", "base", "--input-shape", "2,8:int64", "--device", "cpu", *flags
    run_cli(*command)
    edit_config(other, rms_norm_eps=0.5)
    run_cli(*command, expect=1)


SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
BART = {"vocab_size": 37, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}


@pytest.mark.parametrize(
    ("family", "task", "sizes"),
    [("Bert", "MaskedLM", SIZES), ("Roberta", "MaskedLM", SIZES), ("Bart", "Seq2SeqLM", BART)],
)
def test_a_heads_bias_and_positions_follow_new_tokens(run_cli, tmp_path, family, task, sizes):
    kind, config = f"AutoModelFor{task}", getattr(transformers(), f"{family}Config")(**sizes)
    model = getattr(transformers(), kind).from_config(config).eval()
    tokenizer(saved(model, tmp_path / "base"))
    model.resize_token_embeddings(len(tokenizer(tmp_path / "run", pad_token="<pad>")))
    trained = adapted(model, target_modules=["query", "q_proj"])
    saved(trained, tmp_path / "run", save_embedding_layers=True)
    run_cli("convert", "base", "out/", "--lora", "run")
    assert_same_logits(opened("out", kind), trained)


def test_a_classifier_whose_pooler_was_never_saved(refusal, tmp_path):
    saved(transformers().BertForMaskedLM(transformers().BertConfig(**SIZES)), tmp_path / "base")
    model = transformers().BertForSequenceClassification.from_pretrained(tmp_path / "base")
    saved(adapted(model, target_modules=["query"], task_type="SEQ_CLS"), tmp_path / "run")
    assert refusal("convert", "base", "out/", "--lora", "run") == "head-missing"


def test_a_size_that_the_config_does_not_follow_is_refused(base, refusal, save):
    path = save(llama().state_dict() | {"model.norm.weight": torch.ones(5)})
    assert refusal("convert", path, "out/", "--config-from", "base") == "other-keys"


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("has_dense", [False, True])
def test_an_archive_gives_what_its_folder_gives(base, run_cli, tmp_path, kind, has_dense):
    paths = ["", "1_Pooling", *["2_Dense"] * has_dense]
    put(base, {"modules.json": [{"path": path} for path in paths], "LICENSE": "free"})
    put(base, {f"{path}/config.json": {} for path in paths[1:]})
    put(
        base,
        {"2_Dense/model.safetensors": {"linear.weight": torch.ones(4, 16)}} if has_dense else {},
    )
    run_cli("convert", shutil.make_archive("packed", kind, ".", "base"), "out/")
    assert names_in(tmp_path / "out") == names_in(base) and ckpttool.diff("out", base).ok


def test_links_to_a_model_and_the_hubs_cache(base, run_cli, tmp_path):
    put(base, {"second/vocab.txt": "words"})
    shutil.copytree(base, "linked", copy_function=os.symlink)
    (blobs := tmp_path / "repo/blobs").mkdir(parents=True)

    def store(source, link):
        blob = shutil.copy(source, blobs / str(len(os.listdir(blobs))))
        os.symlink(os.path.relpath(blob, os.path.dirname(link)), link)

    shutil.copytree(base, tmp_path / "repo/snapshots/abc", copy_function=store)
    snapshot = run_cli("convert", "repo", "out/", "--json", expect=2).json["error"]["hint"]
    for source in ("linked", snapshot.split()[-1], shutil.make_archive("c", "tar", ".", "repo")):
        shutil.rmtree("out", ignore_errors=True)
        run_cli("convert", source, "out/")
        assert names_in(tmp_path / "out") == names_in(base)


def test_timms_folder_is_one_file_and_follows_its_classifier(run_cli, tmp_path):
    config = {"architecture": "resnet", "num_classes": 5, "label_names": [*"abcde"]}
    weights = {"conv.weight": torch.ones(64, 64), "fc.weight": torch.ones(5, 64)}
    config["pretrained_cfg"] = {"classifier": "fc"}
    put(tmp_path / "base", {"config.json": config, "model.safetensors": weights})
    put(tmp_path, {"new.pt": {**weights, "fc.weight": torch.ones(3, 64)}})
    run_cli("convert", "new.pt", "out/", "--config-from", "base", "--max-shard-size", "1KB")
    assert names_in(tmp_path / "out") == {"config.json", "model.safetensors"}
    written = settings(tmp_path / "out/config.json")
    assert written["num_classes"] == 3 and "label_names" not in written


@pytest.mark.parametrize("is_tied", [True, False])
def test_new_tokens_with_a_lora_on_the_embedding(run_cli, refusal, tmp_path, is_tied):
    saved(model := llama(tie_word_embeddings=is_tied), tmp_path / "base")
    model.resize_token_embeddings(40)
    resized = saved(model, tmp_path / "resized")
    saved(trained := adapted(model, target_modules=["q_proj", "embed_tokens"]), tmp_path / "run")
    if not is_tied:  # peft saves the embedding, but not the head
        assert refusal("convert", "base", "out/", "--lora", "run") == "mismatch"
    run_cli("convert", "base" if is_tied else resized, "out/", "--lora", "run")
    assert_same_logits(opened("out"), trained)


@pytest.mark.parametrize("has_own_modules", [False, True])
def test_a_sentence_transformers_adapter_brings_its_modules(run_cli, tmp_path, has_own_modules):
    base = saved(model := llama("LlamaModel"), tmp_path / "base")
    if has_own_modules:
        put(base, {"modules.json": [{"path": ""}, {"path": "1_Mean"}], "1_Mean/config.json": {}})
        put(base, {"config_sentence_transformers.json": {"prompts": {}}})
    files = {
        "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}],
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "config_sentence_transformers.json": {"prompts": {"query": "find: "}},
    }
    dense = {"linear.weight": torch.rand(4, 16)}
    put(saved(adapted(model), tmp_path / "adapter"), {**files, "2_Dense/model.safetensors": dense})
    run_cli("convert", "base", "out/", "--lora", "adapter")
    assert {name: settings(tmp_path / "out" / name) for name in files} == files
    assert load_file("out/2_Dense/model.safetensors")["linear.weight"].equal(dense["linear.weight"])
    assert not (tmp_path / "out/1_Mean").exists()


@pytest.mark.parametrize(
    ("task", "head"), [("TOKEN_CLS", "TokenClassification"), ("QUESTION_ANS", "QuestionAnswering")]
)
def test_the_config_follows_an_adapter_for_another_task(run_cli, tmp_path, task, head):
    library = transformers()
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 37}
    config = library.RobertaConfig(**sizes, intermediate_size=8, num_labels=3)
    saved(library.RobertaForSequenceClassification(config), tmp_path / "base")
    kind = getattr(library, f"RobertaFor{head}")
    model = kind.from_pretrained("base", num_labels=5 if task == "TOKEN_CLS" else 2)
    saved(tuned := adapted(model, target_modules=["query"], task_type=task), tmp_path / "adapter")
    run_cli("convert", "base", "out/", "--lora", "adapter")
    assert settings(tmp_path / "out/config.json")["architectures"] == [kind.__name__]
    torch.testing.assert_close(kind.from_pretrained("out")(TOKENS)[0], tuned(TOKENS)[0])


def test_compare_runs_a_merge_in_the_model_that_was_named(run_cli, tmp_path):
    saved(model := llama(tie_word_embeddings=True), tmp_path / "base")
    saved(adapted(model, target_modules=["embed_tokens"]), tmp_path / "adapter")
    run_cli("convert", "base", "out/", "--lora", "adapter")
    flags = "--model", "hf:out", "--input-shape", "2,6:int64", "--device", "cpu"
    run_cli("compare", "base", "out", "--lora", "adapter", *flags)


def test_a_folders_output_needs_a_slash_or_a_suffix(base, refusal):
    assert refusal("convert", "base", "out") == "misleading-name"


def test_the_hint_to_repair_a_folder_can_be_pasted(base, run_cli):
    run_cli(
        "convert",
        "base",
        "moved/",
        "--rename",
        "model.norm",
        "model.final_norm",
        "--allow",
        "other-keys",
    )
    hint = run_cli("diff", "moved", "--model", "hf:base", expect=1).stdout
    run_cli(*shlex.split(hint.partition("`ckpttool ")[2].partition("`")[0]))
    assert_same_logits(opened("fixed"), llama())
