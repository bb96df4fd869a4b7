"""How long a command takes on a small file, beside the first release, which needs tabulate."""

import compileall
import io
import subprocess
import tarfile
from pathlib import Path

from benchmarks.measuring import Bench, Contestant, Row, at_most, tool

FIRST_RELEASE = "08a43a7200c850091680d6f72be9ee3d50744b6f"


def beside_the_release(bench: Bench, line: str, exit_code: int = 0) -> list[Contestant]:
    """One command, in this version and in the first."""
    folder = bench.folder / "released"
    command = ["git", "archive", FIRST_RELEASE, "ckpttool"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    compileall.compile_dir(folder, quiet=1)
    own = tool(line).command  # both go through `env`, so that neither gains by it
    return [Contestant(["env", *more, *own], exit_code) for more in ([], [f"PYTHONPATH={folder}"])]


def against_the_release(bench: Bench) -> list[Row]:
    bench.need("small.pth")
    rows = []
    for line in ("inspect small.pth", "fix small.pth -o out"):
        results = bench.race(*beside_the_release(bench, line), runs=31)
        work = f"`{line.split()[0]}`, 20 small tensors"
        rows.append(at_most(work, *results, "version 0.1.0", 0.8))
    return rows
