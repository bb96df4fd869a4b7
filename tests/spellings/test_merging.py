"""Diffusion LoRAs merge as their trainers meant them, with every layer, or are refused."""

import functools
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from tests.oracle import pasted
from tests.spellings.conftest import (
    ATTENTION,
    assert_equal,
    built,
    by_diffusers,
    by_kohya,
    diffusers,
    factors,
    flux,
    fused,
    kohyas,
    layers_of,
    sd,
    sd3,
    sdxl,
    weights_of,
    written,
)  # fmt: skip

LORA = "lora.safetensors"
SD = {"unet": "lora_unet", "text_encoder": "lora_te_text_model"}
ENCODERS = {"text_encoder": "lora_te1_text_model", "text_encoder_2": "lora_te2_text_model"}
TO_Q = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"


@pytest.fixture
def merged(run_cli, folder_of):
    def merge(make, *flags):
        run_cli("convert", folder_of(make), "out/", "--lora", LORA, *flags)
        return written(make, "out")

    return merge


@pytest.mark.parametrize(
    ("make", "prefixes"),
    [(sd, SD), (sdxl, {"unet": "lora_unet", **ENCODERS}),
     (flux, {"transformer": "lora_transformer", "text_encoder_2": "lora_te3"})],
)  # fmt: skip
def test_each_of_kohyas_layers_has_its_own_alpha(merged, make, prefixes):
    wanted = by_kohya(make, LORA, prefixes, r".*(blocks?|layers)\..*")
    assert_equal(merged(make), wanted)


@pytest.mark.parametrize(
    ("make", "configs", "has_metadata"),
    [
        (sd, {"unet": {"target_modules": ["conv1", "to_q"], "use_dora": True}}, True),
        (sd, {"unet": {}, "text_encoder": {}}, False),
        (sdxl, {"unet": {"alpha_pattern": {"to_q": 1}, "rank_pattern": {"to_k": 3}},
                "text_encoder_2": {"use_rslora": True, "lora_alpha": 2}}, True),
        (flux, {"transformer": {"target_modules": ["proj_out"]}, "text_encoder": {}}, True),
        (sd3, {"transformer": {"lora_bias": True}, "text_encoder": {"lora_alpha": 1}}, True),
    ],
)  # fmt: skip
def test_diffusers_files(merged, make, configs, has_metadata):
    by_diffusers(make, LORA, configs, has_metadata=has_metadata)
    assert_equal(merged(make, "--lora-scale", 0.7), fused(make, LORA, 0.7))


def test_the_old_attention_processors(merged):
    pipeline, state = built(sd), {}
    for component, start in (("unet", "unet."), ("text_encoder", "text_encoder.text_model.")):
        for name, layer in layers_of(getattr(pipeline, component), ATTENTION).items():
            path, _, last = name.removeprefix("text_model.").removesuffix(".0").rpartition(".")
            own = f"processor.{last}" if component == "unet" else f"to_{last[:-5]}"
            for role, value in zip(("down", "up"), factors(layer.weight.shape), strict=True):
                state[f"{start}{path}.{own}_lora.{role}.weight"] = value
    save_file(state, LORA)
    wanted = fused(sd, LORA)
    save_file({key.removeprefix("unet."): value for key, value in state.items()}, LORA)
    assert_equal(merged(sd), wanted)


def test_stabilitys_names(merged):
    make, depth, end = functools.partial(sdxl, 3), 3, 4
    names = {
        "input_blocks.0.0": "conv_in",
        f"input_blocks.{depth}.0.in_layers.2": f"down_blocks.0.resnets.{depth - 1}.conv1",
        f"input_blocks.{end}.0.op": "down_blocks.0.downsamplers.0.conv",
        f"input_blocks.{end + 1}.0.skip_connection": "down_blocks.1.resnets.0.conv_shortcut",
        f"input_blocks.{end + 1}.1.proj_in": "down_blocks.1.attentions.0.proj_in",
        "middle_block.1.proj_out": "mid_block.attentions.0.proj_out",
        "middle_block.2.emb_layers.1": "mid_block.resnets.1.time_emb_proj",
        f"output_blocks.{depth}.2.conv": "up_blocks.0.upsamplers.0.conv",
        f"output_blocks.{end + 1}.0.out_layers.3": "up_blocks.1.resnets.1.conv2",
        "label_emb.0.2": "add_embedding.linear_2",
        "time_embed.0": "time_embedding.linear_1",
        "out.2": "conv_out",
    }
    layers, state = layers_of(built(make).unet), {}
    for name, own in names.items():
        state |= kohyas(f"lora_unet_{name}", *factors(layers[own].weight.shape), 3.0)
    save_file(state, LORA)
    assert_equal(merged(make), fused(make, LORA))


def flux_layers():
    """The shape of each layer in Black Forest Labs' model of that size."""
    shapes = {"img_in": (8, 4), "txt_in": (8, 6), "final_layer.linear": (4, 8)}
    for name, size in (("time_in", 256), ("vector_in", 8), ("guidance_in", 256)):
        shapes |= {f"{name}.in_layer": (8, size), f"{name}.out_layer": (8, 8)}
    double = {"attn.qkv": (24, 8), "attn.proj": (8, 8), "mlp.0": (32, 8), "mlp.2": (8, 32)}
    for side in ("img", "txt"):
        shapes |= {f"double_blocks.0.{side}_{k}": v for k, v in double.items()}
        shapes[f"double_blocks.0.{side}_mod.lin"] = 48, 8
    single = {"linear1": (56, 8), "linear2": (8, 40), "modulation.lin": (24, 8)}
    shapes |= {f"single_blocks.0.{k}": v for k, v in single.items()}
    return shapes | {"final_layer.adaLN_modulation.1": (16, 8)}


def sd3_layers():
    """The shape of each layer in Stability's model of that size."""
    shapes = {"x_embedder.proj": (8, 2, 2, 2), "context_embedder": (8, 6)}
    for name, size in (("t_embedder", 256), ("y_embedder", 8)):
        shapes |= {f"{name}.mlp.0": (8, size), f"{name}.mlp.2": (8, 8)}
    usual = {"attn.qkv": (24, 8), "attn.proj": (8, 8), "mlp.fc1": (32, 8), "mlp.fc2": (8, 32)}
    norm = "adaLN_modulation.1"
    blocks = {
        "0.x_block": {**usual, norm: (72, 8), "attn2.qkv": (24, 8), "attn2.proj": (8, 8)},
        "0.context_block": {**usual, norm: (48, 8)},
        "1.x_block": {**usual, norm: (48, 8)},
        "1.context_block": {"attn.qkv": (24, 8), norm: (16, 8)},
    }
    for block, layers in blocks.items():
        shapes |= {f"joint_blocks.{block}.{k}": v for k, v in layers.items()}
    return shapes | {"final_layer.linear": (8, 8), f"final_layer.{norm}": (16, 8)}


def as_diffusers_converts(make, updates, monkeypatch):
    """The updates under diffusers' names, by its converter of whole original checkpoints."""
    diffusers()
    from diffusers.loaders import single_file_utils as converters

    state = {f"{name}.weight": value for name, value in updates.items()}
    state |= {f"{name}.bias": torch.zeros(len(value)) for name, value in updates.items()}
    if make is sd3:
        return converters.convert_sd3_transformer_checkpoint_to_diffusers(state | {"pos_embed": 0})
    for block in ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0"):
        state |= {f"{block}.norm.{name}_norm.scale": torch.zeros(4) for name in ("query", "key")}
    split = torch.split  # which it calls with the sizes of the real model
    monkeypatch.setattr(torch, "split", lambda x, sizes, dim: split(x, [n // 384 for n in sizes]))
    return converters.convert_flux_transformer_checkpoint_to_diffusers(state)


@pytest.mark.parametrize(("make", "shapes"), [(flux, flux_layers()), (sd3, sd3_layers())])
def test_fused_layers_under_their_original_names(merged, make, shapes, monkeypatch):
    state, updates, wanted = {}, {}, weights_of(built(make))
    for name, shape in shapes.items():
        down, up = factors(shape)
        state |= kohyas(f"lora_unet_{name}", down, up, 3.0)
        updates[name] = 1.5 * (up.flatten(1) @ down.flatten(1)).view(shape)
    save_file(state, LORA)
    for key, update in as_diffusers_converts(make, updates, monkeypatch).items():
        if key.endswith(".weight") and key in wanted["transformer"]:
            wanted["transformer"][key] += update
    assert_equal(merged(make), wanted)


@pytest.mark.parametrize("component", ENCODERS)
def test_a_lone_component_takes_its_own_part(run_cli, folder_of, refusal, component):
    wanted, base = by_kohya(sdxl, LORA, ENCODERS)[component], folder_of(sdxl)
    kind = type(getattr(built(sdxl), component))
    for number, source in enumerate([[base / component], [base, "--select", component]]):
        line = "convert", *source, f"out{number}/", "--lora", LORA
        error = run_cli(*line, "--json", expect=2).json["error"]
        assert error["code"] == "adapter-part"
        done = run_cli(*line, *pasted(error["hint"], "--allow", 1), "--json")
        assert {"adapter-part", "respelt"} <= set(done.codes)
        assert_equal(kind.from_pretrained(f"out{number}").state_dict(), wanted)
    shutil.copytree(base / component, "unnamed")
    assert refusal("convert", "unnamed", "other/", "--lora", LORA) == "ambiguous-adapter"


def test_one_encoder_never_gets_the_others_part(folder_of, refusal):
    by_kohya(sdxl, LORA, {"text_encoder": ENCODERS["text_encoder"]})
    base = folder_of(sdxl) / "text_encoder_2"
    assert refusal("convert", base, "out/", "--lora", LORA, "--allow=adapter-part") == "mismatch"


def test_a_pipeline_without_the_component(folder_of, refusal):
    by_kohya(sdxl, LORA, ENCODERS)
    assert refusal("convert", folder_of(sd), "out/", "--lora", LORA) == "adapter-part"


@pytest.mark.parametrize("is_folder", [False, True])
def test_one_models_adapter_finds_its_component(run_cli, folder_of, is_folder):
    peft, pipeline = pytest.importorskip("peft"), built(sd)
    config = peft.LoraConfig(r=2, lora_alpha=7, target_modules=["to_q"], init_lora_weights=False)
    model = peft.get_peft_model(pipeline.unet, config)
    if is_folder:
        model.save_pretrained("adapter")
    else:
        pipeline.unet.peft_config = model.peft_config
        pipeline.unet.save_lora_adapter("adapter")
    run_cli("convert", folder_of(sd), "out/", "--lora", "adapter")
    model.merge_and_unload()
    assert_equal(written(sd, "out"), weights_of(pipeline))


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"lora_unet_mid_block_attentions_7_proj_in.lora_down.weight": (2, 8),
          "lora_unet_mid_block_attentions_7_proj_in.lora_up.weight": (8, 2)}, "mismatch"),
        ({"{}.lora_up.weight": (9, 2)}, "mismatch"),
        ({"{}.lora_up.weight": (8, 3)}, "damaged"),
        ({"{}.lora_up.weight": None}, "damaged"),
        ({"{}.alpha": (2,)}, "damaged"),
        ({"{}.dora_scale": (8, 1)}, "unsupported-format"),
        ({"{}.lora_mid.weight": (2, 2)}, "unsupported-format"),
        ({"lora_unet_conv_in.hada_w1_a": (2, 2)}, "unsupported-format"),
        ({"emb_params": (2, 8)}, "unsupported-format"),
        ({f"unet.{TO_Q}.lora_A.weight": (2, 8), f"unet.{TO_Q}.lora_B.weight": (8, 2)},
         "ambiguous-adapter"),
    ],
)  # fmt: skip
def test_what_has_no_single_place_is_refused(folder_of, refusal, change, code):
    stem = f"lora_unet_{TO_Q}".replace(".", "_")
    state = kohyas(stem, *factors((8, 8)), 1.0)
    state |= {key.format(stem): shape and torch.ones(shape) for key, shape in change.items()}
    save_file({key: value for key, value in state.items() if value is not None}, LORA)
    assert refusal("convert", folder_of(sd), "out/", "--lora", LORA) == code


def test_a_stem_with_two_readings(save, refusal):
    base = save({"a.b_c.weight": torch.ones(2, 2), "a_b.c.weight": torch.ones(2, 2)})
    save_file(kohyas("lora_unet_a_b_c", *factors((2, 2)), 1.0), LORA)
    assert refusal("fix", base, "--lora", LORA) == "ambiguous-adapter"


def test_a_linear_update_fits_a_convolution_of_one_pixel(save, run_cli):
    down, up = factors((3, 4))
    base = save({"proj_in.weight": torch.zeros(3, 4, 1, 1)})
    torch.save(kohyas("lora_unet_proj_in", down, up, None) | {"lora_unet_proj_in.alpha": 4}, "l.pt")
    assert_equal(ckpttool.load(base, lora="l.pt")["proj_in.weight"][..., 0, 0], 2 * up @ down)


def test_a_config_that_diffusers_would_pass_over(merged, folder_of, refusal, tmp_path):
    by_diffusers(sd, LORA, {"unet": {}}, has_metadata=False)
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 5}')
    assert refusal("convert", folder_of(sd), "out/", "--lora", LORA) == "adapter-setting"
    assert_equal(merged(sd, "--lora-alpha", 5), fused(sd, LORA, 2.5))


@pytest.mark.parametrize(
    ("asked", "is_kohyas"), [("fix", True), ("fold", True), ("diff", True), ("diff", False)]
)
def test_the_hint_merges_it(run_cli, folder_of, asked, is_kohyas):
    if is_kohyas:
        wanted = by_kohya(sd, LORA, SD)
    else:
        by_diffusers(sd, LORA, {"unet": {}}, has_metadata=False)
        wanted = fused(sd, LORA)
    if asked == "fold":
        hint = run_cli("fix", LORA, "--fold", "--json", expect=2).json["error"]["hint"]
    elif asked == "diff":
        done = run_cli("diff", LORA, folder_of(sd) / "unet", "--json", expect=1)
        hint = done.json["result"]["causes"][0]["advice"]
    else:
        notes = run_cli("fix", LORA, "--json").json["notes"]
        hint = next(note["hint"] for note in notes if note["code"] == "adapter")
    run_cli(*shlex.split(hint.split("`")[1].replace("BASE", str(folder_of(sd))))[1:])
    assert_equal(written(sd, "merged"), wanted)


def test_diff_heeds_the_alpha_of_each_component(run_cli):
    for name, alpha in (("a", 5), ("same", 5), ("other", 9)):
        configs = {"unet": {}, "text_encoder": {"lora_alpha": alpha}}
        by_diffusers(sd, f"{name}.safetensors", configs)
    save_file(load_file("a.safetensors"), "bare.safetensors")
    for name in ("same", "other", "bare"):
        for pair in (["a", name], [name, "a"]):
            done = run_cli("diff", *(f"{one}.safetensors" for one in pair), "--json")
            assert ("configs-differ" in done.codes) == (name != "same")
