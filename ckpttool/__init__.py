"""Make a PyTorch checkpoint load, and prove that it loaded right.

Importing this package imports no torch. Each name is imported when it is first used, so that the
command line starts quickly.
"""

TYPE_CHECKING = False  # type checkers take this name for true, and it spares importing `typing`
if TYPE_CHECKING:
    from ckpttool._base.errors import CheckpointError, CheckpointWarning
    from ckpttool._base.notes import Note
    from ckpttool._batchnorm.report import BatchNormReport
    from ckpttool._compare.result import Comparison
    from ckpttool._diff.changes import Change
    from ckpttool._diff.result import Diff, MismatchError
    from ckpttool._ops.best.best import best
    from ckpttool._ops.convert import convert
    from ckpttool._ops.diff import diff
    from ckpttool._ops.fix import fix
    from ckpttool._ops.identifying.identify import identify
    from ckpttool._ops.inspect import inspect
    from ckpttool._ops.load import load
    from ckpttool._ops.load_into import load_into
    from ckpttool._ops.recipe_output import save_recipe
    from ckpttool._ops.running.compare import compare
    from ckpttool._ops.running.port import port
    from ckpttool._ops.running.update_bn import update_bn
    from ckpttool._ops.running.validate import validate
    from ckpttool._ops.runs.average import average
    from ckpttool._ops.runs.history import history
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
    "Note",
    "__version__",
    "average",
    "best",
    "compare",
    "convert",
    "diff",
    "fix",
    "history",
    "identify",
    "inspect",
    "load",
    "load_into",
    "port",
    "save_recipe",
    "update_bn",
    "validate",
]

_HOMES = {
    "BatchNormReport": "_batchnorm.report",
    "Change": "_diff.changes",
    "CheckpointError": "_base.errors",
    "CheckpointWarning": "_base.errors",
    "Comparison": "_compare.result",
    "Diff": "_diff.result",
    "MismatchError": "_diff.result",
    "Note": "_base.notes",
    "average": "_ops.runs.average",
    "best": "_ops.best.best",
    "compare": "_ops.running.compare",
    "convert": "_ops.convert",
    "diff": "_ops.diff",
    "fix": "_ops.fix",
    "history": "_ops.runs.history",
    "identify": "_ops.identifying.identify",
    "inspect": "_ops.inspect",
    "load": "_ops.load",
    "load_into": "_ops.load_into",
    "port": "_ops.running.port",
    "save_recipe": "_ops.recipe_output",
    "update_bn": "_ops.running.update_bn",
    "validate": "_ops.running.validate",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ckpttool' has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(f"ckpttool.{_HOMES[name]}", fromlist=[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
