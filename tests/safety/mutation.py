"""Putting damaged bytes through everything that reads them. The fuzzer shares this."""

import contextlib

from ckpttool._base.errors import CheckpointError
from ckpttool._base.progress import SILENT
from ckpttool._io.output import Destination
from ckpttool._ops.diff import diff
from ckpttool._ops.fix import fix, fix_container
from ckpttool._ops.inspect import inspect
from ckpttool._weights.recipes.files import recipe_from
from ckpttool._weights.rules import KeyRules


def exercise(path, scratch, reference):
    """Every operation must end in a result or a CheckpointError."""
    path, rules = str(path), KeyRules()
    try:
        inspect(path, selected=None, depth=None, stats=False, progress=SILENT)
    except CheckpointError:
        return
    zipped, safe = (
        Destination(path=f"{scratch}/out.{suffix}", force=True) for suffix in ("pth", "safetensors")
    )
    common = {"model": None, "save_recipe": None, "progress": SILENT}
    repair = KeyRules(auto=True, adapt=True, fold=True)
    for operation in (
        lambda: inspect(path, selected=None, depth=None, stats=True, progress=SILENT),
        lambda: fix(path, zipped, rules, like=None, dry_run=False, **common),
        lambda: fix(path, safe, rules, like=str(reference), dry_run=True, **common),
        lambda: fix(path, zipped, repair, like=str(reference), dry_run=True, **common),
        lambda: fix_container(path, zipped, rules, model=None, dry_run=True, progress=SILENT),
        lambda: str(diff(path, reference)),
    ):
        with contextlib.suppress(CheckpointError):
            operation()


def replay(recipe, scratch, weights):
    """So must a recipe. What it makes is computed too, unless that is large."""
    output = Destination(path=f"{scratch}/out.pth", force=True)
    with contextlib.suppress(CheckpointError):
        rules = KeyRules(recipe=recipe_from(recipe))
        common = {"model": None, "like": None, "save_recipe": None, "progress": SILENT}
        if fix(str(weights), output, rules, dry_run=True, **common).output.data_bytes < 1 << 20:
            fix(str(weights), output, rules, dry_run=False, **common)


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at, size = rng.randrange(len(data)), rng.choice([1, 1, 2, 8, 40])
        source = rng.randrange(len(data))
        replacement = rng.choice(
            [rng.randbytes(size), b"\xff" * size, bytes(size), data[source : source + size]]
        )
        data[at : at + rng.choice([size, size, size, 0])] = replacement
    return bytes(data)
