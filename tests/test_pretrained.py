"""Real models. Run with `scripts/test -m pretrained`, with their libraries installed."""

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

    said = run_cli("diff", source, *target, expect=1).said

    assert "from 1,000 to 10 outputs try: --exclude 'classifier.6.*'" in said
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
