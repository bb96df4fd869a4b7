"""A pass leaves the model, the random generators and torch's settings as they were."""

import copy
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import ckpttool
from ckpttool._run import two_models
from ckpttool._run.inputs import sharding
from ckpttool._run.job import Device, Job
from tests.oracle import assert_identical, snapshot
from tests.port.models import rows, trained

WRITES = {
    "in place": lambda layer: layer.weight.data.clamp_(-0.1, 0.1),
    "a part, twice": lambda layer: (layer.weight.data[1:].mul_(2), layer.weight.data[:2].add_(1)),
    "through out": lambda layer: torch.tanh(layer.weight.data, out=layer.weight.data),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data.tanh()),
    "a new parameter": lambda layer: setattr(layer, "bias", nn.Parameter(layer.bias + 1)),
}


class Writing(nn.Linear):
    def __init__(self, how):
        super().__init__(6, 6)
        self.how = how

    def forward(self, x):
        WRITES[self.how](self)
        return super().forward(x)


@pytest.mark.parametrize("how", WRITES)
def test_a_model_that_changes_its_own_weights_comes_back(how):
    b = trained(Writing(how))
    a = copy.deepcopy(b).half().float()
    before = snapshot(a), snapshot(b)
    assert ckpttool.compare(a, b, rows()).ok
    assert_identical(a.state_dict(), before[0]), assert_identical(b.state_dict(), before[1])


DRAWS = [
    lambda y: y + torch.randn_like(y),
    lambda y: y + torch.rand(6) + torch.randint(5, y.shape) + torch.empty(6).normal_(),
    lambda y: nn.functional.dropout(y)[:, torch.randperm(6)],
    lambda y: torch.native_dropout(y, 0.5, True)[0],
    lambda y: torch.distributions.Beta(y.exp(), 1).sample() + torch.bernoulli(y.sigmoid()),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_both_models_draw_alike_and_no_other_thread_notices(draw):
    model, x, seen = trained(nn.Linear(6, 6)), rows(), []

    def forward(model, x):
        other = threading.Thread(target=lambda: seen.append(torch.rand(3)))
        other.start(), other.join()
        return draw(model(x))

    torch.manual_seed(1)
    assert ckpttool.compare(model, model, x, forward=forward).ok
    seen.append(torch.rand(3))
    torch.manual_seed(1)
    assert all(torch.equal(one, torch.rand(3)) for one in seen)


def test_settings_come_back_when_calls_overlap():
    model, inside, done, seen = nn.Linear(6, 6), threading.Event(), threading.Event(), []

    def comparing(then):
        ckpttool.compare(model, model, rows(), forward=lambda net, x: (then(), net(x))[1])

    def wait():
        inside.set(), done.wait(30), seen.append(torch.get_float32_matmul_precision())

    second = threading.Thread(target=comparing, args=[wait])
    torch.set_float32_matmul_precision("high")
    try:
        comparing(lambda: second.ident or (second.start(), inside.wait(30)))
        done.set(), second.join()
        assert set(seen) == {"highest"} and torch.get_float32_matmul_precision() == "high"
        assert torch.backends.mha.get_fastpath_enabled()
    finally:
        torch.set_float32_matmul_precision("highest")


SETTINGS = """
import itertools, os, torch
from ckpttool._run.passes.restoring import full_precision

b = torch.backends
CHOICES = ["pass", "torch.set_float32_matmul_precision('medium')", "b.cudnn.allow_tf32 = False"]
CHOICES += ["b.cuda.matmul.allow_tf32 = True"]
PRODUCTS = {"torch.get_float32_matmul_precision()": "highest", "b.cuda.matmul.allow_tf32": False}
CUDNN, LATER = {"b.cudnn.allow_tf32": False}, "pass"
if hasattr(b, "fp32_precision"):
    CHOICES += ["b.fp32_precision = 'tf32'", "b.cudnn.conv.fp32_precision = 'ieee'"]
    CHOICES += ["b.cuda.matmul.fp32_precision = 'tf32'", "b.mkldnn.conv.fp32_precision = 'bf16'"]
    owners = "cuda.matmul mkldnn.matmul mkldnn.conv mkldnn.rnn"
    PRODUCTS |= {f"b.{owner}.fp32_precision": "ieee" for owner in owners.split()}
    CUDNN |= {f"b.cudnn.{owner}.fp32_precision": "ieee" for owner in ("conv", "rnn")}
    LATER = "b.fp32_precision = 'ieee'"

def read(texts):
    found = {}
    for text in texts:
        try:
            found[text] = eval(text)
        except RuntimeError:
            found[text] = "raises"
    return found

def in_a_child(pair, has_cuda, is_used):
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        assert os.waitpid(child, 0)[1] == 0, pair
        with open(reader) as said:
            return said.read()
    exec(";".join(pair))
    torch.cuda.is_initialized = lambda: has_cuda
    for _ in range(is_used):
        with full_precision():
            wanted = PRODUCTS | CUDNN if has_cuda else PRODUCTS
            assert read(wanted) == wanted
    now = read(PRODUCTS | CUDNN)
    exec(LATER)  # what inherited its value still does
    os.write(writer, repr([now, read(PRODUCTS if has_cuda else PRODUCTS | CUDNN)]).encode())
    os._exit(0)

for pair in itertools.combinations_with_replacement(CHOICES, 2):
    for has_cuda in (False, True):
        ours, theirs = (in_a_child(pair, has_cuda, is_used) for is_used in (True, False))
        assert ours == theirs, (pair, has_cuda, ours, theirs)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_any_two_precision_settings_are_switched_off_and_put_back():
    done = subprocess.run([sys.executable, "-c", SETTINGS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_cuda_is_seeded_alike_before_each_model_is_built(monkeypatch):
    from ckpttool._base.spec import Spec

    events, card = [], Device("cuda:0", "GPU-0")
    monkeypatch.setattr(two_models.devices, "choose", lambda *_: ([card], []))
    monkeypatch.setattr(two_models, "usable_device", torch.device)
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    monkeypatch.setattr(sharding.torch.cuda, "manual_seed", events.append)
    monkeypatch.setattr(two_models, "build_model", lambda _: events.append("built") or nn.ReLU())
    spec = Spec("model", "torch.nn:ReLU", {})
    with two_models.two_models(Job(model=spec), spec, "cuda:0"):
        assert events == [events[0], "built"] * 2


def test_a_models_own_generator_comes_back():
    model = trained(nn.Linear(6, 6))
    model.generator = torch.Generator().manual_seed(3)
    before = model.generator.get_state()

    def forward(model, x):
        return model(x) + torch.rand(6, generator=model.generator)

    assert ckpttool.compare(model, model, rows(), forward=forward).ok
    assert torch.equal(before, model.generator.get_state())
