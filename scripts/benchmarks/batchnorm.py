"""Measure `ckpttool.update_bn` beside torch's, for accuracy and for speed.

    python scripts/benchmarks/batchnorm.py [--device cuda:0]

Contestants take turns, and each ratio is the median over the rounds, so that other work on the
machine weighs on both sides alike. Exits 1 if a target is missed.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import update_bn as torch_update_bn
from torch.utils.data import DataLoader, Dataset

import ckpttool

Row = tuple[str, str, str, bool]  # work, measured, target, met

ROUNDS = 9


class Block(nn.Module):
    def __init__(self, narrow: int, wide: int) -> None:
        super().__init__()
        stride = wide // narrow
        self.path = nn.Sequential(
            *unit(narrow, wide, 3, stride), nn.ReLU(), *unit(wide, wide, 3, 1)
        )
        self.shortcut = nn.Sequential(*(unit(narrow, wide, 1, stride) if stride > 1 else []))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.path(x) + self.shortcut(x)).relu()


def unit(narrow: int, wide: int, kernel: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(narrow, wide, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(wide)]


def resnet18() -> nn.Module:
    """ResNet-18's layers: 11.7 million parameters and 20 BatchNorms."""
    torch.manual_seed(0)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [*unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def images(sizes: list[int], side: int) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size, 3, side, side, generator=generator) for size in sizes]


def uneven_batches() -> list[torch.Tensor]:
    return images([8, 8, 5, 8, 8, 8, 3], 64)


def seconds(work: Callable[[], object], device: str = "cpu") -> float:
    wait = torch.cuda.synchronize if device != "cpu" else lambda device: None
    wait(device)
    start = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - start


def median_ratio(top: Callable[[], float], bottom: Callable[[], float]) -> tuple[float, ...]:
    """The median of top / bottom, then of each. They swap places each round, after a warm-up."""
    pairs = []
    for turn in range(ROUNDS + 1):
        pairs.append((top(), bottom()) if turn % 2 else (bottom(), top())[::-1])
    tops, bottoms = zip(*pairs[1:], strict=True)
    ratios = [a / b for a, b in pairs[1:]]
    return statistics.median(ratios), statistics.median(tops), statistics.median(bottoms)


def accuracy(device: str, workers: int) -> Row:
    """The command's `torch` method against torch's own function."""
    model = resnet18()
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "net.pth"), Path(folder, "new.pth")
        torch.save(model.state_dict(), source)
        command = [sys.executable, "-m", "ckpttool", "validate", source, "-o", out]
        command += ["--model", f"{__file__}:resnet18", "--data", f"{__file__}:uneven_batches"]
        command += ["--device", ",".join([device] * workers), "--update-bn", "--bn-method", "torch"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        found = torch.load(out, weights_only=True)
    torch_update_bn(uneven_batches(), model.to(device), device)
    gap = max(
        float(((found[key] - value.cpu()).abs() / value.cpu().abs().clamp_min(1)).max())
        for key, value in model.state_dict().items()
    )
    work = f"update_bn against torch's statistics, {workers} x {device}"
    return work, f"{gap:.1e}", "<= 1e-5", gap <= 1e-5


def one_device(device: str) -> Row:
    ours = resnet18().to(device)
    theirs = copy.deepcopy(ours)
    batches = images([16] * 6, 112) if device == "cpu" else images([64] * 10, 224) * 10
    placed = {id(batch): batch.to(device) for batch in batches}  # time the pass, not the bus
    batches = [placed[id(batch)] for batch in batches]
    ratio, mine, stock = median_ratio(
        lambda: seconds(lambda: ckpttool.update_bn(batches, ours), device),
        lambda: seconds(lambda: torch_update_bn(batches, theirs), device),
    )
    measured = f"{ratio:.2f}x ({mine:.2f} s / {stock:.2f} s)"
    return f"update_bn time / torch's, ResNet-18, {device}", measured, "<= 1.05x", ratio <= 1.05


class Pictures(Dataset[tuple[torch.Tensor, int]]):
    """Labelled images that are kept as bytes, and normalized as they are loaded."""

    def __init__(self, count: int, side: int) -> None:
        self.count = count
        self.pixels = torch.randint(256, (64, 3, side, side), dtype=torch.uint8)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return (self.pixels[index % 64] - 127.5) / 64, index % 1000


def with_a_loader(device: str) -> Row:
    ours = resnet18().to(device)
    theirs = copy.deepcopy(ours)
    if device == "cpu":
        loader = DataLoader(Pictures(96, 112), 16, shuffle=True, num_workers=1)
    else:
        loader = DataLoader(Pictures(3200, 224), 64, shuffle=True, num_workers=4, pin_memory=True)
    ratio, mine, stock = median_ratio(
        lambda: seconds(lambda: ckpttool.update_bn(loader, ours, device), device),
        lambda: seconds(lambda: torch_update_bn(loader, theirs, device), device),
    )
    measured = f"{ratio:.2f}x ({mine:.2f} s / {stock:.2f} s)"
    return (
        f"The same, from a DataLoader with workers, {device}",
        measured,
        "<= 1.05x",
        ratio <= 1.05,
    )


def scaling_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, batches = resnet18(), images([16] * 6, 112)

    def timed(shard: list[torch.Tensor], *, together: bool) -> float:
        dist.barrier()
        if not shard:
            return 1.0  # the idle rank's times are not reported
        return seconds(lambda: ckpttool.update_bn(shard, model, distributed=together))

    result = median_ratio(
        lambda: timed(batches if rank == 0 else [], together=False),
        lambda: timed(batches[rank::2], together=True),
    )
    if rank == 0:
        Path(folder, "result.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def scaling() -> Row:
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            subprocess.Popen([sys.executable, __file__, "--rank", str(rank), folder])
            for rank in range(2)
        ]
        try:
            for process in ranks:
                if process.wait():
                    raise RuntimeError(f"a rank exited with status {process.returncode}")
        finally:
            for process in ranks:
                process.kill()
        ratio, one, two = json.loads(Path(folder, "result.json").read_text())
    measured = f"{ratio:.2f}x ({one:.2f} s / {two:.2f} s)"
    return "update_bn speed-up, 2 single-threaded CPU workers", measured, ">= 1.6x", ratio >= 1.6


def rows(device: str = "cpu") -> list[Row]:
    found = [accuracy(device, workers) for workers in (1, 2, 3, 4)]
    found += one_device(device), with_a_loader(device)
    if device == "cpu":
        found.append(scaling())
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", help="cpu, or a GPU such as cuda:0")
    parser.add_argument("--rank", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        scaling_rank(int(options.rank[0]), options.rank[1])
        return 0
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error(f"{options.device} is not available")
    found = rows(options.device)
    name = f"{os.cpu_count()} CPUs"
    if options.device != "cpu":
        name = torch.cuda.get_device_name(options.device)
    print(f"torch {torch.__version__}, {name}")
    for work, measured, target, met in found:
        print(f"{work}: {measured}; target {target}, {'met' if met else 'MISSED'}")
    return 0 if all(row[3] for row in found) else 1


if __name__ == "__main__":
    sys.exit(main())
