"""The targets for remote files and for whole runs. The former need curl."""

import shlex
import sys
from pathlib import Path

from benchmarks.measuring import Bench, Row, faster, script, shell, tool

DELAY = 0.03  # seconds, added to each request


def remote(bench: Bench) -> list[Row]:
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from tests.remote.server import Server

    bench.need("a.pth", "a.safetensors")
    rows = []
    for name in ("a.pth", "a.safetensors"):
        with Server(bench.folder, delay=DELAY) as server:
            url = f"{server.url}/{name}"
            bench.race(tool(f"inspect {url}"), runs=1)  # which is two runs
            count, kib = len(server.seen) // 2, server.sent / 2048
            found, target = f"{count} requests, {kib:.0f} KiB", "<= 10, <= 1 MiB"
            rows.append((f"`inspect`, remote {name}", found, target, count <= 10 and kib <= 1024))
            curl = shell(f"curl --silent --fail -o out {url} && sync out")
            ours, rival = bench.race(tool(f"fix {url} -o out"), curl)
        found = (
            f"{ours.seconds / rival.seconds:.2f}x the time of curl + sync "
            f"({ours.seconds:.2f} s, {rival.seconds:.2f} s); {ours.mib:.0f} MiB"
        )
        is_met = ours.seconds <= 1.3 * rival.seconds + 1 and ours.mib <= 256
        rows.append((f"`fix`, remote {name}", found, "<= 1.3x + 1 s; <= 256 MiB", is_met))
    return rows


def runs(bench: Bench) -> list[Row]:
    bench.need("small-run", "run")
    small, large = (
        " ".join(sorted(f"{name}/{path.name}" for path in (bench.folder / name).iterdir()))
        for name in ("small-run", "run")
    )
    one = shlex.join(tool("fix").command)
    loop = f'mkdir out && for f in {small}; do {one} "$f" -o "out/${{f##*/}}" || exit; done'
    many = bench.race(tool(f"fix {small} --output-dir out"), shell(loop))
    history = bench.race(tool(f"history {large}"), script(f"history {large}"))
    return [
        faster("`fix`, 50 small files", *many, "a shell loop", 5),
        faster("`history`, 10 files of 256 MiB", *history, "the script", 3, mib=128),
    ]
