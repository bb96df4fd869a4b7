"""Files on a web server, and the folders for which it shows an index page."""

import html
import re
from collections.abc import Sequence
from urllib.parse import quote, unquote, urljoin, urlsplit

from ckpttool._base import urls
from ckpttool._base.errors import CheckpointError
from ckpttool._base.limits import MIB
from ckpttool._io.folders.names import LATEST, whole_files
from ckpttool._io.location import Location, OpenFile
from ckpttool._io.remote.http_client import Client
from ckpttool._io.remote.http_file import Address, open_url
from ckpttool._io.remote.remote_file import not_found

_LARGEST_PAGE = 16 * MIB
_LINK = r"""(?i)\shref\s{0,9}=\s{0,9}(?:"([^"<>]{1,2000})"|'([^'<>]{1,2000})')"""
_TITLE = r"(?i)<title>\s*(Index of|Directory listing)"

Page = dict[str, bool]  # for each name, whether it is a folder


class _Site:
    """What the places of one checkpoint share, so that nothing is asked for twice."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.whole: set[str] = set()  # the paths whose pages list every file
        self.found: dict[str, OpenFile | Page | Exception] = {}  # by path


class WebPlace(Location):
    is_distant = True

    def __init__(self, name: str, site: _Site | None = None, is_folder: bool = False) -> None:
        super().__init__(name)
        url = urls.whole(name)
        self._site = site or _Site(Client(name, url))
        self._url = urlsplit(url)._replace(fragment="")
        self._path = self._url.path.rstrip("/")
        self._is_folder = is_folder
        self._is_guessed = False  # whether nothing says that there is such a place

    def open(self) -> OpenFile:
        found = self._look()
        if isinstance(found, Exception):
            raise found
        if isinstance(found, dict):
            raise not_found(self.name)
        return found

    def listing(self) -> list[str] | None:
        above = self._site.found.get(self._path.rpartition("/")[0])
        if isinstance(above, dict) and not above.get(self.basename):
            return None
        found = self._look()
        if not isinstance(found, dict):
            return None
        # Most servers leave names with a dot in front out of their pages.
        is_dcp = any(name.endswith(".distcp") for name in found)
        if is_dcp and ".metadata" not in found and self._has(".metadata"):
            found[".metadata"] = False
        return sorted(found)

    def has_any(self, names: Sequence[str]) -> bool:
        """Whether one of the files is here. A page may not link them all, so each is asked for."""
        listing = self.listing()
        if listing is not None and (self._path in self._site.whole or set(names) & set(listing)):
            return super().has_any(names)
        return not self._is_guessed and any(map(self._has, names))

    def _has(self, name: str) -> bool:
        """Whether the file is here. An HTML reply means no, as some servers answer any name."""
        found = self.child(name)._look()
        if not isinstance(found, OpenFile):
            return False
        return not _is_html(found)

    def _look(self) -> OpenFile | Page | Exception:
        if self._path not in self._site.found:
            url = self._url._replace(path=f"{self._path}/") if self._is_folder else self._url
            found: OpenFile | Page | Exception
            try:
                found, place = open_url(Address(self.name, url.geturl(), self._site.client))
                if urlsplit(place).path.endswith("/") and found.nbytes <= _LARGEST_PAGE:
                    found = self._as_page(found, place)
            except (FileNotFoundError, CheckpointError) as error:
                if getattr(error, "code", "no-access") != "no-access":
                    raise
                found = error  # a bucket denies what it lacks, and a neighbour may be absent
            self._site.found[self._path] = found
        return self._site.found[self._path]

    def _as_page(self, file: OpenFile, url: str) -> OpenFile | Page:
        if not _is_html(file):
            return file
        text = file.read_all().decode(errors="replace")
        if (page := index_page(text, url)) is None:
            return file
        if re.search(_TITLE, text):
            self._site.whole.add(self._path)
        file.close()
        return page

    @property
    def basename(self) -> str:
        return unquote(self._path.rpartition("/")[2])

    def child(self, name: str) -> "WebPlace":
        page = self._site.found.get(self._path)
        is_folder = isinstance(page, dict) and page.get(name, False)
        child = self._at(f"{self._path}/{quote(name, errors='replace')}", is_folder)
        child._is_guessed = not is_folder
        return child

    def parent(self) -> "WebPlace":
        return self._at(self._path.rpartition("/")[0], True)

    def _at(self, path: str, is_folder: bool) -> "WebPlace":
        """Another path on this server. The query is kept, as one signature may cover a folder."""
        return WebPlace(urls.hidden(self._url._replace(path=path).geturl()), self._site, is_folder)


def _is_html(file: OpenFile) -> bool:
    head = bytes(file.read(0, min(file.nbytes, 512)))
    return bool(re.match(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|meta|pre|a )", head))


def index_page(text: str, url: str) -> Page | None:
    """The names that a page lists directly in its own folder; None for any other page."""
    home, names = urlsplit(url), {}
    for links in re.findall(_LINK, text):
        try:
            link = urlsplit(urljoin(url, html.unescape("".join(links))))
        except ValueError:
            continue
        name = unquote(link.path.removeprefix(home.path).removesuffix("/"))
        is_inside = link[:2] == home[:2] and link.path.startswith(home.path)
        if is_inside and name.strip(".") and not re.search(r"[/\\]", name):
            names[name] = link.path.endswith("/")
    is_ours = whole_files(list(names)) or names.keys() & {LATEST, ".metadata"}
    return names if is_ours or re.search(_TITLE, text) else None
