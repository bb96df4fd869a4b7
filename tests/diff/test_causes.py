"""Each cause is named, and the flags that it prints mend it when pasted."""

import random
import shlex
import sys
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel

from tests.models import HandNorm, Holder, Language, Net, group_norm, trained
from tests.oracle import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def diagnose(run_cli, save, monkeypatch):
    """Diff a state dict against a factory or another state dict: (causes, flags, arguments)."""

    def run(state, reference):
        if callable(reference):
            module = types.SimpleNamespace(build=reference, __spec__=None)
            monkeypatch.setitem(sys.modules, "target", module)
            arguments = [save(state), "--model", "target:build"]
        else:
            arguments = [save(state), save(reference, "b.pth")]
        causes = run_cli("diff", *arguments, "--json", expect=1).json["result"]["causes"]
        lines = run_cli("diff", *arguments, "--all", expect=1).stdout.splitlines()
        flags = [w for line in lines if line.startswith("  try: ") for w in shlex.split(line[7:])]
        assert flags == [word for cause in causes for word in cause["flags"]]
        return [cause["code"] for cause in causes], flags, arguments

    return run


def head(change):
    def build():
        model = Net()
        change(model.head)
        return model

    return build


def profiled():
    model = Net()
    for module in model.modules():
        module.register_buffer("total_ops", torch.zeros(1))
        module.register_buffer("total_params", torch.zeros(1))
    return model


def mlp(dropout):
    layers = [nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)]
    return nn.Sequential(*(layer for layer in layers if dropout or isinstance(layer, nn.Linear)))


def transformer(name):
    def block():
        return Holder(**{name: Holder(q=nn.Linear(4, 4), k=nn.Linear(4, 4))}, mlp=nn.Linear(4, 4))

    return Holder(layers=nn.ModuleList(block() for _ in range(12)))


def layer_scaled(norm):
    return Holder(net=Net(norm=norm), scale=Holder(gamma=nn.Parameter(torch.ones(6))))


MENDABLE = [
    ("head-replaced", Net, lambda: Net(classes=10)),
    ("head-replaced", Net, lambda: nn.DataParallel(Net(classes=10))),
    ("head-replaced", lambda: Holder(model=Net()), lambda: Net(classes=10)),
    (
        "head-replaced",
        lambda: Holder(body=mlp(True), fc=nn.Linear(4, 9)),
        lambda: Holder(body=mlp(True), head=nn.Linear(4, 2)),
    ),
    ("norm-swapped", lambda: Net(norm=nn.LayerNorm), Net),
    ("gamma-beta", lambda: Net(norm=HandNorm), lambda: Net(norm=group_norm)),
    ("gamma-beta", lambda: Net(norm=group_norm), lambda: Net(norm=HandNorm)),
    ("gamma-beta", lambda: layer_scaled(HandNorm), lambda: layer_scaled(group_norm)),
    (
        "renamed",
        lambda: Holder(backbone=Net(), x=nn.Linear(1, 1)),
        lambda: Holder(encoder=Net(), x=nn.Linear(1, 1)),
    ),
    ("renamed", lambda: Holder(backbone=Net()), lambda: nn.DataParallel(Holder(a=Holder(b=Net())))),
    ("renamed", lambda: transformer("attn"), lambda: transformer("self_attn")),
    ("shifted", lambda: mlp(True), lambda: mlp(False)),
    ("shifted", lambda: Holder(net=mlp(False)), lambda: Holder(net=mlp(True))),
    ("block-count", Net, lambda: Net(blocks=3)),
    ("profiler", profiled, Net),
    ("averaged-counter", Net, lambda: AveragedModel(Net())),
    ("averaged-counter", Net, lambda: nn.DataParallel(AveragedModel(Net()))),
    ("weight-norm", head(parametrizations.weight_norm), head(nn.utils.weight_norm)),
    ("spectral-norm", head(nn.utils.spectral_norm), head(parametrizations.spectral_norm)),
    ("weight-norm", head(nn.utils.weight_norm), Net),
    ("spectral-norm", head(parametrizations.spectral_norm), Net),
    ("pruning", head(lambda m: prune.identity(m, "weight")), Net),
]


@pytest.mark.parametrize(("code", "saved", "wanted"), MENDABLE)
def test_pasting_the_flags_makes_it_load(diagnose, fixed, code, saved, wanted):
    codes, flags, arguments = diagnose(nn.DataParallel(saved()).state_dict(), wanted)

    assert codes == [code] and len(flags) <= 9
    result = wanted().load_state_dict(fixed(*arguments, *flags), strict="--exclude" not in flags)
    assert not result.unexpected_keys


def transposed():
    state = Net().state_dict()
    state["head.weight"] = state["head.weight"].t()
    return state


LORA = {f"base_model.model.head.lora_{part}.weight": torch.ones(2, 6) for part in "AB"}


@pytest.mark.parametrize(
    ("code", "make_state", "wanted"),
    [
        ("transposed", transposed, Net),
        ("embedding-resized", lambda: Language().state_dict(), lambda: Language(words=25)),
        ("weight-norm", lambda: Net().state_dict(), head(parametrizations.weight_norm)),
        ("lora", lambda: LORA, Net),
        ("norm-swapped", lambda: Net().state_dict(), lambda: Net(norm=group_norm)),
        ("block-count", lambda: Net(blocks=4).state_dict(), Net),
        ("tie-conflict", lambda: Language(tied=False).state_dict(), Language),
        (
            "other-size",
            lambda: nn.Sequential(nn.Linear(2, 5), nn.Linear(5, 2)).state_dict(),
            lambda: nn.Sequential(nn.Linear(2, 7), nn.Linear(7, 2)),
        ),
    ],
)
def test_what_no_flag_mends_is_named_without_flags(diagnose, code, make_state, wanted):
    assert diagnose(make_state(), wanted)[:2] == ([code], [])


def test_a_shifted_sequential_gets_each_layers_own_weights(diagnose, fixed):
    model, target = mlp(True), mlp(False)
    _, flags, arguments = diagnose(model.state_dict(), lambda: mlp(False))
    target.load_state_dict(fixed(*arguments, *flags))
    assert_identical(dict(enumerate(target.parameters())), dict(enumerate(model.parameters())))


@pytest.mark.parametrize("seed", range(20))
def test_between_files_equal_bytes_undo_any_renaming(diagnose, run_cli, seed):
    rng = random.Random(seed)
    names = [f"{a}.{n}.{b}" for a in ("enc", "dec") for n in range(4) for b in ("q", "k v", "it's")]
    ours, theirs = rng.sample(names, 12), rng.sample(names, 12)
    layers = [{"weight": torch.randn(3, 3), "bias": torch.zeros(3)} for _ in ours]
    a, b = (
        {
            f"{path}.{name}": value
            for path, layer in zip(paths, layers, strict=True)
            for name, value in layer.items()
        }
        for paths in (ours, theirs)
    )
    _, flags, arguments = diagnose(a, dict(sorted(b.items())))
    run_cli("diff", *arguments, *flags)


def test_flags_add_to_the_users_own(net, save, run_cli):
    save(Holder(a=net, b=trained(1)).state_dict())
    save(Holder(x=net, y=trained(1)).state_dict(), "b.pth")
    own = "diff", "a.pth", "b.pth", "--rename", "a", "x"
    (cause,) = run_cli(*own, "--json", expect=1).json["result"]["causes"]
    assert cause["flags"] == ["--rename", "b", "y"]
    run_cli(*own, *cause["flags"])


@pytest.mark.parametrize("wanted", [Net, lambda: nn.DataParallel(Net())])
@pytest.mark.parametrize(
    ("change", "codes"),
    [
        (lambda state: (state.pop("head.weight"), state.pop("head.bias")), ["renamed", "missing"]),
        (
            lambda state: state.update(
                {"head.weight": torch.ones(9, 6), "head.bias": torch.ones(9)}
            ),
            ["renamed", "head-replaced"],
        ),
        (lambda state: state.update({"mask_token": torch.ones(1)}), ["renamed", "unexpected"]),
    ],
)
def test_the_flags_of_several_causes_work_together(net, diagnose, run_cli, wanted, change, codes):
    state = net.state_dict()
    change(state)
    saved = {f"module.net.{key}".replace("stem", "first"): value for key, value in state.items()}
    found, flags, arguments = diagnose(saved, wanted)
    assert found == codes
    run_cli("diff", *arguments, *flags)


@pytest.mark.parametrize(
    ("change", "form"),
    [
        (torch.Tensor.to_sparse, "sparse"),
        (lambda weight: torch.quantize_per_tensor(weight, 0.1, 0, torch.qint8), "quantized"),
        (lambda weight: 3, "not a tensor"),
    ],
)
def test_another_layout_is_not_called_a_change_of_value(diagnose, run_cli, net, change, form):
    state = {**net.state_dict(), "head.weight": change(net.head.weight.detach())}
    for reference in (Net, net.state_dict()):
        codes, _, arguments = diagnose(state, reference)
        assert codes == ["layout"]
        assert f"head.weight: {form} in" in run_cli("diff", *arguments, expect=1).stdout


def test_another_model_is_not_called_a_new_head(diagnose):
    other = nn.DataParallel(Holder(rnn=nn.GRU(2, 5), fc=nn.Linear(5, 2)))
    assert diagnose(other.state_dict(), Net)[:2] == (["missing", "unexpected"], [])


def test_sorted_keys_are_paired_by_their_initials(diagnose):
    def attention(*names):
        return Holder(**{name: nn.Linear(4, 4) for name in names})

    flags = diagnose(attention(*"kqv").state_dict(), lambda: attention("query", "key", "value"))[1]
    assert dict(zip(flags[1::3], flags[2::3], strict=True)) == {
        "k": "key",
        "q": "query",
        "v": "value",
    }


@pytest.mark.parametrize("odd", ["fc", "re:(", "w.", ""])
def test_a_key_that_no_prefix_can_name_gets_an_exact_rule(diagnose, run_cli, odd):
    moved, bias = torch.randn(2, 2), torch.randn(2)
    _, flags, arguments = diagnose({odd: moved, "fc.bias": bias}, {"out": moved, "fc.bias": bias})
    run_cli("diff", *arguments, *flags)


def test_parameters_saved_alone_are_not_only_blamed_on_another_norm(diagnose, run_cli, net):
    arguments = diagnose(dict(net.named_parameters()), Net)[2]
    assert "unless only its parameters were saved" in run_cli("diff", *arguments, expect=1).said


def test_a_folded_name_has_one_pair_of_shapes(diagnose, run_cli):
    def build(*kernel):
        return nn.Sequential(*(Holder(w=nn.Parameter(torch.ones(n, *kernel))) for n in (5, 3)))

    arguments = diagnose(build(2).state_dict(), lambda: build(7, 7))[2]
    said = run_cli("diff", *arguments, expect=1).said
    assert "0.w [5, 2] against [5, 7, 7], 1.w [3, 2] against [3, 7, 7]" in said


def test_a_change_of_dtype_says_whether_the_values_agree(net, save, run_cli):
    def against_half_of(model):
        half = {
            key: v.half() if v.is_floating_point() else v for key, v in model.state_dict().items()
        }
        return run_cli(
            "diff", save(net.state_dict()), save(half, "b.pth"), "--atol", "1e-2", expect=1
        ).said

    assert "their values agree" in against_half_of(net)
    assert "values differ in 12; the largest gap" in against_half_of(trained(1))


def test_fused_weights_are_not_offered_for_exclusion(diagnose):
    def build(name, **attention):
        return Holder(net=Net(), **{name: Holder(out=nn.Linear(4, 5), **attention)})

    split = build("attn", **{name: nn.Linear(4, 4) for name in "qkv"})
    found = diagnose(split.state_dict(), lambda: build("attn", qkv=nn.Linear(4, 12)))
    assert found[:2] == (["regrouped"], [])
    other_size = diagnose(split.state_dict(), lambda: build("attn", qkv=nn.Linear(4, 13)))
    assert other_size[0] == ["missing", "unexpected"]


def test_leftover_keys_are_named_as_the_file_has_them(diagnose, run_cli):
    state = {**Holder(old=Net()).state_dict(), "old.spare": torch.ones(7)}
    arguments = diagnose(state, lambda: Holder(new=Net()))[2]
    assert "- old.spare" in run_cli("diff", *arguments, expect=1).said


def test_more_counts_keys_and_not_folded_groups(save, run_cli):
    a, b = (transformer("attn").state_dict() for _ in range(2))
    said = run_cli("diff", save(a), save(b, "b.pth"), expect=1).said
    assert "72 values changed" in said and "and 36 more" in said


def test_a_rename_may_carry_along_what_is_no_tensor(diagnose, net):
    state = {**Holder(old=net).state_dict(), "old.head.bias": [1, 2, 3]}
    assert diagnose(state, Holder(new=net).state_dict())[0] == ["renamed", "layout"]


def test_a_rename_may_carry_along_a_lazy_layer(diagnose, run_cli, net):
    state = Holder(old=Holder(net=net, last=nn.Linear(2, 3))).state_dict()
    codes, flags, arguments = diagnose(
        state, lambda: Holder(new=Holder(net=Net(), last=nn.LazyLinear(3)))
    )
    assert codes == ["renamed"]
    run_cli("diff", *arguments, *flags)


@pytest.mark.parametrize("equal", [1, 8])
def test_a_rename_needs_checking_unless_every_key_has_equal_bytes(save, run_cli, equal):
    old = {f"old.{n}.weight": torch.randn(n + 2, 3) for n in range(8)}
    new = {f"new.{n}.weight": value + (n >= equal) for n, value in enumerate(old.values())}
    result = run_cli("diff", save(old), save(new, "b.pth"), "--json", expect=1).json["result"]
    (cause,) = result["causes"]
    assert (cause["advice"] is None) == ("by equal bytes" in cause["message"]) == (equal == 8)


def test_a_counter_or_a_tied_key_on_one_side_only(diagnose):
    state = Net().state_dict()
    without = {key: value for key, value in state.items() if "num_batches" not in key}
    assert diagnose(state, without)[0] == ["batchnorm-counter"]
    state = Language().state_dict()
    without = {key: value for key, value in state.items() if key != "out.weight"}
    assert diagnose(without, state)[0] == ["tied-key"]


def test_any_other_parametrization_is_named(diagnose):
    def constrain(layer):
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())

    assert diagnose(head(constrain)().state_dict(), Net)[0] == ["parametrization"]


def test_a_hook_that_raises_is_named(diagnose):
    build = head(lambda layer: layer._register_load_state_dict_pre_hook(lambda *_: 1 / 0))
    assert diagnose(Net().state_dict(), build)[0] == ["hook-fails"]
