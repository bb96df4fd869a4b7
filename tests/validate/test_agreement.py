"""The comparison of a GPU's pass with the CPU's. A second CPU pass stands in for the GPU's."""

import copy

import pytest
import torch
from torch import nn

from ckpttool._validate import worker
from ckpttool._validate.batches import default_forward
from ckpttool._validate.forward import check_agreement, trace, without_tf32
from tests.validate import models


def traced(model):
    return trace(model, models.images(4), default_forward, torch.device("cpu"))


@pytest.mark.parametrize(
    ("error", "status", "layer"), [(1e-6, "passed", None), (0.2, "failed", "mix")]
)
def test_disagreement_names_the_layer_where_it_begins(error, status, layer):
    torch.manual_seed(0)
    net = models.Net()
    other = copy.deepcopy(net)
    other.mix.weight.data *= 1 + error
    check = check_agreement(traced(net), traced(other))
    assert (check.status, check.layer) == (status, layer)


def test_command_compares_any_other_device_with_the_cpu(saved, validate, monkeypatch):
    monkeypatch.setattr(worker, "_open", lambda device: torch.device("cpu", 0))
    monkeypatch.setattr(worker, "_peak_bytes", lambda device: 1)
    found = validate(saved.path, data="uneven")
    assert found.checks["agreement"]["status"] == found.checks["batchnorm"]["status"] == "passed"


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def test_what_cannot_be_compared_is_skipped_with_the_reason():
    noisy = check_agreement(traced(Noisy()), traced(Noisy()))
    assert noisy.status == "skipped" and "random numbers" in noisy.detail
    gpu_only = check_agreement(traced(nn.Linear(1, 1)), traced(models.Net()))
    assert gpu_only.status == "skipped" and "on the CPU" in gpu_only.detail


def test_tf32_is_off_only_for_the_comparison():
    def allowed():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    assert allowed() == (True, False)
    with without_tf32():
        assert allowed() == (False, False)
    assert allowed() == (True, False)
