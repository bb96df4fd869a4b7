"""The reader's shortcuts change nothing but its speed."""

import pickle
import random

import pytest
import torch

import ckpttool
from ckpttool._io.pickle.fast_path import fetched_slots
from ckpttool._io.pickle.objects import Builder
from ckpttool._io.pickle.reader import PickleReader
from ckpttool._tensor.storage import MemoryStorage
from tests.oracle import assert_identical


def read(data):
    source = MemoryStorage(data)
    return PickleReader(source, Builder("test"), fetched_slots(source)).load()


@pytest.mark.parametrize("protocol", range(6))
def test_shared_objects_stay_shared(protocol):
    choose, items = random.Random(0).choice, [{"version": 1}]
    for n in range(40_000):  # several blocks, so that some fetches straddle two
        items.append(
            choose([{"version": n % 300}, {n: 1}, [n], f"j{n}", choose(items), choose(items)])
        )
    data = pickle.dumps(items, protocol)
    assert (fetched_slots(MemoryStorage(data)) is not None) == (protocol == 2)

    def first_places(values):
        places = {}
        return [places.setdefault(id(value), place) for place, value in enumerate(values)]

    found = read(data)
    assert found == items and first_places(found) == first_places(items)


def test_a_fetch_across_two_blocks_is_found():
    for padding in range((256 << 10) - 24, (256 << 10) - 12):
        text = b"X" + padding.to_bytes(4, "little") + b"a" * padding
        assert read(b"\x80\x02]r\x01\x02\0\0" + text + b"0" + b"0j\x01\x02\0\0.") == []


def test_a_pickle_full_of_what_looks_like_fetches_is_read():
    items = ["j" * 100_000, *([n] for n in range(300))]
    found = read(pickle.dumps(items + items, 2))
    assert found == items + items and found[300] is found[-1]


@pytest.mark.parametrize("opcode", [pickle.MEMOIZE, pickle.GET + b"300\n"])
def test_another_protocols_use_of_a_thinned_memo_is_refused(opcode):
    data = pickle.dumps([[n] for n in range(1000)], 2)
    with pytest.raises(ckpttool.CheckpointError, match="another protocol"):
        read(data[:-1] + opcode + b".")


def test_late_ties_and_views_survive(save):
    state = {f"layers.{n}.weight": torch.randn(3) for n in range(300)}
    state |= {"tied": state["layers.290.weight"], "view": state["layers.280.weight"][1:]}
    found = ckpttool.load(save(state))
    assert_identical(found, state)
    assert found["tied"].data_ptr() == found["layers.290.weight"].data_ptr()
