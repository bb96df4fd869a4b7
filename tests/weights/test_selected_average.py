"""A selected average is a whole model: without its helper, and with what it does not cover."""

import copy

import pytest
import torch
from torch import nn

import ckpttool
from tests.models import Holder, Net, trained
from tests.oracle import assert_identical, pasted

pytestmark = pytest.mark.filterwarnings("ignore")


def helper(*counters, **children):
    module = Holder(**children)
    for name in counters:
        module.register_buffer(name, torch.tensor(9))
    return module


HELPERS = {
    "ema-pytorch": lambda raw, mean: helper("initted", "step", online_model=raw, ema_model=mean),
    "ema-pytorch, alone": lambda raw, mean: helper("initted", "step", ema_model=mean),
    "mmengine": lambda raw, mean: helper("steps", module=mean),
    "by hand": lambda raw, mean: helper(model=raw, shadow=mean),
}


@pytest.mark.parametrize("kind", HELPERS)
@pytest.mark.parametrize("path", ["ema", "state_dict/ema"])
def test_a_helper_gives_its_average_alone(save, fixed, kind, path):
    raw, mean = trained(1), trained(2)
    ema = HELPERS[kind](raw, mean)
    apart = {"model": raw.state_dict(), "ema": ema.state_dict()}
    source = save(
        apart if path == "ema" else {"state_dict": Holder(model=raw, ema=ema).state_dict()}
    )

    assert_identical(fixed(source, "--select", path), mean.state_dict())
    ckpttool.load_into(model := Net(), source, select=path)
    assert_identical(model.state_dict(), mean.state_dict())
    ckpttool.load_into(whole := HELPERS[kind](Net(), Net()), source, select=path)
    assert_identical(whole.state_dict(), ema.state_dict())


def test_the_real_ema_pytorch(save, fixed):
    ema = pytest.importorskip("ema_pytorch").EMA(
        raw := trained(1), update_after_step=0, update_every=1
    )
    for _ in range(4):
        raw.head.bias.data += 1
        ema.update()
    source = save({"model": raw.state_dict(), "ema": ema.state_dict()})
    assert_identical(fixed(source, "--select", "ema"), ema.ema_model.state_dict())


def pipeline(seed=0):
    torch.manual_seed(seed)
    return Holder(codec=nn.Linear(4, 4), model=Holder(unet=trained(seed)))


def parameters(model, dot="."):
    return {key.replace(".", dot): value.data for key, value in model.named_parameters()}


def inside(raw, average):
    named = {f"model_ema.{key}": value for key, value in average.items()}
    return {"state_dict": {**raw, **named, "model_ema.decay": torch.tensor(0.9)}}


LAYOUTS = {
    "state_dict/model_ema": inside,
    "ema": lambda raw, average: {"model": raw, "ema": {**average, "decay": torch.tensor(0.9)}},
    "run/ema": lambda raw, average: {"model": raw, "run": {"ema": {"n": 3, "shadow": average}}},
}


@pytest.mark.parametrize("dot", [".", ""])
@pytest.mark.parametrize("path", LAYOUTS)
def test_an_average_of_one_part_takes_the_rest_from_the_raw_weights(save, fixed, path, dot):
    raw, average = pipeline(1), pipeline(2).model
    wanted = copy.deepcopy(raw)
    wanted.model.load_state_dict(parameters(average), strict=False)
    source = save(LAYOUTS[path](raw.state_dict(), parameters(average, dot)))

    for pick in (lambda x: x, lambda x: x.model, lambda x: x.model.unet):
        ckpttool.load_into(model := pick(pipeline()), source, select=path)
        assert_identical(model.state_dict(), pick(wanted).state_dict())
    # With no target, names of its own say that the part is meant.
    assert_identical(
        fixed(source, "--select", path), (wanted.model if dot else wanted).state_dict()
    )


def test_a_complete_average_of_one_part_grows_only_for_a_target(save, fixed):
    raw, average = Holder(g=trained(1), d=trained(3)), trained(2)
    source = save(Holder(g=raw.g, d=raw.d, g_ema=average).state_dict())
    assert_identical(fixed(source, "--select", "g_ema"), average.state_dict())
    ckpttool.load_into(model := Holder(g=Net(), d=Net()), source, select="g_ema")
    assert_identical(model.state_dict(), Holder(g=average, d=raw.d).state_dict())


def test_the_hint_for_an_average_without_buffers_gives_a_whole_model(save, run_cli, fixed):
    raw, average = trained(1), parameters(trained(2))
    source = save({"best": trained(3).state_dict(), "model": raw.state_dict(), "ema": average})
    assert_identical(fixed(source, "--select", "ema"), raw.state_dict() | average)
    save({"model": raw.state_dict(), "ema": average})
    notes = run_cli("fix", source, "--model", "tests.models:Net", "--json").json["notes"]
    (hint,) = (note["hint"] for note in notes if note["code"] == "average-left-behind")
    assert_identical(fixed(source, *pasted(hint, "--select", 1)), raw.state_dict() | average)


def test_buffers_that_could_be_either_models_are_not_guessed(save, refusal, fixed):
    sets = {"a": trained(1).state_dict(), "b": trained(2).state_dict()}
    named = parameters(trained(3))
    for average in (named, list(named.values())):
        source = save({**sets, "ema": average, "b_ema": average})
        assert refusal("fix", source, "--select", "ema") == "ambiguous-weights"
        assert_identical(fixed(source, "--select", "b_ema"), sets["b"] | named)
