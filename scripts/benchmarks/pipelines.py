"""A LoRA into a pipeline. Run as a script, this makes the input, or is the rival."""

import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.measuring import Bench, Row


def lora(bench: "Bench") -> "list[Row]":
    from benchmarks.measuring import Contestant, faster, tool  # a script has no such package

    bench.need("pipeline", maker=Path(__file__).name)
    ours, rival = bench.race(
        tool("convert pipeline/base out/ --lora pipeline/kohya.safetensors"),
        Contestant([sys.executable, str(Path(__file__).resolve()), "fuse"]),
    )
    return [faster("`--lora` into a pipeline, float16", ours, rival, "diffusers", 3, mib=256)]


def make() -> None:
    """1 GiB of Stable Diffusion in float16, and kohya's LoRA of rank 16 on its transformers."""
    import diffusers
    import torch
    import transformers
    from safetensors.torch import save_file

    with torch.device("meta"):
        models = {
            "unet": diffusers.UNet2DConditionModel(
                block_out_channels=(256, 512, 832, 832), cross_attention_dim=768
            ),
            "text_encoder": transformers.CLIPTextModel(
                transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072)
            ),
            "vae": diffusers.AutoencoderKL(block_out_channels=(512,)),
        }
    for model in models.values():
        for parameter in model.half().to_empty(device="cpu").parameters():
            parameter.data.uniform_(-0.05, 0.05)
    factors = {}
    for component, prefix in (("unet", "lora_unet"), ("text_encoder", "lora_te_text_model")):
        for name, layer in models[component].named_modules():
            is_layer = isinstance(layer, (torch.nn.Linear, torch.nn.Conv2d))
            if is_layer and ("attentions" in name or "layers" in name):
                stem = f"{prefix}_{name.removeprefix('text_model.').replace('.', '_')}"
                rows, *row = layer.weight.shape
                factors[f"{stem}.lora_down.weight"] = torch.randn(16, *row).half() / 50
                factors[f"{stem}.lora_up.weight"] = torch.randn(rows, 16, *row[1:]).half() / 50
                factors[f"{stem}.alpha"] = torch.tensor(8.0)
    tokenizer = transformers.CLIPTokenizer(
        vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[]
    )
    diffusers.StableDiffusionPipeline(
        **models,
        tokenizer=tokenizer,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained("pipeline/base")
    save_file(factors, "pipeline/kohya.safetensors")


def fuse() -> None:
    import diffusers
    import torch

    pipeline = diffusers.DiffusionPipeline.from_pretrained("pipeline/base", dtype=torch.float16)
    pipeline.load_lora_weights("pipeline", weight_name="kohya.safetensors")
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    pipeline.save_pretrained("out")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"pipeline": make, "fuse": fuse}[sys.argv[1]]()
