"""A live model as a target: its keys, its ties, and the hooks that bend the rules of loading."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm

from ckpttool._base.errors import CheckpointError
from ckpttool._base.keys import is_extra_state, join
from ckpttool._base.spec import Spec
from ckpttool._base.values import is_module
from ckpttool._conventions.names import CHECKPOINTED
from ckpttool._conventions.norms import CENTERED, COUNTER, UNCENTERED
from ckpttool._diff.resized.resizing import Geometry
from ckpttool._fit.target import Target
from ckpttool._tensor.lazy import Shape
from ckpttool._tensor.tree import saved_metadata
from ckpttool._torch.operations import memory_id
from ckpttool._torch.recording import Recorder, has_plain_storage
from ckpttool._torch.usercode import specs
from ckpttool._torch.usercode.specs import build_hollow_model, build_model
from ckpttool._weights.state_dict import StateDict

# The norm layers' one rule, that old files may lack the counter, is applied without them.
_KNOWN_LOADERS = {cls._load_from_state_dict for cls in (nn.Module, _NormBase, _InstanceNorm)}
_SETTINGS = ("eps", "groups", "num_groups", "num_heads", "nonlinearity", "upscale_factor")
_FLOAT32_EPS = 2.0**-23  # an RMSNorm's, if it was given none


def target_from_spec(spec: Spec) -> tuple[Target, nn.Module]:
    """The target, and the model that it describes, which has as little memory as can be."""
    model = build_hollow_model(spec)
    try:
        return target_of(model, "the model"), model
    except CheckpointError:  # get_extra_state may need real values
        with specs.blamed(spec):
            model = build_model(spec)
            return target_of(model, "the model"), model


def real_targets(spec: Spec) -> Callable[[], Target]:
    """Return a function that records the model anew, with its values. The first call builds it."""
    model = functools.cache(lambda: spec.live if is_module(spec.live) else build_model(spec))
    return lambda: target_of(model(), "the model")


def target_of(model: nn.Module, name: str) -> Target:
    """Record what a live model expects: its keys, shapes and ties, and where it has load hooks."""
    try:
        state = model.state_dict(keep_vars=True)
    except Exception as error:
        message = f"state_dict() failed on {name}: {specs.describe(error)}"
        raise CheckpointError(
            message, code="bad-model", hint="the error is in the model's code"
        ) from error
    recorded = Recorder(name).record(state)
    metadata = saved_metadata(recorded)
    modules = dict(model.named_modules(remove_duplicate=False))
    norms = {path for path, module in modules.items() if isinstance(module, _NormBase)}
    keys = {id(value): key for key, value in reversed(state.items())}
    own = [(keys[id(p)], p.requires_grad) for p in model.parameters() if id(p) in keys]
    # An activation checkpoint's segment is in a module's path but not in its keys.
    paths = {path.replace(f"{CHECKPOINTED}.", "") for path in norms}
    return Target(
        name=name,
        weights=StateDict(entries=dict(recorded), metadata=metadata),
        ties=tied_keys(state),
        counters=frozenset({join(path, COUNTER) for path in paths} & state.keys()),
        exempt=frozenset(norms),
        hooked=list(_hooked(model, "")),
        expanded=frozenset(key for key, value in state.items() if _is_expanded(key, value)),
        classes={p: f"{type(m).__module__}.{type(m).__name__}" for p, m in modules.items()},
        parameters={key: recorded[key] for key, _ in own},
        trained=frozenset(key for key, is_trained in own if is_trained),
        geometry=_geometry(modules),
        config=_config(modules),
        settings={path: _settings(module) for path, module in modules.items()},
    )


def _settings(module: nn.Module) -> dict[str, Any]:
    """What no shape shows of how a module uses its weights."""
    own = vars(module)
    found = {name: own[name] for name in _SETTINGS if type(own.get(name)) in (int, float, str)}
    bases = (one for one in type(module).__mro__ if one.__module__.startswith("torch.nn.modules."))
    base = next(bases).__name__
    if base == "Module":  # these names may mean anything in another class
        found = {"eps": found["eps"]} if type(found.get("eps")) is float else {}
    if "RMSNorm" in type(module).__name__ or base == "RMSNorm":
        found["norm"] = UNCENTERED
        found |= {"eps": _FLOAT32_EPS} if own.get("eps", 0) is None else {}
    elif base.startswith(("LayerNorm", "GroupNorm", "InstanceNorm")):
        groups = 1 if base == "LayerNorm" else own.get("num_groups", own.get("num_features"))
        found |= {"norm": CENTERED, "num_groups": groups}
    return {**found, "base": base}


def _config(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    """The fields of the outermost module's `config`, or of its part for text."""
    configs = (vars(module).get("config") for module in modules.values())
    config = next((one for one in configs if getattr(one, "__dict__", None)), None)
    if config is None:
        return {}
    if hasattr(text := vars(config).get("text_config"), "__dict__"):
        config = text
    return {"model_type": getattr(type(config), "model_type", None), **vars(config)}


def _geometry(modules: Mapping[str, nn.Module]) -> Geometry:
    """What the modules state under the names that timm, transformers and torchvision use."""
    patches, windows = {}, {}
    for path, module in modules.items():
        path = f"{path}.".replace(f"{CHECKPOINTED}.", "")[:-1]
        image, patch = _stated(module, "img_size", "image_size"), _stated(module, "patch_size")
        if grid := _stated(module, "grid_size"):
            patches[path] = grid
        elif image and len(patch) == len(image):
            patches[path] = tuple(size // step for size, step in zip(image, patch, strict=True))
        elif len(set(image)) > 1:  # in pixels, which still shows that the grid is not square
            patches[path] = image
        if window := _stated(module, "window_size"):
            windows[path] = window
    return Geometry(patches, windows)


def _stated(module: nn.Module, *names: str) -> Shape:
    """The sizes in the first of these attributes that has some. One number stands for a square."""
    for name in names:
        value = vars(module).get(name)
        sizes = value if isinstance(value, (tuple, list)) else (value, value)
        if 0 < len(sizes) <= 3 and all(type(size) is int and size > 0 for size in sizes):
            return tuple(sizes)
    return ()


def _is_expanded(key: str, value: Any) -> bool:
    """Whether several of its elements are one in memory, so that torch refuses to copy into it."""
    if not isinstance(value, torch.Tensor) or not has_plain_storage(value) or is_extra_state(key):
        return False
    steps = zip(value.shape, value.stride(), strict=True)
    return bool(value.numel()) and any(size > 1 and not step for size, step in steps)


def tied_keys(state: Mapping[str, Any]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and not is_extra_state(key):
            identity: Hashable = id(value)
            if has_plain_storage(value) and value.numel():
                identity = memory_id(value), value.storage_offset(), value.shape, value.stride()
            groups.setdefault(identity, []).append(key)
    return [group for group in groups.values() if len(group) > 1]


def _hooked(module: nn.Module, prefix: str) -> Iterator[str]:
    """The prefixes of the outermost modules that take part in loading."""
    if (
        type(module)._load_from_state_dict not in _KNOWN_LOADERS
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
        or (not prefix and type(module).load_state_dict is not nn.Module.load_state_dict)
    ):
        yield prefix
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from _hooked(child, f"{prefix}{name}.")
