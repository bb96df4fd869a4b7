"""The errors of remote reading, and trying again after those that may pass."""

import errno
import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

from ckpttool._base.errors import CheckpointError

Result = TypeVar("Result")

TIMEOUT = 20.0  # seconds of silence
TRIES = 8
FIRST_PAUSE = 0.1  # seconds; each is twice the last
_LONGEST_PAUSE = 120  # that a server may ask for
PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)


class Passing(Exception):
    """A failure that may not happen again. `pause` is how long the server asked us to wait."""

    def __init__(self, cause: str, pause: float = 0, tries: int | None = None) -> None:
        super().__init__(cause)
        self.pause, self.tries = pause, tries


def with_retries(name: str, attempt: Callable[[], Result]) -> Result:
    spent, tries = 0.0, 0
    while True:
        start, tries = time.monotonic(), tries + 1
        try:
            return attempt()
        except Passing as failure:
            cause, asked, most = str(failure), failure.pause, failure.tries or TRIES
        spent += min(time.monotonic() - start, TIMEOUT)
        if asked > _LONGEST_PAUSE:
            raise unreachable(name, f"{cause}, and asks to wait {asked:,.0f} s", "try again then")
        if tries >= most or spent >= 2 * TIMEOUT:
            raise unreachable(name, f"{cause} ({tries} tries)")
        # The spread keeps requests that failed together from coming back together.
        time.sleep(max(asked, FIRST_PAUSE * 2 ** (tries - 1) * _SPREAD.uniform(0.75, 1.25)))


_SPREAD = random.Random()  # not the user's own generator


def unreachable(
    name: str, cause: str, hint: str = "check the address and the network, and try again"
) -> CheckpointError:
    return CheckpointError(f"cannot fetch {name}: {cause}", code="unreachable", hint=hint)


def no_access(name: str, cause: str, hint: str) -> CheckpointError:
    return CheckpointError(f"no access to {name}: {cause}", code="no-access", hint=hint)


def not_found(name: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
