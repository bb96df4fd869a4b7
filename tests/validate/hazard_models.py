"""Models that take (N, 6), each with one habit that matters under nn.DataParallel, or does not."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)
        self.register_buffer("state", torch.zeros(6))
        self.table = torch.ones(6)
        self.helpers = {"layer": self.layer, "outsider": nn.Linear(6, 6)}
        self.cache = {}

    def forward(self, x):
        return self.layer(self.habit(x))

    def habit(self, x):
        return x


class Rebinds(Plain):
    def habit(self, x):
        self.state = self.state + 1  # the fault
        return x


class RebindsInTraining(Plain):
    def habit(self, x):
        if self.training:
            self.state = 0.9 * self.state + x.detach().mean(0)  # the fault
        return x


class Accumulates(Plain):
    def habit(self, x):
        self.state.add_(x.detach().sum(0))  # the fault
        return x


class _TracksGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.state, ctx.size = state, x.abs().sum(0)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.state.add_(ctx.size)  # the fault
        return gradient, None


class AccumulatesInBackward(Plain):
    def habit(self, x):
        return _TracksGradient.apply(self.layer(x), self.state)


class _HostGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.ones(6)  # the fault


class HostInBackward(Plain):
    def habit(self, x):
        return _HostGradient.apply(self.layer(x))


class NamesCard(Plain):
    def habit(self, x):
        return x + torch.ones(6, device="cuda:1")  # the fault


class NumbersCard(Plain):
    def habit(self, x):
        return x + self.table.cuda(0)  # the fault


class CallsCuda(Plain):
    def habit(self, x):
        return x + self.table.cuda()  # the fault


class MakesHostTensor(Plain):
    def habit(self, x):
        return x * torch.arange(6)  # the fault


class UsesAttribute(Plain):
    def habit(self, x):
        return x * self.table  # the fault


class GoesThroughNumpy(Plain):
    def habit(self, x):
        return x + torch.from_numpy(x.cpu().numpy())  # the fault


class CallsThroughDict(Plain):
    def habit(self, x):
        return self.helpers["layer"](x)  # the fault


class CallsUnregistered(Plain):
    def habit(self, x):
        return self.helpers["outsider"](x)  # the fault


class SharesCache(Plain):
    def habit(self, x):
        return x * self.cache.setdefault("ones", x.new_ones(6))  # the fault


class AsksForParameters(Plain):
    def habit(self, x):
        return x.to(next(self.parameters()).device)  # the fault


class Overlaps(Plain):
    def __init__(self):
        super().__init__()
        self.row = nn.Parameter(self.layer.weight.data[2])


class ReturnsLoss(Plain):
    def forward(self, x):  # the fault
        return {"scores": self.layer(x), "loss": self.layer(x).sum()}


FAULTY = {
    Rebinds: "buffer-rebound",
    RebindsInTraining: "buffer-rebound",
    Accumulates: "buffer-diverges",
    AccumulatesInBackward: "buffer-diverges",
    HostInBackward: "host-tensor",
    NamesCard: "fixed-device",
    NumbersCard: "fixed-device",
    CallsCuda: "needs-cuda",
    MakesHostTensor: "host-tensor",
    UsesAttribute: "host-tensor",
    GoesThroughNumpy: "host-tensor",
    CallsThroughDict: "stale-reference",
    CallsUnregistered: "stale-reference",
    SharesCache: "stale-reference",
    AsksForParameters: "replica-raises",
    Overlaps: "shared-storage",
    ReturnsLoss: "scalar-output",
}


class Counts(Plain):
    def habit(self, x):
        self.state += 1
        return x


class FollowsInput(Plain):
    def habit(self, x):
        made = [
            self.table.to(x.device),
            self.table.to(x),
            self.table.to(device=x.device, dtype=x.dtype),
            self.table.type_as(x),
            self.table.type(x.type()),
            torch.ones(6, device=self.layer.weight.device),
            x.new_tensor([1.0] * 6),
            torch.empty_like(x[0]).copy_(self.table),
            self.helpers["layer"].bias.to(x.device),
        ]
        if x.is_cuda:
            made += [self.table.cuda(), self.table.cuda(x.get_device())]
            made += [self.table.to(f"cuda:{x.device.index}")]
        return x + sum(made)


class UsesHostWhereAllowed(Plain):
    def habit(self, x):
        y = x[:, torch.arange(6).flip(0)] * torch.tensor(2.0)
        y[0] = self.table
        return y


class CachesByDevice(Plain):
    def habit(self, x):
        return x * self.cache.setdefault(str(x.device), x.new_ones(6))


class GrowsCache(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("positions", torch.zeros(1), persistent=False)

    def habit(self, x):
        self.positions = torch.arange(x.shape[1], device=x.device)
        return x + self.positions


class Recurrent(Plain):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 1, batch_first=True)

    def habit(self, x):
        packed = rnn.pack_padded_sequence(x[..., None], torch.full([len(x)], 6), batch_first=True)
        output, lengths = rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return output[..., 0] * (torch.arange(6) < lengths[:, None]).to(x.device)


class Checkpointed(Plain):
    def habit(self, x):
        return checkpoint(self.layer, x, use_reentrant=False)


class Scripted(Plain):
    def __init__(self):
        super().__init__()
        source = "def double(x):\n    return x + torch.ones_like(x) * x\n"
        self.helpers["unit"] = torch.jit.CompilationUnit(source)

    def habit(self, x):
        return self.helpers["unit"].double(x)


class Tied(Plain):
    def __init__(self):
        super().__init__()
        self.twin = nn.Linear(6, 6)
        self.twin.weight = self.layer.weight
        flat = torch.zeros(4)
        self.left, self.right = nn.Parameter(flat[:2]), nn.Parameter(flat[2:])


def stock_layers():
    return nn.Sequential(
        nn.BatchNorm1d(6),
        nn.SyncBatchNorm(6),
        nn.Dropout(),
        parametrizations.spectral_norm(nn.Linear(6, 6)),
        parametrizations.weight_norm(nn.Linear(6, 6)),
        nn.utils.spectral_norm(nn.Linear(6, 6)),
        nn.Unflatten(1, (3, 2)),
        nn.InstanceNorm1d(3, track_running_stats=True),
        nn.TransformerEncoderLayer(2, 2, 4, batch_first=True),
    )


def wrapped():
    return nn.DataParallel(Plain())


def compiled():
    inner = torch.compile(Plain(), backend="eager")
    return torch.compile(nn.Sequential(inner), backend="eager")


def scripted():
    return torch.jit.script(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)))


SOUND = [
    Plain,
    Counts,
    FollowsInput,
    UsesHostWhereAllowed,
    CachesByDevice,
    GrowsCache,
    Recurrent,
    Checkpointed,
    Scripted,
    Tied,
    stock_layers,
    wrapped,
    compiled,
    scripted,
]


class NeedsTargets(Plain):
    def habit(self, x):
        if self.training:
            raise ValueError("training needs targets")
        return x


def nested():
    return nn.Sequential(nn.Identity(), nn.Sequential(MakesHostTensor(), MakesHostTensor()))


def loss_outside(model, batch):
    weights = torch.ones(6).to(next(model.parameters()).device)
    return (model(batch) * weights).sum()
