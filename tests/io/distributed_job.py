"""One rank of a job that saves sharded state: `python -m ... FOLDER RANK WORLD`."""

import inspect
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.device_mesh import init_device_mesh


def whole_tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "rows": (7, 5),
        "columns": (4, 7),
        "deep": (2, 3, 5),
        "few": (1, 4),
        "large": (701, 1001),
    }
    state = {
        f"{name}.weight": torch.randn(shape, generator=generator) for name, shape in shapes.items()
    }
    return {**state, "half.weight": torch.randn(5, 3, generator=generator).bfloat16()}


def main(folder, rank, world):
    dist.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=world
    )
    mesh = init_device_mesh("cpu", (world,))
    whole = whole_tensors()
    model = {
        f"module.{key}": distribute_tensor(tensor, mesh, [Shard(axis)])
        for (key, tensor), axis in zip(whole.items(), (0, 1, 2, 0, 1, 0), strict=True)
    }
    model["module.steps"] = torch.tensor(3)
    optimizer = {"state": {"w": {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
    dcp.save({"model": model, "optim": optimizer, "epoch": 2}, checkpoint_id=folder / "dcp")
    even = distribute_tensor(torch.arange(48.0).view(12, 4), mesh, [Shard(0)])
    dcp.save({"w": even}, checkpoint_id=folder / "even")
    if "use_collectives" in inspect.signature(dcp.save).parameters:
        dcp.save({"model": model}, checkpoint_id=folder / "alone", use_collectives=False)
        own = {"w": torch.full((2,), float(rank))}
        dcp.save(own, checkpoint_id=folder / "disputed", use_collectives=False)
    replicated = {
        key: distribute_tensor(tensor, mesh, [Replicate()]) for key, tensor in whole.items()
    }
    if rank == 0:
        torch.save(model, folder / "part.pth")
        torch.save(replicated, folder / "replicated.pth")
        torch.save(
            {"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, folder / "partial.pth"
        )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
