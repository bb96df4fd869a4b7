"""Each command is one library call, and both give the same result."""

import contextlib
import functools
import inspect
import io
import json
import os
import pickle
import random
import re
import subprocess
import sys
import warnings
import weakref
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ckpttool
from tests.models import Holder, Net, trained
from tests.oracle import assert_identical, snapshot, stock_load
from tests.port.models import new_language, old_language, tokens

SPEC = "tests.models:Net"
SHAPE = 2, 3, 8, 8
# A command line, and the same as a call.
SAME = {
    "inspect a.pth --stats --depth 1": lambda: ckpttool.inspect("a.pth", stats=True, depth=1),
    "fix a.pth -o out.pth --rename head fc": lambda: ckpttool.fix(
        "a.pth", "out.pth", rename={"head": "fc"}
    ),
    f"fix a.pth --model {SPEC} --model-arg classes=5": lambda: ckpttool.fix(
        "a.pth", model=SPEC, model_arg={"classes": 5}
    ),
    f"fix a.pth -o out.pth --model {SPEC} --model-arg classes=5 --adapt": lambda: ckpttool.fix(
        "a.pth", "out.pth", model=Net(classes=5), adapt=True
    ),
    "fix a.pth -o out.pth --keep-container": lambda: ckpttool.fix(
        "a.pth", "out.pth", keep_container=True
    ),
    "fix a.pth b.pth --output-dir all --dry-run": lambda: ckpttool.fix(
        ["a.pth", "b.pth"], output_dir="all", dry_run=True
    ),
    "convert a.pth out.pth --dtype bf16 --keep-dtype norm.*": lambda: ckpttool.convert(
        "a.pth", "out.pth", dtype=torch.bfloat16, keep_dtype="norm.*"
    ),
    "average a.pth b.pth --weights 3,1 -o out.pth": lambda: ckpttool.average(
        ["a.pth", "b.pth"], "out.pth", weights=[3, 1]
    ),
    "history a.pth b.pth nan.pth": lambda: ckpttool.history(["a.pth", "b.pth", "nan.pth"]),
    "diff a.pth nan.pth --atol 0.1": lambda: ckpttool.diff("a.pth", "nan.pth", atol=0.1),
    "diff a.pth --like b.pth": lambda: ckpttool.diff("a.pth", None, like="b.pth"),
}


@pytest.fixture
def files(run_cli, save):
    save(nn.DataParallel(trained()).state_dict()), save(trained(1).state_dict(), "b.pth")
    save({**trained(2).state_dict(), "head.bias": torch.full((3,), torch.nan)}, "nan.pth")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ckpttool.CheckpointWarning)
        yield


@pytest.mark.parametrize("line", SAME)
def test_a_call_gives_what_its_command_gives(files, run_cli, tmp_path, capfd, line):
    result = SAME[line]()
    assert capfd.readouterr() == ("", "")
    written = stock_load("out.pth") if os.path.exists("out.pth") else None
    (tmp_path / "out.pth").unlink(missing_ok=True)

    done = run_cli(*line.split(), "--json", expect=0 if result.ok else 1)

    assert result.to_dict() == done.json["result"]
    assert [note.code for note in result.notes] == done.codes
    assert all(type(note) is ckpttool.Note for note in result.notes)
    assert not re.search(r"--[a-z]", str(result)) and str(result) in result._repr_html_().replace(
        "&#x27;", "'"
    ).replace("&gt;", ">")
    if written:
        assert_identical(stock_load("out.pth"), written)


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (lambda: ckpttool.fix("gone.pth"), "not-found"),
        (lambda: ckpttool.fix("a.pth", "b.pth"), "output-exists"),
        (lambda: ckpttool.fix("a.pth", "a.pth", force=True), "output-is-input"),
        (lambda: ckpttool.fix(["a.pth", "b.pth"]), "usage"),
        (lambda: ckpttool.fix(trained().state_dict()), "usage"),
        (lambda: ckpttool.fix("a.pth", adapt=True), "usage"),
        (lambda: ckpttool.fix("a.pth", model=3), "bad-model"),
        (lambda: ckpttool.convert("a.pth", "c.pth", dtype="int8"), "usage"),
        (lambda: ckpttool.convert("a.pth", None), "usage"),
        (lambda: ckpttool.convert("a.pth", "c/", max_shard_size="big"), "usage"),
        (lambda: ckpttool.inspect("a.pth", depth=0), "usage"),
        (lambda: ckpttool.inspect(io.StringIO("text")), "usage"),
        (lambda: ckpttool.average("a.pth", "c.pth"), "usage"),
        (lambda: ckpttool.average(["a.pth", "b.pth"], "c.pth", weights=["x", 1]), "usage"),
        (lambda: ckpttool.average(["a.pth", "b.pth"], "c.pth", weights={0: 3, 1: 1}), "usage"),
        (lambda: ckpttool.average({"a.pth", "b.pth"}, "c.pth", weights=[3, 1]), "usage"),
        (lambda: ckpttool.fix("a.pth", model=Net(), model_arg={"classes": 5}), "usage"),
        (lambda: ckpttool.validate(Net(), "a.pth"), "usage"),
        (lambda: ckpttool.validate("a.pth", Net().to("meta"), device="cpu"), "meta-model"),
        (lambda: ckpttool.save_recipe("r.toml", []), "usage"),
        (lambda: ckpttool.fix("a.pth", "b.pth", force="false"), "usage"),
        (lambda: ckpttool.history([]), "usage"),
        (lambda: ckpttool.diff("a.pth", None), "usage"),
        (lambda: ckpttool.load("a.pth", lora_alpha=8), "usage"),
        (lambda: ckpttool.validate([], Net(), input_shape=SHAPE), "usage"),
        (lambda: ckpttool.validate("a.pth", Net(), input_shape=SHAPE, device="cpu,cpu"), "usage"),
        (lambda: ckpttool.validate(["a.pth", "b.pth"], Net(), data=iter([])), "usage"),
        (lambda: ckpttool.save_recipe([{"frobnicate": "x"}], "r.toml"), "bad-recipe"),
        (lambda: ckpttool.save_recipe([], "b.pth", force=True), "usage"),
    ],
)
def test_what_would_exit_2_raises(files, call, code):
    before = {name: os.stat(name).st_mtime_ns for name in os.listdir()}
    with pytest.raises(ckpttool.CheckpointError) as raised:
        call()
    assert pickle.loads(pickle.dumps(raised.value)).code == code
    assert not re.search(r"--[a-z]", str(raised.value))
    assert {name: os.stat(name).st_mtime_ns for name in os.listdir()} == before


def test_a_missing_file_is_also_pythons_own_error(files):
    with pytest.raises(FileNotFoundError) as raised:
        ckpttool.load("gone.pth")
    assert raised.value.filename == "gone.pth"


def test_one_bad_file_of_many_raises_once_the_others_are_written(files):
    with pytest.raises(ckpttool.CheckpointError) as raised:
        ckpttool.fix(["gone.pth", "a.pth"], output_dir="all")
    assert raised.value.code == "some-failed"
    assert_identical(stock_load("all/a.pth"), trained().state_dict())


def test_a_doubt_is_a_warning_at_the_callers_line(run_cli, save):
    save(Net().state_dict())
    for call in (lambda: ckpttool.fix("a.pth"), lambda: ckpttool.load("a.pth")):
        with pytest.warns(ckpttool.CheckpointWarning) as caught:
            call()
        assert caught[0].filename == __file__


@pytest.mark.parametrize("name", ["zip", "legacy", "safetensors"])
@pytest.mark.parametrize("kind", ["memory", "file", "member"])
def test_an_open_file_is_a_source(samples, net, tmp_path, name, kind):
    with contextlib.ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(tmp_path / "all.zip", "w"))
        archive.write(samples[name], "inside")
        opening = {
            "memory": lambda: io.BytesIO(samples[name].read_bytes()),
            "file": lambda: samples[name].open("rb"),
            "member": lambda: archive.open("inside"),
        }
        file = stack.enter_context(opening[kind]())
        file.seek(7)
        assert_identical(ckpttool.load(file), net.state_dict(), ordered=False)
        assert file.tell() == 7 and ckpttool.diff(file, samples["zip"]).ok


def test_an_open_file_is_never_replaced(files):
    with open("a.pth", "rb") as file, pytest.raises(ckpttool.CheckpointError) as raised:
        ckpttool.fix(file, "a.pth", force=True)
    assert raised.value.code == "output-is-input"


def test_mappings_are_saved_and_averaged(files):
    a, b = trained().state_dict(), trained(1).state_dict()
    ckpttool.convert(a, "a.safetensors")
    assert_identical(load_file("a.safetensors"), a, ordered=False)
    ckpttool.average([a, b], "mean.pth")
    torch.testing.assert_close(
        stock_load("mean.pth")["head.bias"], (a["head.bias"] + b["head.bias"]) / 2
    )


def test_inspect_gives_shapes_and_makes_no_guess(files, save, monkeypatch):
    found = ckpttool.inspect("a.pth")
    wanted = {k: (tuple(v.shape), str(v.dtype)[6:]) for k, v in Net().state_dict().items()}
    assert found.tensors == wanted and "6x3x3x3" in str(found)
    both = save({"model": trained().state_dict(), "ema": trained(1).state_dict()}, "both.pth")
    assert ckpttool.inspect(both, select="ema").tensors == wanted
    with pytest.raises(ckpttool.CheckpointError) as raised:
        _ = ckpttool.inspect(both).tensors
    assert raised.value.code == "ambiguous-weights"


@pytest.mark.parametrize("stats", [False, True])
@pytest.mark.parametrize("columns", [70, 80, 160])
def test_inspects_table_fits_the_terminal(monkeypatch, columns, stats):
    monkeypatch.setenv("COLUMNS", str(columns))
    name = "a_very_long_name_" * 4
    state = {f"{name}.w{size}": torch.zeros(size, 100 + size) for size in range(1, 20)}
    table = str(ckpttool.inspect(state, stats=stats)).partition("module")[2].splitlines()[1:3]
    assert max(map(len, table)) <= columns and (name in table[1]) == (columns == 160)


def test_a_diffs_causes_and_a_port_are_recipes_that_can_be_saved(files):
    model = Holder(net=nn.Sequential(*Net().children()))
    steps = [step for cause in ckpttool.diff("b.pth", model).causes for step in cause.steps]
    ckpttool.save_recipe(steps, "moved.toml")
    ckpttool.load_into(model, "b.pth", recipe="moved.toml")
    assert_identical(model.net[3].state_dict(), trained(1).head.state_dict())

    old, new = old_language(), new_language()
    ported = ckpttool.port(old, new, tokens())
    with pytest.raises(ckpttool.CheckpointError):
        ckpttool.save_recipe(ported, "moved.toml")
    ckpttool.save_recipe(ported, "moved.toml", force=True)
    made = ckpttool.load(old.state_dict(), recipe="moved.toml")
    assert_identical(made, new.state_dict(), ordered=False)


def surroundings():
    numbers = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return dict(os.environ), list(sys.path), numbers


@pytest.mark.parametrize("model", [Net(), Net, SPEC], ids=["module", "class", "spec"])
def test_validate_leaves_the_caller_as_it_was(files, monkeypatch, model):
    for name, value in {"RANK": "3", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "a job that this call must not join")
    data = [(torch.randn(8, *SHAPE[1:]) + 1, torch.arange(8) % 3) for _ in range(3)]
    wanted, weights = trained(), snapshot(model) if isinstance(model, nn.Module) else None
    before = surroundings()

    def batches():
        assert dict(os.environ) == before[0]  # as another thread would see it
        return data

    found = ckpttool.validate("a.pth", model, data=batches, update_bn=True, device="cpu")

    assert found.ok and surroundings() == before
    torch.optim.swa_utils.update_bn(data, wanted)
    torch.testing.assert_close(
        stock_load("a.bn.pth")["norm.running_mean"], wanted.norm.running_mean
    )
    if weights:
        assert model.training
        assert_identical(model.state_dict(), weights)


def test_validate_says_what_its_command_says(files, run_cli):
    found = ckpttool.validate(["nan.pth", "a.pth"], SPEC, input_shape=SHAPE, device="cpu")
    flags = "--model", SPEC, "--input-shape", "2x3x8x8", "--device", "cpu", "--json"
    wanted = run_cli("validate", "nan.pth", "a.pth", *flags, expect=1).json["result"]
    assert not found and found.to_dict()["checks"] == wanted["checks"]
    assert [one["ok"] for one in found.to_dict()["files"]] == [False, True]
    assert str(found).index("a.pth") < str(found).index("nan.pth")


def test_validate_takes_a_mapping_a_function_and_named_shapes(files):
    options = {"input_shape": {"x": SHAPE}, "device": "cpu"}
    assert ckpttool.validate(trained().state_dict(), Net, **options).ok
    assert not ckpttool.validate("a.pth", Net, forward=lambda m, x: m(x["x"]) / 0, **options).ok


def test_file_work_imports_no_torch(files):
    code = (
        "import sys, ckpttool as c; str(c.inspect('a.pth')); c.fix('a.pth'); c.history('b.pth'); "
        "c.convert('a.pth', 'c.safetensors'); c.average(['a.pth', 'b.pth'], 'm.pth'); "
        "print(json.dumps(c.diff('a.pth', 'b.pth').to_dict()['keys']), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output(
        [sys.executable, "-W", "ignore", "-c", f"import json; {code}"]
    )
    assert printed.split() == [json.dumps(len(Net().state_dict())).encode(), b"False"]


class Calling:
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


def behind_a_weak_reference(forward):
    reference = weakref.WeakMethod(forward)
    return lambda x: reference()(x)


@pytest.mark.parametrize(
    "wrap",
    [
        torch.autocast("cpu", enabled=False),
        lambda forward: torch.compile(forward, backend="eager"),
        functools.partial,
        Calling,
        behind_a_weak_reference,
    ],
    ids=["autocast", "compile", "partial", "object", "weak"],
)
@pytest.mark.parametrize("is_returned", [False, True], ids=["module", "function"])
def test_validate_runs_the_files_weights_and_never_the_callers(files, wrap, is_returned):
    model, images = trained(7), torch.randn(64, *SHAPE[1:]) * torch.randn(64, 3, 1, 1) * 9
    data = [(images, trained(1).eval()(images).argmax(1))]
    assert not model.eval()(images).argmax(1).equal(data[0][1])
    model.train().forward, before = wrap(model.forward), snapshot(model)
    given = (lambda: model) if is_returned else model
    if wrap is behind_a_weak_reference:
        with pytest.raises(ckpttool.CheckpointError) as raised:
            ckpttool.validate("b.pth", given, data=data, device="cpu")
        assert raised.value.code == "bad-model"
    else:
        assert ckpttool.validate("b.pth", given, data=data, device="cpu", min_accuracy=1).ok
    assert_identical(model.state_dict(), before)


def test_a_function_or_a_class_is_a_target(files):
    model = Net()
    assert ckpttool.fix("a.pth", model=lambda: model).ok and ckpttool.diff("a.pth", Net).ok
    assert not ckpttool.diff("a.pth", None, model=lambda n: Net(n), model_arg={"n": 5}).ok


def test_a_mismatch_names_only_keywords_that_the_call_has(files):
    with pytest.raises(ckpttool.MismatchError) as raised:
        ckpttool.load_into(Net(classes=5), "a.pth")
    keywords = set(re.findall(r"(\w+)=", str(raised.value)))
    assert "adapt" in keywords <= inspect.signature(ckpttool.load_into).parameters.keys()


def test_a_model_that_cannot_be_copied_is_refused_and_not_loaded_into(files):
    model = trained(7)
    model.spare, before = torch.empty(2, device="meta"), snapshot(model)
    with pytest.raises(ckpttool.CheckpointError) as raised:
        ckpttool.validate("b.pth", model, input_shape=SHAPE, device="cpu")
    assert raised.value.code == "bad-model"
    assert_identical(model.state_dict(), before)
