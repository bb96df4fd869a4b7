"""A small noisy task, whose names work as SPECs."""

import copy
import functools

import torch
from torch import nn
from torch.nn import functional

CLASSES = 4
SPEC = "tests.best.task:"


def net(outputs=CLASSES):
    return nn.Sequential(nn.Linear(8, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, outputs))


def samples(count, seed):
    centres = torch.randn(CLASSES, 8, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    return centres[labels] + 1.3 * torch.randn(count, 8, generator=generator), labels


def batches(x, y, size):
    return list(zip(x.split(size), y.split(size), strict=True))


def training():
    return batches(*samples(256, 1), 64)


def validation():
    """Uneven and sorted by class, so that no mean of the batches' means is right."""
    x, y = samples(300, 2)
    order = y.argsort(stable=True)
    return batches(x[order], y[order], 128)


def held_out():
    return batches(*samples(2000, 3), 1000)


def error_rate(output, batch):
    return (output.argmax(1) != batch[1]).float().mean()


def macro_f1():
    from torchmetrics.classification import MulticlassF1Score

    return MulticlassF1Score(CLASSES, average="macro")


def area_under_curve():
    from torchmetrics.classification import MulticlassAUROC

    return MulticlassAUROC(CLASSES)


def unmergeable():
    """Its state cannot be merged."""
    from torchmetrics import Metric

    class Largest(Metric):
        higher_is_better = True

        def __init__(self):
            super().__init__()
            self.add_state("top", torch.zeros(()), dist_reduce_fx="sum")

        def update(self, scores, labels):
            self.top = torch.maximum(self.top, scores.max())

        def compute(self):
            return self.top

    return Largest()


@functools.cache
def epochs(count=8):
    """The raw weights after each epoch at a far too high rate, and an EMA with stale buffers."""
    torch.manual_seed(0)
    model, (x, y), found = net(), samples(256, 1), []
    ema, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 1.5, momentum=0.8)
    for _ in range(count):
        for rows in torch.randperm(256).split(16):
            optimizer.zero_grad()
            functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            for ours, theirs in zip(ema.parameters(), model.parameters(), strict=True):
                ours.data.lerp_(theirs.data, 0.05)
        found.append(copy.deepcopy((model.state_dict(), ema.state_dict())))
    return found


def write_run(folder, contents=lambda raw, ema, epoch: raw, count=8):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"epoch{number}.pth" for number in range(5, 5 + count)]
    for epoch, (path, sets) in enumerate(zip(paths, epochs(), strict=False)):
        torch.save(contents(*copy.deepcopy(sets), epoch), path)
    return paths


def loaded(state):
    model = net()
    model.load_state_dict(state if isinstance(state, dict) else torch.load(state))
    return model.eval()


@torch.no_grad()
def outputs(model, data):
    return torch.cat([model.eval()(x) for x, _ in data]), torch.cat([y for _, y in data])


def accuracy(model, data):
    scores, labels = outputs(model, data)
    return float((scores.argmax(1) == labels).double().mean())
