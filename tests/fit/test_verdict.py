"""`diff`, `fix --model`, `load_into` and `validate` give one verdict, and it is stock torch's."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim.swa_utils import AveragedModel

import ckpttool
from tests.models import Holder, Language, Net, group_norm
from tests.oracle import assert_identical, stock_load

pytestmark = pytest.mark.filterwarnings("ignore")


def weight_normed(apply):
    model = Net()
    apply(model.head)
    return model


def with_buffer(buffer):
    model = Net()
    model.register_buffer("positions", buffer)
    return model


def with_a_hook_that_raises():
    model = Net()
    model.head._register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    return model


FAMILIES = [
    [Net, lambda: Net(classes=5), lambda: Net(blocks=3), lambda: Net(norm=group_norm)],
    [Net, lambda: Net().double(), with_a_hook_that_raises],
    [Language, lambda: Language(tied=False)],
    [
        lambda: weight_normed(nn.utils.weight_norm),
        lambda: weight_normed(parametrizations.weight_norm),
    ],
    [lambda: with_buffer(torch.zeros(2, 3)), lambda: with_buffer(torch.zeros(3).expand(2, 3))],
]
WRAPPERS = [lambda m: m, lambda m: m, nn.DataParallel, AveragedModel, lambda m: Holder(net=m)]


def wrapped(rng, family):
    model, wrap = rng.choice(family)(), rng.choice(WRAPPERS)
    is_copyable = not hasattr(getattr(model, "head", None), "weight_g")
    return wrap(model) if is_copyable or wrap is not AveragedModel else model


def build(seed):
    """The model of one case. Its file comes from the same family."""
    rng = random.Random(seed)
    return wrapped(rng, rng.choice(FAMILIES))


def saved(seed):
    rng = random.Random(seed + 0.5)
    state = wrapped(rng, random.Random(seed).choice(FAMILIES)).state_dict()
    if rng.random() < 0.2:
        del state[rng.choice(list(state))]
    return dict(state) if rng.random() < 0.3 else state


@pytest.mark.parametrize("seed", range(150))
def test_all_four_agree(save, run_cli, tmp_path, seed):
    source, model = save(saved(seed)), build(seed)
    target = "--model", f"{__name__}:build", "--model-arg", f"seed={seed}"
    before = copy.deepcopy(model.state_dict())

    def passes(*command):
        code = run_cli(*command, source, *target, expect=None).exit_code
        assert code in (0, 1)
        return code == 0

    fits, notes = passes("diff"), []
    assert passes("fix") == ckpttool.diff(source, model).ok == fits
    try:
        notes, loads = ckpttool.load_into(model, source).notes, True
    except ckpttool.CheckpointError as error:
        loads = False
        if error.code != "partly-loaded":
            assert_identical(model.state_dict(), before)
    assert passes("validate", "--device", "cpu") == loads
    # The one exception: plain weights load into an AveragedModel, whose counter then stays.
    assert fits == (loads and not any(note.code.startswith("counter-") for note in notes))
    if fits:
        twin = build(seed)
        twin.load_state_dict(stock_load(tmp_path / "a.fixed.pth"), strict=True)
        weights = [
            {k: v for k, v in m.state_dict().items() if "num_batches" not in k}
            for m in (twin, model)
        ]
        assert_identical(*weights)


def test_a_diff_keeps_its_remedies_through_a_pickle(save):
    weight = torch.randn(4, 3)
    a, b = {"old.fc.weight": weight, "out.weight": weight[:2] * 2}, {"new.fc.weight": weight}
    found = ckpttool.diff(save(a), save(b | {"out.weight": weight[:2].T * 2}, "b.pth"))

    copy = pickle.loads(pickle.dumps(found))

    assert copy.to_dict() == found.to_dict()
    assert {next(iter(s)) for cause in copy.causes for s in cause.steps} == {"rename", "rearrange"}
