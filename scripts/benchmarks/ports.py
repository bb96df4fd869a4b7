"""Measure `port` and `compare` in forward passes, on real architectures with random weights.

    python scripts/benchmark.py ports

Needs torchvision, timm and transformers. Each pair of models gets a process of its own, so that
its peak memory is its own.
"""

import contextlib
import copy
import ctypes
import functools
import importlib.util
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

Row = tuple[str, str, str, bool]  # work, measured, target, met

ROUNDS = 9
FOLDED, FAILING = "ResNet-50 into its folded form", "a search that fails"
PLAIN = ("equal", "plainly different")  # which may take no longer than in the last release


def models(name: str) -> tuple:
    """The transformers model, and the other library's."""
    import timm
    import torchvision
    import transformers as hf

    if name == FOLDED:
        from tests.port.arithmetic import folded_by_torch

        return (old := torchvision.models.resnet50().eval()), folded_by_torch(old)
    if name == "ResNet-50":
        old = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
        return old.eval(), torchvision.models.resnet50().eval()
    depth = int(name.partition(" at ")[2] or 12)
    config = hf.ViTConfig(num_labels=1000, num_hidden_layers=depth, layer_norm_eps=1e-6)
    new = timm.create_model("vit_base_patch16_224", depth=depth)
    return hf.ViTForImageClassification(config).eval(), new.eval()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def resident(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def failing(fault: str) -> float:
    """The seconds until `port` gives up on a model with another activation, or other heads."""
    import timm
    import torch

    import ckpttool

    build = functools.partial(timm.models.VisionTransformer, 32, 8, embed_dim=48, depth=12)
    old, new = build(num_heads=4), build(num_heads=2 if fault == "heads" else 4)
    new.blocks[7].mlp.act = torch.nn.SiLU()
    start = time.perf_counter()
    with contextlib.suppress(ckpttool.CheckpointError):
        ckpttool.port(old, new, torch.randn(2, 3, 32, 32))
        sys.exit("it ported what differs")
    return time.perf_counter() - start


def measure(name: str) -> dict[str, float]:
    """In the child."""
    import torch

    import ckpttool
    from benchmarks import releases

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    sys.path.insert(0, str(Path(__file__).parents[2]))
    if name == FAILING:
        return {"port": max(map(failing, ("silu", "heads")))}
    (old, new), image = models(name), torch.randn(1, 3, 224, 224)

    @torch.no_grad()
    def both() -> None:
        old(image), new(image)

    def growth(work: Callable[[], object]) -> int:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = resident("VmRSS")
        work()
        return resident("VmHWM") - before

    def verdict(model: torch.nn.Module, wanted: bool) -> None:
        if importlib.import_module("ckpttool").compare(model, old, image).ok != wanted:
            sys.exit(f"the wrong verdict on {name}")

    both()  # loads the kernels
    peak = growth(lambda: ckpttool.port(old, new, image))
    if " at " in name:  # only its time is wanted
        return {
            "port": statistics.median(
                seconds(lambda: ckpttool.port(old, new, image)) for _ in range(3)
            )
        }
    if name == FOLDED:
        ratios = (seconds(lambda: ckpttool.port(old, new, image)) / seconds(both) for _ in range(5))
        return {"passes": 2 * statistics.median(ratios)}
    rounded, other = copy.deepcopy(new).half().float(), copy.deepcopy(new)
    [*other.parameters()][-2].data.neg_()
    verdict(rounded, True)
    noise_peak, rounds = growth(lambda: verdict(rounded, True)) - growth(both), []
    scratch = tempfile.TemporaryDirectory()
    release = releases.Release(releases.LAST, Path(scratch.name))
    for _ in range(1 + ROUNDS):  # the first imports the release
        port = seconds(lambda: ckpttool.port(old, new, image))
        two = statistics.median(seconds(both) for _ in range(3))
        row = [port, 2 * port / two, two, seconds(lambda: verdict(rounded, True)) / two]
        with release.imported():
            earlier = importlib.import_module("ckpttool").port
            row.append(port / seconds(functools.partial(earlier, old, new, image)))
        for case in (new, True), (other, False):
            now = seconds(functools.partial(verdict, *case))
            with release.imported():
                row += [now / two, now / seconds(functools.partial(verdict, *case))]
        rounds.append(row)
    del rounds[0]
    names = (
        "port",
        "passes",
        "two",
        "cast",
        "before",
        *(n + end for n in PLAIN for end in ("", " before")),
    )
    medians = dict(zip(names, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    size = sum(tensor.nbytes for tensor in new.state_dict().values())
    return dict(medians, peak=peak, noise_peak=noise_peak, size=size)


def in_a_child(name: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.ports", name]
    return json.loads(
        subprocess.check_output(command, cwd=Path(__file__).parents[1]).splitlines()[-1]
    )


def rows() -> list[Row]:
    if absent := [
        n for n in ("timm", "torchvision", "transformers") if not importlib.util.find_spec(n)
    ]:
        return [("`port` and `compare`", f"not measured: no {', '.join(absent)}", "", False)]
    table: list[Row] = []
    for name in ("ResNet-50", "ViT-B"):
        found = in_a_child(name)
        passes, share = found["passes"], found["peak"] / found["size"]
        noise_share = found["noise_peak"] / found["size"]
        table += [
            (
                f"`port`, {name}",
                f"{passes:.1f} forward passes ({found['port']:.2f} s)",
                "<= 16",
                passes <= 16,
            ),
            (
                "The same, against the last release",
                f"{found['before']:.2f}x",
                "<= 1.1x",
                found["before"] <= 1.1,
            ),
            (
                "Its memory, beyond the two models",
                f"{share:.2f}x one model ({found['peak'] / 2**20:.0f} MiB)",
                "<= 1x",
                share <= 1,
            ),
            *(
                (
                    f"`compare`, {name}, {case}",
                    f"{found[case]:.2f}x the two forward passes, "
                    f"{found[case + ' before']:.2f}x the last release",
                    "<= 1.1x the last release",
                    found[case + " before"] <= 1.1,
                )
                for case in PLAIN
            ),
            (
                f"`compare`, {name}, cast to float16",
                f"{found['cast']:.2f}x the two forward passes ({found['two']:.2f} s)",
                "<= 3x",
                found["cast"] <= 3,
            ),
            (
                "Its memory, beyond a plain pass",
                f"{noise_share:.2f}x one model ({found['noise_peak'] / 2**20:.0f} MiB)",
                "<= 0.25x",
                noise_share <= 0.25,
            ),
        ]
    passes, failed = in_a_child(FOLDED)["passes"], in_a_child(FAILING)["port"]
    table.append((f"`port`, {FOLDED}", f"{passes:.1f} forward passes", "<= 25", passes <= 25))
    table.append((f"`port`, {FAILING} on a tiny ViT", f"{failed:.1f} s", "<= 5 s", failed <= 5))
    deep = in_a_child("ViT-B at 48")
    ratio = deep["port"] / found["port"]
    measured = f"{ratio:.1f}x the time ({deep['port']:.1f} s, {found['port']:.1f} s)"
    return [*table, ("`port`, ViT-B at 48 blocks against 12", measured, "<= 6x", ratio <= 6)]


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
