"""Servers that fail, change their files or deny access; and secrets that stay secret."""

import base64
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest

import ckpttool
from ckpttool._base import urls
from ckpttool._io.remote import http_client, remote_file
from tests.oracle import assert_identical

SECRET = "hunter2hunter2"


@pytest.mark.parametrize("fault", [429, 500, 503, "cut", "hang up"])
def test_passing_failures_are_tried_again(serve, large, fixed, fault):
    server, failed = serve(large[0]), set()

    def once_for_each_range(handler):
        if (end := handler.headers["Range"].partition("-")[2]) in failed:
            return False
        failed.add(end)
        handler.close_connection = True
        return fault == "hang up" or (
            handler.serve(0.5) if fault == "cut" else handler.answer(fault)
        )

    server.meddle = once_for_each_range
    assert_identical(fixed(f"{server.url}/zip.pth"), large[1])
    assert len(server.seen) >= 2 * len(failed) - 1 > 6
    assert fault != "cut" or server.sent < 1.6 * (25 << 20)  # a broken reply is resumed


def test_retry_after_is_honoured(serve, save, net, run_cli, refusal, monkeypatch):
    save(net.state_dict())
    server, pauses = serve(), []
    real = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: pauses.append(seconds) or real(0))
    server.meddle = lambda h: h.number == 0 and h.answer(429, {"Retry-After": "7"})
    run_cli("inspect", f"{server.url}/a.pth")
    assert max(pauses) == 7
    server.meddle = lambda h: h.answer(503, {"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"})
    assert refusal("inspect", f"{server.url}/a.pth") == "unreachable" and max(pauses) == 7


def test_a_server_that_sends_less_than_was_asked(serve, large, fixed):
    url = serve(large[0], most_bytes=1_000_003).url
    assert_identical(fixed(f"{url}/zip.pth"), large[1])


def test_without_ranges_it_is_downloaded_once(serve, large, run_cli):
    server = serve(large[0], ranges=False)
    assert "downloaded" in run_cli("fix", f"{server.url}/zip.pth", "--json").codes
    assert len(server.seen) == 1
    server.meddle = lambda h: h.serve(0.5)
    assert run_cli("inspect", f"{server.url}/zip.pth", "--json", expect=2).error == "unreachable"


@pytest.mark.parametrize(
    ("status", "code"),
    [(404, "not-found"), (401, "no-access"), (403, "no-access"), (400, "unreachable"),
     (503, "unreachable"), (302, "unreachable")],
)  # fmt: skip
def test_failures_are_told_apart_and_keep_the_secret(serve, run_cli, status, code):
    server = serve()
    server.meddle = lambda h: h.answer(status, {"Location": h.path})
    url = server.url.replace("//", f"//me:{SECRET}@") + f"/a.pth?token={SECRET}"
    as_json = run_cli("inspect", url, "--json", expect=2)
    assert as_json.error == code and SECRET not in as_json.output
    assert SECRET not in run_cli("inspect", url, expect=2).output
    with pytest.raises((FileNotFoundError, ckpttool.CheckpointError)) as caught:
        ckpttool.load(url)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_what_is_no_checkpoint(serve, refusal, tmp_path):
    (tmp_path / "login").write_text("<!DOCTYPE html><a href='about/'>Sign in</a>")
    (tmp_path / "nothing").touch()
    server = serve()
    assert (
        refusal("inspect", f"{server.url}/login")
        == refusal("inspect", f"{server.url}/login/")
        == "web-page"
    )
    assert refusal("inspect", f"{server.url}/nothing") == "empty"
    assert refusal("inspect", "nosuchscheme://a/b.pth") == "missing-driver"
    assert (
        refusal("inspect", "http://127.0.0.1:port/a") == refusal("inspect", "http:///a") == "usage"
    )


def test_silence_times_out_and_a_closed_port_is_named(refusal, monkeypatch):
    monkeypatch.setattr(http_client, "TIMEOUT", 0.1)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}/a.pth"
        assert refusal("inspect", url) == "unreachable"
        port.listen()
        assert refusal("inspect", url) == "unreachable"


@pytest.mark.parametrize("change", [os.utime, os.remove, lambda path: os.truncate(path, 100)])
def test_a_file_that_changes_meanwhile(serve, large, refusal, tmp_path, change):
    path = shutil.copy(large[0] / "a.safetensors", tmp_path)
    server = serve()
    server.meddle = lambda h: h.number == 1 and change(path)
    assert refusal("fix", f"{server.url}/a.safetensors", "-o", "out.pth") == "input-changed"
    assert not list(tmp_path.glob("*out*"))


def test_no_report_shows_a_secret(serve, save, net, run_cli):
    save(net.state_dict())
    url = f"{serve().url}/a.pth?X-Amz-Signature={SECRET}"
    for command in (
        ["inspect", url], ["fix", url, "--force"], ["diff", url, f"{url}2"], ["history", url],
        ["diff", "a.pth", f"--like={url}", "--save-recipe", "r.toml"], ["inspect", "a.pth", url],
        ["fix", url, "--output-dir", "all", "--force"], ["fix", "a.pth", "--lora", url],
        ["validate", url, "--model", "tests.models:Net", "--device", "cpu"],
    ):  # fmt: skip
        for more in ([], ["--json"]):
            assert SECRET not in run_cli(*command, *more, expect=None).output
    assert SECRET not in str(ckpttool.diff(url, "a.pth")) + str(ckpttool.diff(Path(url), "a.pth"))
    for flags in (["--model", f"hf:{url}"], ["a.pth", "--recipe", url]):
        assert SECRET not in run_cli("diff", "a.pth", *flags, expect=2).output
    pasted = url.partition("?")[0] + "x?..."
    assert run_cli("inspect", pasted, "--json", expect=2).error == "usage"


def test_workers_get_the_whole_url(serve, save, net, run_process):
    save(net.state_dict())
    server = serve()
    server.meddle = lambda h: SECRET not in h.path and h.answer(403)
    flags = "--model", "tests.models:Net", "--input-shape", "2x3x8x8", "--device", "cpu,cpu"
    assert SECRET not in run_process("validate", f"{server.url}/a.pth?{SECRET}", *flags).output


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://token@host/a@b.pth", "https://...@host/a@b.pth"),
        ("https://me:p@ss@host/a", "https://...@host/a"),
        ("https://me:pass/word@other/a", "https://...@other/a"),
        ("s3://key:secret@bucket/a?versionId=1", "s3://...@bucket/a?..."),
        (
            "zip://a.pth::https://host:8080/x@y.zip?sig=1",
            "zip://a.pth::https://host:8080/x@y.zip?...",
        ),
        ("hf://org/model@main/a.pth", "hf://org/model@main/a.pth"),
        ("what?.pth", "what?.pth"),
    ],
)
def test_hidden_names(url, shown, monkeypatch):
    monkeypatch.setattr(urls, "_whole", {})
    assert urls.hidden(url) == shown == urls.hidden(shown) and urls.whole(shown) == url


@pytest.mark.parametrize("place", ["url", "netrc"])
def test_credentials_do_not_follow_a_redirect(serve, large, fixed, tmp_path, place):
    front, store = serve(), serve(large[0])
    login = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
    front.meddle = lambda h: h.answer(
        302 if h.headers["Authorization"] == login else 401,
        {"Location": f"{store.url}/zip.pth?n={h.number}"},
    )
    store.meddle = lambda h: h.number > 1 and h.path.endswith("=0") and h.answer(403)  # expired
    url = f"{front.url}/a.pth?token={SECRET}"
    if place == "netrc":
        (tmp_path / "NETRC").write_text(f"machine 127.0.0.1 login me password {SECRET}")
    assert_identical(
        fixed(url.replace("//", f"//me:{SECRET}@") if place == "url" else url), large[1]
    )
    assert SECRET not in str(store.seen) and login not in str(store.seen) and len(front.seen) > 1


def test_a_redirect_never_leads_to_a_local_file(serve, save, net, refusal):
    server = serve()
    server.meddle = lambda h: h.answer(302, {"Location": save(net.state_dict()).as_uri()})
    assert refusal("inspect", f"{server.url}/a.pth") == "unreachable"


def test_ctrl_c_does_not_wait_for_the_server(serve, large, tmp_path):
    server, hanging, over = serve(large[0]), threading.Event(), threading.Event()
    server.meddle = lambda h: h.number > 1 and (hanging.set() or over.wait())
    command = [sys.executable, "-m", "ckpttool", "fix", f"{server.url}/a.safetensors"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        assert hanging.wait(60)
        process.send_signal(signal.SIGTERM)
        code = process.wait(remote_file.TIMEOUT - 1)
    over.set()
    assert code == 130 and list(tmp_path.iterdir()) == []
