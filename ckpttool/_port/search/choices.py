"""The choices that one run makes, and what else it could have chosen."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from ckpttool._base.keys import pattern
from ckpttool._compare.lineage import bits_in

T = TypeVar("T")
Options = Callable[[], Iterable[tuple[float, Any]]]  # costs and labels, with the default first
# Labels of the old weights that had this very input, so that a match does not clear a choice.
Rivals = Callable[[], Iterable[Hashable]]


class Place(NamedTuple):
    """What a choice is about. It is the same in every run."""

    kind: str
    key: str
    offset: int = 0


class Choice(NamedTuple):
    place: Place
    label: Hashable
    options: Options  # asked only if this choice is suspected
    rivals: Rivals | None


class Chooser:
    """Takes the pinned label, else what was pinned in the last such block, else the default."""

    def __init__(self, pins: Mapping[Place, Hashable]) -> None:
        self.made: list[Choice | None] = []
        self._pins = pins
        self._habits: dict[Hashable, Hashable] = {}

    def choose(
        self,
        place: Place,
        shape: tuple[int, ...],
        options: Options,
        realised: Callable[[Any], T | None],
        *,
        rivals: Rivals | None = None,
    ) -> tuple[T | None, int]:
        """The first result of `realised` that is not None, and the choice's mark: one bit."""
        family = place.kind, pattern(place.key)
        habits = (*family, shape, *place.key.split(".")[-2:]), (*family, shape), family
        labels = [self._habits[habit] for habit in habits if habit in self._habits]
        if place in self._pins:
            labels.insert(0, self._pins[place])
            self._habits.update(dict.fromkeys(habits, labels[0]))
        label = result = None
        for label in _chained(labels, options):
            if (result := realised(label)) is not None:
                break
        self.made.append(Choice(place, label, options, rivals))
        return result, 1 << (len(self.made) - 1)

    def new_mark(self) -> int:
        """One that stands for no choice."""
        self.made.append(None)
        return 1 << (len(self.made) - 1)

    def behind(self, marks: int) -> Iterator[Choice]:
        """The choices with these marks, the latest first."""
        return filter(None, (self.made[number] for number in bits_in(marks)))


def _chained(labels: list[Hashable], options: Options) -> Iterable[Hashable]:
    yield from labels
    yield from (label for _, label in options())
