"""A repository on the Hugging Face Hub, at one commit.

Its own library finds the commit, the files and their cached copies. The rest is read as from any
web server, since that library's file system follows the redirect anew for each range.
"""

import copy
import os
import re
from typing import Any
from urllib.parse import unquote

from ckpttool._base.errors import bad_argument
from ckpttool._io.local import LocalPath
from ckpttool._io.location import OpenFile
from ckpttool._io.remote.drivers import LibraryPlace
from ckpttool._io.remote.http_client import Client
from ckpttool._io.remote.http_file import Address, open_url
from ckpttool._io.remote.remote_file import not_found, unreachable

_ADDRESS = (
    r"hf://(?:(?P<kind>model|dataset|space)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)


class HubPlace(LibraryPlace):
    """A file or a folder on the Hub. Its neighbours share its commit, listings and connections."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        if not (parts := re.fullmatch(_ADDRESS, self._url)):
            hint = "write hf://OWNER/MODEL, or hf://OWNER/MODEL@REVISION/FILE"
            raise bad_argument(f"{name} names no repository", hint)
        try:
            import huggingface_hub
            from huggingface_hub import constants, utils
        except ImportError as error:
            raise self._no_driver(error) from None
        self._hub: Any = huggingface_hub
        self._repository = {"repo_id": parts["repository"], "repo_type": parts["kind"] or "model"}
        self._path = (parts["path"] or "").strip("/")
        self._listings: dict[str, dict[str, bool]] = {}  # for each name, whether it is a folder
        self._is_offline = constants.HF_HUB_OFFLINE
        folder = "--".join([f"{parts['kind'] or 'model'}s", *parts["repository"].split("/")])
        self._cache = os.path.join(constants.HF_HUB_CACHE, folder)
        self._commit = self._commit_of(unquote(parts["revision"] or "main"))
        sent = utils.build_hf_headers().items()  # type: ignore[attr-defined,unused-ignore]
        token = {header: value for header, value in sent if header.lower() == "authorization"}
        self._client = Client(name, constants.ENDPOINT, token)

    def _commit_of(self, revision: str) -> str:
        if not self._is_offline:
            found = self.ask(lambda: self._hub.repo_info(**self._repository, revision=revision))
            return str(found.sha or revision)
        if os.path.isfile(reference := os.path.join(self._cache, "refs", revision)):
            with open(reference, encoding="ascii", errors="replace") as file:
                revision = file.read().strip()
        if not os.path.isdir(os.path.join(self._cache, "snapshots", revision)):
            cause, hint = "it is not in the cache, and HF_HUB_OFFLINE is set", "unset that"
            raise unreachable(self.name, cause, hint)
        return revision

    @property
    def _cached(self) -> LocalPath:
        return LocalPath(os.path.join(self._cache, "snapshots", self._commit)).child(self._path)

    def open(self) -> OpenFile:
        if os.path.isfile(self._cached.name):
            file = self._cached.open()
            file.name = self.name
            return file
        if self._is_offline:
            raise not_found(self.name)
        url = self._hub.hf_hub_url(**self._repository, filename=self._path, revision=self._commit)
        return open_url(Address(self.name, url, self._client, self.login_hint))[0]

    def listing(self) -> list[str] | None:
        if self._is_offline:
            return self._cached.listing()
        return None if (found := self._names()) is None else sorted(found)

    def _names(self) -> dict[str, bool] | None:
        if self._path and not (self.parent()._names() or {}).get(self.basename):
            return None
        if self._path not in self._listings:
            at = {**self._repository, "path_in_repo": self._path or None, "revision": self._commit}
            self._listings[self._path] = {
                entry.path.rpartition("/")[2]: hasattr(entry, "tree_id")
                for entry in self.ask(lambda: list(self._hub.list_repo_tree(**at)), is_quick=False)
            }
        return self._listings[self._path]

    @property
    def basename(self) -> str:
        return self._path.rpartition("/")[2]

    def child(self, name: str) -> "HubPlace":
        return self._at(f"{self._path}/{name}".lstrip("/"), f"{self.name.rstrip('/')}/{name}")

    def parent(self) -> "HubPlace":
        if not self._path:
            return self
        return self._at(self._path.rpartition("/")[0], self.name.rstrip("/").rpartition("/")[0])

    def _at(self, path: str, name: str) -> "HubPlace":
        other = copy.copy(self)
        other._path, other.name = path, name
        return other
