import random
import shlex
import shutil

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import ckpttool
from ckpttool._io.local import File
from tests.oracle import assert_identical, flip_a_bit_of, stock_load
from tests.safety.mutation import exercise_folder
from tests.trainers import zero_files
from tests.trainers.models import TOKENS, built

OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL = "mp_rank_00_model_states.pt"


@pytest.fixture
def error(run_cli):
    def convert(folder, *flags):
        return run_cli("convert", folder, "out.pth", *flags, "--json", expect=2).json["error"]

    return convert


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("stage", "ranks"), [(1, 1), (1, 3), (2, 4), (2, 12), (3, 3), (3, 12)])
def test_the_masters_come_with_frozen_parameters_buffers_and_ties(
    stage, ranks, dtype, fixed, tmp_path
):
    model = built()
    tag = zero_files.write(model, tmp_path / "run", stage, ranks, dtype, align=8)
    wanted = model.state_dict()
    wanted["blocks.0.up.weight"] = wanted["blocks.0.up.weight"].to(dtype)
    for source in (tmp_path / "run", tag):
        assert_identical(state := fixed(source), wanted)
        assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    assert_identical(ckpttool.load(tag), wanted)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_masters_are_read_once_and_the_moments_never(stage, run_cli, monkeypatch, tmp_path):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
    zero_files.write(model, tmp_path / "run", stage, 2)
    sizes, real = [], File._fetch
    monkeypatch.setattr(File, "_fetch", lambda f, at, n: sizes.append(n) or real(f, at, n))

    written = run_cli("convert", "run", "out/", "--json").json["result"]["output"]["data_bytes"]

    assert written <= sum(sizes) < 1.15 * written


def test_a_weight_in_no_file_is_named_and_the_hint_lets_the_rest_out(error, fixed, tmp_path):
    model, absent = built(), ["blocks.1.norm.bias", "shift"]
    zero_files.write(model, tmp_path / "run", 3, unoptimized=absent)
    found = error("run")
    assert found["code"] == "no-values" and all(key in found["message"] for key in absent)
    state = fixed("run", *shlex.split(found["hint"][found["hint"].index("--exclude") :]))
    assert_identical(state, {k: v for k, v in model.state_dict().items() if k not in absent})


@pytest.mark.parametrize("stage", [2, 3])
def test_frozen_parameters_that_were_not_saved_are_refused(stage, run_cli, refusal, tmp_path):
    zero_files.write(built(), tmp_path / "part", stage, exclude_frozen=True)
    zero_files.write(built(), tmp_path / "whole", stage)
    assert refusal("convert", "part", "out.pth") == "frozen-left-out"
    assert "frozen-left-out" not in run_cli("inspect", "whole", "--json").codes


@pytest.mark.parametrize(("stage", "kind"), [(2, "optim"), (3, "optim"), (3, "model")])
def test_one_ranks_file_twice(stage, kind, refusal, tmp_path):
    tag = zero_files.write(built(), tmp_path / "run", stage)
    first, second, _ = sorted(tag.glob(f"zero*{kind}_states.pt"))
    torch.save(torch.load(first), second)
    assert refusal("convert", "run", "out.pth") == ("rank-twice" if stage == 3 else "wrong-shard")


CASES = [(2, OPTIMIZER.format(0)), (2, OPTIMIZER.format(2)), (3, OPTIMIZER.format(1))]
CASES += [(3, f"zero_pp_rank_{rank}_{MODEL}") for rank in (0, 2)]


@pytest.mark.parametrize(("stage", "name"), CASES)
def test_a_missing_file_is_named(stage, name, error, tmp_path):
    (zero_files.write(built(), tmp_path / "run", stage) / name).unlink()
    found = error("run")
    assert found["code"] == "missing-shard" and name in found["message"]


@pytest.mark.parametrize(("stage", "name"), [*CASES, (1, MODEL)])
def test_a_file_from_another_step_is_named(stage, name, error, tmp_path):
    tag = zero_files.write(built(), tmp_path / "run", stage)
    shutil.copy(zero_files.write(built(1), tmp_path / "later", stage, step=4) / name, tag)
    found = error("run")
    assert found["code"] == "wrong-shard" and found["message"].split()[0].endswith(name)


def test_a_file_of_another_run_at_the_same_step_is_named(error, tmp_path):
    tag, name = zero_files.write(built(), tmp_path / "run", 2), OPTIMIZER.format(1)
    for other, ranks in (("weights", 3), ("size", 4)):
        shutil.copy(zero_files.write(built(1), tmp_path / other, 2, ranks) / name, tag)
        found = error("run")
        assert found["code"] == "wrong-shard" and found["message"].split()[0].endswith(name)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("output", ["out.pth", "out.safetensors", "out/"])
def test_a_damaged_file_is_named_and_nothing_is_written(stage, output, run_cli, tmp_path):
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))
    path = zero_files.write(model, tmp_path / "run", stage, 2) / OPTIMIZER.format(1)
    flip_a_bit_of(model[1].weight[-1], path)
    found = run_cli("convert", "run", output, "--json", expect=2).json["error"]
    assert found["code"] == "damaged" and path.name in found["message"]
    assert [one.name for one in tmp_path.iterdir()] == ["run"]
    with pytest.raises(ckpttool.CheckpointError, match=path.name):
        ckpttool.load(tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("mp_rank_01_model_states.pt", "tensor"),
        ("layer_01-model_00-model_states.pt", "pipeline"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "MoE"),
    ],
)
def test_other_layouts_are_refused_by_name(name, word, error, tmp_path):
    tag = zero_files.write(built(), tmp_path / "run", 1)
    torch.save(torch.load(tag / MODEL, weights_only=False) | {"mp_world_size": 2}, tag / MODEL)
    shutil.copy(tag / MODEL, tag / name)
    found = error("run")
    assert found["code"] == "unsupported-format" and word in found["message"]


@pytest.mark.parametrize("stage", [2, 3])
def test_sequence_parallel_ranks_cut_no_weight(stage, fixed, tmp_path):
    tag = zero_files.write(model := built(), tmp_path / "run", stage, ranks=4)
    for path in tag.glob("zero_pp_rank_[13]_*"):
        path.rename(tag / path.name.replace("mp_rank_00", "mp_rank_01"))
    if stage == 2:
        shutil.copy(tag / MODEL, tag / MODEL.replace("00", "01"))
    assert_identical(fixed("run"), model.state_dict())


def test_nvme_offload_is_named(error, tmp_path):
    tag = zero_files.write(built(), tmp_path / "run", 3)
    (tag / "offloaded_tensors").mkdir()
    for path in tag.glob("*optim_states.pt"):
        state = stock_load(path)
        state["optimizer_state_dict"]["fp32_flat_groups"] = [torch.empty(0)] * 2
        torch.save(state, path)
    found = error("run")
    assert found["code"] == "unsupported-format" and "NVMe" in found["message"]


def test_a_gathered_file_is_kept_and_the_note_leads_to_the_masters(run_cli, fixed, tmp_path):
    model = built()
    zero_files.write(model, tmp_path / "run", 3)
    save_model(built().bfloat16(), tmp_path / "run" / "model.safetensors")
    said = run_cli("inspect", "run", "--json")
    assert said.json["result"]["format"] == "safetensors"
    hint = said.json["notes"][said.codes.index("folder-choice")]["hint"]
    assert_identical(fixed(shlex.split(hint)[-1]), model.state_dict())


def test_one_file_alone_leads_to_its_folder(run_cli, error, tmp_path):
    tag = zero_files.write(built(), tmp_path / "run", 3)
    for name in (OPTIMIZER.format(0), f"zero_pp_rank_0_{MODEL}"):
        assert "one-rank" in run_cli("inspect", tag / name, "--json").codes
    assert "only copy" in error(tag / OPTIMIZER.format(0))["message"]


def test_without_optimizer_files_the_16_bit_weights_are_taken(run_cli, tmp_path):
    model = built()
    tag = zero_files.write(model, tmp_path / "run", 2, dtype=torch.bfloat16)
    for path in tag.glob("*optim*"):
        path.unlink()
    assert "no-masters" in run_cli("convert", "run", "out.pth", "--json").codes
    assert torch.equal(stock_load(tmp_path / "out.pth")["shift"], model.shift.bfloat16())


@pytest.mark.parametrize(
    ("text", "code"),
    [("global_step9", "missing-shard"), ("", "missing-shard"), (".", "missing-shard"),
     ("a\0b", "missing-shard"), ("../other/global_step2", "bad-index")],
)  # fmt: skip
def test_latest_must_name_a_folder_within(text, code, error, tmp_path):
    for name in ("run", "other"):
        zero_files.write(built(), tmp_path / name, 1)
    (tmp_path / "run" / "latest").write_text(text)
    assert error("run")["code"] == code


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_latest_may_have_been_edited(encoding, tmp_path):
    tag = zero_files.write(built(), tmp_path, 1)
    (tmp_path / "latest").write_text(f"{tag.name}\r\n", encoding=encoding)
    ckpttool.load_into(model := built(1), tmp_path)
    assert torch.equal(model(TOKENS), built()(TOKENS))


def test_one_checkpoint_a_level_down_is_taken_and_several_are_listed(error, fixed, tmp_path):
    zero_files.write(built(9), tmp_path / "run" / "checkpoint-900", 2)
    (tmp_path / "run" / "logs").mkdir()
    assert_identical(fixed("run"), built(9).state_dict())

    zero_files.write(built(10), tmp_path / "run" / "checkpoint-1000", 2)

    found = error("run")
    assert found["code"] == "ambiguous-folder" and "checkpoint-900" in found["message"]
    assert_identical(fixed(shlex.split(found["hint"])[-1]), built(10).state_dict())


@pytest.mark.parametrize("stage", [2, 3])
def test_mutated_files_end_in_a_result_or_an_error(stage, tmp_path):
    tag = zero_files.write(built(), tmp_path / "run", stage, 2, torch.bfloat16)
    assert exercise_folder(tag, tmp_path, random.Random(stage), 60) > 0
