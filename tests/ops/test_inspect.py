import argparse
import math

import pytest
import torch
from torch import nn

from tests.models import Holder, Language


def test_a_container_at_a_glance(save, run_cli):
    model = Holder(words=Language(), layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(32)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1).state_dict()
    save(
        {
            "run": {"model": nn.DataParallel(model).state_dict()},
            "optim": optimizer,
            "args": argparse.Namespace(),
        }
    )

    text = run_cli("inspect", "a.pth").stdout
    result = run_cli("inspect", "a.pth", "--json").json["result"]

    assert "layers.{0..31}" in text and max(map(len, text.splitlines())) <= 80
    assert [(part["path"], part["is_weights"]) for part in result["parts"]] == [
        ("run/model", True),
        ("optim", False),
        ("args", False),
    ]
    assert result["weights_only_blockers"] == ["argparse.Namespace"]
    (weights,) = result["weights"]
    assert weights["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    assert weights["bytes"] == 4 * weights["parameters"]
    assert weights["ties"] == [["words.embed.weight", "words.out.weight"]]
    assert weights["wrappers"] == ["DataParallel/DDP"]
    shallow = run_cli("inspect", "a.pth", "--select", "run/model", "--depth", 1, "--json").json[
        "result"
    ]
    assert [module["name"] for module in shallow["weights"][0]["modules"]] == ["words", "layers"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stats_read_the_data(save, run_cli, dtype):
    values = torch.randn(700_000).to(dtype)
    spoilt = torch.cat([values, torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype)])
    save({"w": spoilt, "none": torch.empty(0, 2)})

    result = run_cli("inspect", "a.pth", "--stats", "--json").json["result"]

    found, empty = (entry["stats"] for entry in result["weights"][0]["entries"])
    expected = {
        "min": values.min().item(),
        "max": values.max().item(),
        "mean": values.double().mean().item(),
    }
    assert found == pytest.approx({**expected, "nan": 1, "inf": 2})
    assert empty["mean"] is None and result["crcs_checked"] == 2
    assert run_cli("inspect", "a.pth", "--stats", "--json").codes == ["not-finite"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_stats_count_the_zeros_of_a_sparse_tensor(save, run_cli, layout):
    save({"w": torch.tensor([[0.0, 2], [6, 0]]).to_sparse(layout=layout)})
    result = run_cli("inspect", "a.pth", "--stats", "--json").json["result"]
    stats = result["weights"][0]["entries"][0]["stats"]
    assert stats == {"min": 0, "max": 6, "mean": 2, "nan": 0, "inf": 0}


def test_stats_look_at_the_optimizer_but_not_at_a_best_score(net, save, run_cli):
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    run = {"model": net.state_dict(), "best": torch.tensor(math.inf)}
    save({**run, "optimizer": optimizer.state_dict()})
    assert run_cli("inspect", "a.pth", "--stats", "--json").codes == []

    optimizer.state[net.stem.bias]["exp_avg_sq"][0] = math.nan
    save({**run, "optimizer": optimizer.state_dict()})
    (note,) = run_cli("inspect", "a.pth", "--stats", "--json").json["notes"]
    assert note["code"] == "not-finite" and "optimizer/state/1/exp_avg_sq" in note["message"]


def test_tensors_inside_other_entries_are_said_to_be_uncounted(save, run_cli):
    save({"fc.scale": torch.ones(1), "fc._packed_params": (torch.ones(30, 4), torch.ones(3))})
    (note,) = run_cli("inspect", "a.pth", "--json").json["notes"]
    assert note["code"] == "uncounted-tensors" and "123" in note["message"]


@pytest.mark.filterwarnings("ignore")
def test_torchs_packed_layers_are_counted_in_a_note(save, run_cli):
    model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(8, 4)))
    said = run_cli("inspect", save(model.state_dict()), "--json")
    assert "uncounted-tensors" in said.codes
    assert said.json["result"]["weights"][0]["parameters"] == 2  # its scale and its zero point
