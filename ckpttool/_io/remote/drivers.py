"""Buckets, and whatever else an fsspec driver opens."""

import copy
import errno
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from ckpttool._base import urls
from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.text import clipped
from ckpttool._io.location import Location, OpenFile
from ckpttool._io.remote.remote_file import (
    PASSING_STATUSES,
    TIMEOUT,
    Passing,
    RemoteFile,
    no_access,
    not_found,
    pause_asked,
    unreachable,
    with_retries,
)
from ckpttool._tensor.distant import Pending
from ckpttool._tensor.storage import Bytes

Result = TypeVar("Result")

_PACKAGES = {
    "s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs",
    "hf": "'ckpttool[remote]'",
}  # fmt: skip
_LOGINS = {
    "s3fs": "give credentials as for the aws command: AWS_PROFILE, AWS_ACCESS_KEY_ID or ~/.aws",
    "gcsfs": "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS",
    _PACKAGES["hf"]: "check the name; for a private or gated model run `hf auth login` or set "
    "HF_TOKEN, and accept its terms on its page",
}
# The names that drivers give to what changes when a file does.
_STAMPS = (
    "size",
    "ETag",
    "etag",
    "generation",
    "mtime",
    "LastModified",
    "last_modified",
    "created",
)


class LibraryPlace(Location):
    """A place that another library reaches, whose failures become ours."""

    is_distant = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._url = urls.whole(name)
        self._scheme = name.partition("://")[0].rpartition("::")[2]

    def _no_driver(self, error: Exception) -> CheckpointError:
        package = _PACKAGES.get(self._scheme)
        hint = f"pip install {package}" if package else clipped(str(error), 200)
        if isinstance(error, ValueError) and not package:
            hint = "check what stands before ://, or install the package that adds it to fsspec"
        message = f"cannot open {self.name}: the package that reads it is not installed"
        return CheckpointError(message, code="missing-driver", hint=hint)

    def ask(self, call: Callable[[], Result], *, is_quick: bool = True) -> Result:
        """Call the driver. Not all have a time limit, so a question that `is_quick` gets ours."""

        def attempt() -> Result:
            try:
                return Pending(call).start().result(2 * TIMEOUT) if is_quick else call()
            except Exception as error:
                raise self._explained(error) from None

        return with_retries(self.name, attempt)

    @property
    def login_hint(self) -> str:
        return _LOGINS.get(_PACKAGES.get(self._scheme, ""), "log in as its fsspec driver expects")

    def _explained(self, error: Exception) -> Exception:
        """Our error for a driver's. Each has its own classes, and often wraps the real cause."""
        causes = list(_causes(error))
        names = " ".join(kind.__name__ for cause in causes for kind in type(cause).__mro__)
        status = next(filter(None, map(_status_of, causes)), None)
        words = clipped(urls.scrubbed(" ".join(str(error).split()), self._url), 200)
        words = words or type(error).__name__
        if isinstance(error, ImportError):
            return self._no_driver(error)
        # gcsfs gives a 403 neither a class nor a status.
        is_denied = status in (401, 403) or (type(error) is OSError and words[:9] == "Forbidden")
        if is_denied or any(word in names for word in ("Permission", "Credential")):
            return no_access(self.name, words, self.login_hint)
        if status == 404 or isinstance(error, FileNotFoundError | NotADirectoryError | KeyError):
            return not_found(self.name)
        is_busy = status in PASSING_STATUSES or getattr(error, "errno", 0) == errno.EBUSY
        if is_busy or any(word in names for word in ("Timeout", "Connect", "Payload")):
            replies = (getattr(cause, "response", None) for cause in causes)
            headers: Any = next(filter(None, (getattr(one, "headers", 0) for one in replies)), {})
            return Passing(words, pause_asked(self.name, status, headers))
        if isinstance(error, ValueError | NotImplementedError) or "Validation" in names:
            return bad_argument(f"cannot open {self.name}: {words}", "check the address")
        return unreachable(self.name, words)


class DriverPlace(LibraryPlace):
    """A place that fsspec opens.

    Its neighbours share its file system, so a name from a listing is never parsed as a URL.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._listings: dict[str, dict[str, bool] | None] = {}  # shared with its neighbours
        self._connect()
        try:
            self._info: dict[str, Any] | None = self._stat()
        except CheckpointError as error:
            if error.code != "no-access" or _PACKAGES.get(self._scheme) != "s3fs":
                raise
            self._connect(anon=True)  # a public bucket needs no credentials
            try:
                self._info = self._stat()
            except CheckpointError:
                raise error from None

    def _connect(self, **options: Any) -> None:
        try:
            import fsspec

            fsspec.get_filesystem_class(self._scheme)
        except (ImportError, ValueError) as error:
            raise self._no_driver(error) from None

        def connect() -> Any:
            # A file system that fsspec has kept would answer from its old listings.
            return fsspec.core.url_to_fs(self._url, skip_instance_cache=True, **options)

        self._system, path = self.ask(connect)
        self._path: str = path.rstrip("/")

    def _stat(self) -> dict[str, Any]:
        def stat() -> Any:
            self._system.invalidate_cache(self._path)
            return self._system.info(self._path)

        return dict(self.ask(stat))

    def stamp(self, *, anew: bool) -> tuple[Hashable, ...]:
        """What changes when the file does, starting with its size. `anew` asks the server again."""
        info = self._info = self._stat() if anew or not self._info else self._info
        return tuple(info.get(name) for name in _STAMPS)

    def read(self, start: int, size: int) -> bytes:
        system, path = self._system, self._path
        call = functools.partial(system.cat_file, path, start=start, end=start + size)
        return bytes(self.ask(call, is_quick=False))

    def open(self) -> OpenFile:
        return _DriverFile(self)

    def listing(self) -> list[str] | None:
        if self._path not in self._listings:
            above = self._listings.get(self._path.rpartition("/")[0])
            is_file = self._info["type"] != "directory" if self._info else False
            if is_file or (above and not above.get(self.basename)):
                return None
            self._listings[self._path] = self._list()
        found = self._listings[self._path]
        return None if found is None else sorted(found)

    def _list(self) -> dict[str, bool] | None:
        """For each name, whether it is a folder."""
        try:
            entries = self.ask(lambda: self._system.ls(self._path, detail=True))
        except FileNotFoundError:
            return None
        except CheckpointError as error:
            if error.code != "no-access" or self._info:  # the user's own folder must be listed
                raise
            return None
        # A file lists itself, and so may the object that marks a folder.
        inside = [one for one in entries if one["name"].strip("/") != self._path.strip("/")]
        names = {one["name"].rstrip("/").rpartition("/")[2]: one["type"] for one in inside}
        found = {name: kind == "directory" for name, kind in names.items() if name.strip(".")}
        return found if found or self._info else None

    @property
    def basename(self) -> str:
        return self._path.rpartition("/")[2]

    def child(self, name: str) -> "DriverPlace":
        return self._at(f"{self._path}/{name}", lambda own: f"{own}/{name}")

    def parent(self) -> "DriverPlace":
        return self._at(self._path.rpartition("/")[0], lambda own: own.rpartition("/")[0])

    def _at(self, path: str, renamed: Callable[[str], str]) -> "DriverPlace":
        other = copy.copy(self)
        start, _, rest = self._url.partition("://")
        own, chained, outer = rest.partition("::")
        other._url = f"{start}://{renamed(own.rstrip('/'))}{chained}{outer}"
        other.name, other._path, other._info = urls.hidden(other._url), path, None
        return other


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__


def _status_of(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]
    found = getattr(response, "status_code", None), *map(vars(error).get, ("status", "code"))
    return next((status for status in found if isinstance(status, int)), None)


class _DriverFile(RemoteFile):
    """A file read through fsspec. Reads show no version, so `verify` asks whether it changed."""

    def __init__(self, place: DriverPlace) -> None:
        self._place, self._stamp = place, place.stamp(anew=False)
        self._is_checked = True
        if not isinstance(size := self._stamp[0], int):
            raise unreachable(place.name, "its size is unknown", "download it first")
        super().__init__(place.name, size)

    def fetch(self, start: int, size: int) -> Bytes:
        try:
            data = self._place.read(start, size)
        except FileNotFoundError:
            raise self.changed() from None
        except CheckpointError as error:
            if error.code != "no-access" and self._has_changed():
                raise self.changed() from None
            raise
        self._is_checked = False
        if len(data) != size:
            raise self.changed()
        return data

    def _has_changed(self) -> bool:
        try:
            return self._place.stamp(anew=True) != self._stamp
        except FileNotFoundError:
            return True

    def verify(self) -> None:
        if self._is_checked or self.fetcher.schedules:  # a schedule verifies as it ends
            return
        self._is_checked = True
        if self._has_changed():
            self._is_checked = False
            raise self.changed()
