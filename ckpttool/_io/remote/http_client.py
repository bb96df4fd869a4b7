"""GET requests, on connections that are kept, with credentials for one origin alone.

fsspec's own HTTP driver reports every failure as a missing file, shows no reply's ETag or
Retry-After, and needs aiohttp, whose import takes longer than all of `inspect`.
"""

import base64
import contextlib
import email.utils
import functools
import http.client
import netrc
import os
import socket
import ssl
import time
import urllib.request
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from ckpttool._base import urls
from ckpttool._base.errors import bad_argument
from ckpttool._base.text import clipped
from ckpttool._io.remote import failures
from ckpttool._io.remote.failures import Passing

Origin = tuple[str, str, int]  # scheme, host, port

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_PORTS = {"http": 80, "https": 443}


class Reply(NamedTuple):
    url: str  # after redirects
    body: http.client.HTTPResponse


class Client:
    def __init__(self, name: str, url: str, headers: Mapping[str, str] | None = None) -> None:
        """`headers`, or else the usual credentials for `url`, go only to its origin."""
        self._idle: dict[Origin, list[http.client.HTTPConnection]] = {}
        try:
            self._home = _origin(url)
        except ValueError:
            raise bad_argument(f"{name} is not a valid URL", "check its host and port") from None
        self._credentials = _basic_credentials(urlsplit(url)) if headers is None else headers

    @contextlib.contextmanager
    def get(self, name: str, url: str, span: tuple[int, int] | None = None) -> Iterator[Reply]:
        """Raises `Passing` for what is worth another try, also while the body is being read."""
        headers = {"User-Agent": "ckpttool", "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span[0]}-{span[0] + span[1] - 1}"
        for _ in range(_MOST_REDIRECTS):
            with _explained(name, url), self._exchange(url, headers) as body:
                if body.status in failures.PASSING_STATUSES:
                    raise Passing(answered(body), _seconds(body.getheader("Retry-After")))
                if body.status not in _REDIRECTS or not body.getheader("Location"):
                    yield Reply(url, body)
                    return
                body.read(64 << 10)
                url = urljoin(url, body.getheader("Location", ""))
        raise failures.unreachable(name, "it redirects without end")

    @contextlib.contextmanager
    def _exchange(self, url: str, headers: dict[str, str]) -> Iterator[http.client.HTTPResponse]:
        origin, parts = _origin(url), urlsplit(url)
        target = (parts.path or "/") + (parts.query and f"?{parts.query}")
        target = quote(target, safe="%/?=&:@!$'()*+,;[]~", errors="surrogateescape")
        headers = {**headers, **(self._credentials if origin == self._home else {})}
        if (proxy := _proxy_for(origin)) and origin[0] == "http":
            target = f"http://{parts.netloc.rpartition('@')[2]}{target}"
            headers.update(_proxy_credentials(proxy))
        idle = self._idle.setdefault(origin, [])
        try:
            connection = idle.pop()
        except IndexError:
            connection = _connection(origin, proxy)
        body = None
        try:
            connection.request("GET", target, headers=headers)
            yield (body := connection.getresponse())
        finally:
            is_kept = self._idle.get(origin) is idle  # unless the client was closed meanwhile
            if is_kept and body and body.isclosed() and not body.length and not body.will_close:
                idle.append(connection)
            else:
                connection.close()
                if body:
                    body.close()

    def is_home(self, url: str) -> bool:
        return _origin(url) == self._home

    def close(self) -> None:
        idle, self._idle = self._idle, {}
        for connection in (one for own in list(idle.values()) for one in own):
            connection.close()

    __del__ = close


def answered(body: http.client.HTTPResponse) -> str:
    """In our words, since the server's may repeat the request."""
    return f"the server answered {body.status} {http.client.responses.get(body.status, '')}".strip()


@contextlib.contextmanager
def _explained(name: str, url: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        hint = "if a private authority signed it, set SSL_CERT_FILE to that one's certificate"
        cause = f"its certificate is not trusted ({error.verify_message})"
        raise failures.unreachable(name, cause, hint) from None
    except (socket.gaierror, ConnectionRefusedError) as error:
        raise Passing(str(error.strerror), tries=3) from None
    except FileNotFoundError:
        raise
    except http.client.IncompleteRead:
        raise Passing("the reply was cut short") from None
    except (http.client.InvalidURL, ValueError):
        raise failures.unreachable(name, "it leads to no valid web address") from None
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise Passing(clipped(urls.scrubbed(cause, url), 120)) from None


def _origin(url: str) -> Origin:
    parts = urlsplit(url)
    if parts.scheme not in _PORTS or not parts.hostname:
        raise ValueError
    return parts.scheme, parts.hostname, parts.port or _PORTS[parts.scheme]


def _connection(origin: Origin, proxy: SplitResult | None) -> http.client.HTTPConnection:
    host, port = (proxy.hostname or "", proxy.port or 80) if proxy else origin[1:]
    if origin[0] == "http":
        return http.client.HTTPConnection(host, port, timeout=failures.TIMEOUT)
    variables = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
    context = _trusting(next(filter(None, map(os.environ.get, variables)), None))
    connection = http.client.HTTPSConnection(host, port, timeout=failures.TIMEOUT, context=context)
    if proxy:
        connection.set_tunnel(origin[1], origin[2], _proxy_credentials(proxy))
    return connection


@functools.cache
def _trusting(bundle: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=bundle if os.path.isfile(bundle or "") else None)
    if not bundle and not context.cert_store_stats()["x509_ca"]:  # python.org's for macOS has none
        with contextlib.suppress(ImportError):
            import certifi

            context.load_verify_locations(certifi.where())
    return context


def _proxy_for(origin: Origin) -> SplitResult | None:
    scheme, host, port = origin
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(f"{host}:{port}"):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _proxy_credentials(proxy: SplitResult) -> dict[str, str]:
    return {"Proxy-Authorization": _basic(*_user_of(proxy))} if proxy.username else {}


def _basic_credentials(url: SplitResult) -> dict[str, str]:
    if url.username or url.password:
        return {"Authorization": _basic(*_user_of(url))}
    with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
        if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(url.hostname or ""):
            return {"Authorization": _basic(entry[0], entry[2] or "")}
    return {}


def _user_of(url: SplitResult) -> tuple[str, str]:
    return unquote(url.username or ""), unquote(url.password or "")


def _basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode(errors="replace")).decode()


def _seconds(retry_after: str | None) -> float:
    """It is a number of seconds, or a date."""
    text = (retry_after or "").strip()
    try:
        if text.replace(".", "", 1).isdigit():
            return float(text)
        return max(email.utils.parsedate_to_datetime(text).timestamp() - time.time(), 0)
    except (ValueError, TypeError, OverflowError):
        return 0
