"""Results that go back into training: `keep_container`, and a run's folder as the source."""

import shlex
import warnings

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn

import ckpttool
from tests.best import task
from tests.best.task import SPEC, accuracy, loaded, write_run
from tests.oracle import assert_identical, stock_load

pytestmark = pytest.mark.filterwarnings("ignore::ckpttool.CheckpointWarning")


def whole(raw, ema, epoch):
    state = nn.DataParallel(loaded(raw)).state_dict(keep_vars=True)
    return {"epoch": epoch, "model": state, "ema": ema, "val_loss": 1 / (1 + epoch)}


def test_an_average_stands_in_for_its_last_input(run_cli, tmp_path):
    paths = write_run(tmp_path / "run", whole)
    line = "average", "run", "--select", "model"
    run_cli(*line, "-o", "bare.pth")

    said = run_cli(*line, "--keep-container", "-o", "m.pth", "--json")

    kept, last = stock_load(tmp_path / "m.pth"), stock_load(paths[-1])
    model = nn.DataParallel(task.net())
    model.load_state_dict(kept["model"])
    assert_identical(model.module.state_dict(), stock_load(tmp_path / "bare.pth"))
    assert_identical(kept["ema"], last["ema"])
    assert kept["epoch"] == 7 and isinstance(kept["model"]["module.0.weight"], nn.Parameter)
    hint = next(note["hint"] for note in said.json["notes"] if note["code"] == "bn-stale")
    hint = hint.replace("your_model.py:Net", f"{SPEC}net")
    run_cli(*shlex.split(hint.replace("your_data.py:loader", f"{SPEC}training"))[1:])
    update_bn(task.training(), model)
    renewed = stock_load(tmp_path / "m.bn.pth")
    assert renewed["epoch"] == 7
    torch.testing.assert_close(renewed["model"], model.state_dict(), atol=0, rtol=0.05)


def test_what_a_container_cannot_hold_is_refused(refusal, tmp_path):
    names = [key for key, _ in task.net().named_parameters()]
    write_run(
        tmp_path / "run", lambda raw, ema, _: {"model": raw, "ema": {k: ema[k] for k in names}}
    )
    line = "average", "run", "--keep-container", "--select"
    assert refusal(*line, "model", "-o", "m.safetensors") == "usage"
    assert refusal(*line, "model", "--rename", "0", "a", "-o", "m.pth") == "usage"
    assert refusal(*line, "ema", "-o", "m.pth") == "unsupported-value"
    assert not (tmp_path / "m.pth").exists()


def test_validate_and_history_take_the_folder(run_cli, tmp_path):
    paths = write_run(tmp_path / "run", whole, count=3)
    flags = "--select", "model", "--json"
    files = run_cli("validate", "run", "--model", f"{SPEC}net", *flags).json["result"]["files"]
    assert [tmp_path / one["input"] for one in files] == paths
    files = run_cli("history", "run", *flags).json["result"]["files"]
    assert [one["scores"] for one in files] == [{"val_loss": 1 / n} for n in (1, 2, 3)]


def test_history_shows_the_scores_in_names_and_in_a_trainers_log(tmp_path):
    raw = task.epochs()[0][0]
    torch.save(raw, named := tmp_path / "epoch=3-val_acc=0.75.ckpt")
    (folder := tmp_path / "checkpoint-4").mkdir()
    torch.save(raw, folder / "pytorch_model.bin")
    log = '[{"step": 2, "eval_loss": 9}, {"step": 4, "eval_loss": 0.5, "eval_runtime": 3}]'
    (folder / "trainer_state.json").write_text(f'{{"global_step": 4, "log_history": {log}}}')
    found = [ckpttool.history(one) for one in (named, folder)]
    scores = [one.to_dict()["files"][0]["scores"] for one in found]
    assert scores == [{"val_acc": 0.75}, {"eval_loss": 0.5}] and "0.75" in str(found[0])


def test_a_lightning_run_with_swa_opens_with_the_reported_score(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = task.net()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, _):
            self.log("train_loss", loss := nn.functional.cross_entropy(self(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.5, momentum=0.8)

    callbacks = [
        lightning.callbacks.StochasticWeightAveraging(1.5, swa_epoch_start=3, device=None),
        lightning.callbacks.ModelCheckpoint(tmp_path, monitor="train_loss", save_top_k=-1),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = lightning.Trainer(max_epochs=8, callbacks=callbacks, accelerator="cpu", **quiet)
        loader = torch.utils.data.DataLoader(task.batches(*task.samples(256, 1), 16), None)
        trainer.fit(Module(), loader)

    for number, model in enumerate((Module, task.net)):
        options = {"bn_data": task.training(), "keep_container": True, "device": "cpu"}
        output = tmp_path.parent / f"lightning{number}.ckpt"
        found = ckpttool.best(tmp_path, model, task.validation(), output=output, **options)

        opened = Module.load_from_checkpoint(output, map_location="cpu")
        assert accuracy(opened, task.validation()) == found.winner.score
        assert any("average_model_state" in one["path"] for one in found.to_dict()["candidates"])
    rows = ckpttool.history(tmp_path, select="state_dict").to_dict()["files"]
    assert all("train_loss" in row["scores"] for row in rows)


@pytest.mark.parametrize("select", [None, "ema"])
def test_whichever_set_a_trainer_loads_is_the_winner(tmp_path, select):
    teacher = task.net().state_dict()
    write_run(tmp_path / "run", lambda raw, ema, _: {"model": raw, "ema": ema, "t": teacher}, 3)
    options = {"bn_data": task.training(), "output": tmp_path / "b.pth", "select": select}
    found = ckpttool.best(
        tmp_path / "run", task.net, task.validation(), keep_container=True, device="cpu", **options
    )
    kept = stock_load(tmp_path / "b.pth")
    assert_identical(kept.pop("t"), teacher)
    for state in kept.values():
        assert accuracy(loaded(state), task.validation()) == found.winner.score


def test_a_runs_copies_count_once_and_nothing_there_is_replaced(run_cli, refusal, tmp_path):
    paths = write_run(tmp_path / "run", count=3)
    (tmp_path / "run/model_best.pth").write_bytes(paths[0].read_bytes())
    (notes := tmp_path / "run/notes").write_text("mine")
    run_cli("average", "run", "-o", "folder.pth"), run_cli("average", *paths, "-o", "files.pth")
    assert_identical(*(stock_load(tmp_path / name) for name in ("folder.pth", "files.pth")))
    flags = "--model", f"{SPEC}net", "--data", f"{SPEC}validation", "--device", "cpu"
    found = run_cli("best", "run", *flags, "--json").json["result"]
    assert found["last_epoch"]["members"] == ["run/epoch7.pth"]
    assert refusal("best", "run", *flags, "-o", notes, "--force") == "output-is-input"
    assert refusal("average", "run", "-o", notes, "--force") == "output-is-input"
