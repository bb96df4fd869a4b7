"""Each step of a recipe gives what torch gives."""

import subprocess
import sys
from pathlib import Path

import einops
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ckpttool
from tests.oracle import assert_identical, flip_a_bit_of, stock_load

SAMPLE = Path(__file__).with_name("version1.toml")


def before_version_1():
    torch.manual_seed(0)
    matrices = (
        "normed.weight_v spectral.weight_orig pruned.weight_orig net.0.weight net.1.weight "
        "h.0.q.weight h.0.k.weight head.weight experts.0.weight experts.1.weight plain.weight "
        "embed.weight"
    )
    vectors = "spectral.weight_u spectral.weight_v norm.gamma h.0.q.bias h.0.k.bias head.bias"
    shapes = dict.fromkeys(matrices.split(), (4, 4)) | dict.fromkeys(vectors.split(), (4,))
    shapes |= {"normed.weight_g": (4, 1), "pruned.weight_mask": (4, 4), "bank": (2, 3)}
    shapes |= {"stem.weight": (2, 3, 2, 2), "pos": (1, 5, 2), "embed.position_ids": (3,)}
    state = {key: torch.randn(shape) for key, shape in shapes.items()}
    for key in ("spectral.weight_u", "spectral.weight_v"):
        state[key] /= state[key].norm()  # as torch keeps them
    return state


def as_saved(state):
    return {"n_averaged": torch.tensor(7), **{f"module.{key}": v for key, v in state.items()}}


def test_a_recipe_of_version_1_keeps_its_meaning():
    s = before_version_1()
    grid = s["pos"][:, 1:].mT.unflatten(2, (2, 2))
    grid = nn.functional.interpolate(grid, 3, mode="bicubic", antialias=True).flatten(2).mT
    spectral = s["spectral.weight_orig"]
    wanted = {
        "normed.weight": torch._weight_norm(s["normed.weight_v"], s["normed.weight_g"], 0),
        "spectral.weight": spectral / (s["spectral.weight_u"] @ spectral @ s["spectral.weight_v"]),
        "pruned.weight": s["pruned.weight_orig"] * s["pruned.weight_mask"],
        "layer1.weight": s["net.1.weight"],
        "layer2.weight": s["net.0.weight"],
        "norm.weight": s["norm.gamma"],
        "experts.all": torch.stack([s["experts.0.weight"], s["experts.1.weight"]], 1),
        "bank.0": s["bank"][0],
        "bank.1": s["bank"][1],
        "plain.weight_g": s["plain.weight"].norm(dim=1, keepdim=True),
        "plain.weight_v": s["plain.weight"],
        "embed.weight": torch.cat([s["embed.weight"], s["embed.weight"].mean(0, True)]),
        "stem.weight": s["stem.weight"].sum(1, True),
        "pos": torch.cat([s["pos"][:, :1], grid], 1),
        "count": torch.tensor(7),
    }
    wanted["out.weight"] = wanted["embed.weight"]
    for leaf in ("weight", "bias"):
        wanted[f"h.0.qk.{leaf}"] = torch.cat([s[f"h.0.q.{leaf}"][[0, 2, 1, 3]], s[f"h.0.k.{leaf}"]])
        wanted[f"box.{leaf}"], wanted[f"score.{leaf}"] = s[f"head.{leaf}"].split([3, 1])

    result = ckpttool.load(as_saved(s), recipe=SAMPLE)

    torch.testing.assert_close(dict(result), wanted)
    assert result["out.weight"].data_ptr() == result["embed.weight"].data_ptr()


def test_zeros_and_an_optional_tie():
    weights = {f"h.{n}.weight": torch.randn(3, 2).half() for n in range(2)}
    zeros = {"zeros": "h.{n}.weight", "to": "h.{n}.bias", "size": 3}
    tie = {"tie": "h.0.weight", "to": "h.1.weight", "optional": True}
    biases = {f"h.{n}.bias": torch.zeros(3).half() for n in range(2)}
    assert_identical(ckpttool.load(weights, recipe=[zeros, tie]), weights | biases, ordered=False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "r.toml").write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    a, b = (
        ckpttool.load(as_saved(before_version_1()), recipe=r) for r in (SAMPLE, tmp_path / "r.toml")
    )
    assert_identical(a, b)


def test_replaying_needs_no_torch(save, tmp_path):
    code = (
        "import sys; from ckpttool._cli.commands import run; "
        "print(run(sys.argv[1:]), 'torch' in sys.modules)"
    )
    source = save(as_saved(before_version_1()))
    command = [sys.executable, "-c", code, "fix", source, "--recipe", SAMPLE, "--quiet"]
    assert subprocess.check_output(command, text=True).split() == ["0", "False"]
    assert_identical(stock_load(tmp_path / "a.fixed.pth"), ckpttool.load(source, recipe=SAMPLE))


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize(
    ("pattern", "axes"),
    [
        ("a b c -> c a b", {}),
        ("a b c -> (c a) b", {}),
        ("(h d two) ... -> (h two d) ...", {"h": 2, "two": 2}),
        ("a ... -> (...) 1 a", {}),
        ("in (x y) c -> y (c in x)", {"y": 3}),
        ("a b c -> (a b c)", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:It is discouraged")
def test_rearrange_is_einops(pattern, axes, is_view):
    value = torch.randn(5, 6, 30).permute(2, 1, 0)[3:27:2] if is_view else torch.randn(12, 6, 5)
    result = ckpttool.load(
        {"w": value}, recipe=[{"rearrange": "w", "pattern": pattern, "axes": axes}]
    )
    assert_identical(result, {"w": einops.rearrange(value, pattern, **axes)})


@pytest.mark.parametrize(
    ("dim", "suffix"), [(0, "pth"), (0, "safetensors"), (-1, "pth"), (-1, "safetensors")]
)
def test_tensors_of_many_blocks(save, run_cli, tmp_path, dim, suffix):
    """Blocks of 1 MiB end inside rows, and inside parts."""
    a, b, v, g = *torch.randn(3, 701, 1001).unbind(), torch.randn(701, 1)
    source = save({"a": a, "b": b.clone(), "n.weight_v": v.clone(), "n.weight_g": g})
    (tmp_path / "r.toml").write_text(f"""version = 1
[[steps]]
fold = "*"
kind = "weight-norm"
[[steps]]
concat = ["a", "n.weight", "b"]
to = "all"
dim = {dim}
[[steps]]
rearrange = "all"
pattern = "a b -> b a"
[[steps]]
split = "all"
to = ["x", "y"]
sizes = [600, {(1001 if dim == 0 else 3003) - 600}]
""")
    run_cli("convert", source, f"out.{suffix}", "--recipe", "r.toml")
    whole = torch.cat([a, torch._weight_norm(v, g, 0), b], dim).T
    result = (stock_load if suffix == "pth" else load_file)(tmp_path / f"out.{suffix}")
    torch.testing.assert_close(dict(result), {"x": whole[:600], "y": whole[600:]})


@pytest.mark.parametrize(
    ("old", "new", "keys", "result"),
    [
        ("a", "b", ["a", "a.x", "ab.x"], ["b", "b.x", "ab.x"]),
        ("a.", "", ["a.x", "b.x"], ["x", "b.x"]),
        ("l{n}.w", "s.{n-1}", ["l1.w", "l10.w", "lx.w"], ["s.0", "s.9", "lx.w"]),
        ("{side}.{n}.{n}", "{n}_{side}", ["a.1.1.w", "a.1.2.w"], ["1_a.w", "a.1.2.w"]),
        ("a{{n}}", "b}}", ["a{n}.w", "a1.w"], ["b}.w", "a1.w"]),
        ("re:^", "net.", ["w"], ["net.w"]),
    ],
)
def test_names(old, new, keys, result):
    state = {key: torch.ones(2) for key in keys}
    assert list(ckpttool.load(state, recipe=[{"rename": old, "to": new}])) == result


def test_a_module_in_in_out_order_is_joined_with_its_bias():
    state = {
        f"{n}.{leaf}": torch.randn(s) for n in "qk" for leaf, s in [("weight", (3, 2)), ("bias", 2)]
    }
    result = ckpttool.load(state, recipe=[{"concat": ["q", "k"], "to": "qk", "dim": 1}])
    assert [value.shape for value in result.values()] == [(3, 4), (4,)]


def test_ties_survive_a_transform():
    shared = torch.randn(2, 3)
    steps = [{"rearrange": "{name}", "pattern": "a b -> b a"}]
    result = ckpttool.load({"a": shared, "b": shared}, recipe=steps)
    assert result["a"].data_ptr() == result["b"].data_ptr()


def test_it_comes_before_the_rules_and_shows_in_json(save, run_cli, tmp_path):
    (tmp_path / "r.toml").write_text('version = 1\nsteps = [{ concat = ["q", "k"], to = "qk" }]')
    source = save({f"module.{name}.weight": torch.ones(2, 2) for name in "qk"})
    said = run_cli("fix", source, "--recipe", "r.toml", "--rename", "qk", "z", "--json")
    (weights,) = said.json["result"]["weights"]
    assert "recipe" in said.codes and [s["step"] for s in weights["steps"]] == [
        "unwrap",
        "recipe",
        "rename",
    ]
    assert [(e["to"], e["reasons"]) for e in weights["edits"]] == [
        ("z.weight", ["unwrapped", "joined", "renamed"])
    ] * 2


def test_damage_is_found_through_a_transform(save, refusal, tmp_path):
    state = {"q": torch.randn(9, 9), "k": torch.randn(9, 9)}
    flip_a_bit_of(state["k"], save(state))
    (tmp_path / "r.toml").write_text(
        'version = 1\nsteps = [{ concat = ["q", "k"], to = "z", dim = 1 }]'
    )
    assert refusal("fix", "a.pth", "--recipe", "r.toml") == "damaged"
    assert not (tmp_path / "a.fixed.pth").exists()


def test_a_long_recipe_may_break_its_tables_into_lines(tmp_path):
    text = 'version = 1\nsteps = [{\n rename = "a",\n to = "b",\n}]\n' + "# a remark\n" * 9000
    (tmp_path / "r.toml").write_text(text)
    assert list(ckpttool.load({"a.weight": torch.ones(1)}, recipe=tmp_path / "r.toml")) == [
        "b.weight"
    ]
