"""Timing whole processes side by side."""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

Row = tuple[str, str, str, bool]  # work, measured, target, met

_HERE = Path(__file__).resolve().parent


class Result(NamedTuple):
    seconds: float
    mib: float
    bytes_read: int  # by read calls, from any file


class Contestant(NamedTuple):
    command: list[str]
    exit_code: int = 0
    times_itself: bool = False  # it prints its seconds, so that imports can be left out


def tool(arguments: str, exit_code: int = 0) -> Contestant:
    return Contestant([sys.executable, "-m", "ckpttool", *shlex.split(arguments)], exit_code)


def script(arguments: str, *, times_itself: bool = False) -> Contestant:
    return Contestant(
        [sys.executable, str(_HERE / "rivals.py"), *arguments.split()], 0, times_itself
    )


def shell(line: str) -> Contestant:
    return Contestant(["sh", "-c", line])


class Bench:
    """Contestants run in `folder`, with the inputs in the page cache, and write to `out*`."""

    def __init__(self, folder: Path, runs: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.runs = runs

    def need(self, *names: str, maker: str = "inputs.py") -> None:
        if missing := [name for name in names if not (self.folder / name).exists()]:
            subprocess.run([sys.executable, _HERE / maker, *missing], cwd=self.folder, check=True)

    def race(self, *contestants: Contestant, runs: int | None = None) -> list[Result]:
        """Each one's median time and highest peak, after a round that warms the cache."""
        rounds = [[self._run(c) for c in contestants] for _ in range((runs or self.runs) + 1)][1:]
        return [
            Result(
                statistics.median(r.seconds for r in results),
                max(r.mib for r in results),
                max(r.bytes_read for r in results),
            )
            for results in zip(*rounds, strict=True)
        ]

    def _run(self, contestant: Contestant) -> Result:
        for path in self.folder.glob("out*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        os.sync()
        start = time.perf_counter()
        with subprocess.Popen(
            contestant.command, cwd=self.folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            assert process.stdout is not None
            output = process.stdout.read()
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # its counters stay readable
            seconds = time.perf_counter() - start
            bytes_read = int(Path(f"/proc/{process.pid}/io").read_text().split()[1])
            _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) != contestant.exit_code:
            sys.exit(f"{shlex.join(contestant.command)} ended wrongly:\n{output.decode()}")
        return Result(
            float(output.split()[-1]) if contestant.times_itself else seconds,
            usage.ru_maxrss / 1024,
            bytes_read,
        )


def at_most(work: str, ours: Result, rival: Result, name: str, most: float, mib: int = 0) -> Row:
    ratio = ours.seconds / rival.seconds
    return _row(
        work, ours, rival, f"{ratio:.2f}x the time of {name}", f"<= {most}x", ratio <= most, mib
    )


def faster(work: str, ours: Result, rival: Result, name: str, least: float, mib: int = 0) -> Row:
    ratio = rival.seconds / ours.seconds
    return _row(
        work, ours, rival, f"{ratio:.1f}x faster than {name}", f">= {least}x", ratio >= least, mib
    )


def _row(
    work: str, ours: Result, rival: Result, ratio: str, target: str, met: bool, mib: int
) -> Row:
    found = f"{ratio} ({ours.seconds:.2f} s, {rival.seconds:.2f} s)"
    if not mib:
        return work, found, target, met
    return work, f"{found}; {ours.mib:.0f} MiB", f"{target}; <= {mib} MiB", met and ours.mib <= mib


def foreign_rows(bench: Bench, what: str, name: str, copied: str | None = None) -> list[Row]:
    """`inspect` and `convert` of another framework's file, whose targets are the same for all."""
    looked, converted, copy = bench.race(
        tool(f"inspect {name}"),
        tool(f"convert {name} out.safetensors"),
        shell(f"cp {copied or name} out && sync out"),
    )
    found = f"{looked.seconds:.2f} s; {looked.mib:.0f} MiB"
    is_met = looked.seconds <= 1.5 and looked.mib <= 256
    return [
        (f"`inspect`, {what}", found, "<= 1.5 s; <= 256 MiB", is_met),
        at_most(f"`convert`, {what}", converted, copy, "cp + sync", 1.5, mib=256),
    ]
