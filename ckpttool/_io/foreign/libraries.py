"""The libraries of the extra `foreign`, which only a file of their own format imports."""

import importlib
from typing import Any

from ckpttool._base.errors import CheckpointError


def library(module: str, file_name: str) -> Any:
    """Import the module that this file needs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise CheckpointError(
            f"{file_name} needs {module.partition('.')[0]}, which is not installed",
            code="missing-extra",
            hint="pip install 'ckpttool[foreign]'",
        ) from None
