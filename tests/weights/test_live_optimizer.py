"""`load_into(optimizer=)`: training goes on as in the run that never stopped."""

import copy
import inspect
import json
import os
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn, optim

import ckpttool
from tests.models import Holder
from tests.oracle import assert_identical, flip_a_bit_of, snapshot
from tests.repair.zoo import ROWS, Chain, Conv1D, filled, linears

pytestmark = pytest.mark.filterwarnings("error::ckpttool.CheckpointWarning")
needs_names = pytest.mark.skipif(
    "named_parameters" not in inspect.getdoc(optim.SGD), reason="this torch takes no names"
)


def deep(first="a", classes=4, declared=None):
    """Two matrices have one shape, and so have nearly all vectors."""
    layers = {first: nn.Linear(6, 5), "b": nn.Linear(5, 5), "norm": nn.LayerNorm(5)}
    return Chain({**layers, "c": nn.Linear(5, 5), "head": nn.Linear(5, classes)}, declared)


def train(model, optimizer, rows=ROWS):
    def closure():
        model.zero_grad()
        (loss := model(rows).square().sum()).backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)


def run_of(model, make=lambda model: optim.Adam(model.parameters(), 0.05)):
    train(filled(model), optimizer := make(model))
    content = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    return model, optimizer, copy.deepcopy(content)


def assert_goes_on_alike(old, optimizer, new, resumed):
    train(old, optimizer), train(new, resumed)
    assert torch.equal(new(ROWS), old(ROWS))


def states(model, optimizer):
    found = {key: optimizer.state.get(one) for key, one in model.named_parameters()}
    return {key: state for key, state in found.items() if state}


def of(model, *layers):
    return [one for layer in layers for one in model.get_submodule(layer).parameters()]


def trainable(model):
    return [one for one in model.parameters() if one.requires_grad]


def a_group_each(model):
    return [{"params": [one]} for one in model.parameters()]


def by_decay(model, lr=0.05):
    halves = ([p for p in trainable(model) if (p.ndim > 1) == is_in] for is_in in (True, False))
    groups = [{"params": own, "weight_decay": x} for own, x in zip(halves, (0.1, 0), strict=True)]
    return optim.AdamW(groups, lr)


def codes(result):
    return {note.code for note in result.notes}


def refused(model, source, optimizer, **options):
    """Return the refusal, once it is seen to have changed nothing."""
    before = snapshot(model), copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load_into(model, source, optimizer=optimizer, **options)
    assert_identical(model.state_dict(), before[0])
    assert_identical(optimizer.state_dict(), before[1])
    return caught.value.code


NAMES = "Adam", "AdamW", "Adamax", "RAdam", "NAdam", "RMSprop", "Adagrad", "Adafactor", "SGD"
KINDS = {name: getattr(optim, name) for name in NAMES if hasattr(optim, name)}
KINDS |= {"momentum": partial(optim.SGD, momentum=0.9), "LBFGS": partial(optim.LBFGS, max_iter=2)}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_resumes_also_into_a_model_on_the_meta_device(save, kind):
    old, optimizer, content = run_of(deep(), lambda model: KINDS[kind](model.parameters(), 0.02))
    content["model"] = nn.DataParallel(old).state_dict()
    with torch.device("meta"):
        new = deep()
    resumed = KINDS[kind](new.parameters(), 0.5)

    result = ckpttool.load_into(new, save(content), optimizer=resumed, device="cpu")

    assert "optimizer-resumed" in codes(result) and "fresh-state" not in codes(result)
    assert_goes_on_alike(old, optimizer, new, resumed)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "LBFGS"] + ["decay"])
def test_a_layer_was_frozen_and_another_renamed(save, kind):
    make = by_decay if kind == "decay" else lambda m, lr=0.02: KINDS[kind](trainable(m), lr)
    old, optimizer, content = run_of(deep(), make)
    new = deep("stem")
    old.b.requires_grad_(False), new.b.requires_grad_(False)
    ckpttool.load_into(new, save(content), optimizer=(resumed := make(new, 0.5)),
                       rename={"a": "stem"})  # fmt: skip
    assert_goes_on_alike(old, optimizer, new, resumed)


def test_another_kind_is_refused():
    alike = [{"Adam", "AdamW"}, {"SGD", "momentum"}]
    for saved, make in KINDS.items():
        content = run_of(deep(), lambda model, make=make: make(model.parameters(), 0.02))[2]
        for kind in KINDS.keys() - {saved}:
            if {saved, kind} not in alike:
                resumed = KINDS[kind]((new := deep()).parameters(), 0.1)
                assert refused(new, content, resumed) == "optimizer-unplaced", (saved, kind)


def test_an_unfrozen_layer_starts_afresh_in_a_group_with_its_own_settings(save):
    old, optimizer, content = run_of(deep(), lambda m: optim.Adam(of(m, "a", "head"), 0.05))
    new = deep()
    resumed = optim.Adam([{"params": of(new, "c"), "lr": 0.3}, {"params": of(new, "a", "head")}])
    assert "fresh-state" in codes(ckpttool.load_into(new, save(content), optimizer=resumed))
    optimizer.add_param_group({"params": of(old, "c"), "lr": 0.3})
    assert_goes_on_alike(old, optimizer, new, resumed)


def test_regrouped_parameters_keep_their_state_under_the_new_settings(save):
    def regrouped(model):
        groups = [{"params": of(model, "c", "head"), "lr": 0.2}, {"params": of(model, "a", "b")}]
        return optim.AdamW(groups, 0.01)

    old, optimizer, content = run_of(deep(), by_decay)
    ckpttool.load_into(new := deep(), save(content), optimizer=(resumed := regrouped(new)))
    (oracle := regrouped(old)).state.update(
        {p: optimizer.state[p] for p in of(old, *"abc", "head")}
    )
    assert_goes_on_alike(old, oracle, new, resumed)


def test_settings_follow_their_groups_and_the_scheduler_goes_on(save):
    def trainer(model, step=1):
        groups = [{"params": of(model, "head"), "lr": np.float64(0.1)}, {"params": of(model, "a")}]
        optimizer = optim.Adam(groups[::step], 0.02)
        return model, optimizer, optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])

    def epochs(model, optimizer, scheduler):
        for _ in range(2):
            train(model, optimizer), scheduler.step()

    epochs(*(old := trainer(filled(deep()))))
    path = save({name: part.state_dict() for name, part in zip("mos", old, strict=True)})
    new, resumed, _ = trainer(deep(), -1)
    ckpttool.load_into(new, path, optimizer=resumed)
    assert [group["initial_lr"] for group in resumed.param_groups] == [0.02, 0.1]

    new, resumed, scheduler = trainer(deep())
    scheduler.load_state_dict(ckpttool.load_into(new, path, optimizer=resumed).extras["s"])
    epochs(*old), epochs(new, resumed, scheduler)
    assert torch.equal(new(ROWS), old[0](ROWS))


@pytest.mark.parametrize(
    ("new", "options", "gone"),
    [
        (lambda: deep(classes=2), {"adapt": True}, "head"),
        (lambda: deep(classes=2), {"strict": False}, "head"),
        (deep, {"exclude": "b.*"}, "b"),
        (
            lambda: Holder(**{k: v for k, v in deep().named_children() if k != "b"}),
            {"exclude": "b.*"},
            "b",
        ),
        (
            lambda: Holder(x=nn.Linear(5, 5), **dict(deep().named_children())),
            {"exclude": "x.*"},
            "x",
        ),
    ],
)
def test_a_layer_that_is_replaced_removed_or_added_has_no_state(save, new, options, gone):
    old, optimizer, content = run_of(deep(), by_decay)
    resumed = by_decay(new := new())
    sum(one.sum() for one in new.parameters()).backward()
    resumed.step()  # what it had goes too
    ckpttool.load_into(new, save(content), optimizer=resumed, **options)
    wanted = {k: v for k, v in states(old, optimizer).items() if not k.startswith(f"{gone}.")}
    assert_identical(states(new, resumed), wanted)


def language(words=9):
    model = Chain({"embed": nn.Embedding(words, 6), "mix": nn.Linear(6, 6)})
    model.lm_head = nn.Linear(6, words, bias=False)
    model.lm_head.weight = model.embed.weight
    model.paths.append("lm_head")
    return model


@pytest.mark.parametrize("is_copied", [False, True])
def test_tied_weights_have_one_state_unless_they_are_resized(save, is_copied):
    train(old := filled(language()), optimizer := optim.Adam(old.parameters()), torch.arange(9))
    weights = {k: v.clone() if is_copied else v for k, v in old.state_dict().items()}
    path, wanted = save({"model": weights, "opt": optimizer.state_dict()}), states(old, optimizer)

    resumed = optim.Adam(a_group_each(new := language()))
    ckpttool.load_into(new, path, optimizer=resumed)
    assert_identical(states(new, resumed), wanted)

    resumed = optim.Adam((new := language(12)).parameters())
    ckpttool.load_into(new, path, optimizer=resumed, adapt=True)
    assert_identical(states(new, resumed), {k: v for k, v in wanted.items() if "mix" in k})


def square(declared=None):
    return linears("a", "b", "c", declared=declared)


def adam(*groups, rates=(0.05, 0.01)):
    pairs = list(zip(groups, rates, strict=False))
    return lambda m: optim.Adam([{"params": of(m, *own), "lr": lr} for own, lr in pairs])


@pytest.mark.parametrize(
    ("before", "after", "declared"),
    [
        (adam("abc"), adam("cba"), "cba"),  # parameters() of a reordered model, or a list by hand
        (adam("abc"), adam("cba"), "abc"),
        (adam("b"), adam("abc"), "abc"),
        (adam("b", "ac"), adam("abc"), "abc"),
        (adam("a", "b"), adam("b", "a", rates=(0.01, 0.05)), "abc"),
        (adam("a", "b"), adam("b", "a"), "bac"),
        (adam("b", "a"), adam("a", "b"), "bac"),  # a loop from the last layer to the first
    ],
)
def test_what_shapes_leave_open_is_refused(before, after, declared):
    new = square(declared)
    assert refused(new, run_of(square(), before)[2], after(new)) == "optimizer-unplaced"


def test_the_hint_for_a_reordered_model_leads_on(save):
    old, optimizer, content = run_of(square())
    new = square("cba")
    ckpttool.fix(save(content), path := save({}, "b.pth"), force=True, keep_container=True,
                 model=new, optimizer=optim.Adam)  # fmt: skip
    ckpttool.load_into(new, path, optimizer=(resumed := optim.Adam(new.parameters())))
    assert_goes_on_alike(old, optimizer, new, resumed)


@pytest.mark.parametrize("make", [adam("b", "ac"), adam("c", "a")])
def test_groups_that_are_built_as_in_training_resume(make):
    old, optimizer, content = run_of(square(), make)
    ckpttool.load_into(new := square(), content, optimizer=(resumed := make(new)))
    assert_goes_on_alike(old, optimizer, new, resumed)


def test_shapes_place_a_list_by_hand_but_no_bias_before_its_matrix():
    def build():
        return linears("a", "b", "c", widths=[6, 5, 5, 4])

    old, optimizer, content = run_of(build(), adam("cba"))
    ckpttool.load_into(new := build(), content, optimizer=(resumed := adam("abc")(new)))
    assert_goes_on_alike(old, optimizer, new, resumed)
    content = run_of(build(), lambda model: optim.Adam([*model.parameters()][::-1]))[2]
    assert refused(new, content, resumed) == "optimizer-unplaced"


def test_a_list_by_hand_does_not_show_where_a_frozen_layer_was():
    old, new = (linears("a", "b", "c", "d", widths=[6, 5, 5, 5, 4]) for _ in range(2))
    assert refused(new, run_of(old, adam("dcba"))[2], adam("dca")(new)) == "optimizer-unplaced"
    assert refused(new, run_of(old, adam("dcba"))[2], adam("dba")(new)) == "optimizer-unplaced"


@needs_names
def test_names_settle_any_order(save):
    def named(model):
        return optim.Adam([*model.named_parameters()][::-1], 0.05)

    old, optimizer, content = run_of(nn.DataParallel(square()), named)
    resumed = optim.Adam((new := square("bca")).named_parameters())
    ckpttool.load_into(new, save(content), optimizer=resumed)
    assert resumed.param_groups[0]["param_names"] == list(dict(new.named_parameters()))
    assert_goes_on_alike(old, optimizer, new, resumed)


def test_each_of_several_optimizers_finds_its_own():
    def pair(critic):
        return Holder(generator=deep(), critic=critic())

    for critic in (square, deep):
        old, new = filled(pair(critic)), pair(critic)
        optimizers = [optim.Adam(part.parameters()) for part in old.children()]
        list(map(train, old.children(), optimizers))
        saved = [one.state_dict() for one in optimizers]
        content = {"state_dict": old.state_dict(), "optimizer_states": saved}
        for at, part in enumerate(new.children()):
            resumed, source = optim.Adam(part.parameters()), content
            if critic is deep:
                assert refused(new, content, resumed) == "optimizer-unplaced"
                source = content | {"optimizer_states": saved[at]}
            ckpttool.load_into(new, source, optimizer=resumed)
            assert_identical(states(new, resumed), states(old, optimizers[at]))


def test_a_trainers_folder(save, tmp_path):
    old, optimizer, content = run_of(deep("stem"), by_decay)
    (folder := tmp_path / "checkpoint-3").mkdir()
    save_file(content["model"], folder / "model.safetensors")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 3}))
    new = deep("stem")
    old.b.requires_grad_(False), new.b.requires_grad_(False)
    resumed = by_decay(new, 0.5)
    assert refused(new, folder, resumed) == "no-optimizer"
    save(content["optimizer"], "checkpoint-3/optimizer.pt")
    assert ckpttool.load_into(new, folder, optimizer=resumed).extras == {"global_step": 3}
    assert_goes_on_alike(old, optimizer, new, resumed)


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint(tmp_path):
    old, optimizer, content = run_of(deep())
    dcp.save(content, checkpoint_id=tmp_path / "run")
    resumed = optim.Adam((new := deep()).parameters())
    assert ckpttool.load_into(new, tmp_path / "run", optimizer=resumed).extras == {"epoch": 3}
    assert_goes_on_alike(old, optimizer, new, resumed)


def test_raw_weights_are_chosen_by_the_user_and_state_takes_the_models_dtype(save):
    old, optimizer, content = run_of(deep())
    path = save(content | {"ema": filled(deep(), 1).state_dict()})
    resumed = optim.Adam((new := deep().double()).parameters())
    assert refused(new, path, resumed) == "ambiguous-weights"
    ckpttool.load_into(new, path, select="model", optimizer=resumed)
    (oracle := optim.Adam(old.double().parameters())).load_state_dict(optimizer.state_dict())
    assert_identical(resumed.state_dict(), oracle.state_dict())


@pytest.mark.parametrize("is_training", [True, False])
def test_a_schedule_free_optimizer_goes_on_in_other_groups(save, is_training):
    kind = pytest.importorskip("schedulefree").AdamWScheduleFree
    (optimizer := kind((old := filled(deep())).parameters(), 0.05)).train()
    train(old, optimizer)
    optimizer.train() if is_training else optimizer.eval()
    path = save({"model": old.state_dict(), "optimizer": optimizer.state_dict()})
    resumed = kind(a_group_each(new := deep()), 0.05)
    ckpttool.load_into(new, path, optimizer=resumed)
    optimizer.train(), resumed.train()
    assert_goes_on_alike(old, optimizer, new, resumed)


def test_a_refusal_changes_neither(save):
    _, optimizer, content = run_of(deep())
    new, resumed, _ = run_of(deep(), by_decay)
    flip_a_bit_of(content["optimizer"]["state"][2]["exp_avg"], path := save(content))
    assert refused(new, path, resumed) == "damaged"
    flip_a_bit_of(content["model"]["c.weight"], path := save(content))
    assert refused(new, path, resumed) == "damaged"  # found once the optimizer was loaded
    assert refused(new, content["model"], resumed) == "no-optimizer"
    assert refused(new, content, optimizer) == "bad-optimizer"
    assert refused(new, run_of(deep(), adam("a"))[2], adam(["head"])(new)) == "no-optimizer"
    strong = optim.Adam(a_group_each(new), amsgrad=True)
    assert refused(new, content, strong) == "optimizer-unplaced"
    content["optimizer"]["param_groups"][0]["hook"] = os.getcwd
    assert refused(new, save(content), optim.Adam(new.parameters())) == "unsupported-value"
    del content["optimizer"]["param_groups"][0]["hook"], content["optimizer"]["state"][1]["step"]
    assert refused(new, content, resumed) == "optimizer-unplaced"
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load_into(new, content, optimizer=optim.Adam)
    assert caught.value.code == "usage"


def test_state_that_cannot_follow_is_refused():
    content = run_of(linears("a", "b", widths=[6, 5, 4]))[2]
    new = linears("a", "b", widths=[6, 5, 4], layer=Conv1D)
    assert refused(new, content, optim.Adam(new.parameters()), auto=True) == "optimizer-unplaced"
    content = run_of(deep(), lambda model: KINDS["LBFGS"](model.parameters()))[2]
    new = deep()
    assert refused(new, content, optim.LBFGS(of(new, "head"))) == "optimizer-unplaced"
    resumed = optim.LBFGS(new.parameters())
    assert refused(new, content, resumed, exclude="head.*") == "optimizer-unplaced"


def sgd(*groups, **settings):
    """Each group is a layer with its rate."""
    return lambda model: optim.SGD(
        [{"params": of(model, layer), "lr": lr} for layer, lr in groups], 1.0, **settings
    )


def rates(model, optimizer):
    found = {id(one): group["lr"] for group in optimizer.param_groups for one in group["params"]}
    return {key[:-7]: found[id(one)] for key, one in model.named_parameters()
            if id(one) in found and key.endswith("weight")}  # fmt: skip


def decayed(make, how):
    """A run whose rates have been halved."""
    old, optimizer, _ = run_of(deep(), make)
    if how == "scheduler":
        optim.lr_scheduler.StepLR(optimizer, 1)  # it notes each initial_lr
    for group in optimizer.param_groups:
        group["lr"] /= 2
    return old, optimizer, {"model": old.state_dict(), "optimizer": optimizer.state_dict()}


HEAD, BODY = ("head", 0.1), ("a", 0.001)


@pytest.mark.parametrize("how", ["scheduler", "plateau"])  # which notes no initial_lr
@pytest.mark.parametrize("after", [sgd(HEAD, BODY), sgd(BODY, HEAD)])
def test_groups_without_state_are_known_by_their_rates(save, how, after):
    old, optimizer, content = decayed(sgd(HEAD, BODY), how)
    ckpttool.load_into(new := deep(), path := save(content), optimizer=(resumed := after(new)))
    assert rates(new, resumed) == {"head": 0.05, "a": 0.0005}
    ckpttool.fix(path, fixed := save({}, "b.pth"), force=True, keep_container=True, model=deep,
                 optimizer=after)  # fmt: skip
    (other := after(new)).load_state_dict(torch.load(fixed, weights_only=True)["optimizer"])
    assert rates(new, other) == rates(new, resumed)
    assert_goes_on_alike(old, optimizer, new, resumed)


@pytest.mark.parametrize(
    ("before", "after", "wanted"),
    [
        (sgd(HEAD), sgd(HEAD), {"head": 0.05}),
        (sgd(HEAD), sgd(BODY), None),
        (sgd(HEAD), sgd(BODY, HEAD), {"a": 0.001, "head": 0.05}),
        (sgd(HEAD, BODY), sgd(BODY), {"a": 0.0005}),
        (sgd(HEAD, BODY), sgd(("b", 0.3)), {"b": 0.3}),
        (sgd(HEAD, BODY), sgd(("a", 0.2), ("head", 0.3)), None),
        (sgd(BODY, ("head", 0.001)), sgd(("b", 0.3), ("c", 0.3)), None),
    ],
)
def test_sizes_alone_give_no_group_a_rate(before, after, wanted):
    content, resumed = decayed(before, "scheduler")[2], after(new := deep())
    if wanted is None:
        assert refused(new, content, resumed) == "optimizer-unplaced"
    else:
        ckpttool.load_into(new, content, optimizer=resumed)
        assert rates(new, resumed) == wanted


def test_other_settings_tell_groups_without_state_apart():
    def make(model, step=1, lr=0.1):
        groups = [{"params": of(model, "head"), "weight_decay": 0.1}, {"params": of(model, "a")}]
        return optim.SGD(groups[::step], lr)

    old, optimizer, content = run_of(deep(), make)
    ckpttool.load_into(new := deep(), content, optimizer=(resumed := make(new, -1, 0.7)))
    assert_goes_on_alike(old, optimizer, new, resumed)


def test_groups_without_state_beside_one_with_state():
    def make(model, *groups):
        optimizer = sgd(*groups)(model)
        optimizer.add_param_group({"params": of(model, "b"), "lr": 0.01, "momentum": 0.9})
        return optimizer

    old, optimizer, content = run_of(deep(), lambda model: make(model, HEAD, BODY))
    ckpttool.load_into(new := deep(), content, optimizer=(resumed := make(new, BODY, HEAD)))
    assert_goes_on_alike(old, optimizer, new, resumed)


def test_a_spec_whose_groups_of_one_shape_traded_places_is_refused(save):
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.fix(save(run_of(square(), adam("a", "b"))[2]), keep_container=True, model=square,
                     optimizer=adam("b", "a", rates=(0.01, 0.05)))  # fmt: skip
    assert caught.value.code == "optimizer-unplaced"


def test_an_unfrozen_group_does_not_get_the_rate_of_a_frozen_one():
    content = run_of(deep(), sgd(HEAD, BODY, momentum=0.9))[2]
    resumed = sgd(HEAD, ("norm", 0.3), momentum=0.9)(new := deep())
    ckpttool.load_into(new, content, optimizer=resumed)
    assert rates(new, resumed) == {"head": 0.1, "norm": 0.3}


def selected_by(hint):
    return re.findall("select='(.*?)'", hint)[-1]


@pytest.mark.parametrize(
    ("layout", "average"),
    [
        (lambda raw, mean: {"state_dict": mean, "current_model_state": raw}, "state_dict"),
        (
            lambda raw, mean: {
                "state_dict": raw,
                "callbacks": {"SWA": {"n_averaged": 3, "average_model_state": mean}},
            },
            "callbacks/SWA",
        ),
        (lambda raw, mean: {"net": raw, "ema": mean}, "ema"),
        (lambda raw, mean: {"net": raw, "smooth": mean | {"n_averaged": torch.tensor(3)}}, None),
    ],
)
def test_training_resumes_from_the_raw_weights(save, layout, average):
    old, optimizer, content = run_of(deep())
    mean = filled(deep(), 1)
    mean = mean.state_dict() if average else Holder(module=mean).state_dict()
    path = save(layout(content["model"], mean) | {"optimizer": content["optimizer"]})
    resumed = optim.Adam((new := deep()).parameters())
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load_into(new, path, optimizer=resumed)
    with pytest.warns(ckpttool.CheckpointWarning):
        notes = ckpttool.load_into(new, path, optimizer=resumed, select=average or "smooth").notes
    (hint,) = (note.hint for note in notes if note.code == "average-resumed")
    assert selected_by(hint) == selected_by(caught.value.hint)
    ckpttool.load_into(new, path, optimizer=resumed, select=selected_by(hint))
    assert_goes_on_alike(old, optimizer, new, resumed)


def test_a_hint_repeats_only_what_the_user_allowed(save):
    path = save(run_of(deep())[2])
    os.truncate(path, os.path.getsize(path) - 100)
    hints = []
    for options in ({}, {"optimizer": optim.Adam((new := deep()).parameters())}):
        with pytest.raises(ckpttool.CheckpointError) as caught:
            ckpttool.load_into(new, path, **options)
        hints.append(caught.value.hint)
    assert hints[0] == hints[1] and "salvage=True" in hints[0]


@pytest.mark.parametrize("was_there", [True, False])
@pytest.mark.parametrize("place", ["first", "last", "apart"])
def test_a_parameter_outside_the_model(save, was_there, place):
    def make(model, *others):
        own = trainable(model)
        lists = {"first": [[*others, *own]], "last": [[*own, *others]], "apart": [own, others]}
        return optim.Adam([{"params": one} for one in lists[place] if one])

    (scale := nn.Parameter(torch.ones(()))).grad = torch.ones(())
    old, optimizer, content = run_of(deep(), lambda model: make(model, *[scale] * was_there))
    wanted, path = optimizer.state.get(scale, {}), save(content)
    resumed = make(new := deep(), other := nn.Parameter(torch.ones(())))

    result = ckpttool.load_into(new, path, optimizer=resumed)

    assert ("fresh-state" in codes(result)) != was_there
    assert_identical(states(new, resumed), states(old, optimizer))
    assert_identical(resumed.state.get(other, {}), wanted)
    ckpttool.fix(path, fixed := save({}, "b.pth"), force=True, keep_container=True, model=deep,
                 optimizer=lambda model: make(model, other))  # fmt: skip
    saved = torch.load(fixed, weights_only=True)["optimizer"]
    assert_identical(saved["state"], resumed.state_dict()["state"], ordered=False)
    new.head = nn.Linear(5, 4)  # so the optimizer holds the old one
    assert refused(new, path, resumed) == "bad-optimizer"


def test_weights_and_optimizer_in_two_files(save):
    old, optimizer, content = run_of(deep())
    save(content["optimizer"], "optimizer.pt")
    resumed = optim.Adam((new := deep()).parameters())
    ckpttool.load_into(new, save(content["model"], "model.pth"), optimizer=resumed)
    assert_goes_on_alike(old, optimizer, new, resumed)
