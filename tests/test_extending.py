"""A new format, place, wrapper or step takes one definition and one registration."""

import json
import struct
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import ckpttool
from ckpttool._conventions import wrappers
from ckpttool._io import opening, registry
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.location import Location, OpenFile
from ckpttool._tensor import dtypes
from ckpttool._tensor.computed import Computed
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.storage import MemoryStorage
from ckpttool._tensor.views import packed
from ckpttool._weights import planning
from ckpttool._weights.steps.base import Applied, Edit, Step
from tests.models import Holder
from tests.oracle import assert_identical, stock_load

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


# A kind of place: files that are held in a dict.

HELD = {}


class HeldFile(OpenFile):
    def read(self, start, size):
        return HELD[self.name][start : start + size]


class Held(Location):
    @classmethod
    def claims(cls, name):
        return name.startswith("held://")

    def open(self):
        if self.name not in HELD:
            raise FileNotFoundError(self.name)
        return HeldFile(self.name, len(HELD[self.name]), self.name)

    def listing(self):
        inside = (name for name in HELD if name.startswith(f"{self.name}/"))
        return sorted(name.rpartition("/")[2] for name in inside) or None


@pytest.mark.parametrize("name", ["zip", "shards", "dcp"])
def test_a_place(register, samples, run_cli, fixed, net, monkeypatch, name):
    register(opening.PLACES, Held)
    for path in samples[name].iterdir() if samples[name].is_dir() else [samples[name]]:
        url = f"held://all/{path.relative_to(samples[name].parent).as_posix()}"
        monkeypatch.setitem(HELD, url, path.read_bytes())

    run_cli("inspect", f"held://all/{name}")
    assert_identical(fixed(f"held://all/{name}"), net.state_dict(), ordered=False)
    run_cli("diff", f"held://all/{name}", samples["legacy"])


def test_a_wrapper(net, save, run_cli, fixed, monkeypatch):
    monkeypatch.setitem(wrappers.TRANSPARENT, "_gift", "gift paper")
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
