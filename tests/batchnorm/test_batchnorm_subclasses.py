"""Layers with their own code get torch's values from `torch`, and sound ones from `pooled`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import swa_utils
from torch.testing import assert_close

import ckpttool

CHANNELS = 4


def share_of(layer):
    """As torch's own forward finds it."""
    layer.num_batches_tracked += 1
    return 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum


class Masked(nn.BatchNorm1d):
    """Leaves padding, which is rows of zeros, out of its statistics."""

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        real, out = x.abs().sum(1) > 0, torch.zeros_like(x)
        out[real] = super().forward(x[real])
        return out


class WrittenOut(nn.BatchNorm1d):
    def share(self):
        return share_of(self)

    def forward(self, x):
        mean, var = self.running_mean, self.running_var
        if self.training:
            mean, var, share = x.mean(0), x.var(0), self.share()
            self.running_mean = (1 - share) * self.running_mean + share * mean
            self.running_var = (1 - share) * self.running_var + share * var
        return (x - mean) / (var + self.eps).sqrt()


class FixedRate(WrittenOut):
    def share(self):
        return 0.01


class CountsInPython(WrittenOut):
    steps = 0

    def share(self):
        self.steps += 1
        return 1 / self.steps


class NeedsANumber(WrittenOut):
    def share(self):
        return self.momentum + 0


class ReadsMomentumAsDecay(WrittenOut):
    def __init__(self, channels):
        super().__init__(channels, momentum=0.95)

    def share(self):
        return 1 - self.momentum


class ChunkedGhost(nn.BatchNorm1d):
    def forward(self, x):
        if not self.training:
            return super().forward(x)
        return torch.cat([super(ChunkedGhost, self).forward(part) for part in x.chunk(2)])


class RepeatingGhost(nn.BatchNorm1d):
    def share(self):
        return share_of(self)

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        mean, var = self.running_mean.repeat(2), self.running_var.repeat(2)
        wide = x.view(-1, 2 * CHANNELS)
        out = functional.batch_norm(wide, mean, var, None, None, True, self.share(), self.eps)
        self.running_mean.data.copy_(mean.view(2, -1).mean(0))
        self.running_var.data.copy_(var.view(2, -1).mean(0))
        return out.view_as(x)


class GhostThatNeedsANumber(RepeatingGhost):
    def share(self):
        return self.momentum


def narrow_norm(layer, x):
    """Normalize as many channels as `x` has, with the first of the layer's buffers."""
    stats = layer.running_mean[: x.shape[1]], layer.running_var[: x.shape[1]]
    share = share_of(layer) if layer.training else 0.0
    return functional.batch_norm(x, *stats, None, None, layer.training, share, layer.eps)


class Slimmable(nn.BatchNorm1d):
    """Every other batch is run at half the width."""

    def forward(self, x):
        if len(x) % 4:
            return torch.cat([narrow_norm(self, x[:, :2]), x[:, 2:] - 10], 1)
        return narrow_norm(self, x)


class DrivenByItsParent(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.BatchNorm1d(channels)

    def forward(self, x):
        if len(x) % 4:
            return torch.cat([narrow_norm(self.norm, x[:, :2]), x[:, 2:] - 10], 1)
        return self.norm(x)


class ReadByItsParent(DrivenByItsParent):
    """As a fused QAT layer, whose rounding depends on the running variance."""

    def forward(self, x):
        return self.norm(x + self.norm.running_var / 100)


class WithAnotherBuffer(nn.BatchNorm1d):
    def __init__(self, channels):
        super().__init__(channels)
        self.register_buffer("running_peak", torch.zeros(channels))

    def forward(self, x):
        if self.training:
            self.running_peak.lerp_(x.amax(0), self.momentum or 0.5)
        return super().forward(x)


class Synced(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).relu()


class Frozen(nn.BatchNorm1d):
    def forward(self, x):
        return functional.batch_norm(x, self.running_mean, self.running_var, training=False)


TORCH_UPDATES = [
    Masked,
    WrittenOut,
    FixedRate,
    CountsInPython,
    ChunkedGhost,
    RepeatingGhost,
    Slimmable,
    DrivenByItsParent,
    ReadByItsParent,
    WithAnotherBuffer,
    Synced,
]
TORCH_RAISES = [NeedsANumber, ReadsMomentumAsDecay, GhostThatNeedsANumber]


def build(kind):
    """Its statistics are stale, so that none of them may survive."""
    model = nn.Sequential((globals()[kind] if isinstance(kind, str) else kind)(CHANNELS))
    model.append(nn.BatchNorm1d(CHANNELS))
    for name, buffer in model.named_buffers():
        buffer.fill_(77 if "num_batches" in name else 3)
    return model


def batches(padded=False):
    """Mean 10 and variance 4."""
    generator = torch.Generator().manual_seed(0)
    data = [2 * torch.randn(rows, CHANNELS, generator=generator) + 10 for rows in [128, 130] * 20]
    return [torch.cat([batch, 0 * batch]) for batch in data] if padded else data


@pytest.mark.parametrize("kind", TORCH_UPDATES)
def test_the_torch_method_gives_torchs_values(kind):
    ours, theirs = build(kind), build(kind)
    attributes = [set(vars(module)) for module in ours.modules()]
    swa_utils.update_bn(batches(kind is Masked), theirs)

    report = ckpttool.update_bn(batches(kind is Masked), ours, method="torch")

    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-5)
    assert len(report.updated) == 2 and type(ours[0]) is kind
    assert [set(vars(module)) for module in ours.modules()] == attributes


@pytest.mark.parametrize(
    ("kind", "method"),
    [(kind, "pooled") for kind in TORCH_UPDATES + TORCH_RAISES]
    + [(NeedsANumber, "torch"), (GhostThatNeedsANumber, "torch")],
)
def test_the_statistics_are_the_datas(kind, method):
    model = build(kind)
    ckpttool.update_bn(batches(kind is Masked), model, method=method)
    layer = getattr(model[0], "norm", model[0])
    assert_close(layer.running_mean, torch.full((CHANNELS,), 10.0), rtol=0.02, atol=0)
    assert_close(layer.running_var, torch.full((CHANNELS,), 4.0), rtol=0.07, atol=0)
    assert layer.momentum == (0.95 if kind is ReadsMomentumAsDecay else 0.1)


@pytest.mark.parametrize("method", ["pooled", "torch"])
def test_a_layer_that_never_updates_is_kept_and_later_ones_see_its_true_output(method):
    model = build(Frozen)
    before = copy.deepcopy(model[0])
    with pytest.warns(ckpttool.CheckpointWarning):
        assert ckpttool.update_bn(batches(), model, method=method).kept == ("0",)
    assert_close(model[0].state_dict(), before.state_dict(), rtol=0, atol=0)
    assert_close(model[1].running_mean, before(torch.cat(batches())).mean(0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", [Masked, WrittenOut])
def test_several_workers_write_torchs_values(save, run_cli, tmp_path, kind):
    model = build(kind)
    flags = "--model", f"{__name__}:build", "--model-arg", f"kind={kind.__name__}"
    flags += "--data", f"{__name__}:batches", "--data-arg", "padded=True", "--device", "cpu,cpu"
    run_cli("validate", save(model.state_dict()), *flags, "--update-bn", "--bn-method", "torch")
    swa_utils.update_bn(batches(padded=True), model)
    written = torch.load(tmp_path / "a.bn.pth", weights_only=True)
    assert_close(written, model.state_dict(), rtol=1e-5, atol=1e-5)


def test_a_subclass_of_sync_batchnorm_waits_for_no_rank(process_group):
    assert len(ckpttool.update_bn(batches(), build(Synced)).updated) == 2
