"""One rank of real ZeRO runs on the CPU: `python -m ... RANK WORLD FOLDER PORT`."""

import os
import sys
from pathlib import Path

import torch

from tests.trainers.models import TOKENS, built

BF16, ACCUMULATE = {"bf16": {"enabled": True}}, {"data_types": {"grad_accum_dtype": "fp32"}}
# name -> the settings of ZeRO, and the others
RUNS = {
    "stage0": ({"stage": 0}, {}),
    "stage1": ({"stage": 1}, {}),
    "stage1-bf16-optimizer": ({"stage": 1}, BF16 | ACCUMULATE),
    "stage2": ({"stage": 2}, {}),
    "stage2-bf16": ({"stage": 2}, BF16),
    "stage2-round-robin": ({"stage": 2, "round_robin_gradients": True}, {}),
    "stage2-aligned": ({"stage": 2, "parameter_alignment": True}, BF16),
    "stage3": ({"stage": 3}, {}),
    "stage3-bf16": ({"stage": 3}, BF16),
    "stage3-sub-groups": ({"stage": 3, "sub_group_size": 50}, {}),
}


def start(rank, world, port):
    os.environ.update(
        DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1", MASTER_PORT=port, RANK=rank,
        LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_SIZE=world,
    )  # fmt: skip
    import deepspeed

    for name in deepspeed.ops.__compatible_ops__:  # so that nothing is compiled
        deepspeed.ops.__compatible_ops__[name] = False
    deepspeed.init_distributed("gloo")
    return deepspeed


def engine_for(deepspeed, model, zero, others):
    trained = [one for one in model.parameters() if one.requires_grad]
    groups = [{"params": [p for p in trained if (p.ndim > 1) == wide]} for wide in (True, False)]
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"reduce_bucket_size": 5000, **zero},
        **others,
    }
    optimizer = torch.optim.AdamW([group for group in groups if group["params"]], 0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def masters(deepspeed, engine):
    """The live model's weights, by DeepSpeed's own calls."""
    state, model = {}, engine.module
    is_stage_3 = engine.zero_optimization_stage() == 3
    for key, value in model.state_dict(keep_vars=True).items():
        # With round robin that call mixes the parameters up, so that run trains in float32.
        has_master = value.requires_grad and not engine.zero_round_robin_gradients()
        full = deepspeed.utils.safe_get_full_fp32_param(value) if has_master else None
        with deepspeed.zero.GatheredParameters([value], enabled=is_stage_3):
            state[key] = (value if full is None else full).detach().clone()
    return state


def main(rank, world, folder, port):
    deepspeed = start(rank, world, port)
    for name, (zero, others) in RUNS.items():
        engine = engine_for(deepspeed, built(), zero, others)
        for _ in range(2):
            engine.backward(engine((TOKENS + int(rank)) % 13).float().square().mean())
            engine.step()
            engine.save_checkpoint(folder / name)
        state = masters(deepspeed, engine)
        if rank == "0":
            torch.save(state, folder / f"{name}.pth")
        engine.destroy()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4])
