"""Pairs of models between which weights must be computed: (old, new, the input's shape)."""

import copy
import math
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

IMAGES, ROWS, FEW, TOKENS = (2, 3, 10, 12), (3, 5, 8), (1, 3, 8), None


def normed(layer, norm, *, is_folded):
    """`layer` takes whether it has a bias."""
    return [layer(bias=True)] if is_folded else [layer(bias=False), norm]


def convolutions(is_folded=False, keeps=()):
    kinds = [
        (partial(nn.Conv2d, 3, 8, 3, padding=1), 1e-3),
        (partial(nn.Conv2d, 8, 8, 3, groups=8), 1e-5),
        (partial(nn.ConvTranspose2d, 8, 8, 2, 2), 0.1),
        (partial(nn.ConvTranspose2d, 8, 6, 2, groups=2), 1e-5),
    ]
    layers = []
    for number, (layer, eps) in enumerate(kinds):
        norm = nn.BatchNorm2d(layer().out_channels, eps)
        layers += [*normed(layer, norm, is_folded=is_folded and number not in keeps), nn.SiLU()]
    return nn.Sequential(*layers, nn.Conv2d(6, 4, 1))


class Tokens(nn.Module):
    """A BatchNorm after a Linear with a bias, through a transpose."""

    def __init__(self, is_folded=False):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 3)
        self.norm = nn.Identity() if is_folded else nn.BatchNorm1d(8, affine=False)

    def forward(self, x):
        return self.last(self.norm(self.first(x).mT).mT.tanh())


class Branches(nn.Module):
    def __init__(self, is_summed=False):
        super().__init__()
        self.stem, self.is_summed = nn.Conv2d(3, 8, 1), is_summed
        self.wide = nn.Conv2d(8, 8, 5, padding=2, groups=2, bias=is_summed)
        if not is_summed:
            self.norm, self.skip = nn.BatchNorm2d(8), nn.BatchNorm2d(8)
            self.flat = nn.Conv2d(8, 8, (1, 3), padding=(0, 1), groups=2)

    def forward(self, x):
        x = self.stem(x).relu()
        if self.is_summed:
            return self.wide(x).tanh()
        return (self.skip(x) + self.norm(self.wide(x)) - 0.5 * self.flat(x) + x).tanh()


class Summed(nn.Sequential):
    """Branches with norms, added up by Python's `sum`, which starts from 0."""

    def forward(self, x):
        return sum(branch(x) for branch in self)


def mobile(is_summed=False):
    def branch(size):
        return nn.Sequential(nn.Conv2d(3, 3, size, 1, size // 2, bias=False), nn.BatchNorm2d(3))

    parts = Summed(nn.BatchNorm2d(3), branch(3), branch(1))
    return nn.Sequential(nn.Conv2d(3, 3, 3, 1, 1) if is_summed else parts, nn.Tanh())


def before_a_norm(layer=nn.Linear, norm=nn.BatchNorm1d):
    return nn.Sequential(nn.Flatten(0, 1), layer(8, 8), norm(8), nn.Tanh(), nn.Linear(8, 4))


class Adapted(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.down, self.up = nn.Linear(sizes[0], 2, bias=False), nn.Linear(2, sizes[1], bias=False)

    def forward(self, x):
        return super().forward(x) + self.up(self.down(x)) * 1.5


def stack(layer=nn.Linear, wrap=lambda one: one):
    return nn.Sequential(wrap(layer(8, 8)), nn.GELU(), wrap(layer(8, 4)))


class Joins(nn.Module):
    """A norm and two layers read what was joined, in one order or the other."""

    def __init__(self, is_reversed=False):
        super().__init__()
        self.order = -1 if is_reversed else 1
        self.grow, self.norm = nn.Conv2d(3, 5, 3, padding=1), nn.BatchNorm2d(8)
        self.left, self.right = nn.Conv2d(8, 4, 3), nn.Conv2d(8, 4, 3)

    def forward(self, x):
        x = self.norm(torch.cat([x, self.grow(x)][:: self.order], 1)).relu()
        return self.left(x) * self.right(x).sigmoid()


class Patches(nn.Module):
    def __init__(self, colours=(0, 1, 2), classes=(0, 1, 2, 3), pixels=1.0, has_position=True):
        super().__init__()
        self.colours, self.classes, self.pixels = list(colours), list(classes), pixels
        self.embed, self.token = nn.Conv2d(3, 8, 2, 2), nn.Parameter(torch.zeros(1, 1, 8))
        self.positions = nn.Parameter(torch.zeros(1, 30 + has_position, 8))
        self.block, self.head = (
            nn.TransformerEncoderLayer(8, 2, 12, batch_first=True),
            nn.Linear(8, 4),
        )

    def forward(self, x):
        x = self.embed(x[:, self.colours] * self.pixels).flatten(2).mT
        token = self.token.expand(len(x), -1, -1)
        if self.positions.shape[1] > 30:
            x = torch.cat([token, x], 1) + self.positions
        else:
            x = torch.cat([token, x + self.positions], 1)
        return self.head(self.block(x)[:, 0])[:, self.classes]


class Cell(nn.Module):
    def __init__(self, gates="ifgo", has_two_biases=True):
        super().__init__()
        self.gates = gates
        self.inputs, self.hidden = nn.Linear(8, 24), nn.Linear(6, 24, has_two_biases)

    def summed(self, step, hidden):
        return self.inputs(step) + self.hidden(hidden)

    def forward(self, x):
        hidden = cell = x.new_zeros(len(x), 6)
        for step in x.unbind(1):
            gate = dict(zip(self.gates, self.summed(step, hidden).chunk(4, 1), strict=True))
            cell = gate["f"].sigmoid() * cell + gate["i"].sigmoid() * gate["g"].tanh()
            hidden = gate["o"].sigmoid() * cell.tanh()
        return hidden


class BareCell(Cell):
    """As Keras has it: two matrices, and a bias that is added to the sum of their results."""

    def __init__(self):
        super().__init__("iofg", has_two_biases=False)
        self.inputs.bias, self.bias = None, nn.Parameter(torch.zeros(24))

    def summed(self, step, hidden):
        return super().summed(step, hidden) + self.bias


class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(8, 6, batch_first=True)

    def forward(self, x):
        return super().forward(x)[0][:, -1]


class Gain(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.offset, self.weight = offset, nn.Parameter(torch.ones(16) - offset)

    def forward(self, x):
        return functional.normalize(x, dim=-1) * (
            self.offset + self.weight if self.offset else self.weight
        )


class Block(nn.Module):
    def __init__(self, offset, tiled, scale):
        super().__init__()
        self.norm, self.tiled, self.scale = Gain(offset), tiled, scale
        self.q, self.k, self.v, self.o = (nn.Linear(16, size) for size in (16, 8, 8, 16))

    def forward(self, x):
        normed = 4 * self.norm(x)
        q, k, v = (
            f(normed).unflatten(-1, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        k, v = (t.repeat(1, 2, 1, 1) if self.tiled else t.repeat_interleave(2, 1) for t in (k, v))
        return x + self.o(((q @ k.mT * self.scale).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Words(nn.Module):
    def __init__(self, rows=19, gain=1.0, offset=0, tiled=False, scale=0.5, has_bias=True):
        super().__init__()
        self.gain, self.table = gain, nn.Embedding(rows, 16)
        self.head = nn.Linear(16, rows, has_bias)
        self.blocks = nn.Sequential(*(Block(offset, tiled, scale) for _ in range(2)))

    def forward(self, x):
        return self.head(self.blocks(self.table(x) * self.gain))[..., :19]


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = (
            nn.Linear(8, 6, False),
            nn.Linear(8, 6, False),
            nn.Linear(6, 8, False),
        )

    def forward(self, x):
        return self.w2(self.w1(x).tanh() * self.w3(x))


class Mixture(nn.Module):
    """It has more experts than a batch has tokens."""

    def __init__(self, is_stacked=False):
        super().__init__()
        self.router = nn.Linear(8, 12)
        if is_stacked:
            self.both, self.down = (
                nn.Parameter(torch.zeros(12, 12, 8)),
                nn.Parameter(torch.zeros(12, 8, 6)),
            )
        else:
            self.experts = nn.ModuleList(Expert() for _ in range(12))

    def expert(self, number, x):
        if hasattr(self, "experts"):
            return self.experts[number](x)
        gate, up = functional.linear(x, self.both[number]).chunk(2, -1)
        return functional.linear(gate.tanh() * up, self.down[number])

    def forward(self, x):
        x = x.flatten(0, 1)
        shares, chosen = self.router(x).softmax(-1).max(-1)
        result = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            own = chosen == number
            result[own] = self.expert(number, x[own]) * shares[own, None]
        return result


class Routed(Mixture):
    """With a list of the given experts, whose results are multiplied by `gain`."""

    def __init__(self, expert=stack, gain=1.0):
        super().__init__()
        self.gain = gain
        self.experts = nn.ModuleList(nn.Sequential(expert(), nn.Linear(4, 8)) for _ in range(12))

    def expert(self, number, x):
        return super().expert(number, x) * self.gain


class TwoBiases(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.shift = nn.Parameter(torch.zeros(sizes[1]))

    def forward(self, x):
        return super().forward(x) + self.shift


class SplitBiases(nn.Module):
    """Attention with Swin v2's biases for q and v alone, or with one for all three."""

    def __init__(self, is_split=True):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24, not is_split), nn.Linear(8, 4)
        if is_split:
            self.q_bias, self.v_bias = (nn.Parameter(torch.zeros(8)) for _ in range(2))

    def forward(self, x):
        bias = self.qkv.bias
        bias = torch.cat([self.q_bias, torch.zeros(8), self.v_bias]) if bias is None else bias
        parts = functional.linear(x, self.qkv.weight, bias).chunk(3, -1)
        return self.out(functional.scaled_dot_product_attention(*parts))


class Sharpened(Gain):
    def forward(self, x):
        return super().forward(x) * 3


class Flipping(nn.Linear):
    def forward(self, x):
        return super().forward(x.flip(-1))


def with_a_norm(norm):
    return nn.Sequential(nn.Linear(8, 16), norm(), nn.Tanh(), nn.Linear(16, 4))


def routed_norms(norm):
    return partial(Routed, partial(with_a_norm, norm))


def pruned(layer):
    return prune.random_unstructured(layer, "weight", 0.3)


folded = partial(convolutions, is_folded=True)
PAIRS = {
    "folded": (convolutions, folded, IMAGES),
    "partly folded": (convolutions, partial(folded, keeps=(1,)), IMAGES),
    "unfolded": (folded, convolutions, IMAGES),
    "folded Linear": (Tokens, partial(Tokens, is_folded=True), ROWS),
    "branches": (Branches, partial(Branches, is_summed=True), IMAGES),
    "a sum from zero": (mobile, partial(mobile, is_summed=True), IMAGES),
    "branches added": (partial(mobile, is_summed=True), mobile, IMAGES),
    "a plain norm added": (partial(Tokens, is_folded=True), Tokens, ROWS),
    "adapter, then a norm": (
        partial(before_a_norm, Adapted),
        partial(before_a_norm, norm=nn.Identity),
        ROWS,
    ),
    "adapter merged": (partial(stack, Adapted), stack, ROWS),
    "adapter added": (stack, partial(stack, Adapted), ROWS),
    "weight norm folded": (partial(stack, wrap=parametrizations.weight_norm), stack, ROWS),
    "weight norm added": (stack, partial(stack, wrap=parametrizations.weight_norm), ROWS),
    "pruning folded": (partial(stack, wrap=pruned), stack, ROWS),
    "joined the other way": (Joins, partial(Joins, is_reversed=True), IMAGES),
    "colours and classes": (Patches, partial(Patches, (2, 1, 0), (2, 0, 3, 1)), IMAGES),
    "scaled pixels": (partial(Patches, pixels=2.0), Patches, IMAGES),
    "scaled pixels in BGR": (partial(Patches, (2, 1, 0), pixels=2.0), Patches, IMAGES),
    "position into the token": (Patches, partial(Patches, has_position=False), IMAGES),
    "position of zeros": (partial(Patches, has_position=False), Patches, IMAGES),
    "gates, with one bias": (Recurrent, partial(Cell, "gifo", has_two_biases=False), ROWS),
    "gates, with a bias apart": (Recurrent, BareCell, ROWS),
    "one bias into two": (partial(Cell, "ifog", has_two_biases=False), Recurrent, ROWS),
    "attention's scale": (Words, partial(Words, scale=1.0), TOKENS),
    "all in a table and norms": (partial(Words, 24, math.sqrt(16), 1), Words, TOKENS),
    "heads, and more rows": (Words, partial(Words, 24, offset=1, tiled=True), TOKENS),
    "experts into a list": (partial(Mixture, is_stacked=True), Mixture, ROWS),
    "experts into a stack": (Mixture, partial(Mixture, is_stacked=True), ROWS),
    "idle experts, folded": (
        routed_norms(partial(nn.BatchNorm1d, 16)),
        routed_norms(nn.Identity),
        FEW,
    ),
    "idle experts, merged": (partial(Routed, partial(stack, Adapted)), Routed, FEW),
    "idle experts, scaled": (partial(Routed, gain=2.5), Routed, FEW),
    "idle experts, offset": (routed_norms(partial(Gain, 1)), routed_norms(partial(Gain, 0)), FEW),
    "idle experts, flipped": (partial(Routed, partial(stack, Flipping)), Routed, ROWS),
    "biases joined": (SplitBiases, partial(SplitBiases, is_split=False), ROWS),
    "a factor after an offset": (
        partial(with_a_norm, partial(Sharpened, 1)),
        partial(with_a_norm, partial(Gain, 1)),
        ROWS,
    ),
    "a second bias summed": (partial(stack, TwoBiases), stack, ROWS),
    "a second bias of zeros": (stack, partial(stack, TwoBiases), ROWS),
    "more rows, and a new bias": (partial(Words, has_bias=False), partial(Words, 24), TOKENS),
}


def batch_of(shape):
    return torch.randint(19, (2, 6)) if shape is None else torch.randn(shape)


def tuned(model, seed):
    """With values of its own in every weight and statistic."""
    torch.manual_seed(seed)
    for key, value in model.state_dict().items():
        if key.endswith("running_var"):
            value.uniform_(0.5, 2)
        elif value.is_floating_point() and not key.endswith("mask"):
            value.add_(0.25 * torch.randn_like(value))
    return model.eval()


def folded_by_torch(model):
    """A copy of a torchvision or timm ResNet, whose norms torch has folded."""
    model = copy.deepcopy(model).eval()
    for module in list(model.modules()):
        children = list(module.named_children())
        for (name, layer), (after, norm) in zip(children, children[1:], strict=False):  # noqa: RUF007
            if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, name, nn.utils.fuse_conv_bn_eval(layer, norm))
                setattr(module, after, nn.Identity())
    return model
