"""The target for `fix --salvage`."""

from benchmarks.files import COPY
from benchmarks.measuring import Bench, Row, at_most, shell, tool


def salvage(bench: Bench) -> list[Row]:
    bench.need("cut.pth", "salvaged.pth", maker="salvage_inputs.py")
    ours, copy = bench.race(
        tool("fix cut.pth --salvage -o out"), shell("cp salvaged.pth out && sync out")
    )
    return [at_most("`fix --salvage`, 1 GiB of weights", ours, copy, COPY, 1.3, mib=128)]
