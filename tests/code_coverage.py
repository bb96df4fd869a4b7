"""A pytest plugin: a run of the whole suite fails if a documented code was never produced."""

import functools
import inspect

import pytest

from ckpttool._base import codes
from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._diff.changes import Cause

# Only this process is watched. Each of these needs another, and a test there asserts on it.
IN_OTHER_PROCESSES = {
    "disk-full": "needs a limit on the size of files, or a small disk",
}

_produced = set()


def documented():
    """(kind, code) for each code in the table, from which docs/codes.md is generated."""
    tables = {"cause": codes.CAUSES, "note": codes.NOTES, "error": codes.ERRORS}
    return {(kind, code) for kind, table in tables.items() for code in table}


def _watch(cls, kind):
    original = cls.__init__

    @functools.wraps(original)
    def init(self, *args, **kwargs):
        original(self, *args, **kwargs)
        _produced.add((kind, self.code))

    cls.__init__ = init


def pytest_configure():
    for cls, kind in ((Note, "note"), (CheckpointError, "error"), (Cause, "cause")):
        _watch(cls, kind)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _produced.update(map(tuple, getattr(node, "workeroutput", {}).get("codes", ())))


def _is_whole_suite(config):
    option = config.option
    narrowed = option.keyword or option.deselect or option.ignore or getattr(option, "lf", False)
    is_default = config.args_source == pytest.Config.ArgsSource.TESTPATHS
    marks_default = option.markexpr in config.getini("addopts")
    return is_default and marks_default and not narrowed and not option.collectonly


def _beyond_this_torch():
    """The codes whose tests are skipped, as this torch cannot write the files that they need."""
    from torch.distributed.checkpoint import save

    is_new = "use_collectives" in inspect.signature(save).parameters
    return set() if is_new else {("note", "ranks-differ")}


def pytest_sessionfinish(session, exitstatus):
    config = session.config
    if hasattr(config, "workeroutput"):
        config.workeroutput["codes"] = sorted(_produced)
    elif exitstatus == 0 and _is_whole_suite(config):
        unseen = {pair for pair in documented() - _produced if pair[1] not in IN_OTHER_PROCESSES}
        unseen -= _beyond_this_torch()
        if unseen:
            print(f"\nFAILED: no test produced these documented codes: {sorted(unseen)}")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
