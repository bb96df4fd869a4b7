"""What the layers of diffusers' models are called in their makers' code, which kohya follows."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple


class Successors(NamedTuple):
    """The modules that one original layer became. They share its rows, in this order."""

    modules: tuple[str, ...]
    is_swapped: bool = False  # the original has the shift's rows first, and diffusers the scale's


def original_names(modules: Collection[str], config: Mapping[str, Any]) -> dict[str, Successors]:
    """Map each original name to its place: `time_embed.0` to `time_embedding.linear_1`."""
    if is_unet(modules):
        return {name: Successors((module,)) for name, module in _stability_names(modules)}
    if is_flux(modules, config):
        return dict(_by_table(_FLUX, modules))
    if config.get("_class_name", _SD3_CLASS) == _SD3_CLASS and "pos_embed.proj" in modules:
        return dict(_by_table(_SD3, modules))
    return {}


def is_unet(modules: Collection[str]) -> bool:
    return "time_embedding.linear_1" in modules and "down_blocks.0.resnets.0.conv1" in modules


def is_flux(modules: Collection[str], config: Mapping[str, Any]) -> bool:
    if "_class_name" in config:
        return config["_class_name"] in ("FluxTransformer2DModel", "ChromaTransformer2DModel")
    return "x_embedder" in modules and "single_transformer_blocks.0.proj_mlp" in modules


# Stability's UNet numbers its layers through all blocks, and its resamplers among them.

_UNET_ENDS = {
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_RESNET = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_IN_A_BLOCK = (
    r"(down|mid|up)_blocks?\.(?:([0-9]{1,2})\.)?(resnets|attentions|downsamplers|upsamplers)"
    r"\.([0-9]{1,2})\.(.+)"
)


def _stability_names(modules: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield pairs such as `input_blocks.4.1.proj_in` and `down_blocks.1.attentions.0.proj_in`."""
    yield from ((name, module) for module, name in _UNET_ENDS.items() if module in modules)
    found = [match for module in modules if (match := re.fullmatch(_IN_A_BLOCK, module))]
    layers = {(m[1], int(m[2] or 0), m[3], m[4]) for m in found}
    count = Counter(layer[:3] for layer in layers)
    for match in found:
        side, block, kind, index = match[1], int(match[2] or 0), match[3], int(match[4])
        rest = _RESNET.get(match[5], match[5]) if kind == "resnets" else match[5]
        first = sum(count[side, b, k] for b in range(block) for k in ("resnets", "downsamplers"))
        end, is_attention = first + count[side, block, "resnets"], kind == "attentions"
        if side == "mid":
            name = f"middle_block.{2 * index + is_attention}.{rest}"
        elif kind == "downsamplers":
            name = f"input_blocks.{end + 1}.0.{'op' if rest == 'conv' else rest}"
        elif kind == "upsamplers":
            name = f"output_blocks.{end - 1}.{2 if count[side, block, 'attentions'] else 1}.{rest}"
        elif side == "down":
            name = f"input_blocks.{first + index + 1}.{is_attention:d}.{rest}"
        else:
            name = f"output_blocks.{first + index}.{is_attention:d}.{rest}"
        yield name, match.string


# The transformers. For each original block and diffusers' name for it, the layers within.

_Table = Mapping[tuple[str, str], Mapping[str, str]]

_QKV = "attn.to_q attn.to_k attn.to_v"
_ADDED_QKV = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
_FINAL = {"final_layer.linear": "proj_out", "final_layer.adaLN_modulation.1": "norm_out.linear"}
_FLUX: _Table = {
    ("double_blocks.{}.", "transformer_blocks.{}."): {
        "img_attn.qkv": _QKV,
        "img_attn.proj": "attn.to_out.0",
        "img_mlp.0": "ff.net.0.proj",
        "img_mlp.2": "ff.net.2",
        "img_mod.lin": "norm1.linear",
        "txt_attn.qkv": _ADDED_QKV,
        "txt_attn.proj": "attn.to_add_out",
        "txt_mlp.0": "ff_context.net.0.proj",
        "txt_mlp.2": "ff_context.net.2",
        "txt_mod.lin": "norm1_context.linear",
    },
    ("single_blocks.{}.", "single_transformer_blocks.{}."): {
        "linear1": f"{_QKV} proj_mlp",
        "linear2": "proj_out",
        "modulation.lin": "norm.linear",
    },
    ("", "time_text_embed."): {
        "time_in.in_layer": "timestep_embedder.linear_1",
        "time_in.out_layer": "timestep_embedder.linear_2",
        "vector_in.in_layer": "text_embedder.linear_1",
        "vector_in.out_layer": "text_embedder.linear_2",
        "guidance_in.in_layer": "guidance_embedder.linear_1",
        "guidance_in.out_layer": "guidance_embedder.linear_2",
    },
    ("", ""): {"img_in": "x_embedder", "txt_in": "context_embedder", **_FINAL},
}
_SD3_CLASS = "SD3Transformer2DModel"
_SD3: _Table = {
    ("joint_blocks.{}.x_block.", "transformer_blocks.{}."): {
        "attn.qkv": _QKV,
        "attn.proj": "attn.to_out.0",
        "attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
        "attn2.proj": "attn2.to_out.0",
        "mlp.fc1": "ff.net.0.proj",
        "mlp.fc2": "ff.net.2",
        "adaLN_modulation.1": "norm1.linear",
    },
    ("joint_blocks.{}.context_block.", "transformer_blocks.{}."): {
        "attn.qkv": _ADDED_QKV,
        "attn.proj": "attn.to_add_out",
        "mlp.fc1": "ff_context.net.0.proj",
        "mlp.fc2": "ff_context.net.2",
        "adaLN_modulation.1": "norm1_context.linear",
    },
    ("", "time_text_embed."): {
        "t_embedder.mlp.0": "timestep_embedder.linear_1",
        "t_embedder.mlp.2": "timestep_embedder.linear_2",
        "y_embedder.mlp.0": "text_embedder.linear_1",
        "y_embedder.mlp.2": "text_embedder.linear_2",
    },
    ("", ""): {
        "x_embedder.proj": "pos_embed.proj",
        "context_embedder": "context_embedder",
        **_FINAL,
    },
}


def _by_table(table: _Table, modules: Collection[str]) -> Iterator[tuple[str, Successors]]:
    numbers = sorted({number for module in modules for number in module.split(".")[1:2]})
    for (theirs, ours), layers in table.items():
        for number in filter(str.isdigit, numbers) if "{}" in ours else [""]:
            for name, parts in layers.items():
                own = tuple(ours.format(number) + part for part in parts.split())
                if all(module in modules for module in own):
                    yield (
                        theirs.format(number) + name,
                        Successors(own, _is_swapped(own[0], modules)),
                    )


def _is_swapped(module: str, modules: Collection[str]) -> bool:
    """Whether it gives just a scale and a shift: at the end, and for SD3's last block of text."""
    block, found, _ = module.partition(".norm1_context.")
    return f"{block}.attn.to_add_out" not in modules if found else module == "norm_out.linear"
