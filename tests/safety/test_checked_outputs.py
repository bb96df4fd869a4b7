"""The safetensors library opens each output before it takes its place."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from ckpttool._io.atomic import Sink
from ckpttool._io.formats import safetensors
from ckpttool._tensor import dtypes
from tests.oracle import assert_identical

STATE = {"a.weight": torch.rand(300), "b.weight": torch.rand(200)}
OUTPUTS = [["out.safetensors"], ["out/"], ["out", "--max-shard-size", "1KB"]]
SPOILERS = {
    "offsets": lambda data: data.replace(b'"data_offsets":[0,', b'"data_offsets":[4,'),
    "dtype": lambda data: data.replace(b'"F32"', b'"G32"'),
    "lost bytes": lambda data: data[:-4] if len(data) == 800 else data,  # of the last file
}


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(params=["in memory", "mapped"])
def either_size(request, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr(safetensors, "_CHECKED_IN_MEMORY", 0)


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("output", OUTPUTS)
def test_a_spoiled_output_is_refused_and_the_old_one_stays(
    save, run_cli, refusal, tmp_path, monkeypatch, either_size, output, spoiler
):
    run_cli("convert", save({"old.weight": torch.ones(2)}, "old.pth"), *output)
    source, real, spoil = save(STATE), Sink.write, SPOILERS[spoiler]
    before = files_in(tmp_path)
    monkeypatch.setattr(Sink, "write", lambda sink, data: real(sink, spoil(bytes(data))))

    assert refusal("convert", source, *output, "--force") == "unwritable"
    assert files_in(tmp_path) == before


def test_a_dtype_new_to_the_library_is_written(save, run_cli, tmp_path, monkeypatch, either_size):
    monkeypatch.setitem(vars(dtypes.FLOAT32), "safetensors", "NEW32")
    run_cli("convert", save(STATE), "out.safetensors")
    assert b'"NEW32"' in (tmp_path / "out.safetensors").read_bytes()


@pytest.mark.parametrize("error", [MemoryError, OSError])
def test_an_output_that_cannot_be_mapped_is_written(save, run_cli, tmp_path, monkeypatch, error):
    def refuse(*_, **__):
        raise error

    monkeypatch.setattr(safetensors, "_CHECKED_IN_MEMORY", 0)
    monkeypatch.setattr("safetensors.safe_open", refuse)
    run_cli("convert", save(STATE), "out.safetensors")
    assert_identical(load_file(tmp_path / "out.safetensors"), STATE, ordered=False)


@pytest.mark.parametrize(("count", "imported"), [(10, []), (5 << 20, ["numpy"])])
def test_the_check_imports_no_torch_and_for_a_small_file_no_numpy(save, tmp_path, count, imported):
    code = (
        "import sys; from ckpttool._cli.commands import run; run(sys.argv[1:]); "
        "print(*{'safetensors', 'numpy', 'torch'} & sys.modules.keys())"
    )
    source, output = save({"w": torch.zeros(count)}), tmp_path / "out.safetensors"
    arguments = [sys.executable, "-c", code, "fix", source, "-o", output, "--quiet"]
    printed = subprocess.check_output(arguments, text=True)
    assert sorted(printed.split()) == [
        *imported,
        "safetensors",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_an_output_is_written_where_numpy_would_not_fit_beside_it(save, run_process):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (120 << 20, 120 << 20))

    run_process("convert", save({"w": torch.zeros(5 << 20)}), "out.safetensors", preexec_fn=limit)
