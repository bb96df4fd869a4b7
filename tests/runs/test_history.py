"""`history`, on runs that real optimizers made."""

import json
import math
import pickle
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from ckpttool._io.local import File
from tests.models import Language, Net, trained
from tests.oracle import flip_a_bit_of, pasted, snapshot


@pytest.fixture
def train(tmp_path):
    """Saves 12 epochs, each after `meddle(epoch, model, optimizer)`. Returns the weights."""

    def run(meddle=lambda *_: None):
        torch.manual_seed(0)
        (tmp_path / "run").mkdir()
        model, states = Net(), []
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        for epoch in range(1, 13):
            optimizer.zero_grad()
            model(torch.randn(8, 3, 8, 8)).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                meddle(epoch, model, optimizer)
            whole = {
                "model": nn.DataParallel(model).state_dict(),
                "optimizer": optimizer.state_dict(),
            }
            torch.save(
                {**whole, "epoch": epoch, "global_step": 50 * epoch}, tmp_path / f"run/e{epoch}.pth"
            )
            states.append(snapshot(model))
        return states

    return run


@pytest.fixture
def history(run_cli, tmp_path):
    def run(*arguments, expect=0):
        arguments = arguments or sorted(f"run/{path.name}" for path in (tmp_path / "run").iterdir())
        text = run_cli("history", *arguments, expect=expect).stdout
        done = run_cli("history", *arguments, "--json", expect=expect)
        assert text.endswith(f"{done.json['result']['last_sound'] or 'sound'}\n")
        return {**done.json["result"], "codes": done.codes, "text": text}

    return run


def share(now, before, keys):
    a, b = (torch.cat([state[key].double().flatten() for key in keys]) for state in (now, before))
    return float((a - b).norm() / b.norm())


def test_a_sound_run_is_measured_as_torch_measures_it(train, history):
    states, found = train(), history()
    assert [(row["epoch"], row["step"]) for row in found["files"]] == [
        (n, 50 * n) for n in range(1, 13)
    ]
    assert (found["last_sound"], found["first_unsound"], found["codes"]) == (
        "run/e12.pth",
        None,
        [],
    )
    names = [name for name, _ in Net().named_parameters()]
    for row, now, before in zip(found["files"][1:], states[1:], states, strict=False):
        layers = {name.rpartition(".")[0] for name in names}
        own = {layer: share(now, before, [f"{layer}.weight", f"{layer}.bias"]) for layer in layers}
        assert row["moved"] == pytest.approx(share(now, before, names), rel=1e-4)
        assert row["layer"] == max(own, key=own.get)
    assert history("run")["files"] == found["files"]


def test_a_jump_and_then_nan(train, history):
    def meddle(epoch, model, _):
        if epoch == 7:
            model.head.weight.mul_(3)
        if epoch == 10:
            model.blocks[1][0].weight[0, 0] = math.nan

    train(meddle)
    found = history(expect=1)
    assert [row["epoch"] for row in found["files"] if row["jump"]] == [7]
    assert found["files"][6]["layer"] == "head" and found["codes"] == ["sudden-jump"]
    assert (found["first_unsound"], found["first_layer"]) == ("run/e10.pth", "blocks.1.0")
    assert found["files"][9]["not_finite"] == [{"key": "blocks.1.0.weight", "nan": 1, "inf": 0}]
    assert found["last_sound"] == "run/e9.pth"


def test_infinity_in_the_optimizer(train, history):
    train(
        lambda n, model, adam: n == 4 and adam.state[model.stem.bias]["exp_avg_sq"].fill_(math.inf)
    )
    found = history(expect=1)
    assert (found["last_sound"], found["first_layer"]) == (
        "run/e3.pth",
        "optimizer/state/1/exp_avg_sq",
    )
    assert history("run", "--select", "model", expect=1)["last_sound"] == "run/e3.pth"


def test_damaged_files_are_rows(train, history, tmp_path):
    states = train()
    flip_a_bit_of(states[2]["head.weight"], tmp_path / "run/e3.pth")
    (tmp_path / "run/e12.pth").write_bytes((tmp_path / "run/e12.pth").read_bytes()[:999])
    (tmp_path / "run/e5.pth").write_bytes(b"")
    torch.save({"state": {}, "param_groups": []}, tmp_path / "run/optimizer.pth")
    found = history(expect=1)
    errors = [row["error"]["code"] for row in found["files"] if row["error"]]
    assert errors == ["damaged", "empty", "truncated", "no-weights"]
    assert (found["first_unsound"], found["last_sound"]) == ("run/e3.pth", "run/e11.pth")
    assert found["files"][3]["moved"] > 0 and found["files"][-1]["sound"] is None


def test_a_longer_pause_is_no_jump(train, history):
    train(lambda epoch, model, _: [p.add_(0.01) for p in model.parameters()])
    assert history(*(f"run/e{n}.pth" for n in (1, 2, 3, 12)))["codes"] == []


def test_each_file_is_read_at_most_twice(save, run_cli, monkeypatch, tmp_path):
    for n in range(4):
        moments = {"state": {0: {"exp_avg": torch.randn(1 << 19)}}, "param_groups": []}
        save(
            {
                "model": {
                    "a.weight": torch.randn(1 << 20),
                    "b.weight": torch.randn(1024, 1024).t(),
                },
                "adam": moments,
            },
            f"{n}.pth",
        )
    real, read = File._fetch, {}

    def fetch(file, start, size):
        read[file.name] = read.get(file.name, 0) + size
        return real(file, start, size)

    monkeypatch.setattr(File, "_fetch", fetch)
    run_cli("history", *(f"{n}.pth" for n in range(4)))
    assert [round(size / (1 << 20)) for size in read.values()] == [18, 18, 18, 10]


def test_a_choice_of_weights_is_the_users(save, run_cli, history, refusal):
    files = [
        save({"model": trained(n).state_dict(), "ema": trained().state_dict()}, f"{n}.pth")
        for n in (1, 2)
    ]
    assert refusal("history", *files) == "ambiguous-weights"
    assert history(*files, "--select", "ema")["files"][1]["moved"] == 0
    assert refusal("history", *files, "--select", "ema", "--exclude", "typo") == "bad-rule"
    assert refusal("history", "gone*.pth") == "not-found"


def test_infinity_by_design(save, history):
    state = {"fc.weight": torch.ones(2), "attn.mask": torch.full([2], -math.inf)}
    history(save(state))
    text = history(save({**state, "loss.floor": state["attn.mask"].clone()}), expect=1)["text"]
    history("a.pth", *pasted(text, "--exclude", 1))


def test_other_keys_ties_and_dtypes(save, history):
    model = trained(factory=Language)
    save(model.state_dict(), "step_1.pth")
    save({**model.bfloat16().state_dict(), "new.weight": torch.ones(2) * 3e38}, "step_2.pth")
    found = history("step_2.pth", "step_1.pth")
    assert found["codes"] == ["keys-changed"] and 0 < found["files"][1]["moved"] < 0.004
    assert [row["step"] for row in found["files"]] == [1, 2]


def test_the_folders_of_trainer(history, tmp_path):
    for step in (500, 1000):
        (folder := tmp_path / f"run/checkpoint-{step}").mkdir(parents=True)
        save_file(trained(step).state_dict(), folder / "model.safetensors")
        (folder / "trainer_state.json").write_text(
            json.dumps({"epoch": step / 400, "global_step": step})
        )
        moment = torch.full([2], math.nan if step > 500 else 0.0)
        torch.save({"state": {0: {"exp_avg": moment}}, "param_groups": []}, folder / "optimizer.pt")
    found = history("run", expect=1)
    assert [(row["epoch"], row["sound"]) for row in found["files"]] == [(1.25, True), (2.5, False)]


def test_best_and_last_go_where_they_were_saved(train, history, tmp_path):
    train(lambda epoch, model, _: epoch == 8 and model.head.bias.fill_(math.nan))
    for name, epoch in {"best": 4, "checkpoint": 12, "model_best": 2}.items():
        shutil.copy(tmp_path / f"run/e{epoch}.pth", tmp_path / f"run/{name}.pth")
    (tmp_path / "run/config.json").write_text('{"lr": 1}')
    (tmp_path / "run/log.txt").write_text("loss 0.1")
    found = history(expect=1)
    rows = [row for row in found["files"] if row["sound"] is not None]
    assert [row["epoch"] for row in rows] == sorted([*range(1, 13), 2, 4, 12])
    assert (found["last_sound"], found["first_unsound"]) == ("run/e7.pth", "run/e8.pth")
    assert {row["moved"] for row in rows if not row["sound"]} == {None} and found["codes"] == []


def test_the_order_of_names(save, history):
    def epochs(*names):
        found = history(*(save({"w.weight": torch.ones(2)}, name).name for name in names))
        return [row["epoch"] for row in found["files"]], found["codes"]

    assert epochs("loss_0.9_epoch_1.pth", "loss_0.1_epoch_3.pth", "loss_nan_epoch_2.pth") == (
        [1, 2, 3],
        [],
    )
    assert epochs("a_epoch_9.pth", "b_epoch_1.pth") == ([9, 1], ["out-of-order"])


def test_jumps_that_the_usual_movement_cannot_show(train, history):
    def meddle(epoch, model, _):
        if epoch == 5:
            model.norm.running_var += 1e20
        if epoch == 12:
            model.head.weight *= 1e6

    train(meddle)
    found = history()
    assert [row["epoch"] for row in found["files"] if row["jump"]] == [5, 12]
    assert found["before_jump"] == "run/e4.pth"
    assert history("run/e11.pth", "run/e12.pth")["codes"] == ["sudden-jump"]


def test_an_average_that_starts_late(save, history, net):
    save({"model": net.state_dict()}, "1.pth")
    save({"model": net.state_dict(), "ema": trained(1).state_dict()}, "2.pth")
    assert [row["sound"] for row in history("1.pth", "2.pth", "--select", "ema")["files"]] == [
        None,
        True,
    ]


@pytest.mark.parametrize("suffix", [".pth", ".th", ".pth.gz", ".model", ".pkl", ""])
@pytest.mark.parametrize("is_link", [False, True])
def test_no_empty_file_or_dead_link_is_passed_over(suffix, is_link, run_cli, tmp_path):
    (run := tmp_path / "run").mkdir()
    for epoch in (1, 2):
        torch.save(trained().state_dict(), run / f"e{epoch}{suffix}")
    (run / "errors.log").touch()
    (run / "scores.pkl").write_bytes(pickle.dumps({"loss": 0.5}))
    run_cli("history", run)
    bad = run / f"e3{suffix}"
    bad.symlink_to("gone") if is_link else bad.touch()
    for sources in ([run], sorted(run.iterdir())):
        found = run_cli("history", *sources, "--json", expect=1).json["result"]
        assert (found["first_unsound"], found["last_sound"]) == (str(bad), str(run / f"e2{suffix}"))
