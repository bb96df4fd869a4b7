"""Reading classes out of a model's output."""

import pytest
import torch

from ckpttool._run.scores.readings import classes, compare
from ckpttool._validate.results import Predictions

TRUTH = torch.tensor([[0, 2, 1, 1], [2, 2, 0, 1]])
SCORES = torch.nn.functional.one_hot(TRUTH).float()  # (2, 4, 3): the classes come last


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
    predicted, truth = classes(output, labels)
    assert predicted.flatten().tolist() == truth.flatten().tolist() == labels.flatten().tolist()


@pytest.mark.parametrize("output", [SCORES, torch.zeros(4, 1), torch.zeros(4), TRUTH, None])
def test_output_that_may_be_no_scores_gives_no_predictions(output):
    assert classes(output, None) is None


def test_ignored_labels_do_not_count():
    after, truth = classes(SCORES[0], torch.tensor([0, -100, 255, 1]))
    assert compare(torch.zeros_like(after), after, truth) == Predictions(4, 3, 2, 1, 2)
