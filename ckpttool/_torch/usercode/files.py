"""Importing the user's files by path, under names that a spawned process can import too.

A DataLoader's spawned workers find a dataset's class by its module's name. So a file gets its
natural name where that is free, and otherwise a name under this module that spells its path.
"""

import ast
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from ckpttool._base.spec import import_path

__path__: list[str] = []  # lets this module have the submodules that `_PathFinder` finds


def import_file(path: Path) -> ModuleType:
    """Import a file: as a script would run, or as part of its package if its imports need that."""
    top = _package_of(path) or path
    name, folder = top.stem if top is path else top.name, str(top.parent)
    importlib.invalidate_caches()
    if name not in sys.modules:
        import_path.put_first(
            str(path.parent)
        )  # as `python file.py` would, for the file's own imports
        import_path.put_first(folder)
    inside = path.relative_to(top).with_suffix("").parts if top is not path else ()
    if _leads_to(name, top):
        return importlib.import_module(".".join((name, *inside)))
    sys.path.insert(0, folder)
    try:
        return importlib.import_module(".".join((__name__, f"p{os.fsencode(top).hex()}", *inside)))
    finally:
        # The file that has the natural name must stay the first to be found under it.
        sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)


def _package_of(path: Path) -> Path | None:
    """The folder of the outermost package, if the file has relative imports."""
    tree = ast.parse(path.read_bytes(), str(path))
    # One inside `try` has a fallback, with which the file works as a script.
    guarded = {id(inner) for n in ast.walk(tree) if isinstance(n, ast.Try) for inner in n.body}
    imports = (n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) and id(n) not in guarded)
    levels = max((node.level for node in imports), default=0)
    if not 0 < levels < len(path.parents):
        return None
    top = path.parents[levels - 1]
    while top.parent != top and (top.parent / "__init__.py").is_file():
        top = top.parent
    return top


def _leads_to(name: str, path: Path) -> bool:
    """Whether `import name` gives this file or folder."""
    try:
        found = None if "." in name else importlib.util.find_spec(name)
    except ValueError:  # a module without a spec, such as `__main__`
        return False
    places = [found.origin, *(found.submodule_search_locations or ())] if found else []
    return any(place and Path(place).resolve() == path for place in places)


class _PathFinder:
    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        above, _dot, last = name.rpartition(".")
        if above != __name__:
            return None
        path = os.fsdecode(bytes.fromhex(last[1:]))
        file = os.path.join(path, "__init__.py") if os.path.isdir(path) else path
        if os.path.isfile(file):
            return importlib.util.spec_from_file_location(name, file)
        namespace = ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = [path]
        return namespace


sys.meta_path.append(_PathFinder)
