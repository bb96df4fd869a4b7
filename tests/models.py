"""Small architectures for the tests. Image models take (N, 3, 8, 8)."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, classes=3, norm=nn.BatchNorm2d, blocks=2):
        super().__init__()
        self.stem = nn.Conv2d(3, 6, 3)
        self.norm = norm(6)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Conv2d(6, 6, 1), nn.ReLU()) for _ in range(blocks))
        )
        self.head = nn.Linear(6, classes)

    def forward(self, x):
        return self.head(self.blocks(self.norm(self.stem(x))).mean((2, 3)))


class Holder(nn.Module):
    """Children by name, such as a real one called `module`."""

    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            setattr(self, name, child)


class Language(nn.Module):
    def __init__(self, words=20, tied=True):
        super().__init__()
        self.embed = nn.Embedding(words, 4)
        self.mix = nn.Linear(4, 4)
        self.out = nn.Linear(4, words, bias=False)
        if tied:
            self.out.weight = self.embed.weight


class Labelled(Net):
    labels = ()

    def get_extra_state(self):
        return self.labels

    def set_extra_state(self, state):
        self.labels = state


class Gain(nn.Module):
    """Its first version stored decibels, which loading converts."""

    _version = 3

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) == 1:
            state[prefix + "gain"] = 10 ** (state[prefix + "gain"] / 20)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class HandNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gamma = nn.Parameter(torch.rand(channels, 1, 1))
        self.beta = nn.Parameter(torch.rand(channels, 1, 1))

    def forward(self, x):
        return nn.functional.group_norm(x, 2) * self.gamma + self.beta


def group_norm(channels):
    return nn.GroupNorm(2, channels)


def trained(seed=0, factory=Net, **options):
    """A model whose parameters and statistics all differ from a new one's."""
    torch.manual_seed(seed)
    model = factory(**options)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 10)
        if isinstance(model, Net):
            model(torch.randn(4, 3, 8, 8))
    return model
