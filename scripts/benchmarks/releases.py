"""Earlier releases, taken from the git history, to measure this one against."""

import compileall
import contextlib
import io
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

FIRST = "08a43a7200c850091680d6f72be9ee3d50744b6f"
LAST = "8c16940"


def unpacked(commit: str, parent: Path) -> Path:
    """A folder that holds the package as it was."""
    folder, command = parent / commit, ["git", "archive", commit, "ckpttool"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    compileall.compile_dir(folder, quiet=1)
    return folder


class Release:
    """An earlier release in this process, beside the installed one."""

    def __init__(self, commit: str, parent: Path) -> None:
        self._folder = str(unpacked(commit, parent))
        self._modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def imported(self) -> Iterator[None]:
        """Within this, `import ckpttool` gives that release."""
        self._swap()
        sys.path.insert(0, self._folder)
        try:
            yield
        finally:
            sys.path.remove(self._folder)
            self._swap()

    def _swap(self) -> None:
        names = [name for name in sys.modules if name.partition(".")[0] == "ckpttool"]
        taken = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(self._modules)
        self._modules = taken
