"""GET requests through urllib3, with credentials for one origin alone.

fsspec's own HTTP driver reports every failure as a missing file, and shows no reply's ETag.
"""

import contextlib
import contextvars
import functools
import http.client
import importlib.util
import logging
import netrc
import os
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import SplitResult, unquote, urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from ckpttool._base import urls
from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.text import clipped
from ckpttool._io.remote.remote_file import (
    FIRST_PAUSE,
    PASSING_STATUSES,
    TIMEOUT,
    TRIES,
    Passing,
    pause_asked,
    proxy_refuses,
    unreachable,
)

_MOST_REDIRECTS = 10
_KEPT_CONNECTIONS = 16
_PORTS = {"http": 80, "https": 443}
_SOCKS = ("socks4", "socks4a", "socks5", "socks5h")

# urllib3 logs each URL with its query, which may be a signature. So it logs none of ours.
_asking_for = contextvars.ContextVar("asking_for", default="")
for _part in ("connection", "connectionpool", "poolmanager", "util.retry"):
    logging.getLogger(f"urllib3.{_part}").addFilter(lambda _: not _asking_for.get())


class Reply(NamedTuple):
    url: str  # after redirects
    body: BaseHTTPResponse


class Client:
    def __init__(self, name: str, url: str, headers: Mapping[str, str] | None = None) -> None:
        """`headers`, or else the usual credentials for `url`, go only to its origin."""
        self._managers: dict[tuple[str | None, bool], urllib3.PoolManager] = {}
        self.redirects_last = True  # whether where one leads serves other ranges too
        try:
            self._home = _origin(url)
        except ValueError:
            raise bad_argument(f"{name} is not a valid URL", "check its host and port") from None
        self._credentials = _basic_credentials(urlsplit(url)) if headers is None else headers

    @contextlib.contextmanager
    def get(self, name: str, url: str, span: tuple[int, int] | None = None) -> Iterator[Reply]:
        """GET a URL or a (start, size) `span` of it. Raises `Passing` if the body breaks off.

        urllib3 would keep a redirect on the first proxy, so each step is a request of its own.
        """
        headers = {"User-Agent": "ckpttool", "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span[0]}-{span[0] + span[1] - 1}"
        for _ in range(_MOST_REDIRECTS):
            with _explained(name, url), self._request(url, headers) as body:
                if not (location := body.get_redirect_location()):
                    yield Reply(url, body)
                    return
                body.read(64 << 10)
                url = urljoin(url, location)
        raise unreachable(name, "it redirects without end")

    def _request(self, url: str, headers: Mapping[str, str]) -> BaseHTTPResponse:
        if (route := (_proxy_for(url), _origin(url)[0] == "https")) not in self._managers:
            self._managers[route] = _manager(*route)
        retries = _Retry(
            TRIES - 1, connect=2, read=2, other=2, backoff_factor=FIRST_PAUSE,
            status_forcelist=PASSING_STATUSES, raise_on_status=False,
        )  # fmt: skip
        return self._managers[route].urlopen(
            "GET",
            _without_login(urlsplit(url)),
            redirect=False,
            headers={**headers, **(self._credentials if self.is_home(url) else {})},
            retries=retries,
            timeout=TIMEOUT,
            preload_content=False,
            decode_content=False,
        )

    def is_home(self, url: str) -> bool:
        return _origin(url) == self._home

    def close(self) -> None:
        for manager in list(self._managers.values()):
            manager.clear()


class _Retry(urllib3.Retry):
    def get_retry_after(self, response: BaseHTTPResponse) -> float | None:
        return pause_asked(_asking_for.get(), response.status, response.headers)


class _Response(http.client.HTTPResponse):
    def begin(self) -> None:
        """Pass over interim replies, such as `103 Early Hints`. Python knows only 100."""
        super().begin()
        while 101 < self.status < 200:
            self.headers = None  # type: ignore[assignment]
            super().begin()


def answered(body: BaseHTTPResponse) -> str:
    """The status in standard words, since the server's own may repeat a secret of the request."""
    return f"the server answered {body.status} {http.client.responses.get(body.status, '')}".strip()


@contextlib.contextmanager
def _explained(name: str, url: str) -> Iterator[None]:
    before = _asking_for.set(name)
    try:
        yield
    except exceptions.MaxRetryError as error:
        raise _gave_up(name, url, error.reason) from None
    except ValueError:
        raise unreachable(name, "it leads to no valid web address") from None
    except exceptions.HTTPError:
        raise Passing("the reply was cut short") from None
    finally:
        _asking_for.reset(before)


def _gave_up(name: str, url: str, reason: BaseException | None) -> CheckpointError:
    where = "its proxy fails: " * isinstance(reason, exceptions.ProxyError)
    while reason and not isinstance(reason, OSError):  # urllib3 wraps the system's own error
        inner = (one for one in (*reason.args, reason.__cause__) if isinstance(one, Exception))
        if not (deeper := next(inner, None)):
            break
        reason = deeper
    if isinstance(reason, ssl.SSLCertVerificationError):
        hint = "if a private authority signed it, set SSL_CERT_FILE to that one's certificate"
        cause = f"{where}its certificate is not trusted ({reason.verify_message})"
        return unreachable(name, cause, hint)
    cause = getattr(reason, "strerror", None) or str(reason)
    if cause.startswith("Tunnel connection failed: 407"):
        return proxy_refuses(name)
    return unreachable(name, where + clipped(urls.scrubbed(cause, url), 120))


def _origin(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    if parts.scheme not in _PORTS or not parts.hostname:
        raise ValueError
    return parts.scheme, parts.hostname, parts.port or _PORTS[parts.scheme]


def _proxy_for(url: str) -> str | None:
    (scheme, host, port), proxies = _origin(url), urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(f"{host}:{port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _manager(proxy: str | None, is_encrypted: bool) -> urllib3.PoolManager:
    variables = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
    bundle = next(filter(None, map(os.environ.get, variables)), None)
    trust = _trusting(bundle) if is_encrypted or (proxy or "").startswith("https") else None
    options: dict[str, Any] = {"maxsize": _KEPT_CONNECTIONS, "ssl_context": trust}
    try:
        manager = _proxy_manager(proxy, options) if proxy else urllib3.PoolManager(**options)
    except ValueError:  # whose words would have the password
        hint = "write it as http://, https:// or socks5://, then USER:PASSWORD@HOST:PORT"
        raise unreachable(_asking_for.get(), "its proxy is no valid one", hint) from None
    pools = manager.pool_classes_by_scheme.items()
    manager.pool_classes_by_scheme = {scheme: _with_our_response(pool) for scheme, pool in pools}
    return manager


def _proxy_manager(proxy: str, options: Mapping[str, Any]) -> urllib3.PoolManager:
    parts = urlsplit(proxy)
    address, (user, password) = _without_login(parts), _login_of(parts)
    if not parts.hostname or parts.port == 0:
        raise ValueError
    if parts.scheme not in _SOCKS:
        login = urllib3.make_headers(proxy_basic_auth=_as_latin(user, password) if user else None)
        return urllib3.ProxyManager(
            address, proxy_headers=login, proxy_ssl_context=options["ssl_context"], **options
        )
    if not importlib.util.find_spec("socks"):
        message = f"cannot fetch {_asking_for.get()}: its proxy speaks SOCKS, which needs a package"
        raise CheckpointError(message, code="missing-driver", hint="pip install PySocks")
    from urllib3.contrib.socks import SOCKSProxyManager

    return SOCKSProxyManager(address, user or None, password or None, **options)


@functools.cache
def _with_our_response(pool: Any) -> Any:
    connection = type("Connection", (pool.ConnectionCls,), {"response_class": _Response})
    return type(pool.__name__, (pool,), {"ConnectionCls": connection})


@functools.cache
def _trusting(bundle: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=bundle if os.path.isfile(bundle or "") else None)
    if not bundle and not context.cert_store_stats()["x509_ca"]:  # python.org's for macOS has none
        with contextlib.suppress(ImportError):
            import certifi

            context.load_verify_locations(certifi.where())
    return context


def _basic_credentials(url: SplitResult) -> dict[str, str]:
    if url.username or url.password:
        return urllib3.make_headers(basic_auth=_as_latin(*_login_of(url)))
    with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
        if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(url.hostname or ""):
            return urllib3.make_headers(basic_auth=_as_latin(entry[0], entry[2] or ""))
    return {}


def _login_of(url: SplitResult) -> tuple[str, str]:
    return unquote(url.username or ""), unquote(url.password or "")


def _without_login(url: SplitResult) -> str:
    return url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()


def _as_latin(user: str, password: str) -> str:
    """urllib3 encodes a login as Latin-1, and servers expect UTF-8."""
    return f"{user}:{password}".encode(errors="replace").decode("latin-1")
