"""`ckpttool validate --memory`."""

import pytest
import torch

from tests.validate import models
from tests.validate.running import spec

FLAGS = ("--input-shape", "4,2,34,34", "--memory")
FIRST_INPUT = 4 * 4 * 32 * 32 * 4  # bytes that reach the first norm layer


@pytest.mark.parametrize(("norm", "copies"), [("batch", 1), ("group", 1), ("manual", 3)])
def test_hand_written_group_norm_saves_three_copies_of_its_input(saved, validate, norm, copies):
    torch.save(models.Net(norm=norm).state_dict(), saved.path)
    memory = validate(saved.path, *FLAGS, "--model-arg", f"norm={norm}").memory

    layers = {row["name"]: row for row in memory["layers"]}
    assert layers["first"]["input_bytes"] == FIRST_INPUT
    assert layers["first"]["bytes"] == pytest.approx(copies * FIRST_INPUT, rel=0.01)
    (norms,) = (row for row in memory["types"] if row["type"] == layers["first"]["type"])
    assert (norms["layers"], norms["bytes"]) == (
        2,
        layers["first"]["bytes"] + layers["second"]["bytes"],
    )
    assert memory["bytes"] == sum(row["bytes"] for row in memory["types"])


def test_each_storage_counts_once_and_weights_never(saved, validate):
    layers = {row["name"]: row["bytes"] for row in validate(saved.path, *FLAGS).memory["layers"]}
    assert layers["stem"] == 4 * 2 * 34 * 34 * 4
    assert layers[""] == FIRST_INPUT and "mix" not in layers  # tanh saved mix's input first


def test_table_shows_bars_and_the_operations_that_saved(saved, run_cli):
    torch.save(models.Net(norm="manual").state_dict(), saved.path)
    flags = ("--model", spec("Net"), "--model-arg", "norm=manual", "--device", "cpu", *FLAGS)
    lines = run_cli("validate", saved.path, *flags).stdout.splitlines()
    row = next(line for line in lines if line.startswith("ManualGroupNorm"))
    assert all(text in row for text in ("3.0x", "###", "var", "div", "mul"))
