"""Writing ZeRO's layout without DeepSpeed. `test_real_deepspeed.py` holds this to the real one."""

from collections import OrderedDict

import torch
from torch.nn.functional import pad


def write(model, folder, stage, ranks=3, dtype=torch.float32, step=2, **options):
    """Save `model`, whose weights are the masters. Returns the tag's folder."""
    tag = folder / f"global_step{step}"
    tag.mkdir(parents=True)
    (folder / "latest").write_text(tag.name)
    named = {key: value.detach() for key, value in model.named_parameters()}
    frozen = {k: named[k].to(dtype) for k, v in model.named_parameters() if not v.requires_grad}
    trained = [key for key in named if key not in (*frozen, *options.get("unoptimized", ()))]
    groups = [[key for key in trained if (named[key].ndim > 1) == wide] for wide in (True, False)]
    paddings = [[-named[key].numel() % options.get("align", 1) for key in own] for own in groups]
    for rank in range(ranks):
        if stage == 3:
            flat = [torch.cat([_stripe(named[key], rank, ranks) for key in own]) for own in groups]
            fields = {"fp32_flat_groups": flat, "partition_count": ranks}
        else:
            pairs = zip(groups, paddings, strict=True)
            flat = [_part([named[key] for key in own], gaps, rank, ranks) for own, gaps in pairs]
            fields = {"single_partition_of_fp32_groups": flat, "partition_count": [ranks] * 2}
            fields["param_alignment_paddings"] = paddings
        adam = {
            number: {"step": torch.tensor(float(step)), "exp_avg": torch.rand_like(one)}
            for number, one in enumerate(flat)
        }
        inner = "optimizer_state_dict" if stage == 3 else "base_optimizer_state"
        fields[inner] = {"state": adam, "param_groups": [{"lr": 0.01}]}
        start = f"{'bf16_' * (dtype == torch.bfloat16)}zero_pp_rank_{rank}_mp_rank_00"
        state = {"optimizer_state_dict": fields, "ds_version": "0"}
        torch.save(state, tag / f"{start}_optim_states.pt")
    for rank in range(ranks if stage == 3 else 1):
        state = _model_file(model, named, frozen, stage, dtype, options.get("exclude_frozen"))
        if stage == 3 and state["frozen_param_fragments"]:
            state["frozen_param_fragments"] = {
                k: _stripe(v, rank, ranks) for k, v in frozen.items()
            }
        state["param_shapes"] = [OrderedDict((k, named[k].shape) for k in own) for own in groups]
        state |= {"global_steps": step, "dp_world_size": ranks}
        torch.save(
            state, tag / f"{f'zero_pp_rank_{rank}_' * (stage == 3)}mp_rank_00_model_states.pt"
        )
    return tag


def _model_file(model, named, frozen, stage, dtype, excludes):
    buffers = dict(model.named_buffers())
    owners = {id(value): key for key, value in model.named_parameters()}
    every = {key: owners[id(v)] for key, v in model.named_parameters(remove_duplicate=False)}
    own = {k: torch.empty(0, dtype=dtype) if stage == 3 else v.to(dtype) for k, v in named.items()}
    keys = (key for key in model.state_dict() if not (excludes and key in frozen))
    has_frozen = stage > 1 and not excludes
    return {
        "module": OrderedDict((k, buffers[k] if k in buffers else own[every[k]]) for k in keys),
        "buffer_names": list(buffers),
        "shared_params": {key: owner for key, owner in every.items() if key != owner},
        "frozen_param_shapes": {k: v.shape for k, v in frozen.items()} if has_frozen else None,
        "frozen_param_fragments": frozen if has_frozen else None,
        "mp_world_size": 1,
        "ds_config": {"zero_optimization": {"stage": stage}},
        "ds_version": "0",
    }


def _stripe(tensor, rank, ranks):
    return pad(tensor.flatten(), (0, -tensor.numel() % ranks)).view(ranks, -1)[rank].clone()


def _part(tensors, gaps, rank, ranks):
    whole = torch.cat([pad(t.flatten(), (0, gap)) for t, gap in zip(tensors, gaps, strict=True)])
    width = -(-len(whole) // (2 * ranks)) * 2
    return whole[rank * width : (rank + 1) * width].clone()
