"""Putting damaged bytes through everything that reads them. The fuzzer shares this."""

import contextlib
import io

from ckpttool._base.errors import CheckpointError
from ckpttool._base.progress import SILENT
from ckpttool._io.output import Destination
from ckpttool._ops.convert import convert
from ckpttool._ops.diff import diff
from ckpttool._ops.fix import fix
from ckpttool._ops.fix_container import fix_container
from ckpttool._ops.inspect import inspect
from ckpttool._ops.runs.history import history
from ckpttool._weights.recipes.files import recipe_from
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.steps.values import Cast
from tests.oracle import rezip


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
        lambda: fix_container(
            path, zipped, rules, model=None, optimizer=None, dry_run=True, progress=SILENT
        ),
        lambda: str(diff(path, reference)),
        lambda: history([path, str(reference)], rules, SILENT),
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


def write_mutated(path, change):
    """Pass the file through `change`; or if it is a ZIP, its pickle, under a fresh CRC."""
    data = path.read_bytes()
    if not data.startswith(b"PK"):
        path.write_bytes(change(data))
        return
    rezip(io.BytesIO(data), path, edit=lambda n, d: (n, change(d) if n.endswith(".pkl") else d))


def convert_folder(folder, scratch, **rules):
    """Whether a folder converts. Otherwise it must end in a CheckpointError."""
    output, rules = Destination(path=f"{scratch}/converted/", force=True), KeyRules(**rules)
    try:
        inspect(str(folder), selected=None, depth=None, stats=False, progress=SILENT)
        convert(str(folder), output, rules, Cast("float32"), SILENT)
    except CheckpointError:
        return False
    return True


def exercise_folder(folder, scratch, rng, count, source=None, **rules):
    """Mutate one of the folder's files at a time. Returns how often that was refused."""
    refused = 0
    for _ in range(count):
        path = rng.choice(sorted(one for one in folder.iterdir() if one.is_file()))
        before = path.read_bytes()
        write_mutated(path, lambda data: mutated(data, rng))
        refused += not convert_folder(source or folder, scratch, **rules)
        path.write_bytes(before)
    return refused
