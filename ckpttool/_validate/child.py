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

from ckpttool._core.errors import CheckpointError
from ckpttool._core.progress import Progress
from ckpttool._validate.launch import GRACE_SECONDS, kill_group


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
    folder = None
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        task, seat, device = pickle.load(orders)
        folder = os.path.dirname(seat.store)
        threading.Thread(target=_lifeline, args=(orders.fileno(), folder), daemon=True).start()
        try:
            reply = "result", task(seat, device, replies)
        except (CheckpointError, OSError) as error:
            reply = "error", _portable(error)
        sys.stderr.flush()
        replies.send(*reply)
        while True:  # leaving now would look like a death, to the parent and to the other workers
            time.sleep(60)
    except (KeyboardInterrupt, EOFError):
        if folder and _orphaned.is_set():
            _vanish(folder)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    except Exception:
        traceback.print_exc()  # a fault of our own
        os._exit(1)


def _portable(error: CheckpointError | OSError) -> CheckpointError:
    """The error without subclass or cargo, which might make the parent import torch."""
    if isinstance(error, OSError):
        return CheckpointError(str(error), code="worker-failed")
    return CheckpointError(error.args[0], code=error.code, hint=error.hint)


_orphaned = threading.Event()


def _lifeline(pipe: int, folder: str) -> None:
    """End this worker when the parent's end of the pipe closes, as it does even on kill -9."""
    os.read(pipe, 1)
    _orphaned.set()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    _vanish(folder)


def _vanish(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    kill_group(os.getpid())
