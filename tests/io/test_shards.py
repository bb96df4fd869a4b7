import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from tests.models import trained
from tests.oracle import assert_identical
from tests.samples import write_shards

INDEX = "model.safetensors.index.json"


def read_folder(folder):
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    return {key: load_file(folder / shard)[key] for key, shard in weight_map.items()}


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_folder_and_its_index_read_the_same(net, tmp_path, suffix):
    index = write_shards(tmp_path / "model", net.state_dict(), suffix)
    for source in (index, index.parent):
        assert_identical(ckpttool.load(source), net.state_dict(), ordered=False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_editors_save_it(net, tmp_path, encoding):
    index = write_shards(tmp_path / "model", net.state_dict())
    before = ckpttool.load(index)
    weight_map = dict(reversed(json.loads(index.read_text())["weight_map"].items()))
    text = json.dumps({"weight_map": weight_map, "metadata": {}}, indent="\t")
    index.write_bytes(f"\n{text}\n".replace("\n", "\r\n").encode(encoding))
    assert_identical(ckpttool.load(index), before)


def test_shards_may_be_links_as_in_the_hugging_face_cache(net, tmp_path):
    write_shards(tmp_path / "blobs", net.state_dict())
    (tmp_path / "snapshot").mkdir()
    for number, path in enumerate(list((tmp_path / "blobs").iterdir())):
        (tmp_path / "snapshot" / path.name).symlink_to(
            path.rename(tmp_path / "blobs" / str(number))
        )
    assert_identical(ckpttool.load(tmp_path / "snapshot"), net.state_dict(), ordered=False)


def test_a_missing_or_wrong_shard_is_named(net, tmp_path, run_cli):
    shard = write_shards(tmp_path / "model", net.state_dict()).with_name(
        "model-00002-of-00002.safetensors"
    )
    assert "one-shard" in run_cli("inspect", shard, "--json").codes
    save_file({"other": torch.ones(1)}, shard)
    assert run_cli("inspect", "model", "--json", expect=2).error == "wrong-shard"
    shard.unlink()
    assert run_cli("inspect", "model", "--json", expect=2).error == "missing-shard"


@pytest.mark.parametrize(
    "spelling", ["../outside.safetensors", "{}/outside.safetensors", "..\\x", "C:x"]
)
def test_an_index_cannot_point_outside_its_folder(tmp_path, run_cli, spelling):
    save_file({"w": torch.ones(1)}, tmp_path / "outside.safetensors")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / INDEX).write_text(
        json.dumps({"weight_map": {"w": spelling.format(tmp_path)}})
    )
    assert run_cli("inspect", "model", "--json", expect=2).error == "bad-index"


def test_a_model_folder_with_one_weights_file(net, tmp_path, run_cli):
    folder = tmp_path / "model"
    folder.mkdir()
    save_file(net.state_dict(), folder / "model.safetensors")
    for name in ("optimizer.pt", "training_args.bin", "rng_state_0.pth"):
        torch.save({"x": torch.ones(2)}, folder / name)
    assert_identical(ckpttool.load(folder), net.state_dict(), ordered=False)
    assert "-o" in run_cli("fix", folder, expect=2).said
    torch.save(net.state_dict(), folder / "pytorch_model.bin")
    assert run_cli("inspect", folder, "--json").codes == ["folder-choice"]
    torch.save(net.state_dict(), folder / "epoch2.pth")
    assert run_cli("inspect", folder, "--json", expect=2).error == "ambiguous-folder"


def test_more_shards_than_the_open_file_limit(tmp_path, save, run_cli, run_process):
    resource = pytest.importorskip("resource")
    source = save({f"w{n}": torch.full((2,), n) for n in range(80)})
    run_cli("convert", source, "out", "--max-shard-size", "16B")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    run_process(
        "diff",
        "out",
        source,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (40, hard)),
    )


def test_written_shards_keep_to_their_size(net, save, run_cli, tmp_path):
    run_cli("convert", save(net.state_dict()), "out/", "--max-shard-size", "0.3KB")
    assert_identical(read_folder(tmp_path / "out"), net.state_dict())
    shards = [load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(shards) > 2
    assert all(len(s) == 1 or sum(t.nbytes for t in s.values()) <= 300 for s in shards)


@pytest.mark.parametrize("text", ['// edited\n{"weight_map": {}}', '{"weight_map": {},}'])
def test_an_index_that_is_no_json_says_where(tmp_path, run_cli, text):
    (tmp_path / INDEX).write_text(text)
    said = run_cli("inspect", INDEX, expect=2).said
    assert "not valid JSON" in said and "line 1" in said


def test_shards_replace_an_old_model_that_would_hide_them(net, save, run_cli, tmp_path):
    (tmp_path / "out").mkdir()
    save_file(trained(1).state_dict(), tmp_path / "out" / "model.safetensors")
    run_cli("convert", save(net.state_dict()), "out", "--max-shard-size", "300B", "--force")
    assert not (tmp_path / "out" / "model.safetensors").exists()
    assert_identical(read_folder(tmp_path / "out"), net.state_dict())
