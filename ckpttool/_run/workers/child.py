"""The worker's end of `launch`: one order arrives on stdin, and replies leave on stdout."""

import contextlib
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from typing import IO, Any

from ckpttool._base.errors import CheckpointError, restated
from ckpttool._base.progress import Progress
from ckpttool._run.workers.launch import GRACE_SECONDS, signal_group


class _Replies(Progress):
    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe

    def send(self, kind: str, content: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # the lifeline deals with a dead parent
            self._pipe.write(pickle.dumps((kind, content)))
            self._pipe.flush()

    def start(self, label: str, total: int | None, unit: str = "B") -> None:
        self.send("start", (label, total, unit))

    def advance(self, amount: int) -> None:
        self.send("advance", amount)


def main() -> None:
    # The pipes move out of reach of the user's code, whose prints then go to stderr.
    orders, replies = os.fdopen(os.dup(0), "rb"), _Replies(os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    del sys.argv[1:]
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        task, member, device = pickle.load(orders)
    except (EOFError, pickle.UnpicklingError):  # the parent is gone already
        return
    released = threading.Event()
    lifeline = orders.fileno(), os.path.dirname(member.store), released
    threading.Thread(target=_follow_parent, args=lifeline, daemon=True).start()
    try:
        replies.send("result", task(member, device, replies))
    except KeyboardInterrupt:  # a SIGTERM during `cleaning_up`
        signal_group(os.getpid(), kill=False)
    except Exception as error:
        replies.send("error", _portable(error))
    released.wait()  # leaving now would look like a death, to the parent and to the other workers


def _portable(error: Exception) -> CheckpointError:
    """The error without subclass or cargo, which might make the parent import torch."""
    if isinstance(error, CheckpointError):
        return restated(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"
    return CheckpointError(f"a worker failed: {cause}", code="worker-failed")


def _follow_parent(pipe: int, folder: str, released: threading.Event) -> None:
    """A byte lets this worker exit. The pipe's end, which even kill -9 brings, makes it."""
    with contextlib.suppress(OSError):
        while os.read(pipe, 1):
            released.set()
    shutil.rmtree(folder, ignore_errors=True)
    if signal.getsignal(signal.SIGTERM) is signal.default_int_handler:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
    signal_group(os.getpid(), kill=True)
