"""Adapters as they are: loaded into a PeftModel, averaged, compared, and taken from ZeRO."""

import shlex
import warnings

import pytest
import torch

import ckpttool
from tests.lora.conftest import adapted, assert_same_logits, llama, opened, saved
from tests.oracle import assert_identical, snapshot
from tests.trainers import zero_files

SETTINGS = [
    {},
    {"use_dora": True, "modules_to_save": ["lm_head"]},
    {"target_modules": ["embed_tokens", "q_proj"], "use_rslora": True},
    {"trainable_token_indices": [5, 30]},
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_auto_supplies_the_adapters_name(settings, tmp_path):
    saved(trained := adapted(llama(), **settings), tmp_path)
    model = adapted(llama(), seed=2, **settings)
    with pytest.raises(ckpttool.MismatchError):
        ckpttool.load_into(model, tmp_path, auto=True)

    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        result = ckpttool.load_into(model, tmp_path, auto=True, strict=False)

    assert_same_logits(model, trained)
    assert {note.code for note in result.notes if note.level != "info"} <= {"unproven"}


@pytest.mark.filterwarnings("ignore")
def test_another_scale_in_the_model_is_refused_and_two_names_are_no_guess(tmp_path):
    saved(adapted(llama()), tmp_path)
    model = adapted(llama(), lora_alpha=8)
    before = snapshot(model)
    with pytest.raises(ckpttool.CheckpointError) as raised:
        ckpttool.load_into(model, tmp_path, auto=True, strict=False)
    assert raised.value.code == "adapter-setting"
    assert_identical(model.state_dict(), before)
    ckpttool.load_into(model, tmp_path, auto=True, strict=False, allow=["adapter-setting"])
    model.add_adapter("other", model.peft_config["default"])
    with pytest.raises(ckpttool.MismatchError):
        ckpttool.load_into(model, tmp_path, auto=True, strict=False)


def test_adapters_are_averaged_by_the_steps_in_the_hint(run_cli, tmp_path):
    saved(llama(), tmp_path / "base")
    models = [adapted(llama(), seed) for seed in (1, 2)]
    paths = [saved(model, tmp_path / f"run {seed}") for seed, model in enumerate(models)]
    found = run_cli("average", *paths, "-o", "mean.pth", "--json", expect=2).json["error"]
    assert found["code"] == "unmerged-lora"

    for command in found["hint"].split("`")[1].replace("BASE", "base").split(" && "):
        run_cli(*shlex.split(command)[1:])

    first, second = (model.merge_and_unload().state_dict() for model in models)
    (wanted := llama()).load_state_dict({key: (first[key] + second[key]) / 2 for key in first})
    assert_same_logits(opened("average"), wanted)


def test_adapters_with_one_frozen_factor_are_averaged(run_cli, tmp_path):
    saved(llama(), tmp_path / "base")
    saved(model := adapted(llama()), tmp_path / "a")
    factors = [value for key, value in model.named_parameters() if "lora_B" in key]
    for scale in (3, 2 / 3):
        for value in factors:
            value.data *= scale
        if scale == 3:
            saved(model, tmp_path / "b")
    run_cli("average", "a", "b", "-o", "mean/")
    run_cli("convert", "base", "out/", "--lora", "mean")
    assert_same_logits(opened("out"), model)


def test_equal_adapters_with_another_alpha_get_a_warning(run_cli, tmp_path):
    for name, alpha in (("a", 7), ("b", 7), ("c", 14)):
        saved(adapted(llama(), lora_alpha=alpha), tmp_path / name)
    assert "configs-differ" not in run_cli("diff", "a", "b", "--json").codes
    said = run_cli("diff", "a", "c", "--json")
    assert "lora_alpha" in said.json["notes"][said.codes.index("configs-differ")]["message"]


@pytest.mark.parametrize("exclude_frozen", [False, True])
def test_a_lora_that_zero_trained(exclude_frozen, run_cli, tmp_path):
    saved(base := llama(tie_word_embeddings=True), tmp_path / "base")
    trained = adapted(base, use_dora=True, modules_to_save=["lm_head"])
    zero_files.write(trained, tmp_path / "run", 3, exclude_frozen=exclude_frozen)
    run_cli("convert", "base", "out/", "--lora", "run", "--lora-alpha", "7")
    assert_same_logits(opened("out"), trained)
    if not exclude_frozen:
        trained.peft_config["default"].save_pretrained(tmp_path / "run")
        run_cli("convert", "run", "whole/", "--fold", "--config-from", "base")
        assert_same_logits(opened("whole"), trained)


def test_a_peft_model_on_the_meta_device_is_filled(save):
    trained = adapted(torch.nn.Sequential(torch.nn.Linear(4, 5)), target_modules=["0"])
    model = adapted(torch.nn.Sequential(torch.nn.Linear(4, 5)), 2, target_modules=["0"]).to("meta")
    ckpttool.load_into(model, save(trained.state_dict()), device="cpu")
    assert torch.equal(model(x := torch.randn(2, 4)), trained(x))
