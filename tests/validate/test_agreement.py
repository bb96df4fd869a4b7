"""The comparison of a GPU's pass with the CPU's. A second CPU pass stands in for the GPU's."""

import copy

import pytest
import torch
from torch import nn

from ckpttool._run.inputs.batches import HOST, default_forward
from ckpttool._validate.checks.agreement import check_against, reference_of
from tests.validate import models


def agreement(on_cpu, on_gpu, batch):
    reference = reference_of(copy.deepcopy(on_cpu), batch, default_forward)
    return check_against(reference, on_gpu, default_forward, HOST)


@pytest.mark.parametrize(
    ("error", "status", "layer"), [(1e-6, "passed", None), (0.2, "failed", "mix")]
)
def test_disagreement_names_the_layer_where_it_begins(error, status, layer):
    torch.manual_seed(0)
    net = models.Net()
    other = copy.deepcopy(net)
    other.mix.weight.data *= 1 + error
    check = agreement(net, other, models.images(4))
    assert (check.status, check.layer) == (status, layer)


def test_a_near_tie_may_flip_in_16_bits_but_no_more():
    torch.manual_seed(0)
    net, batch = models.Chooser().bfloat16(), torch.randn(2, 300, 8).bfloat16()
    assert not torch.equal(net(batch), copy.deepcopy(net).float()(batch.float()))
    assert agreement(net, net, batch).status == "passed"
    other = copy.deepcopy(net)
    other.bias.data[0] += 1
    assert agreement(net, other, batch).status == "failed"


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def test_what_cannot_be_compared_is_skipped():
    assert agreement(Noisy(), Noisy(), models.images(4)).status == "skipped"
    assert reference_of(nn.Linear(1, 1), models.images(4), default_forward).status == "skipped"


def test_the_reference_is_a_few_samples_in_float32():
    net = models.Net().bfloat16().eval()
    batch = models.images(50).bfloat16()
    wanted = copy.deepcopy(net).float()(batch[:2].float())
    reference = reference_of(net, (batch, "labels"), default_forward)
    assert torch.equal(reference.batch[0], batch[:2])
    assert torch.equal(reference.trace.outputs[""], wanted)


def test_a_batch_that_cannot_be_cut_is_taken_whole():
    reference = reference_of(nn.Unflatten(0, (2, 3)), torch.ones(6), default_forward)
    assert len(reference.batch) == 6
