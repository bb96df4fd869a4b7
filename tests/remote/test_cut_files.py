"""A remote save that was cut short."""

import pytest
from torch import nn

import ckpttool
from ckpttool import CheckpointError
from tests.io.test_salvage import LEGACY, inside, moment, saved, training
from tests.oracle import assert_identical, stock_load


@pytest.mark.parametrize("has_zeros", [False, True])
def test_the_advice_on_a_remote_file_takes_few_requests(serve, tmp_path, has_zeros):
    model = nn.Sequential(*(nn.Linear(160, 160, bias=False) for _ in range(80)))
    data = saved(whole := training(model))
    if b".format_version" not in data[: 1 << 16]:
        pytest.skip("this torch writes its storages in another order")
    for tensor, is_whole in ((model[78].weight, False), (moment(whole), True)):
        size = inside(data, tensor)
        (tmp_path / "a.pth").write_bytes(data[:size] + bytes(len(data) - size) * has_zeros)
        server = serve()
        with pytest.raises(CheckpointError) as raised:
            ckpttool.inspect(f"{server.url}/a.pth")
        assert ("salvage=True" in raised.value.hint) == is_whole
        assert ("78" in raised.value.hint.replace(server.url, "")) != is_whole
        assert len(server.seen) < 20 and server.sent < size / 4
    ckpttool.fix(f"{server.url}/a.pth", tmp_path / "out.pth", salvage=True)
    assert_identical(stock_load(tmp_path / "out.pth"), model.state_dict())


def test_a_remote_legacy_file_that_ends_in_zeros(serve, tmp_path):
    model = nn.Sequential(*(nn.Linear(160, 160) for _ in range(40)))
    data, server = saved(model.state_dict(), **LEGACY), serve()
    for rest, code in ((b"", "truncated"), (bytes(300_000), "damaged")):
        (tmp_path / "a.pth").write_bytes(data[:-300_000] + rest)
        with pytest.raises(CheckpointError) as raised:
            ckpttool.fix(f"{server.url}/a.pth", tmp_path / "out.pth", salvage=True)
        assert raised.value.code == code
    (tmp_path / "a.pth").write_bytes(data[:-300_000])
    with pytest.raises(CheckpointError) as raised:
        ckpttool.inspect(f"{server.url}/a.pth")
    assert "salvage" not in raised.value.hint and ".weight" in raised.value.hint
