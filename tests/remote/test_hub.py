"""hf://, against a stand-in for the Hub that the real huggingface_hub talks to."""

import json
import os
import re

import pytest
import torch
from safetensors.torch import save_file

from tests.oracle import stock_load

OLD, NEW = "1" * 40, "2" * 40


def commit(folder, value):
    folder.mkdir(parents=True)
    shards = {key: f"model-0000{n}-of-00002.safetensors" for n, key in enumerate("ab", 1)}
    for key, name in shards.items():
        save_file({key: torch.full((2,), value)}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


@pytest.fixture
def hub(serve, tmp_path):
    """Its branch moves to NEW as soon as the first shard is asked for."""
    commit(tmp_path / "store" / OLD, 1.0)
    commit(tmp_path / "store" / NEW, 2.0)
    front, store = serve(), serve(tmp_path / "store")
    front.store, front.head = store, OLD

    def answer(handler):
        if handler.headers["Authorization"] != "Bearer hf_dummy":
            return handler.answer(401)
        at = next(iter(re.findall("[12]{40}", handler.path)), front.head)
        if "/resolve/" in handler.path:
            front.head = NEW if "00001-of" in handler.path else front.head
            name = handler.path.rpartition("/")[2]
            return handler.answer(302, {"Location": f"{store.url}/{at}/{name}"})
        names = os.listdir(tmp_path / "store" / at)
        files = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
        body = json.dumps(files if "/tree/" in handler.path else {"id": "o/m", "sha": at}).encode()
        return handler.answer(200, (), len(body)) and handler.wfile.write(body)

    front.meddle = answer
    return front


@pytest.fixture
def convert(hub, run_process, tmp_path):
    def run(source="hf://o/m", expect=0, **variables):
        own = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
        }
        env = {**os.environ, **own, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_TOKEN": "hf_dummy"}
        said = run_process("convert", source, "o.pth", "--json", expect=expect, env=env | variables)
        return said if expect else {x[0].item() for x in stock_load(tmp_path / "o.pth").values()}

    return run


def test_one_read_is_of_one_commit_and_the_token_stays_with_the_hub(convert, hub):
    assert convert() == {1} and hub.head == NEW
    assert hub.store.seen and "hf_dummy" not in str(hub.store.seen)


def test_a_revision_and_a_file(convert):
    assert convert(f"hf://o/m@{NEW}/model.safetensors.index.json") == {2}


def test_a_wrong_token(convert):
    denied = convert(expect=2, HF_TOKEN="hf_wrong")
    assert denied.error == "no-access" and "hf_wrong" not in denied.output


@pytest.mark.parametrize("offline", ["0", "1"])
def test_the_cache_serves_what_it_has(convert, hub, tmp_path, offline):
    commit(tmp_path / "cache/models--o--m/snapshots" / OLD, 3.0)
    (tmp_path / "cache/models--o--m/refs").mkdir()
    (tmp_path / "cache/models--o--m/refs/main").write_text(OLD)
    assert convert(HF_HUB_OFFLINE=offline) == {3} and hub.store.seen == []
    assert bool(hub.seen) == (offline == "0")


def test_offline_without_a_copy(convert, hub):
    assert convert(expect=2, HF_HUB_OFFLINE="1").error == "unreachable" and hub.seen == []
