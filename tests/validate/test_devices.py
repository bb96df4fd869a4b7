"""Choosing devices, against a fake CUDA driver and a fake NVML."""

import sys
import uuid
from types import SimpleNamespace

import pytest

from ckpttool import CheckpointError
from ckpttool._base.progress import SILENT
from ckpttool._run.job import CPU, Device
from ckpttool._run.workers import cuda_driver, devices, launch
from tests.validate import probes

GIB = 1 << 30
FREE = [3, 70, 10, 79, 1, 60, 75, 20]  # GiB, by card


def card_uuid(card):
    return f"GPU-{uuid.UUID(int=card)}"


class Driver:
    """The calls of libcuda that list devices. `cards` are the visible ones, in CUDA's order."""

    def __init__(self, cards, instance=0, status=0):
        self.cuInit = lambda flags: status or (0 if cards else 100)
        self.cuDeviceGetCount = lambda out: setattr(out.contents, "value", len(cards))
        self.cuDeviceGet = lambda out, index: setattr(out.contents, "value", cards[index])
        self.cuDeviceGetName = lambda out, size, card: setattr(
            out, "value", b"Card %d" % card.value
        )
        self.cuDeviceGetUuid = lambda out, card: setattr(
            out, "raw", uuid.UUID(int=card.value).bytes
        )
        self.cuDeviceGetUuid_v2 = lambda out, card: setattr(
            out, "raw", uuid.UUID(int=card.value + instance).bytes
        )


class Nvml:
    class NVMLError(Exception):
        pass

    def __init__(self):
        self.asked, self.open, self.broken = [], False, False

    def nvmlInit(self):
        if self.broken:
            raise self.NVMLError("Driver/library version mismatch")
        self.open = True

    def nvmlShutdown(self):
        self.open = False

    def nvmlDeviceGetHandleByUUID(self, name):
        return [card_uuid(card) for card in range(len(FREE))].index(name)

    def nvmlDeviceGetMemoryInfo(self, card):
        self.asked.append(card)
        return SimpleNamespace(free=FREE[card] * GIB)


@pytest.fixture
def machine(monkeypatch):
    def install(cards):
        listed = cuda_driver.list_cards(Driver(list(cards)))
        gpus = [Device(f"cuda:{index}", *card) for index, card in enumerate(listed)]
        monkeypatch.setattr(devices, "survey", lambda: devices.FoundGpus(gpus, "none is visible"))
        monkeypatch.setitem(sys.modules, "pynvml", nvml := Nvml())
        return nvml

    return install


def chosen(choice):
    return [(device.label, device.uuid) for device in choice.devices]


def test_gpus_takes_those_with_the_most_free_memory(machine):
    nvml = machine(range(8))
    choice = devices.choose("auto", 3)
    assert chosen(choice) == [(f"cuda:{card}", card_uuid(card)) for card in (1, 3, 6)]
    assert choice.notes[0].code == "device-chosen" and "cuda:3" in choice.notes[0].message
    assert not nvml.open


def test_choice_stays_among_the_visible_cards_under_their_cuda_numbers(machine):
    nvml = machine([7, 5, 2])
    assert chosen(devices.choose("auto", None)) == [("cuda:1", card_uuid(5))]
    assert sorted(nvml.asked) == [2, 5, 7]
    assert [uuid for _, uuid in chosen(devices.choose("all", None))] == [*map(card_uuid, (7, 5, 2))]
    assert chosen(devices.choose("cuda:2, cpu,cuda:2,cuda", None)) == [
        ("cuda:2", card_uuid(2)),
        ("cpu", None),
        ("cuda:2", card_uuid(2)),
        ("cuda:0", card_uuid(7)),
    ]


def test_auto_without_a_gpu_takes_the_cpu_and_says_why(machine):
    machine([])
    choice = devices.choose("auto", None)
    assert choice.devices == [CPU]
    assert choice.notes[0].code == "using-cpu" and "none is visible" in choice.notes[0].message


@pytest.mark.parametrize(
    ("cards", "device", "gpus"),
    [(0, "cuda:0", None), (0, "all", None), (0, "auto", 1), (2, "cuda:2", None), (2, "auto", 3)],
)
def test_absent_gpu_is_an_error(machine, monkeypatch, cards, device, gpus):
    machine(range(cards))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    with pytest.raises(CheckpointError, match="CUDA_VISIBLE_DEVICES='4,5'") as caught:
        devices.choose(device, gpus)
    assert caught.value.code == "no-gpu"


@pytest.mark.parametrize("device", ["", "gpu", "0;1", "cuda:-1", "cpu,", "all,cpu", "mps"])
def test_malformed_device_is_a_usage_error(device):
    with pytest.raises(CheckpointError) as caught:
        devices.choose(device, None)
    assert caught.value.code == "usage"


def test_broken_nvml_stops_only_a_choice_by_memory(machine):
    machine(range(2)).broken = True
    assert len(devices.choose("cuda:1", None).devices) == 1
    with pytest.raises(CheckpointError, match="version mismatch"):
        devices.choose("auto", None)


def test_driver_names_mig_instances_and_reports_its_errors():
    assert cuda_driver.list_cards(Driver([2], instance=40)) == [
        (f"MIG-{uuid.UUID(int=42)}", "Card 2")
    ]
    with pytest.raises(OSError, match="cuInit failed with error 803"):
        cuda_driver.list_cards(Driver([2], status=803))


def test_survey_process_finds_no_hidden_gpu_and_runs_no_local_file(monkeypatch, tmp_path):
    for name in ("uuid", "logging", "json"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('it ran')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(devices.ctypes, "CDLL", lambda name: None)  # so that the process starts
    found = devices.survey()
    assert found.gpus == [] and found.why_none


def test_under_torchrun_the_local_rank_picks_the_card(machine):
    machine([4, 6, 7])
    assert chosen(devices.choose_for_rank("auto", None, 1, 2)) == [("cuda:1", card_uuid(6))]
    assert chosen(devices.choose_for_rank("cuda:0,cuda:2", None, 1, 2))[0][1] == card_uuid(7)
    assert devices.choose_for_rank("cpu", None, 1, 2).devices == [CPU]
    for device, gpus, size in [("auto", None, 4), ("auto", 2, 2), ("cpu,cpu,cpu", None, 2)]:
        with pytest.raises(CheckpointError):
            devices.choose_for_rank(device, gpus, 0, size)


@pytest.mark.parametrize(("device", "visible"), [(Device("cuda:5", "GPU-5"), "GPU-5"), (CPU, "")])
def test_worker_sees_no_card_but_its_own(monkeypatch, device, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5")
    assert launch.run_workers(probes.visible_cards, [device], SILENT) == visible
