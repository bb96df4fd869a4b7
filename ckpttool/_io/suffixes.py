"""What the end of a file's name suggests. Content decides how a file is read, not this."""

import os
import re
from collections.abc import Iterable

from ckpttool._base.urls import is_url

TORCH = (".pth", ".pt", ".ckpt")
CHECKPOINTS = (*TORCH, ".pth.tar", ".safetensors")
WEIGHTS = (*CHECKPOINTS, ".bin")  # a `.bin` may as well be a tokenizer's
ARCHIVES = (".zip", ".tar", ".tgz", ".nemo")
FOREIGN = (".onnx", ".gguf", ".h5", ".hdf5", ".keras", ".msgpack", ".mpk", ".flax")
# A URL with another may be a folder.
READ = (*WEIGHTS, *ARCHIVES, *FOREIGN, ".pkl", ".th", ".npz", ".gz")
INDEXES = (".json", ".metadata")  # a source with one of these stands for its folder
OF_TRAINING_STATE = (".pt", ".pth", ".bin", ".pkl")  # after a name such as `optimizer`
OF_A_MODEL = (".ckpt", ".pth", ".mlpackage")  # under any name, these make a subfolder a model's

LOGS = (".log", ".out", ".err")
# Logs, settings, code and pictures. JSON is not among them, as it may be an index.
NO_WEIGHTS = (
    *LOGS, ".txt", ".csv", ".tsv", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".md", ".html",
    ".jinja", ".py", ".sh", ".ipynb", ".lock", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf",
    ".mp3", ".mp4", ".wav", ".wandb",
)  # fmt: skip

SCRIPTED = (".torchscript", ".jit")  # also before another suffix, as in `yolo.torchscript.pt`
BUNDLES = (".mlpackage", ".mlmodelc", ".savedmodel", ".zarr", ".orbax")  # other tools' folders
# In a model's folder, these hold its weights again for another framework.
OTHER_WEIGHTS = (
    ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".ort", ".gguf", ".ggml", ".pb", ".tflite",
    ".keras", ".mlmodel", ".pdparams", ".distcp", ".nemo",
)  # fmt: skip
# An output with one of these would promise a program, another format, or no weights at all.
NOT_WRITTEN = (
    *SCRIPTED, *BUNDLES, *OTHER_WEIGHTS, ".script", ".scripted", ".traced", ".ts", ".tjm", ".ptl",
    ".ptc", ".pte", ".ptd", ".pt2", ".ep", ".aoti", ".so", ".mar", ".engine", ".plan", ".trt",
    ".xml", ".blob", ".mlir", ".vmfb", ".coreml", ".lite", ".litert", ".litertlm", ".rknn", ".mnn",
    ".ncnn", ".dlc", ".hef", ".neff", ".om", ".nnef", ".kmodel", ".openvino", ".llamafile", ".npz",
    ".npy", ".hdf5", ".hdf", ".flax", ".pbtxt", ".pdiparams", ".pdmodel", ".caffemodel", ".mindir",
    ".mpk", ".bpk", ".joblib", ".skops", ".mat", ".parquet", ".json", ".yaml", ".yml", ".toml",
    ".csv", ".txt", ".py", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".lz4", ".7z", ".rar",
)  # fmt: skip


def any_of(suffixes: Iterable[str]) -> str:
    """A regular expression that matches each of these suffixes."""
    return f"({'|'.join(map(re.escape, suffixes))})"


def names_a_folder(source: str) -> bool:
    """Whether a source is a folder or its index. Of a URL, only the name is looked at."""
    if is_url(source):
        return not last_name_in(source).lower().endswith(READ)
    return os.path.isdir(source) or source.endswith(INDEXES)


def last_name_in(url: str) -> str:
    """The last part of a URL's path, made safe to use as a local file's name."""
    from urllib.parse import unquote  # slow to import

    path = url.partition("?")[0].rstrip("/")
    path = unquote(path.partition("#")[0]) if url.lower().startswith("http") else path
    return path.replace("\\", "/").rpartition("/")[2].replace("\0", "").lstrip(".")
