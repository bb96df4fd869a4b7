"""Ports that compute weights, judged on new inputs, and with the recipe on other weights."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn

import ckpttool
from tests.port import arithmetic
from tests.port.arithmetic import PAIRS, batch_of, tuned

pytestmark = pytest.mark.filterwarnings("ignore::ckpttool.CheckpointWarning")


def assert_same_outputs(model, old, shape):
    with torch.no_grad():
        for batch in map(batch_of, [shape] * (30 if shape == arithmetic.FEW else 6)):
            torch.testing.assert_close(model.eval()(batch), old(batch), rtol=1e-3, atol=1e-4)


def assert_ports(tmp_path, old, new, shape):
    source, model = tuned(old(), 0), new()
    ckpttool.save_recipe(ckpttool.port(source, model, batch_of(shape)), tmp_path / "r.toml")
    assert_same_outputs(model, source, shape)
    torch.save((other := tuned(old(), 1)).state_dict(), tmp_path / "other.pth")
    ckpttool.load_into(model := new(), tmp_path / "other.pth", recipe=tmp_path / "r.toml")
    assert_same_outputs(model, other, shape)


@pytest.mark.parametrize("name", PAIRS)
def test_each_kind(tmp_path, name):
    assert_ports(tmp_path, *PAIRS[name])


@pytest.mark.parametrize("seed", range(8))
def test_a_seeded_mixture_of_kinds(tmp_path, seed):
    choose = random.Random(seed).choice
    kinds = {"rows": (19, 24), "gain": (1, 3), "offset": (0, 1), "tiled": (0, 1), "scale": (0.5, 1)}
    old, new = ({name: choose(values) for name, values in kinds.items()} for _ in range(2))
    assert_ports(tmp_path, partial(arithmetic.Words, **old), partial(arithmetic.Words, **new), None)


def test_a_norm_that_both_have_keeps_its_statistics():
    old, new = tuned(arithmetic.convolutions(), 0), arithmetic.folded(keeps=(1,))
    ckpttool.port(old, new, batch_of(arithmetic.IMAGES))
    assert torch.equal(new[3].running_var, old[4].running_var)


def test_a_norm_after_a_merged_adapter_keeps_its_statistics():
    old, new = tuned(arithmetic.before_a_norm(arithmetic.Adapted), 0), arithmetic.before_a_norm()
    ckpttool.port(old, new, batch_of(arithmetic.ROWS))
    assert torch.equal(new[2].running_var, old[2].running_var)


@pytest.mark.parametrize(
    "layers",
    [
        {"0": nn.Conv2d(3, 3, 1), "1": nn.ReLU(), "2": nn.BatchNorm2d(3)},
        {"c1": nn.Conv2d(3, 3, 1), "c2": nn.Conv2d(3, 3, 1), "bn1": nn.BatchNorm2d(3)},
    ],
)
def test_a_fold_does_not_guess_a_doubtful_layer(save, layers):
    step = {"fold": "*", "kind": "batchnorm", "eps": 1e-5}
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load(save(nn.ModuleDict(layers).state_dict()), recipe=[step])
    assert caught.value.code == "bad-recipe"


def test_a_fold_along_a_square_layers_inputs_does_not_fit(save):
    path = save((old := tuned(arithmetic.convolutions(), 0)).state_dict())
    steps = [
        {"fold": str(at + 1), "eps": old[at + 1].eps, "kind": "batchnorm", "dim": int(at > 5)}
        for at in (0, 3, 6, 9)
    ]
    model = nn.Sequential(*(nn.Identity() if at % 3 == 1 else one for at, one in enumerate(old)))
    model = copy.deepcopy(model)
    for layer in model[:12:3]:
        layer.bias = nn.Parameter(torch.zeros(layer.out_channels))
    ckpttool.load_into(model, path, recipe=steps)
    assert_same_outputs(model, old, arithmetic.IMAGES)
    steps[2]["dim"] = 0
    with pytest.raises(ckpttool.MismatchError) as caught:
        ckpttool.load_into(model, path, recipe=steps)
    assert [(one.code, one.keys) for one in caught.value.diff.causes] == [
        ("folded-norm", ["6.weight"])
    ]


def test_a_far_factor_keeps_the_digits_of_float16(save):
    path = save({"weight": (weight := torch.randn(4, 4).half() / 50)})
    for factor in (1 / 65535, 1e8):
        found = ckpttool.load(path, recipe=[{"scale": "weight", "by": factor}])["weight"]
        torch.testing.assert_close(found, weight.float() * factor, atol=0, rtol=1e-6)


def test_the_command_ports_into_silent_branches(save, run_cli):
    path = save((old := tuned(arithmetic.stack(), 0)).half().state_dict())
    models = "--from", "tests.port.arithmetic:stack", "--model", f"{__name__}:adapted"
    flags = "--input-shape", "3,8", "-o", "b.pth", "--save-recipe", "r.toml", "--json"
    assert "loaded-by-code" not in run_cli("port", path, *models, *flags).codes
    (model := adapted()).load_state_dict(torch.load("b.pth"))
    assert_same_outputs(model, old.float(), arithmetic.ROWS)


def adapted():
    return arithmetic.stack(arithmetic.Adapted)


def test_the_command_says_that_it_rounds_to_the_files_dtype(save, run_cli):
    path = save(tuned(adapted(), 0).half().state_dict())
    models = "--from", f"{__name__}:adapted", "--model", "tests.port.arithmetic:stack"
    flags = "--input-shape", "3,8", "-o", "b.pth", "--save-recipe", "r.toml", "--json"
    assert "cast" in run_cli("port", path, *models, *flags).codes


def test_a_recipe_refuses_another_rank_or_number_of_padded_rows(save):
    other = adapted()
    other[0].down, other[0].up = nn.Linear(8, 3, bias=False), nn.Linear(3, 8, bias=False)
    words = arithmetic.Words
    for old, new, shape, unlike in (
        (adapted(), arithmetic.stack(), arithmetic.ROWS, other),
        (words(), words(24), arithmetic.TOKENS, words(20)),
    ):
        recipe = ckpttool.port(old, new, batch_of(shape))
        with pytest.raises(ckpttool.CheckpointError) as caught:
            ckpttool.load(save(unlike.state_dict()), recipe=recipe)
        assert caught.value.code == "bad-recipe"


def test_a_norm_after_an_activation_is_refused_by_its_layer():
    def model(norm):
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), norm, nn.Conv2d(8, 4, 3, padding=1))

    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.port(
            tuned(model(nn.BatchNorm2d(8)), 0), model(nn.Identity()), batch_of(arithmetic.IMAGES)
        )
    assert caught.value.code == "not-equivalent" and "2.running_mean" in str(caught.value)


def test_the_command_says_that_new_norms_are_neutral(save, run_cli):
    source = save((old := tuned(arithmetic.folded(), 0)).state_dict())
    models = (
        "--from",
        "tests.port.arithmetic:folded",
        "--model",
        "tests.port.arithmetic:convolutions",
    )
    found = run_cli(
        "port", source, *models, "--input-shape", "2,3,10,12", "-o", "out.pth", "--json"
    )
    assert "neutral-norms" in found.codes
    (model := arithmetic.convolutions()).load_state_dict(torch.load("out.pth"))
    assert_same_outputs(model, old, arithmetic.IMAGES)
    for layer in model.train().modules():  # as the hint says
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()
    batch = batch_of(arithmetic.IMAGES)
    torch.testing.assert_close(model(batch), old(batch), rtol=1e-3, atol=1e-4)
    assert not torch.allclose(model.train()(batch), old(batch), rtol=1e-3, atol=1e-4)


@pytest.mark.pretrained
def test_resnet18_into_its_folded_form():
    old = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True).eval()
    new = tuned(arithmetic.folded_by_torch(old), 0)
    ckpttool.port(old, new, torch.randn(1, 3, 224, 224))
    torch.testing.assert_close(
        new(image := torch.randn(1, 3, 224, 224)), old(image), rtol=0, atol=1e-4
    )


@pytest.mark.pretrained
def test_dinov2_into_timms_without_a_position_for_its_token():
    old = pytest.importorskip("transformers").AutoModel.from_pretrained("facebook/dinov2-small")
    new = pytest.importorskip("timm").create_model("vit_small_patch14_dinov2", no_embed_class=True)

    def features(model, image):
        return model(image).last_hidden_state if model is old else model.forward_features(image)

    ckpttool.port(old, new, torch.randn(1, 3, 518, 518), forward=features)
    assert ckpttool.compare(new, old, torch.randn(1, 3, 518, 518), forward=features).ok
