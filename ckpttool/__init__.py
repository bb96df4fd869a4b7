"""Make a PyTorch checkpoint load, and prove that it loaded right."""

from ckpttool._core.errors import CheckpointError, CheckpointWarning

__version__ = "0.1.0"

__all__ = ["CheckpointError", "CheckpointWarning", "__version__"]
