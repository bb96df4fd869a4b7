"""One small checkpoint of every format, for the tests and the fuzzer."""

import gzip
import io
import json
import pickle
import struct
import tarfile
import warnings
import zipfile

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

from tests.models import trained
from tests.oracle import CAN_SCRIPT, raw_bytes, rezip


def write_tar(path, state):
    """Torch can still read its oldest format, but no longer write it."""
    storages, tensors = io.BytesIO(), io.BytesIO()
    for stream in (storages, tensors):
        pickle.dump(len(state), stream, 2)
    keys = {}
    for number, tensor in enumerate(state.values()):
        kind = torch.LongStorage if tensor.dtype == torch.int64 else torch.FloatStorage
        pickle.dump((number, "cpu", kind), storages, 2)
        storages.write(struct.pack("<q", tensor.numel()) + raw_bytes(tensor))
        keys[id(tensor)] = 1000 + number
        pickle.dump((1000 + number, number, None), tensors, 2)
        numbers = (*tensor.shape, *tensor.stride(), 0)
        tensors.write(struct.pack(f"<i4x{len(numbers)}q", tensor.ndim, *numbers))
    pickle.dump([], storages, 2)
    root = io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return str(keys[id(value)]) if id(value) in keys else None

    Pickler(root, 2).dump(state)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for name, stream in (("storages", storages), ("tensors", tensors), ("pickle", root)):
            member = tarfile.TarInfo(name)
            member.size = stream.tell()
            archive.addfile(member, io.BytesIO(stream.getvalue()))


def write_shards(folder, state, suffix="safetensors"):
    folder.mkdir()
    keys, weight_map = list(state), {}
    for number, part in enumerate((keys[:4], keys[4:]), 1):
        name = f"model-{number:05}-of-00002.{suffix}"
        save = save_file if suffix == "safetensors" else torch.save
        save({key: state[key] for key in part}, folder / name)
        weight_map.update(dict.fromkeys(part, name))
    index = folder / f"model.{suffix}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return index


def write_all(folder):
    """Returns each sample's path by name. All hold the weights of `trained()`."""
    model = trained()
    state, wrapped = model.state_dict(), nn.DataParallel(model).cpu()
    paths = {name: folder / name for name in NAMES}
    torch.save({"model": wrapped.state_dict(), "epoch": 3}, paths["zip"])
    rezip(paths["zip"], paths["deflated"], method=zipfile.ZIP_DEFLATED)
    torch.save(wrapped.state_dict(), paths["legacy"], _use_new_zipfile_serialization=False)
    torch.save(wrapped, paths["module"])
    save_file(state, paths["safetensors"])
    paths["pickle"].write_bytes(pickle.dumps(wrapped.state_dict()))
    write_tar(paths["tar"], state)
    write_shards(paths["shards"], state)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if CAN_SCRIPT:
            torch.jit.script(model).save(str(paths["script"]))
        dcp.save({"model": wrapped.state_dict(), "step": 3}, checkpoint_id=paths["dcp"])
    return paths


def write_archives(folder, samples):
    """Archives of those samples."""
    paths = [folder / name for name in ("in-zip", "in-tar", "in-gzip", "arrays.npz", "small.npz")]
    inside = [samples["safetensors"], *samples["shards"].iterdir()]
    with (
        zipfile.ZipFile(paths[0], "w", zipfile.ZIP_DEFLATED) as zipped,
        tarfile.open(paths[1], "w") as tar,
    ):
        zipped.write(samples["zip"], "run/a.pth", zipfile.ZIP_STORED)
        zipped.writestr("notes.txt", "text")
        for path in inside[1:]:
            tar.add(path, f"./model/{path.name}")
    paths[2].write_bytes(gzip.compress(inside[0].read_bytes(), 0))
    arrays = {key: value.numpy() for key, value in trained().state_dict().items()}
    np.savez(paths[3], **arrays, objects=np.array([None]))
    np.savez_compressed(paths[4], w=np.ones((2, 3), ">f4").T)
    return paths


NAMES = (
    "zip",
    "deflated",
    "legacy",
    "module",
    "safetensors",
    "pickle",
    "tar",
    "shards",
    *(["script"] if CAN_SCRIPT else []),
    "dcp",
)
