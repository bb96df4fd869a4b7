"""Models to export to ONNX, each with what an exporter makes hard."""

import torch
from torch import nn
from torch.nn import functional


def block(inputs, outputs, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class Convolutions(nn.Module):
    """Two norms are folded, and one stays. The scales of its resizing are no weights."""

    def __init__(self, activation=nn.ReLU):
        super().__init__()
        self.stem, self.body = block(3, 6), block(6, 6, activation)
        self.up, self.norm = nn.ConvTranspose2d(6, 6, 2, 2), nn.BatchNorm2d(12)
        self.groups, self.head = nn.GroupNorm(3, 12), nn.Linear(12, 4)

    def forward(self, x):
        x = self.body(self.stem(x))
        x = torch.cat([self.up(x), functional.interpolate(x, scale_factor=2.0)], 1)
        return self.head(self.groups(self.norm(x)).relu().mean((2, 3)))


def leaky():
    return Convolutions(lambda: nn.LeakyReLU(0.2))


class Language(nn.Module):
    """Its square matrices lose their names, and its tied head is stored twice."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(23, 8), nn.LayerNorm(8)
        self.value, self.key, self.query = (nn.Linear(8, 8, bias=n > 0) for n in range(3))
        self.last, self.head = nn.LayerNorm(8), nn.Linear(8, 23, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.norm(self.embedding(tokens))
        scores = (self.query(x) @ self.key(x).transpose(1, 2) / 3).softmax(-1)
        return self.head(self.last(x + scores @ self.value(x)))


class Recurrent(nn.Module):
    """Its two outputs have one shape."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 6, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(12, 7, batch_first=True)
        self.mean, self.spread = nn.Linear(7, 3), nn.Linear(7, 3)

    def forward(self, x):
        x = self.gru(self.lstm(x)[0])[0][:, -1]
        return self.mean(x), self.spread(x)


class Token(nn.Module):
    """An export may hold its token once for each sample, and only some of its positions."""

    def __init__(self, rows=5):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.positions, self.layer = nn.Parameter(torch.randn(1, rows, 8)), nn.Linear(8, 8)

    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1)
        return self.layer(x + self.positions[:, :5]).tanh()


class Scaled(nn.Linear):
    """An export holds only the product of its weight and the factor."""

    def forward(self, x):
        return functional.linear(x, self.weight * 0.5, self.bias)


def scaled():
    return nn.Sequential(Scaled(8, 8), nn.Tanh(), nn.Linear(8, 8))


def square():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def first_output(model, batch):
    return model(batch[0])[0]


def batches():
    return [(torch.randn(2, 4, 5), torch.zeros(2)) for _ in range(2)]


INPUTS = {
    "Convolutions": lambda: torch.randn(2, 3, 6, 6),
    "Language": lambda: torch.randint(23, (2, 5)),
    "Recurrent": lambda: torch.randn(2, 4, 5),
    "Token": lambda: torch.randn(2, 4, 8),
    "scaled": lambda: torch.randn(2, 4, 8),
    "square": lambda: torch.randn(2, 4, 8),
}


class Remapped(nn.Module):
    """A buffer of integers that a short input hardly tries, and a single slope."""

    def __init__(self):
        super().__init__()
        self.register_buffer("ids", torch.arange(200))
        self.embedding, self.slope = nn.Embedding(200, 4), nn.PReLU()

    def forward(self, tokens):
        return self.slope(self.embedding(self.ids[tokens]))


class Borrowing(nn.Module):
    """It computes with the weight of a Linear that it never calls."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return functional.linear(x, self.layer.weight * 0.5, self.layer.bias)


class Masked(nn.Module):
    def __init__(self, masks=True):
        super().__init__()
        self.layer, self.masks = nn.Linear(8, 8), masks

    def forward(self, x, attention_mask):
        kept = attention_mask if self.masks else attention_mask.clamp(min=1)
        return self.layer(x * kept[..., None]).sum(1)


INPUTS |= {"Remapped": lambda: torch.randint(200, (2, 5)), "Borrowing": INPUTS["square"]}


class Bounded(nn.Module):
    """No random input reaches its saved bound."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("bound", torch.tensor(50.0))

    def forward(self, x):
        return self.layer(x).clamp(max=float(self.bound))


class Twice(nn.Module):
    def __init__(self, is_shared=False):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.second = self.first if is_shared else nn.Linear(8, 8)

    def forward(self, x):
        return self.second(self.first(x).tanh())


INPUTS |= dict.fromkeys(["Bounded", "Twice"], INPUTS["square"])
