"""The steps that compute, against torch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import ckpttool
from tests.port.arithmetic import tuned

A, B, KERNEL = torch.randn(4, 40), torch.randn(4, 40), torch.randn(40, 2, 3, 3)
SHUFFLED = torch.randperm(40).tolist()


@pytest.mark.parametrize(
    ("step", "wanted"),
    [
        ({"scale": "a", "by": -2.5}, A * -2.5),
        ({"offset": "a", "by": 1}, A + 1),
        ({"sum": ["a", "b"], "to": "a"}, A + B),
        ({"product": ["a", "k"], "to": "a"}, torch.einsum("or,rihw->oihw", A, KERNEL)),
        ({"pad": "a", "before": [1, 0], "after": [2, 3]}, functional.pad(A, (0, 3, 1, 2))),
        ({"permute": "a", "order": [3, [0, 3]]}, A[[3, 0, 1, 2]]),
        ({"permute": "a", "order": SHUFFLED, "dim": -1}, A[:, SHUFFLED]),
    ],
)
def test_each_step(step, wanted):
    torch.testing.assert_close(
        ckpttool.load({"a": A, "b": B, "k": KERNEL}, recipe=[step])["a"], wanted
    )


@pytest.mark.parametrize(
    "step",
    [
        {"scale": "a"},
        {"sum": ["a", "k"], "to": "a"},
        {"product": ["a", "b"], "to": "a"},
        {"pad": "a", "before": [1], "after": [1]},
        {"pad": "a", "before": [-1, 0], "after": [0, 0]},
        {"pad": "a", "before": [0, 0], "after": [1 << 39, 0]},
        {"permute": "a", "order": [0, 0, 1, 2]},
        {"permute": "a", "order": [[0, 1 << 39]]},
        {"identity": "a", "to": "c", "shape": [4, 3]},
        {"fold": "*", "kind": "batchnorm"},
    ],
)
def test_a_step_that_cannot_be_done(step):
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load({"a": A, "b": B, "k": KERNEL}, recipe=[step])
    assert caught.value.code in ("bad-recipe", "limit")


def normed():
    return tuned(nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4, 1e-5)), 0)


def test_the_hint_for_a_folded_target_gives_a_step_that_works(save, run_cli, tmp_path):
    wanted = nn.Sequential(nn.utils.fuse_conv_bn_eval(*(old := normed())))
    source, like = save(old.state_dict()), save(wanted.state_dict(), "like.pth")
    found = run_cli("diff", source, "--like", like, "--json", expect=1).json["result"]["causes"][0]
    assert found["code"] == "folded-norm" and not found["flags"]
    said = run_cli("diff", source, "--like", like, expect=1).said
    step = " ".join(said[said.index("{ fold") : said.index("}") + 1].split())
    step = step.replace("NORM", "1").replace("LAYER", "0").replace("EPS", str(old[1].eps))
    (tmp_path / "r.toml").write_text(f"version = 1\nsteps = [{step}]")
    torch.testing.assert_close(
        dict(ckpttool.load(source, recipe="r.toml")), dict(wanted.state_dict())
    )


def test_a_file_without_an_order_must_name_the_layer(tmp_path):
    ckpttool.convert((old := normed()).state_dict(), source := tmp_path / "a.safetensors")
    step = {"fold": "1", "kind": "batchnorm", "eps": 1e-5}
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load(source, recipe=[step])
    assert caught.value.code == "bad-recipe"
    found = ckpttool.load(source, recipe=[step | {"into": "0"}])
    torch.testing.assert_close(found["0.bias"], nn.utils.fuse_conv_bn_eval(*old).bias)
