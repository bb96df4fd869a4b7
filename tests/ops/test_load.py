import argparse
import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import ckpttool
from tests.models import Gain, Holder, Labelled, Language, Net, trained
from tests.oracle import assert_identical, flip_a_bit_of, snapshot, stock_load


def refused(model, source, error=ckpttool.CheckpointError, **options):
    """The error, once it is certain that the model did not change."""
    before = snapshot(model)
    with pytest.raises(error) as caught:
        ckpttool.load_into(model, source, **options)
    assert_identical(model.state_dict(), before)
    return caught.value


def test_loaded_tensors_own_their_memory(net, save, capfd):
    source = save(nn.DataParallel(net).state_dict())
    state = ckpttool.load(source)
    source.write_bytes(bytes(source.stat().st_size))
    assert_identical(state, net.state_dict())
    assert state._metadata == net.state_dict()._metadata
    assert capfd.readouterr() == ("", "")


def test_a_mapping_is_never_changed_or_shared(net):
    given = nn.DataParallel(net).state_dict()
    before = copy.deepcopy(given)
    state = ckpttool.load({"model": given, "args": argparse.Namespace()})
    assert_identical(state, net.state_dict())
    Net().load_state_dict(state, assign=True)
    state["stem.weight"].zero_()
    assert_identical(given, before)
    assert given._metadata == before._metadata


def test_load_puts_tensors_on_the_device_or_says_why_not(net, save):
    source = save(net.state_dict())
    assert all(tensor.is_meta for tensor in ckpttool.load(source, device="meta").values())
    with pytest.raises(ckpttool.CheckpointError, match="cuda:99"):
        ckpttool.load(source, device="cuda:99")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_loading_onto_a_gpu_keeps_values_and_ties(save):
    model, target = trained(factory=Language), Language().cuda()
    state = ckpttool.load(save(model.state_dict()), device="cuda")
    ckpttool.load_into(target, state)
    assert state["out.weight"].is_cuda
    assert state["out.weight"].data_ptr() == state["embed.weight"].data_ptr()
    assert_identical(target.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        DistributedDataParallel,
        AveragedModel,
        lambda m: torch.compile(m, backend="eager"),
    ],
)
def test_load_into_takes_wrapped_models(process_group, net, save, wrap):
    model = wrap(Net())
    assert ckpttool.load_into(model, save(nn.DataParallel(net).state_dict())).ok
    assert_identical(next(model.children()).state_dict(), net.state_dict())


def test_load_into_takes_a_fully_sharded_model(process_group, net, save):
    fsdp = pytest.importorskip("torch.distributed.fsdp")
    if not hasattr(fsdp, "fully_shard"):
        pytest.skip("needs torch 2.6")
    model = fsdp.fully_shard(Net(), mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    ckpttool.load_into(model, save(net.state_dict()))
    assert torch.equal(model.stem.weight.full_tensor(), net.stem.weight)


def test_a_mismatch_or_damage_leaves_the_model_as_it_was(net, save):
    source = save(net.state_dict())
    error = refused(Net(classes=10), source, ckpttool.MismatchError)
    assert [change.key for change in error.diff.changes] == ["head.weight", "head.bias"]
    assert "exclude=['head.*']" in str(error)
    assert [c.key for c in copy.deepcopy(error).diff.changes] == ["head.weight", "head.bias"]
    flip_a_bit_of(net.head.weight, source)
    assert "head.weight fails its CRC" in str(refused(Net(), source))


def test_exclude_is_transfer_learning_with_the_rest_strict(net, save):
    model, source = Net(classes=10), save(net.state_dict())
    head = snapshot(model.head)
    assert ckpttool.load_into(model, source, exclude=["head.*"]).ok
    assert_identical(model.head.state_dict(), head)
    assert_identical(model.norm.state_dict(), net.norm.state_dict())
    refused(Net(classes=10, blocks=3), source, ckpttool.MismatchError, exclude=["head.*"])


def test_without_strict_what_fits_is_loaded_unless_nothing_does(net, save):
    model, source = Net(classes=10, blocks=3), save(net.state_dict())
    diff = ckpttool.load_into(model, source, strict=False)
    assert not diff.ok and {change.kind for change in diff.changes} == {"shape", "missing"}
    assert torch.equal(model.stem.weight, net.stem.weight)
    refused(Holder(norm=nn.BatchNorm2d(9)), source, ckpttool.MismatchError, strict=False)


def test_a_meta_model_is_refused(net):
    with pytest.raises(ckpttool.CheckpointError, match="meta device"):
        ckpttool.load_into(Net().to("meta"), net.state_dict())


@pytest.mark.parametrize("strict", [True, False])
def test_one_parameter_under_two_names(strict):
    def build():
        model = nn.Linear(2, 2, bias=False)
        model.sampler = Holder(mu=model.weight)
        return model

    value = torch.randn(2, 2)
    for name in ("weight", "sampler.mu"):
        model = build()
        assert ckpttool.load_into(model, {name: value}, strict=strict).ok
        assert model.sampler.mu is model.weight and torch.equal(model.weight, value)
    assert (
        refused(build(), {"weight": value, "sampler.mu": -value}, strict=strict).code
        == "tie-conflict"
    )


@pytest.mark.parametrize(
    ("values", "dtype", "fits"),
    [
        ([65519.0, float("inf"), float("nan")], torch.float16, True),
        ([65520.0, float("nan")], torch.float16, False),
        ([1e30], torch.bfloat16, True),
        ([127, -128], torch.int8, True),
        ([128], torch.int8, False),
        ([float("nan")], torch.int64, False),
        ([1j], torch.float32, False),
    ],
)
def test_overflow_into_a_narrower_dtype_is_refused(values, dtype, fits):
    model, state = nn.Module(), {"w": torch.tensor(values)}
    model.register_buffer("w", torch.zeros(len(values), dtype=dtype))
    if fits:
        ckpttool.load_into(model, state)
        torch.testing.assert_close(model.w, state["w"].to(dtype), equal_nan=True)
    else:
        assert refused(model, state).code == "overflow"


def test_hooks_versions_and_extra_state_work(save):
    model, target, calls = trained(factory=Labelled), Labelled(), []
    model.labels, model.gain, target.gain = ["cat"], trained(factory=Gain), Gain()
    target.register_load_state_dict_post_hook(lambda *_: calls.append("called"))
    ckpttool.load_into(target, save(nn.DataParallel(model).state_dict()))
    assert_identical(target.state_dict(), model.state_dict())
    assert calls == ["called"]


def test_a_hook_that_raises_is_reported_as_a_partial_load(net):
    model = Net()
    model.head.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ckpttool.CheckpointError, match=r"partly loaded.*ZeroDivisionError"):
        ckpttool.load_into(model, net.state_dict())


def test_a_flag_left_by_assign_does_not_break_ties(save):
    state, model = Language().state_dict(), Language()
    Language().load_state_dict(state, assign=True)
    ckpttool.load_into(model, save(state))
    assert model.out.weight is model.embed.weight


def test_work_on_files_imports_no_torch(samples, tmp_path):
    script = """if True:
        import sys, ckpttool
        from ckpttool._cli.commands import run
        out, first, *others = sys.argv[1:]
        for path in others:
            assert ckpttool.diff(first, path).ok
            assert run(["inspect", path, "--stats"]) == 0
            assert run(["fix", path, "-o", out, "--force"]) == 0
        assert run(["convert", first, out + ".safetensors", "--dtype", "bfloat16"]) == 0
        assert run(["average", first, *others, "-o", out, "--force"]) == run(["--help"]) == 0
        assert "torch" not in sys.modules
    """
    command = [sys.executable, "-c", script, tmp_path / "out", *samples.values()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_what_load_returns_can_be_saved_for_stock_torch(net, save):
    state = ckpttool.load(save(nn.DataParallel(net).state_dict()))
    assert_identical(stock_load(save(state, "again.pth")), net.state_dict())


def test_a_model_built_in_inference_mode_loads(net):
    with torch.inference_mode():
        model = Net()
    ckpttool.load_into(model, net.state_dict())
    assert_identical(model.state_dict(), net.state_dict())


def test_a_lenient_load_warns_if_most_of_the_model_is_left(net):
    state = net.state_dict()
    with pytest.warns(ckpttool.CheckpointWarning):
        result = ckpttool.load_into(Net(), {"head.bias": state["head.bias"]}, strict=False)
    assert [note.code for note in result.notes] == ["mostly-unloaded"]
    assert ckpttool.load_into(Net(classes=7), state, strict=False).notes == []


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_loaded_average_survives_its_next_update(net, device):
    with torch.device(device):
        average = AveragedModel(Net())

    notes = ckpttool.load_into(average, net.state_dict(), device="cpu").notes

    assert [note.code for note in notes] == ["fitted", "counter-raised"]
    average.update_parameters(other := trained(1))
    torch.testing.assert_close(
        average.module.head.weight, (net.head.weight + other.head.weight) / 2
    )
    notes = ckpttool.load_into(average, net.state_dict()).notes
    assert [note.code for note in notes] == ["fitted", "counter-kept"] and average.n_averaged == 2


def test_an_average_that_gets_no_weights_keeps_its_counter(net):
    model = Holder(raw=Net(), mean=AveragedModel(Net()))
    ckpttool.load_into(model, Holder(raw=net).state_dict(), strict=False)
    assert model.mean.n_averaged == 0
