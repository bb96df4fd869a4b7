"""A file on a web server: by ranges, or downloaded whole where the server has none."""

import mmap
import re
from collections.abc import Sequence
from http.client import HTTPResponse
from typing import NamedTuple

from ckpttool._base import urls
from ckpttool._base.limits import MIB
from ckpttool._base.notes import Note
from ckpttool._base.text import byte_size
from ckpttool._io.location import OpenFile
from ckpttool._io.remote import failures
from ckpttool._io.remote.failures import Passing, with_retries
from ckpttool._io.remote.http_client import Client, Reply, answered
from ckpttool._io.remote.remote_file import RemoteFile
from ckpttool._tensor.blocks.scratch import Scratch
from ckpttool._tensor.storage import Bytes, MemoryStorage, Storage

HOW_TO_LOG_IN = "put the login in ~/.netrc or in the URL; a signed link may have expired"
_HEAD = 32 << 10  # which holds all of the usual header
_DENIED, _GONE, _PAST_THE_END = (401, 403, 407, 451), (404, 410), 416


class Address(NamedTuple):
    name: str  # as messages show it
    url: str
    client: Client
    login_hint: str = HOW_TO_LOG_IN


def open_url(address: Address) -> tuple[OpenFile, str]:
    """The file, and the URL that the redirects led to. One request brings its size and head."""

    def attempt() -> tuple[OpenFile, str]:
        with address.client.get(address.name, address.url, (0, _HEAD)) as reply:
            if reply.body.status == _PAST_THE_END:
                return _Downloaded(address.name, MemoryStorage(b"")), reply.url
            _check_status(address, reply)
            if reply.body.status == 200:
                return _downloaded(address.name, reply.body), reply.url
            if (span := _span(reply.body)) and span[0] == 0:
                head = bytearray(min(span[1], _HEAD))
                _fill(memoryview(head), reply.body)
                return _RangedFile(address, reply, span[2], bytes(head)), reply.url
        with address.client.get(address.name, address.url) as reply:  # it did not tell the size
            _check_status(address, reply)
            return _downloaded(address.name, reply.body), reply.url

    return with_retries(address.name, attempt)


def _check_status(address: Address, reply: Reply) -> None:
    body = reply.body
    if body.status in _GONE:
        raise failures.not_found(address.name)
    if body.status in _DENIED and not address.client.is_home(reply.url):
        there = urls.hidden(reply.url)
        hint = "no login follows a redirect to another server; name that address, with its login"
        raise failures.no_access(address.name, f"it leads to {there}, where {answered(body)}", hint)
    if body.status in _DENIED:
        raise failures.no_access(address.name, answered(body), address.login_hint)
    if body.status not in (200, 206):
        raise failures.unreachable(address.name, answered(body), "check the address")


def _span(body: HTTPResponse) -> tuple[int, int, int] | None:
    """The start and the size of what a reply holds, and the size of the file."""
    number = "([0-9]{1,18})"
    found = re.fullmatch(rf"bytes {number}-{number}/{number}", body.getheader("Content-Range", ""))
    if not found:
        return None
    first, last, total = map(int, found.groups())
    return (first, last + 1 - first, total) if first <= last < total else None


def _fill(buffer: memoryview, body: HTTPResponse) -> None:
    while buffer:
        if not (count := body.readinto(buffer)):
            raise Passing("the reply was cut short")
        buffer = buffer[count:]


def _version(body: HTTPResponse) -> str | None:
    """Mirrors of one file may differ in their dates, so a date counts only without an ETag."""
    tag = body.getheader("ETag")
    return tag.removeprefix("W/") if tag else body.getheader("Last-Modified")


class _RangedFile(RemoteFile):
    """A file read by ranges. A reply with another size, ETag or date than the first is an error."""

    def __init__(self, address: Address, first: Reply, nbytes: int, head: bytes) -> None:
        super().__init__(address.name, nbytes, head)
        self._address, self._shortcut = address, first.url
        self._version = _version(first.body)

    def fetch(self, start: int, size: int) -> Bytes:
        # Pages of its own go back to the system at once; each thread's heap would keep them.
        buffer, done = memoryview(mmap.mmap(-1, size) if size >= MIB else bytearray(size)), 0
        while done < size:  # a server may send less than it was asked for
            done += with_retries(self.name, lambda: self._fetch_some(start + done, buffer[done:]))  # noqa: B023
        return buffer

    def _fetch_some(self, start: int, buffer: memoryview) -> int:
        address, url = self._address, self._shortcut
        with address.client.get(self.name, url, (start, len(buffer))) as reply:
            body = reply.body
            if body.status >= 400 and url != address.url:  # a redirect's signature has expired
                self._shortcut = address.url
                raise Passing(answered(body))
            if body.status in (*_GONE, _PAST_THE_END):
                raise self.changed()
            _check_status(address, reply)
            span, version = _span(body), _version(body)
            is_other = version and self._version and version != self._version
            if is_other or (span and span[2] != self.nbytes):
                raise self.changed()
            if not span or span[0] != start:
                raise Passing("the server sent another range than was asked for")
            _fill(buffer[: span[1]], body)
            self._shortcut = reply.url
            return min(span[1], len(buffer))

    def close(self) -> None:
        super().close()
        self._address.client.close()


def _downloaded(name: str, body: HTTPResponse) -> OpenFile:
    data: Storage = MemoryStorage(first := body.read(MIB))
    if more := body.read(MIB):
        data = Scratch(f"keep {name}")
        data.append([first, more])
        data.append(iter(lambda: body.read(MIB), b""))
    if body.length:
        raise Passing("the reply was cut short")
    return _Downloaded(name, data)


class _Downloaded(OpenFile):
    def __init__(self, name: str, data: Storage) -> None:
        super().__init__(name, data.nbytes, name)
        self._data = data

    def read(self, start: int, size: int) -> Bytes:
        return self._data.read(start, size)

    @property
    def notes(self) -> Sequence[Note]:
        if not self.nbytes:
            return ()
        place = "a temporary file" if isinstance(self._data, Scratch) else "memory"
        message = f"the server sends no ranges, so all {byte_size(self.nbytes)} of {self.name}"
        return [Note("downloaded", f"{message} were downloaded to {place}")]
