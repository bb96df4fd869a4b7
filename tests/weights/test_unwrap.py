import pickle
import random
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn import DataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import ckpttool
from tests.models import Gain, Holder, Net, trained
from tests.oracle import assert_identical, pasted, snapshot, stock_load


def parallel(model):
    return DataParallel(model).cpu()


def ddp(model):
    return DistributedDataParallel(model, broadcast_buffers=False)


def averaged(model):
    swa = AveragedModel(model)
    swa.update_parameters(model)
    return swa


def compiled(model):
    return torch.compile(model, backend="eager")


def test_swa_over_ddp_loads_in_stock_torch(process_group, net, save, run_cli, tmp_path):
    source = save(averaged(ddp(net)).module.state_dict(), "swa_model.pth")
    original = source.read_bytes()
    with pytest.raises(RuntimeError, match="Unexpected key"):
        Net().load_state_dict(stock_load(source))

    run_cli("fix", "swa_model.pth")

    model = Net()
    model.load_state_dict(stock_load(tmp_path / "swa_model.fixed.pth", mmap=True), strict=True)
    assert_identical(model.state_dict(), net.state_dict())
    assert source.read_bytes() == original


@pytest.mark.parametrize("seed", range(40))
def test_any_stack_of_wrappers_unwraps_to_the_plain_model(process_group, save, fixed, seed):
    rng, model = random.Random(seed), trained(seed)
    plain = snapshot(model)
    if rng.random() < 0.5:
        model.blocks = rng.choice([averaged, checkpoint_wrapper, compiled])(model.blocks)
    stack = [rng.choice([parallel, ddp, averaged, compiled]) for _ in range(rng.randrange(5))]
    for wrap in stack:
        model = wrap(model)

    state = fixed(save(model.state_dict()))

    assert_identical(state, plain)
    assert state._metadata == plain._metadata


def test_fsdp_leaves_its_name_in_metadata_alone(process_group, net, save, fixed):
    plain = snapshot(net)
    model = FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=True)
    state = fixed(save(model.state_dict()))
    assert_identical(state, plain)
    assert state._metadata == plain._metadata


def test_a_dict_built_by_hand_loses_its_checkpoint_wrapper(net, save, fixed):
    plain = {key: value.detach() for key, value in net.named_parameters()}
    net.blocks = checkpoint_wrapper(net.blocks)
    assert_identical(fixed(save(dict(net.named_parameters()))), plain)


@pytest.mark.parametrize("wrap", [lambda model: model, parallel, averaged])
@pytest.mark.parametrize(
    "factory",
    [
        lambda: Holder(module=Net(), out=nn.Linear(2, 2)),
        lambda: Holder(module=Net(), act=nn.ReLU()),
        lambda: Holder(module=Net(), head=nn.Linear(6, 3)),
        lambda: Holder(fusion_module=Net()),
        lambda: Holder(module=nn.Parameter(torch.ones(2))),
    ],
)
def test_real_children_named_module_stay(save, fixed, factory, wrap):
    model = factory()
    assert_identical(fixed(save(wrap(model).state_dict())), model.state_dict())


def test_a_real_buffer_named_n_averaged_stays(net, save, fixed):
    net.register_buffer("n_averaged", torch.tensor(7))
    assert_identical(fixed(save(averaged(net).state_dict())), net.state_dict())


def test_an_inner_module_is_left_and_never_called_clean(net, save, run_cli, fixed):
    plain = snapshot(net)
    net.blocks = parallel(net.blocks)
    source = save(net.state_dict())

    result = run_cli("fix", source, "--json")

    assert result.codes == ["inner-module"] and not result.json["result"]["clean"]
    assert_identical(fixed(source), net.state_dict())
    assert_identical(fixed(source, "--rename", "blocks.module", "blocks"), plain)
    with pytest.warns(ckpttool.CheckpointWarning, match="blocks"):
        ckpttool.load(source)


def test_no_unwrap_keeps_the_keys(net, save, fixed):
    state = averaged(net).state_dict()
    assert_identical(fixed(save(state), "--no-unwrap"), state)


@pytest.mark.parametrize("flags", [(), ("--rename", "old", "new"), ("--rename", "re:^old", "new")])
def test_module_versions_follow_their_keys(save, fixed, flags):
    model = trained(factory=lambda: Holder(old=Holder(inner=Gain(), act=nn.ReLU())))
    target = Holder(**{"new" if flags else "old": Holder(inner=Gain(), act=nn.ReLU())})

    state = fixed(save(parallel(model).state_dict()), *flags)
    target.load_state_dict(state)

    assert torch.equal(next(target.parameters()), model.old.inner.gain)
    assert state._metadata == target.state_dict()._metadata


@pytest.mark.parametrize("keys_are_wrapped", [True, False])
def test_metadata_left_stale_by_hand_is_mended(net, save, fixed, keys_are_wrapped):
    plain, wrapped = net.state_dict(), parallel(net).state_dict()
    stale = OrderedDict(wrapped if keys_are_wrapped else plain)
    stale._metadata = (plain if keys_are_wrapped else wrapped)._metadata
    state = fixed(save(stale))
    assert_identical(state, plain)
    assert state._metadata == plain._metadata


def test_keys_that_collide_are_refused(save, run_cli):
    source = save({"_orig_mod.w": torch.ones(2), "w": torch.zeros(2)})
    assert run_cli("fix", source, "--json", expect=2).error == "collision"
    assert "collision" in run_cli("inspect", source, "--json").codes


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("wrap", [parallel, ddp, lambda m: averaged(ddp(m)), compiled])
def test_pickled_modules_give_their_state_dict(process_group, net, save, fixed, wrap, legacy):
    net.register_buffer("scratch", torch.ones(2), persistent=False)
    plain = snapshot(net)
    net.blocks = parallel(net.blocks)  # its class settles what a state dict could not
    try:
        source = save(wrap(net), _use_new_zipfile_serialization=not legacy)
    except (TypeError, AttributeError, pickle.PicklingError):
        pytest.skip("this torch cannot pickle that wrapper")
    assert_identical(fixed(source), plain)


def test_a_pickled_module_needs_no_class_and_keeps_a_real_sole_child(net, save, fixed):
    model = Holder(module=net)
    source = save(parallel(model), _use_new_zipfile_serialization=False)
    source.write_bytes(source.read_bytes().replace(b"tests.models", b"gone.forever"))
    assert_identical(fixed(source), model.state_dict())


@pytest.mark.parametrize("container", [False, True])
def test_a_score_saved_beside_wrapped_keys_is_a_doubt_and_not_clean(
    net, save, run_cli, fixed, container
):
    state = parallel(net).state_dict()
    state["best_acc"] = torch.tensor(0.9)
    path = save({"net": state} if container else state)

    report = run_cli("fix", path, "--json").json
    note = report["notes"][-1]
    assert note["code"] == "leading-module" and not report["result"]["clean"]
    with pytest.warns(ckpttool.CheckpointWarning, match="best_acc"):
        ckpttool.load(path)
    Net().load_state_dict(fixed(path, *pasted(note["hint"], "--select", 1)), strict=True)


def test_a_real_module_child_names_its_sibling(save, run_cli):
    path = save(Holder(module=nn.Linear(2, 2), head=nn.Linear(2, 2)).state_dict())
    said = run_cli("fix", path).said
    assert "is clean" in said and "head stands beside it" in said


def test_one_rule_removes_every_inner_module(save, run_cli, fixed):
    def build(wrap):
        return Holder(a=wrap(wrap(nn.Linear(2, 2))), b=wrap(Holder(c=wrap(nn.Linear(2, 2)))))

    path = save(build(parallel).state_dict())
    (note,) = run_cli("fix", path, "--json").json["notes"]
    state = fixed(path, *pasted(note["hint"], "--rename", 2))
    build(lambda model: model).load_state_dict(state, strict=True)


def test_the_rule_for_inner_modules_spares_a_real_child(save, run_cli, fixed):
    real = Holder(module=nn.Linear(2, 2), head=nn.Linear(2, 2))
    path = save(
        Holder(a=parallel(nn.Linear(2, 2)), b=parallel(nn.Linear(2, 2)), c=real).state_dict()
    )
    (note,) = run_cli("fix", path, "--json").json["notes"]
    assert {"a.bias", "c.module.bias"} <= fixed(path, *pasted(note["hint"], "--rename", 2)).keys()
