"""Accuracy and its bar, several files or none, named inputs, and drift that points to the code."""

import copy

import pytest
import torch
from torch import nn

from tests.oracle import flip_a_bit_of, pasted, stock_load
from tests.port.models import trained

HERE = "tests.validate.test_quality"
BUILDS = []


def net(norm=True, activation="ReLU"):
    BUILDS.append(norm)
    stages = (
        nn.Sequential(nn.Linear(4, 4), *[nn.BatchNorm1d(4)] * norm, getattr(nn, name)())
        for name in ("ReLU", activation, "ReLU")
    )
    return nn.Sequential(*stages, nn.Dropout(), nn.Linear(4, 3))


def batches(labelled=True):
    """More than the sample that BatchNorm's report takes, of uneven sizes, and to be read once."""
    generator = torch.Generator().manual_seed(0)
    for number in range(40):
        x = torch.randn(60 + number % 7, 4, generator=generator)
        yield (x, x[:, :3].argmax(1)) if labelled else x


def accuracy(model):
    right = torch.cat([model.eval()(x).argmax(1) == y for x, y in batches()])
    return int(right.sum()) / len(right)


@pytest.fixture(scope="module")
def learnt():
    torch.manual_seed(1)
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(4):
        for x, y in batches():
            optimizer.zero_grad(), nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    torch.optim.swa_utils.update_bn(batches(), model)
    return model


@pytest.fixture
def stale(learnt):
    model = copy.deepcopy(learnt)
    model[0][1].running_mean += 2
    model[2][1].running_mean += 1
    return model


@pytest.fixture
def check(run_cli):
    def run(*flags, model="net", data="batches", device="cpu", expect=0):
        flags += ("--data", f"{HERE}:{data}") if data else ()
        flags += ("--model", f"{HERE}:{model}", "--device", device, "--json")
        return run_cli("validate", *flags, expect=expect)

    return run


def statuses(result):
    return {one["name"]: one["status"] for one in result["checks"]}


@pytest.mark.parametrize(
    "flags", [(), ("--bn-method", "torch"), ("--model-arg", "norm=False"), ("--update-bn",)]
)
def test_accuracy_is_that_of_the_file_on_all_batches(check, save, stale, flags):
    model = trained(net(False)) if "norm=False" in flags else stale
    found = check(save(model.state_dict()), *flags).json["result"]["accuracy"]
    assert (found["share"], found["batches"]) == (accuracy(model), 40)


def test_scoring_leaves_the_new_statistics_as_torch_makes_them(check, save, stale):
    check(save(stale.state_dict()), "--update-bn", "--bn-method", "torch")
    torch.optim.swa_utils.update_bn(batches(), stale)
    torch.testing.assert_close(stock_load("a.bn.pth"), stale.state_dict())


def test_workers_pool_their_counts(check, save):
    flags = save((model := trained(net(False))).state_dict()), "--model-arg", "norm=False"
    assert check(*flags, device="cpu,cpu").json["result"]["accuracy"]["share"] == accuracy(model)


def test_the_bar(check, save, learnt):
    path, share = save(learnt.state_dict()), accuracy(learnt)
    check(path, "--min-accuracy", share)
    failed = check(path, "--min-accuracy", share + 1e-3, expect=1)
    assert statuses(failed.json["result"])["accuracy"] == "failed"
    check(path, "--min-accuracy", 0, "--data-arg", "labelled=False", expect=1)
    assert check(path, "--data-arg", "labelled=False").json["result"]["accuracy"] is None
    assert check(path, "--min-accuracy", 95, expect=2).error == "usage"
    assert check(path, "--min-accuracy", 0, data=None, expect=2).error == "usage"


def test_with_update_bn_the_bar_is_for_what_gets_written(check, save, learnt, stale, tmp_path):
    path, bar = save(stale.state_dict()), accuracy(learnt) - 0.02
    assert accuracy(stale) < bar
    check(path, "--update-bn", "--min-accuracy", 1, expect=1)
    assert not (tmp_path / "a.bn.pth").exists()
    found = check(path, "--update-bn", "--min-accuracy", bar).json["result"]["accuracy"]
    stale.load_state_dict(stock_load("a.bn.pth"))
    assert found["share"] == accuracy(stale) >= bar


def test_new_statistics_revive_outputs_that_old_ones_killed(check, save, stale):
    stale[2][1].running_mean += 50
    check(save(stale.state_dict()), expect=1)
    check("a.pth", "--update-bn")
    check("a.bn.pth")


def test_strict_fails_on_any_warning_that_is_not_mended(check, save, learnt, stale, tmp_path):
    check(save(learnt.state_dict(), "good.pth"), "--strict")
    path = save(stale.state_dict())
    check(path)
    assert statuses(check(path, "--strict", expect=1).json["result"])["strict"] == "failed"
    check(path, "--strict", "--update-bn", "--no-verify", expect=1)
    assert not (tmp_path / "a.bn.pth").exists()
    check(path, "--strict", "--update-bn")


def test_several_files_give_a_row_each_from_one_model(
    check, run_cli, save, learnt, stale, tmp_path
):
    models = {"stale.pth": stale, "good.pth": learnt, "random.pth": trained(net())}
    for name, model in models.items():
        save(model.state_dict(), name)
    save(net(False).state_dict(), "other.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "good.pth").read_bytes()[:900])
    flip_a_bit_of(learnt[4].weight, save(learnt.state_dict(), "flipped.pth"))
    BUILDS.clear()

    result = check(
        "stale.pth", "other.pth", "cut.pth", "flipped.pth", "good.pth", "random.pth", expect=1
    ).json["result"]

    assert len(BUILDS) == 1 and result["input"] == "stale.pth"
    assert [file["ok"] for file in result["files"]] == [True, False, False, False, True, True]
    shares = {f["input"]: f["accuracy"]["share"] for f in result["files"] if f["accuracy"]}
    assert shares == {name: accuracy(model) for name, model in models.items()}
    flags = "--model", f"{HERE}:net", "--data", f"{HERE}:batches", "--device", "cpu"
    lines = run_cli("validate", *models, *flags).stdout.splitlines()
    assert [line.split()[0] for line in lines if " best" in line] == ["good.pth"]


def test_each_of_several_files_is_judged_as_if_alone(check, save, learnt):
    other = trained(net())
    other[4] = nn.Linear(4, 7)
    paths = save(learnt.state_dict()), save(other.state_dict(), "b.pth")
    together = check(*paths, "--adapt", "--update-bn").json["result"]["files"][1]
    written = stock_load("b.bn.pth")
    alone = check(paths[1], "--adapt", "--update-bn", "--force").json["result"]["files"][0]
    assert together["accuracy"] == alone["accuracy"]
    torch.testing.assert_close(written, stock_load("b.bn.pth"), rtol=0, atol=0)
    assert check(*paths, "--update-bn", "-o", "x.pth", expect=2).error == "usage"
    assert check("a.pth", "a.bn.pth", "--update-bn", "--force", expect=2).error == "output-is-input"


def test_without_a_file_the_model_is_checked_as_built(check):
    flags = "--input-shape", "8,4", "--data-parallel", "--memory"
    result = check(*flags, data=None).json["result"]
    found = statuses(result)
    assert [found[name] for name in ("load", "data-parallel", "memory")] == ["skipped"] + [
        "passed"
    ] * 2
    assert [file["input"] for file in result["files"]] == [None]
    check("--input-shape", "8,5", data=None, expect=1)
    assert check("--update-bn", expect=2).error == check("--auto", expect=2).error == "usage"


def test_stale_statistics_name_the_first_layer_and_the_hint_mends_them(check, save, stale, learnt):
    path = save(stale.state_dict())
    (note,) = (n for n in check(path).json["notes"] if n["level"] == "warning")
    assert note["code"] == "stale-statistics" and "0.1" in note["message"].split(",")[0]
    check(path, *pasted(note["hint"], "--update-bn", 0))
    stale.load_state_dict(stock_load("a.bn.pth"))
    assert accuracy(stale) == pytest.approx(accuracy(learnt), abs=0.01)


def test_a_swapped_activation_is_not_met_with_new_statistics(check, save, learnt):
    done = check(save(learnt.state_dict()), "--model-arg", "activation=Sigmoid")
    notes = {note["code"]: note for note in done.json["notes"]}
    assert "2.1" in notes["stale-statistics"]["message"] and "code-may-differ" in notes
    assert "--update-bn" not in done.stdout


class Several(nn.Module):
    seen = None

    def __init__(self, also=None):
        super().__init__()
        self.words, self.kinds, self.also = nn.Embedding(500, 4), nn.Embedding(3, 4), also

    def forward(self, sound, input_ids, kinds=None, attention_mask=None):
        if len(sound) == 8:
            Several.seen = sound, input_ids, kinds, attention_mask
        if self.also:
            nn.functional.one_hot(input_ids, 2)
        return sound.sum() + self.words(input_ids.flatten()).sum() + self.kinds(kinds[:, :5]).sum()


def test_inputs_go_by_position_or_by_name_and_integers_spread_over_their_embedding(check):
    shapes = "8,3", "8,16:int32", "kinds=8,16:int64", "attention_mask=8,16:bool"
    check(
        *(word for shape in shapes for word in ("--input-shape", shape)), model="Several", data=None
    )
    sound, ids, kinds, mask = Several.seen
    assert (sound.shape, sound.dtype, ids.dtype) == ((8, 3), torch.float32, torch.int32)
    assert 400 < ids.max() < 500 and kinds.unique().tolist() == [0, 1, 2] and mask.all()


def test_integers_stay_0_and_1_if_the_model_takes_no_more(check):
    shapes = "sound=8,3:float32", "input_ids=8,16", "kinds=8,16"
    flags = (word for shape in shapes for word in ("--input-shape", shape))
    check(*flags, "--input-dtype", "int64", "--model-arg", "also=1", model="Several", data=None)
    assert Several.seen[1].unique().tolist() == [0, 1]


@pytest.mark.parametrize(
    "shapes", [["x="], ["2,3:number"], ["=2"], ["1x=2"], ["x=2", "x=2"], ["2,3:"]]
)
def test_a_malformed_shape_is_refused(check, shapes):
    flags = (word for shape in shapes for word in ("--input-shape", shape))
    assert check(*flags, data=None, expect=2).error == "usage"


class Successor(nn.Module):
    """A language model that is always right about 0, 1, 2, 3..."""

    def forward(self, input_ids, labels):
        return {"logits": nn.functional.one_hot(input_ids + 1, 9).float()}


def counting():
    ids = torch.arange(8).expand(2, 8)
    return [{"input_ids": ids, "labels": ids}]


def test_a_causal_language_models_labels_mean_the_next_token(check):
    found = check(model="Successor", data="counting").json["result"]["accuracy"]
    assert (found["right"], found["labelled"]) == (14, 14)


def odd(kind):
    for number, (x, y) in enumerate(batches()):
        if number == 30:
            x, y = {"nan": (x * torch.nan, y), "beyond": (x, y + 3), "void": (x, y * 0 + 255)}[kind]
        yield x, y


def test_late_batches_with_nan_or_with_classes_that_the_model_lacks_do_not_pass_unseen(check):
    def run(kind, expect):
        flags = "--model-arg", "norm=False", "--data-arg", f"kind={kind}", "--strict"
        return check(*flags, data="odd", expect=expect)

    assert statuses(run("nan", 1).json["result"])["accuracy"] == "failed"
    beyond, void = run("beyond", 1), run("void", 0)
    assert "labels-beyond" in beyond.codes
    counts = [one.json["result"]["accuracy"] for one in (beyond, void)]
    assert counts[0]["right"] == counts[1]["right"]
    assert counts[0]["labelled"] == counts[1]["labelled"] + 62


def regression():
    return [(x, y + 0.5) for x, y in batches()]


def test_targets_that_are_no_classes_get_a_note(check):
    assert "no-accuracy" in check(data="regression").codes


def test_the_hint_of_a_failed_check_names_flags(check):
    checks = check("--input-shape", "8,5", data=None, expect=1).json["result"]["checks"]
    (hint,) = (one["hint"] for one in checks if one["status"] == "failed")
    assert "--forward" in hint and "forward=" not in hint
