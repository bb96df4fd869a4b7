"""Naming a model of transformers, timm or torchvision from bare weights."""

import shlex

import pytest
import torch

import ckpttool
from tests.lora.conftest import assert_same_logits, gpt2, llama, saved, transformers


def hollow_state(make):
    with torch.device("meta"):
        state = make().state_dict()
    return {key: torch.zeros((), dtype=one.dtype).expand(one.shape) for key, one in state.items()}


def test_a_class_of_transformers_with_flags_that_work(save, run_cli):
    source = save((true := gpt2()).state_dict())
    found = run_cli("identify", source, "--json").json["result"]["candidates"][0]
    assert found["spec"] == "hf:GPT2LMHeadModel" and "n_head" in found["undetermined"]
    flags = shlex.split(run_cli("identify", source).stdout.splitlines()[0].removeprefix("fits: "))
    run_cli("validate", source, *flags, "--input-shape", "1,5:int64")
    (told,) = ckpttool.identify(source, found["spec"], arguments={"n_head": 4}).candidates
    ckpttool.load_into(model := told.build(), source)
    assert_same_logits(model.eval(), true)


def test_equal_fits_are_all_listed():
    library = transformers()
    config = library.BertConfig(num_hidden_layers=2)
    found = ckpttool.identify(hollow_state(lambda: library.BertModel(config)))
    assert {"hf:BertModel", "hf:ErnieModel"} <= {one.spec for one in found.candidates}
    assert "equal-fits" in {note.code for note in found.notes}


def test_a_folders_config_is_its_record(tmp_path):
    true = llama(tie_word_embeddings=True, rms_norm_eps=0.1, hidden_act="gelu")
    first = ckpttool.identify(saved(true, tmp_path / "llama")).candidates[0]
    ckpttool.load_into(model := first.build(), tmp_path / "llama")
    assert_same_logits(model.eval(), true)


def test_a_misspelt_class_or_field_is_refused(save, refusal):
    source = save(gpt2().state_dict())
    assert refusal("diff", source, "--model", "hf:GPT2LMHeadModle") == "bad-model"
    assert (
        refusal("diff", source, "--model", "hf:GPT2Model", "--model-arg", "n_emb=4") == "bad-model"
    )


@pytest.mark.pretrained
def test_timm_and_torchvision_both_have_a_resnet():
    models = pytest.importorskip("torchvision.models")
    found = ckpttool.identify(hollow_state(lambda: models.resnet34(num_classes=5))).candidates
    assert {"timm:resnet34", "torchvision.models:resnet34"} <= {one.spec for one in found}
    assert all(one.arguments == {"num_classes": 5} for one in found)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("timm/resnet18.a1_in1k", "timm:resnet18"),
        ("google/vit-base-patch16-224", "hf:ViTForImageClassification"),
        ("distilbert/distilgpt2", "hf:GPT2LMHeadModel"),
    ],
)
def test_published_weights_without_their_config(tmp_path, run_cli, name, spec):
    hub = pytest.importorskip("huggingface_hub")
    with open(hub.hf_hub_download(name, "model.safetensors"), "rb") as file:
        (tmp_path / "bare.safetensors").write_bytes(file.read())
    found = run_cli("identify", "bare.safetensors", "--json", expect=None).json
    if not (named := found["result"]["candidates"]):
        named = [found["result"]["nearest"]]
        (note,) = (one for one in found["notes"] if one["code"] == "fits-after-repair")
        run_cli(*shlex.split(note["hint"].split("`")[1])[1:], "--dry-run")
    assert spec in [one["spec"] for one in named]
