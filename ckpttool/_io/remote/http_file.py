"""A file on a web server: by ranges, or downloaded whole where the server has none."""

import mmap
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from urllib3 import BaseHTTPResponse

from ckpttool._base import limits, urls
from ckpttool._base.errors import CheckpointError
from ckpttool._base.limits import MIB
from ckpttool._base.notes import Note
from ckpttool._base.text import byte_size
from ckpttool._io.location import OpenFile
from ckpttool._io.remote.http_client import Client, Reply, answered
from ckpttool._io.remote.remote_file import (
    Passing,
    RemoteFile,
    no_access,
    not_found,
    proxy_refuses,
    unreachable,
    with_retries,
)
from ckpttool._tensor.blocks.scratch import Scratch
from ckpttool._tensor.storage import Bytes, MemoryStorage, Storage

HOW_TO_LOG_IN = "put the login in ~/.netrc or in the URL; a signed link may have expired"
_HEAD = 32 << 10  # which holds all of the usual header
_PIECE = 256 << 10  # read at a time, so that it is copied while in the cache
_DENIED, _GONE, _PAST_THE_END, _PROXY_LOGIN = (401, 403, 451), (404, 410), 416, 407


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
                return _Downloaded(address.name, _all_of(address.name, reply.body)), reply.url
            if (span := _span(reply.body)) and span[0] == 0 and _can_be_joined(reply.body):
                head = reply.body.read(min(span[1], _HEAD))
                return _RangedFile(address, reply, span[2], head), reply.url
        with address.client.get(address.name, address.url) as reply:  # its ranges are of no use
            _check_status(address, reply)
            if reply.body.status != 200:
                raise Passing("the server sent a range that was not asked for")
            return _Downloaded(address.name, _all_of(address.name, reply.body)), reply.url

    return with_retries(address.name, attempt)


def _check_status(address: Address, reply: Reply) -> None:
    body = reply.body
    if body.status in _GONE:
        raise not_found(address.name)
    if body.status == _PROXY_LOGIN:
        raise proxy_refuses(address.name)
    if body.status in _DENIED and not address.client.is_home(reply.url):
        there = urls.hidden(reply.url)
        hint = "no login follows a redirect to another server; name that address, with its login"
        raise no_access(address.name, f"it leads to {there}, where {answered(body)}", hint)
    if body.status in _DENIED:
        raise no_access(address.name, answered(body), address.login_hint)
    if body.status not in (200, 206):
        raise unreachable(address.name, answered(body), "check the address")


def _span(body: BaseHTTPResponse) -> tuple[int, int, int] | None:
    """The start and the size of what a reply holds, and the size of the file, if all agree."""
    number, headers = "([0-9]{1,18})", body.headers
    found = re.fullmatch(rf"(?i)bytes {number}-{number}/{number}", headers.get("Content-Range", ""))
    if not found:
        return None
    first, last, total = map(int, found.groups())
    is_sound = first <= last < total and body.length_remaining in (None, last + 1 - first)
    return (first, last + 1 - first, total) if is_sound else None


def _can_be_joined(body: BaseHTTPResponse) -> bool:
    """Whether ranges can be joined: not if they are compressed, or have only a weak ETag."""
    is_weak = body.headers.get("ETag", "").startswith("W/") and "Last-Modified" not in body.headers
    return not is_weak and not _is_encoded(body)


def _is_encoded(body: BaseHTTPResponse) -> bool:
    return body.headers.get("Content-Encoding", "").lower() in body.CONTENT_DECODERS


def _version(body: BaseHTTPResponse) -> dict[str, str]:
    found = {name: body.headers.get(name) for name in ("ETag", "Last-Modified")}
    return {name: value.removeprefix("W/") for name, value in found.items() if value}


class _RangedFile(RemoteFile):
    """A file read by ranges. Each reply must repeat the size, ETag and date of the first."""

    def __init__(self, address: Address, first: Reply, nbytes: int, head: bytes) -> None:
        super().__init__(address.name, nbytes, head)
        self._address, self._version = address, _version(first.body)
        self._shortcut = first.url  # where the redirects led
        self._is_proven = False  # whether a shortcut has served another range
        self._proving, self._downloading = threading.Lock(), threading.Lock()
        self._whole: Storage | None = None  # once the server has sent all instead of a range

    def fetch(self, start: int, size: int) -> Bytes:
        # Pages of its own go back to the system at once; each thread's heap would keep them.
        buffer, done = memoryview(mmap.mmap(-1, size) if size >= MIB else bytearray(size)), 0
        while done < size:  # a reply may break off, or hold less than was asked for
            done += with_retries(self.name, lambda: self._fetch_some(start + done, buffer[done:]))  # noqa: B023
        return buffer

    def _fetch_some(self, start: int, buffer: memoryview) -> int:
        if self._whole:
            self._whole.read_into(start, buffer)
            return len(buffer)
        client, home = self._address.client, self._address.url
        # A redirect may be signed for one range alone, so just one request finds that out.
        if client.redirects_last and (self._is_proven or self._proving.acquire(blocking=False)):
            if (count := self._fetch_from(self._shortcut, start, buffer)) is not None:
                self._is_proven = True
                return count
            client.redirects_last = self._is_proven  # then the signature has only expired
        return self._fetch_from(home, start, buffer) or 0

    def _fetch_from(self, url: str, start: int, buffer: memoryview) -> int | None:
        """The count of bytes that came. None if `url` is a shortcut, and is refused."""
        address, done = self._address, 0
        try:
            with address.client.get(self.name, url, (start, len(buffer))) as reply:
                if reply.body.status >= 400 and url != address.url:
                    return None
                size = self._checked_size(reply, start)
                self._shortcut = reply.url
                while done < min(size, len(buffer)):
                    if not (count := reply.body.readinto(buffer[done:size][:_PIECE])):
                        raise Passing("the reply was cut short")
                    done += count
        except Passing:
            if not done:
                raise
        return done

    def _checked_size(self, reply: Reply, start: int) -> int:
        """The size of the reply's range. A reply with the whole file is kept, and gives 0."""
        body = reply.body
        if body.status in (*_GONE, _PAST_THE_END):
            raise self.changed()
        _check_status(self._address, reply)
        if not self._version.items() <= _version(body).items():
            raise self.changed()
        if body.status == 200:
            with self._downloading:
                whole = self._whole or _all_of(self.name, body)
                if whole.nbytes != self.nbytes:
                    raise self.changed()
                self._whole = whole
            return 0
        if (span := _span(body)) and span[2] != self.nbytes:
            raise self.changed()
        if not span or span[0] != start or _is_encoded(body):
            raise Passing("the server sent another range than was asked for")
        return span[1]

    def close(self) -> None:
        super().close()
        self._address.client.close()


def _all_of(name: str, body: BaseHTTPResponse) -> Storage:
    """A whole reply: in memory if it is small, and else in a temporary file."""
    length = None if _is_encoded(body) else body.length_remaining

    def too_large(what: str) -> CheckpointError:
        message = f"{name} cannot be read by ranges, and {what}"
        return CheckpointError(message, code="limit", hint="download it first")

    def blocks() -> Iterator[bytes]:
        count = 0
        while block := body.read(MIB, decode_content=True):
            if length is None and (count := count + len(block)) > limits.UNSIZED_REPLY_BYTES:
                most = byte_size(limits.UNSIZED_REPLY_BYTES)
                raise too_large(f"goes on past {most}, with no stated length")
            yield block

    if length and length > MIB and length > shutil.disk_usage(tempfile.gettempdir()).free:
        raise too_large(f"TMPDIR has no room for its {byte_size(length)}")
    pieces = blocks()
    first = next(pieces, b"")
    if not (second := next(pieces, b"")):
        return MemoryStorage(first)
    data = Scratch(f"keep {name}")
    data.append([first, second])
    data.append(pieces)
    return data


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
        message = f"the server sends no reliable ranges, so all {byte_size(self.nbytes)} of"
        return [Note("downloaded", f"{message} {self.name} were downloaded to {place}")]
