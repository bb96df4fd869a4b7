"""A Python caller is told of keywords, and the command line of flags. Both can be pasted."""

import pickle

import pytest
from torch import nn

import ckpttool
from tests.models import Holder, Net, trained
from tests.oracle import assert_identical, pasted


def test_a_hint_to_select(net, save, run_cli, fixed):
    source = save({"it's raw": net.state_dict(), "ema": trained(1).state_dict()})
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load(source)
    hint = pickle.loads(pickle.dumps(caught.value)).hint
    assert type(hint) is str and "--" not in hint
    keywords = eval(f"dict({hint[hint.index('select=') :].partition(' or ')[0]})")
    assert_identical(ckpttool.load(source, **keywords), net.state_dict())

    hint = run_cli("fix", source, "--json", expect=2).json["error"]["hint"]
    assert_identical(fixed(source, *pasted(hint, "--select", 1)), net.state_dict())


def test_the_remedies_in_a_report(net):
    state = {key.replace("blocks", "features"): value for key, value in net.state_dict().items()}
    model = Net(classes=7)
    text = str(ckpttool.diff(state, model))
    tries = [line.removeprefix("  try: ") for line in text.splitlines() if "try: " in line]
    assert "--" not in text and len(tries) == 2

    assert ckpttool.load_into(model, state, **eval(f"dict({', '.join(tries)})")).ok
    assert_identical(model.blocks.state_dict(), net.blocks.state_dict())


def test_a_warning(save):
    source = save(Holder(part=nn.DataParallel(nn.Linear(2, 2))).state_dict())
    with pytest.warns(ckpttool.CheckpointWarning) as caught:
        ckpttool.load(source)
    text = str(caught[0].message)
    keywords = eval(f"dict({text[text.index('rename=') : text.index('}') + 1]})")
    assert "--" not in text and list(ckpttool.load(source, **keywords)) == [
        "part.weight",
        "part.bias",
    ]
