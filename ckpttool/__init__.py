"""Make a PyTorch checkpoint load, and prove that it loaded right.

Importing this package imports no torch.
"""

from ckpttool._core.errors import CheckpointError, CheckpointWarning
from ckpttool._diff.records import Change, Diff, MismatchError
from ckpttool._ops.diff import diff
from ckpttool._ops.load import load
from ckpttool._ops.load_into import load_into
from ckpttool._ops.update_bn import update_bn
from ckpttool._validate.report import BatchNormReport

__version__ = "0.1.0"

__all__ = [
    "BatchNormReport",
    "Change",
    "CheckpointError",
    "CheckpointWarning",
    "Diff",
    "MismatchError",
    "__version__",
    "diff",
    "load",
    "load_into",
    "update_bn",
]
