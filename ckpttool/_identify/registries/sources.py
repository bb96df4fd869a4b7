"""An installed library's source as text, which is far quicker to read than to import."""

import importlib.util
from pathlib import Path


def folder_of(library: str) -> Path | None:
    found = importlib.util.find_spec(library)
    return Path(found.origin).parent if found and found.origin else None


def text_of(path: Path) -> str:
    return path.read_text("utf-8", "replace")
