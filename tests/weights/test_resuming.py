"""After a refactoring, training goes on as if nothing had changed."""

import copy
import inspect
import sys
import types

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from tests.models import Holder
from tests.oracle import assert_identical, stock_load
from tests.repair.zoo import ROWS, Chain, Conv1D, filled, linears

RENAME = "--rename", "enc", "stem"
HAS_NAMES = "named_parameters" in inspect.getdoc(torch.optim.SGD)


def build(first, declared=None, classes=6):
    """Its matrices all differ, and its vectors do not."""
    layers = {first: nn.Linear(6, 5), "norm": nn.BatchNorm1d(5), "mid": nn.Linear(5, 5)}
    return Chain({**layers, "head": nn.Linear(5, classes)}, declared)


def new_model(**options):
    return build("stem", ["head", "mid", "norm", "stem"], **options)


def train(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        model.train()(ROWS).square().sum().backward()
        optimizer.step()


@pytest.fixture
def resume(run_cli, save, tmp_path, monkeypatch):
    def fix(content, new, *flags, expect=0, optimizer=None):
        module = types.SimpleNamespace(build=lambda: new, optimizer=optimizer, __spec__=None)
        flags += ("--optimizer", "target:optimizer") * bool(optimizer)
        (tmp_path / "a.fixed.pth").unlink(missing_ok=True)
        monkeypatch.setitem(sys.modules, "target", module)
        command = "fix", save(content), "--keep-container", "--model", "target:build", *flags
        said = run_cli(*command, "--json", expect=expect)
        assert (tmp_path / "a.fixed.pth").exists() == (expect == 0)
        return said, None if expect else stock_load(tmp_path / "a.fixed.pth")

    return fix


def by(test):
    def groups(model):
        halves = (
            [p for k, p in model.named_parameters() if test(k, p) == x] for x in (True, False)
        )
        return [{"params": own, "lr": lr} for own, lr in zip(halves, (0.01, 0.03), strict=True)]

    return groups


GROUPS = {
    "one": lambda model: model.parameters(),
    "matrices": by(lambda key, p: p.ndim > 1),
    "biases": by(lambda key, p: key.endswith("bias")),
    "names": lambda model: [
        {"params": [pair for pair in model.named_parameters() if ("mid" in pair[0]) == is_in]}
        for is_in in (True, False)
    ],
}


@pytest.mark.parametrize("flags", [RENAME, ["--auto"]])
@pytest.mark.parametrize("name", GROUPS)
def test_further_steps_are_those_of_the_old_run(resume, name, flags):
    if name == "names" and not HAS_NAMES:
        pytest.skip("this torch's optimizers take no names")
    old, new = filled(build("enc")), new_model()
    optimizer, resumed = (torch.optim.Adam(GROUPS[name](model), 0.05) for model in (old, new))
    train(old, optimizer)
    content = {
        "model": nn.DataParallel(old).state_dict(),
        "opt": optimizer.state_dict(),
        "epoch": 3,
    }

    said, fixed = resume(content, new, *flags)

    assert "optimizer-reordered" in said.codes and fixed["epoch"] == 3
    assert list(fixed["model"]) == list(new.state_dict())
    new.load_state_dict(fixed["model"]), resumed.load_state_dict(fixed["opt"])
    train(old, optimizer), train(new, resumed)
    assert torch.equal(new(ROWS), old(ROWS))


def trained_run(model, groups=GROUPS["one"]):
    optimizer = torch.optim.Adam(groups(model), 0.05)
    train(filled(model), optimizer)
    return {"model": model.state_dict(), "opt": optimizer.state_dict()}, optimizer


def moments(model, optimizer):
    found = ((key, optimizer.state.get(p)) for key, p in model.named_parameters())
    return {key.replace("enc", "stem"): state["exp_avg"] for key, state in found if state}


@pytest.mark.parametrize(
    ("new", "flags"),
    [
        (lambda: new_model(classes=2), ["--exclude", "head.*"]),
        (lambda: new_model(classes=2), ["--adapt"]),
        (
            lambda: Chain(
                {"mid": nn.Linear(5, 5), "stem": nn.Linear(6, 5), "norm": nn.BatchNorm1d(5)}
            ),
            ["--exclude", "head.*"],
        ),
    ],
)
def test_an_excluded_layer_loses_its_state(resume, new, flags):
    old, new = build("enc"), new()
    content, optimizer = trained_run(old)
    resumed = torch.optim.Adam(new.parameters())
    resumed.load_state_dict(resume(content, new, *RENAME, *flags)[1]["opt"])
    wanted = {key: value for key, value in moments(old, optimizer).items() if "head" not in key}
    assert_identical(moments(new, resumed), wanted, ordered=False)


def test_an_average_follows_and_another_models_optimizer_stays(resume):
    old, new, critic = build("enc"), new_model(), linears("a", "b", widths=[6, 2, 1])
    content, other = trained_run(old)[0], trained_run(critic)[0]
    content |= {
        "swa": AveragedModel(old).state_dict(),
        "critic": other["model"],
        "critic_opt": other["opt"],
    }
    before = copy.deepcopy(other["opt"])

    said, fixed = resume(content, new, *RENAME)

    assert "set-not-fitted" in said.codes
    assert_identical(fixed["critic_opt"], before)
    AveragedModel(new).load_state_dict(fixed["swa"])


def test_what_cannot_be_placed_is_refused(resume):
    content, _ = trained_run(linears("enc", "mid", "head"), by(lambda key, p: "mid" in key))
    new = linears("stem", "mid", "head", declared=["head", "mid", "stem"])
    assert resume(content, new, *RENAME, expect=2)[0].error == "optimizer-unplaced"
    content, _ = trained_run(linears("enc", "mid", "head"), by(lambda key, p: "enc" in key))
    assert resume(content, new, *RENAME, expect=2)[0].error == "optimizer-unplaced"
    content, _ = trained_run(linears("a", "b", widths=[6, 5, 4]))
    transposed = linears("a", "b", widths=[6, 5, 4], layer=Conv1D)
    assert resume(content, transposed, "--auto", expect=2)[0].error == "optimizer-unplaced"
    assert resume(content, transposed, expect=1)[0].json["result"]["diff"]["causes"]


def test_an_order_that_did_not_change_needs_no_placing(resume):
    content, _ = trained_run(linears("enc", "mid", "head"), by(lambda key, p: "mid" in key))
    fixed = resume(content, linears("stem", "mid", "head"), *RENAME)[1]
    assert_identical(fixed["opt"], content["opt"])


def test_without_a_model_a_rename_is_refused_and_inspect_counts_the_groups(save, run_cli):
    source = save(trained_run(build("enc"), GROUPS["matrices"])[0])
    command = "fix", source, "--keep-container", "--dry-run", "--json"
    assert run_cli(*command, *RENAME, expect=2).error == "optimizer-order"
    assert "optimizer-order" in run_cli(*command, *RENAME, "--allow", "optimizer-order").codes
    assert "optimizer-order" not in run_cli(*command).codes
    assert "groups of 3, 5" in run_cli("inspect", source).said


def test_frozen_layers_are_those_that_the_model_freezes(resume):
    old, new = build("enc"), new_model()
    old.mid.requires_grad_(False), new.mid.requires_grad_(False)
    content, optimizer = trained_run(old, lambda m: [p for p in m.parameters() if p.requires_grad])
    resumed = torch.optim.Adam(p for p in new.parameters() if p.requires_grad)
    resumed.load_state_dict(resume(content, new, *RENAME)[1]["opt"])
    assert_identical(moments(new, resumed), moments(old, optimizer), ordered=False)


def test_a_new_layer_joins_the_groups_of_its_kinds(resume):
    old, new = build("enc"), new_model()
    new.head.extra = nn.Linear(2, 2)
    content, optimizer = trained_run(old, GROUPS["matrices"])
    resumed = torch.optim.Adam(GROUPS["matrices"](new))
    resumed.load_state_dict(resume(content, new, *RENAME, "--exclude", "head.extra.*")[1]["opt"])
    assert_identical(moments(new, resumed), moments(old, optimizer), ordered=False)


def test_every_kind_of_average_follows(resume, run_cli):
    old, average, new = build("enc"), filled(build("enc"), 5), new_model()
    both = Holder(online_model=old, ema_model=average).state_dict()
    both |= {"initted": torch.tensor(True), "step": torch.tensor(9)}
    shadow = {name: [p.detach() for p in average.parameters()] for name in ("shadow_params", "own")}

    fixed = resume({"model": old.state_dict(), "ema": both, "list": shadow}, new, *RENAME)[1]

    helper = Holder(online_model=new_model(), ema_model=new).eval()
    assert helper.load_state_dict(fixed["ema"], strict=False) == ([], ["initted", "step"])
    assert torch.equal(new(ROWS), average(ROWS))
    assert all(all(map(torch.equal, own, new.parameters())) for own in fixed["list"].values())
    said = run_cli("fix", "a.pth", "--keep-container", *RENAME, "--force", "--json", expect=2)
    assert said.error == "optimizer-order"


def test_a_copy_of_the_model_that_would_keep_its_old_keys_is_refused(resume):
    old, new = build("enc"), new_model()
    shadow = {key: value.detach() for key, value in filled(build("enc")).named_parameters()}
    content = {"model": old.state_dict(), "ema": shadow}
    assert resume(content, new, "--auto", expect=2)[0].error == "set-not-fitted"
    assert resume(content, new, *RENAME)[1]["ema"].keys() == dict(new.named_parameters()).keys()


def adam(groups):
    return lambda model: torch.optim.Adam(groups(model), 0.05)


def adafactor(model):
    if not hasattr(torch.optim, "Adafactor"):
        pytest.skip("this torch has no Adafactor")
    return torch.optim.Adafactor(by(lambda key, p: "mid" in key)(model))


def layers(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)]


OPTIMIZERS = {
    "plain": adam(lambda model: model.parameters()),
    "by hand": adam(lambda model: [*model.head.parameters(), *model.mid.parameters()]),
    "backwards": adam(lambda model: [p for one in layers(model)[::-1] for p in one.parameters()]),
    "a group for each": adam(lambda model: [{"params": p} for p in model.parameters()]),
    "two groups": adam(by(lambda key, p: "mid" in key)),
    "factored": adafactor,
}


def assert_goes_on_alike(old, optimizer, new, resumed, fixed):
    new.load_state_dict(fixed["model"]), resumed.load_state_dict(fixed["opt"])
    train(old, optimizer), train(new, resumed)
    assert torch.equal(new(ROWS), old(ROWS))


@pytest.mark.parametrize("widths", [[6, 6, 6, 6], [6, 5, 5, 4]])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_moves_on_evidence_or_by_the_optimizers_own_code(resume, name, widths):
    make = OPTIMIZERS[name]
    old = filled(linears("enc", "mid", "head", widths=widths))
    new = linears("a.stem", "mid", "head", declared=["head", "mid", "a.stem"], widths=widths)
    train(old, optimizer := make(old))
    content = {"model": old.state_dict(), "opt": optimizer.state_dict()}
    command = content, new, "--rename", "enc", "a.stem"

    if len(set(widths)) > 1 and name in ("plain", "two groups", "factored"):
        fixed = resume(*command)[1]
        assert_identical(fixed["opt"], resume(*command, optimizer=make)[1]["opt"])
    else:
        assert "--optimizer" in resume(*command, expect=2)[0].json["error"]["hint"]
        fixed = resume(*command, optimizer=make)[1]

    assert_goes_on_alike(old, optimizer, new, make(new), fixed)


def test_layers_that_moved_to_other_parents_keep_their_state(resume):
    old, new = filled(linears("a", "b", "c")), linears("x.a", "b", "x.c")
    content, optimizer = trained_run(old)
    flags = "--rename", "a", "x.a", "--rename", "c", "x.c", "--optimizer", "torch.optim:Adam"
    fixed = resume(content, new, *flags)[1]
    assert_goes_on_alike(old, optimizer, new, torch.optim.Adam(new.parameters()), fixed)


def test_a_list_by_hand_stays_or_moves_as_the_spec_says(resume):
    make = OPTIMIZERS["backwards"]
    for resumed in (make, OPTIMIZERS["plain"]):
        old, new = (filled(linears("a", "b", "c", widths=[6, 5, 5, 4])) for _ in range(2))
        train(old, optimizer := make(old))
        content = {"model": old.state_dict(), "opt": optimizer.state_dict()}
        assert resume(content, new, expect=2)[0].error == "optimizer-order"
        fixed = resume(content, new, optimizer=resumed)[1]
        assert_goes_on_alike(old, optimizer, new, resumed(new), fixed)


def test_a_spec_places_a_lost_layer_and_a_new_one(resume):
    old, new = linears("enc", "mid", "head"), linears("mid", "extra", "stem")
    content, optimizer = trained_run(old, GROUPS["matrices"])
    flags = *RENAME, "--exclude", "head.*", "--exclude", "extra.*"
    resumed = (make := adam(GROUPS["matrices"]))(new)
    resumed.load_state_dict(resume(content, new, *flags, optimizer=make)[1]["opt"])
    wanted = {key: value for key, value in moments(old, optimizer).items() if "head" not in key}
    assert_identical(moments(new, resumed), wanted, ordered=False)


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda model: 1 / 0, "bad-optimizer"),
        (lambda model: model, "bad-optimizer"),
        (lambda model: torch.optim.Adam(build("enc").parameters()), "bad-optimizer"),
        (lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9), "optimizer-unplaced"),
        (adam(lambda m: [{"params": p, "x": print} for p in m.parameters()]), "optimizer-unplaced"),
    ],
)
def test_a_spec_that_is_not_the_files_optimizer_is_refused(resume, make, code):
    content = trained_run(build("enc"))[0]
    assert resume(content, new_model(), *RENAME, optimizer=make, expect=2)[0].error == code


def trainable(groups):
    def kept(model):
        own = ([p for p in one["params"] if p.requires_grad] for one in groups(model))
        return [one | {"params": rest} for one, rest in zip(groups(model), own, strict=True)]

    return adam(kept)


@pytest.mark.parametrize("name", ["", "weight", "mid"])
def test_a_layer_was_frozen_since(resume, name):
    make = trainable(by(lambda key, p: name in key))
    old, new = (filled(linears("enc", "mid", "head")) for _ in range(2))
    train(old, optimizer := make(old))
    content = {"model": old.state_dict(), "opt": optimizer.state_dict()}
    old.enc.requires_grad_(False), new.enc.requires_grad_(False)
    fixed = resume(content, new, optimizer=make)[1]
    assert_goes_on_alike(old, optimizer, new, make(new), fixed)


def test_new_groups_get_the_settings_of_a_function_and_need_a_new_scheduler(resume):
    old, new, make = build("enc"), new_model(), adam(GROUPS["matrices"])
    content, optimizer = trained_run(old)
    fixed = resume(content, new, *RENAME, optimizer=make)[1]
    (regrouped := make(old)).state.update(optimizer.state)
    scheduled = content | {"lr": torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict()}
    assert resume(scheduled, new, *RENAME, optimizer=make, expect=2)[0].error == "optimizer-order"
    assert_goes_on_alike(old, regrouped, new, make(new), fixed)

    content = trained_run(build("enc"), GROUPS["matrices"])[0]
    said, _ = resume(content, new, *RENAME, optimizer=torch.optim.Adam, expect=2)
    assert said.error == "optimizer-unplaced"  # a class has no settings to give
    said, _ = resume({"model": content["model"]}, new, *RENAME, optimizer=make, expect=2)
    assert said.error == "no-optimizer"


def test_adapt_gives_every_set_the_same_initial_weights(save, run_cli, tmp_path):
    old, average = build("enc"), filled(build("enc"), 5)
    content, optimizer = trained_run(old)
    both = Holder(online_model=old, ema_model=average).state_dict()
    content |= {
        "ema": nn.DataParallel(average).state_dict(),
        "swa": AveragedModel(average).state_dict(),
        "both": both | {"initted": torch.tensor(True), "step": torch.tensor(9)},
        "shadow_params": [one.detach() for one in average.parameters()],
    }
    command = "fix", save(content), "--keep-container", "--model", f"{__name__}:grown", "--adapt"

    assert {"initial-weights", "fresh-state"} <= {*run_cli(*command, "--dry-run", "--json").codes}
    assert "strict" not in run_cli(*command).said

    fixed, new, ema = stock_load(tmp_path / "a.fixed.pth"), grown(), grown()
    new.load_state_dict(fixed["model"]), ema.load_state_dict(fixed["ema"])
    assert list(fixed["model"]) == list(new.state_dict())
    assert torch.equal(new.mid.weight, old.mid.weight)
    assert torch.equal(ema.mid.weight, average.mid.weight)
    assert_identical(ema.head.state_dict(), new.head.state_dict())
    assert_identical(ema.extra.state_dict(), new.extra.state_dict())
    assert new.head.weight.std() > 0 and new.extra[1].running_var.eq(1).all()
    assert fixed["ema"]["head.bias"].data_ptr() != fixed["model"]["head.bias"].data_ptr()
    assert_identical(fixed["swa"], AveragedModel(ema).state_dict())
    both = Holder(online_model=new, ema_model=ema).state_dict()
    assert_identical({key: fixed["both"][key] for key in both}, both)
    assert [*map(torch.equal, fixed["shadow_params"], ema.parameters())] == [True] * 12
    (resumed := torch.optim.Adam(new.parameters())).load_state_dict(fixed["opt"])
    wanted = {key: value for key, value in moments(old, optimizer).items() if "head" not in key}
    assert_identical(moments(new, resumed), wanted)


def grown():
    extra = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    return Holder(extra=extra, **dict(build("enc", classes=2).named_children()))


def test_adapt_leaves_a_part_a_part_and_refuses_another_model(resume):
    old, new = filled(build("enc")), build("enc", classes=2)
    trunk = {key: value for key, value in old.state_dict().items() if "head" not in key}
    fixed = resume({"model": old.state_dict(), "teacher": trunk}, new, "--adapt")[1]
    assert_identical(fixed["teacher"], trunk)
    assert_identical(fixed["model"], trunk | Holder(head=new.head).state_dict())

    content = {"actor": old.state_dict(), "critic": build("enc", classes=1).state_dict()}
    assert resume(content, new, "--adapt", expect=2)[0].error == "ambiguous-weights"
    fixed = resume(content, new, "--adapt", "--select", "actor")[1]
    assert_identical(fixed["critic"], content["critic"])
    assert resume(content, new.to("meta"), "--adapt", "--select", "actor", expect=2)[0].error == (
        "meta-model"
    )


def test_the_optimizer_follows_a_model_that_lies_only_in_its_ema_helper(resume):
    old, new = build("enc"), new_model(classes=2)
    content, optimizer = trained_run(old)
    content["model"] = Holder(online_model=old, ema_model=build("enc")).state_dict()
    content["model"] |= {"initted": torch.tensor(True), "step": torch.tensor(9)}
    resumed = torch.optim.Adam(new.parameters())
    resumed.load_state_dict(resume(content, new, "--adapt")[1]["opt"])
    wanted = {key: value for key, value in moments(old, optimizer).items() if "head" not in key}
    assert_identical(moments(new, resumed), wanted, ordered=False)


def over_the_trainable(model):
    return [one for one in model.parameters() if one.requires_grad]


@pytest.mark.parametrize(
    ("before", "after", "groups", "is_told"),
    [
        ("", "enc", over_the_trainable, True),
        ("enc", "", over_the_trainable, True),
        ("enc", "enc", over_the_trainable, False),
        ("enc", "enc", GROUPS["one"], False),
    ],
)
def test_a_change_of_frozen_layers_asks_for_the_optimizer(resume, before, after, groups, is_told):
    old, new = build("enc"), build("enc")
    for model, layer in ((old, before), (new, after)):
        model.enc.requires_grad_(not layer)
    content, optimizer = trained_run(old, groups)
    said, fixed = resume(content, new)
    hints = [note["hint"] for note in said.json["notes"] if note["code"] == "trainable-changed"]
    assert ["--optimizer" in hint for hint in hints] == [True] * is_told
    if is_told:
        said, fixed = resume(content, new, optimizer=adam(groups))
        assert "trainable-changed" not in said.codes
    (resumed := adam(groups)(new)).load_state_dict(fixed["opt"])
    assert_identical(resumed.state[new.mid.weight], optimizer.state[old.mid.weight])


@pytest.mark.parametrize(
    "form",
    [
        lambda one: [one],
        lambda one: ([one], [torch.optim.lr_scheduler.StepLR(one, 1)]),
        lambda one: {"optimizer": one, "lr_scheduler": {"interval": "step"}},
        lambda one: ({"optimizer": one},),
    ],
)
def test_a_spec_may_return_what_lightning_takes(resume, form):
    old, new, make = build("enc"), new_model(), OPTIMIZERS["plain"]
    content, optimizer = trained_run(old)
    fixed = resume(content, new, *RENAME, optimizer=lambda model: form(make(model)))[1]
    said, _ = resume(content, new, *RENAME, optimizer=lambda m: [make(m), make(m)], expect=2)
    assert said.error == "bad-optimizer"
    assert_goes_on_alike(old, optimizer, new, make(new), fixed)


def test_hyperparameters_that_describe_the_old_layers_are_told_of(resume):
    content = {"state_dict": build("enc").state_dict(), "hyper_parameters": {"classes": 6}}
    for new, is_told in ((build("enc", classes=2), True), (grown(), True), (build("enc"), False)):
        said, fixed = resume(content, new, "--adapt")
        assert ("old-hyperparameters" in said.codes) == is_told
        assert fixed["hyper_parameters"] == {"classes": 6}
