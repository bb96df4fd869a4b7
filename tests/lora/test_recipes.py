"""The recipe steps for LoRA and FP8, and hints that must not lose them."""

import shlex
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

import ckpttool


def factors(module, name=""):
    return {f"{module}.lora_{side}{name}.weight": torch.randn(shape)
            for side, shape in (("A", (2, 4)), ("B", (4, 2)))}  # fmt: skip


def test_a_recipe_of_version_1_keeps_its_meaning(tmp_path):
    inside, apart = factors("wrapped", ".default"), factors("base_model.model.conv1d")
    save_file(apart, tmp_path / "adapter.safetensors")
    plain, eight = torch.randn(4, 4), torch.randn(4, 4).to(torch.float8_e4m3fn)
    state = {"scaled.weight": eight, "scaled.weight_scale_inv": torch.tensor([[2.0], [3.0]])}
    state |= {"wrapped.base_layer.weight": plain, **inside, "conv1d.weight": plain.clone()}

    recipe = shutil.copy(Path(__file__).with_name("version1.toml"), tmp_path)

    got = ckpttool.load(state, recipe=recipe)

    (a, b), (c, d) = inside.values(), apart.values()
    wanted = {
        "scaled.weight": eight.float() * torch.tensor([[2.0], [2.0], [3.0], [3.0]]),
        "wrapped.weight": plain + 4 / 2**0.5 * b @ a,
        "conv1d.weight": plain + 6 / 2 * (d @ c).T,
    }
    torch.testing.assert_close(dict(got), wanted)


def test_the_command_that_compare_suggests_keeps_the_merge(run_cli, save, tmp_path):
    (tmp_path / "one.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    net = nn.Sequential()\n"
        "    net.add_module('body', nn.Sequential(nn.Linear(4, 4, bias=False)))\n"
        "    return net\n"
    )
    weight, adapter = torch.randn(4, 4), factors("base_model.model.old.0")
    save_file(adapter, tmp_path / "adapter.safetensors")
    a, b = adapter.values()
    save({"old.0.weight": weight}, "a.pth"), save({"body.0.weight": weight + b @ a}, "b.pth")
    (tmp_path / "r.toml").write_text(
        'version = 1\nsteps = [{lora = "adapter.safetensors", alpha = 2, transposed = []}]'
    )
    model = "--model", "one.py:build", "--input-shape", "2,4"

    said = run_cli("compare", "a.pth", "b.pth", *model, "--recipe", "r.toml", "--json", expect=2)

    run_cli(*shlex.split(said.json["error"]["hint"].split("`")[1])[1:])
    run_cli("compare", "fitted.pth", "b.pth", *model)
