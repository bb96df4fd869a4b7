"""Makes the benchmark's inputs in the working directory: `python inputs.py NAME...`."""

import itertools
import pickle
import struct
import sys
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

State = OrderedDict[str, torch.Tensor]


def layers(seed: int, count: int = 64, prefix: str = "module.") -> State:
    """16 MiB a layer, so 1 GiB by default."""
    torch.manual_seed(seed)
    return OrderedDict((f"{prefix}{n}.weight", torch.randn(2048, 2048)) for n in range(count))


def small_tensors(seed: int, count: int = 50_000, name: str = "layers", step: int = 1) -> State:
    """What a wrapped ModuleList of Linear layers saves, `_metadata` included."""
    torch.manual_seed(seed)
    state: State = OrderedDict()
    paths = [f"module.{name}.{n * step}" for n in range(count // 2)]
    for path in paths:
        state[f"{path}.weight"], state[f"{path}.bias"] = torch.randn(8, 8), torch.randn(8)
    every_path = ["", "module", f"module.{name}", *paths]
    state._metadata = OrderedDict((path, {"version": 1}) for path in every_path)
    return state


def transposed(seed: int, rows: int) -> dict[str, torch.Tensor]:
    """One matrix of 8 KiB a stored row, so 250 MiB for 32,000 rows."""
    torch.manual_seed(seed)
    return {"w": torch.randn(rows, 2048).t()}


def experts() -> State:
    """11,520 keys: 30 layers of 128 experts."""
    parts = itertools.product(range(30), range(128), ("gate", "up", "down"))
    keys = (f"layers.{layer}.experts.{expert}.{name}.weight" for layer, expert, name in parts)
    return OrderedDict((key, torch.randn(8, 8)) for key in keys)


def attention() -> State:
    """1 GiB: 16 blocks with q, k, v and an output layer."""
    names = (f"h.{n}.{name}.weight" for n in range(16) for name in "qkvo")
    return OrderedDict(zip(names, layers(0).values(), strict=True))


def weight_normed() -> State:
    state: State = OrderedDict()
    for key, value in layers(0, prefix="").items():
        state[f"{key}_g"], state[f"{key}_v"] = torch.rand(len(value), 1), value
    return state


def with_batchnorms() -> State:
    state: State = OrderedDict()
    for key, value in layers(0, prefix="").items():
        norm = torch.nn.BatchNorm1d(len(value)).state_dict(prefix=key.replace("weight", "norm."))
        state |= {key: value, **norm}
    return state


def run(folder: str, count: int, state: Callable[[int], State]) -> None:
    Path(folder).mkdir()
    for epoch in range(count):
        torch.save(state(epoch), f"{folder}/epoch{epoch}.pth")


FUSING = """version = 1
steps = [{ concat = ["h.{n}.q", "h.{n}.k", "h.{n}.v"], to = "h.{n}.qkv" }]
"""


def pickled(body: bytes, path: str, method: int = zipfile.ZIP_STORED) -> None:
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + body + b".")


def many_entries(path: str) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(1_100_000):
            archive.writestr(f"a/data/{number}", b"")


def many_views(path: str, *, is_zip: bool = True) -> None:
    flat = torch.zeros(1)
    views = {str(n): flat.view(1) for n in range(1_100_000)}
    torch.save(views, path, _use_new_zipfile_serialization=is_zip)


def many_header_entries(path: str) -> None:
    entry = b'{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    header = b"{" + b",".join(b'"%d":%s' % (n, entry) for n in range(1_100_000)) + b"}"
    Path(path).write_bytes(struct.pack("<Q", len(header)) + header)


def inflating(path: str) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", pickle.dumps({}, 2))
        archive.writestr("a/data/0", bytes(1200 << 20))


MAKERS: dict[str, Callable[[str], object]] = {
    **{
        f"{name}.pth": lambda path, n=n: torch.save(layers(n), path)
        for n, name in enumerate("abcd")
    },
    "a-copy.pth": lambda path: Path(path).write_bytes(Path("a.pth").read_bytes()),
    "plain.pth": lambda path: torch.save(layers(0, prefix=""), path),
    "one.pth": lambda path: torch.save({"module.weight": torch.randn(1 << 28)}, path),
    "ten.pth": lambda path: torch.save(layers(0, 640), path),
    "a.safetensors": lambda path: save_file(layers(0), path),
    "run": lambda path: run(path, 10, lambda epoch: layers(epoch, 16)),
    "small-run": lambda path: run(path, 50, lambda epoch: small_tensors(epoch, 20)),
    "dcp": lambda path: dcp.save({"model": layers(0)}, checkpoint_id=path),
    "many.pth": lambda path: torch.save(small_tensors(0), path),
    "many-other.pth": lambda path: torch.save(small_tensors(1), path),
    "many-renamed.pth": lambda path: torch.save(small_tensors(0, name="blocks"), path),
    "many-shifted.pth": lambda path: torch.save(small_tensors(0, step=2), path),
    "qkv.pth": lambda path: torch.save(attention(), path),
    "qkv.toml": lambda path: Path(path).write_text(FUSING),
    "batchnorm.pth": lambda path: torch.save(with_batchnorms(), path),
    "batchnorm.toml": lambda path: Path(path).write_text(
        'version = 1\nsteps = [{ fold = "*", kind = "batchnorm", eps = 1e-5 }]'
    ),
    "normed.pth": lambda path: torch.save(weight_normed(), path),
    "many-more.pth": lambda path: torch.save(small_tensors(0, 500_000), path),
    "small.pth": lambda path: torch.save(small_tensors(0, 20), path),
    "turned.pth": lambda path: torch.save(transposed(0, 32_000), path),
    "turned-other.pth": lambda path: torch.save(
        {"w": transposed(1, 32_000)["w"].contiguous()}, path
    ),
    "turned-ten.pth": lambda path: torch.save(transposed(0, 320_000), path),
    "turned-ten-other.pth": lambda path: torch.save(
        {"w": transposed(1, 320_000)["w"].contiguous()}, path
    ),
    "experts.pth": lambda path: torch.save(experts(), path),
    "limit-pickle-size": lambda path: pickled(b"N0" * (257 << 20), path),
    "limit-pickle-stack": lambda path: pickled(b"}" * 20_000_000, path),
    "limit-header-size": lambda path: Path(path).write_bytes(struct.pack("<Q", 1 << 27) + b"{}"),
    "limit-nesting": lambda path: pickled(b"N" + b"\x85" * 20_000_000, path),
    "limit-zip-entries": many_entries,
    "limit-zip-views": many_views,
    "limit-legacy-views": lambda path: many_views(path, is_zip=False),
    "limit-header-entries": many_header_entries,
    "limit-inflation": inflating,
    "limit-expansion": lambda path: torch.save({"w": torch.ones(1).expand(1 << 40)}, path),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for wanted in sys.argv[1:]:
        MAKERS[wanted](wanted)
