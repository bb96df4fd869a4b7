"""One of four ranks that save their parts in every way: `python -m ... RANK 4 FOLDER`."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.trainers.models import built

IS_RECENT = torch.__version__ >= "2.8"  # older ones cannot shard these sizes, or on the CPU


def sharded(model, mesh):
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model


def parallel(model, mesh):
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def fsdp1(kind):
    model = built(tied=False).requires_grad_(True)
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    with FullyShardedDataParallel.state_dict_type(model, kind):
        return model.state_dict()


def placed(mesh, *placements):
    return {
        key: distribute_tensor(value, mesh, placements) if value.ndim == 2 else value
        for key, value in built().state_dict().items()
    }


def with_statistics(mesh, rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model[1].running_mean.fill_(rank)
    return fully_shard(model, mesh=mesh).state_dict()


def states(rank):
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    yield "columns", placed(line, Shard(1))
    yield "both-axes", placed(grid, Shard(0), Shard(1))
    yield "twice", placed(grid, Shard(0), Shard(0))
    yield "replicas", placed(grid, Replicate(), Shard(0))
    yield "partial", {"w": DTensor.from_local(torch.ones(2), line, [Partial()])}
    for step in (1, 2):
        own = {"rng": torch.full((8,), rank, dtype=torch.uint8), "loss": 0.1 * rank}
        yield f"container{step}", {"model": placed(line, Shard(0)), "step": step, **own}
    if not IS_RECENT:
        return
    yield "fsdp2", sharded(built(), line).state_dict()
    yield "hsdp", sharded(built(), grid).state_dict()
    yield "hsdp-later", sharded(built(1), grid).state_dict()
    yield "tp", parallel(built(), line).state_dict()
    yield "tp-later", parallel(built(1), line).state_dict()
    yield "fsdp2-tp", sharded(parallel(built(), grid["tp"]), grid["dp"]).state_dict()
    yield "fsdp1", fsdp1(StateDictType.SHARDED_STATE_DICT)
    yield "fsdp1-local", fsdp1(StateDictType.LOCAL_STATE_DICT)
    yield "batchnorm", with_statistics(line, rank)


def main(rank, world, folder):
    warnings.simplefilter("ignore")
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world)
    for name, state in states(rank):
        (folder / name).mkdir(exist_ok=True)
        torch.save(state, folder / name / f"model_world_size_{world}_rank_{rank}.pt")
    if IS_RECENT:
        state = sharded(built(), init_device_mesh("cpu", (world,))).state_dict()
        state["embed_tokens.weight"] = state["embed.weight"]
        state = {key: value.clone() for key, value in state.items()}  # safetensors has no ties
        for name, files in (("slices", 1), ("slices-in-two", 2)):
            numbers = {key: 1 + place % files for place, key in enumerate(state)}
            writer = dcp.HuggingFaceStorageWriter(
                str(folder / name), fqn_to_index_mapping=numbers, save_distributed=True
            )
            dcp.save(state, storage_writer=writer)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
