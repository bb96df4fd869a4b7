"""fsspec's drivers: with a real S3 server on the loopback address."""

import logging
import sys
import zipfile

import fsspec
import pytest
import torch

import ckpttool
from ckpttool._io.remote import drivers
from tests.oracle import assert_identical
from tests.trainers import zero_files
from tests.trainers.models import built


@pytest.fixture(scope="module")
def s3_address():
    moto = pytest.importorskip("moto.server")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(s3_address, monkeypatch):
    pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_address)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    system = fsspec.filesystem("s3", skip_instance_cache=True)
    system.mkdir("bucket")
    yield system
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    system.rm("bucket", recursive=True)


@pytest.mark.parametrize("name", ["zip", "safetensors", "shards", "dcp"])
def test_files_and_folders_in_a_bucket(s3, samples, fixed, net, name):
    s3.put(str(samples[name]), f"bucket/run/{name}", recursive=True)
    assert_identical(fixed(f"s3://bucket/run/{name}"), net.state_dict(), ordered=False)


def test_zero_in_a_bucket(s3, tmp_path, fixed):
    zero_files.write(built(), tmp_path / "run", 2, 2, torch.bfloat16)
    s3.put(str(tmp_path / "run"), "bucket/run", recursive=True)
    assert_identical(fixed("s3://bucket/run/"), fixed("run"))


def test_the_optimizer_stays_in_the_bucket(s3, large, monkeypatch):
    s3.put(str(large[0] / "zip.pth"), "bucket/a.pth")
    real, sizes = drivers.DriverPlace.read, []
    monkeypatch.setattr(
        drivers.DriverPlace, "read", lambda s, at, n: sizes.append(n) or real(s, at, n)
    )
    assert_identical(ckpttool.load("s3://bucket/a.pth", select="model"), large[1])
    assert sum(sizes) <= 25 << 20 and len(sizes) <= 12


def test_an_object_that_is_replaced_meanwhile(s3, large, refusal, monkeypatch, tmp_path):
    data = (large[0] / "a.safetensors").read_bytes()
    s3.pipe("bucket/a.safetensors", data)
    real = drivers.DriverPlace.read

    def read(place, start, size):
        if start + size == len(data):
            s3.pipe("bucket/a.safetensors", data[:-4] + bytes(4))
        return real(place, start, size)

    monkeypatch.setattr(drivers.DriverPlace, "read", read)
    assert refusal("fix", "s3://bucket/a.safetensors") == "input-changed"
    assert list(tmp_path.iterdir()) == []


def test_absent_private_and_public_objects(s3, samples, refusal, fixed, net, monkeypatch):
    assert (
        refusal("inspect", "s3://bucket/gone.pth")
        == refusal("inspect", "s3://gone/a")
        == "not-found"
    )
    s3.put(str(samples["zip"]), "bucket/private.pth")
    s3.put(str(samples["zip"]), "bucket/public.pth", ACL="public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert refusal("inspect", "s3://bucket/private.pth") == "no-access"
    assert_identical(fixed("s3://bucket/public.pth"), net.state_dict())


def test_a_driver_that_is_not_installed(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    error = run_cli("inspect", "gs://bucket/a.pth", "--json", expect=2).json["error"]
    assert (error["code"], error["hint"]) == ("missing-driver", "pip install gcsfs")


def test_any_other_driver(samples, net, tmp_path):
    fsspec.filesystem("memory").pipe("/a.pth", samples["zip"].read_bytes())
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(samples["zip"], "a.pth")
    for url in ("memory://a.pth", f"zip://a.pth::{tmp_path / 'all.zip'}"):
        assert_identical(ckpttool.load(url), net.state_dict())


def test_a_bare_os_error_that_says_forbidden(refusal, monkeypatch):
    def forbidden(*_, **__):
        raise OSError("Forbidden: b/a.pth")  # as gcsfs raises it

    monkeypatch.setattr(type(fsspec.filesystem("memory")), "info", forbidden)
    assert refusal("inspect", "memory://a.pth") == "no-access"
