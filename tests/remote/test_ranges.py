"""What is fetched from a web server, and that the result is the local one."""

import io
import json
import random
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import ckpttool
from ckpttool._io.opening import locate
from ckpttool._tensor import distant
from ckpttool._tensor.distant import expecting
from ckpttool._tensor.views import Slice
from tests.models import Net, trained
from tests.oracle import assert_identical, flip_a_bit_of, stock_load
from tests.samples import NAMES, write_shards
from tests.trainers import zero_files
from tests.trainers.models import built

MIB = 1 << 20
LARGE = ["zip.pth", "legacy.pth", "a.safetensors"]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_every_format(serve, samples, fixed, net, name, ranges):
    server = serve(samples[name].parent, ranges=ranges)
    assert_identical(fixed(f"{server.url}/{name}"), net.state_dict(), ordered=False)


@pytest.mark.parametrize("name", LARGE)
def test_a_look_fetches_little(serve, large, run_cli, name):
    server = serve(large[0])
    there = run_cli("inspect", f"{server.url}/{name}", "--json").json["result"]
    assert (
        there["weights"] == run_cli("inspect", large[0] / name, "--json").json["result"]["weights"]
    )
    assert len(server.seen) <= 10 and server.sent <= MIB and server.paths == {f"/{name}"}


@pytest.mark.parametrize("name", LARGE)
def test_weights_come_in_few_requests_at_once_and_without_the_optimizer(serve, large, fixed, name):
    server = serve(large[0], delay=0.05)
    assert_identical(fixed(f"{server.url}/{name}"), large[1], ordered=False)
    # The legacy format orders its storages by their addresses, so the optimizer's lie among them.
    assert len(server.seen) <= (110 if "legacy" in name else 12)
    assert server.sent <= 25 * MIB and server.most_busy > 1


@pytest.mark.parametrize(
    "command",
    [
        ["diff", "{}", "{local}"],
        ["average", "{}", "{local}", "-o", "out.pth"],
        ["convert", "{}", "out.safetensors", "--dtype", "bf16"],
        ["history", "{}"],
        ["inspect", "{}", "--stats"],
    ],
    ids=lambda command: command[0],
)
def test_each_command_fetches_the_file_once_and_nothing_beside_it(serve, large, run_cli, command):
    server, name = serve(large[0]), "a.safetensors"
    run_cli(*(word.format(f"{server.url}/{name}", local=large[0] / name) for word in command))
    assert 24 * MIB <= server.sent <= 25 * MIB and len(server.seen) <= 70
    assert server.paths == {f"/{name}"}


def test_the_library(serve, save, net):
    save(nn.DataParallel(net).state_dict())
    url, model, images = f"{serve().url}/a.pth", Net().eval(), torch.randn(2, 3, 8, 8)
    assert ckpttool.load_into(model, url).ok and ckpttool.diff(url, net, values=True).ok
    assert torch.equal(model(images), net.eval()(images))
    assert_identical(ckpttool.load(url), net.state_dict())


def test_what_is_excluded_is_not_fetched(serve, large, fixed):
    server = serve(large[0])
    assert len(fixed(f"{server.url}/zip.pth", "--exclude", "block??.*")) == 10 + 96
    assert server.sent <= 6 * MIB


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_look_into_an_archive_fetches_little(serve, large, run_cli, fixed, tmp_path, kind):
    with (zipfile.ZipFile if kind == "zip" else tarfile.open)(tmp_path / "all", "w") as archive:
        for name in ("zip.pth", "a.safetensors"):
            (archive.write if kind == "zip" else archive.add)(large[0] / name, name)
    server = serve()
    assert len(run_cli("inspect", f"{server.url}/all", "--json").json["result"]["weights"]) == 2
    assert server.sent <= MIB
    assert_identical(fixed(f"{server.url}/all", "--select", "zip.pth"), large[1])
    assert server.sent <= 26 * MIB


def test_zero_without_its_moments(serve, tmp_path, fixed):
    zero_files.write(built(), tmp_path / "run", 3, 2, torch.bfloat16)
    assert_identical(fixed(f"{serve().url}/run/"), fixed("run"))


def test_shards_need_no_listing(serve, tmp_path, fixed, refusal, net):
    index = write_shards(tmp_path / "a model", net.state_dict())
    url = f"{serve(lists=False).url}/a%20model"
    assert_identical(fixed(f"{url}/{index.name}"), net.state_dict(), ordered=False)
    assert refusal("inspect", url) == "not-found"


@pytest.mark.parametrize("lists", [True, False])
def test_the_config_comes_along(serve, tmp_path, run_cli, net, lists):
    index = write_shards(tmp_path / "model", net.state_dict())
    (index.parent / "config.json").write_text('{"model_type": "net"}')
    run_cli("convert", f"{serve(lists=lists).url}/model/{index.name}", "out/")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "config.json",
        "model.safetensors",
    }


def test_a_page_that_hides_the_metadata(serve, samples, fixed, net):
    server = serve(samples["dcp"].parent)
    page = b'<html><title>Index of /dcp</title><a href="../">up</a><a href="__0_0.distcp">0</a>'
    server.meddle = lambda h: (
        h.path == "/dcp/" and h.answer(200, (), len(page)) and h.wfile.write(page)
    )
    assert_identical(fixed(f"{server.url}/dcp/"), net.state_dict(), ordered=False)


def test_a_run_on_a_server(serve, save, run_cli, tmp_path):
    (tmp_path / "run").mkdir()
    for epoch in (9, 10):
        save(trained(epoch).state_dict(), f"run/epoch{epoch}.pth")
    found = run_cli("history", f"{serve().url}/run", "--json").json["result"]
    assert [row["epoch"] for row in found["files"]] == [9, 10]


def test_the_output_is_local_and_named_after_the_file(
    serve, samples, run_cli, refusal, tmp_path, net
):
    (tmp_path / "there").mkdir()
    shutil.copy(samples["zip"], tmp_path / "there" / "my net.pth")
    url = f"{serve().url}/there/my%20net.pth?signature=abc"
    run_cli("fix", url)
    assert_identical(stock_load(tmp_path / "my net.fixed.pth"), net.state_dict())
    assert refusal("fix", url, "-o", url) == refusal("fix", url.partition("my")[0]) == "usage"


def test_a_file_url_is_protected_as_its_path_is(save, net, refusal):
    path = save(net.state_dict())
    assert refusal("fix", path.as_uri(), "-o", path, "--force") == refusal(
        "fix", path, "-o", path, "--force"
    )


def test_fresh_statistics_are_noticed(serve, save, run_cli):
    save(Net().state_dict())
    assert "bn-never-updated" in run_cli("inspect", f"{serve().url}/a.pth", "--json").codes


def test_damage_is_noticed(serve, save, net, refusal, tmp_path):
    flip_a_bit_of(net.stem.weight, save(net.state_dict()))
    stream = io.BytesIO()
    torch.save({"w": torch.ones(77)}, stream, _use_new_zipfile_serialization=False)
    (tmp_path / "old.pth").write_bytes(stream.getvalue().replace(b"M" + bytes(7), b"N" + bytes(7)))
    url = serve().url
    assert refusal("fix", f"{url}/a.pth") == refusal("fix", f"{url}/old.pth") == "damaged"


@pytest.mark.parametrize(
    "shard", ["../secret.pth", "/secret.pth", "{}/secret.pth", "x::{}/secret.pth"]
)
@pytest.mark.parametrize("is_local", [True, False])
def test_an_index_stays_in_its_folder(serve, tmp_path, refusal, shard, is_local):
    server = serve()
    (tmp_path / "m").mkdir()
    (tmp_path / "m/a.index.json").write_text(
        json.dumps({"weight_map": {"w": shard.format(server.url)}})
    )
    assert refusal("inspect", "m" if is_local else f"{server.url}/m/a.index.json") == "bad-index"
    assert server.paths <= (set() if is_local else {"/m/a.index.json"})


def test_an_escaped_step_upwards_is_only_a_name(serve, tmp_path, refusal):
    (tmp_path / "a.index.json").write_text(json.dumps({"weight_map": {"w": "%2e%2e/a?b#c"}}))
    server = serve()
    assert refusal("inspect", f"{server.url}/a.index.json") == "missing-shard"
    assert server.seen[-1].path == "/%252e%252e/a%3Fb%23c"


def test_a_recipe_file_causes_no_request(serve, save, net, refusal, tmp_path):
    server = serve()
    (tmp_path / "r.toml").write_text(f'version = 1\nsteps = [{{ lora = "{server.url}/a" }}]')
    assert refusal("fix", save(net.state_dict()), "--recipe", "r.toml") == "bad-recipe"
    assert server.seen == []


@pytest.mark.parametrize("seed", range(5))
def test_any_reads_give_the_files_bytes_whatever_was_expected(serve, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(distant, "_KEPT_BYTES", 3 * MIB)
    rng = random.Random(seed)
    (tmp_path / "bytes").write_bytes(data := rng.randbytes(3 * MIB))
    file = locate(f"{serve().url}/bytes").open()

    def span():
        start = rng.randrange(len(data))
        return start, min(rng.choice([0, 1, 100, 70_000, MIB]), len(data) - start)

    for _ in range(10):
        with expecting([Slice(file, *span()) for _ in range(8)]):
            for start, size in (span() for _ in range(8)):
                assert bytes(file.read(start, size)) == data[start : start + size]
    file.close()
    assert not [
        one
        for one in (*distant._read.requests, *distant._unread.requests)
        if one.fetcher is file.fetcher
    ]


def test_dcp_needs_no_listing(serve, samples, fixed, net):
    url = serve(samples["dcp"], lists=False).url
    assert_identical(fixed(f"{url}/.metadata"), net.state_dict(), ordered=False)


def test_nothing_is_fetched_twice_when_the_cache_is_full(serve, tmp_path, fixed, monkeypatch):
    monkeypatch.setattr(distant, "_AHEAD_BYTES", 8 * MIB)
    monkeypatch.setattr(distant, "_KEPT_BYTES", 32 * MIB)
    np.savez(tmp_path / "a.npz", **{f"{n}.w": np.full(MIB // 4, n, "f4") for n in range(64)})
    server = serve()
    assert fixed(f"{server.url}/a.npz")["63.w"][-1] == 63 and server.sent <= 65 * MIB
