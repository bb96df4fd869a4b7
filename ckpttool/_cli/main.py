"""The entry point. It alone changes the process: signals, streams, limits and the collector."""

import gc
import io
import os
import sys

from ckpttool._base import interrupts

_FRAMES = 5000  # the deepest nesting that a file may have takes several frames for each level


def main() -> None:
    interrupts.take_over()  # before the imports, which are most of a short run
    _mend_streams()
    sys.setrecursionlimit(max(_FRAMES, sys.getrecursionlimit()))
    if sys.argv[1:2] not in (["validate"], ["best"]):  # a file's many records are no garbage
        gc.disable()
    if not any(word.startswith("--model") for word in sys.argv):  # so none of the user's code runs
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads would fight with ours

    from ckpttool._cli.commands import run

    code = run(sys.argv[1:], owns_process=True)
    interrupts.only_exit_is_left(code)
    gc.freeze()  # spares the interpreter a last walk over the records
    sys.exit(code)


def _mend_streams() -> None:
    """Put the null device where a stream is closed, or the next file to be opened would be it."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # takes the lowest number
        if getattr(sys, name) is None:
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # non-ASCII keys, in an ASCII locale
            stream.reconfigure(errors="backslashreplace")
