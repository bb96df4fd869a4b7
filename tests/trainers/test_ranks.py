"""Files that real gloo ranks saved, against the model before it was sharded."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import save_file

import ckpttool
from tests.oracle import assert_identical, flip_a_bit_of, pasted
from tests.safety.mutation import exercise_folder
from tests.trainers.models import TOKENS, Model, built, run_ranks

SAVED = "model_world_size_4_rank_{}.pt"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks("tests.trainers.sharding_job", 4, folder)
    return folder


@pytest.fixture
def copy(saved, tmp_path):
    def copied(name):
        if not (saved / name).exists():
            pytest.skip("this torch cannot write that layout on the CPU")
        return shutil.copytree(saved / name, tmp_path / name)

    return copied


@pytest.fixture
def error(run_cli, tmp_path):
    def convert(folder):
        found = run_cli("convert", folder, "out.pth", "--json", expect=2).json["error"]
        assert not (tmp_path / "out.pth").exists()
        return found["code"], found["message"]

    return convert


LAYOUTS = ["columns", "both-axes", "twice", "replicas", "container1"]
LAYOUTS += ["fsdp2", "hsdp", "tp", "fsdp2-tp", "fsdp1"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_model_whatever_the_files_are_called(name, copy, fixed):
    folder, model = copy(name), built(tied=name != "fsdp1")
    assert_identical(fixed(folder), model.state_dict(), ordered=False)
    for rank, new in enumerate(["d.pth", "b.pth", "a.pth", "c.pth"]):
        (folder / SAVED.format(rank)).rename(folder / new)

    other = built(5, tied=name != "fsdp1")
    ckpttool.load_into(other, folder)

    assert torch.equal(other(TOKENS), model(TOKENS))


def test_ties_survive_and_other_files_are_passed_over(copy, fixed):
    folder = copy("fsdp2")
    for rank in range(4):
        shutil.copy(folder / SAVED.format(rank), folder / f"optim_world_size_4_rank_{rank}.pt")
        torch.save({"rng": rank}, folder / f"extra_state_world_size_4_rank_{rank}.pt")
    state = fixed(folder)
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()


@pytest.mark.parametrize("name", ["columns", "replicas", "fsdp2-tp", "fsdp1"])
@pytest.mark.parametrize("gone", [[0], [3], [1, 2, 3]])
def test_a_missing_rank_is_named(name, gone, copy, error):
    folder = copy(name)
    for rank in gone:
        (folder / SAVED.format(rank)).unlink()
    code, message = error(folder)
    assert code == "missing-shard" and SAVED.format(gone[0]) in message


@pytest.mark.parametrize(
    ("name", "other"), [("hsdp", "hsdp-later"), ("tp", "tp-later"), ("container1", "container2")]
)
def test_a_file_from_another_step_is_named(name, other, copy, error):
    folder = copy(name)
    shutil.copy(copy(other) / SAVED.format(2), folder)
    code, message = error(folder)
    assert code == "wrong-shard" and SAVED.format(2) in message


def test_a_file_twice_or_of_another_layout_is_named(copy, error):
    folder = copy("columns")
    for stranger in (folder / SAVED.format(0), copy("both-axes") / SAVED.format(1)):
        shutil.copy(stranger, folder / SAVED.format(1))
        code, message = error(folder)
        assert code == "wrong-shard" and SAVED.format(1) in message


def test_a_damaged_file_is_named(copy, error):
    folder = copy("container1")
    flip_a_bit_of(built().blocks[1].up.weight[12], folder / SAVED.format(2))
    code, message = error(folder)
    assert code == "damaged" and SAVED.format(2) in message
    path = folder / SAVED.format(0)
    path.write_bytes(path.read_bytes()[:-100])
    code, message = error(folder)
    assert code == "truncated" and path.name in message


def test_what_cannot_be_joined_is_refused(copy, error):
    assert error(copy("columns") / SAVED.format(0))[0] == "no-values"
    assert error(copy("partial"))[0] == error(copy("fsdp1-local"))[0] == "unsupported-format"


def test_two_models_in_one_folder_are_ambiguous(copy, error):
    folder = copy("columns")
    for rank in range(4):
        shutil.copy(folder / SAVED.format(rank), folder / f"ema_rank_{rank}.pt")
    assert error(folder)[0] == "ambiguous-folder"


def test_batchnorm_statistics_are_those_of_rank_0(copy, fixed, run_cli):
    folder = copy("batchnorm")
    (folder / SAVED.format(0)).rename(folder / SAVED.format(9))
    assert not fixed(folder)["1.running_mean"].any()
    assert "ranks-differ" in run_cli("inspect", folder, "--json").codes


def test_plain_files_named_like_ranks_are_not_offered_one_at_a_time(save, run_cli, tmp_path):
    for rank in range(2):
        save({"fc.weight": torch.randn(2, 4)}, f"model_rank{rank}.pt")
    found = run_cli("inspect", tmp_path, "--json", expect=2).json["error"]
    assert found["code"] == "ambiguous-folder" and "model_rank0.pt" not in found["hint"]


def slices_state():
    state = built().state_dict()
    return {**state, "embed_tokens.weight": state["embed.weight"]}


@pytest.mark.parametrize("name", ["slices", "slices-in-two"])
def test_safetensors_slices_are_joined(name, copy, fixed, error):
    folder = copy(name)
    assert_identical(fixed(folder), slices_state(), ordered=False)
    middle = min(folder.glob("shard-00002-*"))
    middle.unlink()
    code, message = error(folder)
    assert code == "missing-shard" and middle.name in message


def test_what_shows_that_the_last_slices_are_there(copy, run_cli, fixed, error):
    def is_in_doubt(*arguments, expect=0):
        return "last-rank-unknown" in run_cli(*arguments, "--json", expect=expect).codes

    folder = copy("slices")
    fitting = ["diff", folder, "--model", "tests.trainers.models:Model", "--exclude", "embed_t*"]
    assert not is_in_doubt("inspect", folder) and not is_in_doubt(*fitting)  # 13 lie as 4, 4, 4, 1

    (last := next(folder.glob("shard-00004-*"))).unlink()

    assert error(folder)[0] == "last-rank-unknown" and is_in_doubt(*fitting, expect=1)
    (folder / "config.json").write_text(json.dumps({"vocab_size": 12, "hidden_size": 6}))
    assert fixed(folder)["embed_tokens.weight"].shape == (12, 6)
    (folder / "config.json").write_text(json.dumps({"vocab_size": 13, "hidden_size": 6}))
    code, message = error(folder)
    assert code == "missing-shard" and last.name in message


def test_a_shorter_last_piece_shows_nothing_if_a_further_rank_would_leave_it(tmp_path, error):
    for rank, rows in enumerate(torch.randn(5, 2).chunk(4)):  # the fourth rank has none of these
        offsets = json.dumps({"w": {"saved_offsets": [2 * rank, 0]}})
        name = f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file({"w": rows.clone()}, tmp_path / name, {"DCP_SHARDING_INFO": offsets})
    assert error(tmp_path)[0] == "last-rank-unknown"


def test_one_ranks_slices_are_refused(copy, run_cli, fixed):
    first = min(copy("slices").glob("*.safetensors"))
    said = run_cli("fix", first, "-o", "part.pth", "--json", expect=2)
    assert said.error == "one-rank"
    hint = said.json["error"]["hint"]
    folder = pasted(hint.replace(", ", " "), "folder", 1)[1]
    assert_identical(fixed(folder), slices_state(), ordered=False)


def test_a_meta_model_is_filled_from_ranks(copy):
    with torch.device("meta"):
        model = Model()
    ckpttool.load_into(model, copy("both-axes"), device="cpu")
    assert torch.equal(model(TOKENS), built()(TOKENS))


@pytest.mark.parametrize("name", ["twice", "fsdp2-tp", "fsdp1", "slices"])
def test_mutated_files_end_in_a_result_or_an_error(name, copy, tmp_path):
    assert exercise_folder(copy(name), tmp_path, random.Random(name), 25) > 0
