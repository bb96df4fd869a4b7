"""A few architectures, each of which can be written in several ways."""

import math

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, WORDS = 24, 3, 19


def trained(model, seed=0):
    """Give every tensor values of its own, at a scale that keeps activations alive."""
    generator = torch.Generator().manual_seed(seed)
    for key, value in model.state_dict().items():
        if value.is_floating_point() and "causal" not in key:
            noise = torch.randn(value.shape, generator=generator)
            if value.squeeze().ndim > 1:
                value.copy_(noise / math.sqrt(value[0].numel() if len(value) > 1 else 4))
            else:
                value.copy_((value.min() > 0).float() + 0.1 * noise)
    return model.eval()


def tokens():
    return torch.randint(WORDS, (2, 6))


def images():
    return torch.randn(2, 3, 8, 8)


def rows():
    return torch.randn(5, 6)


class InOut(nn.Module):
    """A Linear that stores (in, out), and adds its bias apart."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.w = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.b = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return x @ self.w + self.b


class Pointwise(nn.Conv1d):
    """A Linear as a convolution of width 1."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, 1)

    def forward(self, x):
        return super().forward(x.mT).mT


class Einsum(nn.Module):
    """A Linear whose outputs are stored as two axes."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(inputs, 2, outputs // 2) / inputs**0.5)
        self.shift = nn.Parameter(torch.zeros(2, outputs // 2))

    def forward(self, x):
        return (torch.einsum("bti,ihd->bthd", x, self.kernel) + self.shift).flatten(2)


class HandNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(width))
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return (
            self.gain * centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
            + self.offset
        )


def rotated(x, pairing, share):
    """Rotary positions on the first `share` of each head's channels."""
    turned, rest = x.tensor_split([int(x.shape[-1] * share)], -1)
    half = turned.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * 100 ** (-torch.arange(half) / half)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    a, b = turned.chunk(2, -1) if pairing == "halves" else (turned[..., ::2], turned[..., 1::2])
    pair = torch.stack([a * cos - b * sin, a * sin + b * cos], -2 if pairing == "halves" else -1)
    return torch.cat([pair.flatten(-2), rest], -1)


class Attention(nn.Module):
    """`layout` is "apart", "blocks", "heads" or "torch". `order` is that of q, k and v."""

    def __init__(
        self, layout="apart", order="qkv", linear=nn.Linear, heads=HEADS, kv_heads=None,
        rotary=None, share=1.0, head_norm=False,
    ):  # fmt: skip
        super().__init__()
        self.layout, self.order, self.rotary, self.share = layout, order, rotary, share
        self.size, self.groups = WIDTH // heads, kv_heads or heads
        self.rows = {name: self.size * (heads if name == "q" else self.groups) for name in order}
        if layout == "torch":
            self.inner = nn.MultiheadAttention(WIDTH, heads)
            return
        self.out = linear(WIDTH, WIDTH)
        if layout == "apart":
            self.parts = nn.ModuleList(linear(WIDTH, rows) for rows in self.rows.values())
        else:
            self.fused = linear(WIDTH, sum(self.rows.values()))
        self.norms = nn.ModuleList(nn.LayerNorm(self.size) for _ in range(2 * head_norm))

    def forward(self, x):
        if self.layout == "torch":
            x = x.transpose(0, 1)
            return self.inner(x, x, x)[0].transpose(0, 1)
        if self.layout == "apart":
            parts = [part(x) for part in self.parts]
        else:
            rounds = self.groups if self.layout == "heads" else 1
            sizes = [rows // rounds for rows in self.rows.values()]
            parts = self.fused(x).unflatten(-1, (rounds, -1)).split(sizes, -1)
        parts = (part.reshape(*x.shape[:2], -1, self.size).transpose(1, 2) for part in parts)
        q, k, v = map(dict(zip(self.order, parts, strict=True)).get, "qkv")
        if self.norms:
            q, k = self.norms[0](q), self.norms[1](k)
        if self.rotary:
            q, k = (rotated(one, self.rotary, self.share) for one in (q, k))
        k, v = (one.repeat_interleave(q.shape[1] // k.shape[1], 1) for one in (k, v))
        mixed = (q @ k.mT / self.size**0.5).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    """`layout` is "apart", "gate-up", "up-gate" or "interleaved"."""

    def __init__(self, layout, linear, activation):
        super().__init__()
        self.layout, self.activation = layout, activation()
        sizes = (32, 32) if layout == "apart" else (64,)
        self.wide = nn.ModuleList(linear(WIDTH, size) for size in sizes)
        self.narrow = linear(32, WIDTH)

    def forward(self, x):
        both = torch.cat([layer(x) for layer in self.wide], -1)
        gate, up = both.chunk(2, -1)[:: -1 if self.layout == "up-gate" else 1]
        if self.layout == "interleaved":
            gate, up = both[..., ::2], both[..., 1::2]
        return self.narrow(self.activation(gate) * up)


class Experts(nn.Module):
    """So many that a short input leaves some idle."""

    def __init__(self, stacked, count=24):
        super().__init__()
        self.router = nn.Linear(WIDTH, count, bias=False)
        if stacked:
            self.stack = nn.Parameter(torch.randn(count, WIDTH, WIDTH) / 5)
        else:
            self.each = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count))

    def forward(self, x):
        chosen, result = self.router(x).argmax(-1), torch.zeros_like(x)
        for number in chosen.unique().tolist():
            own = x[chosen == number]
            is_stacked = hasattr(self, "stack")
            result[chosen == number] = (
                own @ self.stack[number] if is_stacked else self.each[number](own)
            )
        return result


class Block(nn.Module):
    def __init__(self, mlp, norm, activation, **attention):
        super().__init__()
        linear = attention.get("linear", nn.Linear)
        self.attention, self.first, self.second = Attention(**attention), norm(WIDTH), norm(WIDTH)
        is_sparse = mlp in ("listed", "stacked")
        self.mlp = Experts(mlp == "stacked") if is_sparse else Gated(mlp, linear, activation)

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class Language(nn.Module):
    def __init__(
        self, name="blocks", depth=3, tied=False, table=True, mlp="apart", norm=nn.LayerNorm,
        activation=nn.SiLU, **attention,
    ):  # fmt: skip
        super().__init__()
        self.name, self.words = name, nn.Embedding(WORDS, WIDTH)
        self.places = nn.Embedding(9, WIDTH) if table else nn.Parameter(torch.randn(1, 9, WIDTH))
        blocks = (Block(mlp, norm, activation, **attention) for _ in range(depth))
        self.add_module(name, nn.Sequential(*blocks))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        if tied:
            self.head.weight = self.words.weight

    def forward(self, input_ids):
        length = input_ids.shape[1]
        if isinstance(self.places, nn.Module):
            places = self.places(torch.arange(length, device=input_ids.device))
        else:
            places = self.places[:, :length]
        return self.head(getattr(self, self.name)(self.words(input_ids) + places))


class Convolutional(nn.Module):
    """`last` has the channels last after the convolutions. `patches` cuts them by hand."""

    def __init__(self, last=False, patches=False, padded=False, swapped=False, activation=nn.ReLU):
        super().__init__()
        self.last, self.patches, self.swapped = last, patches, swapped
        self.stem = nn.Linear(12, 6) if patches else nn.Conv2d(3, 6, 2, 2)
        self.left, self.right = (
            nn.Sequential(
                *[nn.ZeroPad2d(1)] * padded,
                nn.Conv2d(6, 4, 3, padding=int(not padded), bias=False),
                nn.BatchNorm2d(4),
                activation(),
                nn.Conv2d(4, 4, 1),
            )
            for _ in range(2)
        )
        self.mix = nn.Linear(4, 5) if last else nn.Conv2d(4, 5, 1)
        self.head = nn.Linear(80, 7)

    def forward(self, x):
        if self.patches:
            cut = x.unflatten(3, (4, 2)).unflatten(2, (4, 2)).permute(0, 2, 4, 3, 5, 1)
            x = self.stem(cut.flatten(3)).permute(0, 3, 1, 2)
        else:
            x = self.stem(x)
        left, right = self.left(x), self.right(x)
        x = right * left.sigmoid() if self.swapped else left * right.sigmoid()
        return self.head(self.mix(x.permute(0, 2, 3, 1) if self.last else x).tanh().flatten(1))


class Recurrent(nn.Module):
    def __init__(self, cell=False):
        super().__init__()
        self.core = nn.LSTMCell(6, 6) if cell else nn.LSTM(6, 6)

    def forward(self, x):
        if isinstance(self.core, nn.LSTM):
            return self.core(x[:, None])[0][-1]
        state = None
        for row in x:
            state = self.core(row[None], state)
        return state[0]


class Decoder(nn.Module):
    """Learnt queries attend to the input, with torch's attention or with three Linears."""

    def __init__(self, own=False):
        super().__init__()
        self.queries = nn.Parameter(torch.randn(4, 6))
        self.layers = (
            nn.ModuleList(nn.Linear(6, 6) for _ in range(4)) if own else nn.MultiheadAttention(6, 1)
        )

    def forward(self, x):
        if isinstance(self.layers, nn.MultiheadAttention):
            return self.layers(self.queries, x, x)[0]
        out, v, k, q = self.layers
        return out(functional.scaled_dot_product_attention(q(self.queries), k(x), v(x)))


def chain(*names, linear=nn.Linear, activation=nn.Tanh):
    """Square layers under these names, with an activation after each."""
    model = nn.Sequential()
    for name in names:
        model.add_module(name, linear(6, 6))
        model.add_module(f"after_{name}", activation())
    return model


def old_language():
    return Language(order="vqk")


def new_language(**options):
    return Language("layers", layout="heads", linear=InOut, **options)
