"""What all remote files share: reading by ranges, their errors, and when to try again."""

import abc
import contextlib
import email.utils
import errno
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words
from ckpttool._io.location import OpenFile
from ckpttool._tensor.distant import Distant, Fetcher
from ckpttool._tensor.storage import Bytes

Result = TypeVar("Result")

TIMEOUT = 20.0  # seconds of silence
TRIES = 8
FIRST_PAUSE = 0.1  # seconds; each is twice the last
_LONGEST_PAUSE = 600  # that a server may ask for; the Hub counts in windows of 300
PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)


class Passing(Exception):
    """A failure beyond urllib3's reach that may not recur: a broken body, or a driver's."""

    def __init__(self, cause: str, pause: float | None = None) -> None:
        super().__init__(cause)
        self.pause = pause or 0  # that the server asked for


def with_retries(name: str, attempt: Callable[[], Result]) -> Result:
    for tries in (1, 2, 3):
        try:
            return attempt()
        except Passing as failure:
            cause, asked = str(failure), failure.pause
        time.sleep(max(asked, FIRST_PAUSE * tries) if tries < 3 else 0)
    raise unreachable(name, f"{cause} ({tries} tries)")


def pause_asked(name: str, status: int | None, headers: Mapping[str, str]) -> float | None:
    """The seconds in `Retry-After`, which may be a date, or else in the Hub's `RateLimit`."""
    text, seconds = headers.get("Retry-After", "").strip(), None
    with contextlib.suppress(ValueError, OverflowError):
        if text.replace(".", "", 1).isdigit():
            seconds = float(text)
        elif text:
            seconds = max(email.utils.parsedate_to_datetime(text).timestamp() - time.time(), 0)
    resets = re.findall(r";\s*t=([0-9]{1,9})", headers.get("RateLimit", ""))
    if seconds is None and status == 429 and resets:
        seconds = min(map(int, resets))
    if seconds and seconds > _LONGEST_PAUSE:
        raise unreachable(name, f"the server asks to wait {seconds:,.0f} s", "try again then")
    return seconds


def unreachable(
    name: str, cause: str, hint: Words = "check the address and the network, and try again"
) -> CheckpointError:
    return CheckpointError(f"cannot fetch {name}: {cause}", code="unreachable", hint=hint)


def no_access(name: str, cause: str, hint: Words) -> CheckpointError:
    return CheckpointError(f"no access to {name}: {cause}", code="no-access", hint=hint)


def proxy_refuses(name: str) -> CheckpointError:
    hint = (
        "put the right login in the proxy's variable, as in https_proxy=http://USER:PASSWORD@HOST"
    )
    return no_access(name, "its proxy asks for a login", hint)


def not_found(name: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)


class RemoteFile(OpenFile, Distant):
    """An open file whose bytes are fetched by ranges."""

    def __init__(self, name: str, nbytes: int, head: bytes = b"") -> None:
        """`head` is the first bytes, where learning the size has brought them along."""
        super().__init__(name, nbytes, name)
        self.fetcher = Fetcher(nbytes, self.fetch, head)

    @abc.abstractmethod
    def fetch(self, start: int, size: int) -> Bytes:
        """Exactly these bytes. Several threads call it at once."""

    def read(self, start: int, size: int) -> Bytes:
        return self.fetcher.read(start, size)

    def close(self) -> None:
        self.fetcher.close()
