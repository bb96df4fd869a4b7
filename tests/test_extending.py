"""A new format, wrapper, step, operation or flag takes one definition and one registration."""

import json
import struct
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import ckpttool
from ckpttool._base.hints import option, phrase
from ckpttool._base.notes import Note, lines_of
from ckpttool._base.options import SETTINGS, Setting
from ckpttool._base.results import Result
from ckpttool._cli.manual import COMMANDS, Command
from ckpttool._conventions import names
from ckpttool._io import registry
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import open_source, prepare
from ckpttool._tensor import dtypes
from ckpttool._tensor.computed import Computed
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import MemoryStorage
from ckpttool._tensor.views import packed
from ckpttool._weights import planning
from ckpttool._weights.steps.base import Applied, Edit, Step
from tests.models import Holder
from tests.oracle import assert_identical, pasted, stock_load

FLOAT32 = dtypes.BY_NAME["float32"]


@pytest.fixture
def register():
    """Put something first in a registry, for one test."""
    added = []

    def add(registered, item):
        added.append((registered, item))
        registered.insert(0, item)

    yield add
    for registered, item in added:
        registered.remove(item)


# A format: "TOY", then JSON from each key to its shape and its values.


def read_toy(source):
    root = {}
    for key, (shape, values) in json.loads(source.data.read_all()[3:]).items():
        storage = MemoryStorage(struct.pack(f"<{len(values)}f", *values))
        root[key] = LazyTensor.dense(FLOAT32, tuple(shape), storage)
    return Checkpoint(name=source.name, format="toy", root=root)


class ToyLayout:
    def __init__(self, contents):
        self.entries = contents.entries
        self.nbytes = sum(tensor.nbytes for tensor in self.entries.values())

    def write(self, sink, progress):
        table = {
            key: (tensor.shape, struct.unpack(f"<{tensor.numel}f", packed(tensor).read_all()))
            for key, tensor in self.entries.items()
        }
        sink.write(b"TOY" + json.dumps(table).encode())


FORMAT = registry.Format("toy", "toy", lambda s: s.head[:3] == b"TOY", read_toy, ToyLayout)


def test_a_format(register, save, run_cli, tmp_path):
    register(registry.FORMATS, registry.Listed(__name__, (".toy",)))
    state = nn.Linear(3, 2).state_dict()
    source = save({f"module.{key}": value for key, value in state.items()})

    written = run_cli("fix", source, "--no-unwrap", "-o", "a.toy", "--json").json["result"]

    assert written["output"]["format"] == "toy" and (tmp_path / "a.toy").read_bytes()[:3] == b"TOY"
    assert run_cli("inspect", "a.toy", "--json").json["result"]["format"] == "toy"
    run_cli("fix", "a.toy", "-o", "back.pth")
    assert_identical(stock_load(tmp_path / "back.pth"), state)
    run_cli("diff", "a.toy", source)
    run_cli("diff", "a.toy", save(nn.Linear(3, 2).state_dict(), "b.pth"), expect=1)


def test_a_wrapper(net, save, run_cli, fixed, monkeypatch):
    monkeypatch.setitem(names.TRANSPARENT, "_gift", "gift paper")
    plain = save(net.state_dict(), "plain.pth")
    wanted = net.state_dict()
    net.blocks = Holder(_gift=net.blocks)
    source = save(Holder(_gift=net).state_dict())

    (weights,) = run_cli("inspect", source, "--json").json["result"]["weights"]

    assert weights["wrappers"] == ["gift paper"]
    result = fixed(source)
    assert_identical(result, wanted)
    assert result._metadata["norm"] == wanted._metadata["norm"]
    run_cli("diff", source, plain)


@dataclass(frozen=True)
class FoldScale(Step):
    """Two keys become one: `weight` is `direction` with each row times its `scale`."""

    name = "fold-scale"

    def apply(self, state):
        if "scale" not in state.entries:
            return Applied(state)
        rest = dict(state.entries)
        inputs = [rest.pop("direction"), rest.pop("scale")]
        shape = inputs[0].shape

        def product(blocks):
            return next(blocks) * next(blocks)

        storage = Computed(inputs, product, dtype=FLOAT32, shape=shape, rows=shape[0], key="weight")
        entries = {"weight": LazyTensor.dense(FLOAT32, shape, storage), **rest}
        return Applied(
            state.but(entries=entries), [Edit(("direction", "scale"), ("weight",), self)]
        )


def test_a_step(register, save, run_cli, tmp_path):
    register(planning.STEPS, lambda rules: FoldScale())
    # Blocks of 1 MiB end in the middle of these rows.
    direction, scale, bias = torch.randn(700, 1001), torch.randn(700), torch.randn(700)
    source = save({"direction": direction, "scale": scale, "bias": bias})
    wanted = {"weight": direction * scale[:, None], "bias": bias}

    (weights,) = run_cli("inspect", source, "--json").json["result"]["weights"]
    result = run_cli("fix", source, "--json").json["result"]

    assert [entry["key"] for entry in weights["entries"]] == ["weight", "bias"]
    assert result["weights"][0]["steps"] == [{"step": "fold-scale"}] and not result["clean"]
    assert_identical(stock_load(tmp_path / "a.fixed.pth"), wanted)
    run_cli("diff", source, save(wanted, "b.pth"))
    assert ckpttool.load_into(nn.Linear(1001, 700), source).ok


# An operation is one function with one result. A flag is a parameter, and a row of the table.


@dataclass(frozen=True, repr=False)
class Counted(Result):
    keys: int
    notes: list
    ok: bool = True

    def _lines(self):
        return [f"{self.keys} keys", *lines_of(self.notes)]

    def _json(self):
        return {"keys": self.keys}


@operation()
def count(source, *, at_least=1, **keys):
    rules = key_rules(**keys)
    with open_source(source, rules) as checkpoint:
        found = len(prepare(checkpoint, rules).weights.entries)
    hint = phrase("pass {}", option("at_least", str(found)))
    notes = [Note("no-weights", "too few keys", hint, level="error")] * (found < at_least)
    return Counted(found, notes, found >= at_least)


def test_an_operation_and_a_flag(monkeypatch, save, run_cli):
    monkeypatch.setitem(COMMANDS, "count", Command(f"{__name__}:count", "FILE", "Count the keys."))
    monkeypatch.setitem(SETTINGS, "at_least", Setting("Fail with fewer keys.", "N", "count"))
    source = save(nn.DataParallel(nn.Linear(2, 2)).state_dict())

    assert "--at-least N" in run_cli("count", "--help").stdout
    assert run_cli("count", source, "--exclude", "bias", "--json").json["result"] == {"keys": 1}
    assert count(source, exclude="bias").to_dict() == {"keys": 1}
    hint = run_cli("count", source, "--at-least", "3", "--json", expect=1).json["notes"][0]["hint"]
    run_cli("count", source, *pasted(hint, "--at-least", 1))
    assert count(source, at_least=3).notes[0].hint.endswith("at_least=2")
    assert run_cli("count", source, "--at-least", "0", "--json", expect=2).error == "usage"
