"""`ckpttool validate --data` and `--update-bn` on one device."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch.optim import swa_utils
from torch.testing import assert_close

import ckpttool
from ckpttool._batchnorm import update
from tests.oracle import CAN_SCRIPT
from tests.validate import models
from tests.validate.running import spec


def load(path):
    return torch.load(path, weights_only=True)


def test_output_is_what_fix_writes_with_torchs_statistics(saved, validate, run_cli):
    found = validate(saved.path, "--update-bn", "--bn-method", "torch", data="uneven")
    run_cli("fix", saved.path)
    fixed, written = load(saved.path.with_suffix(".fixed.pth")), load(saved.out)
    swa_utils.update_bn(models.uneven(), saved.net)

    assert found.output["path"] == str(saved.out)
    assert_close(written, saved.net.state_dict(), rtol=1e-5, atol=1e-5)
    assert list(written) == list(fixed) and written._metadata == fixed._metadata
    changed = {key for key in fixed if not torch.equal(fixed[key], written[key])}
    assert changed == {key for key, _ in saved.net.named_buffers()}


def test_output_keeps_the_files_dtypes(saved, validate):
    state = copy.deepcopy(saved.net).bfloat16().state_dict()
    torch.save(state, saved.path)
    out = saved.path.with_suffix(".safetensors")
    validate(saved.path, "--update-bn", "-o", out, data="uneven")
    saved.net.load_state_dict(state)
    ckpttool.update_bn(models.uneven(), saved.net)
    assert_close(load_file(out), dict(saved.net.bfloat16().state_dict()))


def test_layer_under_two_names_is_written_under_both(saved, validate):
    net = models.reuses_a_layer()
    torch.save(net.state_dict(), saved.path)
    validate(saved.path, "--update-bn", "--bn-method=torch", model="reuses_a_layer", data="uneven")
    swa_utils.update_bn(models.uneven(), net)
    assert_close(load(saved.out), net.state_dict())


def test_statistics_beyond_the_files_dtype_write_nothing(saved, validate):
    saved.net.stem.weight.data *= 1000
    torch.save(saved.net.half().state_dict(), saved.path)
    error = validate(saved.path, "--update-bn", data="uneven", exit_code=2).error
    assert error["code"] == "overflow" and "first.running_var" in error["message"]
    assert list(saved.path.parent.iterdir()) == [saved.path]


def test_drift_predictions_and_accuracy_are_those_of_the_model(saved, validate):
    x, y = map(torch.cat, zip(*models.labelled(), strict=True))
    before = saved.net.eval()(x).argmax(1)
    report = ckpttool.update_bn(models.labelled(), saved.net)
    after = saved.net(x).argmax(1)
    assert (before != after).any()

    found = validate(saved.path, data="labelled")

    assert found.predictions == {
        "total": 40,
        "changed": int((before != after).sum()),
        "labelled": 40,
        "accuracy_before": int((before == y).sum()) / 40,
        "accuracy_after": int((after == y).sum()) / 40,
    }
    for layer in found.batchnorm["layers"]:
        drift = layer["mean_drift"], layer["variance_drift"]
        assert drift == pytest.approx(report.updated[layer["name"]])
    assert len(found.batchnorm["layers"]) == 2 and "stale-statistics" in found.notes
    assert not saved.out.exists()


def test_updated_file_is_no_longer_stale(saved, validate):
    assert validate(saved.path, data="uneven").notes["stale-statistics"]["level"] == "warning"
    mended = validate(saved.path, "--update-bn", data="uneven").notes["stale-statistics"]
    assert (mended["level"], mended["hint"]) == ("info", None)
    found = validate(saved.out, data="uneven")
    assert "stale-statistics" not in found.notes
    assert max(layer["mean_drift"] for layer in found.batchnorm["layers"]) < 1e-5
    assert (found.predictions["changed"], found.predictions["accuracy_after"]) == (0, None)


@pytest.mark.parametrize(
    ("data", "flags", "samples", "batches"),
    [
        ("named", (), 27, 5),
        ("once", (), 27, 5),
        ("odd_records", ("--forward", spec("call_with_picture")), 27, 5),
        ("uneven", ("--data-arg", "sizes=(9,9)"), 18, 2),
        ("dataset", (), 22, 1),
        ("dataset", ("--batch-size", "5"), 22, 5),
        ("Stream", ("--batch-size", "6"), 22, 4),
    ],
)
def test_every_kind_of_source_is_read_whole(saved, validate, data, flags, samples, batches):
    validate(saved.path, "--update-bn", *flags, data=data)
    written = load(saved.out)
    expected = torch.var_mean(saved.net.stem(models.images(samples)), (0, 2, 3))
    assert_close((written["first.running_var"], written["first.running_mean"]), expected)
    assert written["first.num_batches_tracked"] == batches


def test_batches_ends_an_endless_loader(saved, validate, tmp_path):
    flags = ("--batches", "9", "--data-arg", f"folder={tmp_path}")
    assert validate(saved.path, *flags, data="endless").batchnorm["batches"] == 9


@pytest.mark.parametrize(
    ("data", "flags", "code", "text"),
    [
        ("nothing", (), "no-data", "no batches"),
        ("one_tensor", (), "bad-data", "Tensor"),
        ("two_loaders", (), "bad-batch", "DataLoader"),
        ("breaks_midway", (), "bad-data", "the disk went away"),
        ("uneven", ("--batch-size", "4"), "usage", "bare Dataset"),
    ],
)
def test_bad_data_is_an_error_and_writes_nothing(saved, validate, data, flags, code, text):
    error = validate(saved.path, "--update-bn", *flags, data=data, exit_code=2).error
    assert error["code"] == code and text in error["message"]
    assert list(saved.path.parent.iterdir()) == [saved.path]


def test_nan_in_a_later_batch_fails_at_the_first_layer_it_reaches(saved, validate):
    check = validate(saved.path, "--update-bn", data="poisoned", exit_code=1).checks["batchnorm"]
    assert (check["status"], check["layer"]) == ("failed", "first")
    assert not saved.out.exists()


def test_model_without_batchnorm_has_nothing_to_update(saved, validate):
    torch.save(models.Net(norm="group").state_dict(), saved.path)
    found = validate(saved.path, "--update-bn", "--model-arg", "norm=group", data="uneven")
    assert "nothing to update" in found.notes["no-batchnorm"]["message"]
    assert found.output is None and not saved.out.exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not CAN_SCRIPT, reason="this torch cannot make TorchScript")
def test_scripted_batchnorm_is_an_error_only_if_it_must_be_updated(saved, validate):
    options = {"model": "scripted", "data": "uneven"}
    assert "TorchScript" in validate(saved.path, **options).checks["batchnorm"]["detail"]
    error = validate(saved.path, "--update-bn", **options, exit_code=2).error
    assert error["code"] == "unsupported-model"


def test_report_shows_drift_and_accuracy_in_80_columns(saved, run_cli):
    flags = ("--model", spec("Net"), "--data", spec("labelled"), "--device", "cpu", "--update-bn")
    text = run_cli("validate", saved.path, *flags).stdout
    assert all(word in text for word in ("first", "second", "accuracy", "net.bn.pth"))
    assert max(len(line) for line in text.splitlines() if "net." not in line) <= 80


def test_wrong_variances_alone_are_stale(saved, validate):
    validate(saved.path, "--update-bn", data="uneven")
    assert "stale-statistics" not in validate(saved.out, data="uneven").notes
    state = torch.load(saved.out, weights_only=True)
    torch.save(
        {k: v * 100 if k.endswith("running_var") else v for k, v in state.items()}, saved.out
    )
    assert (
        "a variance is off"
        in validate(saved.out, data="uneven").notes["stale-statistics"]["message"]
    )


def test_statistics_that_were_excluded_are_written_anew(saved, validate):
    validate(saved.path, "--update-bn", data="uneven")
    whole = torch.load(saved.out, weights_only=True)
    excludes = "--exclude", "*running_*", "--exclude", "*_tracked"
    validate(saved.path, *excludes, "--update-bn", "--force", data="uneven")
    torch.testing.assert_close(dict(torch.load(saved.out, weights_only=True)), dict(whole))


def test_accuracy_says_how_many_labels_were_no_class(saved, run_cli):
    flags = "--model", spec("Net"), "--data", spec("labelled"), "--data-arg", "classes=4"
    said = run_cli("validate", saved.path, *flags, "--device", "cpu").said
    assert "of 40 sampled" in said and "accuracy on the 30 of them" in said


def test_long_layer_names_keep_their_indices(saved, run_cli):
    torch.save(models.deeply_named().state_dict(), saved.path)
    flags = "--model", spec("deeply_named"), "--data", spec("uneven"), "--device", "cpu"
    said = run_cli("validate", saved.path, *flags).said
    assert "featur.0.convol " in said and "featur.1.convol " in said


def partly_frozen():
    model = models.Net()
    model.spare = torch.nn.BatchNorm2d(1)
    model.second.eval()
    return model


def test_layers_that_are_kept_or_thawed_and_a_file_that_is_not_written(save, run_cli):
    flags = "--data", spec("uneven"), "--device", "cpu", "--json"
    source = save(partly_frozen().state_dict())
    codes = run_cli("validate", source, "--model", f"{__name__}:partly_frozen", *flags).codes
    assert {"batchnorm-kept", "batchnorm-thawed"} <= set(codes)
    result = run_cli("validate", source, "--model", spec("Net"), *flags, "--update-bn", expect=1)
    assert "not-written" in result.codes


def test_a_rank_that_stays_local_says_so(monkeypatch):
    monkeypatch.setattr(update, "_ranks", lambda: 2)
    options = {"method": "pooled", "distributed": None, "forward": None}
    _, notes = update.update_in_place(models.uneven(), models.Net(), None, **options)
    assert [note.code for note in notes] == ["local-statistics"]
