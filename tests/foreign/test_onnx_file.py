"""Reading ONNX files that the library's own helpers made."""

import random
import subprocess
import sys
import zipfile

import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import ckpttool
from tests.oracle import stock_load


def graph(nodes=(), tensors=()):
    return helper.make_graph(list(nodes), "net", [], [], list(tensors))


def stored(value, name=""):
    return numpy_helper.from_array(value.numpy(), name)


def code_of(path):
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load(path)
    return caught.value.code


@pytest.fixture
def external(tmp_path):
    """A model whose tensors lie in `data`, also that of a Constant node."""
    (folder := tmp_path / "model").mkdir()
    state = {"fc.weight": torch.randn(40, 30), "table": torch.randn(20, 30)}
    node = helper.make_node("Constant", [], ["table"], value=stored(state["table"], "table"))
    proto = helper.make_model(graph([node], [stored(state["fc.weight"], "fc.weight")]))
    options = {"location": "data", "convert_attribute": True, "size_threshold": 0}
    onnx.save(proto, folder / "a.onnx", save_as_external_data=True, **options)
    return folder / "a.onnx", state


def with_field(path, name, value):
    proto = onnx.load(path, load_external_data=False)
    next(x for x in proto.graph.initializer[0].external_data if x.key == name).value = value
    path.write_bytes(proto.SerializeToString())
    return path


def test_weights_are_found_wherever_a_graph_keeps_them(tmp_path, run_cli):
    values = [torch.randn(3, 4) for _ in range(4)]
    branches = {
        "then_branch": graph(tensors=[stored(values[2], "w")]),
        "else_branch": graph(tensors=[stored(values[3], "w")]),
    }
    nodes = [
        helper.make_node("Constant", [], ["/fc/anchors"], value=stored(values[1])),
        helper.make_node("Constant", [], ["shape"], value=stored(torch.tensor([3, 4]))),
        helper.make_node("If", ["flag"], ["y"], **branches),
    ]
    tensors = [
        stored(values[0], "dense/kernel:0"),
        helper.make_tensor("listed", TensorProto.FLOAT16, [2], [0.5, 2.0]),
        helper.make_tensor("brain", TensorProto.BFLOAT16, [2], b"\x80\x3f\x00\x40", raw=True),
        helper.make_tensor("labels", TensorProto.STRING, [1], [b"cat"]),
    ]
    onnx.save(helper.make_model(graph(nodes, tensors)), tmp_path / "a.onnx")
    run_cli("convert", "a.onnx", "b.pth")
    wanted = {
        "dense.kernel": values[0],
        "listed": torch.tensor([0.5, 2.0]).half(),
        "brain": torch.tensor([1.0, 2.0]).bfloat16(),
        "fc.anchors": values[1],
    }
    found = dict(stock_load(tmp_path / "b.pth"))
    torch.testing.assert_close({key: found.pop(key) for key in wanted}, wanted, rtol=0, atol=0)
    assert sorted(x.tolist() for x in found.values()) == sorted(x.tolist() for x in values[2:])


def test_external_data(external, refusal):
    path, state = external
    torch.testing.assert_close(dict(ckpttool.load(path)), state, rtol=0, atol=0)
    assert refusal("convert", path, path.parent / "data", "--force") == "output-is-input"
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(path, "a.onnx")
    assert refusal("convert", "a.zip", "b.pth") == "missing-shard"
    (path.parent / "data").write_bytes(b"\0" * 100)
    assert code_of(path) == "truncated"
    (path.parent / "data").unlink()
    assert code_of(path) == "missing-shard"


def test_a_location_stays_in_its_folder(external, tmp_path):
    path, _ = external
    (outside := tmp_path / "secret").write_bytes(bytes(10_000))
    (path.parent / "link").symlink_to(outside)
    (path.parent / "up").symlink_to(tmp_path)
    for place in ("../secret", str(outside), "link", "up/secret"):
        assert code_of(with_field(path, "location", place)) == "bad-index"


def test_links_into_one_store_as_the_hubs_cache_has_them(external, tmp_path):
    path, state = external
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("a.onnx", "data"):
        (snapshot / name).symlink_to(path.parent / name)
    torch.testing.assert_close(dict(ckpttool.load(snapshot / "a.onnx")), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "value", "code"),
    [("offset", "-4", "damaged"), ("offset", "9" * 15, "truncated"), ("length", "8", "damaged")],
)
def test_a_range_that_is_not_the_tensors(external, name, value, code):
    assert code_of(with_field(external[0], name, value)) == code


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"dims": [1 << 30] * 2, "data_type": 1}, "limit"),
        ({"dims": [1 << 20] * 2, "data_type": 1}, "damaged"),
        ({"dims": [-1, -1], "data_type": 1, "raw_data": bytes(4)}, "damaged"),
        ({"dims": [1], "data_type": 99}, "damaged"),
        ({"dims": [2], "data_type": TensorProto.INT4, "raw_data": b"x"}, "no-values"),
    ],
)
def test_a_tensor_that_cannot_be_read(fields, code, tmp_path):
    onnx.save(helper.make_model(graph(tensors=[TensorProto(name="w", **fields)])), tmp_path / "a")
    assert code_of(tmp_path / "a") == code


def test_no_cut_passes_and_no_damage_crashes(tmp_path):
    tensors = [stored(torch.randn(2, 2), name) for name in ("a.weight", "b.weight")]
    nodes = [helper.make_node("MatMul", ["x", "a.weight"], ["y"], "/a/MatMul")]
    data, path = helper.make_model(graph(nodes, tensors)).SerializeToString(), tmp_path / "a.onnx"
    for end in range(3, len(data)):
        path.write_bytes(data[:end])
        assert code_of(path) == "truncated"
    draw, refused = random.Random(0).randrange, 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[draw(len(data))] = draw(256)
        path.write_bytes(damaged)
        try:
            ckpttool.diff(path, torch.nn.Linear(2, 2))
        except ckpttool.CheckpointError as error:
            assert error.code != "internal"
            refused += 1
    assert refused > 30


def test_the_hint_for_a_folder_names_its_file(external, run_cli):
    error = run_cli("inspect", external[0].parent, "--json", expect=2).json["error"]
    assert error["code"] == "no-weights"
    assert ckpttool.load(error["hint"].split()[-1]).keys() == external[1].keys()


def test_the_extra_is_named(external, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert code_of(external[0]) == "missing-extra"


def test_torchs_files_import_none_of_the_libraries(external, save):
    weights = save(external[1], "model/model.pth")
    program = (
        "import sys, ckpttool; ckpttool.inspect(sys.argv[1]); ckpttool.diff(*sys.argv[1:]); "
        "print({'onnx', 'onnxruntime', 'gguf', 'h5py', 'msgpack'} & sys.modules.keys())"
    )
    line = [sys.executable, "-c", program, weights, weights.parent]
    assert subprocess.run(line, capture_output=True, text=True, check=True).stdout == "set()\n"


@pytest.mark.parametrize("protobuf", ["upb", "python"])
def test_reading_needs_only_onnxs_messages_and_they_are_its_own(external, protobuf, monkeypatch):
    monkeypatch.setenv("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", protobuf)
    program = (
        "import sys, ckpttool; from ckpttool._io.foreign.libraries import onnx_messages; "
        "ckpttool.inspect(sys.argv[1]); early = onnx_messages('').ModelProto; "
        "assert 'onnx' not in sys.modules; import onnx; "
        "assert early is onnx.ModelProto is onnx.onnx_ml_pb2.ModelProto"
    )
    subprocess.run([sys.executable, "-c", program, external[0]], check=True)


def test_each_type_that_torch_has_is_the_one_that_onnx_means(tmp_path):
    kinds = {n: helper.tensor_dtype_to_np_dtype(n) for n in helper.get_all_tensor_dtypes()}
    shared = {n: kind for n, kind in kinds.items() if getattr(torch, kind.name, None)}
    tensors = [
        TensorProto(name=kind.name, data_type=n, dims=[1], raw_data=bytes(kind.itemsize))
        for n, kind in shared.items()
        if not kind.name.endswith(("int2", "int4"))  # torch only names these
    ]
    onnx.save(helper.make_model(graph(tensors=tensors)), tmp_path / "a.onnx")
    found = {key: value.dtype for key, value in ckpttool.load(tmp_path / "a.onnx").items()}
    assert found == {one.name: getattr(torch, one.name) for one in tensors} and len(found) > 15
