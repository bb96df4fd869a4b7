"""The demo's model, data and training. It uses stock torch only, as your own code would.

python digits.py train            writes swa_model.pth, last_epoch_model.pth and epochs/
python digits.py score FILE...    loads each strictly, and prints its test accuracy
"""

import os
import sys
import tempfile
import textwrap
import warnings
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS, EPOCHS, FIRST_AVERAGED_EPOCH = 2, 20, 5


class Net(nn.Sequential):
    def __init__(self) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for n, (inputs, outputs, stride) in enumerate([(1, 16, 1), (16, 32, 2), (32, 32, 1)], 1):
            layers[f"conv{n}"] = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            layers[f"bn{n}"] = nn.BatchNorm2d(outputs)
            layers[f"relu{n}"] = nn.ReLU()
        layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(32, 10))
        super().__init__(layers)


def _digits(*eighths: int) -> TensorDataset:
    pixels, labels = load_digits(return_X_y=True)
    chosen = torch.isin(torch.arange(len(labels)) % 8, torch.tensor(eighths))
    images = torch.from_numpy(pixels).float().view(-1, 1, 8, 8) / 16
    return TensorDataset(images[chosen], torch.from_numpy(labels)[chosen])


def training_set() -> TensorDataset:
    return _digits(1, 2, 3, 5, 6, 7)


def validation_set() -> TensorDataset:
    return _digits(0)


def test_set() -> TensorDataset:
    return _digits(4)


def _train_rank(rank: int, store: str) -> None:
    warnings.simplefilter("ignore", FutureWarning)  # broadcast_buffers is on its way out
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    model = DistributedDataParallel(Net(), broadcast_buffers=False)
    swa_model = AveragedModel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.9, weight_decay=2e-3)
    data = training_set()
    sampler: DistributedSampler[int] = DistributedSampler(data)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(data, batch_size=32, sampler=sampler, drop_last=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        if epoch >= FIRST_AVERAGED_EPOCH:
            swa_model.update_parameters(model)
        if rank == 0:
            torch.save(model.state_dict(), f"epochs/epoch{epoch + 1}.pth")
    if rank == 0:
        torch.save(model.module.state_dict(), "last_epoch_model.pth")
        # The same line, but AveragedModel's `.module` is still the DDP wrapper.
        torch.save(swa_model.module.state_dict(), "swa_model.pth")
        print("saved swa_model.pth, last_epoch_model.pth, and each epoch in epochs/")
    dist.barrier()
    dist.destroy_process_group()


def train() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.makedirs("epochs", exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_train_rank, ((Path(folder) / "store").as_uri(),), RANKS)


def score(paths: list[str]) -> None:
    images, labels = test_set().tensors
    for path in paths:
        model = Net().eval()
        try:
            model.load_state_dict(torch.load(path, weights_only=True), strict=True)
        except RuntimeError as error:
            print("\n".join(textwrap.shorten(line, 80) for line in str(error).splitlines()))
            sys.exit(1)
        accuracy = (model(images).argmax(1) == labels).float().mean()
        print(f"{path}: loaded strictly; {accuracy:.1%} of {len(labels)} held-out digits right")


if __name__ == "__main__":
    if sys.argv[1:] == ["train"]:
        train()
    elif sys.argv[1:2] == ["score"]:
        score(sys.argv[2:])
    else:
        sys.exit(__doc__)
