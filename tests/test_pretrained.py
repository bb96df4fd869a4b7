"""Real models. Run with `scripts/test -m pretrained`, with their libraries installed."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import ckpttool
from tests.oracle import assert_identical

pytestmark = pytest.mark.pretrained


def download(name):
    hub = pytest.importorskip("huggingface_hub")
    hub.hf_hub_download(name, "config.json")
    return Path(hub.hf_hub_download(name, "model.safetensors")).parent


def test_vgg16_with_a_new_head_under_data_parallel(save, run_cli):
    models = pytest.importorskip("torchvision.models")
    old, new = models.vgg16(), nn.DataParallel(models.vgg16(num_classes=10))
    source = save(nn.DataParallel(old).state_dict())
    target = "--model", "torchvision.models:vgg16", "--model-arg", "num_classes=10"

    (cause,) = run_cli("diff", source, *target, "--json", expect=1).json["result"]["causes"]

    assert (cause["code"], cause["flags"]) == ("head-replaced", ["--exclude", "classifier.6.*"])
    run_cli("diff", source, *target, "--exclude", "classifier.6.*")
    ckpttool.load_into(new, source, exclude=["classifier.6.*"])
    assert_identical(new.module.features.state_dict(), old.features.state_dict())


def test_timm_resnet18(run_cli):
    timm = pytest.importorskip("timm")
    folder, model = download("timm/resnet18.a1_in1k"), timm.create_model("resnet18")
    ckpttool.load_into(model, folder)
    assert_identical(
        model.state_dict(), timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    )
    run_cli(
        "validate", folder, "--model", "torchvision.models:resnet18", "--input-shape", "2,3,224,224"
    )


def test_a_tied_transformer_to_bin_to_shards_and_back(run_cli, tmp_path):
    transformers = pytest.importorskip("transformers")
    folder, tokens = download("distilbert/distilgpt2"), torch.arange(12)[None]
    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    logits, source = original(tokens).logits, folder
    for name, output, flags in [
        ("bin", "bin/pytorch_model.bin", []),
        ("shards", "shards", ["--max-shard-size", "100MB", "--force"]),
        ("back", "back/model.safetensors", []),
    ]:
        (tmp_path / name).mkdir()
        shutil.copy(folder / "config.json", tmp_path / name)
        run_cli("convert", source, output, *flags)
        source = tmp_path / name
        assert torch.equal(
            transformers.AutoModelForCausalLM.from_pretrained(source)(tokens).logits, logits
        )
    run_cli("diff", folder, source)

    original.save_pretrained(tmp_path / "saved", max_shard_size="200MB")
    fresh = transformers.AutoModelForCausalLM.from_config(original.config).eval()
    assert "tie-filled" in [
        note.code for note in ckpttool.load_into(fresh, tmp_path / "saved").notes
    ]
    assert fresh.lm_head.weight is fresh.transformer.wte.weight
    assert torch.equal(fresh(tokens).logits, logits)


def assert_same_logits(a, b, x):
    with torch.no_grad():
        ours, theirs = (getattr(y, "logits", y) for y in (a.eval()(x), b.eval()(x)))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "library", "architecture"),
    [
        ("google/vit-base-patch16-224", "transformers", None),
        ("google/vit-base-patch16-224", "timm", "vit_base_patch16_224"),
        ("google/vit-base-patch16-224", "torchvision.models", "vit_b_16"),
        ("microsoft/resnet-50", "torchvision.models", "resnet50"),
    ],
)
def test_auto_gives_the_logits_of_from_pretrained(name, library, architecture):
    auto = pytest.importorskip("transformers").AutoModelForImageClassification
    folder, makers = download(name), pytest.importorskip(library)
    original = auto.from_pretrained(folder)
    if architecture is None:
        model = auto.from_config(original.config)
    else:
        model = (makers.create_model if library == "timm" else makers.get_model)(architecture)
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.LayerNorm)):
        norm.eps = original.config.layer_norm_eps  # a setting, which no file holds

    ckpttool.load_into(model, folder, auto=True)

    assert_same_logits(model, original, torch.randn(1, 3, 224, 224))


@pytest.mark.filterwarnings("ignore")
def test_linear_layers_into_gpt2s_own():
    transformers = pytest.importorskip("transformers")
    auto = transformers.AutoModelForCausalLM
    original = auto.from_pretrained(download("distilbert/distilgpt2"))
    as_in_nanogpt = {
        key: value.T.contiguous() if ".c_" in key and value.ndim == 2 else value
        for key, value in original.state_dict().items()
    }
    as_in_nanogpt["transformer.h.0.attn.bias"] = torch.ones(1, 1, 1024, 1024).tril()
    model = auto.from_config(original.config)

    ckpttool.load_into(model, as_in_nanogpt, auto=True)

    assert_same_logits(model, original, torch.arange(12)[None])


@pytest.mark.filterwarnings("ignore")
def test_adapt_does_as_timm_does():
    timm = pytest.importorskip("timm")
    source = timm.create_model("vit_tiny_patch16_224").state_dict()
    model = timm.create_model("vit_tiny_patch16_224", img_size=160, in_chans=5, num_classes=7)

    ckpttool.load_into(model, source, adapt=True)

    wanted = timm.layers.resample_abs_pos_embed(source["pos_embed"], (10, 10))
    torch.testing.assert_close(model.pos_embed, wanted)
    wanted = timm.models.adapt_input_conv(5, source["patch_embed.proj.weight"])
    torch.testing.assert_close(model.patch_embed.proj.weight, wanted)


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("microsoft/resnet-50", "torchvision.models:resnet50"),
        ("google/vit-base-patch16-224", "timm:vit_base_patch16_224"),
    ],
)
def test_a_port_of_a_real_model(run_cli, save, fixed, tmp_path, name, spec):
    transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
    folder, image = download(name), torch.randn(2, 3, 224, 224)
    old = transformers.AutoModelForImageClassification.from_pretrained(folder).eval()
    flags = "--from", f"hf:{folder}", "--model", spec, "--input-shape", "1,3,224,224"

    run_cli("port", save(old.state_dict()), *flags, "-o", "new.pth", "--save-recipe", "r.toml")

    vision = pytest.importorskip("torchvision.models")
    new = timm.create_model(spec[5:]) if spec.startswith("timm") else vision.resnet50()
    new.load_state_dict(torch.load("new.pth", weights_only=True), strict=True)
    with torch.no_grad():
        torch.testing.assert_close(new.eval()(image), old(image).logits, rtol=0, atol=1e-4)
    assert len((tmp_path / "r.toml").read_text().splitlines()) <= 40
    assert_identical(fixed("a.pth", "--recipe", "r.toml"), new.state_dict(), ordered=False)


def test_whisper_runs_on_two_named_inputs(run_cli):
    pytest.importorskip("transformers")
    folder = download("openai/whisper-tiny")
    shapes = "input_features=1,80,3000", "decoder_input_ids=1,4:int64"
    flags = (word for shape in shapes for word in ("--input-shape", shape))
    run_cli("validate", folder, "--model", f"hf:{folder}", *flags)


def test_a_config_cannot_run_code(run_cli, refusal, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "evil.py").write_text("open('ran', 'w').close()")
    config = {
        "auto_map": dict.fromkeys(("AutoConfig", "AutoModel"), "evil.Evil"),
        "_attn_implementation_internal": "someone/kernel",
        "attn_implementation": "someone/kernel",
        "num_hidden_layers": 1,
        "vocab_size": 9,
    }
    flags = "validate", "--model", "hf:.", "--input-shape", "1,4:int64"
    for more in ({"model_type": "evil"}, {"model_type": "bert", "architectures": ["pipeline"]}):
        (tmp_path / "config.json").write_text(json.dumps(config | more))
        assert refusal(*flags) == "bad-model"
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "bert"}))
    run_cli(*flags)
    assert refusal(*flags, "--model-arg", "no_such_setting=1") == "bad-model"
    assert not (tmp_path / "ran").exists()


def test_timm_builds_by_name_and_keeps_its_own_functions(run_cli, refusal, save):
    timm = pytest.importorskip("timm")
    path = save(timm.create_model("resnet18", num_classes=3).state_dict())
    flags = "diff", path, "--model-arg", "num_classes=3", "--model"
    run_cli(*flags, "timm:resnet18.a1_in1k")
    run_cli(*flags, "timm:create_model", "--model-arg", "model_name=resnet18")
    assert refusal(*flags, "timm:resnet81") == refusal(*flags, "timm:hf-hub:a/b") == "bad-model"
    assert refusal(*flags, "timm:resnet18", "--model-arg", "pretrained=True") == "bad-model"


def test_a_lora_on_a_chat_model_merges_as_peft_does(run_cli, tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    base, adapter, theirs, ours = (tmp_path / n for n in ("base", "adapter", "theirs", "ours"))
    model.save_pretrained(base)
    tokenizer.save_pretrained(base)
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=8, lora_alpha=2, target_modules="all-linear")
    tuned = peft.get_peft_model(model, settings)
    for key, value in tuned.named_parameters():
        if "lora_B" in key:
            nn.init.normal_(value, std=0.05)
    tuned.save_pretrained(adapter)
    merged = tuned.merge_and_unload()
    merged.save_pretrained(theirs)

    run_cli("convert", base, f"{ours}/", "--lora", adapter)

    chat = [{"role": "user", "content": "What is a checkpoint?"}]
    own_tokenizer = transformers.AutoTokenizer.from_pretrained(ours)
    tokens = own_tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)
    opened = transformers.AutoModelForCausalLM.from_pretrained(ours)
    torch.testing.assert_close(opened(**tokens).logits, merged(**tokens).logits, atol=1e-3, rtol=0)
    flags = "--model", f"hf:{ours}", "--input-shape", "input_ids=2,16:int64"
    run_cli("compare", ours, theirs, *flags)
    run_cli("compare", base, theirs, *flags, expect=1)


def test_the_hub_without_a_download(run_cli, refusal):
    name = "timm/resnet18.a1_in1k"
    local = download(name) / "model.safetensors"
    found = run_cli("inspect", f"hf://{name}", "--json").json["result"]
    assert found["weights"] == run_cli("inspect", local, "--json").json["result"]["weights"]
    assert_identical(ckpttool.load(f"hf://{name}@main/model.safetensors"), ckpttool.load(local))
    assert refusal("inspect", f"hf://{name}/gone.pth") == "not-found"


def test_a_sentence_transformer_from_the_hub_in_bfloat16(run_cli):
    library = pytest.importorskip("sentence_transformers")
    name, text = "sentence-transformers/all-MiniLM-L6-v2", ["A cat sat.", "Stocks fell on Monday."]
    run_cli("convert", f"hf://{name}", "out/", "--dtype", "bfloat16")
    ours, theirs = (library.SentenceTransformer(one, device="cpu") for one in ("out", name))
    exact = theirs.encode(text, convert_to_tensor=True)
    got, rounded = (one.encode(text, convert_to_tensor=True) for one in (ours, theirs.bfloat16()))
    assert torch.equal(got, rounded) and torch.cosine_similarity(got.float(), exact).min() > 0.999


def real_model(name):
    """With its input."""
    timm, hf = pytest.importorskip("timm"), pytest.importorskip("transformers")
    image = torch.randn(1, 3, 224, 224)
    if name.startswith("timm/"):
        return timm.create_model(name[5:], pretrained=True), image
    if "detr" in name:
        return hf.AutoModelForObjectDetection.from_pretrained(name), {"pixel_values": image}
    tokens = torch.randint(50_000, (1, 12))
    if "gpt2" in name:
        return hf.AutoModelForCausalLM.from_pretrained(name), {"input_ids": tokens}
    batch = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": tokens}
    return hf.AutoModelForSpeechSeq2Seq.from_pretrained(name), batch


@pytest.mark.parametrize(
    "name",
    [
        "timm/resnet18.a1_in1k",
        "distilbert/distilgpt2",
        "facebook/detr-resnet-50",
        "openai/whisper-tiny",
    ],
)
def test_a_cast_to_float16_is_the_same_and_a_transposed_weight_is_not(name):
    torch.manual_seed(0)
    model, batch = real_model(name)
    cast = copy.deepcopy(model.float()).half().float()
    assert (found := ckpttool.compare(cast, model, batch)).ok, str(found)
    squares = [(key, p) for key, p in cast.named_parameters() if p.ndim > 1 and len(p) == len(p[0])]
    key, weight = squares[len(squares) // 2]
    weight.data = weight.data.transpose(0, 1).contiguous()
    found = ckpttool.compare(cast, model, batch)
    assert found.judged.verdict == "differs" and key.startswith(found.first_layer), found


def test_smollm2_in_nf4_with_an_adapter(tmp_path, run_cli):
    from tests.lora.conftest import opened, saved, transformers
    from tests.quantized.folders import by_bitsandbytes

    peft, name = pytest.importorskip("peft"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers().AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers().AutoTokenizer.from_pretrained(name)
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    quantized = by_bitsandbytes(model, tmp_path / "q", load_in_4bit=True, **settings)
    tokenizer.save_pretrained(tmp_path / "q")
    tuned = peft.get_peft_model(quantized, peft.LoraConfig(target_modules="all-linear")).eval()
    for key, parameter in tuned.named_parameters():
        if "lora_B" in key:
            nn.init.normal_(parameter, std=0.02)
    run_cli("convert", "q", "out/", "--dequantize", "--lora", saved(tuned, tmp_path / "lora"))
    text = "The capital of France is"
    tokens = tokenizer(text, return_tensors="pt")
    # bitsandbytes' kernel for some CPUs computes in bfloat16, but not where gradients are wanted.
    wanted = tuned.train()(**tokens).logits.detach()
    torch.testing.assert_close(opened(tmp_path / "out")(**tokens).logits, wanted, rtol=0, atol=2e-3)
    found = run_cli("compare", "out", "q", "--dequantize", "--prompt", text, "--json", expect=1)
    assert found.json["result"]["kl"] > 1e-3
