"""The best plain scripts for each job: `python rivals.py JOB ARGUMENT...`."""

import gc
import importlib
import os
import sys
import time
import warnings
from collections.abc import Callable
from types import ModuleType

import torch


def mapped(path: str) -> dict[str, torch.Tensor]:
    state = torch.load(path, mmap=True, weights_only=True)
    return {key.removeprefix("module."): value for key, value in state.items()}


def sync(path: str) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def fix(source: str, out: str) -> None:
    torch.save(mapped(source), out)
    sync(out)


def diff(first: str, second: str) -> None:
    a, b = mapped(first), mapped(second)
    gaps = {key: (a[key] - b[key]).abs().max().item() for key in a if key in b}
    print(sum(map(bool, gaps.values())), len(a.keys() ^ b.keys()))


def bfloat16(source: str, out: str) -> None:
    from safetensors.torch import save_file

    save_file({key: value.bfloat16() for key, value in mapped(source).items()}, out)
    sync(out)


def dcp(source: str, out: str) -> None:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(source, out)
    sync(out)


def average(out: str, *sources: str) -> None:
    first, *others = map(mapped, sources)
    means = {}
    for key, value in first.items():
        total = value.clone()
        for state in others:
            total += state[key]
        means[key] = total.div_(len(sources))
    torch.save(means, out)
    sync(out)


def fuse(source: str, out: str) -> None:
    state = mapped(source)
    for key in [key for key in state if ".q." in key]:
        parts = [state.pop(key.replace(".q.", f".{name}.")) for name in "qkv"]
        state[key.replace(".q.", ".qkv.")] = torch.cat(parts)
    torch.save(state, out)
    sync(out)


def fold(source: str, out: str) -> None:
    state = mapped(source)
    for key in [key.removesuffix("_g") for key in state if key.endswith("_g")]:
        state[key] = torch._weight_norm(state.pop(f"{key}_v"), state.pop(f"{key}_g"), 0)
    torch.save(state, out)
    sync(out)


def history(*sources: str) -> None:
    before: dict[str, torch.Tensor] = {}
    for source in sources:
        state = mapped(source)
        unsound = [key for key, value in state.items() if not value.isfinite().all()]
        moved = {key: float((state[key] - old).norm() / old.norm()) for key, old in before.items()}
        print(source, unsound, max(moved.items(), key=lambda item: item[1], default=None))
        before = state


def timed(work: Callable[[], object]) -> None:
    gc.collect()  # or whoever goes first pays for collecting what torch's import left
    start = time.perf_counter()
    kept = work()  # freeing it is not part of the work
    print(type(kept).__name__, time.perf_counter() - start)


def ours() -> ModuleType:
    """Called inside the timing, since the package imports most of itself on first use."""
    return importlib.import_module("ckpttool")


def load(who: str, source: str) -> None:
    timed(lambda: ours().load(source) if who == "ours" else torch.load(source, weights_only=True))


def load_into(who: str, source: str) -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(64)))
    if who == "ours":
        timed(lambda: ours().load_into(model, source))
    else:
        timed(lambda: model.load_state_dict(torch.load(source, weights_only=True)))


def fill(who: str, source: str) -> None:
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(64)))
    works = {
        "ours": lambda: ours().load_into(model, source, device="cpu"),
        "stock": lambda: model.load_state_dict(torch.load(source, weights_only=True), assign=True),
        "none": lambda: None,  # for the memory that is in use beforehand
    }
    timed(works[who])


def merge(base: str, adapter: str, out: str) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    model.merge_and_unload().save_pretrained(out)
    sync(f"{out}/model.safetensors")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    every = fix, diff, bfloat16, dcp, average, fuse, fold, load, load_into, fill, merge, history
    jobs = {job.__name__: job for job in every}
    jobs[sys.argv[1]](*sys.argv[2:])
