import pickle
import struct
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import ckpttool
from ckpttool._io import local
from tests.models import Labelled, Language, trained
from tests.oracle import CAN_SCRIPT, assert_identical, can_save, flip_a_bit_of, rezip, stock_load
from tests.samples import NAMES


@pytest.mark.parametrize("name", NAMES)
def test_every_format_is_told_by_its_content(samples, fixed, net, name):
    ordered = name != "safetensors" and name != "shards"
    assert_identical(fixed(samples[name]), net.state_dict(), ordered=ordered)
    assert_identical(ckpttool.load(samples[name]), net.state_dict(), ordered=ordered)
    assert ckpttool.diff(samples[name], samples["zip"]).ok


@pytest.mark.parametrize("name", NAMES)
def test_reading_and_writing_need_no_linux_only_calls(samples, fixed, net, monkeypatch, name):
    monkeypatch.setattr(local, "_HAS_PREAD", False)
    for call in ("pread", "preadv", "posix_fadvise"):
        monkeypatch.delattr(f"os.{call}", raising=False)
    assert_identical(fixed(samples[name]), net.state_dict(), ordered=False)


def test_the_tar_sample_is_what_torch_reads(samples, net):
    assert_identical(torch.load(samples["tar"], weights_only=False), net.state_dict())


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_any_pickle_protocol(net, save, fixed, protocol, is_zip):
    source = save(net.state_dict(), pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert_identical(fixed(source), net.state_dict())


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("protocol", range(6))
def test_pickle_dump_of_a_state_dict_or_a_module(net, tmp_path, fixed, protocol, whole):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(net if whole else net.state_dict(), protocol))
    assert_identical(fixed("a.pkl"), net.state_dict())


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("folder", ["", "some/where/"])
def test_rezipped_files(save, fixed, tmp_path, method, folder):
    state = {
        "large": torch.randn(900, 700).t(),
        "zeros": torch.zeros(1 << 20),
        "small": torch.ones(2),
    }
    rezip(save(state), tmp_path / "b.pth", method=method, edit=lambda n, d: (folder + n[2:], d))
    with zipfile.ZipFile(tmp_path / "b.pth", "a") as archive:
        archive.writestr("__MACOSX/a/._data.pkl", b"junk")
    assert_identical(fixed("b.pth"), state)


def test_big_endian_files(save, fixed, tmp_path):
    state = {
        "f": torch.randn(5),
        "c": torch.randn(3, dtype=torch.complex64),
        "u": torch.tensor([1, 256]).to(torch.uint16 if can_save(torch.uint16) else torch.int16),
    }

    def swap(name, data):
        width = {"a/data/0": 4, "a/data/1": 4, "a/data/2": 2}.get(name)
        swapped = np.frombuffer(data, f"u{width}").byteswap().tobytes() if width else data
        return name, b"big" if name == "a/byteorder" else swapped

    rezip(save(state), tmp_path / "b.pth", edit=swap)
    assert_identical(fixed("b.pth"), state)


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="needs torch 2.6")
def test_zero_crcs_are_read_but_skipped_data_is_not(net, save, fixed, run_cli, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        source = save(net.state_dict())
    finally:
        torch.serialization.set_crc32_options(True)
    assert_identical(fixed(source), net.state_dict())
    assert zipfile.ZipFile(tmp_path / "fixed.pth").testzip() is None
    with torch.serialization.skip_data():
        source = save(net.state_dict())
    assert "stem.weight was never written" in run_cli("fix", source, expect=2).said


@pytest.mark.parametrize("command", ["fix", "convert", "diff", "inspect"])
@pytest.mark.parametrize("part", [slice(None), slice(-10, None)])
def test_a_flipped_bit_names_its_tensor(save, run_cli, tmp_path, command, part):
    large = torch.randn(700_000)
    good = save({"model": {"ok": torch.ones(2), "fc.weight": large[part]}}, "good.pth")
    source = save(stock_load(good))
    flip_a_bit_of(large, source)
    rest = {"convert": ["b.safetensors"], "diff": [good], "inspect": ["--stats"]}.get(command, [])
    assert "tensor model/fc.weight fails its CRC" in run_cli(command, source, *rest, expect=2).said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.pth", "good.pth"]


@pytest.mark.parametrize("tag", ["cuda:1", "mps"])
def test_device_tags_are_shown_and_written_as_cpu(net, save, fixed, run_cli, tag):
    with mock.patch("torch.serialization.location_tag", return_value=tag):
        source = save(net.state_dict())
    assert f"devices: {tag}" in run_cli("inspect", source).stdout
    assert_identical(fixed(source), net.state_dict())


def test_ties_parameters_and_attributes(save, fixed):
    model = trained(factory=Language)
    model.mix.bias.note = "an attribute"
    state = fixed(save(model.state_dict(keep_vars=True)))
    assert_identical(state, model.state_dict())
    assert state["embed.weight"].data_ptr() == state["out.weight"].data_ptr()
    assert {type(value) for value in state.values()} == {torch.Tensor}


def test_extra_state_survives(save, fixed):
    model = trained(factory=Labelled)
    model.labels = {
        "names": ["module.cat", None],
        "size": torch.Size([2]),
        3: (torch.ones(2), torch.half, 1.5),
    }
    source = save(nn.DataParallel(model).state_dict())
    assert_identical(fixed(source), model.state_dict())
    assert_identical(ckpttool.load(source), model.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_model_loads_and_computes_the_same(save, fixed):
    def build():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 4)))

    model, first, second, batch = build(), build(), build(), torch.randn(2, 8)
    source = save(nn.DataParallel(model).state_dict())
    first.load_state_dict(fixed(source))
    ckpttool.load_into(second, source)
    assert torch.equal(first(batch), model(batch)) and torch.equal(second(batch), model(batch))


def test_a_python_2_file_with_storage_views(tmp_path, fixed):
    def text(raw):
        return b"U" + bytes([len(raw)]) + raw

    def entry(key, view):
        storage = (
            b"("
            + text(b"storage")
            + b"ctorch\nFloatStorage\n"
            + text(b"7")
            + text(b"cpu")
            + b"K\x06"
            + view
        )
        return (
            b"]("
            + text(key)
            + b"ctorch._utils\n_rebuild_tensor\n("
            + storage
            + b"tQK\x01K\x02\x85K\x01\x85tRe"
        )

    entries = entry("é.w".encode(), b"N") + entry(b"view.w", b"(" + text(b"8") + b"K\x03K\x03t")
    weights = b"ccollections\nOrderedDict\n](" + entries + b"e\x85R"
    root = b"\x80\x02}(" + text(b"net") + weights + text(b"blob") + text(b"\xff\xfe") + b"u."
    header = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))
    data = pickle.dumps(["7"], 2) + struct.pack("<q6f", 6, *range(6))
    (tmp_path / "old.pth").write_bytes(header + root + data)

    expected = {"é.w": torch.tensor([1.0, 2.0]), "view.w": torch.tensor([4.0, 5.0])}
    assert_identical(fixed("old.pth"), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.skipif(not CAN_SCRIPT, reason="this torch cannot make TorchScript")
def test_torchscript_gives_what_jit_load_gives(net, fixed, run_cli, tmp_path, how):
    net.register_buffer("offset", torch.ones(2))
    net.plain_attribute = torch.ones(3)
    scripted = (
        torch.jit.script(net)
        if how == "script"
        else torch.jit.trace(net.eval(), torch.ones(1, 3, 8, 8))
    )
    scripted.save(str(tmp_path / "a.pt"))
    assert_identical(fixed("a.pt"), torch.jit.load(tmp_path / "a.pt").state_dict())
    torch.jit.freeze(scripted.eval()).save(str(tmp_path / "frozen.pt"))
    assert run_cli("fix", "frozen.pt", "--json", expect=2).error == "unsupported-format"


def test_output_is_aligned_and_the_same_every_time(net, save, run_cli, tmp_path):
    for name in ("one.pth", "two.pth"):
        run_cli("fix", save(net.state_dict()), "-o", name)
    assert (tmp_path / "one.pth").read_bytes() == (tmp_path / "two.pth").read_bytes()
    mapped = stock_load(tmp_path / "one.pth", mmap=True)
    assert {tensor.data_ptr() % 64 for tensor in mapped.values()} == {0}
    assert stock_load(tmp_path / "one.pth", map_location="meta").keys() == mapped.keys()


@pytest.mark.parametrize("tag", ["cpu", "cuda:1"])
def test_many_tensors_of_many_shapes(save, fixed, tmp_path, tag):
    """Past the first 256 memo entries, the reader takes most tensors in one step."""
    shapes = [(), (3,), (300,), (70_000,), (2, 116), (2, 3, 4), (2, 1, 2, 3), (0, 2)]
    kinds = [torch.float32] * 64 + [torch.int64] * 64
    state = {f"w{n}": torch.randn(shapes[n % 8]).mul(9).to(kind) for n, kind in enumerate(kinds)}
    state |= {"again": state["w100"], "part": state["w99"][300:]}
    with mock.patch("torch.serialization.location_tag", side_effect=lambda _: "".join(tag)):
        source = save(state)
    assert_identical(fixed(source), state)
    assert_identical(ckpttool.load(tmp_path / "fixed.pth"), state)
