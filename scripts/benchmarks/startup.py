"""How long a command takes on a small file, beside the first release."""

import compileall
import io
import subprocess
import tarfile
from pathlib import Path

from benchmarks.measuring import Bench, Contestant, Row, at_most, tool

FIRST_RELEASE = "08a43a7200c850091680d6f72be9ee3d50744b6f"


def against_the_release(bench: Bench) -> list[Row]:
    bench.need("small.pth")
    folder = bench.folder / "released"
    command = ["git", "archive", FIRST_RELEASE, "ckpttool"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    compileall.compile_dir(folder, quiet=1)
    rows = []
    for line in ("inspect small.pth", "fix small.pth -o out"):
        # Both go through `env`, so that neither gains by it.
        ours = Contestant(["env", *tool(line).command])
        released = Contestant(["env", f"PYTHONPATH={folder}", *tool(line).command])
        results = bench.race(ours, released, runs=31)
        work = f"`{line.split()[0]}`, 20 small tensors"
        rows.append(at_most(work, *results, "version 0.1.0", 0.8))
    return rows
