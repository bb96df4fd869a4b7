"""sentence-transformers' modules, which lie in subfolders and are part of the model.

Their weights are read under the folder's name, as `2_Dense.linear.weight`, and written back there.
"""

import re

from ckpttool._io import json_text
from ckpttool._io.file_set import check_inside
from ckpttool._io.folders.beside import Beside
from ckpttool._io.folders.names import MODULES, USUAL_NAMES
from ckpttool._io.location import Location

_MODULE_FOLDER = r"(\w+_)?[0-9]+_[A-Z]\w*"  # a router keeps its own as `query_0_Transformer`
_DEEPEST = 3


def module_folders(beside: Beside, folder: Location) -> list[str]:
    """The paths of all modules within `folder`, in their order. "" is the folder itself."""
    if not (file := beside.open_in(folder, MODULES)):
        return []
    modules = json_text.read(file, file.name, "text")
    listed = (
        (one.get("path") for one in modules if isinstance(one, dict))
        if type(modules) is list
        else ()
    )
    paths = [path.strip("/") for path in listed if isinstance(path, str)]
    for path in paths:
        check_inside(file.name, path)
    for path in paths:  # it grows
        inside = (
            (folder.child(path) if path else folder).listing()
            if path.count("/") < _DEEPEST
            else None
        )
        own = (
            f"{path}/{name}".lstrip("/")
            for name in inside or ()
            if re.fullmatch(_MODULE_FOLDER, name)
        )
        paths += [one for one in own if one not in paths]
    return list(dict.fromkeys(paths))


def weights_files(beside: Beside, folder: Location) -> dict[str, str]:
    """For each module that has weights, their file's name. The first is the main model."""
    found = {}
    for path in module_folders(beside, folder):
        names = (folder.child(path) if path else folder).listing() or ()
        if name := next((name for name in USUAL_NAMES if name in names), None):
            found[path] = name
    return found


def prefix_of(path: str) -> str:
    return path.replace("/", ".") + "."
