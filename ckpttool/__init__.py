"""Make a PyTorch checkpoint load, and prove that it loaded right.

Importing this package imports no torch. Each name is imported when it is first used, so that the
command line starts quickly.
"""

TYPE_CHECKING = False  # type checkers take this name for true, and it spares importing `typing`
if TYPE_CHECKING:
    from ckpttool._base.errors import CheckpointError, CheckpointWarning
    from ckpttool._batchnorm.report import BatchNormReport
    from ckpttool._compare.result import Comparison
    from ckpttool._diff.changes import Change
    from ckpttool._diff.result import Diff, MismatchError
    from ckpttool._ops.diff import diff
    from ckpttool._ops.load import load
    from ckpttool._ops.load_into import load_into
    from ckpttool._ops.running.prove import compare, port
    from ckpttool._ops.running.update_bn import update_bn
del TYPE_CHECKING

__version__ = "0.2.0"

__all__ = [
    "BatchNormReport",
    "Change",
    "CheckpointError",
    "CheckpointWarning",
    "Comparison",
    "Diff",
    "MismatchError",
    "__version__",
    "compare",
    "diff",
    "load",
    "load_into",
    "port",
    "update_bn",
]

_HOMES = {
    "BatchNormReport": "_batchnorm.report",
    "Change": "_diff.changes",
    "CheckpointError": "_base.errors",
    "CheckpointWarning": "_base.errors",
    "Comparison": "_compare.result",
    "Diff": "_diff.result",
    "MismatchError": "_diff.result",
    "compare": "_ops.running.prove",
    "diff": "_ops.diff",
    "load": "_ops.load",
    "load_into": "_ops.load_into",
    "port": "_ops.running.prove",
    "update_bn": "_ops.running.update_bn",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ckpttool' has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(f"ckpttool.{_HOMES[name]}", fromlist=[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
