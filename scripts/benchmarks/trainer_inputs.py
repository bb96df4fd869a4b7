"""Makes trainers' folders of 1 GiB in the working directory: `python trainer_inputs.py NAME...`."""

import socket
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from inputs import layers
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))


def zero(path: str) -> None:
    """One step of real DeepSpeed, on two ranks."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    commands = ([sys.executable, __file__, "rank", str(rank), port, path] for rank in range(2))
    statuses = [rank.wait() for rank in [subprocess.Popen(one, stdout=2) for one in commands]]
    if any(statuses):
        sys.exit(f"DeepSpeed could not write {path}")


def zero_rank(rank: str, port: str, path: str) -> None:
    from tests.trainers.deepspeed_job import engine_for, start

    deepspeed = start(rank, "2", port)
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(64)))
    settings = {"stage": int(path[-1]), "reduce_bucket_size": 1 << 24}
    engine = engine_for(deepspeed, model, settings, {})
    engine.backward(engine(torch.randn(2, 2048)).sum())
    engine.step()
    engine.save_checkpoint(path)


def rank_files(path: str) -> None:
    """Real DTensors. One process plays each rank in turn, in torch's fake process group."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    world, whole = int(path.rpartition("-")[2]), layers(0, prefix="")
    Path(path).mkdir()
    for rank in range(world):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
        mesh = init_device_mesh("cpu", (world,))
        state = {
            key: DTensor.from_local(value.chunk(world)[rank].clone(), mesh, [Shard(0)])
            for key, value in whole.items()
        }
        torch.save(state, f"{path}/model_world_size_{world}_rank_{rank}.pt")
        dist.destroy_process_group()


def lora(path: str) -> None:
    """A Llama in bfloat16, and an adapter of rank 16 on every Linear."""
    import peft
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 10}
    config = transformers.LlamaConfig(**sizes, vocab_size=5600, num_attention_heads=16)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.save_pretrained(f"{path}/base")
    settings = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, settings).save_pretrained(f"{path}/adapter")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "rank":
        zero_rank(*sys.argv[2:])
    else:
        for wanted in sys.argv[1:]:
            {"zero": zero, "rank": rank_files, "lora": lora}[wanted[:4]](wanted)
