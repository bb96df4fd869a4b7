"""Relative paths that keep their meaning when the user's code changes the working directory."""

import os


def working_folder() -> str:
    """The working directory, or "" if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def as_seen_from(folder: str, path: str) -> str:
    """The path that now leads where `path` led while `folder` was the working directory."""
    return path if folder == working_folder() else os.path.join(folder, path)
