"""A saved recipe holds the whole plan, so that replaying it writes the same file."""

import os

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import ckpttool
from tests.models import HandNorm, Holder, Language, Net, group_norm, trained
from tests.oracle import assert_identical
from tests.repair.zoo import Transformer, filled

pytestmark = pytest.mark.filterwarnings("ignore")


def normed():
    net = trained()
    nn.utils.weight_norm(net.head)
    return net


def without(model, key):
    return {name: value for name, value in model.state_dict().items() if name != key}


@pytest.mark.parametrize(
    ("old", "new", "flags"),
    [
        (lambda: nn.DataParallel(trained()), None, "--rename head fc --exclude norm.*"),
        (lambda: nn.DataParallel(trained()), None, "--no-unwrap --rename module.head fc"),
        (normed, None, "--fold --rename re:^head(?=\\.) fc"),
        (lambda: Holder(_module=trained()), None, "--auto"),
        (lambda: Holder(net=trained(), loss=nn.Linear(1, 1)), lambda: nn.DataParallel(Net()), ""),
        (lambda: AveragedModel(trained()), lambda: AveragedModel(Net()), ""),
        (lambda: AveragedModel(nn.DataParallel(trained())), lambda: AveragedModel(Net()), ""),
        (lambda: without(trained(factory=Language), "out.weight"), Language, ""),
        (lambda: trained(norm=HandNorm), lambda: Net(norm=group_norm), "--auto"),
        (trained, lambda: nn.DataParallel(Net(10)), "--exclude head.*"),
        (lambda: without(trained(), "head.bias"), Net, "--exclude head.bias"),
        (
            lambda: without(filled(Transformer("bert", tied=True)), "classifier.weight"),
            lambda: Transformer(qkv=True, tied=True),
            "--auto --rename layernorm model.norm",
        ),
    ],
)
def test_replaying_needs_no_other_flag(save, fixed, run_cli, old, new, flags):
    old = old()
    source = save({"model": old if isinstance(old, dict) else old.state_dict()})
    like = ["--like", save(new().state_dict(), "like.pth")] if new else []

    written = fixed(source, *flags.split(), *like, "--save-recipe", "r.toml")

    assert_identical(fixed(source, "--recipe", "r.toml"), written)
    assert not new or ckpttool.load_into(new(), source, recipe="r.toml").ok
    assert_identical(fixed(source, "--recipe", "r.toml", "--save-recipe", "again.toml"), written)
    assert_identical(fixed(source, "--recipe", "again.toml"), written)


def test_a_result_says_that_its_recipe_is_unproven(save, run_cli, tmp_path):
    source = save(filled(Transformer("bert")).state_dict())
    target = "--model", "tests.repair.zoo:Transformer"
    said = run_cli("fix", source, *target, "--save-recipe", "r.toml", "--json", expect=1)
    assert "recipe-saved" in said.codes and not (tmp_path / "a.fixed.pth").exists()
    assert "unproven" in run_cli("fix", source, "--recipe", "r.toml", "--json").codes


@pytest.mark.parametrize(
    "odd", ["a{n}", 'a"\\', "a\n}, { exclude = '*' }", "re:(", "\x1b[2J", "a\u202e", "a'é", "a*"]
)
def test_keys_stay_text(save, run_cli, tmp_path, odd):
    q, k, w = torch.randn(3, 4, 4)
    a = {f"{odd}.q": q, f"{odd}.k": k, f"{odd}.w": w.clone(), odd: torch.randn(3, 3)}
    b = {f"{odd}2.qk": torch.cat([q, k]), f"{odd}3": w, odd: a[odd].T}
    command = "diff", save(a), save(b, "b.pth")
    run_cli(*command, "--save-recipe", "r.toml", expect=1)
    assert (tmp_path / "r.toml").read_text(encoding="utf-8").replace("\n", "").isprintable()
    run_cli(*command, "--recipe", "r.toml")


def test_nothing_is_replaced_or_half_done(net, save, run_cli, refusal, tmp_path):
    command = "fix", save(net.state_dict()), "--rename", "head", "fc", "--save-recipe"
    assert refusal(*command, "a.pth", "--force") == "output-is-input"
    assert refusal(*command, "a.fixed.pth") == "usage"
    assert refusal(*command, "no/r.toml") == "unwritable"
    run_cli(*command, "r.toml", "--dry-run")
    assert os.listdir(tmp_path) == ["a.pth"]
    (tmp_path / "r.toml").write_text("edited")
    assert refusal(*command, "r.toml") == "output-exists"
    assert refusal("diff", "a.pth", "a.pth", "--save-recipe", "r.toml") == "output-exists"
    assert sorted(os.listdir(tmp_path)) == ["a.pth", "r.toml"]
    assert (tmp_path / "r.toml").read_text() == "edited"
    run_cli(*command, "r.toml", "--force")
    again = "fix", "a.pth", "--recipe", "r.toml", "--force"
    assert refusal(*again, "--save-recipe", "r.toml") == "output-is-input"
