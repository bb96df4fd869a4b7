"""The libraries of the extra `foreign`, which only a file of their own format imports."""

import importlib
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

from ckpttool._base.errors import CheckpointError


def library(module: str, file_name: str) -> Any:
    """Import the module that this file needs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise _missing(module, file_name) from None


def onnx_messages(file_name: str) -> Any:
    """onnx's own protobuf classes, without its package, which takes half a second to import.

    protobuf keeps one class for each message, so they are the same once onnx is imported.
    """
    folders = getattr(find_spec("onnx"), "submodule_search_locations", None) or []
    spec = PathFinder.find_spec("onnx.onnx_ml_pb2", folders)
    if spec is None or spec.loader is None:
        raise _missing("onnx", file_name)
    library("google.protobuf", file_name)
    messages = module_from_spec(spec)
    spec.loader.exec_module(messages)
    return messages


def _missing(module: str, file_name: str) -> CheckpointError:
    return CheckpointError(
        f"{file_name} needs {module.partition('.')[0]}, which is not installed",
        code="missing-extra",
        hint="pip install 'ckpttool[foreign]'",
    )
