"""`ckpttool validate --data-parallel`."""

import importlib
from pathlib import Path

import pytest
import torch

from tests.oracle import CAN_SCRIPT
from tests.validate import hazard_models
from tests.validate.running import spec

WARNINGS = {"buffer-diverges", "needs-cuda", "shared-storage", "scalar-output"}


@pytest.fixture
def probe(validate, tmp_path):
    def run(model, *flags, rows=8, exit_code=0):
        torch.save(model().state_dict(), tmp_path / "net.pth")
        flags += ("--input-shape", f"{rows},6", "--data-parallel")
        name = f"hazard_models:{model.__name__}"
        return validate(tmp_path / "net.pth", *flags, model=name, exit_code=exit_code)

    return run


@pytest.mark.parametrize(("model", "code"), hazard_models.FAULTY.items())
def test_hazard_is_found_with_its_line_and_remedy(probe, model, code):
    # A bare .cuda() only warns, but fails the forward check on the CPU.
    found = probe(model, exit_code=0 if code in WARNINGS - {"needs-cuda"} else 1)

    (hazard,) = found.hazards
    assert hazard["code"] == code and found.notes[code]["hint"]
    assert found.checks["data-parallel"]["status"] == ("passed" if code in WARNINGS else "failed")
    if code != "shared-storage":
        file, _, line = hazard["source"].rpartition(":")
        assert Path(file).read_text().splitlines()[int(line) - 1].endswith("# the fault")
        assert hazard["source"] in found.notes[code]["message"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("model", hazard_models.SOUND)
def test_sound_model_has_no_finding(probe, model):
    if model is hazard_models.scripted and not CAN_SCRIPT:
        pytest.skip("this torch cannot make TorchScript")
    found = probe(model, exit_code=0)
    assert found.checks["data-parallel"]["detail"] == "no findings in training and eval mode"


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_batch_too_small_to_halve_still_shows_divergence(probe, rows):
    assert "buffer-diverges" in probe(hazard_models.Accumulates, rows=rows).notes


def test_line_in_a_repeated_block_is_one_finding_at_the_first_module(probe):
    found = probe(hazard_models.nested, exit_code=1)
    assert [hazard["module"] for hazard in found.hazards] == ["1.0"]
    assert found.notes["host-tensor"]["message"].startswith("1.0 (MakesHostTensor)")


def test_failure_that_is_not_replications_is_inconclusive(probe):
    found = probe(hazard_models.NeedsTargets)
    assert "training needs targets" in found.notes["probe-inconclusive"]["message"]
    assert found.checks["data-parallel"]["detail"] == "no findings in eval mode"


def test_forwards_own_lines_are_outside_the_replicas(probe):
    flags = ("--forward", spec("hazard_models:loss_outside"))
    assert probe(hazard_models.Plain, *flags).hazards == []
    assert "buffer-rebound" in probe(hazard_models.Rebinds, *flags, exit_code=1).notes


@pytest.mark.parametrize("change", ["a name is gone", "a name means something else"])
def test_a_torch_that_the_probe_cannot_drive_is_a_skipped_check(
    saved, validate, monkeypatch, change
):
    replicate = importlib.import_module("torch.nn.parallel.replicate")
    if change == "a name is gone":
        monkeypatch.delattr(replicate, "_broadcast_coalesced_reshape")
    else:
        monkeypatch.setattr(replicate, "replicate", lambda *_, **__: [torch.nn.Identity()])
    found = validate(saved.path, "--input-shape", "4,2,6,6", "--data-parallel")
    assert found.checks["data-parallel"]["status"] == "skipped"
    assert "probe-inconclusive" in found.notes and found.hazards == []
