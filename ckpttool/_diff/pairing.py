"""Finding which keys of a are keys of b under another name, in near-linear time."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from zlib_ng import zlib_ng

from ckpttool._core.equality import same_tensor
from ckpttool._core.keys import ancestors, is_index, join, leaf, parent, pattern
from ckpttool._core.packing import packed
from ckpttool._core.storage import spans
from ckpttool._core.tensors import Tensor
from ckpttool._diff.evidence import Evidence, shape_of

_LONGEST_SUFFIX = 6  # segments


class Pairing:
    """Old key -> new key, from the strongest evidence to the weakest."""

    def __init__(self, evidence: Evidence) -> None:
        self.moves: dict[str, str] = {}
        self.by_bytes = 0
        self.by_order = False  # some pairs rest on nothing but their order
        self._evidence = evidence
        self._taken: set[str] = set()
        self._unexpected, self._missing = evidence.keys("unexpected"), evidence.keys("missing")
        if self._unexpected and self._missing:
            if evidence.read_values:
                self._equal_bytes()
            self._shifted_indices()
            self._equal_modules()
            self._renamed_leaves()
            self._drop_collisions()

    def _pair(self, old: str, new: str) -> None:
        if old != new and old not in self.moves and new not in self._taken:
            self.moves[old] = new
            self._taken.add(new)

    def _left(self) -> tuple[list[str], list[str]]:
        ours = [key for key in self._unexpected if key not in self.moves]
        return ours, [key for key in self._missing if key not in self._taken]

    def _equal_bytes(self) -> None:
        a, b = self._evidence.a, self._evidence.b
        changed = [key for key in self._evidence.changes if key in a and key in b]
        ours = {k: a[k] for k in (*self._unexpected, *changed) if isinstance(a[k], Tensor)}
        theirs = {k: b[k] for k in (*self._missing, *changed) if isinstance(b[k], Tensor)}
        shapes = {t.shape for t in ours.values()} & {t.shape for t in theirs.values()}
        # Scalars agree by chance too often to prove anything.
        sides = [
            [k for k, t in side.items() if t.shape in shapes and t.numel > 1]
            for side in (ours, theirs)
        ]
        tables = [
            _grouped(keys, lambda k, s=side: _fingerprint(s[k]))
            for keys, side in zip(sides, (ours, theirs), strict=True)
        ]  # type: ignore[misc]
        for (old,), (new,) in _groups_of(*tables, most=1):
            if same_tensor(ours[old], theirs[new]):
                self._pair(old, new)
        self.by_bytes = len(self.moves)
        # A module's other keys, such as a bias of zeros, go where its proven ones went.
        went_to = {
            parent(old): parent(new) for old, new in self.moves.items() if leaf(old) == leaf(new)
        }
        for old in a if len(self.moves) < len(a) else ():
            if parent(old) in went_to:
                new = join(went_to[parent(old)], leaf(old))
                if new in b and shape_of(a[old]) == shape_of(b[new]):
                    self._pair(old, new)

    def _shifted_indices(self) -> None:
        """Containers that hold the same layers in the same order, under other numbers."""
        a, b = self._evidence.a, self._evidence.b
        ours, theirs = self._left()
        containers = {p for key in ours for p in _containers(key)} & {
            p for key in theirs for p in _containers(key)
        }
        if not containers:
            return
        members: dict[str, tuple[list[str], list[str]]] = {path: ([], []) for path in containers}
        for side, keys in enumerate((a, b)):
            for key in sorted(keys, key=_natural):
                for path in _containers(key):
                    if path in members:
                        members[path][side].append(key)
        for path in sorted(containers, key=len):
            old, new = members[path]
            if [(pattern(k), shape_of(a[k])) for k in old] == [
                (pattern(k), shape_of(b[k])) for k in new
            ]:
                for pair in zip(old, new, strict=True):
                    self._pair(*pair)

    def _equal_modules(self) -> None:
        """Modules with the same tensors' names and shapes; the rest of their paths breaks ties."""
        left = self._left()
        modules = [_grouped(keys, parent) for keys in left]
        marks: list[dict[Any, Hashable]] = [
            {
                path: frozenset((leaf(k), shape_of(side[k])) for k in keys)
                for path, keys in table.items()
            }
            for table, side in zip(modules, (self._evidence.a, self._evidence.b), strict=True)
        ]
        segments = {path: str(path).split(".") for table in marks for path in table}

        def match(clue: Callable[[list[str]], Hashable], most: int | None) -> int:
            tables = [_grouped(side, lambda p, s=side: (s[p], clue(segments[p]))) for side in marks]  # type: ignore[misc]
            pairs = [
                p for old, new in _groups_of(*tables, most=most) for p in zip(old, new, strict=True)
            ]
            for old, new in pairs:
                del marks[0][old], marks[1][new]
                for key in modules[0][old]:
                    self._pair(key, join(new, leaf(key)))
            return len(pairs)

        longest = min(_LONGEST_SUFFIX, max(map(len, segments.values()), default=0))
        for depth in range(longest, -1, -1):
            match(
                lambda path, d=depth: (*filter(is_index, path), *path[max(0, len(path) - d) :]), 1
            )  # type: ignore[misc]
        match(lambda path: path[-1], 1)
        match(lambda path: None, 1)
        self.by_order = bool(match(lambda path: None, None))

    def _renamed_leaves(self) -> None:
        """Within one module, the only tensor of its shape on each side."""
        sides = zip(self._left(), (self._evidence.a, self._evidence.b), strict=True)
        tables = [
            _grouped(keys, lambda k, s=side: (parent(k), shape_of(s[k]))) for keys, side in sides
        ]  # type: ignore[misc]
        for (old,), (new,) in _groups_of(*tables, most=1):
            self._pair(old, new)

    def _drop_collisions(self) -> None:
        """A key may only move to a name that is free, or whose holder moves too."""
        coming_to = {new: old for old, new in self.moves.items()}
        staying = [new for new in coming_to if new in self._evidence.a and new not in self.moves]
        for key in staying:
            if key in coming_to:
                del self.moves[coming_to[key]]
                staying.append(coming_to[key])


def _grouped(items: Iterable[Any], mark: Callable[[Any], Hashable]) -> dict[Any, list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for item in items:
        groups.setdefault(mark(item), []).append(item)
    return groups


def _groups_of(
    *tables: dict[Any, list[Any]], most: int | None
) -> Iterator[tuple[list[Any], list[Any]]]:
    """Groups with one mark and one size on both sides."""
    ours, theirs = tables
    for mark, group in ours.items():
        if len(theirs.get(mark, ())) == len(group) <= (most or len(group)):
            yield group, theirs[mark]


def _fingerprint(tensor: Tensor) -> Hashable:
    data = packed(tensor)
    crc = data.crc
    if crc is None:
        crc = 0
        for start, size in spans(data.nbytes, data.block_size):
            crc = zlib_ng.crc32(data.read(start, size), crc)
    return tensor.shape, tensor.dtype.name, crc


def _containers(key: str) -> Iterator[str]:
    """The paths above `key` whose next segment is an index."""
    return (parent(path) for path in (key, *ancestors(key)) if is_index(leaf(path)))


def _natural(key: str) -> Sequence[tuple[int, str]]:
    return [(int(part), "") if is_index(part) else (-1, part) for part in key.split(".")]
