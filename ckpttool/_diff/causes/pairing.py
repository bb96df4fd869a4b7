"""Finding which keys of a are keys of b under another name, in near-linear time."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from zlib_ng import zlib_ng

from ckpttool._base.keys import ancestors, is_index, join, leaf, parent, pattern
from ckpttool._diff.causes.evidence import Evidence, shape_of
from ckpttool._tensor.equality import same_tensor
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.storage import spans
from ckpttool._tensor.views import packed

_LONGEST_SUFFIX = 6  # segments
_TOO_MANY_FOR_CHANCE = 2000

_Contents = tuple[tuple[str, Shape | None], ...]  # a module's tensors: names and shapes


class Pairing:
    """Old key -> new key, from the strongest evidence to the weakest."""

    def __init__(self, evidence: Evidence) -> None:
        self.moves: dict[str, str] = {}
        self.by_bytes: set[str] = set()  # old keys whose bytes are those of their new key
        self.by_order = False  # some pairs rest on nothing but their order
        self._evidence = evidence
        self._taken: set[str] = set()
        self._unexpected, self._missing = evidence.keys("unexpected"), evidence.keys("missing")
        if self._unexpected and self._missing:
            if evidence.read_values:
                self._equal_bytes()
            self._shifted_indices()
            self._equal_modules()
            self._single_keys(parent)  # renamed within its module
            self._single_keys(lambda key: (leaf(parent(key)), leaf(key)))  # a changed module moved
            self._drop_collisions()

    def _pair(self, old: str, new: str) -> None:
        if old != new and old not in self.moves and new not in self._taken:
            self.moves[old] = new
            self._taken.add(new)

    def _left(self) -> tuple[list[str], list[str]]:
        ours = [key for key in self._unexpected if key not in self.moves]
        return ours, [key for key in self._missing if key not in self._taken]

    def _equal_bytes(self) -> None:
        """Pair keys whose tensors hold the same bytes, then the other keys of their modules."""
        a, b = self._evidence.a, self._evidence.b
        changed = [key for key in self._evidence.changes if key in a and key in b]
        ours = {k: a[k] for k in (*self._unexpected, *changed) if isinstance(a[k], LazyTensor)}
        theirs = {k: b[k] for k in (*self._missing, *changed) if isinstance(b[k], LazyTensor)}
        shapes = {t.shape for t in ours.values()} & {t.shape for t in theirs.values()}
        prints = (
            # Scalars agree by chance too often to prove anything.
            {key: _fingerprint(t) for key, t in side.items() if t.shape in shapes and t.numel > 1}
            for side in (ours, theirs)
        )
        pairs = list(_alike(*prints))
        for old, new in pairs:
            # Chance makes a pair or two of equal CRCs, not thousands.
            if len(pairs) > _TOO_MANY_FOR_CHANCE or same_tensor(ours[old], theirs[new]):
                self._pair(old, new)
        self.by_bytes = set(self.moves)
        if len(self.moves) == len(a):
            return
        # A module's other keys, such as a bias of zeros, go where its proven ones went.
        went_to = {
            parent(old): parent(new) for old, new in self.moves.items() if leaf(old) == leaf(new)
        }
        for old in a:
            if parent(old) in went_to:
                new = join(went_to[parent(old)], leaf(old))
                if new in b and shape_of(a[old]) == shape_of(b[new]):
                    self._pair(old, new)

    def _shifted_indices(self) -> None:
        """Containers that hold the same layers in the same order, under other numbers."""
        a, b = self._evidence.a, self._evidence.b
        ours, theirs = self._left()
        containers = {path for key in ours for path in _containers(key)}
        containers &= {path for key in theirs for path in _containers(key)}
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
            layout = [(pattern(key), shape_of(a[key])) for key in old]
            if layout == [(pattern(key), shape_of(b[key])) for key in new]:
                for pair in zip(old, new, strict=True):
                    self._pair(*pair)

    def _equal_modules(self) -> None:
        """Modules with the same tensors' names and shapes; the rest of their paths breaks ties."""
        ours, theirs = self._left()
        sides = _modules(ours, self._evidence.a), _modules(theirs, self._evidence.b)

        def match(clue: Callable[[str], Hashable], *, in_order: bool = False) -> bool:
            marks = ({path: (held, clue(path)) for path, held in side.items()} for side in sides)
            pairs = list(_alike(*marks, in_order=in_order))
            for old, new in pairs:
                del sides[1][new]
                for name, _ in sides[0].pop(old):
                    self._pair(join(old, name), join(new, name))
            return bool(pairs)

        deepest = max((path.count(".") + 1 for path in sides[0]), default=0)
        for depth in range(min(deepest, _LONGEST_SUFFIX), -1, -1):
            match(partial(_indices_and_suffix, depth))
        match(leaf)
        match(lambda path: None)
        # `q` is `query`, whatever order a sorted file has them in.
        match(lambda path: (_indices_and_suffix(0, path), leaf(path)[:1]))
        self.by_order = match(lambda path: None, in_order=True)

    def _single_keys(self, clue: Callable[[str], Hashable]) -> None:
        """The only tensor on each side with its shape and this clue."""
        sides = zip(self._left(), (self._evidence.a, self._evidence.b), strict=True)
        marks = ({key: (clue(key), shape_of(side[key])) for key in keys} for keys, side in sides)
        for old, new in _alike(*marks):
            self._pair(old, new)

    def _drop_collisions(self) -> None:
        """A key may only move to a name that is free, or whose holder moves too."""
        coming_to = {new: old for old, new in self.moves.items()}
        staying = [new for new in coming_to if new in self._evidence.a and new not in self.moves]
        for key in staying:
            if key in coming_to:
                del self.moves[coming_to[key]]
                staying.append(coming_to[key])


def _alike(*sides: Mapping[str, Hashable], in_order: bool = False) -> Iterator[tuple[str, str]]:
    """Pair the names that alone have their mark on each side; or, equally many, by their order."""
    ours: dict[Hashable, list[str]] = {}
    theirs: dict[Hashable, list[str]] = {}
    for groups, side in zip((ours, theirs), sides, strict=True):
        for name, mark in side.items():
            groups.setdefault(mark, []).append(name)
    for mark, names in ours.items():
        if len(theirs.get(mark, ())) == len(names) and (in_order or len(names) == 1):
            yield from zip(names, theirs[mark], strict=True)


def _modules(keys: Iterable[str], entries: Mapping[str, Any]) -> dict[str, _Contents]:
    held: dict[str, list[tuple[str, Shape | None]]] = {}
    for key in keys:
        if not key.startswith(".") and not key.endswith("."):  # path and name must join up again
            held.setdefault(parent(key), []).append((leaf(key), shape_of(entries[key])))
    return {path: tuple(sorted(contents, reverse=True)) for path, contents in held.items()}


def _indices_and_suffix(depth: int, path: str) -> Hashable:
    segments = path.split(".")
    return *filter(is_index, segments), *segments[max(0, len(segments) - depth) :]


def _fingerprint(tensor: LazyTensor) -> Hashable:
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


def _natural(key: str) -> list[tuple[int, str]]:
    return [(int(part), "") if is_index(part) else (-1, part) for part in key.split(".")]
