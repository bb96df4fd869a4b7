"""Models and data for the validator's tests. Worker processes import this file by its path."""

import atexit
import functools
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset


class Net(nn.Module):
    """Takes (N, 2, 6, 6) and gives three scores."""

    def __init__(self, dropout=0.0, norm="batch"):
        super().__init__()
        kinds = {
            "batch": nn.BatchNorm2d,
            "sync": nn.SyncBatchNorm,
            "group": lambda channels: nn.GroupNorm(2, channels),
            "manual": ManualGroupNorm,
        }
        self.stem = nn.Conv2d(2, 4, 3)
        self.first = kinds[norm](4)
        self.drop = nn.Dropout(dropout)
        self.mix = nn.Conv2d(4, 8, 1)
        self.second = kinds[norm](8)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.drop(self.first(self.stem(x)).tanh())
        return self.head(self.second(self.mix(x)).mean((2, 3)))


class ManualGroupNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, x):
        groups = x.view(len(x), 2, -1)
        unit = (groups - groups.mean(2, keepdim=True)) / (groups.var(2, keepdim=True) + 1e-5).sqrt()
        return unit.view_as(x) * self.scale


class Chatty(Net):
    def __init__(self, norm):
        super().__init__(norm=norm)
        atexit.register(print, "said at exit")

    def forward(self, x):
        print("said by print")
        os.write(1, b"said by the C library\n")
        return super().forward(x)


class Masked(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0.0, 0.0, -torch.inf]))

    def forward(self, x):
        return (super().forward(x) + self.mask).softmax(1)


class HasNoBuffers(Net):
    def named_buffers(self, *args, **kwargs):
        raise NotImplementedError


class Logarithm(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, x):
        return (x + self.shift).log()


def takes_logarithm(shift=-0.5):
    inner = nn.Sequential(Logarithm(shift), nn.Tanh())
    return nn.Sequential(nn.Identity(), inner, nn.Linear(6, 2))


class AddsOneOnGpu(nn.Module):
    def forward(self, x):
        return x + int(not x.is_cpu)


def differs_on_gpu():
    return nn.Sequential(nn.Linear(6, 6), AddsOneOnGpu(), nn.Linear(6, 2))


def reuses_a_layer():
    layer = nn.BatchNorm2d(2)
    return nn.Sequential(layer, nn.Softplus(), layer)


def scripted():
    return torch.jit.script(Net())


def embedding():
    return nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2))


class Troubled(Net):
    """Gets into trouble on a batch of five samples, and takes its time over all others."""

    def __init__(self, trouble, folder):
        super().__init__()
        self.trouble, self.folder = trouble, Path(folder)
        (self.folder / f"{os.getpid()}.pid").touch()

    def forward(self, x):
        if len(x) == 5 and self.trouble == "raise":
            raise ValueError("five is too many")
        if len(x) == 5 and self.trouble == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if len(x) == 5 and self.trouble == "memory":
            torch.empty(1 << 60, dtype=torch.uint8, device=x.device)
        if len(x) == 3:
            (self.folder / f"{os.getpid()}.busy").touch()
            time.sleep(0.02)
        return super().forward(x)


def images(count, seed=0):
    return 3 * torch.randn(count, 2, 6, 6, generator=torch.Generator().manual_seed(seed)) + 2


def uneven(sizes=(7, 7, 4, 7, 2)):
    return list(images(sum(sizes)).split(list(sizes)))


def labelled(classes=3):
    x = images(40)
    return list(zip(x.split(10), (torch.arange(40) % classes).split(10), strict=True))


def named():
    return [{"x": batch} for batch in uneven()]


def odd_records():
    return [{"picture": batch, "path": "a.png"} for batch in uneven()]


def call_with_picture(model, batch):
    return model(batch["picture"].to(next(model.parameters()).device))


def once():
    yield from uneven()


def nothing():
    return []


def one_tensor():
    return images(8)


def two_loaders():
    return DataLoader(dataset()), DataLoader(dataset())


def poisoned():
    batches = uneven()
    batches[3][0, 0, 0, 0] = torch.nan
    return batches


def breaks_midway():
    yield from uneven()[:2]
    raise OSError("the disk went away")


def dataset():
    return TensorDataset(images(22), torch.arange(22) % 3)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(images(22))


class Augmented(Dataset):
    """Adds noise from all three global generators, and logs which process read what."""

    def __init__(self, log):
        self.images, self.log = images(18), log

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        if self.log:
            with open(Path(self.log, f"{os.getpid()}.read"), "a") as file:
                print(index, file=file)
        return self.images[index] + torch.randn(()) + np.random.rand() + random.random()


def augmented(log=None, loader_workers=0):
    return DataLoader(Augmented(log), 7, shuffle=True, num_workers=loader_workers)


def differs_by_process():
    generator = torch.Generator().manual_seed(os.getpid())
    return DataLoader(dataset(), 4, shuffle=True, generator=generator)


class Endless(IterableDataset):
    """Its fourth batch, which the second of two workers gets, is the troublesome one."""

    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        Path(self.folder, f"{os.getpid()}.pid").touch()
        yield from uneven((4, 4, 4, 5))
        while True:
            yield images(3)


def endless(folder, loader_workers=0):
    return DataLoader(Endless(folder), batch_size=None, num_workers=loader_workers)


class WithFeatures(Net):
    def forward(self, x):
        return x.flatten(1), super().forward(x)


def deeply_named():
    def stage():
        return nn.ModuleDict({"convolution_normalization": nn.BatchNorm2d(2)})

    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.feature_extractor_stages = nn.ModuleList([stage(), stage()])

        def forward(self, x):
            return sum(s.convolution_normalization(x) for s in self.feature_extractor_stages)

    return Deep()


class Graph:
    """A batch as PyG makes them: no container, but with a `to` method."""

    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Graph(self.x.to(device))


class OnGraphs(Net):
    def forward(self, graph):
        return super().forward(graph.x)


def graphs():
    return list(map(Graph, uneven()))


@functools.cache
def cached():
    return Net()


@functools.cache
def _stem():
    return Net().stem


def shares_its_stem():
    net = Net()
    net.stem = _stem()
    return net


def in_dtype(name):
    return Net().to(getattr(torch, name))


def uneven_in_dtype(name):
    return [batch.to(getattr(torch, name)) for batch in uneven()]


class Autocast(Net):
    def forward(self, x):
        with torch.autocast(x.device.type):
            return super().forward(x)


def channels_last():
    return Net().to(memory_format=torch.channels_last)


def pinned(loader_workers=0):
    return DataLoader(dataset(), 5, pin_memory=True, num_workers=loader_workers)


def split_by_rank():
    """As webdataset does, from the environment."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    yield from uneven()[rank::size]


class Chooser(nn.Linear):
    """It returns classes alone."""

    def __init__(self):
        super().__init__(8, 50)

    def forward(self, x):
        return super().forward(x).argmax(-1)


def chooser_in_16_bits():
    return Chooser().bfloat16()


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.norm = nn.GRU(4, 3, batch_first=True), nn.BatchNorm1d(3)

    def forward(self, x, lengths):
        if x.device.type == "lazy":  # which cannot pack, nor run a GRU
            packed = nn.utils.rnn.pack_padded_sequence(x.cpu(), lengths, batch_first=True)
            return self.norm(packed.data[:, :3].contiguous().to(x.device))
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        return self.norm(self.memory(packed)[1][0])


def padded():
    generator = torch.Generator().manual_seed(0)
    lengths = torch.tensor([5, 4, 4, 2])
    return [{"x": torch.randn(4, 5, 4, generator=generator), "lengths": lengths} for _ in range(3)]


SEEN = []


class Tables(nn.Module):
    """One table is an embedding, one has a single row, and one is indexed by hand."""

    def __init__(self):
        super().__init__()
        self.words, self.kinds = nn.Embedding(50, 4), nn.Embedding(1, 4)
        self.gains = nn.Parameter(torch.randn(5, 4))

    def forward(self, words, kinds):
        found = self.words(words) + self.kinds(kinds)
        SEEN.extend([words.device.type] * bool(words.max() >= 5))
        return found * self.gains[words]


class Failing(nn.Linear):
    def __init__(self, message):
        super().__init__(4, 4)
        self.message = message

    def forward(self, x):
        SEEN.append(self.message)
        raise RuntimeError(self.message)


def built_on_the_gpu():
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6, device="cuda")).cuda()
