"""Of a save that was cut short, `--salvage` gives what the whole file would have, or nothing."""

import io
import shlex
import struct
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn

import ckpttool
from ckpttool import CheckpointError
from ckpttool._io.salvage import remains
from ckpttool._io.zip import writer
from tests.models import Language, trained
from tests.oracle import assert_identical, flip_a_bit_of, pasted, raw_bytes, rezip, stock_load
from tests.weights import test_schedule_free

LEGACY = {"_use_new_zipfile_serialization": False}
MODEL = "--model", "tests.models:Net"


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def adam_of(model):
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return optimizer.state_dict()


def training(model, **more):
    return {"epoch": 3, "model": model.state_dict(), **more, "optimizer": adam_of(model)}


def inside(data, tensor):
    """A place within that tensor's bytes."""
    return data.index(raw_bytes(tensor)) + tensor.nbytes // 2


def moment(checkpoint):
    return checkpoint["optimizer"]["state"][0]["exp_avg"]


@pytest.fixture
def cut(tmp_path):
    """Save a value as `a.pth`, but only up to the middle of one of its tensors."""

    def write(value, tensor, name="a.pth"):
        data = saved(value)
        (tmp_path / name).write_bytes(data[: inside(data, tensor)])
        return tmp_path / name

    return write


@pytest.fixture
def salvaged(tmp_path):
    """The weights that some bytes give, or None. The plain error must have foretold which."""

    def attempt(data, **options):
        output = tmp_path / "out.pth"
        output.unlink(missing_ok=True)
        try:
            ckpttool.inspect(io.BytesIO(data))
            is_advised = None
        except CheckpointError as error:
            is_advised = "salvage=True" in error.hint
        try:
            ckpttool.fix(io.BytesIO(data), output, salvage=True, **options)
        except CheckpointError:
            assert not is_advised and not output.exists()
            return None
        assert is_advised is not False
        return stock_load(output)

    return attempt


def borders(data, tensors):
    """Places around each header and each end of a tensor, and some all over the file."""
    ends = [data.index(raw_bytes(one)) + one.nbytes for one in tensors]
    headers = [at for at in range(len(data)) if data.startswith(b"PK\x03\x04", at)][:7]
    near = [at + step for at in ends for step in (-3, 0, 1, 6, 16)]
    near += [at + step for at in headers for step in (2, 29, 40)]
    places = {*near, *range(1, len(data), len(data) // 25), len(data) - 30}
    return sorted(at for at in places if at < len(data))


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("is_optimizer_first", [False, True])
def test_a_zip_cut_anywhere_is_whole_or_refused(net, salvaged, has_zeros, is_optimizer_first):
    whole, state = training(net), net.state_dict()
    data = saved(dict(reversed(whole.items())) if is_optimizer_first else whole)
    needed = data.index(raw_bytes(state["head.bias"])) + state["head.bias"].nbytes + 16
    for size in borders(data, [state[key] for key in ("stem.weight", "head.weight", "head.bias")]):
        got = salvaged(data[:size] + bytes(len(data) - size) * has_zeros)
        assert got is not None or size < needed
        if got is not None:
            assert_identical(got, state)


@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_legacy_file_cut_anywhere_is_whole_or_refused(net, salvaged, has_zeros):
    # Its storages lie in the order of their addresses, so the first in the file become the model.
    tensors = [torch.randn(5, n) for n in range(2, 12)]
    first = saved(tensors, **LEGACY)
    tensors.sort(key=lambda one: first.index(raw_bytes(one)))
    state = {f"{n}.weight": one for n, one in enumerate(tensors[3::-1])} | {"e": torch.ones(0)}
    moments = {n: {"exp_avg": one} for n, one in enumerate(tensors[4:])}
    data = saved({"model": state, "optimizer": {"state": moments, "param_groups": []}}, **LEGACY)
    needed = data.index(raw_bytes(tensors[3])) + tensors[3].nbytes
    for size in borders(data, tensors):
        got = salvaged(data[:size] + bytes(len(data) - size) * has_zeros)
        assert (got is not None) == (size >= needed)
        if got is not None:
            assert_identical(got, state)


def test_a_real_legacy_run_is_whole_or_refused(net, salvaged):
    data = saved(training(net), **LEGACY)
    for size in range(len(data), 0, -len(data) // 40):
        if (got := salvaged(data[:size])) is not None or size == len(data):
            assert_identical(got, net.state_dict())


@pytest.mark.parametrize("dump", [lambda state: saved(state, **LEGACY), safetensors.torch.save])
def test_zeros_at_the_end_of_a_file_that_opens(salvaged, dump):
    state = {"w": torch.randn(8, 8)}
    data = dump(state)
    for zeros in (1, 100, state["w"].nbytes):
        assert salvaged(data[:-zeros] + bytes(zeros)) is None
    for usual in (torch.zeros(4), torch.tensor([3]), torch.ones(99, 99).triu(1).bool()):
        assert_identical(salvaged(dump({"w": usual})), {"w": usual})


def test_true_zeros_pass_without_the_flag_as_the_hint_says(run_cli, save, fixed):
    state = {"w": torch.ones(4, 4).triu(1)}
    error = run_cli("fix", save(state, **LEGACY), "--salvage", "--json", expect=2).json["error"]
    assert error["code"] == "damaged" and "--salvage" in error["hint"]
    assert_identical(fixed("a.pth"), state)


@pytest.mark.parametrize("name", ["zip", "legacy", "safetensors", "shards", "module"])
def test_a_sound_file_gets_a_plain_fix(samples, run_cli, name):
    command = "fix", samples[name], "-o", "out.pth", "--force", "--json"
    assert run_cli(*command, "--salvage").json == run_cli(*command).json


@pytest.mark.parametrize("dump", [safetensors.torch.save, lambda state: saved(state, **LEGACY)])
def test_a_hole_that_no_checksum_shows_gets_no_more_than_a_plain_fix(run_cli, tmp_path, dump):
    data = dump(state := {"a.weight": torch.rand(16, 16)})
    start = inside(data, state["a.weight"])
    (tmp_path / "a").write_bytes(data[:start] + bytes(64) + data[start + 64 :])
    command = "fix", "a", "-o", "out.pth", "--force"
    assert run_cli(*command, "--salvage").said == run_cli(*command).said


def test_the_errors_command_can_be_pasted(net, cut, run_cli, tmp_path):
    whole = training(nn.DataParallel(net))
    before = cut(whole, moment(whole), "my run.pth").read_bytes()
    for command in ("inspect", "fix"):
        error = run_cli(command, "my run.pth", "--json", expect=2).json["error"]
        assert error["code"] == "truncated"
    row = run_cli("history", "my run.pth", "--json", expect=1).json["result"]["files"][0]
    assert row["error"] == error

    done = run_cli(*shlex.split(error["hint"].split("`")[1])[1:], "--json")

    (note,) = (note for note in done.json["notes"] if note["code"] == "salvaged")
    assert "optimizer" in note["message"]
    assert_identical(stock_load(tmp_path / "my run.fixed.pth"), net.state_dict())
    assert (tmp_path / "my run.pth").read_bytes() == before
    assert run_cli("fix", "my run.pth", "--salvage", "-o", "my run.pth", "--force", expect=2)
    assert (tmp_path / "my run.pth").read_bytes() == before


def test_a_flipped_bit_among_the_weights_is_refused(net, cut, salvaged):
    whole = training(net)
    flip_a_bit_of(net.stem.weight, source := cut(whole, moment(whole)))
    assert salvaged(source.read_bytes()) is None


@pytest.mark.parametrize("order", [("model", "ema"), ("ema", "model")])
@pytest.mark.parametrize("target", [(), MODEL])
def test_one_set_never_stands_in_for_another(cut, run_cli, refusal, fixed, order, target):
    sets = {name: trained(seed).state_dict() for seed, name in enumerate(order)}
    whole, lost = order
    cut(sets, sets[lost]["head.weight"])

    error = run_cli("fix", "a.pth", "--salvage", *target, "--json", expect=2).json["error"]

    assert error["code"] == "ambiguous-weights" and lost in error["message"]
    choice = pasted(error["hint"], "--select", 1)
    assert_identical(fixed("a.pth", "--salvage", *choice, *target), sets[whole])
    assert refusal("fix", "a.pth", "--salvage", "--select", lost) == "truncated"
    assert f"--salvage --select {whole}`" in run_cli("fix", "a.pth", expect=2).said
    assert "--salvage" not in run_cli("fix", "a.pth", "--select", lost, expect=2).said


def test_an_average_among_the_raw_weights(net, cut, run_cli, refusal, fixed):
    both = nn.ModuleDict({"model": net, "ema": trained(1)})
    cut({"state_dict": both.state_dict()}, both["ema"].head.weight)
    assert refusal("fix", "a.pth", "--salvage") == "truncated"
    assert refusal("fix", "a.pth", "--salvage", *MODEL) == "ambiguous-weights"
    hint = run_cli("inspect", "a.pth", "--json", expect=2).json["error"]["hint"]
    flags = shlex.split(hint.split("`")[1])[3:]
    assert_identical(fixed("a.pth", *flags), net.state_dict())


def test_an_average_that_needs_lost_buffers_is_refused(net, cut, run_cli, refusal):
    cut({"ema": dict(trained(1).named_parameters()), "model": net.state_dict()}, net.stem.weight)
    assert refusal("fix", "a.pth", "--salvage", "--select", "ema") == "truncated"
    assert "--s" not in run_cli("fix", "a.pth", expect=2).said
    assert "--select" not in run_cli("fix", "a.pth", "--salvage", expect=2).said


def test_a_lost_average_without_names_is_warned_of(net, cut, tmp_path):
    shadow = [one.detach() for one in trained(1).parameters()]
    source = cut({"model": net.state_dict(), "ema": {"shadow_params": shadow}}, shadow[0])
    with pytest.warns(ckpttool.CheckpointWarning, match="ema") as warned:
        ckpttool.fix(source, tmp_path / "out.pth", salvage=True)
    assert not any("select" in str(one.message) for one in warned)
    with pytest.raises(CheckpointError):
        ckpttool.fix(source, tmp_path / "ema.pth", salvage=True, select="ema")


def test_a_target_passes_over_a_lost_set_that_is_not_its_own(net, cut, fixed):
    other = trained(factory=Language).state_dict()
    old = {key.replace("blocks", "features"): value for key, value in net.state_dict().items()}
    cut({"generator": old, "critic": other}, other["mix.weight"])
    assert_identical(fixed("a.pth", "--salvage", *MODEL, "--auto"), net.state_dict())


def test_lost_keys_may_be_excluded(net, cut, refusal, fixed):
    cut(net.state_dict(), net.head.weight)
    assert refusal("fix", "a.pth", "--salvage", "--dry-run") == "truncated"
    rest = {key: value for key, value in net.state_dict().items() if "head" not in key}
    assert_identical(fixed("a.pth", "--salvage", "--exclude", "head.*"), rest)


def test_a_schedule_free_run_needs_its_optimizer(cut, run_cli, refusal, fixed):
    model = test_schedule_free.trained()
    optimizer, _ = test_schedule_free.in_train_mode(model)
    cut({"model": model.state_dict(), "optimizer": optimizer}, optimizer["state"][4]["z"])
    assert "--salvage" not in run_cli("fix", "a.pth", expect=2).said
    assert refusal("fix", "a.pth", "--salvage") == "train-mode-weights"
    got = fixed("a.pth", "--salvage", "--allow", "train-mode-weights")
    assert_identical(got, model.state_dict())


def test_a_container_is_kept_only_if_nothing_is_lost(net, cut, refusal, fixed, tmp_path):
    whole = training(net)
    cut(whole, moment(whole))
    assert refusal("fix", "a.pth", "--salvage", "--keep-container", "--dry-run") == "truncated"
    (tmp_path / "a.pth").write_bytes(saved(whole)[:-200])
    assert_identical(fixed("a.pth", "--salvage", "--keep-container"), whole)


def test_a_salvaged_file_is_not_called_clean(net, run_cli, tmp_path):
    (tmp_path / "a.pth").write_bytes(saved(net.state_dict())[:-200])
    assert not run_cli("fix", "a.pth", "--salvage", "--json").json["result"]["clean"]


def test_many_files(net, cut, save, run_cli, tmp_path):
    whole = training(net)
    files = save(whole), cut(whole, moment(whole), "b.pth"), cut(whole, net.head.weight, "c.pth")
    done = run_cli("fix", *files, "--salvage", *MODEL, "--output-dir", "out", "--json", expect=2)
    assert [one["ok"] for one in done.json["result"]["files"]] == [True, True, False]
    for name in ("a.pth", "b.pth"):
        assert_identical(stock_load(tmp_path / "out" / name), net.state_dict())


def test_a_target_file_is_not_salvaged(net, cut, save, refusal):
    whole = training(net)
    like = cut(whole, moment(whole), "b.pth")
    assert refusal("fix", save(whole), "--salvage", "--like", like) == "truncated"


def test_an_archive_that_torch_closed_after_a_failure(net, salvaged, monkeypatch):
    real = torch._C.PyTorchFileWriter

    class Failing:
        def __init__(self, *arguments):
            self.writer = real(*arguments)
            self.write_end_of_file = self.writer.write_end_of_file

        def write_record(self, name, *rest):
            if name == "data/9":
                raise KeyboardInterrupt
            self.writer.write_record(name, *rest)

    monkeypatch.setattr(torch._C, "PyTorchFileWriter", Failing)
    for state, is_whole in ((nn.Linear(2, 2).state_dict(), True), (net.state_dict(), False)):
        with pytest.raises(KeyboardInterrupt):
            torch.save({"model": state, "optimizer": adam_of(net)}, file := io.BytesIO())
        assert zipfile.is_zipfile(file)
        got = salvaged(file.getvalue())
        assert (got is not None) == is_whole
        assert_identical(got or state, state)


def test_a_directory_after_half_an_entry(net, salvaged):
    data = saved(whole := training(net))
    directory = data[data.index(b"PK\x01\x02") :]
    assert_identical(salvaged(data[: inside(data, moment(whole))] + directory), net.state_dict())
    assert salvaged(data[: inside(data, net.head.weight)] + directory) is None


def test_of_several_saves_the_first_is_not_taken_unasked(net, refusal, tmp_path):
    old, new = saved(whole := training(net)), saved(training(trained(1)))
    half = old[: inside(old, moment(whole))]
    for data in (old + new[:-200] + bytes(1 << 16), half + new):
        (tmp_path / "a.pth").write_bytes(data)
        assert refusal("fix", "a.pth", "--salvage") == "several-saves"


def test_bytes_that_look_like_a_zip_mislead_nothing(net, salvaged):
    decoy = saved({"w": torch.ones(3)})
    state = {**net.state_dict(), "blob.data": torch.tensor(list(decoy), dtype=torch.uint8)}
    whole = {"note": "PK\x07\x08" * 9, "model": state, "optimizer": adam_of(net)}
    data = saved(whole, pickle_protocol=4)
    assert_identical(salvaged(data[: inside(data, moment(whole))]), state)


def test_ties_views_and_empty_tensors(salvaged):
    flat, model = torch.randn(40), trained(factory=Language)
    state = model.state_dict() | {"a.t": flat[4:24].view(4, 5).t(), "a.none": torch.ones(0, 2)}
    data = saved(whole := {"model": state, "optimizer": adam_of(model)})
    got = salvaged(data[: inside(data, moment(whole))])
    assert_identical(got, state)
    assert got["out.weight"].data_ptr() == got["embed.weight"].data_ptr()


def test_a_pickled_module(net, cut, fixed):
    whole = {"model": net, "optimizer": adam_of(net)}
    assert_identical(fixed(cut(whole, moment(whole)), "--salvage"), net.state_dict())


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_copy_that_another_tool_zipped(net, salvaged, method):
    rezip(io.BytesIO(saved(training(net))), file := io.BytesIO(), method=method)
    data, entries = file.getvalue(), zipfile.ZipFile(file)
    for key, is_whole in ((12, False), (13, True)):
        size = entries.getinfo(f"archive/data/{key}").header_offset + 47
        for tail in (b"", bytes(999)):
            got = salvaged(data[:size] + tail)
            assert (got is not None) == is_whole
            assert_identical(got or net.state_dict(), net.state_dict())


def test_zip64_entries(net, save, salvaged, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(writer, "_ZIP64_FROM", 100)
        ckpttool.fix(save(whole := training(net)), tmp_path / "b.pth", keep_container=True)
    data = (tmp_path / "b.pth").read_bytes()
    assert struct.pack("<2Q", net.stem.weight.nbytes, net.stem.weight.nbytes) in data
    assert_identical(salvaged(data[: inside(data, moment(whole))]), net.state_dict())


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="an old torch")
def test_a_save_without_crcs(net, salvaged):
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(whole := training(net))
    finally:
        torch.serialization.set_crc32_options(True)
    for tensor, want in ((moment(whole), net.state_dict()), (net.head.bias, {})):
        size = inside(data, tensor)
        assert_identical(salvaged(data[:size] + bytes(len(data) - size)) or {}, want)


def test_safetensors(net, run_cli, refusal, salvaged, tmp_path):
    data = safetensors.torch.save(state := net.state_dict())
    for tail in (b"tail" * 16, bytes(64)):
        assert_identical(salvaged(data + tail), state, ordered=False)
    assert salvaged(data[:-40] + bytes(100)) is None
    (tmp_path / "a").write_bytes(data[:-4])
    error = run_cli("fix", "a", "--salvage", "--json", expect=2).json["error"]
    assert error["code"] == "truncated" and "stem.weight" in error["message"]
    (tmp_path / "a").write_bytes(data + data)
    assert refusal("fix", "a", "--salvage") == "several-saves"


@pytest.mark.parametrize("name", ["pickle", "tar"])
def test_other_formats_keep_their_error(samples, run_cli, tmp_path, name):
    (tmp_path / "a.pth").write_bytes(samples[name].read_bytes()[:2500])
    command = "fix", "a.pth", "--json"
    assert run_cli(*command, "--salvage", expect=2).json == run_cli(*command, expect=2).json


def test_a_file_too_large_for_a_glance_gets_no_advice(net, cut, run_cli, fixed, monkeypatch):
    whole = training(net)
    cut(whole, moment(whole))
    monkeypatch.setattr(remains, "GLANCE_BYTES", 2048)
    error = run_cli("fix", "a.pth", "--json", expect=2).json["error"]
    assert error["code"] == "truncated" and "--salvage" not in error["hint"]
    assert_identical(fixed("a.pth", "--salvage"), net.state_dict())
