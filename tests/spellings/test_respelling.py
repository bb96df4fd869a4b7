"""`--adapter-format` gives a LoRA from which diffusers computes the same weights."""

import functools

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckpttool
from tests.oracle import pasted
from tests.spellings.conftest import (
    assert_equal,
    built,
    by_diffusers,
    by_kohya,
    factors,
    flux,
    fused,
    kohyas,
    sd,
    sd3,
    sdxl,
    written,
)  # fmt: skip
from tests.spellings.test_merging import ENCODERS, LORA, SD, flux_layers

OUT = "out.safetensors"
MIXED = {"alpha_pattern": {"to_q": 1}, "rank_pattern": {"to_k": 3}, "use_rslora": True}


@pytest.fixture
def respell(run_cli, folder_of):
    def run(make, spelling, *flags, source=LORA, output=OUT, expect=0):
        line = "--adapter-format", spelling, "--like", folder_of(make), *flags
        return run_cli("convert", source, output, *line, "--json", expect=expect)

    return run


def alphas(path):
    return {value.item() for key, value in load_file(path).items() if key.endswith(".alpha")}


@pytest.mark.parametrize(
    ("make", "prefixes", "spelling", "start"),
    [(sd, SD, "kohya", "lora_te_text_model_"),
     (sdxl, {"unet": "lora_unet", **ENCODERS}, "peft", "text_encoder.text_model."),
     (sdxl, {"unet": "lora_unet", **ENCODERS}, "kohya", "lora_unet_input_blocks_"),
     (functools.partial(sdxl, 5), {"unet": "lora_unet"}, "kohya", "lora_unet_down_blocks_")],
)  # fmt: skip
def test_mixed_alphas_become_one(respell, make, prefixes, start, spelling):
    wanted = by_kohya(make, LORA, prefixes, r".*(conv\w*|_proj|to_q|fc1)")
    assert "respelt" in respell(make, spelling).codes
    assert_equal(fused(make, OUT), wanted)
    assert len(alphas(OUT)) == (spelling == "kohya")
    assert any(key.startswith(start) for key in load_file(OUT))


@pytest.mark.parametrize(
    ("make", "configs", "spelling"),
    [
        (sd, {"unet": MIXED, "text_encoder": {"lora_alpha": 3}}, "kohya"),
        (sd, {"unet": {"use_dora": True, "target_modules": ["conv1", "to_q"], **MIXED}}, "peft"),
        (flux, {"transformer": MIXED, "text_encoder": {}}, "kohya"),
        (flux, {"transformer": {"target_modules": r"transformer_b.*(to_[qv]|ff.net.2)"}}, "kohya"),
        (flux, {"transformer": {"target_modules": "proj_out"}}, "peft"),
        (sd3, {"transformer": {"lora_bias": True, **MIXED}, "text_encoder_2": {}}, "peft"),
    ],
)
def test_from_diffusers_spelling(respell, make, configs, spelling):
    by_diffusers(make, LORA, configs)
    respell(make, spelling, "--lora-scale", 0.7)
    assert_equal(fused(make, OUT), fused(make, LORA, 0.7))


def test_one_alpha_changes_no_byte_and_the_header_stays(respell):
    name = "lora_unet_mid_block_attentions_0_proj_in"
    state = kohyas(name, *(one.bfloat16() for one in factors((8, 8, 1, 1), 3)), 7.1)
    save_file(state, LORA, {"trigger": "cat"})
    respell(sd, "peft", output="folder/")
    respell(sd, "kohya", source="folder")
    torch.testing.assert_close(load_file(OUT), state, rtol=0, atol=0)
    with safe_open(OUT, "pt") as file:
        assert file.metadata() == {"trigger": "cat", "format": "pt"}
    respell(sd, "kohya", "--dtype", "bfloat16", "--force")
    assert alphas(OUT) == alphas(LORA)


def test_what_diffusers_would_misread_is_refused(respell, run_cli, folder_of):
    state = {}
    for name, shape in flux_layers().items():
        state |= kohyas(f"lora_unet_{name}", *factors(shape), 3.0)
    save_file(state, LORA)
    run_cli("convert", folder_of(flux), "merged/", "--lora", LORA)
    error = respell(flux, "kohya", expect=2).json["error"]
    assert error["code"] == "adapter-setting"
    respell(flux, pasted(error["hint"].replace(";", " "), "--adapter-format", 1)[1])
    assert_equal(fused(flux, OUT), written(flux, "merged"))
    respell(flux, "kohya", "--allow", "adapter-setting", "--force")
    assert_equal(load_file(OUT), state)


def test_clips_attention_without_its_last_layer_is_refused(respell):
    by_diffusers(sd, LORA, {"text_encoder": {"target_modules": ["q_proj", "v_proj", "fc1"]}})
    assert respell(sd, "kohya", expect=2).error == "adapter-setting"


@pytest.mark.parametrize("component", SD)
def test_pefts_folder_for_one_model(folder_of, component):
    wanted = by_kohya(sd, LORA, {component: SD[component]})
    like = folder_of(sd) / component
    ckpttool.convert(LORA, "out/", adapter_format="peft", like=like)
    model = pytest.importorskip("peft").PeftModel.from_pretrained(
        getattr(built(sd), component), "out"
    )
    assert_equal(model.merge_and_unload().state_dict(), wanted[component])
    for spelling in ("peft", "kohya"):
        ckpttool.convert("out", OUT, adapter_format=spelling, like=like, force=True)
        assert_equal(fused(sd, OUT), wanted)


def test_a_published_encoder_has_text_model_in_its_keys(run_cli):
    peft, model = pytest.importorskip("peft"), built(sd).text_encoder
    wanted = by_kohya(sd, LORA, {"text_encoder": SD["text_encoder"]})["text_encoder"]
    model.config.save_pretrained("clip")
    state = {
        f"text_model.{k.removeprefix('text_model.')}": v for k, v in model.state_dict().items()
    }
    save_file(state, "clip/model.safetensors")
    run_cli("convert", LORA, "adapter/", "--adapter-format", "peft", "--like", "clip")
    assert_equal(
        peft.PeftModel.from_pretrained(model, "adapter").merge_and_unload().state_dict(), wanted
    )
    for lora in (LORA, "adapter"):
        run_cli("convert", "clip", "out/", "--lora", lora, "--force")
        assert_equal(type(model).from_pretrained("out").state_dict(), wanted)


def test_sd3_reads_none_of_kohyas_keys(respell):
    by_diffusers(sd3, LORA, {"text_encoder": {}})
    assert respell(sd3, "kohya", expect=2).error == "adapter-setting"


def test_refusals(respell, refusal, folder_of):
    by_diffusers(sd, LORA, {"unet": {"use_dora": True}, "text_encoder": {}})
    assert respell(sd, "kohya", expect=2).error == "unsupported-format"
    assert respell(sd, "peft", output="out.pth", expect=2).error == "usage"
    assert respell(sd, "kohya", output="out/", expect=2).error == "usage"
    assert respell(sd, "comfy", expect=2).error == "usage"
    assert respell(sd, "peft", "--lora", LORA, expect=2).error == "usage"
    assert respell(sd, "peft", source=folder_of(sd), expect=2).error == "no-weights"
    own = folder_of(sd) / "text_encoder/model.safetensors"
    assert respell(sd, "peft", "--force", output=own, expect=2).error == "output-is-input"
    assert refusal("convert", LORA, OUT, "--adapter-format", "peft") == "usage"
    line = "convert", LORA, OUT, "--like", folder_of(sd) / "unet"
    assert refusal(*line) == "usage"
    assert refusal(*line, "--adapter-format", "peft") == "adapter-part"
