"""Accuracy is of the right tensors, and sorted batches give no new statistics."""

import pytest
import torch
from torch import nn
from torch.nn.functional import one_hot

import ckpttool
from ckpttool._run.scores import readings_of, top_classes
from tests.oracle import assert_identical, snapshot

HERE = "tests.run.test_scores"
TRUTH = torch.tensor([[0, 2, 1, 1], [2, 2, 0, 1]])
SCORES = one_hot(TRUTH).float()  # (2, 4, 3): the classes come last


@pytest.mark.parametrize(
    ("output", "labels"),
    [
        (SCORES[0], TRUTH[0]),
        (SCORES[0], TRUTH[0, :, None]),
        (SCORES, TRUTH),
        (SCORES.transpose(1, 2), TRUTH),
        ((torch.tensor(0.5), SCORES), TRUTH),
        ({"features": -SCORES, "logits": SCORES}, TRUTH),
    ],
)
def test_labels_show_the_axis_of_the_classes(output, labels):
    (guesses,) = readings_of(output, (None, labels)).values()
    assert guesses.predicted.tolist() == guesses.truth.tolist() == labels.flatten().tolist()


@pytest.mark.parametrize("output", [SCORES, torch.zeros(4, 1), torch.zeros(4), TRUTH, None])
def test_output_that_may_be_no_scores_gives_no_predictions(output):
    assert top_classes(output) is None


OUTPUTS = {
    "scores": lambda x: x[:, :3],
    "after features": lambda x: (x[:, 3:], x[:, :3]),
    "after a broken head": lambda x: (x[:, 5:], x[:, :3]),
    "before features": lambda x: (x[:, :3], x[:, 3:]),
    "logit": lambda x: x[:, :1],
    "flat logit": lambda x: x[:, 0],
    "probability": lambda x: x[:, :1].sigmoid(),
    "features alone": lambda x: (x[:, 3:], x[:, 4:]),
}
BATCHES = {
    "classes": lambda x, y: (x, y),
    "after lengths": lambda x, y: (x, torch.arange(len(y)) % 9, y),
    "after other classes": lambda x, y: (x, torch.arange(len(y)) % 3, y),
    "before indices": lambda x, y: (x, y, torch.arange(len(y))),
    "one-hot": lambda x, y: (x, one_hot(y, 3)),
    "smoothed": lambda x, y: (x, one_hot(y, 3) * 0.85 + 0.05),
    "binary": lambda x, y: (x, (x[:, 0] > 0).float()),
    "signs": lambda x, y: (x, x[:, 0].sign().long()),
    "several at once": lambda x, y: (x, (x[:, :3] > 0).float()),
    "numbers": lambda x, y: (x, x[:, :1]),
}


class Perfect(nn.Linear):
    def __init__(self, output):
        super().__init__(8, 8, bias=False)
        self.output = output

    def forward(self, x):
        return OUTPUTS[self.output](super().forward(x))


def batches(kind):
    inputs = torch.randn(5, 40, 8, generator=torch.Generator().manual_seed(0))
    return [BATCHES[kind](x, x[:, :3].argmax(1)) for x in inputs]


@pytest.mark.parametrize(
    ("output", "batch", "share"),
    [
        *(
            ("scores", batch, 1)
            for batch in ("after lengths", "before indices", "one-hot", "smoothed")
        ),
        *((output, "classes", 1) for output in ("after features", "before features")),
        *((output, "binary", 1) for output in ("logit", "flat logit", "probability")),
        ("after features", "after lengths", 1),
        ("features alone", "classes", None),
        ("after a broken head", "classes", None),
        ("scores", "after other classes", None),
        ("scores", "several at once", None),
        *(("logit", batch, None) for batch in ("signs", "numbers", "classes")),
    ],
)
def test_a_perfect_model_scores_all_or_is_not_scored(run_cli, save, output, batch, share):
    flags = "--model", f"{HERE}:Perfect", "--model-arg", f"output={output}", "--device", "cpu"
    flags += "--data", f"{HERE}:batches", "--data-arg", f"kind={batch}", "--json"
    path = save({"weight": torch.eye(8)})
    done = run_cli("validate", path, *flags)
    accuracy, has_choice = (
        done.json["result"]["accuracy"],
        {*f"{output} {batch}".split()} & {"after", "before"},
    )
    assert ("several-scores" in done.codes) == bool(share and has_choice)
    assert (accuracy and accuracy["share"]) == share
    save({"weight": -torch.eye(8)})
    run_cli("validate", path, *flags, "--min-accuracy", "0.5", expect=1)


def net():
    stages = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()) for _ in range(3))
    return nn.Sequential(*stages, nn.Linear(4, 4))


def clusters(order):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(512) // 128
    labels = labels[torch.randperm(512, generator=generator)] if order == "mixed" else labels
    x = 4 * one_hot(labels) + torch.randn(512, 4, generator=generator)
    given = {"one-hot": one_hot(labels), "dummy": 0 * labels}.get(order, labels)
    return list(zip(x.split(32), given.split(32), strict=True))


@pytest.mark.parametrize(("order", "device"), [("sorted", "cpu,cpu"), ("one-hot", "cpu")])
def test_sorted_batches_blame_no_code_and_give_no_statistics(
    run_cli, save, tmp_path, order, device
):
    torch.manual_seed(0)
    ckpttool.update_bn(clusters("dummy"), model := net())
    ckpttool.update_bn(clusters("mixed"), model)
    flags = save(model.state_dict()), "--model", f"{HERE}:net", "--data", f"{HERE}:clusters"
    flags += "--data-arg", f"order={order}", "--json", "--device"
    done = run_cli("validate", *flags, "cpu", "--strict")
    assert done.codes == ["sorted-batches"] and done.json["result"]["accuracy"]
    run_cli("validate", *flags, device, "--update-bn", expect=1)
    assert not (tmp_path / "a.bn.pth").exists()
    before = snapshot(model)
    with pytest.raises(ckpttool.CheckpointError) as raised:
        ckpttool.update_bn(
            [(x, 32 * n + torch.arange(32), y) for n, (x, y) in enumerate(clusters(order))], model
        )
    assert raised.value.code == "sorted-batches"
    assert_identical(model.state_dict(), before)


def test_with_sorted_batches_no_hint_repeats_the_command_that_failed(run_cli, save):
    flags = save(net().state_dict()), "--model", f"{HERE}:net", "--data", f"{HERE}:clusters"
    flags += "--update-bn", "--json", "--data-arg"
    notes = run_cli("validate", *flags, "order=sorted", expect=1).json["notes"]
    assert not any("--update-bn" in (note["hint"] or "") for note in notes)
    assert "bn-never-updated" in [note["code"] for note in notes]


def one_by_one():
    images = torch.randn(40, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return list((images + torch.arange(40).view(-1, 1, 1, 1)).split(1))


def two_norms():
    return nn.Sequential(
        *(m for _ in "ab" for m in (nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU()))
    )


def test_batches_of_one_sample_blame_no_code_and_give_no_statistics(run_cli, refusal, save):
    torch.manual_seed(0)
    ckpttool.update_bn([torch.cat(one_by_one())], model := two_norms())
    flags = save(model.state_dict()), "--model", f"{HERE}:two_norms", "--device", "cpu"
    flags += "--data", f"{HERE}:one_by_one"
    assert run_cli("validate", *flags, "--json").codes == ["single-samples"]
    assert refusal("validate", *flags, "--update-bn") == "single-samples"
    run_cli("validate", *flags, "--update-bn", "--allow", "single-samples")
