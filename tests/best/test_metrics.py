"""Each metric equals its value on all of the data at once."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import update_bn

import ckpttool
from tests.best import task
from tests.best.task import SPEC, loaded, outputs
from tests.lora.conftest import llama
from tests.oracle import stock_load

FLAGS = "--model", f"{SPEC}net", "--data", f"{SPEC}validation", "--device", "cpu", "--json"


def score(model, data, metric):
    found = ckpttool.validate(model.state_dict(), model, data=data, metric=metric, device="cpu")
    return found.to_dict()["score"]


def whole(factory):
    def measure(scores, labels):
        pytest.importorskip("torchmetrics")
        return factory()(scores, labels)

    return measure


@pytest.mark.parametrize(
    ("metric", "measure"),
    [
        ("accuracy", lambda scores, labels: (scores.argmax(1) == labels).double().mean()),
        ("Loss", functional.cross_entropy),
        (f"{SPEC}error_rate", lambda scores, labels: task.error_rate(scores, (None, labels))),
        (f"{SPEC}macro_f1", whole(task.macro_f1)),
        (f"{SPEC}area_under_curve", whole(task.area_under_curve)),
    ],
)
def test_validate_and_compare_score_uneven_batches(save, run_cli, metric, measure):
    states = [raw for raw, _ in task.epochs()[-2:]]
    paths = [save(state, f"{at}.pth") for at, state in enumerate(states)]
    wanted = [float(measure(*outputs(loaded(state), task.validation()))) for state in states]

    files = run_cli("validate", *paths, *FLAGS, "--metric", metric).json["result"]["files"]
    both = run_cli("compare", *paths, *FLAGS, "--metric", metric, expect=1).json["result"]["scores"]

    assert [one["score"] for one in files] == pytest.approx(wanted, abs=1e-5)
    assert [both["a"], both["b"]] == pytest.approx(wanted, abs=1e-5)
    assert all(0 < one["score_error"] < 0.5 for one in files)
    sign = -1 if both["metric"]["lower_is_better"] else 1
    assert both["gain"] == pytest.approx(sign * (wanted[0] - wanted[1]), abs=1e-5)


LOSSES = {
    "softmax": (nn.Softmax(1), 4, lambda y: y, lambda p, y: functional.nll_loss(p.log(), y)),
    "logit": (nn.Flatten(0), 1, lambda y: (y > 1).float(), nn.BCEWithLogitsLoss()),
    "sigmoid": (nn.Sigmoid(), 1, lambda y: (y[:, None] > 1).float(), nn.BCELoss()),
    "several": (
        nn.Identity(),
        3,
        lambda y: (y[:, None] > torch.arange(3)).float(),
        nn.BCEWithLogitsLoss(),
    ),
    "values": (nn.Identity(), 1, lambda y: y[:, None] * 0.7, nn.MSELoss()),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_the_loss_suits_the_labels(kind):
    last, width, labels_of, loss = LOSSES[kind]
    model = nn.Sequential(nn.Linear(8, width), last)
    data = [(x, labels_of(y)) for x, y in task.validation()]
    assert score(model, data, "loss") == pytest.approx(float(loss(*outputs(model, data))), 1e-5)


def test_a_language_models_own_loss_counts_each_token_once():
    model, ids = llama(), torch.randint(37, (5, 9))
    labels = ids.masked_fill(torch.arange(9) > torch.tensor([[8], [2], [3], [7], [1]]), -100)
    data = [{"input_ids": x, "labels": y} for x, y in task.batches(ids, labels, 2)]
    wanted = model(input_ids=ids, labels=labels).loss.item()
    assert score(model, data, "loss") == pytest.approx(wanted, 1e-5)


def test_live_models_are_scored_on_their_batch():
    a, b = (loaded(raw) for raw, _ in task.epochs()[-2:])
    batch = task.held_out()[0]
    found = ckpttool.compare(a, b, batch, metric="accuracy")
    assert found.to_dict()["scores"]["b"] == task.accuracy(b, [batch]) and "accuracy" in str(found)


@pytest.mark.parametrize("metric", ["f1", "torch.nn:MSELoss", "torch:is_same_size", "builtins:zip"])
def test_what_is_no_metric(save, refusal, metric):
    assert (
        refusal("validate", save(task.epochs()[0][0]), *FLAGS, "--metric", metric) == "bad-metric"
    )


def test_a_state_that_does_not_add_up_is_refused_for_several_workers(save, refusal):
    pytest.importorskip("torchmetrics")
    flags = *FLAGS, "--metric", f"{SPEC}unmergeable", "--device", "cpu,cpu"
    assert refusal("validate", save(task.epochs()[0][0]), *flags) == "bad-metric"


@pytest.mark.parametrize("spoiled", [None, math.nan, -1.0])
def test_statistics_come_from_the_training_data_even_if_they_were_nan(save, run_cli, spoiled):
    state = task.epochs()[-1][1]
    wanted = loaded(state)
    update_bn(task.training(), wanted)
    path = save(state | ({"1.running_var": torch.full([24], spoiled)} if spoiled else {}))
    flags = *FLAGS, "--bn-data", f"{SPEC}training", "--bn-method", "torch"
    run_cli("validate", path, *flags, expect=int(spoiled is not None))

    found = run_cli("validate", path, *flags, "--update-bn").json["result"]

    torch.testing.assert_close(stock_load(path.with_suffix(".bn.pth")), wanted.state_dict())
    assert found["score"] == task.accuracy(wanted, task.validation())


def test_nan_in_a_layer_that_no_batch_reaches_is_not_written(tmp_path):
    model = task.net()
    model[0].spare = nn.BatchNorm1d(2)
    model[0].spare.running_mean.fill_(math.nan)
    options = {"data": task.training(), "update_bn": True, "output": tmp_path / "out.pth"}
    assert not ckpttool.validate(model.state_dict(), model, device="cpu", **options).ok
    assert not (tmp_path / "out.pth").exists()


class Loud(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)

    def forward(self, x):
        return (super().forward(x) * 1e3).square()


def test_a_half_file_is_checked_in_its_own_dtype_by_following_the_hint(save, run_cli):
    path = save(Loud().half().state_dict())
    flags = *FLAGS, "--model", f"{__name__}:Loud"
    (hint,) = (n["hint"] for n in run_cli("validate", path, *flags).json["notes"] if n["hint"])
    run_cli("validate", path, *flags, *hint.split()[:2], expect=1)
    run_cli("validate", path, *flags, "--dtype", "bf16")
    found = run_cli("compare", path, path, *flags, "--dtype", "float16", expect=1).json["result"]
    assert found["dtypes"] == ["float16", "float32"]


def test_soft_labels_get_their_cross_entropy():
    model = nn.Linear(8, 4)
    for soften in (
        lambda y: functional.one_hot(y, 4) * 0.8 + 0.05,
        lambda y: torch.rand(len(y), 4),
    ):
        data = [(x, functional.normalize(soften(y), 1)) for x, y in task.validation()]
        wanted = functional.cross_entropy(*outputs(model, data)).item()
        assert score(model, data, "loss") == pytest.approx(wanted, 1e-5)


MISLEADING = {
    "a flag": lambda x, y: (x, x[:, :1], (y > 1).long()),
    "255": lambda x, y: (x, (y > 1) * 255),
    "smoothed": lambda x, y: (x, (y[:, None] > 1) * 0.9 + 0.05),
}


@pytest.mark.parametrize("metric", ["accuracy", "loss"])
@pytest.mark.parametrize("kind", [*MISLEADING, "beyond"])
def test_labels_that_could_be_misread_are_refused(kind, metric):
    model = nn.Linear(8, 3 if kind == "beyond" else 1)
    nn.init.ones_(model.weight)
    data = [MISLEADING.get(kind, lambda *both: both)(*batch) for batch in task.validation()]
    with pytest.raises(ckpttool.CheckpointError) as raised:
        score(model, data, metric)
    assert raised.value.code == "no-score"


def lazy():
    return nn.LazyLinear(4)


def test_a_lazy_model_runs_in_another_dtype(save, run_cli):
    path = save(nn.Linear(8, 4).state_dict())
    run_cli("validate", path, *FLAGS, "--model", f"{__name__}:lazy", "--dtype", "bfloat16")
