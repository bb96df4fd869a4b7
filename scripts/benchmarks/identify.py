"""`identify`, in processor seconds on one thread. It needs timm, torchvision and transformers."""

import functools
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import Row

SAMPLE = 100


def rows() -> list[Row]:
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    import torch

    torch.set_num_threads(1)
    found = [_row("A constructor's arguments", _constructors(), 2, 15)]
    for library, makers in _registries().items():
        names = random.Random(0).sample(sorted(makers), len(makers))
        cases = ((None, name, state) for name in names if (state := _state(makers[name])))
        found.append(_row(f"A name in {library}", cases, 5, 30))
    return found


def _row(work: str, cases: Iterator[tuple[Any, str, Any]], median: int, most: int) -> Row:
    import ckpttool

    seconds, solved = [], 0
    for _, (constructor, name, state) in zip(range(SAMPLE), cases, strict=False):
        start = time.thread_time()
        specs = [one.spec for one in ckpttool.identify(state, constructor).candidates]
        seconds.append(time.thread_time() - start)
        solved += (is_solved := any(spec.endswith(f":{name}") for spec in specs))
        if not is_solved:
            print(f"missed {name}", file=sys.stderr)
    middle, longest = statistics.median(seconds), max(seconds)
    measured = f"{solved} of {len(seconds)}; median {middle:.1f} s, at most {longest:.1f} s"
    is_met = solved >= 0.95 * len(seconds) and middle <= median and longest <= most
    return work, measured, f"95%; {median} s; {most} s", is_met


def _state(make: Callable[[], Any]) -> dict[str, Any] | None:
    """The model's keys and shapes, or None if it cannot be built as it is."""
    import torch

    from ckpttool._identify.hollow import OutOfBounds, hollow_model

    try:
        state = hollow_model(make, {}).state_dict()
    except (Exception, OutOfBounds):
        return None
    return {key: torch.zeros(()).expand(value.shape) for key, value in state.items()}


def _constructors() -> Iterator[tuple[Any, str, Any]]:
    import timm
    import transformers as hf
    from torchvision import models

    from ckpttool._torch.usercode.configs import call_with
    from tests.identify.test_constructors import CASES

    of_libraries = [
        (timm.models.MlpMixer, {"img_size": 64, "patch_size": 8, "num_blocks": 3, "embed_dim": 48}),
        (timm.models.Cait, {"embed_dim": 48, "depth": 3, "num_heads": 4, "depth_token_only": 1}),
        (timm.models.FocalNet, {"embed_dim": 24, "depths": (1, 1, 2, 1), "layerscale_value": 0.1}),
        (timm.models.Xcit, {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 8}),
        (models.ResNet, {"block": models.resnet.Bottleneck, "layers": [1, 2, 2, 1]}),
        (models.SqueezeNet, {"version": "1_1", "num_classes": 5}),
        (
            hf.T5Model,
            {"d_model": 32, "d_kv": 12, "num_layers": 2, "feed_forward_proj": "gated-gelu"},
        ),
        (hf.WhisperModel, {"d_model": 48, "encoder_layers": 2, "num_mel_bins": 40}),
        (hf.MixtralModel, {"hidden_size": 64, "num_hidden_layers": 2, "num_local_experts": 5}),
        (hf.CLIPModel, {"text_config.hidden_size": 32, "vision_config.patch_size": 16}),
        (hf.SegformerModel, {"depths": [1, 2, 1, 1], "hidden_sizes": [16, 32, 80, 128]}),
    ]
    for constructor, arguments, *_ in (*CASES, *of_libraries):
        make = functools.partial(call_with, constructor, arguments)
        yield constructor, constructor.__name__, _state(make)


def _registries() -> dict[str, dict[str, Callable[[], Any]]]:
    """Each model with another head, or with another depth and vocabulary."""
    import timm
    import transformers as hf
    from torchvision import models
    from transformers.models.auto import modeling_auto as auto

    def of_transformers(name: str) -> Any:
        kind = getattr(hf, name)
        changes = {"num_hidden_layers": 3, "vocab_size": 262_400}
        known = getattr(kind.config_class, "__dataclass_fields__", ())
        return kind(kind.config_class(**{k: v for k, v in changes.items() if k in known}))

    def each(make: Callable[..., Any], names: Any, **more: Any) -> dict[str, Callable[[], Any]]:
        return {n: functools.partial(make, n, **more) for n in names if isinstance(n, str)}

    tables = auto.MODEL_MAPPING_NAMES, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return {
        "timm": each(timm.create_model, timm.list_models(), num_classes=17),
        "torchvision": each(models.get_model, models.list_models(models), num_classes=17),
        "transformers": each(of_transformers, [n for one in tables for n in one.values()]),
    }
