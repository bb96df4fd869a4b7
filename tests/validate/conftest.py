from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.validate import models
from tests.validate.running import spec


@pytest.fixture
def saved(tmp_path):
    """A net with stale statistics, and the file to which its DataParallel wrapper was saved."""
    torch.manual_seed(0)
    net = models.Net()
    net(models.images(4, seed=1))
    path = tmp_path / "net.pth"
    torch.save(nn.DataParallel(net).state_dict(), path)
    return SimpleNamespace(net=net, path=path, out=tmp_path / "net.bn.pth")


@pytest.fixture
def validate(run_cli):
    """Run `validate --json`, by default on the CPU, and index what it printed."""

    def run(path, *flags, model="Net", data=None, device="cpu", exit_code=0):
        flags += ("--model", spec(model), "--json")
        flags += ("--data", spec(data)) if data else ()
        flags += ("--device", device) if device else ()
        done = run_cli("validate", path, *flags, expect=exit_code)
        document = done.json
        assert document["ok"] == (exit_code == 0)
        result = document["result"] or {}
        return SimpleNamespace(
            **result | {"checks": {check["name"]: check for check in result.get("checks", ())}},
            all_checks=result.get("checks"),
            error=document["error"],
            notes={note["code"]: note for note in document["notes"]},
            stderr=done.stderr,
        )

    return run
