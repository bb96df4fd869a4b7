"""Putting damaged bytes through everything that reads them. The fuzzer shares this."""

import contextlib
import io

from ckpttool import CheckpointError, convert, diff, fix, history, inspect
from ckpttool._base.notes import ignoring_warnings
from tests.oracle import rezip


def exercise(path, scratch, reference):
    """Every operation must end in a result or a CheckpointError."""
    zipped, safe = f"{scratch}/out.pth", f"{scratch}/out.safetensors"
    try:
        str(inspect(path))
    except CheckpointError:
        with contextlib.suppress(CheckpointError), ignoring_warnings():
            str(fix(path, zipped, salvage=True, force=True))
        return
    for operation in (
        lambda: inspect(path, stats=True),
        lambda: fix(path, zipped, force=True),
        lambda: fix(path, safe, like=reference, salvage=True, dry_run=True),
        lambda: fix(path, zipped, like=reference, adapt=True, fold=True, dry_run=True, force=True),
        lambda: fix(path, zipped, keep_container=True, dry_run=True, force=True),
        lambda: diff(path, reference),
        lambda: history([path, reference]),
    ):
        with contextlib.suppress(CheckpointError), ignoring_warnings():
            str(operation())


def replay(recipe, scratch, weights):
    """So must a recipe. What it makes is computed too, unless that is large."""
    output, options = f"{scratch}/out.pth", {"recipe": recipe, "force": True}
    with contextlib.suppress(CheckpointError), ignoring_warnings():
        if fix(weights, output, dry_run=True, **options).output.data_bytes < 1 << 20:
            fix(weights, output, **options)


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
    try:
        inspect(folder)
        with ignoring_warnings():
            convert(folder, f"{scratch}/converted/", dtype="float32", force=True, **rules)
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
