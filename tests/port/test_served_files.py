"""Which files a port's recipe serves, and which ports the command does not write."""

import pytest
import torch
from torch import nn

import ckpttool
from tests.oracle import pasted, stock_load
from tests.port import models
from tests.port.models import tokens, trained
from tests.port.test_commands import ROWS, port
from tests.port.test_port import Grid, Tabled, TwoHeads, assert_equivalent

HERE, THERE = __name__, "tests.port.test_port"


class Fused(nn.Module):
    def __init__(self, by_head, width=8, heads=2, classes=3):
        super().__init__()
        self.by_head, self.heads = by_head, heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        fused = self.qkv(x).unflatten(
            -1, (self.heads, 3, -1) if self.by_head else (3, self.heads, -1)
        )
        q, k, v = fused.permute(3, 0, 2, 1, 4) if self.by_head else fused.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        return self.head(self.out(mixed.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize("heads", [1, 2], ids=["only renamed", "rearranged"])
def test_a_recipe_refuses_another_width_and_serves_other_classes(heads):
    old, x = trained(Fused(True, heads=heads)), torch.randn(2, 5, 8)
    recipe = ckpttool.port(old, Fused(False, heads=heads), x)

    with pytest.raises(ckpttool.CheckpointError) as raised:
        ckpttool.load(Fused(True, width=16).state_dict(), recipe=recipe)
    assert raised.value.code == "bad-recipe"
    old, new = (Fused(by_head, heads=heads, classes=7) for by_head in (True, False))
    ckpttool.load_into(new, trained(old).state_dict(), recipe=recipe)
    assert_equivalent(new, old, x)


def test_a_saved_recipe_states_shapes_though_it_changes_nothing(run_cli, save, refusal):
    spec, given = f"{HERE}:Fused", ("--input-shape", "2,5,8", "--device", "cpu")
    flags = "--from-arg", "by_head=True", "--model-arg", "by_head=True", "--save-recipe", "r.toml"
    port(run_cli, save(trained(Fused(True)).state_dict()), *flags, old=spec, new=spec, given=given)
    wider = save(Fused(True, width=16).state_dict(), "wider.pth")
    assert refusal("fix", wider, "--recipe", "r.toml") == "bad-recipe"


class Holder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.held = model

    def forward(self, x):
        return self.held(x).last_hidden_state


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {"vocab_size": models.WORDS, "intermediate_size": 24, "num_key_value_heads": 2}
SAVED_OTHERWISE = {
    "vit": {"image_size": 8, "patch_size": 4, "intermediate_size": 24},
    "dinov2": {"image_size": 8, "patch_size": 4, "use_swiglu_ffn": True, "use_mask_token": False},
    "mixtral": TEXT | {"num_local_experts": 2, "experts_implementation": "eager"},
}


@pytest.mark.filterwarnings("ignore::ckpttool.CheckpointWarning")
@pytest.mark.parametrize("kind", SAVED_OTHERWISE)
def test_a_recipe_serves_what_save_pretrained_wrote_and_the_state_dict(kind, tmp_path):
    hf = pytest.importorskip("transformers", "5")

    def build():
        config = hf.AutoConfig.for_model(kind, **SIZES, **SAVED_OTHERWISE[kind])
        return hf.AutoModel.from_config(config)

    x = tokens() if kind == "mixtral" else torch.randn(2, 3, 8, 8)
    recipe = ckpttool.port(trained(build()), Holder(build()), x)
    tuned = trained(build(), seed=1)
    tuned.save_pretrained(tmp_path / "tuned")

    for source in (tmp_path / "tuned", tuned.state_dict()):
        new = Holder(build())
        new.load_state_dict(ckpttool.load(source, recipe=recipe))
        assert_equivalent(new, Holder(tuned), x)


def by_letter(is_square=False):
    return Grid("a", "b", is_square=is_square)


def by_direction():
    return Grid("across", "down")


def test_a_port_that_the_input_cannot_settle_is_not_written(run_cli, save, tmp_path):
    old, new = trained(by_letter()), by_direction()
    specs = {"old": f"{HERE}:by_letter", "new": f"{HERE}:by_direction"}
    square = "--input-shape", "2,4,4,3", "--device", "cpu"
    fixed = *square, "--from-arg", "is_square=true"

    error = port(run_cli, save(old.state_dict()), **specs, given=fixed, expect=2).json["error"]

    assert error["code"] == "unsettled-port" and not (tmp_path / "a.ported.pth").exists()
    allow = pasted(error["hint"], "--allow", 1)
    done = port(run_cli, "a.pth", *allow, "-o", "guess.pth", **specs, given=fixed)
    assert {"unsettled-port", "unproven"} <= set(done.codes)
    port(run_cli, "a.pth", **specs, given=square)
    new.load_state_dict(stock_load("a.ported.pth"))
    assert_equivalent(new, old, torch.randn(2, 6, 3, 3))


class Nameless(TwoHeads):
    def forward(self, x):
        return tuple(super().forward(x).values())


def named():
    return TwoHeads(["mu", "logvar"], True)


def nameless():
    return Nameless(["logvar", "mu"], True)


def plain():
    return nn.Linear(6, 6)


@pytest.mark.parametrize(
    ("old", "new", "flag"),
    [
        (named, nameless, "-o"),
        (plain, "tests.port.test_commands:Doubling", "-o"),
        ("tests.port.test_commands:Doubling", plain, "--save-recipe"),
    ],
    ids=["outputs by order", "the new model's loading code", "the old model's loading code"],
)
def test_what_the_outputs_do_not_vouch_for_is_not_written(run_cli, save, tmp_path, old, new, flag):
    path = save(trained(old() if callable(old) else plain()).state_dict())
    old, new = (f"{HERE}:{one.__name__}" if callable(one) else one for one in (old, new))
    done = port(run_cli, path, flag, "out", old=old, new=new, given=ROWS, expect=2)
    assert done.error == "unsettled-port" and not (tmp_path / "out").exists()


def test_a_mapping_for_these_weights_only_is_no_recipe(run_cli, save):
    old, spec = trained(Tabled("parameter")), f"{THERE}:Tabled"
    flags = save(old.state_dict()), "--from-arg", "kind=parameter", "--model-arg", "kind=unsaved"
    done = port(run_cli, *flags, "--save-recipe", "r", old=spec, new=spec, given=ROWS, expect=2)
    assert done.error == "unsettled-port"
