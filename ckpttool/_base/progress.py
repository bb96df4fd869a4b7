"""How long work reports its progress, and the bar that shows it."""

import contextlib
from collections.abc import Iterator
from typing import Any


class Progress:
    """Ignores all progress."""

    def start(self, label: str, total: int | None, unit: str = "B") -> None:
        """Begin a stage of `total` units, ending any stage before it."""

    def advance(self, amount: int) -> None:
        """Count `amount` more units as done."""


SILENT = Progress()


@contextlib.contextmanager
def progress_bar(is_wanted: bool) -> Iterator[Progress]:
    with contextlib.closing(_Bar()) as bar:
        yield bar if is_wanted else SILENT


class _Bar(Progress):
    """Appears only once a stage has lasted long enough to need it."""

    def __init__(self) -> None:
        self._bar: Any = None

    def start(self, label: str, total: int | None, unit: str = "B") -> None:
        from tqdm import tqdm

        self.close()
        scale = unit == "B"
        self._bar = tqdm(
            desc=label,
            total=total,
            unit=unit,
            unit_scale=scale,
            unit_divisor=1024,
            delay=0.5,
            leave=False,
        )

    def advance(self, amount: int) -> None:
        if self._bar is not None:
            self._bar.update(amount)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
