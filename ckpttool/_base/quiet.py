"""Ignoring warnings in one thread, without disturbing the filters that all threads share."""

import contextlib
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _InThisThread:
    """Stands where a filter has its message's pattern, and matches only in one thread."""

    def __init__(self, pattern: str) -> None:
        self.thread: int | None = threading.get_ident()
        self._pattern = pattern

    def match(self, text: str) -> bool:
        return threading.get_ident() == self.thread and bool(re.match(self._pattern, text))


@contextlib.contextmanager
def ignoring_warnings(pattern: str = "") -> Iterator[None]:
    """Ignore this thread's warnings whose text starts with the regular expression `pattern`.

    `warnings.catch_warnings` saves and restores the whole list of filters, so two threads that
    overlap in it leave one's filters behind.
    """
    matcher = _InThisThread(pattern)
    entry = ("ignore", matcher, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        matcher.thread = None  # in case another thread has copied the list meanwhile
        current: Any = warnings.filters
        for table in (filters, current):
            with contextlib.suppress(ValueError):
                table.remove(entry)
