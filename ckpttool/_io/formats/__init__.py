"""A module for each format. To add one, define its `FORMAT` and list it here."""

from ckpttool._io.formats import (
    dcp,
    legacy,
    model_folder,
    plain_pickle,
    safetensors,
    shards,
    tar,
    torch_zip,
    torchscript,
)
from ckpttool._io.registry import FORMATS

FORMATS += [
    dcp.FORMAT,
    model_folder.FORMAT,  # takes every other folder
    safetensors.FORMAT,  # before the other files, since its length field can spell any signature
    torchscript.FORMAT,
    torch_zip.FORMAT,  # takes every other ZIP
    legacy.FORMAT,
    tar.FORMAT,
    plain_pickle.FORMAT,
    shards.FORMAT,
]
