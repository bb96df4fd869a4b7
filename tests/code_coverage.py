"""A pytest plugin: a run of the whole suite fails if a documented code was never produced."""

import functools
import re
from pathlib import Path

import pytest

from ckpttool._base.errors import CheckpointError
from ckpttool._base.notes import Note
from ckpttool._diff.changes import Cause

DOCS = Path(__file__).parents[1] / "docs"

# Only this process is watched. Each of these needs another, and a test there asserts on it.
IN_OTHER_PROCESSES = {
    "disk-full": "needs a limit on the size of files, or a small disk",
}

_produced = set()


def documented():
    """(kind, code) for each code in the docs' tables. A hazard is a note."""
    pages = (DOCS / "json.md").read_text(), (DOCS / "validation.md").read_text()
    sections = {
        "cause": [pages[0].split("## Causes")[1].split("## Notes")[0]],
        "note": [
            pages[0].split("## Notes")[1].split("## Errors")[0],
            pages[1].split("## DataParallel hazards")[1].split("## Activation")[0],
            pages[1].split("| Note |")[1].split("| Error |")[0],
        ],
        "error": [pages[0].split("## Errors")[1], pages[1].split("| Error |")[1]],
    }
    return {
        (kind, code)
        for kind, texts in sections.items()
        for cell in re.findall(r"^\| (`.*?) \|", "\n".join(texts), re.M)
        for code in re.findall(r"`([a-z-]+)`", cell)
    }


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
    marks_default = option.markexpr == "not slow and not pretrained"
    return is_default and marks_default and not narrowed and not option.collectonly


def pytest_sessionfinish(session, exitstatus):
    config = session.config
    if hasattr(config, "workeroutput"):
        config.workeroutput["codes"] = sorted(_produced)
    elif exitstatus == 0 and _is_whole_suite(config):
        unseen = {pair for pair in documented() - _produced if pair[1] not in IN_OTHER_PROCESSES}
        if unseen:
            print(f"\nFAILED: no test produced these documented codes: {sorted(unseen)}")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
