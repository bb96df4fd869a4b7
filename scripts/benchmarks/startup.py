"""Commands beside the last release: their start-up on a small file, and their work."""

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


def no_slower(bench: Bench) -> list[Row]:
    bench.need("a.pth", "b.pth", "many.pth", "many-other.pth", "many-renamed.pth")
    bench.need("many-shifted.pth", "qkv.pth", "qkv.toml", "normed.pth")
    rows = []
    for line, exit_code in (
        ("inspect many.pth", 0),
        ("fix many.pth -o out", 0),
        ("diff many.pth many-other.pth", 1),
        ("diff many.pth many-renamed.pth", 1),
        ("diff many.pth --like many-renamed.pth", 1),
        ("diff many.pth --like many-shifted.pth", 1),
        ("diff a.pth b.pth", 1),
        ("history a.pth b.pth", 0),
        ("convert a.pth out.safetensors", 0),
        ("convert a.pth out.safetensors --dtype bfloat16", 0),
        ("average a.pth b.pth -o out", 0),
        ("fix qkv.pth --recipe qkv.toml -o out", 0),
        ("fix normed.pth --fold -o out", 0),
    ):
        results = bench.race(*beside_the_release(bench, releases.LAST, line, exit_code))
        rows.append(at_most(f"`{line}`", *results, "the last release", 1.1))
    return rows
