"""Real exports by both of torch's exporters, judged by the outputs of their models."""

import functools
import gzip
import os
import warnings
import zipfile

import onnx
import pytest
import torch

import ckpttool
from ckpttool._run.onnx.inputs import DeclaredInput
from tests.foreign import exported
from tests.oracle import stock_load

BOTH = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
MODELS = pytest.mark.parametrize("name", ["Convolutions", "Language", "Recurrent", "Token"])


def built(name, *, is_trained=True, **arguments):
    torch.manual_seed(0)
    model = getattr(exported, name)(**arguments)
    for key, value in model.state_dict().items() if is_trained else ():
        if value.is_floating_point():
            value += 0.3 * (torch.rand_like(value) if "var" in key else torch.randn_like(value))
    return model.eval()


def export(model, name, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"dynamo": False, "verbose": False, **options}
        torch.onnx.export(model, (exported.INPUTS[name](),), path, **options)
    return path


@pytest.fixture(scope="module")
def export_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")

    @functools.cache
    def make(name, dynamo=False):
        return export(built(name), name, folder / f"{name}{dynamo}.onnx", dynamo=dynamo)

    return make


def model(name):
    return "--model", f"tests.foreign.exported:{name}"


def assert_computes_as(found, wanted, name):
    batch = exported.INPUTS[name]()
    torch.testing.assert_close(found.eval()(batch), wanted(batch), rtol=1e-4, atol=1e-5)


def loaded(name, path):
    (found := getattr(exported, name)()).load_state_dict(stock_load(path))
    return found


@BOTH
@MODELS
def test_an_export_agrees_with_its_model_and_ports_back(name, dynamo, export_of, save, run_cli):
    path, weights = export_of(name, dynamo), save(built(name).state_dict())
    said = run_cli("compare", weights, path, *model(name), "--json")
    assert set(said.codes) == {"graph-input"}
    said = run_cli("port", path, *model(name), "-o", "b.pth", "--save-recipe", "r.toml", "--json")
    assert ("neutral-norms" in said.codes) == (name == "Convolutions")
    assert_computes_as(loaded(name, "b.pth"), built(name), name)
    ckpttool.load_into(replayed := getattr(exported, name)(), path, recipe="r.toml")
    assert_computes_as(replayed, built(name), name)


@pytest.mark.parametrize("name", ["Convolutions", "Language"])
def test_equal_tensors_that_are_stored_once(name, run_cli, tmp_path):
    path = export(fresh := built(name, is_trained=False), name, tmp_path / "a.onnx")
    run_cli("port", path, *model(name), "-o", "b.pth")
    assert_computes_as(loaded(name, "b.pth"), fresh, name)


@MODELS
def test_port_needs_no_names(name, export_of, run_cli):
    proto = onnx.load(export_of(name))
    numbers = {one.name: f"w{number}" for number, one in enumerate(proto.graph.initializer)}
    for one in proto.graph.initializer:
        one.name = numbers[one.name]
    for node in proto.graph.node:
        node.input[:], node.name = [numbers.get(one, one) for one in node.input], ""
    onnx.save(proto, "a.onnx")
    run_cli("port", "a.onnx", *model(name), "-o", "b.pth")
    assert_computes_as(loaded(name, "b.pth"), built(name), name)


def test_compare_names_the_layer_on_either_side(save, run_cli, tmp_path):
    right, wrong = built("Convolutions"), built("leaky")
    path, weights = export(wrong, "Convolutions", tmp_path / "b.onnx"), save(right.state_dict())
    twin = export(right, "Convolutions", tmp_path / "a.onnx")
    for sides, flags, layer in [
        ((weights, path), model("Convolutions"), "body.2"),
        ((path, weights), model("Convolutions"), "body.body.2.LeakyRelu"),
        ((path, twin), (), "body.body.2.LeakyRelu"),
    ]:
        result = run_cli("compare", *sides, *flags, "--json", expect=1).json["result"]
        assert (result["verdict"], result["first_layer"]) == ("differs", layer)


def test_a_cast_export_agrees_within_its_rounding(export_of, save, run_cli, tmp_path):
    half = export(built("Language").half(), "Language", tmp_path / "half.onnx")
    weights = save(built("Language").state_dict())
    for other in ([export_of("Language")], [weights, *model("Language")]):
        result = run_cli("compare", half, *other, "--json").json["result"]
        assert result["rounding"] == "float16" and result["relative"] > 1e-5


@pytest.mark.parametrize("name", ["a.onnx.gz", "a.zip"])
def test_a_graph_in_an_archive_is_run_too(name, export_of, run_cli, tmp_path):
    data = export_of("square").read_bytes()
    (tmp_path / "a.onnx.gz").write_bytes(gzip.compress(data))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("model/a.onnx", data)
    run_cli("compare", name, export_of("square"))
    run_cli("port", name, *model("square"), "-o", "b.pth")
    run_cli("fix", name, *model("square"), "--auto", "-o", "c.pth")
    for path in ("b.pth", "c.pth"):
        assert_computes_as(loaded("square", path), built("square"), "square")


def test_a_forward_is_for_the_torch_model(export_of, save, run_cli):
    flags = "--forward", "tests.foreign.exported:first_output", *model("Recurrent")
    data = "--data", "tests.foreign.exported:batches"
    weights = save(built("Recurrent").state_dict())
    said = run_cli("compare", weights, export_of("Recurrent"), *flags, *data, "--json")
    assert set(said.codes) == {"unpaired-outputs"}


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--input-shape", "3,4,8"], "model-failed"),
        (["--input-shape", "2,4,8", "--input-shape", "2"], "model-failed"),
        (["--rename", "0", "1"], "usage"),
        (["--dtype", "float16"], "usage"),
        (["--device", "cuda:0"], "usage"),
        (["--model-b", "tests.foreign.exported:square"], "usage"),
    ],
)
def test_what_cannot_apply_to_a_graph(flags, code, export_of, save, refusal):
    weights = save(built("square").state_dict())
    assert refusal("compare", export_of("square"), weights, *model("square"), *flags) == code


def test_from_is_for_all_files_but_graphs(export_of, save, refusal):
    old = "--from", "tests.foreign.exported:square", "--input-shape", "2,4,8"
    assert refusal("port", export_of("square"), *old, *model("square")) == "usage"
    assert refusal("port", save(built("square").state_dict()), *model("square")) == "usage"


def test_onnxruntime_reports_to_no_one(export_of, run_cli, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    run_cli("compare", export_of("square"), export_of("square"))
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_a_graph_that_onnxruntime_cannot_load(export_of, refusal, run_cli):
    proto = onnx.load(export_of("square"))
    proto.graph.node[-1].op_type = "Unheard"
    onnx.save(proto, "a.onnx")
    assert refusal("compare", "a.onnx", export_of("square")) == "model-failed"
    proto.graph.node[-1].op_type = "DequantizeLinear"
    onnx.save(proto, "a.onnx")
    assert refusal("port", "a.onnx", *model("square")) == "quantized"
    assert refusal("convert", "a.onnx", "b.pth", "--dequantize") == "unsupported-format"
    assert causes_of("scaled", "a.onnx", auto=True) == {"quantized"}


def test_rows_that_the_export_lost_are_not_made_up(run_cli, tmp_path):
    path = export(longer := built("Token", rows=7), "Token", tmp_path / "a.onnx")
    flags = *model("Token"), "-o", "b.pth", "--model-arg"
    said = run_cli("port", path, *flags, "rows=7", "--json", expect=1)
    assert "not-equivalent" in said.codes and not (tmp_path / "b.pth").exists()
    run_cli("port", path, *flags, "rows=5")
    assert_computes_as(loaded("Token", "b.pth"), longer, "Token")


@BOTH
@pytest.mark.parametrize("name", ["Language", "Recurrent"])
@pytest.mark.filterwarnings("ignore::ckpttool.CheckpointWarning")
def test_auto_places_what_the_graph_names(name, dynamo, export_of, run_cli):
    path = export_of(name, dynamo)
    run_cli("fix", path, *model(name), "--auto", "-o", "b.pth")
    assert_computes_as(loaded(name, "b.pth"), built(name), name)
    run_cli("diff", path, *model(name), "--save-recipe", "r.toml", expect=1)
    ckpttool.load_into(replayed := getattr(exported, name)(), path, recipe="r.toml")
    assert_computes_as(replayed, built(name), name)


@BOTH
def test_auto_refuses_another_eps(dynamo, export_of):
    other = exported.Language()
    next(one for one in other.modules() if isinstance(one, torch.nn.LayerNorm)).eps = 0.1
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load_into(other, export_of("Language", dynamo), auto=True)
    assert caught.value.code == "other-settings"


def test_a_recipe_refuses_an_export_of_fewer_tensors(export_of, tmp_path, run_cli, refusal):
    run_cli("port", export_of("Language"), *model("Language"), "--save-recipe", "r.toml")
    path = export(built("Language", is_trained=False), "Language", tmp_path / "a.onnx")
    assert refusal("fix", path, "--recipe", "r.toml", "-o", "b.pth") == "bad-recipe"


def test_a_gemm_with_a_factor_is_no_linear(tmp_path):
    torch.onnx.export(
        exported.square(), (torch.randn(2, 8),), path := tmp_path / "a.onnx", dynamo=False
    )
    graph = onnx.load(path)
    next(one for one in graph.graph.node[0].attribute if one.name == "alpha").f = 0.5
    onnx.save(graph, path)
    assert causes_of("square", path, auto=True) == {"exported"}


def causes_of(name, path, **options):
    with pytest.raises(ckpttool.MismatchError) as caught:
        ckpttool.load_into(getattr(exported, name)(), path, **options)
    return {cause.code for cause in caught.value.diff.causes}


@BOTH
def test_a_name_never_loads_a_folded_weight(dynamo, export_of):
    path = export_of("Convolutions", dynamo)
    assert "folded-norm" in causes_of("Convolutions", path, auto=True)
    assert "folded-norm" in causes_of("Convolutions", path, auto=True, exclude=["stem.1.*"])
    before = (found := exported.Convolutions()).stem[0].weight.clone()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ckpttool.load_into(found, path, strict=False)
    assert torch.equal(found.stem[0].weight, before)


@pytest.mark.parametrize("name", ["scaled", "Borrowing"])
def test_the_users_own_code_may_have_changed_a_weight(name, export_of):
    assert "exported" in causes_of(name, export_of(name), auto=True)


def test_a_weight_that_onnxruntime_has_fused_is_not_taken_by_its_name(export_of, tmp_path):
    proto = onnx.load(export_of("square"))
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(proto, tmp_path / "a.onnx")
    assert "exported" in causes_of("square", tmp_path / "a.onnx", auto=True)


def test_port_takes_a_buffer_of_integers_and_a_single_slope(run_cli, tmp_path):
    (old := built("Remapped")).ids[[17, 170]] = torch.tensor([170, 17])
    run_cli("port", export(old, "Remapped", tmp_path / "a.onnx"), *model("Remapped"), "-o", "b.pth")
    torch.testing.assert_close(dict(stock_load("b.pth")), dict(old.state_dict()), rtol=0, atol=0)


def test_a_saved_number_that_the_graph_has_otherwise(tmp_path, refusal):
    (old := built("Bounded")).bound.fill_(80)
    path = export(old, "Bounded", tmp_path / "a.onnx")
    assert refusal("port", path, *model("Bounded"), "-o", "b.pth") == "unsettled-port"


@pytest.mark.parametrize("is_shared", [False, True])
def test_equal_layers_are_one_only_if_the_model_shares_them(is_shared, tmp_path, run_cli):
    old, tuned = (built("Twice", is_shared=is_shared) for _ in range(2))
    old.second.load_state_dict(old.first.state_dict())
    flags = *model("Twice"), "--model-arg", f"is_shared={is_shared}"
    path = export(old, "Twice", tmp_path / "a.onnx")
    run_cli("port", path, *flags, "-o", "b.pth", "--save-recipe", "r.toml")
    assert_computes_as(loaded("Twice", "b.pth"), old, "Twice")
    path = export(tuned, "Twice", tmp_path / "c.onnx")
    run_cli("fix", path, *flags, "--recipe", "r.toml", "-o", "c.pth", expect=0 if is_shared else 2)


def test_a_decoders_other_inputs_are_filled_in():
    given = {"input_ids": torch.tensor([[4, 2, 7]])}
    cache = DeclaredInput("past_key_values.0.key", (None, 2, None, 8), "float32", None)
    assert cache.by_default(given).shape == (1, 2, 0, 8)
    assert cache._replace(name="position_ids").by_default(given).tolist() == [[0, 1, 2]]
    assert cache._replace(name="pixel_values").by_default(given) is None


def test_nodes_that_are_listed_out_of_order(export_of, run_cli):
    proto = onnx.load(export_of("square"))
    proto.graph.node.reverse()
    onnx.save(proto, "a.onnx")
    run_cli("port", "a.onnx", *model("square"), "-o", "b.pth")
    assert_computes_as(loaded("square", "b.pth"), built("square"), "square")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("masks", [True, False])
def test_an_export_that_ignores_its_mask_differs(masks, save, run_cli):
    old, given = built("Masked", masks=masks), (torch.randn(2, 4, 8), torch.ones(2, 4).long())
    torch.onnx.export(old, given, "a.onnx", dynamo=False, input_names=["x", "attention_mask"])
    run_cli("compare", save(old.state_dict()), "a.onnx", *model("Masked"), expect=int(not masks))


def test_diff_names_a_fold_and_renames_nothing_into_it(export_of, save):
    causes = ckpttool.diff(
        export_of("Convolutions"), save(built("Convolutions").state_dict())
    ).causes
    (fold,) = (cause for cause in causes if cause.code == "folded-norm")
    assert {"stem.0.weight", "body.1.weight"} <= {*fold.keys} and "up.weight" not in fold.keys


def test_a_converted_export_is_not_paired_by_its_shapes(export_of, tmp_path):
    ckpttool.convert(export_of("scaled"), tmp_path / "a.pth")
    assert causes_of("scaled", tmp_path / "a.pth", auto=True) == {"exported"}


def test_a_square_matrix_that_is_only_renamed_is_refused(export_of):
    names = [key for key in ckpttool.load(export_of("square")) if "MatMul" in key]
    renames = dict(zip(names, ["0.weight", "2.weight"], strict=True))
    assert causes_of("square", export_of("square"), rename=renames) == {"transposed"}


@pytest.mark.parametrize("name", ["square", "Recurrent"])
def test_diff_proves_the_pairing_by_values(name, export_of, save):
    state = built(name).state_dict()
    causes = ckpttool.diff(export_of(name), save(state)).causes
    assert {cause.certainty for cause in causes} == {"proven"}
    found = ckpttool.load(export_of(name), recipe=[s for one in causes for s in one.steps])
    torch.testing.assert_close(dict(found), dict(state), rtol=0, atol=0)


@pytest.mark.pretrained
def test_minilm_ports_into_transformers_model(run_cli):
    hub = pytest.importorskip("huggingface_hub")
    files = ["config.json", "onnx/model.onnx"], ["config.json", "model.safetensors"]
    names = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
    export, original = (
        hub.snapshot_download(name, allow_patterns=own)
        for name, own in zip(names, files, strict=True)
    )
    flags = "--model", f"hf:{export}", "--exclude", "pooler.*"  # the export has no pooler
    run_cli("port", f"{export}/onnx/model.onnx", *flags, "-o", "a.pth")
    tokens = "--input-shape", "input_ids=2,24:int64"
    assert (
        run_cli("compare", "a.pth", original, *flags, *tokens, "--json").json["result"]["max_abs"]
        == 0
    )
    run_cli("compare", original, f"{export}/onnx/model.onnx")
