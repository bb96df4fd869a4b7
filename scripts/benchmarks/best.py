"""The targets for `best`: its passes, its memory, its own time, and two workers against one.

python scripts/benchmarks/best.py FOLDER FILES DEVICES     one run, which prints its figures
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

Row = tuple[str, str, str, bool]  # work, measured, target, met

IMAGES, SIDE, BATCH = 256, 64, 32
MODEL_MIB = 44.6


def resnet18():
    """The `Clock` adds up its forward passes."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from benchmarks import batchnorm

    model = batchnorm.resnet18()
    model.register_forward_pre_hook(lambda *_: Clock.turn(-1))
    model.register_forward_hook(lambda *_: Clock.turn(1))
    return model


class Clock:
    seconds = 0.0

    @classmethod
    def turn(cls, sign: int) -> None:
        cls.seconds += sign * time.perf_counter()


def data(path: str):
    import torch

    return torch.load(path, weights_only=True)


def make_run(folder: Path) -> None:
    """Noisy copies of one model, whose outputs are the targets, so that every mean gains."""
    import torch
    from torch.optim.swa_utils import update_bn

    model = resnet18()
    training, validation = torch.randn(2, IMAGES // BATCH, BATCH, 3, SIDE, SIDE)
    update_bn(training, model)
    with torch.no_grad():
        batches = [(images.clone(), model.eval()(images)) for images in validation]
    (folder / "run").mkdir(parents=True)
    torch.save(batches, folder / "validation.pt")
    torch.save([images.clone() for images in training], folder / "training.pt")
    for epoch in range(16):
        state = {
            key: value + 0.1 * value.std() * torch.randn_like(value) if value.ndim > 1 else value
            for key, value in model.state_dict().items()
        }
        torch.save(state, folder / "run" / f"epoch{epoch}.pth")


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def one_run(folder: Path, count: int, devices: str) -> dict[str, float]:
    import ckpttool

    is_here = devices == "here"
    if is_here:  # what a pass takes without ckpttool is the ground for the memory
        import torch

        model, devices = resnet18().eval(), "cpu"
        with torch.no_grad():
            for images, _ in data(folder / "validation.pt"):
                model(images)
        del model
    Clock.seconds, before, start = 0.0, resident_mib("VmHWM"), time.perf_counter()
    found = ckpttool.best(
        [folder / "run" / f"epoch{epoch}.pth" for epoch in range(count)],
        resnet18 if is_here else f"{__file__}:resnet18",
        f"{__file__}:data",
        data_arg={"path": str(folder / "validation.pt")},
        bn_data=f"{__file__}:data",
        bn_data_arg={"path": str(folder / "training.pt")},
        device=devices,
    )
    return {
        "seconds": time.perf_counter() - start,
        "forward": Clock.seconds,
        "passes": found.to_dict()["passes"],
        "models": 1 + (resident_mib("VmHWM") - before) / MODEL_MIB,
    }


def measured(folder: Path, count: int, devices: str, **variables: str) -> dict[str, float]:
    command = [sys.executable, __file__, folder, str(count), devices]
    return json.loads(subprocess.check_output(command, env={**os.environ, **variables}))


def rows(parent: Path) -> list[Row]:
    if not (folder := parent / "best").exists():
        subprocess.run([sys.executable, __file__, folder], check=True)
    found = measured(folder, 16, "here")
    share = 1 - found["forward"] / found["seconds"]
    one, two = (measured(folder, 6, on, OMP_NUM_THREADS="1") for on in ("cpu", "cpu,cpu"))
    ratio, passes, models = one["seconds"] / two["seconds"], found["passes"], found["models"]
    return [
        ("`best`, ResNet-18, 16 files", f"{passes} passes", "<= 80", passes <= 80),
        ("Its memory", f"{models:.1f} models", "<= 3", models <= 3),
        (
            "Its time outside the forward passes",
            f"{share:.0%} of {found['seconds']:.0f} s",
            "<= 15%",
            share <= 0.15,
        ),
        (
            "Two single-threaded workers, 6 files",
            f"{ratio:.2f}x faster than one ({two['seconds']:.0f} s, {one['seconds']:.0f} s)",
            ">= 1.6x",
            ratio >= 1.6,
        ),
    ]


if __name__ == "__main__":
    if sys.argv[2:]:
        print(json.dumps(one_run(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])))
    else:
        make_run(Path(sys.argv[1]))
