import pickle
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ckpttool
from ckpttool._io.local import File
from tests.io.distributed_job import whole_tensors
from tests.oracle import assert_identical, flip_a_bit_of, stock_load


@pytest.fixture(scope="module", params=[2, 3])
def saved(request, tmp_path_factory):
    folder, world = tmp_path_factory.mktemp("job"), request.param
    command = [sys.executable, "-m", "tests.io.distributed_job", folder]
    ranks = [subprocess.Popen([*command, str(rank), str(world)]) for rank in range(world)]
    assert [rank.wait(timeout=300) for rank in ranks] == [0] * world
    return folder


@pytest.mark.filterwarnings("ignore")
def test_dcp_gives_what_torchs_own_converter_gives(saved, fixed, tmp_path):
    dcp_to_torch_save(saved / "dcp", tmp_path / "stock.pth")
    stock = stock_load(tmp_path / "stock.pth")

    assert_identical(
        fixed(saved / "dcp"), {**whole_tensors(), "steps": torch.tensor(3)}, ordered=False
    )
    assert_identical(fixed(saved / "dcp", "--keep-container", "--no-unwrap"), stock, ordered=False)
    assert ckpttool.diff(saved / "dcp", tmp_path / "stock.pth").ok


def test_a_whole_dtensor_is_plain_and_a_ranks_part_is_refused(saved, fixed, run_cli):
    assert_identical(fixed(saved / "replicated.pth"), whole_tensors())
    for name in ("part.pth", "partial.pth"):
        assert run_cli("fix", saved / name, "-o", "x.pth", "--json", expect=2).error == "no-values"


def test_damage_to_a_folder_is_named(saved, run_cli, tmp_path):
    def error():
        return run_cli("convert", "dcp", "out.pth", expect=2).said

    folder = shutil.copytree(saved / "dcp", tmp_path / "dcp")
    part = folder / "__0_0.distcp"
    assert run_cli("inspect", part, "--json", expect=2).error == "unsupported-format"
    flip_a_bit_of(whole_tensors()["rows.weight"][0], part)
    assert "rows.weight fails its CRC" in error()
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.state_dict_metadata["model.module.columns.weight"].chunks.pop()
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "columns.weight overlap or leave a hole" in error()
    part.unlink()
    assert f"{part.name} is missing" in error()
    (folder / ".metadata").unlink()
    assert "no index" in error()


def test_one_ranks_file_twice(saved, fixed, refusal, tmp_path):
    folder = shutil.copytree(saved / "even", tmp_path / "even")
    assert fixed(folder)["w"].flatten().tolist() == list(range(48))
    shutil.copy(folder / "__0_0.distcp", folder / "__1_0.distcp")
    assert refusal("convert", folder, "out.pth") == "rank-twice"


def test_ranks_that_saved_without_collectives(saved, fixed, run_cli, refusal, tmp_path):
    if not (saved / "alone").exists():
        pytest.skip("this torch has no use_collectives")
    wanted = {**whole_tensors(), "steps": torch.tensor(3)}
    for source in (saved / "alone", saved / "alone" / "__1.metadata"):
        assert_identical(fixed(source), wanted, ordered=False)
    assert "ranks-differ" not in run_cli("inspect", saved / "alone", "--json").codes
    assert refusal("convert", saved / "disputed", "out.pth") == "ranks-differ"
    shutil.copytree(saved / "alone", tmp_path / "part")
    max((tmp_path / "part").glob("*.metadata")).unlink()
    assert refusal("inspect", "part") == "missing-shard"


@pytest.mark.filterwarnings("ignore")
def test_chunks_are_opened_only_when_their_data_is_needed(run_cli, refusal, monkeypatch, tmp_path):
    state = {f"{n}.weight": torch.randn(50, 50) for n in range(200)}
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    reads, real = [], File.read
    monkeypatch.setattr(File, "read", lambda file, *at: reads.append(file.name) or real(file, *at))

    run_cli("inspect", "dcp")

    assert reads and not [name for name in reads if name.endswith(".distcp")]
    flip_a_bit_of(state["7.weight"], tmp_path / "dcp" / "__0_0.distcp")
    assert refusal("fix", "dcp", "-o", "out.pth") == "damaged"


def test_a_whole_checkpoint_may_be_named_like_a_part(net, save, fixed):
    assert_identical(fixed(save(net.state_dict(), "m.distcp")), net.state_dict())
