import contextlib
import os
import shutil
import socket
import ssl
import subprocess

import pytest
import torch
from safetensors.torch import save_file

from ckpttool._io.remote import http_client, remote_file
from tests.remote.server import Server


@pytest.fixture(autouse=True)
def only_the_loopback(monkeypatch, tmp_path):
    """No test finds real credentials, asks for instance metadata, or reaches another machine."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("AWS_", "HF_TOKEN")):
            monkeypatch.delenv(name)
    for name in ("NETRC", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for module in (remote_file, http_client):
        monkeypatch.setattr(module, "FIRST_PAUSE", 0.001)
    real, strangers = socket.getaddrinfo, []

    def local(host, *arguments, **options):
        if host != "127.0.0.1":
            strangers.append(host)
            raise socket.gaierror(socket.EAI_NONAME, "not the loopback")
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", local)
    yield
    assert strangers == []


@pytest.fixture
def serve(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda folder=tmp_path, **options: stack.enter_context(Server(folder, **options))


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """A folder with 24 MiB of weights in each format, and those weights."""
    folder = tmp_path_factory.mktemp("large")
    state = {}
    for n in range(48):
        state[f"block{n}.weight"] = torch.randn(512, 256)
        state |= {f"norm{n}.running_{name}": torch.rand(16) for name in ("mean", "var")}
    moments = {n: {"exp_avg": torch.randn(512, 256)} for n in range(48)}
    whole = {"model": state, "optimizer": {"state": moments, "param_groups": []}}
    torch.save(whole, folder / "zip.pth")
    torch.save(whole, folder / "legacy.pth", _use_new_zipfile_serialization=False)
    save_file(state, folder / "a.safetensors")
    return folder, state


@pytest.fixture
def tls(tmp_path):
    """A server's context, whose certificate is the file `cert`."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext"
    command = [*make.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    return context
