"""What a target settles, and that "fits" is what stock torch says of the fixed file."""

import sys
import types

import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import DataParallel
from torch.nn.utils import parametrizations
from torch.optim.swa_utils import AveragedModel

import ckpttool
from tests.models import Gain, HandNorm, Holder, Language, Net, group_norm, trained
from tests.oracle import assert_identical, stock_load


@pytest.fixture
def spec(monkeypatch):
    """The flags that name a factory."""

    def register(factory):
        monkeypatch.setitem(
            sys.modules, "target", types.SimpleNamespace(build=factory, __spec__=None)
        )
        return "--model", "target:build"

    return register


def inner(wrap):
    def apply(model):
        model.blocks = wrap(model.blocks)
        return model

    return apply


SPELLINGS = {
    "plain": lambda model: model,
    "parallel": DataParallel,
    "twice": lambda model: DataParallel(DataParallel(model)),
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "inner": inner(DataParallel),
    "checkpointed": inner(checkpoint_wrapper),
    "real child": lambda model: Holder(module=model),
}


@pytest.mark.parametrize("wanted", SPELLINGS)
@pytest.mark.parametrize("saved", [*SPELLINGS, "lightning"])
def test_any_spelling_is_fixed_into_any_other(save, fixed, spec, saved, wanted):
    def build():
        model = Net()
        model.blocks.append(Gain())  # computes wrong values if its version goes astray
        return model

    model = trained()
    model.blocks.append(trained(factory=Gain))
    values = list(model.state_dict().values())
    wrap = SPELLINGS.get(saved, lambda model: Holder(model=model, loss=nn.Linear(1, 1)))
    target = SPELLINGS[wanted](build())

    state = fixed(save(wrap(model).state_dict()), *spec(lambda: SPELLINGS[wanted](build())))
    target.load_state_dict(state, strict=True)

    assert_identical(dict(enumerate(target.state_dict().values())), dict(enumerate(values)))


def test_an_averaged_target_takes_the_files_counter(net, save, fixed, spec):
    swa = AveragedModel(DataParallel(net))
    swa.n_averaged += 4
    target = AveragedModel(Net())
    target.load_state_dict(fixed(save(swa.state_dict()), *spec(lambda: AveragedModel(Net()))))
    assert target.n_averaged == 4
    assert_identical(target.module.state_dict(), net.state_dict())


def test_a_prefix_is_added_for_a_target_that_holds_the_model(net, save, fixed, spec):
    state = fixed(save(net.state_dict()), *spec(lambda: Holder(model=Net())))
    assert_identical(state, Holder(model=net).state_dict())


def test_the_target_chooses_among_sets_only_when_one_fits(net, save, fixed, run_cli, spec):
    gan = {"D": nn.Linear(3, 1).state_dict(), "G": DataParallel(net).state_dict()}
    assert_identical(fixed(save(gan), *spec(Net)), net.state_dict())
    both = save({**gan, "ema": trained(1).state_dict()})
    assert "that fit the model: G, ema" in run_cli("fix", both, *spec(Net), expect=2).said
    flat = save(Holder(student=net, teacher=trained(1)).state_dict())
    assert "--select student" in run_cli("fix", flat, *spec(Net), expect=2).said


def test_a_tied_key_left_out_of_the_file_is_filled(tmp_path, run_cli, spec):
    model = trained(factory=Language)
    save_model(model, str(tmp_path / "a.safetensors"))
    result = run_cli("fix", "a.safetensors", *spec(Language), "-o", "b.pth", "--json")
    assert "tie-filled" in result.codes
    assert_identical(stock_load(tmp_path / "b.pth"), model.state_dict(), ordered=False)


def test_trailing_ones_are_reshaped(save, fixed, spec):
    model = trained(norm=HandNorm)
    renames = "--rename", "norm.gamma", "norm.weight", "--rename", "norm.beta", "norm.bias"
    state = fixed(save(model.state_dict()), *renames, *spec(lambda: Net(norm=group_norm)))
    assert torch.equal(state["norm.weight"], model.norm.gamma.flatten())


def test_like_gives_another_files_spelling(net, save, fixed, run_cli):
    like = save({"model": DataParallel(Net()).state_dict()}, "like.pth")
    source = save(net.state_dict())
    assert_identical(fixed(source, "--like", like), DataParallel(net).state_dict())
    run_cli("diff", source, "--like", like)
    run_cli("diff", save(Net(classes=9).state_dict()), "--like", like, expect=1)
    assert (
        "is the input"
        in run_cli("fix", source, "--like", like, "-o", like, "--force", expect=2).said
    )


def test_a_missing_version_is_a_warning_except_for_norm_layers(net, save, run_cli, spec):
    assert run_cli("diff", save(dict(net.state_dict())), *spec(Net), "--json").codes == []
    source = save(dict(Gain().state_dict()))
    assert run_cli("diff", source, *spec(Gain), "--json").codes == ["version-missing"]


class Renumbered(nn.Linear):
    """Its first version had another name for the bias, as torchvision's detectors have."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) == 1 and prefix + "b" in state:
            state[prefix + "bias"] = state.pop(prefix + "b")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_a_missing_version_is_refused_only_where_it_changes_the_weights():
    old, new = (Holder(fc=Renumbered(2, 2)) for _ in range(2))
    ckpttool.load_into(new, dict(old.state_dict()))
    assert_identical(new.state_dict(), old.state_dict())
    ckpttool.load_into(new, Holder(linear=nn.Linear(2, 2)).state_dict(), rename={"linear": "fc"})
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load_into(Gain(), dict(Gain().state_dict()))
    assert caught.value.code == "version-missing"


def test_a_prefix_does_not_cut_a_layers_norm_off(save, run_cli, spec):
    source = save(Holder(conv=nn.Conv2d(3, 4, 3), bn=nn.BatchNorm2d(4)).state_dict())
    target = spec(lambda: nn.Conv2d(3, 4, 3))
    run_cli("fix", source, *target, "--auto", expect=1)
    run_cli("fix", source, *target, "--select", "conv")


class Renaming(nn.Linear):
    """Accepts its old name for the bias, and then insists on a key of its own."""

    def __init__(self, demanding=False):
        super().__init__(2, 2)
        self.demanding = demanding

    def _load_from_state_dict(self, state, prefix, metadata, strict, missing, *rest):
        if prefix + "offset" in state:
            state[prefix + "bias"] = state.pop(prefix + "offset")
        if self.demanding:
            missing.append(prefix + "licence")
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)


def without_counter(state):
    del state["norm.num_batches_tracked"]
    return state


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make_state", "factory", "fits"),
    [
        (lambda: without_counter(Net().state_dict()), Net, False),
        (lambda: without_counter(dict(Net().state_dict())), Net, True),
        (lambda: Net().half().state_dict(), Net, True),
        (lambda: Net(classes=4).state_dict(), Net, False),
        (lambda: nn.Linear(3, 2).state_dict(), lambda: nn.LazyLinear(2), True),
        (
            lambda: Holder(fc=nn.utils.weight_norm(nn.Linear(3, 2))).state_dict(),
            lambda: Holder(fc=parametrizations.weight_norm(nn.Linear(3, 2))),
            True,
        ),
        (
            lambda: Holder(fc=nn.utils.weight_norm(nn.Linear(3, 2))).state_dict(),
            lambda: Holder(fc=parametrizations.weight_norm(nn.Linear(4, 2))),
            False,
        ),
        (lambda: {"weight": torch.ones(2, 2), "offset": torch.ones(2)}, Renaming, True),
        (lambda: {"weight": torch.ones(2, 2), "other": torch.ones(2)}, Renaming, False),
        (lambda: nn.Linear(2, 2).state_dict(), lambda: Renaming(demanding=True), False),
        (lambda: {"weight": torch.eye(2).to_sparse()}, lambda: nn.Linear(2, 2, bias=False), False),
    ],
)
def test_the_verdict_agrees_with_strict_loading(
    save, run_cli, spec, tmp_path, make_state, factory, fits
):
    run_cli("fix", save(make_state()), *spec(factory), expect=0 if fits else 1)
    if fits:
        factory().load_state_dict(stock_load(tmp_path / "a.fixed.pth"), strict=True)
    else:
        assert not (tmp_path / "a.fixed.pth").exists()
        with pytest.raises(RuntimeError):
            factory().load_state_dict(make_state(), strict=True)


def test_excluded_keys_come_with_the_loading_line(net, save, run_cli, spec):
    flags = *spec(lambda: Net(classes=10)), "--exclude", "head.*"
    line = run_cli("fix", save(net.state_dict()), *flags).stdout.splitlines()[-1]
    model = Net(classes=10)
    result = eval(line.strip(), {"model": model, "torch": torch})
    assert result.missing_keys == ["head.weight", "head.bias"] and not result.unexpected_keys
    assert torch.equal(model.stem.weight, net.stem.weight)


def test_a_flat_pair_is_whole_for_a_target_that_has_both_unless_selected(
    net, save, run_cli, fixed, spec
):
    def pair():
        ema = Holder(online_model=trained(), ema_model=trained(1))
        ema.register_buffer("initted", torch.tensor(True))
        ema.register_buffer("step", torch.tensor(5))
        return ema

    source = save(pair().state_dict())
    assert_identical(fixed(source, *spec(pair)), pair().state_dict())
    run_cli("fix", source, *spec(pair), "--select", "ema_model", expect=1)


def test_two_copies_with_another_head_are_still_named(save, run_cli, spec):
    source = save(DataParallel(Holder(q=Net(classes=9), k=Net(classes=9))).state_dict())
    assert "--select q or --select k" in run_cli("diff", source, *spec(Net), expect=2).said


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_file_fits_only_with_its_versions(save, run_cli, spec):
    def build():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 4)))

    state = build().state_dict()
    run_cli("diff", save(state), *spec(build))
    with pytest.raises(KeyError):
        build().load_state_dict(dict(state))
    assert "raises KeyError" in run_cli("diff", save(dict(state)), *spec(build), expect=1).said
    with pytest.raises(ckpttool.MismatchError):
        ckpttool.load_into(build(), dict(state), allow=["version-missing"])


@pytest.mark.parametrize("ema", [dict, lambda named: {"shadow_params": [p for _, p in named]}])
def test_an_average_that_is_no_state_dict_is_not_passed_over_in_silence(
    net, save, run_cli, spec, ema
):
    source = save({"model": net.state_dict(), "ema": ema(trained(1).named_parameters())})
    assert "average-left-behind" in run_cli("diff", source, *spec(Net), "--json").codes
    assert run_cli("diff", source, *spec(Net), "--select", "model", "--json").codes == [
        "left-behind"
    ]


def test_an_excluded_key_that_is_tied_is_not_said_to_keep_its_values(save, run_cli, tmp_path):
    path = save(Language(tied=False).state_dict())
    flags = "--model", "tests.models:Language", "--exclude", "out.*", "--exclude", "mix.bias"
    said = run_cli("fix", path, *flags).said
    assert "mix.bias will keep the model's own values; out.weight will be loaded" in said

    model, state = Language(), stock_load(tmp_path / "a.fixed.pth")
    model.load_state_dict(state, strict=False)
    assert torch.equal(model.out.weight, state["embed.weight"])
    assert "out.weight will be loaded" in run_cli("diff", path, *flags).said
