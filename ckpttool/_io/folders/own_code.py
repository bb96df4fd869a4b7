"""The Python files that a model's configs name as its own. They are read as text, never run."""

import re
from collections.abc import Iterator
from typing import Any

from ckpttool._base.limits import MIB
from ckpttool._io.folders.beside import CONFIG, Beside
from ckpttool._io.location import Location, OpenFile

# The files in which transformers looks for an `auto_map`.
NAMING_CODE = (
    CONFIG, "tokenizer_config.json", "preprocessor_config.json", "processor_config.json",
    "video_preprocessor_config.json",
)  # fmt: skip

_MODULE = r"[\w-]+(?:\.[\w-]+)*"
_IMPORT = re.compile(rf"^[ \t]*from (\.+)({_MODULE})? +import +(\([^()]*\)|.*)", re.MULTILINE)
_MOST_FILES = 1000


def named_modules(settings: dict[str, Any]) -> list[str]:
    """`modeling_x.py` for `{"auto_map": {"AutoModel": "modeling_x.XModel"}}`.

    A class in another repository, `owner/name--modeling_x.XModel`, needs no file here.
    """
    found = (settings.get("auto_map"), settings.get("custom_pipelines"))
    classes = [text for text in _texts(found, 4) if "--" not in text]
    modules = (re.fullmatch(rf"({_MODULE})\.\w+", text) for text in classes)
    return list(dict.fromkeys(match[1].replace(".", "/") + ".py" for match in modules if match))


def _texts(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth and isinstance(value, (dict, list, tuple)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner, depth - 1)


def with_imports(home: Beside, folder: Location, names: list[str]) -> dict[str, OpenFile]:
    """Those of the files that the folder has, and all that they import from it."""
    files: dict[str, OpenFile] = {}
    seen: set[str] = set()
    pending = list(names)
    while pending and len(seen) < _MOST_FILES:
        if (name := pending.pop()) in seen or len(name) > 200:
            continue
        seen.add(name)
        if file := home.open_in(folder, name):
            files[name] = file
            text = bytes(file.read(0, min(file.nbytes, 4 * MIB))).decode(errors="replace")
            pending += _imported(name, text)
    return files


def _imported(importer: str, text: str) -> Iterator[str]:
    """The files that the relative imports in `text` may stand for, within the folder."""
    package = importer.split("/")[:-1]
    for dots, module, names in _IMPORT.findall(text):
        if (depth := len(package) + 1 - len(dots)) >= 0:
            for one in [module] if module else re.findall(r"\w+", names):
                path = "/".join([*package[:depth], *one.split(".")])
                yield from (f"{path}.py", f"{path}/__init__.py")
