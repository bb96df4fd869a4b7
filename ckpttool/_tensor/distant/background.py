"""Work in a thread that nobody has to wait for, as a request may hang."""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from ckpttool._base import interrupts

Result = TypeVar("Result")


class Background(Generic[Result]):
    def __init__(self, function: Callable[[], Result]) -> None:
        self._done = threading.Event()
        self._error: BaseException | None = None
        try:
            threading.Thread(target=self._run, args=(function,), daemon=True).start()
        except RuntimeError:  # Python is exiting, or the process may have no more threads
            self._run(function)

    def _run(self, function: Callable[[], Result]) -> None:
        try:
            self._value = function()
        except BaseException as error:
            self._error = error
        self._done.set()

    def result(self, seconds: float = math.inf) -> Result:
        end = time.monotonic() + seconds
        while not self._done.wait(0.1):
            if interrupts.has_arrived():  # only the main thread gets the signal itself
                raise KeyboardInterrupt
            if time.monotonic() > end:
                raise TimeoutError("timed out")
        if self._error is not None:
            raise self._error
        return self._value
