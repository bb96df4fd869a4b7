"""`ckpttool validate`: reloading, the checks of values, and the forward pass."""

import pytest
import torch
from torch import nn

from tests.validate import models
from tests.validate.running import spec

SHAPE = ("--input-shape", "4,2,6,6")


def statuses(found):
    return {name: check["status"] for name, check in found.checks.items()}


def test_sound_file_passes_and_nothing_is_written(saved, validate):
    original = saved.path.read_bytes()
    found = validate(saved.path, *SHAPE)
    assert statuses(found) == {
        "load": "passed",
        "finite": "passed",
        "variances": "passed",
        "forward": "passed",
        "agreement": "skipped",
        "response": "passed",
        "batchnorm": "skipped",
    }
    assert "[4, 3]" in found.checks["forward"]["detail"]
    assert found.devices[0]["device"] == "cpu" and found.devices[0]["peak_bytes"] > 1 << 20
    assert (found.batchnorm, found.output) == (None, None)
    assert list(saved.path.parent.iterdir()) == [saved.path]
    assert saved.path.read_bytes() == original


def test_forward_is_skipped_without_input(saved, validate):
    check = validate(saved.path).checks["forward"]
    assert check["status"] == "skipped" and "--input-shape" in check["detail"]


def test_auto_says_when_it_takes_the_cpu(saved, validate, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "using-cpu" in validate(saved.path, device=None).notes


def test_weights_that_do_not_fit_fail_and_name_the_key(saved, validate):
    state = saved.net.state_dict()
    del state["mix.bias"]
    torch.save(state, saved.path)
    found = validate(saved.path, "--update-bn", data="uneven", exit_code=1)
    assert (found.checks["load"]["status"], found.checks["load"]["layer"]) == ("failed", "mix")
    assert [(c["key"], c["kind"]) for c in found.diff["changes"]] == [("mix.bias", "missing")]
    assert set(statuses(found).values()) == {"failed", "skipped"}
    assert not saved.out.exists()


def test_load_row_says_why_a_key_of_the_right_shape_does_not_fit(saved, validate):
    state = saved.net.state_dict()
    torch.save({**state, "mix.bias": state["mix.bias"].to_sparse()}, saved.path)
    check = validate(saved.path, exit_code=1).checks["load"]
    assert check["detail"].startswith("mix.bias: sparse in") and check["layer"] == "mix"

    untied = nn.Sequential(nn.BatchNorm2d(2), nn.Softplus(), nn.BatchNorm2d(2))
    untied[2].bias.data += 1
    torch.save(untied.state_dict(), saved.path)
    check = validate(saved.path, model="reuses_a_layer", exit_code=1).checks["load"]
    assert check["detail"].startswith("0.bias, 2.bias are one parameter")


def test_key_rules_apply(saved, validate):
    state = {key.replace("stem", "old"): value for key, value in saved.net.state_dict().items()}
    state["head.weight"] = torch.zeros(9, 8)
    torch.save(
        {"ema": state, "model": {key: value + 1 for key, value in state.items()}}, saved.path
    )
    assert validate(saved.path, exit_code=2).error["code"] == "ambiguous-weights"
    rules = ("--select", "ema", "--rename", "old", "stem", "--exclude", "head.*")
    assert validate(saved.path, *rules, *SHAPE).checks["forward"]["status"] == "passed"


@pytest.mark.parametrize(
    ("key", "value", "check"),
    [
        ("mix.weight", torch.nan, "finite"),
        ("mix.weight", -torch.inf, "finite"),
        ("second.running_mean", torch.inf, "finite"),
        ("second.running_var", -0.5, "variances"),
    ],
)
def test_bad_value_fails_at_its_layer_and_stops_the_update(saved, validate, key, value, check):
    state = saved.net.state_dict()
    state[key].view(-1)[1] = value
    torch.save(state, saved.path)
    update = ["--update-bn"] * ("running" not in key)  # which would recompute those
    found = validate(saved.path, *update, data="uneven", exit_code=1)
    assert found.checks[check]["status"] == "failed" and key in found.checks[check]["detail"]
    assert found.checks[check]["layer"] == key.partition(".")[0]
    assert found.checks["batchnorm"]["status"] == "skipped"
    assert not saved.out.exists()


def test_mask_that_the_constructor_makes_infinite_passes(saved, validate):
    torch.save(models.Masked().state_dict(), saved.path)
    found = validate(saved.path, *SHAPE, model="Masked")
    assert found.checks["finite"]["status"] == "passed"


def test_exception_in_forward_names_the_layer_and_the_users_line(saved, validate):
    check = validate(saved.path, "--input-shape", "4,3,6,6", exit_code=1).checks["forward"]
    assert (check["status"], check["layer"]) == ("failed", "stem")
    assert "RuntimeError" in check["detail"] and "models.py:" in check["detail"]


def test_nan_in_the_output_names_the_layer_that_made_it(saved, validate):
    torch.save(models.takes_logarithm().state_dict(), saved.path)
    found = validate(saved.path, *SHAPE, model="takes_logarithm", exit_code=1)
    assert (found.checks["forward"]["status"], found.checks["forward"]["layer"]) == (
        "failed",
        "1.0",
    )


def test_exception_outside_forward_is_the_users_too(saved, validate):
    error = validate(saved.path, model="HasNoBuffers", exit_code=2).error
    assert error["code"] == "bad-model" and "models.py:" in error["message"]


def test_integer_input(saved, validate):
    torch.save(models.embedding().state_dict(), saved.path)
    found = validate(
        saved.path, "--input-shape", "3,7", "--input-dtype", "int64", model="embedding"
    )
    assert "[3, 7, 2]" in found.checks["forward"]["detail"]


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (("--update-bn", *SHAPE), "--data"),
        (("--data", "a:b", *SHAPE), "--input-shape"),
        (("--input-shape", "4,,x"), "--input-shape"),
        (("--input-shape", "0,2"), "--input-shape"),
        (("--input-shape", "9999999999,9999999999"), "--input-shape"),
        (("--input-dtype", "float32"), "--input-shape"),
        (("--input-dtype", "qint8", *SHAPE), "--input-dtype"),
        (("--batches", "2"), "--data"),
        (("--data-arg", "a=1"), "--data"),
        (("--data", "a:b", "--batches", "0"), "--batches"),
        (("-o", "out.pth"), "--update-bn"),
        (("--memory",), "--input-shape"),
        (("--data-parallel",), "--input-shape"),
        (("--gpus", "2"), "--device"),
    ],
)
def test_flags_that_contradict_or_lack_each_other_are_refused(saved, validate, flags, text):
    error = validate(saved.path, *flags, exit_code=2).error
    assert error["code"] == "usage" and text in f"{error['message']} {error['hint']}"


def test_refusals_come_before_any_of_the_users_code_runs(saved, validate, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    absent = {"model": "no_such_model", "data": "uneven", "exit_code": 2}
    assert validate(saved.path, device="cuda:0", **absent).error["code"] == "no-gpu"
    saved.out.write_text("precious")
    assert "--force" in validate(saved.path, "--update-bn", **absent).error["hint"]
    error = validate(saved.path, "--update-bn", "--force", "-o", saved.path, **absent).error
    assert "no_such_model" not in error["message"]
    assert saved.out.read_text() == "precious"


@pytest.mark.parametrize("shape", ["4,2,6,6", "4,3,6,6"])
def test_report_fits_a_terminal(saved, run_cli, shape):
    flags = ("--model", spec("Net"), "--input-shape", shape, "--device", "cpu")
    text = run_cli(
        "validate", saved.path.name, *flags, "--memory", "--data-parallel", expect=None
    ).stdout
    assert all(word in text for word in ("load", "passed", "skipped", "forward"))
    assert max(len(line) for line in text.splitlines() if "models.py" not in line) <= 80


def test_failed_forward_shows_the_batch(saved, validate):
    check = validate(saved.path, "--input-shape", "4,3,6,6", exit_code=1).checks["forward"]
    assert "float32 [4, 3, 6, 6]" in check["hint"]


def test_peak_memory_is_not_the_parents(saved, run_process):
    ballast = torch.ones(1 << 30, dtype=torch.uint8)
    flags = "--model", spec("Net"), "--device", "cpu", "--json"
    (use,) = run_process("validate", saved.path, *flags).json["result"]["devices"]
    assert use["peak_bytes"] < ballast.numel()


def test_model_that_needs_pixels_in_range_gets_uniform_noise(saved, validate):
    torch.save(models.takes_logarithm().state_dict(), saved.path)
    found = validate(saved.path, *SHAPE, "--model-arg", "shift=1e-6", model="takes_logarithm")
    assert found.checks["forward"]["status"] == "passed" and "uniform-input" in found.notes


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", "out-of-memory"),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "out-of-memory"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "out-of-memory"),
        ("CUDA error: device-side assert triggered", "device-failed"),
    ],
)
@pytest.mark.parametrize("command", ["validate", "compare"])
def test_nothing_runs_after_a_devices_error(save, refusal, command, message, code):
    path = save(models.Failing("").state_dict())
    flags = "--model", "tests.validate.models:Failing", "--model-arg", f"message={message}"
    models.SEEN.clear()
    given = "--input-shape", "2,4:int64", "--device", "cpu"
    assert refusal(command, path, path, *flags, *given) == code
    assert len(models.SEEN) == 1


def test_weights_of_zero_and_outputs_that_ignore_the_input_fail(saved, validate, save):
    state, shape = saved.net.state_dict(), SHAPE
    assert validate(saved.path, *shape).checks["response"]["status"] == "passed"
    zeros = save({key: value * ("running_var" in key) for key, value in state.items()})
    assert validate(zeros, exit_code=1).checks["weights"]["status"] == "failed"
    dead = save(state | {"mix.weight": 0 * state["mix.weight"]})
    checks = validate(dead, *shape, exit_code=1).checks
    assert checks["response"]["status"] == "failed" and "weights" not in checks
