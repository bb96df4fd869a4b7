"""`ckpttool.update_bn` on three real ranks over gloo, with shards of four batches, one and none."""

import pytest
import torch
from torch.optim import swa_utils
from torch.testing import assert_close

import ckpttool
from tests.validate import models
from tests.validate.running import run_ranks

SHARDS = pytest.mark.skipif(torch.__version__ < "2.6", reason="fully_shard needs a GPU here")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(tmp_path_factory.mktemp("ranks"), 3, "gloo")


@pytest.fixture
def net():
    torch.manual_seed(0)
    return models.Net()


@pytest.mark.parametrize(
    ("case", "alone"),
    [
        ("pooled", ckpttool.update_bn),
        ("torch", swa_utils.update_bn),
        ("synced", swa_utils.update_bn),
        pytest.param("sharded", swa_utils.update_bn, marks=SHARDS),
    ],
)
def test_all_ranks_end_with_the_statistics_of_all_the_data(ranks, net, case, alone):
    alone(models.uneven(), net)
    for rank in ranks:
        assert (rank[case]["error"], rank[case]["warnings"]) == (None, [])
        assert_close(rank[case]["state"], ranks[0][case]["state"], rtol=0, atol=0)
        assert_close(rank[case]["state"], net.state_dict(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("case", "errors"),
    [
        ("raises", ["failed on rank 1", "OSError: the disk went away", "failed on rank 1"]),
        pytest.param("sharded raises", ["rank 1", "OSError", "rank 1"], marks=SHARDS),
        ("nan", ["first received NaN"] * 3),
        ("empty", ["no batches"] * 3),
    ],
)
def test_failure_on_one_rank_raises_on_all_and_changes_none(ranks, net, case, errors):
    for rank, error in zip(ranks, errors, strict=True):
        assert error in rank[case]["error"]
        assert_close(rank[case]["state"], net.state_dict(), rtol=0, atol=0)


def test_staying_local_warns_unless_it_was_asked_for(ranks, net):
    for number, rank in enumerate(ranks):
        ckpttool.update_bn(models.uneven()[number:], net)
        assert_close(rank["local"]["state"], net.state_dict())
        assert_close(rank["unsaid"]["state"], net.state_dict())
        assert rank["local"]["warnings"] == []
        assert "distributed=True" in rank["unsaid"]["warnings"][0]


def test_load_into_fills_each_ranks_part_of_a_dtensor(ranks):
    for rank in ranks:
        assert torch.equal(rank["dtensor"], torch.eye(6, 4))
