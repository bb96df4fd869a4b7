"""One rank of a training job that calls `update_bn`: python ranks.py RANK SIZE FOLDER BACKEND."""

import copy
import sys
import warnings
from datetime import timedelta

import models
import torch
import torch.distributed as dist
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed._tensor import Shard, distribute_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import ckpttool


def attempt(loader, model, **options):
    model, error = copy.deepcopy(model), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ckpttool.CheckpointWarning)
        try:
            ckpttool.update_bn(loader, model, **options)
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
    net = next(module for module in model.modules() if isinstance(module, models.Net))
    doubts = [str(w.message) for w in caught if w.category is ckpttool.CheckpointWarning]
    return {"state": net.cpu().state_dict(), "error": error, "warnings": doubts}


def sharded(loader, net, device):
    """Split a new net over the ranks, load the weights of `net` into it, and update that."""
    model, error = models.Net().to(device), None
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for part in (model.stem, model.mix, model):
        fully_shard(part, mesh=mesh)
    ckpttool.load_into(model, net.state_dict())
    try:
        ckpttool.update_bn(loader, model, distributed=True, method="torch")
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    state = {
        key: (value.full_tensor() if hasattr(value, "placements") else value).cpu()
        for key, value in model.state_dict().items()
    }
    return {"state": state, "error": error, "warnings": []}


def main(rank, size, folder, backend):
    store = f"file://{folder}/store"
    dist.init_process_group(backend, store, timedelta(seconds=60), world_size=size, rank=rank)
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    net = models.Net().to(device)
    averaged = AveragedModel(DistributedDataParallel(net))
    synced = models.Net(norm="sync").to(device)
    synced.load_state_dict(net.state_dict())
    batches = models.uneven()
    shard = [batches[:4], batches[4:], []][rank] if size > 1 else batches
    results = {
        "pooled": attempt(shard, averaged, distributed=True),
        "torch": attempt(shard, averaged, distributed=True, method="torch"),
        "synced": attempt(shard, synced, distributed=True, method="torch"),
        "raises": attempt(models.breaks_midway() if rank == 1 else shard, net, distributed=True),
        "nan": attempt(models.poisoned() if rank == 1 else shard, net, distributed=True),
        "empty": attempt([], net, distributed=True),
        "unsaid": attempt(batches[rank:], averaged),
        "local": attempt(batches[rank:], averaged, distributed=False),
    }
    if backend == "nccl" or torch.__version__ >= "2.6":  # older ones shard only on GPUs
        results["sharded"] = sharded(shard, net, device)
        broken = models.breaks_midway() if rank == 1 else shard
        results["sharded raises"] = sharded(broken, net, device)
    split = torch.nn.Linear(4, 6).to(device)
    mesh = init_device_mesh(device.type, (size,))
    split.weight = torch.nn.Parameter(distribute_tensor(split.weight.data, mesh, [Shard(0)]))
    ckpttool.load_into(split, {"weight": torch.eye(6, 4), "bias": torch.zeros(6)})
    results["dtensor"] = split.weight.full_tensor().detach().cpu()
    torch.save(results, f"{folder}/{rank}.pth")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
