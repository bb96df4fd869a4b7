"""Proxies, certificates, and all that HTTP allows a server to answer."""

import base64
import gzip
import logging
import socketserver
import threading
import time

import pytest

import ckpttool
from ckpttool._base import limits
from tests.oracle import assert_identical

PASSWORD = "hunter2hunter2"
DATE = "Tue, 0{} Dec 2026 00:00:00 GMT"


@pytest.fixture
def listener():
    """A port that keeps the first bytes of each caller, and hangs up."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            server.heard.append(self.request.recv(4096))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.address = [], f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def with_headers(change):
    """A `meddle` that lets `change(number, headers)` edit each reply's."""

    def meddle(handler):
        answer = handler.answer

        def edited(status, headers=(), size=0):
            headers = change(handler.number, dict(headers))
            return answer(status, headers, headers.pop("Content-Length", size))

        handler.answer = edited
        handler.serve()
        del handler.answer
        return True

    return meddle


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
@pytest.mark.parametrize("is_encrypted", [False, True])
def test_a_proxy_gets_the_request_and_its_login(
    serve, save, net, fixed, monkeypatch, tmp_path, tls, variable, is_encrypted
):
    save(net.state_dict())
    proxy, server = serve(tls=tls if is_encrypted else None), serve()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    monkeypatch.setenv(variable, proxy.url.replace("//", f"//me:{PASSWORD}@"))
    assert_identical(fixed(f"{server.url}/a.pth"), net.state_dict())
    sent = {name.lower(): value for name, value in proxy.seen[0].headers.items()}
    assert base64.b64decode(sent["proxy-authorization"][6:]).decode() == f"me:{PASSWORD}"
    assert proxy.seen[0].path == f"{server.url}/a.pth" and server.seen == []


@pytest.mark.parametrize("origin", ["http", "https"])
def test_a_proxy_that_wants_a_login(serve, run_cli, monkeypatch, origin):
    proxy, server = serve(), serve()
    proxy.meddle = lambda handler: handler.answer(407)
    monkeypatch.setattr(proxy.RequestHandlerClass, "do_CONNECT", proxy.meddle, raising=False)
    monkeypatch.setenv("all_proxy", proxy.url)
    said = run_cli("inspect", f"{server.url.replace('http', origin)}/a.pth", "--json", expect=2)
    assert said.error == "no-access" and "https_proxy" in said.json["error"]["hint"]


@pytest.mark.parametrize("scheme", ["https", "socks5", "socks5h", "ftp"])
@pytest.mark.parametrize("origin", ["http", "https"])
def test_a_failing_proxy_is_never_bypassed_nor_sent_a_login_as_http(
    serve, listener, run_cli, monkeypatch, scheme, origin
):
    server = serve()
    monkeypatch.setenv("all_proxy", f"{scheme}://me:{PASSWORD}@{listener.address}")
    said = run_cli("inspect", f"{server.url.replace('http', origin)}/a.pth", "--json", expect=2)
    assert said.error in ("unreachable", "missing-driver") and PASSWORD not in said.output
    assert server.seen == [] and b"authorization" not in b"".join(listener.heard).lower()
    assert listener.heard or scheme != "https"


def test_a_redirect_finds_its_own_proxy(serve, save, net, fixed, monkeypatch):
    save(net.state_dict())
    front, store, proxy = serve(), serve(), serve()
    front.meddle = lambda h: h.answer(302, {"Location": f"{store.url}/a.pth"})
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", front.url.removeprefix("http://"))
    assert_identical(fixed(f"{front.url}/a.pth"), net.state_dict())
    assert front.seen and proxy.seen and store.seen == []


def test_certificates_are_checked(serve, save, net, fixed, refusal, tmp_path, monkeypatch, tls):
    url = f"{serve(tls=tls).url}/{save(net.state_dict()).name}"
    assert refusal("inspect", url) == "unreachable"
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    assert_identical(fixed(url), net.state_dict())


def test_no_log_has_the_signature(serve, save, net, caplog):
    save(net.state_dict())
    server = serve()
    server.meddle = lambda h: h.number == 0 and (setattr(h, "close_connection", True) or True)
    with caplog.at_level(logging.DEBUG):
        ckpttool.load(f"{server.url}/a.pth?signature={PASSWORD}")
    assert len(server.seen) > 1 and PASSWORD not in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        lambda number, headers: {k: v for k, v in headers.items() if k != "ETag" or not number},
        lambda number, headers: headers | {"Last-Modified": DATE.format(1 + bool(number))},
        lambda number, headers: headers | ({} if number else {"Last-Modified": DATE.format(1)}),
    ],
)
def test_what_the_first_reply_gave_must_stay(serve, large, refusal, change):
    server = serve(large[0])
    server.meddle = with_headers(change)
    assert refusal("fix", f"{server.url}/a.safetensors") == "input-changed"


def test_a_length_that_is_not_the_ranges_is_refused(serve, large, refusal):
    server = serve(large[0])
    server.meddle = with_headers(lambda n, own: own | ({"Content-Length": 1 << 30} if n else {}))
    assert refusal("fix", f"{server.url}/a.safetensors") == "unreachable"


@pytest.mark.parametrize(("tag", "is_whole"), [({"ETag": 'W/"a"'}, True), ({}, False)])
def test_a_weak_tag_joins_no_ranges_and_a_length_alone_does(serve, large, run_cli, tag, is_whole):
    server = serve(large[0])
    server.meddle = with_headers(lambda _, own: {k: own[k] for k in own if k != "ETag"} | tag)
    said = run_cli("fix", f"{server.url}/a.safetensors", "--json")
    assert ("downloaded" in said.codes) == is_whole
    assert_identical(ckpttool.load("a.fixed.safetensors"), large[1], ordered=False)


def test_a_server_may_stop_sending_ranges(serve, large, fixed):
    server = serve(large[0])
    server.meddle = lambda h: setattr(server, "ranges", h.number == 0)
    assert_identical(fixed(f"{server.url}/zip.pth"), large[1])


def test_early_hints_are_passed_over(serve, large, fixed):
    server = serve(large[0])
    server.meddle = lambda h: not h.wfile.write(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
    assert_identical(fixed(f"{server.url}/zip.pth"), large[1])


def test_a_redirect_may_be_signed_for_one_range(serve, large, fixed):
    front, store, refused = serve(), serve(large[0]), []

    def check(handler):
        if not handler.path.endswith(handler.headers["Range"]):
            return refused.append(handler.path) or handler.answer(403)
        return False

    front.meddle = lambda h: h.answer(
        302, {"Location": f"{store.url}/zip.pth?{h.headers['Range']}"}
    )
    store.meddle = check
    assert_identical(fixed(f"{front.url}/a.pth"), large[1])
    assert len(refused) == 1


def test_a_rate_limit_is_waited_out(serve, save, net, run_cli, monkeypatch):
    save(net.state_dict())
    server, pauses, sleep = serve(), [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    server.meddle = lambda h: h.number == 0 and h.answer(429, {"RateLimit": '"api";r=0;t=280'})
    run_cli("inspect", f"{server.url}/a.pth")
    assert max(pauses) == 280


def test_connections_that_the_server_closed_are_no_failure(serve, large, fixed):
    server = serve(large[0])
    server.meddle = lambda h: h.serve() and (setattr(h, "close_connection", True) or True)
    assert_identical(fixed(f"{server.url}/zip.pth"), large[1])


def test_a_reply_without_a_length_has_a_limit(serve, refusal, monkeypatch):
    def without_end(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            handler.wfile.write(bytes(1 << 16))

    monkeypatch.setattr(limits, "UNSIZED_REPLY_BYTES", 4 << 20)
    server = serve()
    server.meddle = without_end
    assert refusal("inspect", f"{server.url}/a.pth") == "limit"


def test_a_reply_that_is_compressed_unasked(serve, save, net, run_cli, tmp_path):
    (tmp_path / "m").mkdir()
    save(net.state_dict(), "m/pytorch_model.bin")
    (tmp_path / "m/config.json").write_text("{}")

    def compressed(handler):
        if (path := tmp_path / handler.path[1:]).is_file():
            body = gzip.compress(path.read_bytes())
            handler.answer(200, {"Content-Encoding": "gzip"}, len(body))
            return handler.wfile.write(body)
        return False

    server = serve()
    server.meddle = compressed
    run_cli("convert", f"{server.url}/m/", "out/")
    assert (tmp_path / "out/config.json").read_text() == "{}"
