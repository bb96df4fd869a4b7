"""Sound files of rarer kinds: old TorchScript, nested checkpoints, large buffers, edited data."""

import io
import pickle
import re
import zipfile

import joblib
import numpy as np
import pytest
import torch
from torch import nn

import ckpttool
from ckpttool._base import limits
from tests.models import Holder, trained
from tests.oracle import CAN_SCRIPT, assert_identical, flip_a_bit_of, pasted, rezip, stock_load
from tests.samples import write_shards

needs_script = pytest.mark.skipif(not CAN_SCRIPT, reason="this torch cannot make TorchScript")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@needs_script
def test_torchscript_of_2020_keeps_its_buffers(net, fixed, tmp_path):
    def as_in_2020(name, data):
        if name.endswith(".py"):
            data = re.sub(rb"  __buffers__ = .*\n", b"", data)
            data = re.sub(rb"(running_\w+|num_batches_tracked) : .*", rb"\1 : Tensor", data)
        if name.endswith("data.pkl"):  # a sixth field in each storage's id
            data, count = re.subn(rb"(?s)(K.)tQ", rb"\1NtQ", data)
            assert count == len(net.state_dict())
        return name, data

    torch.jit.script(net).save(str(tmp_path / "new.pt"))
    rezip(tmp_path / "new.pt", tmp_path / "old.pt", edit=as_in_2020)
    assert_identical(fixed("old.pt"), net.state_dict())


def as_bytes(value, **options):
    stream = io.BytesIO()
    torch.save(value, stream, **options)
    return stream.getvalue()


PACKERS = [
    pickle.dumps,
    as_bytes,
    lambda value: as_bytes(value, _use_new_zipfile_serialization=False),
    lambda value: as_bytes({"again": pickle.dumps(value)}),
]


@pytest.mark.parametrize("pack", PACKERS)
def test_a_nested_checkpoint_counts_where_nothing_else_holds_weights(net, tmp_path, run_cli, pack):
    inside = {"module_": net, "criterion__weight": torch.ones(3)}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"lr": 0.1, "attributes": pack(inside)}))
    assert "nested-checkpoint" in run_cli("fix", "a.pkl", "-o", "out.pth", "--json").codes
    assert_identical(stock_load(tmp_path / "out.pth"), net.state_dict())


def test_a_nested_checkpoint_beside_weights_counts_only_when_selected(net, save, fixed, run_cli):
    other = trained(1).state_dict()
    source = save({"model": net.state_dict(), "best": as_bytes({"model": other})})
    assert_identical(fixed(source, "--select", "model"), net.state_dict())
    note = run_cli("fix", source, "--json", expect=2).json["error"]
    assert note["code"] == "nested-left-behind"
    for path in ("best", pasted(note["hint"], "--select", 1)[1]):
        assert_identical(fixed(source, "--select", path), other)
    run_cli("fix", source, "--keep-container", "-o", "kept.pth")
    kept, before = (torch.load(path, weights_only=False) for path in ("kept.pth", source))
    assert kept["best"] == before["best"]


def test_nested_checkpoints_that_are_several_damaged_or_too_many(net, save, refusal):
    first, second = as_bytes(net.state_dict()), as_bytes(trained(1).state_dict())
    assert refusal("fix", save({"a": first, "b": second})) == "ambiguous-weights"
    assert refusal("fix", save({"a": first[:-100]})) == "truncated"
    for _ in range(limits.NESTED_CHECKPOINTS + 1):
        first = pickle.dumps([first])
    assert refusal("fix", save([first])) == "limit"


@needs_script
def test_a_module_that_keeps_a_child_as_torchscript_bytes_is_named(save, run_cli):
    def scripted(module):
        stream = io.BytesIO()
        torch.jit.save(torch.jit.script(module), stream)
        return stream.getvalue()

    model = Holder(conv=nn.Linear(2, 2))
    model.conv.__codegen__ = {"lost": scripted(nn.Linear(1, 1)), "empty": scripted(nn.ReLU())}
    error = run_cli("fix", save(model), "--json", expect=2).json["error"]
    assert error["code"] == "scripted-part"
    assert "conv.lost" in error["message"] and "empty" not in error["message"]


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}]
)
def test_a_buffer_past_the_pickles_limit_is_left_unread(
    net, save, fixed, run_cli, refusal, monkeypatch, tmp_path, options
):
    monkeypatch.setattr(limits, "PICKLE_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "HUGE_PICKLE_OPCODE_BYTES", 1 << 19)
    replay = np.full(2 << 20, 255, np.uint8)
    source = save({"model": net.state_dict(), "replay": replay}, **options)
    assert_identical(fixed(source), net.state_dict())
    run_cli("fix", source, "--keep-container", "-o", "kept.pth")
    assert (torch.load(tmp_path / "kept.pth", weights_only=False)["replay"] == replay).all()
    assert refusal("fix", save({"steps": list(range(400_000))}, **options)) == "limit"


def test_a_file_edited_in_place_needs_no_verify(net, save, run_cli, refusal, tmp_path):
    source = save(net.state_dict())
    flip_a_bit_of(net.stem.weight, source)
    assert refusal("fix", source) == refusal("inspect", source, "--stats") == "damaged"

    assert run_cli("fix", source, "--no-verify", "--json").codes == ["not-verified"]

    assert zipfile.ZipFile(tmp_path / "a.fixed.pth").testzip() is None
    assert_identical(ckpttool.load(tmp_path / "a.fixed.pth"), stock_load(source))
    run_cli("diff", "a.fixed.pth", source, "--no-verify")
    run_cli("inspect", source, "--stats", "--no-verify")
    run_cli("average", source, source, "-o", "mean.pth", "--no-verify")


def test_a_folder_with_only_a_variants_index(net, fixed, tmp_path):
    index = write_shards(tmp_path / "model", net.state_dict())
    index.rename(index.with_name("model.safetensors.index.fp16.json"))
    assert_identical(fixed("model"), net.state_dict(), ordered=False)
    other = trained(1).state_dict()
    torch.save(other, tmp_path / "model" / "pytorch_model.bin")
    assert_identical(fixed("model"), other)


def test_a_jagged_tensor_survives(save, run_cli, refusal, tmp_path):
    rows = [torch.randn(2, 3), torch.randn(4, 3)]
    state = {"a.rows": torch.nested.nested_tensor(rows, layout=torch.jagged)}
    try:
        source = save(state)
    except Exception:
        pytest.skip("this torch cannot save a jagged tensor")
    run_cli("fix", source)
    import torch._dynamo as _  # noqa: F401  (torch.load allows its class once this is imported)

    stock = torch.load(tmp_path / "a.fixed.pth", weights_only=torch.__version__ >= "2.6")
    for loaded in (ckpttool.load(source), stock):
        assert_identical(dict(enumerate(loaded["a.rows"].unbind())), dict(enumerate(rows)))
    assert ckpttool.diff(source, state).ok
    assert refusal("convert", source, "out.safetensors") == "unsupported-value"


def test_a_joblib_file_is_named_and_not_called_damaged(net, refusal, tmp_path):
    joblib.dump({"classes": np.arange(9), "model": net.state_dict()}, tmp_path / "a.joblib")
    assert refusal("inspect", "a.joblib") == "unsupported-format"
