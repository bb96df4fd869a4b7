"""That a recipe, or an adapter's alpha_pattern, costs in proportion to its size."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.measuring import Bench, Row, at_most, tool

_FEW, _MANY = 900, 9000

# The step for layer N, which has the keys `a.N.weight_g` and `a.N.weight_v`, and the parts `p.N.0`
# and `p.N.1`.
_STEPS = {
    "expect": 'expect = "a.N.weight_v", shape = [2, 2]',
    "rename": 'rename = "a.N", to = "b.N"',
    "rename by placeholder": 'rename = "{x}.N.weight_v", to = "{x}.N.v"',
    "rename by expression": r"rename = 're:^a.N.weight_v$', to = 'b.N.v'",
    "exclude": 'exclude = "*.N.weight_g"',
    "concat": 'concat = ["p.N.0", "p.N.1"], to = "q.N"',
    "split": 'split = "a.N.weight_v", to = ["b.N", "c.N"]',
    "stack": 'stack = "p.N.{e}", to = "q.N"',
    "unstack": 'unstack = "a.N.weight_v", to = "b.N.{e}"',
    "rearrange": 'rearrange = "a.N.weight_v", pattern = "a b -> b a"',
    "fold": 'fold = "a.N", kind = "weight-norm"',
    "weight_norm": 'weight_norm = "a.N.weight_v", to = ["b.N.g", "b.N.v"]',
    "tie": 'tie = "a.N.weight_v", to = "b.N"',
    "zeros": 'zeros = "a.N.weight_v", to = "a.N.bias", size = 2',
    "resize": 'resize = "a.N.weight_v", kind = "rows", size = 1',
    "resample": 'resample = "a.N.weight_v", grid = [1, 2], size = [1, 3]',
}


def long_recipes(bench: Bench) -> list[Row]:
    for count in (_FEW, _MANY):
        _write_weights(bench.folder, count)
    rows = []
    for name, step in _STEPS.items():
        for count in (_FEW, _MANY):
            steps = ",\n".join(f"{{ {step.replace('N', str(n))} }}" for n in range(count))
            (bench.folder / f"{count}.toml").write_text(f"version = 1\nsteps = [{steps}]")
        rows.append(_growth(bench, f"`{name}` steps", "fix {0}.safetensors --recipe {0}.toml"))
    rows.append(_growth(bench, "alpha patterns", "fix {0}-base.safetensors --lora {0}-lora"))
    steps = "".join(f'{{ rename = "a.{n}", to = "b.{n}" }},\n' for n in range(105_000))
    (bench.folder / "long.toml").write_text(f"version = 1\nsteps = [{steps}]")
    (found,) = bench.race(tool(f"fix {_FEW}.safetensors --recipe long.toml -o out", 2), runs=1)
    measured, met = (
        f"{found.seconds:.2f} s; {found.mib:.0f} MiB",
        found.seconds < 2 and found.mib < 256,
    )
    return [*rows, ("Refusing a recipe of 4 MB", measured, "< 2 s; < 256 MiB", met)]


def _growth(bench: Bench, what: str, command: str) -> Row:
    lines = (f"{command.format(count)} -o out.safetensors" for count in (_MANY, _FEW))
    many, few = bench.race(*map(tool, lines), runs=1)
    return at_most(f"{_MANY:,} {what}", many, few, str(_FEW), 15)


def _write_weights(folder: Path, count: int) -> None:
    def write(path: str, shapes: dict[str, tuple[int, ...]]) -> None:
        keys = (
            (key.replace("N", str(n)), own) for n in range(count) for key, own in shapes.items()
        )
        save_file({key: np.ones(shape, np.float32) for key, shape in keys}, folder / path)

    parts = {"a.N.weight_g": (2, 1), "a.N.weight_v": (2, 2), "p.N.0": (2,), "p.N.1": (2,)}
    write(f"{count}.safetensors", parts)
    write(f"{count}-base.safetensors", {"a.N.fc.weight": (2, 3)})
    (folder / f"{count}-lora").mkdir(exist_ok=True)
    factors = {"a.N.fc.lora_A.weight": (1, 3), "a.N.fc.lora_B.weight": (2, 1)}
    write(f"{count}-lora/adapter_model.safetensors", factors)
    config = {"lora_alpha": 1, "alpha_pattern": {f"a.{n}.fc": n for n in range(count)}}
    (folder / f"{count}-lora/adapter_config.json").write_text(json.dumps(config))
