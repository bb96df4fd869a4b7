"""No advice drops what the outputs need, and what is offered covers only its own keys."""

import pickle

import pytest
import torch
from torch import nn

import ckpttool
from tests.models import Holder
from tests.repair.zoo import ROWS, Chain, filled, linears

pytestmark = pytest.mark.filterwarnings("ignore")


def units(norm=None, *, bias=False, names=("a.fc", "a.norm", "b.fc", "b.norm")):
    def pair():
        return nn.Linear(6, 6, bias), norm(6) if norm else nn.Identity()

    return Chain({**dict(zip(names, (*pair(), *pair()), strict=True)), "out": nn.Linear(6, 3)})


def with_scale():
    model = units()
    model.a.register_parameter("gamma_1", nn.Parameter(torch.ones(6)))
    return model


def branches(deploy):
    def branch():
        return Holder(conv=nn.Linear(6, 6, False), bn=nn.BatchNorm1d(6))

    parts = {"reparam": nn.Linear(6, 6)} if deploy else {"dense": branch(), "small": branch()}
    return Holder(stage=Holder(**parts), rest=linears(*"abcd"))


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("code", "old", "new"),
    [
        ("folded-norm", lambda: units(nn.BatchNorm1d), lambda: units(bias=True)),
        (
            "folded-norm",
            lambda: units(nn.BatchNorm1d, bias=True, names="0134"),
            lambda: units(bias=True, names="0134"),
        ),
        ("folded-norm", lambda: branches(False), lambda: branches(True)),
        ("trained-part", lambda: units(nn.BatchNorm1d), units),
        ("trained-part", lambda: units(nn.LayerNorm, names="0134"), lambda: units(names="0134")),
        ("trained-part", lambda: units(nn.PReLU), units),
        ("trained-part", lambda: units(bias=True), units),
        ("trained-part", with_scale, units),
    ],
)
def test_a_part_on_one_side_is_named_and_stays(trial, code, old, new, step, is_sorted):
    old, new = (build() for build in (old, new)[::step])
    case = trial(filled(old), new, ROWS, is_sorted=is_sorted)
    causes = case.causes()
    assert code in [cause["code"] for cause in causes]
    assert not any("--exclude" in cause["flags"] for cause in causes)
    assert case.loaded(adapt=True) == "refused"


def test_a_bias_of_zeros_may_go():
    old, new = filled(units(bias=True)), units()
    for layer in (old.a.fc, old.b.fc):
        nn.init.zeros_(layer.bias)
    ckpttool.load_into(new, old.state_dict(), auto=True)
    torch.testing.assert_close(new(ROWS), old(ROWS))


def test_the_reading_for_an_absent_bias_is_zeros(trial, tmp_path):
    case = trial(filled(units()), units(bias=True), ROWS)
    assert case.replayed() == "refused"
    recipe = tmp_path / "saved.toml"
    recipe.write_text(recipe.read_text().replace("# { zeros", "{ zeros"))
    assert case.loaded(recipe=recipe) == "right"


@pytest.mark.parametrize(
    ("paths", "is_offered"),
    [
        ("a.x a.y aux b", True),
        ("a.x a.y b extra", True),
        ("a.x a.y mixer b", False),
        ("a.x a.y b shortcut", False),
        ("a.x a.y a.z b", False),
    ],
)
def test_only_a_layer_beside_the_model_or_after_it_may_go(trial, paths, is_offered):
    (cause,) = trial(linears(*paths.split()), linears("a.x", "a.y", "b"), None).causes()
    assert (cause["code"], bool(cause["flags"])) == ("unexpected", is_offered)


def test_old_statistics_of_instance_norm_may_go(trial):
    model = units(nn.InstanceNorm1d)
    state = {**model.state_dict(), "a.norm.running_mean": ROWS[0], "a.norm.running_var": ROWS[1]}
    assert trial(model, units(nn.InstanceNorm1d), ROWS, state=state).with_lossy_flags() == "right"


@pytest.mark.parametrize("scale", ["weight_scale", "SCB", "scales", None])
def test_codes_are_not_loaded_without_their_scales(trial, scale):
    model = linears("a", "b", "fc")
    state = {**model.state_dict(), "fc.weight": torch.ones(6, 6, dtype=torch.int8)}
    state.update({f"fc.{scale}": torch.ones(6)} if scale else {})
    case = trial(model, linears("a", "b", "fc"), ROWS, state=state)
    assert [(c["code"], c["flags"]) for c in case.causes()] == [("quantized", [])]
    assert case.loaded(adapt=True) == "refused"


def test_a_quantized_head_was_not_replaced(trial):
    old = torch.ao.quantization.quantize_dynamic(linears("a", "b", "fc"), {"fc"})
    case = trial(old, linears("a", "b", "fc"), ROWS)
    assert [(c["code"], c["flags"]) for c in case.causes()] == [("quantized", [])]
    assert case.loaded(adapt=True) == "refused"


@pytest.mark.parametrize("flags", [(), ("--auto",)])
def test_a_glob_spares_what_is_renamed(trial, flags):
    old = filled(linears("embeddings.patches", "body.0", "body.1"))
    old.embeddings.mask_token = nn.Parameter(torch.ones(1, 1, 5))
    case = trial(old, linears("patches", "body.0", "body.1"), ROWS)
    assert case.with_lossy_flags(*flags) == "right"


def as_paddle_saves(model, path, *, has_table=True):
    arrays, inner = {}, {}
    for number, (key, value) in enumerate(model.state_dict().items()):
        if value.is_floating_point():
            is_linear = isinstance(model.get_submodule(key.rpartition(".")[0]), nn.Linear)
            key = key.replace("running_var", "_variance").replace("running", "")
            arrays[key] = (value.t() if is_linear else value).contiguous().numpy()
            inner[key] = f"{'linear' if is_linear else 'layer'}_{number}.w_0"
    table = {"StructuredToParameterName@@": inner} if has_table else {}
    path.write_bytes(pickle.dumps({**arrays, **table}, 4))
    return path


@pytest.mark.parametrize(
    ("build", "name", "has_table"),
    [
        (lambda: linears("a", "b"), "m.pkl", True),
        (lambda: linears("a", "b"), "m.pdparams", False),
        (lambda: units(nn.BatchNorm1d), "m.pdparams", True),
    ],
)
def test_paddles_matrices_must_be_transposed(trial, refusal, tmp_path, build, name, has_table):
    old = filled(build())
    case = trial(old, build(), ROWS)
    case.path = as_paddle_saves(old, tmp_path / name, has_table=has_table)

    assert refusal("fix", case.path, "-o", "b.pth") == "foreign-layout"
    assert refusal("fix", case.path, *case.target, "-o", "b.pth") == "foreign-layout"
    case.run_cli("diff", case.path, *case.target, expect=1)
    assert case.loaded(auto=True) == case.fixed("--auto") == "right"
    assert case.fixed(*case.target, "--auto", "--save-recipe", "r.toml") == "right"
    assert case.loaded(recipe="r.toml") == case.loaded(recipe="r.toml", auto=True) == "right"


def test_a_matrix_of_paddles_that_may_be_an_embedding_is_not_guessed(refusal, tmp_path):
    path = as_paddle_saves(units(), tmp_path / "m.pdparams", has_table=False)
    assert refusal("fix", path, "--auto", "-o", "b.pth") == "foreign-layout"
    with pytest.warns(ckpttool.CheckpointWarning):
        assert ckpttool.load(path)["out.weight"].shape == (6, 3)


def test_a_layer_that_fits_only_before_the_head_stays(trial):
    old = Holder(fc=nn.Linear(6, 8), head=nn.Linear(8, 3), proj=nn.Linear(8, 8))
    (cause,) = trial(old, Holder(fc=nn.Linear(6, 8), head=nn.Linear(8, 3)), None).causes()
    assert (cause["code"], cause["flags"]) == ("unexpected", [])


def test_order_does_not_pair_two_square_heads(trial):
    old, new = (
        Holder(body=nn.Linear(6, 8), **{name: nn.Linear(8, 8) for name in names})
        for names in (["age", "gender"], ["sex", "years"])
    )
    assert {cause["certainty"] for cause in trial(old, new, None).causes()} == {"guess"}


@pytest.mark.parametrize(
    ("old", "new"), [("log_std", "std"), ("obs_var", "obs_std"), ("scale", "shift")]
)
def test_another_quantity_is_no_rename(trial, old, new):
    models = [linears("a", "b") for _ in range(2)]
    for model, name in zip(models, (old, new), strict=True):
        model.register_parameter(name, nn.Parameter(torch.rand(5)))
    assert trial(*models, ROWS).loaded(auto=True) == "refused"


def test_a_norm_does_not_move_behind_the_pooling(trial):
    old, new = (
        Holder(a=nn.Linear(6, 6), **{name: nn.LayerNorm(6)}, head=nn.Linear(6, 2))
        for name in ("norm", "fc_norm")
    )
    with pytest.raises(ckpttool.MismatchError):
        ckpttool.load_into(new, old.state_dict(), auto=True)
