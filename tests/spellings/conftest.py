"""Tiny pipelines, LoRAs for them as each trainer saves one, and diffusers as the judge."""

import copy
import functools
import re
import warnings

import pytest
import torch
from safetensors.torch import save_file

from tests.lora.conftest import transformers

ATTENTION = r".*\.(to_[qkv]|to_out\.0|[qkv]_proj|out_proj)"


def diffusers():
    pytest.importorskip("peft")
    library = pytest.importorskip("diffusers")
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library


@pytest.fixture(autouse=True)
def _quietly_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def clip(kind="CLIPTextModel"):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "projection_dim": 8, "vocab_size": 5}
    config = transformers().CLIPTextConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, bos_token_id=0, eos_token_id=1
    )
    return getattr(transformers(), kind)(config)


def unet(**settings):
    return diffusers().UNet2DConditionModel(
        block_out_channels=(4, 8), norm_num_groups=2, attention_head_dim=2, cross_attention_dim=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), **settings,
    )  # fmt: skip


def sd():
    models = {"unet": unet(layers_per_block=1), "text_encoder": clip()}
    absent = dict.fromkeys(("vae", "tokenizer", "scheduler", "safety_checker", "feature_extractor"))
    return diffusers().StableDiffusionPipeline(**models, **absent, requires_safety_checker=False)


def sdxl(layers_per_block=1):
    added = {"addition_time_embed_dim": 2, "projection_class_embeddings_input_dim": 20}
    model = unet(
        layers_per_block=layers_per_block, use_linear_projection=True,
        addition_embed_type="text_time", **added,
    )  # fmt: skip
    return diffusers().StableDiffusionXLPipeline(
        None, clip(), clip("CLIPTextModelWithProjection"), None, None, model, None
    )


def flux():
    model = diffusers().FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=4,
        num_attention_heads=2, joint_attention_dim=6, pooled_projection_dim=8,
        axes_dims_rope=(0, 2, 2), guidance_embeds=True,
    )  # fmt: skip
    config = transformers().T5Config(
        vocab_size=5, d_model=6, d_kv=3, d_ff=4, num_layers=1, num_heads=2
    )
    t5 = transformers().T5EncoderModel(config)
    return diffusers().FluxPipeline(None, None, clip(), None, t5, None, model)


def sd3():
    model = diffusers().SD3Transformer2DModel(
        sample_size=4, in_channels=2, out_channels=2, num_layers=2, attention_head_dim=4,
        num_attention_heads=2, joint_attention_dim=6, caption_projection_dim=8,
        pooled_projection_dim=8, pos_embed_max_size=4, dual_attention_layers=(0,),
    )  # fmt: skip
    one, two = (clip("CLIPTextModelWithProjection") for _ in range(2))
    return diffusers().StableDiffusion3Pipeline(model, None, None, one, None, two, None, None, None)


@functools.cache
def _original(make):
    torch.manual_seed(0)
    return make()


def built(make):
    """A copy of the same pipeline each time."""
    torch.manual_seed(0)
    return copy.deepcopy(_original(make))


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @functools.cache
    def saved(make):
        folder = tmp_path_factory.mktemp("pipeline")
        built(make).save_pretrained(folder)
        return folder

    return saved


def layers_of(model, pattern=".*"):
    kinds = torch.nn.Linear, torch.nn.Conv2d
    found = model.named_modules()
    return {k: one for k, one in found if type(one) in kinds and re.fullmatch(pattern, k)}


def factors(shape, rank=2):
    rows, columns, *kernel = shape
    return torch.randn(rank, columns, *kernel), torch.randn(rows, rank, *[1] * len(kernel))


def kohyas(stem, down, up, alpha):
    stem = stem.replace(".", "_")
    state = {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}
    return state | ({} if alpha is None else {f"{stem}.alpha": torch.tensor(alpha)})


def by_kohya(make, path, prefixes, pattern=r".*(_blocks?|layers)\..*"):
    """Save a LoRA whose ranks and alphas are all mixed, and return the weights that it means."""
    pipeline, state = _original(make), {}
    wanted = weights_of(pipeline)
    for component, prefix in prefixes.items():
        layers = layers_of(getattr(pipeline, component), pattern)
        for number, (name, layer) in enumerate(layers.items()):
            down, up = (one.half() for one in factors(layer.weight.shape, 2 + number % 2))
            alpha = [6.0, 0.5, None, 3][number % 4]
            state |= kohyas(f"{prefix}_{name.removeprefix('text_model.')}", down, up, alpha)
            update = (up.flatten(1).float() @ down.flatten(1).float()).view_as(layer.weight)
            wanted[component][f"{name}.weight"] += update * (alpha or len(down)) / len(down)
    save_file(state, path)
    return wanted


def by_diffusers(make, path, configs, *, has_metadata=True):
    """Save a LoRA as diffusers' training scripts do, with these settings for each component."""
    peft, pipeline, arguments = pytest.importorskip("peft"), built(make), {}
    for component, settings in configs.items():
        model = getattr(pipeline, component)
        config = peft.LoraConfig(
            **{"r": 2, "lora_alpha": 5, "target_modules": ATTENTION} | settings
        )
        model.add_adapter(config)
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data += torch.randn_like(parameter)
        arguments[f"{component}_lora_layers"] = peft.get_peft_model_state_dict(model)
        if has_metadata:
            arguments[f"{component}_lora_adapter_metadata"] = config.to_dict()
    pipeline.save_lora_weights(".", weight_name=path, **arguments)


def weights_of(pipeline):
    models = {k: v for k, v in pipeline.components.items() if isinstance(v, torch.nn.Module)}
    return {
        name: {k: v.clone() for k, v in one.state_dict().items()} for name, one in models.items()
    }


def fused(make, path, scale=1.0):
    """The weights with which diffusers computes once it has loaded the LoRA."""
    pipeline = built(make)
    pipeline.load_lora_weights(path)
    pipeline.fuse_lora(components=pipeline._lora_loadable_modules, lora_scale=scale)
    pipeline.unload_lora_weights()
    return weights_of(pipeline)


def written(make, folder):
    """The weights of a pipeline's folder, as each component's own class loads them."""
    models = {k: v for k, v in _original(make).components.items() if isinstance(v, torch.nn.Module)}
    return {k: type(v).from_pretrained(f"{folder}/{k}").state_dict() for k, v in models.items()}


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
