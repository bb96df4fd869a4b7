"""A model's own loading code is rehearsed without touching the model."""

import functools
import types

import pytest
import torch
from torch import nn

import ckpttool
from tests.models import Holder
from tests.oracle import assert_identical, snapshot

CODES = torch.arange(6.0).view(3, 2)
LARGER = {"part.codes": torch.ones(5, 2), "other.weight": torch.ones(1, 1)}


def resize(part, state, prefix, *_):
    part.codes = torch.zeros(state[prefix + "codes"].shape)


def by_closure(model):
    part = model.part
    return lambda *arguments: resize(part, *arguments)


def by_closure_on_the_parent(model):
    return lambda *arguments: resize(model.part, *arguments)


def by_closure_on_the_tensor(model):
    codes = model.part.codes
    return lambda state, prefix, *_: codes.resize_(state[prefix + "codes"].shape)


def by_default_argument(model):
    def hook(state, prefix, metadata, strict, missing, unexpected, errors, part=model.part):
        resize(part, state, prefix)

    return hook


def by_partial(model):
    return functools.partial(resize, model.part)


def by_global(model):
    return eval("lambda *a: resize(model.part, *a)", {"model": model, "resize": resize})


def by_another_object(model):
    trainer = types.SimpleNamespace(model=model)
    return lambda *arguments: resize(trainer.model.part, *arguments)


def by_another_object_in_place(model):
    trainer = types.SimpleNamespace(model=model)
    return lambda *_: trainer.model.part.codes.data.zero_()


def by_another_objects_data(model):
    trainer = types.SimpleNamespace(codes=model.part.codes)
    return lambda *_: setattr(trainer.codes, "data", torch.zeros(5, 2))


FOLLOWED = [
    by_closure,
    by_closure_on_the_parent,
    by_closure_on_the_tensor,
    by_default_argument,
    by_partial,
    by_global,
]
HIDDEN = [by_another_object, by_another_object_in_place, by_another_objects_data]


def hooked(make_hook):
    model = Holder(part=nn.Module(), other=nn.Linear(1, 1, bias=False))
    model.part.register_buffer("codes", CODES.clone())
    model.part._register_load_state_dict_pre_hook(make_hook(model))
    return model


@pytest.mark.parametrize("make_hook", FOLLOWED + HIDDEN)
def test_diff_and_a_load_that_raises_leave_the_model_alone(make_hook):
    model = hooked(make_hook)
    before = snapshot(model)
    ckpttool.diff(LARGER, model)
    with pytest.raises(ckpttool.MismatchError) as caught:
        ckpttool.load_into(model, {**LARGER, "other.weight": torch.ones(2, 2)})
    assert caught.value.code == "mismatch"
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("make_hook", FOLLOWED)
def test_the_verdict_is_that_of_the_real_load(make_hook):
    model = hooked(make_hook)
    result = ckpttool.diff(LARGER, model)
    assert result.ok and [note.code for note in result.notes] == ["hook"]
    ckpttool.load_into(model, LARGER)
    assert_identical(model.state_dict(), LARGER)


@pytest.mark.parametrize("make_hook", HIDDEN)
def test_a_hook_that_reaches_the_real_model_is_left_unchecked(make_hook):
    model = hooked(make_hook)
    result = ckpttool.diff(snapshot(model), model)
    assert result.ok and [note.code for note in result.notes] == ["hook-unchecked"]


def with_positions(hook=None):
    model = nn.Linear(2, 2)
    model.register_buffer("positions", torch.arange(3).expand(2, 3))
    if hook:
        model._register_load_state_dict_pre_hook(hook, with_module=True)
    return model


@pytest.mark.parametrize("hook", [None, lambda *_: None])
def test_an_expanded_buffer_does_not_fit_as_in_torch(hook):
    saved, model = with_positions().state_dict(), with_positions(hook)
    before = snapshot(model)
    with pytest.raises(RuntimeError):
        with_positions(hook).load_state_dict(saved)

    assert not ckpttool.diff(saved, model).ok
    with pytest.raises(ckpttool.MismatchError):
        ckpttool.load_into(model, saved)
    assert_identical(model.state_dict(), before)
    ckpttool.load_into(model, saved, exclude=["positions"])
    assert_identical(model.state_dict(), saved)


def test_the_flags_for_an_expanded_buffer_work(save, run_cli):
    arguments = "diff", save(with_positions().state_dict()), "--model", f"{__name__}:with_positions"
    (cause,) = run_cli(*arguments, "--json", expect=1).json["result"]["causes"]
    assert cause["code"] == "expanded-tensor"
    run_cli(*arguments, *cause["flags"])


def test_a_hook_may_make_an_expanded_buffer_loadable():
    def clone(module, *_):
        module.positions = module.positions.clone()

    assert ckpttool.load_into(with_positions(clone), with_positions().state_dict()).ok
