"""How long a command takes on a small file, beside the last release."""

from benchmarks import releases
from benchmarks.measuring import Bench, Contestant, Row, at_most, tool


def beside_the_release(
    bench: Bench, commit: str, line: str, exit_code: int = 0
) -> list[Contestant]:
    """One command, in this version and in an earlier one."""
    folder = releases.unpacked(commit, bench.folder)
    own = tool(line).command  # both go through `env`, so that neither gains by it
    return [Contestant(["env", *more, *own], exit_code) for more in ([], [f"PYTHONPATH={folder}"])]


def against_the_release(bench: Bench) -> list[Row]:
    bench.need("small.pth")
    rows = []
    for line in ("inspect small.pth", "fix small.pth -o out"):
        results = bench.race(*beside_the_release(bench, releases.LAST, line), runs=31)
        work = f"`{line.split()[0]}`, 20 small tensors"
        rows.append(at_most(work, *results, "the last release", 1.25))
    return rows
