"""A recipe that is learnt from one model in two layouts serves any other of its kind."""

import pytest
import torch
from safetensors.torch import save_file

import ckpttool
from tests.oracle import assert_identical


def layers(seed, dtype):
    """Three blocks of four square layers. In the base model the biases are still zero."""
    torch.manual_seed(seed)
    return [
        {name: (torch.randn(8, 8).to(dtype), seed * torch.randn(8).to(dtype)) for name in "abcd"}
        for _ in range(3)
    ]


def joined(*parts):
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def rows(layer, *sizes):
    """Swap the last two of these digits of each row's number."""
    return tuple(
        t.unflatten(0, sizes).transpose(len(sizes) - 2, len(sizes) - 1).flatten(0, len(sizes) - 1)
        for t in layer
    )


def turned(layer):
    return layer[0].T, layer[1]


LAYOUTS = {
    "swapped": lambda a, b, c, d: {"a": b, "b": a, "c": c, "d": d},
    "transposed in place": lambda a, b, c, d: {"a": turned(a), "b": b, "c": c, "d": d},
    "transposed and moved": lambda a, b, c, d: {"b": turned(a), "a": b, "x.c": turned(c), "x.d": d},
    "rotary": lambda a, b, c, d: {"a": rows(a, 2, 2, 2), "k": rows(b, 4, 2), "c": c, "d": d},
    "joined out of order": lambda a, b, c, d: {"qkv": joined(c, a, b), "d": d},
    "joined onto a taken name": lambda a, b, c, d: {"d": joined(a, b), "e": d, "c": c},
    "head by head": lambda a, b, c, d: {"f": tuple(
        t.unflatten(0, (3, 2, 4)).transpose(0, 1).flatten(0, 2) for t in joined(a, b, c)), "d": d},
    "joined and transposed": lambda a, b, c, d: {"f": turned(joined(a, b)), "c": c, "d": d},
    "rotary and joined": lambda a, b, c, d: {"f": joined(rows(a, 2, 2, 2), b), "c": c, "d": d},
    "as a kernel": lambda a, b, c, d: {"a": (a[0].view(8, 2, 2, 2), a[1]), "b": b, "c": c, "d": d},
}  # fmt: skip


def state_of(blocks, layout=dict):
    return {
        f"h.{n}.{name}.{leaf}": value.contiguous()
        for n, block in enumerate(blocks)
        for name, layer in layout(**block).items()
        for leaf, value in zip(("weight", "bias"), layer, strict=True)
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_recipe_from_two_copies(run_cli, save, tmp_path, name, step, dtype):
    old, new = [dict, LAYOUTS[name]][::step]
    base, tuned = layers(0, dtype), layers(1, dtype)
    save_file(state_of(base, new), tmp_path / "b.safetensors")
    command = "diff", save(state_of(base, old)), "b.safetensors"

    causes = run_cli(*command, "--save-recipe", "r.toml", "--json", expect=1).json["result"][
        "causes"
    ]

    assert {cause["certainty"] for cause in causes} == {"proven"}
    run_cli(*command, "--recipe", "r.toml")
    for recipe in ("r.toml", [step for cause in causes for step in cause["steps"]]):
        result = ckpttool.load(state_of(tuned, old), recipe=recipe)
        assert_identical(result, state_of(tuned, new), ordered=False)
    # Flags can only rename. Where more is needed, they must not make the keys fit.
    flags = [word for cause in causes for word in cause["flags"]]
    is_partial = name == "joined onto a taken name" and step == 1
    assert bool(flags) == (name == "swapped" or is_partial)
    if flags:
        run_cli(*command, *flags, *["--no-values"] * is_partial, expect=int(is_partial))


def test_other_values_prove_nothing(run_cli, save):
    a, b = (state_of(layers(seed, torch.float32)) for seed in (1, 2))
    b = {key.replace("h.", "blocks."): value for key, value in b.items()}
    said = run_cli("diff", save(a), save(b, "b.pth"), "--json", expect=1).json
    assert [cause["certainty"] for cause in said["result"]["causes"]] == ["likely"]
