"""Diffusers pipelines: what is read, what is written, and what is refused."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from ckpttool._ops.operation import key_rules
from ckpttool._ops.pipeline import open_source, plan_for
from tests.oracle import assert_identical, pasted

UNET = "unet/diffusion_pytorch_model.safetensors"
ENCODER = "text_encoder/model.safetensors"
INDEX = {
    "_class_name": "Pipe",
    "safety_checker": [None, None],
    "scheduler": ["diffusers", "DDIMScheduler"],
    "text_encoder": ["transformers", "Encoder"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
    "unet": ["diffusers", "UNet"],
    "layers_used": [2, 5],
    "languages": ["en", "fr"],
}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file(content, folder / name)
        elif name.endswith((".bin", ".pt")):
            torch.save(content, folder / name)
        else:
            (folder / name).write_text(json.dumps(content))
    return folder


def state(value, dtype=torch.float32):
    return {f"{name}.weight": torch.full((4, 4), value, dtype=dtype) for name in ("a", "b")}


def pipeline(folder, value=1.0, **index):
    files = {
        "model_index.json": INDEX | index,
        "scheduler/scheduler_config.json": {"_class_name": "DDIMScheduler", "steps": 1000},
        "text_encoder/config.json": {"model_type": "x", "dtype": "float32"},
        ENCODER: state(value + 1) | {"position_ids": torch.arange(4)},
        "tokenizer/tokenizer_config.json": {"model_max_length": 77},
        "tokenizer/odd.vocabulary": "words",
        "unet/config.json": {"_class_name": "UNet", "_diffusers_version": "0.43.0"},
        UNET: state(value),
        "README.md": "words",
    }
    return put(folder, files)


def paths_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def hint_of(run_cli, *command):
    return run_cli(*command, "--json", expect=2).json["error"]["hint"]


@pytest.fixture
def pipe(tmp_path):
    return pipeline(tmp_path / "p")


def test_a_real_pipeline_gives_the_same_picture(run_cli, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        sample_size=8, block_out_channels=(8,), down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",), layers_per_block=1, norm_num_groups=2,
    )  # fmt: skip
    built = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler(clip_sample=False))
    built.save_pretrained(tmp_path / "p", safe_serialization=False)
    with torch.no_grad():
        unet.conv_out.weight.mul_(2)
    built.save_pretrained(tmp_path / "p", variant="ema", max_shard_size="10KB")

    def picture(folder, **options):
        opened = diffusers.DDIMPipeline.from_pretrained(tmp_path / folder, **options)
        seeded = torch.Generator().manual_seed(0)
        images = opened(num_inference_steps=2, generator=seeded, output_type="np").images
        return images.flatten().tolist()

    run_cli("convert", "p", "plain/", "--max-shard-size", "10KB")
    run_cli("convert", "p", "ema/", "--variant", "ema")
    assert picture("plain") == pytest.approx(picture("p", use_safetensors=False), abs=1e-4)
    assert picture("ema") == pytest.approx(picture("p", variant="ema"), abs=1e-4)
    assert picture("ema") != pytest.approx(picture("plain"), abs=1e-2)


def test_tied_weights_of_t5_survive(pipe, run_cli, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 12, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5EncoderModel(transformers.T5Config(**sizes)).eval()
    model.save_pretrained(pipe / "text_encoder")
    put(pipe, {"text_encoder/pytorch_model.fp32.bin": model.state_dict()})
    tokens = torch.arange(5)[None]
    for out, flags in (("plain", []), ("tied", ["--variant", "fp32"])):
        run_cli("convert", "p", f"{out}/", *flags)
        opened = transformers.T5EncoderModel.from_pretrained(tmp_path / out / "text_encoder")
        assert torch.equal(opened(tokens)[0], model(tokens)[0])


def test_the_plan_is_one_set_or_one_component(pipe):
    with open_source(pipe, rules := key_rules()) as whole:
        assert {"unet.a.weight", "text_encoder.position_ids"} < {
            *plan_for(whole, rules).weights.entries
        }
        assert [*whole.components] == ["text_encoder", "unet"]
    with open_source(pipe, rules := key_rules(select="unet")) as one:
        plan = plan_for(one, rules)
        assert (plan.selected, [*plan.weights.entries]) == ("unet", ["a.weight", "b.weight"])
        assert plan.weights.settings() == one.components["unet"] == whole.components["unet"]
    assert ckpttool.inspect(pipe).paths == ["text_encoder", "unet"]


def test_all_is_copied_and_cast_but_the_roots_weights_and_secrets(pipe, run_cli, tmp_path):
    put(pipe, {"tokenizer/voices.pt": state(3.0), "unet/own_code.py": "code"})
    wanted = paths_in(pipe)
    left = ["model.safetensors", "tokenizer/.env", "vae_1_0/diffusion_pytorch_model.safetensors"]
    put(pipe, dict.fromkeys(left[::2], state(9.0)) | {left[1]: "", "modular_model_index.json": {}})
    notes = run_cli("convert", "p", "out/", "--dtype", "float16", "--json").json["notes"]
    out = tmp_path / "out"
    assert paths_in(out) == wanted
    named = " ".join(note["message"] for note in notes if note["code"] == "files-left")
    assert all(name in named for name in (*left[:2], "vae_1_0", "modular_model_index.json"))
    assert_identical(load_file(out / UNET), state(1.0, torch.float16))
    assert load_file(out / ENCODER)["position_ids"].dtype == torch.int64
    assert json.loads((out / "text_encoder/config.json").read_text())["dtype"] == "float16"


def test_a_selected_component_is_a_model_with_its_own_config(pipe, run_cli, tmp_path):
    put(pipe, {"config.json": {"model_type": "other"}, "vocab.txt": "words"})
    run_cli("convert", "p", "out/", "--select", "unet")
    assert paths_in(tmp_path / "out") == paths_in(pipe / "unet")
    assert not run_cli("diff", "out", "p/unet", "--json").codes


@pytest.mark.parametrize(
    ("files", "code"),
    [([], "missing-shard"), (["config.json"], "missing-shard"),
     (["config.json", "model.onnx"], "unsupported-format"),
     (["diffusion_flax_model.msgpack"], "unsupported-format")],
)  # fmt: skip
def test_a_component_is_never_dropped(run_cli, refusal, tmp_path, files, code):
    pipe = pipeline(tmp_path / "p", vae=["diffusers", "AutoencoderKL"])
    put(pipe, {f"vae/{name}": {} for name in files})
    assert refusal("convert", "p", "out/") == code
    run_cli("convert", "p", "out/", *pasted(hint_of(run_cli, "inspect", "p"), "--select", 1))
    assert_identical(load_file(tmp_path / "out/model.safetensors"), load_file(pipe / ENCODER))


def test_a_missing_scheduler_is_refused(pipe, refusal):
    shutil.rmtree(pipe / "scheduler")
    assert refusal("convert", "p", "out/") == "missing-shard"


@pytest.mark.parametrize("name", ["../q/unet", "unet/../unet", "..", "a.b"])
def test_a_name_leads_nowhere(refusal, tmp_path, name):
    pipeline(tmp_path / "q")
    pipeline(tmp_path / "p", **{name: ["diffusers", "UNet"]})
    assert refusal("convert", "p", "out/") == "bad-index"


def test_a_linked_component_gives_only_the_usual_files(pipe, run_cli, tmp_path):
    for name in ("tokenizer", "unet"):
        shutil.move(pipe / name, tmp_path / name)
        put(tmp_path / name, {"diary.txt": "private"})
        os.symlink(tmp_path / name, pipe / name)
    run_cli("convert", "p", "out/")
    written = paths_in(tmp_path / "out")
    assert {UNET, "unet/config.json", "tokenizer/tokenizer_config.json"} < written
    assert not any("diary" in path for path in written)


@pytest.mark.parametrize(
    "flags", [["--exclude", "unet.*"], ["--rename", "unet", "net"], ["--exclude", "unet.a.*"]]
)
def test_keys_that_the_pipeline_would_not_load_are_refused(pipe, refusal, flags):
    put(pipe, {UNET: state(1.0) | {"c.weight": torch.ones(2)}})
    assert refusal("convert", "p", "out/", *flags) == "other-keys"


def test_one_file_is_written_only_on_request(pipe, run_cli, refusal, tmp_path):
    assert refusal("convert", "p", "all.safetensors") == "misleading-name"
    assert refusal("fix", "p", "-o", "all.pth", "--keep-container") == "usage"
    assert refusal("convert", "p", "out/", "--config-from", "p/unet") == "usage"
    run_cli("convert", "p", "all.safetensors", "--allow", "misleading-name")
    assert_identical(load_file(tmp_path / "all.safetensors"), ckpttool.load(pipe), ordered=False)


def test_nested_pipelines_and_further_controlnets(run_cli, refusal, tmp_path):
    index = {"prior": ["diffusers", "PriorPipeline"], "control": ["x", "MultiControlNetModel"]}
    pipe = pipeline(tmp_path / "p", **index)
    pipeline(pipe / "prior", 5.0)
    for name in ("control", "control_1"):
        shutil.copytree(pipe / "unet", pipe / name)
    run_cli("convert", "p", "out/")
    assert paths_in(tmp_path / "out") == paths_in(pipe)
    assert_identical(load_file(tmp_path / "out/prior" / UNET), state(5.0))
    run_cli("convert", "p", "inner/", "--select", "prior")
    assert paths_in(tmp_path / "inner") == paths_in(pipe / "prior")
    assert_identical(ckpttool.load(pipe, select="prior/unet"), state(5.0))
    shutil.rmtree(pipe / "prior")
    os.symlink(".", pipe / "prior")
    assert refusal("inspect", "p") == "limit"


def test_a_pipeline_is_replaced_whole_and_never_its_input(pipe, run_cli, refusal, tmp_path):
    old = pipeline(tmp_path / "out", 7.0, vae=["diffusers", "AutoencoderKL"])
    shutil.copytree(old / "unet", old / "vae")
    put(old, {"unet/diffusion_pytorch_model.fp16.safetensors": state(8.0), "unet/notes.txt": ""})
    assert refusal("convert", "p", "out/") == "output-exists"
    run_cli("convert", "p", "out/", "--force")
    assert paths_in(old) == paths_in(pipe) | {"unet/notes.txt"}
    run_cli("diff", "p", "out")
    for source, output in (("p", "p/"), ("p", "p/unet/"), ("p/unet", "p/")):
        assert refusal("convert", source, output, "--force") == "output-is-input"
    assert refusal("convert", "p", "p/unet/", "--select", "unet", "--force") == "output-is-input"


def test_damage_in_one_component_leaves_no_output(pipe, refusal, tmp_path):
    put(pipe, {UNET: state(1e30)})
    assert refusal("convert", "p", "out/", "--dtype", "float16") == "overflow"
    assert os.listdir(tmp_path) == ["p"]


@pytest.mark.parametrize(
    "change",
    [{"scheduler/scheduler_config.json": {"_class_name": "DDIMScheduler", "steps": 500}},
     {"text_encoder/config.json": {"model_type": "x", "eps": 1}},
     {"tokenizer/tokenizer_config.json": {"model_max_length": 20}},
     {"model_index.json": INDEX | {"force_zeros_for_empty_prompt": True}}],
)  # fmt: skip
def test_diff_warns_of_other_settings(pipe, run_cli, tmp_path, change):
    other = pipeline(tmp_path / "q", _name_or_path="elsewhere")
    assert "configs-differ" not in run_cli("diff", "p", "q", "--json").codes
    put(other, change)
    assert "configs-differ" in run_cli("diff", "p", "q", "--json").codes


def test_diff_names_the_component(pipe, tmp_path):
    other = put(pipeline(tmp_path / "q"), {UNET: state(1.0) | {"b.weight": torch.zeros(4, 4)}})
    assert [change.key for change in ckpttool.diff(pipe, other).changes] == ["unet.b.weight"]
    assert [one.key for one in ckpttool.diff(pipe, other, select="unet").changes] == ["b.weight"]


def test_average_and_fix_take_a_run_of_pipelines(run_cli, tmp_path):
    for step, value in ((1, 1.0), (2, 3.0)):
        pipe = pipeline(tmp_path / f"run/checkpoint-{step}", value)
    run_cli("average", "run", "-o", "mean/")
    assert paths_in(tmp_path / "mean") == paths_in(pipe)
    assert_identical(load_file(tmp_path / "mean" / UNET), state(2.0))
    run_cli("average", "run", "-o", "unet/", "--select", "unet")
    assert_identical(load_file(tmp_path / UNET), state(2.0))
    run_cli("fix", "run", "--output-dir", "fixed")
    assert paths_in(tmp_path / "fixed") == paths_in(tmp_path / "run")


def test_an_archived_pipeline_is_refused(pipe, refusal, tmp_path):
    shutil.make_archive(tmp_path / "a", "zip", tmp_path, "p")
    assert refusal("convert", "a.zip", "out/") == "unsupported-format"
    assert_identical(ckpttool.load(tmp_path / "a.zip", select="p/unet"), state(1.0))


# Variants

SHARD = "model.fp16-00001-of-00001.safetensors"
MAP = {"weight_map": dict.fromkeys(state(0.0), SHARD)}
HALF = state(4.0, torch.float16)


@pytest.mark.parametrize(
    "files",
    [{"model.fp16.safetensors": HALF}, {"pytorch_model.fp16.bin": HALF},
     {"model.fp16.safetensors": HALF, "pytorch_model.fp16.bin": state(5.0)},
     {SHARD: HALF, "model.safetensors.index.fp16.json": MAP},
     {SHARD: HALF, "model.safetensors.fp16.index.json": MAP}],
)  # fmt: skip
def test_a_models_variant_is_read_and_gets_a_plain_name(run_cli, tmp_path, files):
    config = {"model_type": "x", "dtype": "float32"}
    model = put(tmp_path / "m", {"config.json": config, "model.safetensors": state(1.0), **files})
    assert_identical(ckpttool.load(model), state(1.0))
    assert "variant-chosen" in run_cli("convert", "m", "out/", "--variant", "fp16", "--json").codes
    assert paths_in(tmp_path / "out") == {"config.json", "model.safetensors"}
    assert_identical(load_file(tmp_path / "out/model.safetensors"), HALF)
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "float16"
    for pair in (("m", "out"), ("out", "m")):  # it applies to whichever has it
        run_cli("diff", *pair, "--variant", "fp16")


def test_a_variant_without_its_index_does_not_fall_back(refusal, tmp_path):
    put(tmp_path / "m", {"model.safetensors": state(1.0), SHARD: HALF})
    assert refusal("convert", "m", "out/", "--variant", "fp16") == "bad-index"


def test_a_component_without_the_variant_falls_back(pipe, run_cli, refusal):
    put(pipe, {"text_encoder/model.fp16.safetensors": HALF})
    both = ckpttool.load(pipe, variant="fp16")
    assert (both["unet.a.weight"][0, 0], both["text_encoder.a.weight"][0, 0]) == (1, 4)
    assert_identical(ckpttool.load(pipe, variant="fp16", select="unet"), state(1.0))
    for command in (["convert", "p", "o/"], ["diff", "p", "p"], ["fix", f"p/{UNET}"]):
        assert refusal(*command, "--variant", "bf16") == "not-found"


def test_a_folder_with_only_variants_names_the_flag(pipe, run_cli, tmp_path):
    (pipe / ENCODER).unlink()
    put(pipe, {"text_encoder/model.fp16.safetensors": HALF})
    run_cli(
        "convert", "p", "out/", *pasted(hint_of(run_cli, "convert", "p", "out/"), "--variant", 1)
    )
    assert_identical(load_file(tmp_path / "out" / ENCODER), HALF)
    assert "variant-chosen" in run_cli("inspect", "p/text_encoder", "--json").codes
    put(pipe, {"text_encoder/model.fp32.safetensors": state(1.0)})
    command = "convert", "p/text_encoder", "one.safetensors"
    run_cli(*command, *pasted(hint_of(run_cli, *command), "--variant", 1))
    assert_identical(load_file(tmp_path / "one.safetensors"), HALF)


def test_a_pipeline_in_the_hubs_cache(pipe, run_cli, run_process, tmp_path):
    pytest.importorskip("huggingface_hub")
    wanted, home = paths_in(pipe), tmp_path / "cache/models--o--m"
    put(pipe, {"text_encoder/model.fp16.safetensors": HALF})
    snapshot = home / "snapshots" / ("1" * 40)
    (home / "blobs").mkdir(parents=True)
    for number, path in enumerate(paths_in(pipe)):
        (snapshot / path).parent.mkdir(parents=True, exist_ok=True)
        os.symlink((pipe / path).rename(home / f"blobs/{number}"), snapshot / path)
    run_cli("convert", snapshot, "local/", "--variant", "fp16")
    env = {**os.environ, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    run_process("convert", f"hf://o/m@{snapshot.name}", "hub/", "--variant", "fp16", env=env)
    for out in (tmp_path / "local", tmp_path / "hub"):
        assert paths_in(out) == wanted
        assert_identical(load_file(out / ENCODER), HALF)
