"""A DeepSpeed checkpoint of ZeRO stage 0 to 3, read as its model file with whole weights."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError, unsupported
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, decoded, listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.names import DEEPSPEED_FILE, LATEST, has_only
from ckpttool._io.location import check_inside
from ckpttool._io.pickle.tensors import shape_of
from ckpttool._io.ranks import joining, zero
from ckpttool._io.ranks.lone_part import FLAT_GROUPS, STAGE_3_GROUPS, is_model_parallel
from ckpttool._io.registry import Format, Source
from ckpttool._tensor.lazy import Hollow, LazyTensor
from ckpttool._tensor.tree import SCALARS, Ordered, number_in, same_value
from ckpttool._tensor.views import packed

_MODEL = "mp_rank_00_model_states.pt"
_RANK_FILE = re.compile(
    r"(bf16_|)zero_pp_rank_([0-9]{1,7})_mp_rank_[0-9]+_(model|optim)_states\.pt"
)
_WHAT = "DeepSpeed's files are"

# By the names of their files, the layouts that cannot be joined without the model's code.
_TENSOR_PARALLEL = "tensor parallelism"
_OTHER_LAYOUTS = {
    r"expert_[0-9]+_mp_rank|^expp_rank": "experts (MoE)",
    r"^layer_[0-9]+-": "pipeline parallelism",
}
_EXPERT_FIELDS = ("num_experts", "ds_autoep_layers", "autoep_layers")
_LAYOUT_FIELDS = ("param_shapes", "frozen_param_shapes", "frozen_param_fragments")


def latest_tag(folder: Source) -> str | None:
    """The folder within that the file `latest` names, if there is such a file."""
    assert folder.location and folder.beside
    place, name = folder.location, folder.location.child(LATEST).name
    if LATEST not in (folder.listing or ()) or place.child(LATEST).listing() is not None:
        return None
    file = folder.beside.open_in(place, LATEST)
    data = bytes(file.read(0, min(file.nbytes, 512))) if file else b""
    tag = decoded(data, "replace").strip()
    check_inside(name, tag)
    inner = place.child(tag).listing() if tag.isprintable() and tag.strip("./") else None
    if not any(re.fullmatch(DEEPSPEED_FILE, one) for one in inner or ()):
        raise CheckpointError(
            f"{name} names {clipped(tag, 120)!r}, which is no folder of DeepSpeed's files there",
            code="missing-shard",
            hint="copy the whole folder, or pass the folder of the step that you want",
        )
    return tag


def _sniff(source: Source) -> bool:
    return has_only(DEEPSPEED_FILE, source.listing or ())


def _refusal(folder: str, layout: str) -> CheckpointError:
    hint = (
        "its files do not say how to join them; load it with DeepSpeed and the model's code, "
        "and save the gathered weights"
    )
    return unsupported(folder, f"a DeepSpeed checkpoint with {layout}, which is not read", hint)


def _read(folder: Source) -> Checkpoint:
    names = [name for name in folder.listing or () if re.fullmatch(DEEPSPEED_FILE, name)]
    folder.taken.update(names)
    for pattern, layout in _OTHER_LAYOUTS.items():
        if any(re.search(pattern, name) for name in names):
            raise _refusal(folder.name, layout)
    files = [match for match in map(_RANK_FILE.fullmatch, names) if match]
    is_stage_3 = any(match[3] == "model" for match in files)
    first = min((m[0] for m in files if m[3] == "model"), default=_MODEL)
    has_other_ranks = any(re.search(r"mp_rank_(?!00_)", name) for name in names)
    if has_other_ranks and (first not in names or len({m.group(2, 3) for m in files}) < len(files)):
        raise _refusal(folder.name, _TENSOR_PARALLEL)
    if not is_stage_3 and _MODEL not in names:
        raise joining.missing(folder.name, ["the *_model_states.pt files"], "they name the weights")
    checkpoint = joining.read_file(folder, first)
    state = checkpoint.root
    # Sequence parallelism names its files so too, but cuts no weight.
    if has_other_ranks and not (isinstance(state, dict) and state.get("mp_world_size") == 1):
        raise _refusal(folder.name, _TENSOR_PARALLEL)
    if not isinstance(state, dict) or not isinstance(state.get("module"), dict):
        if not files:
            return checkpoint
        raise joining.does_not_belong(checkpoint.name, "it has no `module`")
    if not files:
        copies = (joining.read_file(folder, name).root for name in names if name != first)
        if not all(_has_weights_of(copy, state) for copy in copies if has_other_ranks):
            raise _refusal(folder.name, _TENSOR_PARALLEL)
        return _without_optimizer(checkpoint)
    if any(state.get(field) for field in _EXPERT_FIELDS):
        raise _refusal(folder.name, "experts (MoE)")
    if is_model_parallel(state):
        raise _refusal(folder.name, _TENSOR_PARALLEL)
    return _joined(folder, checkpoint, files, is_stage_3)


def _has_weights_of(other: Any, state: Mapping[str, Any]) -> bool:
    """Whether another rank's file has the same matrices. Its buffers may rightly differ."""
    ours, theirs = state["module"], other.get("module") if isinstance(other, dict) else None
    matrices = (key for key, value in ours.items() if len(getattr(value, "shape", None) or ()) > 1)
    return isinstance(theirs, dict) and all(same_value(ours[k], theirs.get(k)) for k in matrices)


def _without_optimizer(checkpoint: Checkpoint) -> Checkpoint:
    """Read the model file alone. Up to stage 2 it has every weight, in the dtype of training."""
    state = checkpoint.root
    state.pop("frozen_param_fragments", None)  # `module` has them too
    if is_model_parallel(state):
        message = f"{checkpoint.name} holds only one rank's part of the model"
        checkpoint.notes.append(Note("one-rank", message, "the other mp_rank files are missing"))
    dtypes = {v.dtype.name for v in state["module"].values() if isinstance(v, LazyTensor)}
    if state.get("param_shapes") and dtypes & {"float16", "bfloat16"}:
        message = f"no *_optim_states.pt is beside {checkpoint.name}, so it has only 16-bit weights"
        checkpoint.notes.append(Note("no-masters", message, "those files hold the float32 ones"))
    return checkpoint


class _Optimizer(NamedTuple):
    """What is needed of one rank's optimizer file. Adam's moments are never read."""

    flat: Sequence[LazyTensor]
    ranks: int
    paddings: Any
    step: Hashable  # as far as the file tells


def _joined(
    folder: Source, model: Checkpoint, files: Sequence[re.Match[str]], is_stage_3: bool
) -> Checkpoint:
    state, notes = model.root, [*model.notes]
    held = {kind: {int(m[2]): m[0] for m in files if m[3] == kind} for kind in ("model", "optim")}
    prefixes = {match[0]: match[1] or "no prefix" for match in files if match[3] == "optim"}
    joining.check_agree(prefixes, "name's prefix")
    prefix = "bf16_" * ("bf16_" in prefixes.values())
    if not held["optim"] and not state.get("param_shapes"):
        raise _refusal(folder.name, "no record of its parameters' shapes")
    optimizers = {}
    for _, name in sorted(held["optim"].items()):
        file = joining.read_file(folder, name)
        notes += file.notes
        with joining.laid_out_as(_WHAT, file.name):
            optimizers[file.name] = _optimizer(file, is_stage_3)
    is_swapped = any(not one.numel for own in optimizers.values() for one in own.flat)
    if is_swapped and _is_on_nvme(folder, state):
        raise _refusal(folder.name, "its weights offloaded to NVMe")
    joining.check_agree({file: one.ranks for file, one in optimizers.items()}, "number of ranks")
    with joining.laid_out_as(_WHAT, model.name):
        ranks = next((one.ranks for one in optimizers.values()), 0) or state["dp_world_size"]
        limits.check_tensor_count(folder.name, ranks)
        for kind, start in [("optim", prefix), ("model", "")][: 1 + is_stage_3]:
            _check_ranks(folder, held[kind], ranks, f"{start}zero_pp_rank_{{}}_mp_rank_00_{kind}")
        _check_steps(optimizers, state)
        flat = {file: [*map(packed, one.flat)] for file, one in optimizers.items()}
        notes += joining.twice_notes(flat) if is_stage_3 else []  # else the model file shows it
        groups = _groups(state, optimizers, model.name)
        weights: dict[str, LazyTensor] = {}
        for group in groups:
            weights.update(zero.in_stripes(group) if is_stage_3 else zero.end_to_end(group))
        if is_stage_3:
            frozen, more = _frozen(folder, model, [held["model"][rank] for rank in range(ranks)])
            weights.update(frozen)
            notes += more
        else:
            zero.check_same_step(groups, weights, state["module"], model.name)
        module = _module(state, weights, is_stage_3)
        notes += _frozen_notes(state, is_stage_3, folder.name)
    root = {key: value for key, value in state.items() if key not in _LAYOUT_FIELDS}
    return Checkpoint(
        name=folder.name, format=FORMAT.name, root={**root, "module": module}, notes=notes
    )


def _is_on_nvme(folder: Source, state: Mapping[str, Any]) -> bool:
    setting: Any = state
    for name in ("ds_config", "zero_optimization", "offload_optimizer", "device"):
        setting = setting.get(name) if isinstance(setting, dict) else None
    return setting == "nvme" or "offloaded_tensors" in (folder.listing or ())


def _optimizer(file: Checkpoint, is_stage_3: bool) -> _Optimizer:
    state = file.root["optimizer_state_dict"]
    if STAGE_3_GROUPS in state and not is_stage_3:
        raise joining.does_not_belong(file.name, f"it is of stage 3, and {_MODEL} is not")
    flat = state[STAGE_3_GROUPS if is_stage_3 else FLAT_GROUPS]
    if not all(isinstance(one, LazyTensor) for one in flat):
        raise TypeError
    counts = state["partition_count"]  # by group, where experts have their own
    counts = {*counts} if isinstance(counts, list) else {counts}
    if len(counts) > 1:
        raise _refusal(file.name, "experts (MoE)")
    inner = state.get("optimizer_state_dict" if is_stage_3 else "base_optimizer_state")
    return _Optimizer(
        flat, shape_of(counts)[0], state.get("param_alignment_paddings"), _step_of(inner)
    )


def _step_of(optimizer: Any) -> Hashable:
    """The count of steps; or for an optimizer without one, its learning rate."""
    if not isinstance(optimizer, dict):
        return None
    groups = optimizer.get("param_groups") or ()
    for table in (*(optimizer.get("state") or {}).values(), *groups):
        step = table.get("step")
        if isinstance(step, LazyTensor):
            if step.storage.nbytes == step.dtype.itemsize:  # else checking would read far more
                step.storage.verify()
            step = number_in(step)
        if isinstance(step, (int, float)):
            return step
    rates = (group.get("lr") for group in groups)
    return next((f"unknown, at lr {rate}" for rate in rates if isinstance(rate, float)), None)


def _check_ranks(folder: Source, held: Mapping[int, str], ranks: int, stem: str) -> None:
    if absent := [f"{stem.format(r)}_states.pt" for r in range(ranks) if r not in held]:
        raise joining.missing(folder.name, absent, f"{ranks:,} ranks saved this checkpoint")
    if extra := [name for rank, name in held.items() if rank >= ranks]:
        raise joining.does_not_belong(extra[0], f"only {ranks:,} ranks saved {folder.name}")


def _check_steps(optimizers: Mapping[str, _Optimizer], state: Mapping[str, Any]) -> None:
    # If the files split evenly, blame those that disagree with the model file.
    by_trust = sorted(optimizers, key=lambda f: optimizers[f].step != state.get("global_steps"))
    joining.check_agree({file: optimizers[file].step for file in by_trust}, "step")


def _groups(
    state: Mapping[str, Any], optimizers: Mapping[str, _Optimizer], model_file: str
) -> list[zero.Group]:
    layout = state["param_shapes"]
    for file, optimizer in optimizers.items():
        if len(optimizer.flat) != len(layout):
            found = f"it has {len(optimizer.flat)} flat buffers, and {model_file} {len(layout)}"
            raise joining.does_not_belong(file, found)
    paddings = next(iter(optimizers.values())).paddings or [[0] * len(one) for one in layout]
    return [
        zero.Group(
            {name: shape_of(shape) for name, shape in shapes.items()},
            {file: optimizer.flat[number] for file, optimizer in optimizers.items()},
            [shape_of([padding])[0] for padding in paddings[number]],
        )
        for number, shapes in enumerate(layout)
    ]


def _frozen(
    folder: Source, first: Checkpoint, names: Sequence[str]
) -> tuple[dict[str, LazyTensor], list[Note]]:
    """Join the frozen parameters of stage 3, of which each rank's model file has a stripe."""
    steps: dict[str, Any] = {}
    fragments: dict[str, dict[str, LazyTensor]] = {}
    shapes = first.root.get("frozen_param_shapes") or {}
    for rank, name in enumerate(names):
        file = joining.read_file(folder, name) if rank else first
        with joining.laid_out_as(_WHAT, file.name):
            step = file.root.get("global_steps")
            steps[file.name] = step if isinstance(step, SCALARS) else None
            for key in shapes:
                fragment = file.root["frozen_param_fragments"][key]
                if not isinstance(fragment, LazyTensor):
                    raise TypeError
                fragments.setdefault(key, {})[file.name] = fragment
    joining.check_agree(steps, "step")
    groups = (zero.Group({k: shape_of(shapes[k])}, parts, ()) for k, parts in fragments.items())
    whole = {key: value for group in groups for key, value in zero.in_stripes(group).items()}
    matrices = [parts for key, parts in fragments.items() if len(whole[key].shape) > 1]
    stripes = {file: [packed(parts[file]) for parts in matrices] for file in steps}
    return whole, joining.twice_notes(stripes)


def _module(state: Mapping[str, Any], weights: Mapping[str, LazyTensor], is_stage_3: bool) -> Any:
    """The state dict in its own order, with whole parameters, ties and buffers."""
    saved = state["module"]
    # A dict from alias to owner, and in some versions a list of such pairs.
    owners = dict(state.get("shared_params") or ())
    if not is_stage_3:  # old versions record no ties, but here the model file shows them
        views = {saved[key].view: key for key in weights if isinstance(saved.get(key), LazyTensor)}
        tensors = ((k, v) for k, v in saved.items() if isinstance(v, LazyTensor))
        owners = {key: views[value.view] for key, value in tensors if value.view in views} | owners
    module, buffers = Ordered(), set(state.get("buffer_names") or ())
    module.attributes = getattr(saved, "attributes", None)
    aliases = {owner: alias for alias, owner in owners.items() if alias in weights}
    for key, value in saved.items():
        owner = owners.get(key, key)
        found = weights.get(key) or weights.get(owner) or weights.get(aliases.get(owner, key))
        is_placeholder = is_stage_3 and isinstance(value, LazyTensor) and value.shape == (0,)
        module[key] = found or (_absent(value) if is_placeholder and key not in buffers else value)
    # Lightning and peft may leave out of `module` what was trained all the same.
    module.update((key, value) for key, value in weights.items() if key not in module)
    return module


def _absent(placeholder: LazyTensor) -> Hollow:
    reason = "in none of its files, as it was frozen or in no optimizer"
    return Hollow(reason, "take it from the model that training began with", placeholder.dtype)


def _frozen_notes(state: Mapping[str, Any], is_stage_3: bool, name: str) -> list[Note]:
    """The refusal for `exclude_frozen_parameters`, which saves None as the list of those."""
    settings = state.get("ds_config")
    settings = settings.get("zero_optimization") if isinstance(settings, dict) else None
    has_list = is_stage_3 or (isinstance(settings, dict) and settings.get("stage") == 2)
    owners = [
        o for o in dict(state.get("shared_params") or ()).values() if o not in state["module"]
    ]
    if not owners and not (has_list and state.get("frozen_param_shapes", ()) is None):
        return []
    example = f", such as {listed(owners, 1)}," if owners else ""
    message = f"{name} was saved without frozen parameters, so any{example} are not in it"
    return [Note("frozen-left-out", message, "the model that training began with has them")]


FORMAT = Format("deepspeed", "DeepSpeed ZeRO checkpoint", _sniff, _read)
