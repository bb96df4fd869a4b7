"""Constructors of the kinds that people write."""

import enum
import math
import socket
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self, inputs=5, width=64, heads=8, layers=2, activation="relu", dropout=0.1):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, heads, 2 * width, dropout, activation)
        self.embed = nn.Linear(inputs, width)
        self.layers = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

    def forward(self, x):
        return self.layers(self.embed(x))


def small_encoder(inputs=5, **more):
    return Encoder(inputs, **{"width": 16, "heads": 2} | more)


class Flat(nn.Sequential):
    """The size of its image enters through a rounded square."""

    def __init__(self, size=28, channels=(16, 32), kernel=3, classes=10):
        super().__init__()
        for before, width in zip((3, *channels), channels, strict=False):
            self.extend([nn.Conv2d(before, width, kernel), nn.MaxPool2d(2)])
            size = (size - kernel + 1) // 2
        self.extend([nn.Flatten(), nn.Linear(channels[-1] * size * size, classes)])


class Stack(nn.Sequential):
    """Its switches shift the indices, as a longer list does."""

    def __init__(self, sizes, act=nn.ReLU, dropout=0.0, normed=False):
        super().__init__()
        for before, after in pairwise(sizes[:-1]):
            self.extend([nn.Linear(before, after), *[nn.LayerNorm(after)] * normed, act()])
            self.extend([nn.Dropout(dropout)] if dropout else [])
        self.append(nn.Linear(*sizes[-2:]))


class Generator(nn.Sequential):
    """Its depth is the logarithm of a size."""

    def __init__(self, noise=100, width=64, size=64):
        widths = [noise, *(width << n for n in reversed(range(int(math.log2(size)) - 2)))]
        super().__init__(*(nn.ConvTranspose2d(a, b, 4, 2) for a, b in pairwise(widths)))


class FromNamespace(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.embed, self.act = nn.Linear(args.inputs, args.width), getattr(nn, args.act)()
        self.head = nn.Linear(args.width, args.outputs, bias=getattr(args, "bias", True))

    def forward(self, x):
        return self.head(self.act(self.embed(x)))


@dataclass
class Sizes:
    inputs: int = -1
    width: int = 64
    heads: int = 8
    shared_heads: int | None = None
    base: float = 1e4


class Grouped(nn.Module):
    """Its shapes give only the ratio of its two counts of heads."""

    def __init__(self, sizes: Sizes):
        super().__init__()
        self.sizes, each = sizes, sizes.width // sizes.heads
        self.query = nn.Linear(sizes.inputs, sizes.width)
        self.key = nn.Linear(sizes.inputs, each * (sizes.shared_heads or sizes.heads))
        angles = torch.arange(4096.0)[:, None] / sizes.base
        self.register_buffer("angles", angles, persistent=False)

    def forward(self, x):
        query = self.query(x).unflatten(-1, (self.sizes.heads, -1))
        key = self.key(x).unflatten(-1, (-1, query.shape[-1]))
        return (query @ key.mT).mean((-1, -2)).tanh() + self.angles[4000]


class Pooling(enum.Enum):
    MEAN = 1
    LEARNT = 2


class Plain(nn.Linear):
    pass


class Gated(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.both = nn.Linear(in_features, 2 * out_features)

    def forward(self, x):
        return nn.functional.glu(self.both(x))


class OfBlocks(nn.Module):
    """It takes a class, an enum, and a string that only `forward` looks at."""

    def __init__(self, block, width=8, pooling=Pooling.MEAN, ends="sum"):
        super().__init__()
        self.block, self.ends = block(5, width), ends
        self.pool = nn.Linear(width, 1) if pooling is Pooling.LEARNT else nn.Identity()

    def forward(self, x):
        x = self.pool(self.block(x))
        return x.sum(1) if self.ends == "sum" else x.amax(1)


class Dangerous(nn.Module):
    """Its strings name a file, a host and a class."""

    def __init__(self, width=8, start="", backbone="own", act="ReLU", pretrained=True):
        super().__init__()
        if pretrained or backbone != "own":
            socket.getaddrinfo("localhost", 1)
            WENT_ONLINE.append(backbone)
        if start:
            OPENED.append(start)
        self.fc, self.act = nn.Linear(5, width), eval(f"nn.{act}")()


WENT_ONLINE, OPENED = [], []


class Endless(nn.Linear):
    def __init__(self, width=4, rounds=1):
        super().__init__(5, width)
        while rounds != 1:
            pass


class Nested(nn.Module):
    """It reads some of its config only as it runs."""

    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.fc = cfg, nn.Linear(cfg.data.inputs, cfg["model"]["width"])

    def forward(self, x):
        return self.fc(x) * self.cfg.model.heat + self.cfg.get("shift", 0.0)


class Skipping(nn.Module):
    def __init__(self, depth=6, skips=(4,), weights=(0.5, 0.5), drop_last=False, shared=False):
        super().__init__()
        self.skips, self.weights, self.drop_last = skips, weights, drop_last
        layers = [nn.Linear(5 + 5 * (n in skips), 5) for n in range(depth)]
        self.layers = nn.ModuleList(layers[:1] * depth if shared else layers)

    def forward(self, x):
        y = x
        for number, layer in enumerate(self.layers):
            y = layer(torch.cat([x, y], -1) if number in self.skips else y)
        return (self.weights[0] * x + self.weights[1] * y)[..., : 5 - self.drop_last]
