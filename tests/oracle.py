"""Judging results with stock torch."""

import copy
import io
import shlex
import zipfile

import torch

CAN_SCRIPT = hasattr(torch.jit, "script")  # gone from torch 2.16


def stock_load(path, **options):
    return torch.load(path, weights_only=True, **options)


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def raw_bytes(tensor):
    if tensor.is_quantized:
        return raw_bytes(tensor.int_repr()) + raw_bytes(tensor.dequantize())
    if tensor.layout != torch.strided:
        return str(tensor.layout).encode() + raw_bytes(tensor.to_dense())
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.element_size() == 1:  # some one-byte dtypes cannot even be copied
        tensor = tensor.view(torch.uint8)
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes()


def _fingerprint(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), raw_bytes(value)
    if isinstance(value, dict):
        return {key: _fingerprint(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), [_fingerprint(item) for item in value]
    return value


def assert_identical(got, want, *, ordered=True):
    """The same keys, dtypes, shapes and bits."""
    assert (list(got) == list(want)) if ordered else (sorted(got) == sorted(want))
    assert [key for key in want if _fingerprint(got[key]) != _fingerprint(want[key])] == []


def rezip(source, target, *, edit=lambda name, data: (name, data), method=zipfile.ZIP_STORED):
    """Copy a ZIP as another tool would, passing each entry through `edit`."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", method) as new:
        for name in old.namelist():
            if not name.endswith(".format_version"):
                new.writestr(*edit(name, old.read(name)))


def flip_a_bit_of(tensor, path):
    data = bytearray(path.read_bytes())
    data[data.index(raw_bytes(tensor)[:64]) + 1] ^= 1
    path.write_bytes(data)


def can_save(dtype):
    """Torch had some dtypes before it could save them."""
    try:
        torch.save(torch.empty(1, dtype=dtype), io.BytesIO())
    except KeyError:
        return False
    return True


def pasted(hint, flag, count):
    """The first `flag` in a hint with its `count` values, as a shell would read them."""
    return shlex.split(hint[hint.index(flag) :])[: 1 + count]
