"""One gate stands before every operation that writes, loads or runs weights."""

import dataclasses

import click
import pytest
import torch

import ckpttool
from ckpttool._base import codes
from ckpttool._cli.commands import cli
from ckpttool._cli.manual import COMMANDS
from ckpttool._weights import planning
from ckpttool._weights.steps.base import Applied, Step
from tests.models import Net, trained
from tests.oracle import assert_identical, snapshot

MODEL = "--model tests.models:Net"
RUN = f"{MODEL} --input-shape 2,3,8,8 --device cpu"
USES = [
    "fix part.pth -o out.pth",
    f"fix part.pth {MODEL} -o out.pth",
    "fix part.pth --like whole.pth -o out.pth",
    "fix part.pth --keep-container -o out.pth",
    f"fix part.pth --keep-container {MODEL} -o out.pth",
    "convert part.pth out.pth",
    "average whole.pth part.pth -o out.pth",
    f"validate part.pth {RUN}",
    f"best part.pth {MODEL} --data tests.test_contract:batches --device cpu -o out.pth",
    f"compare whole.pth part.pth {RUN}",
    f"port part.pth --from tests.models:Net {RUN} -o out.pth",
]
LOOKS = [
    "inspect part.pth",
    "diff part.pth whole.pth",
    f"diff part.pth {MODEL}",
    "history part.pth whole.pth",
    f"identify part.pth {MODEL}",
]


@pytest.fixture(autouse=True)
def part(save):
    save(trained().state_dict(), "whole.pth")
    return save({"model": trained().state_dict(), "mp_world_size": 2}, "part.pth")


def test_every_command_is_tried():
    assert {line.split()[0] for line in USES + LOOKS} == set(COMMANDS)


@pytest.mark.parametrize("line", USES)
def test_a_refusal_stops_it_and_allow_is_the_way_past(line, run_cli, tmp_path):
    error = run_cli(*line.split(), "--json", expect=2).json["error"]
    assert error["code"] == "one-rank" and not (tmp_path / "out.pth").exists()
    assert error["hint"].endswith("--allow one-rank")
    assert run_cli(*line.split(), "--allow", "one-shard", "--json", expect=2).error == "one-rank"
    notes = run_cli(*line.split(), "--allow", "one-rank", "--json").json["notes"]
    assert ("one-rank", "warning") in {(note["code"], note["level"]) for note in notes}


@pytest.mark.parametrize("line", LOOKS)
def test_commands_that_only_look_report_it(line, run_cli):
    assert "one-rank" in run_cli(*line.split(), "--json").codes


def test_the_library(part):
    before = snapshot(model := Net())
    for call in (ckpttool.load, lambda *a, **k: ckpttool.load_into(model, *a, **k)):
        assert_identical(model.state_dict(), before)
        with pytest.raises(ckpttool.CheckpointError) as caught:
            call(part)
        keywords = eval(f"dict({caught.value.hint[caught.value.hint.index('allow=') :]})")
        assert_identical(model.state_dict(), before)
        with pytest.warns(ckpttool.CheckpointWarning):
            call(part, **keywords)
    assert_identical(model.state_dict(), trained().state_dict())


@pytest.mark.parametrize("typed", ["ONE_RANK", "one-shard,one-rank", "one-rank, one-shard"])
def test_codes_as_people_type_them(typed, part, run_cli):
    run_cli("fix", part, "--allow", typed)
    with pytest.warns(ckpttool.CheckpointWarning):
        ckpttool.load(part, allow=typed)


@pytest.mark.parametrize("code", ["damaged", "limit", "output-is-input", "all", "one-rnak"])
def test_nothing_else_can_be_allowed(code, part, refusal):
    assert refusal("fix", part, "--allow", code) == "usage"


def test_no_code_is_both_a_refusal_and_an_error():
    assert codes.REFUSALS.keys().isdisjoint(codes.ERRORS)


def test_each_command_with_rules_for_keys_has_the_flag():
    for command in (cli.get_command(click.Context(cli), name) for name in COMMANDS):
        names = {option.name for option in command.params}
        assert ("allow" in names) == ("rename" in names)


def test_a_step_cannot_lose_a_key_in_silence(monkeypatch, tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Careless(Step):
        name = "careless"

        def apply(self, state):
            return Applied(state.but(entries={"weight": state.entries["weight"]}))

    monkeypatch.setattr(planning, "STEPS", [lambda rules: Careless()])
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load(torch.nn.Linear(2, 2).state_dict())
    assert caught.value.code == "internal"
