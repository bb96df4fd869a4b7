"""The comparison of a GPU's pass with the CPU's. A second CPU pass stands in for the GPU's."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from ckpttool._run.inputs.batches import default_forward
from ckpttool._validate.checks.agreement import check_agreement, reference_of
from ckpttool._validate.checks.forward import trace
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


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def test_what_cannot_be_compared_is_skipped():
    assert check_agreement(traced(Noisy()), traced(Noisy())).status == "skipped"
    assert reference_of(nn.Linear(1, 1), models.images(4), default_forward).status == "skipped"


def test_the_reference_is_a_few_samples_in_float32():
    net = models.Net().bfloat16().eval()
    batch = models.images(50).bfloat16()
    wanted = copy.deepcopy(net).float()(batch[:2].float())
    reference = reference_of(net, (batch, "labels"), default_forward)
    assert torch.equal(reference.batch[0], batch[:2])
    assert torch.equal(reference.trace.outputs[0], wanted)


def test_a_batch_that_cannot_be_cut_is_taken_whole():
    reference = reference_of(nn.Unflatten(0, (2, 3)), torch.ones(6), default_forward)
    assert len(reference.batch) == 6


SETTINGS = """
import itertools, os, torch
from ckpttool._run.passes.settings import full_precision

b = torch.backends
CHOICES = ["pass", "torch.set_float32_matmul_precision('medium')", "b.cudnn.allow_tf32 = False"]
CHOICES += ["b.cuda.matmul.allow_tf32 = True"]
OLDER = ["torch.get_float32_matmul_precision()", "b.cudnn.allow_tf32", "b.cuda.matmul.allow_tf32"]
NEWER = []
if hasattr(b, "fp32_precision"):
    CHOICES += ["b.fp32_precision = 'tf32'", "b.cudnn.conv.fp32_precision = 'ieee'"]
    CHOICES += ["b.cuda.matmul.fp32_precision = 'tf32'", "b.mkldnn.conv.fp32_precision = 'bf16'"]
    owners = "cuda.matmul cudnn.conv cudnn.rnn mkldnn.matmul mkldnn.conv mkldnn.rnn"
    NEWER = [f"b.{owner}.fp32_precision" for owner in owners.split()]

def read(text):
    try:
        return eval(text)
    except RuntimeError:
        return "raises"

for pair in itertools.product(CHOICES, repeat=2):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0, pair
        continue
    exec(";".join(pair))
    before = list(map(read, OLDER + NEWER))
    with full_precision():
        assert list(map(read, OLDER + NEWER)) == ["highest", False, False] + ["ieee"] * len(NEWER)
    assert list(map(read, OLDER + NEWER)) == before
    os._exit(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_any_two_precision_settings_are_switched_off_and_put_back():
    done = subprocess.run([sys.executable, "-c", SETTINGS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
