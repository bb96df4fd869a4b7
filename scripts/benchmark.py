"""Measure ckpttool beside its rivals: `python scripts/benchmark.py [GROUP...]`.

Whole processes, interleaved, medians, peak RSS; see docs/performance.md. Needs Linux, and up to
70 GB of disk, of which the `scaling` group takes 27. Exits 1 if a target is missed.
"""

import argparse
import compileall
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    best,
    files,
    gguf_files,
    identify,
    keras_files,
    limits,
    onnx_files,
    pipelines,
    ports,
    quantized,
    reach,
    recipes,
    repair,
    salvage,
    startup,
    trainers,
)
from benchmarks.measuring import Bench, Row


def batchnorm(bench: Bench) -> list[Row]:
    from benchmarks.batchnorm import rows  # imports torch

    return rows()


GROUPS = {
    "startup": startup.against_the_release,
    "release": startup.no_slower,
    "fix": files.fix,
    "salvage": salvage.salvage,
    "many": files.many,
    "load": files.load,
    "diff": files.diff,
    "convert": files.convert,
    "zero": trainers.zero,
    "ranks": trainers.ranks,
    "lora": trainers.lora,
    "quantized": quantized.rows,
    "onnx": onnx_files.rows,
    "gguf": gguf_files.rows,
    "keras": keras_files.rows,
    "pipelines": pipelines.lora,
    "meta": trainers.meta,
    "remote": reach.remote,
    "runs": reach.runs,
    "transforms": repair.transforms,
    "folding": repair.folding,
    "advice": repair.advice,
    "recipes": recipes.long_recipes,
    "limits": limits.refusals,
    "scaling": limits.scaling,
    "transposed": limits.transposed,
    "globs": limits.globs,
    "best": lambda bench: best.rows(bench.folder),
    "identify": lambda bench: identify.rows(),
    "ports": lambda bench: ports.rows(),
    "batchnorm": batchnorm,  # last, as a child inherits the peak memory of a parent with torch
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--runs", type=int, default=5, help="of each contestant")
    parser.add_argument("--folder", type=Path, help="where the inputs are made, and then kept")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    # As `pip install` does, whatever PYTHONDONTWRITEBYTECODE says.
    compileall.compile_dir(Path(__file__).resolve().parents[1] / "ckpttool", quiet=1)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench((options.folder or Path(scratch)).resolve(), options.runs)
        for group in (name for name in GROUPS if name in (options.groups or GROUPS)):
            print(f"measuring {group}", file=sys.stderr)
            rows += GROUPS[group](bench)
    table = [(work, found, target, "met" if met else "MISSED") for work, found, target, met in rows]
    for row in [("Work", "Measured", "Target", "Result"), ("---",) * 4, *table]:
        print("|", " | ".join(row), "|")
    return not all(met for *_, met in rows)


if __name__ == "__main__":
    sys.exit(main())
