"""`best`, judged by stock torch."""

import io
import math
import shlex

import pytest
import torch
from torch import nn

import ckpttool
from tests.best import task
from tests.best.task import SPEC, accuracy, loaded, write_run
from tests.oracle import assert_identical, flip_a_bit_of, snapshot, stock_load

pytestmark = pytest.mark.filterwarnings("ignore::ckpttool.CheckpointWarning")

MODEL = "--model", f"{SPEC}net", "--device", "cpu"
DATA = *MODEL, "--data", f"{SPEC}validation"
BOTH = *DATA, "--bn-data", f"{SPEC}training"


def best(sources, model=task.net, **options):
    options = {"bn_data": task.training(), "device": "cpu"} | options
    return ckpttool.best(sources, model, options.pop("data", task.validation()), **options)


def codes(result):
    return [note.code for note in result.notes]


def error_of(*args, **options):
    with pytest.raises(ckpttool.CheckpointError) as raised:
        best(*args, **options)
    return raised.value.code


def flat(raw, ema, epoch):
    return {f"{top}.{k}": v for top, own in (("model", raw), ("ema", ema)) for k, v in own.items()}


def parameters_of(state):
    return {key: state[key] for key, _ in task.net().named_parameters()}


LAYOUTS = {
    "bare": lambda raw, ema, epoch: raw,
    "wrapped": lambda raw, ema, epoch: {"net": {f"module.{k}": v for k, v in raw.items()}},
    "half": lambda raw, ema, epoch: loaded(raw).bfloat16().state_dict(),
    "prefixed": lambda raw, ema, epoch: {f"model.{key}": value for key, value in raw.items()},
    "ema": lambda raw, ema, epoch: {"model": raw, "ema": ema, "epoch": epoch},
    "swapped": lambda raw, ema, epoch: {"model": ema, "ema": raw},
    "no buffers": lambda raw, ema, epoch: {"model": raw, "ema": parameters_of(ema)},
    "list": lambda raw, ema, epoch: {"model": raw, "ema": [*parameters_of(ema).values()]},
    "flat": flat,
    "twice": lambda raw, ema, epoch: {
        key.replace("ema.", "teacher.").replace("model.", "student."): value
        for key, value in flat(raw, ema, epoch).items()
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_file_scores_what_was_reported_and_the_commands_remake_it(run_cli, tmp_path, layout):
    paths = write_run(tmp_path / "run", LAYOUTS[layout])

    said = run_cli("best", "run", *BOTH, "--test-data", f"{SPEC}held_out", "-o", "b.pth", "--json")

    found, winner = said.json["result"], loaded(tmp_path / "b.pth")
    assert found["winner"]["score"] == accuracy(winner, task.validation())
    assert found["test"]["winner"] == accuracy(winner, task.held_out())
    assert found["test"]["winner"] > accuracy(loaded(task.epochs()[-1][0]), task.held_out()) + 0.02
    assert found["passes"] <= 5 * len(paths) and found["inputs"][-1] == "run/epoch12.pth"
    sets = {one["path"] for one in found["candidates"]}
    assert len(sets) == (1 if layout in ("bare", "wrapped", "half", "prefixed") else 2)
    for line in found["commands"]:
        run_cli(*shlex.split(line)[1:])
    assert_identical(stock_load(tmp_path / "remade.pth"), stock_load(tmp_path / "b.pth"))


def test_without_training_data_it_says_what_was_not_tried(run_cli, tmp_path):
    write_run(tmp_path / "run", LAYOUTS["prefixed"])
    said = run_cli("best", "run", *DATA, "-o", "b.pth", "--json")
    assert "untried" in said.codes
    assert not any(one["new_statistics"] for one in said.json["result"]["candidates"])
    for line in said.json["result"]["commands"]:
        run_cli(*shlex.split(line)[1:])
    assert_identical(stock_load(tmp_path / "remade.pth"), stock_load(tmp_path / "b.pth"))


def test_a_live_model_gets_the_winner_and_the_report_names_it(tmp_path):
    paths, model = write_run(tmp_path), task.net()
    sources = [io.BytesIO(path.read_bytes()) for path in paths]
    found = best(sources, model, output=tmp_path / "best.out")
    assert_identical(model.state_dict(), stock_load(tmp_path / "best.out"))
    assert model.training and found.winner.name in str(found)
    assert [one.score for one in found.candidates] == sorted(
        (one.score for one in found.candidates), reverse=True
    )


def test_the_sampling_error_is_that_of_a_share(tmp_path):
    winner = best(write_run(tmp_path, count=2)).to_dict()["winner"]
    share = winner["score"]
    assert winner["score_error"] == pytest.approx(math.sqrt(share * (1 - share) / 299))


def test_on_equal_scores_the_simplest_wins_and_no_gain_is_claimed(tmp_path):
    raw = task.epochs()[-1][0]
    write_run(tmp_path, lambda _, ema, epoch: raw | {"3.bias": raw["3.bias"] + epoch}, count=4)
    found = best(tmp_path, bn_data=None).to_dict()
    assert len({one["score"] for one in found["candidates"]}) == 1 < len(found["candidates"])
    assert found["winner"] == found["last_epoch"] and not found["winner"]["clear"]


def test_a_copy_of_a_file_counts_once(tmp_path):
    paths = write_run(tmp_path, count=3)
    (tmp_path / "last.pth").write_bytes(paths[-1].read_bytes())
    found = best(tmp_path)
    assert "candidate-left-out" in codes(found)
    assert max(len(one.members) for one in found.candidates) == 3


def test_unsound_files_are_named_and_never_win(tmp_path):
    paths = write_run(tmp_path, LAYOUTS["ema"])
    raw, ema = task.epochs()[-1]
    paths[-1].write_bytes(paths[-1].read_bytes()[:900])
    flip_a_bit_of(task.epochs()[-2][1]["0.weight"], paths[-2])
    torch.save({"model": raw, "ema": ema | {"0.bias": ema["0.bias"] * math.nan}}, paths[-3])
    torch.save(task.net(5).state_dict(), paths[-4])
    torch.save(raw | {"0.weight": raw["0.weight"] * 1e37}, paths[-5])

    found, model = best(paths), task.net()

    assert {m for one in found.candidates for m in one.members} == set(map(str, paths[:3]))
    assert codes(found).count("file-left-out") == 4 and paths[-5].name in str(found)
    before = snapshot(model)
    assert error_of(paths[3:], model, output=tmp_path / "out.pth") == "no-winner"
    assert error_of(paths[4], model) == "mismatch"
    assert_identical(model.state_dict(), before)
    assert not (tmp_path / "out.pth").exists()


def test_a_set_of_another_model_is_named_and_left_out(tmp_path):
    other = nn.Sequential(nn.Conv1d(9, 9, 3)).state_dict()
    found = best(write_run(tmp_path, lambda raw, ema, epoch: {"g": raw, "d": other}, count=2))
    assert codes(found).count("candidate-left-out") == 1


def test_the_data_that_chooses_serves_for_nothing_else(tmp_path, refusal):
    paths, data = write_run(tmp_path, count=2), task.validation()
    assert error_of(paths, data=data, bn_data=data) == "usage"
    assert error_of(paths, data=iter(data)) == "usage"
    assert refusal("best", *paths, *DATA, "--test-data", f"{SPEC}validation") == "usage"
    assert refusal("best", *paths, *DATA, "-o", paths[0], "--force") == "output-is-input"


def test_training_data_that_spoils_statistics_is_refused(tmp_path):
    paths = write_run(tmp_path, count=2)
    assert error_of(paths, bn_data=task.validation()) == "sorted-batches"


def test_an_error_that_is_taken_for_a_score_is_refused(run_cli, tmp_path):
    write_run(tmp_path / "run", count=3)
    line = "best", "run", *DATA, "--metric", f"{SPEC}error_rate", "--json"
    refused = run_cli(*line, expect=2)
    assert refused.error == "metric-direction"
    flag = refused.json["error"]["hint"].split()[1].rstrip(";")
    by_error, by_accuracy = (
        run_cli(*own).json["result"]["winner"]
        for own in ([*line, flag], ["best", "run", *DATA, "--json"])
    )
    assert by_error["members"] == by_accuracy["members"]
    assert by_error["score"] == pytest.approx(1 - by_accuracy["score"], abs=1e-6)


def test_targets_that_are_no_classes_are_scored_by_the_loss(tmp_path):
    x = task.samples(50, 4)[0]
    data, model = task.batches(x, x[:, :4], 32), task.net()
    found = best(write_run(tmp_path, count=2), model, data=data, bn_data=None)
    assert found.to_dict()["metric"] == {"name": "loss", "lower_is_better": True}
    assert found.winner.score == pytest.approx(nn.functional.mse_loss(*task.outputs(model, data)))
    assert error_of(tmp_path, data=[x], bn_data=None) == "no-score"


def test_two_workers_choose_as_one_does(run_cli, tmp_path):
    pytest.importorskip("torchmetrics")
    write_run(tmp_path / "run", count=4)
    flags = *BOTH, "--metric", f"{SPEC}area_under_curve", "--json"
    one, two = (
        run_cli("best", "run", *flags, "--device", on, "-o", f"{len(on)}.pth").json["result"]
        for on in ("cpu", "cpu,cpu")
    )
    assert one["winner"]["members"] == two["winner"]["members"]
    for field in ("score", "score_error", "gain_error"):
        assert one["winner"][field] == pytest.approx(two["winner"][field], abs=1e-5)
    torch.testing.assert_close(*(stock_load(tmp_path / name) for name in ("3.pth", "7.pth")))


class Caching(nn.Sequential):
    """In eval mode it goes on using the first bias that it saw."""

    def __init__(self):
        super().__init__(*task.net())
        self.bias = None

    def train(self, mode=True):
        self.bias = None if mode else self[3].bias.detach().clone()
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + 9 * (self[3].bias if self.bias is None else self.bias)


def test_what_a_live_model_made_of_its_old_weights_is_not_used(tmp_path):
    model, fresh = Caching().eval(), Caching()
    found = best(write_run(tmp_path, count=2), model, output=tmp_path / "best.out")
    fresh.load_state_dict(stock_load(tmp_path / "best.out"))
    assert not model.training and torch.equal(model.bias, fresh.eval().bias)
    assert found.winner.score == accuracy(fresh, task.validation())


def test_frozen_statistics_are_not_called_new(tmp_path):
    model = task.net()

    class Frozen(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    model[1] = Frozen(24)
    found = best(write_run(tmp_path, count=2), model).to_dict()
    assert not any(one["new_statistics"] for one in found["candidates"])


def test_the_file_for_an_averaged_model_is_bare(tmp_path):
    model = torch.optim.swa_utils.AveragedModel(task.net())
    best(write_run(tmp_path, count=2), model, output=tmp_path / "best.out")
    assert_identical(stock_load(tmp_path / "best.out"), model.module.state_dict())


def orthogonal():
    return nn.utils.parametrizations.orthogonal(nn.Linear(4, 4))


def test_an_orthogonal_layer_fits_its_own_file(save, run_cli):
    run_cli("fix", save(orthogonal().state_dict()), "--model", f"{__name__}:orthogonal")
