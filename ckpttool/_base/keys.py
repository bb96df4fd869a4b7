"""Keys as dotted paths, and folding their repeated blocks for display."""

from collections.abc import Iterable, Iterator, Sequence

from ckpttool._base.text import Labels


def parent(key: str) -> str:
    return key.rpartition(".")[0]


def leaf(key: str) -> str:
    return key.rpartition(".")[2]


def join(path: str, rest: str) -> str:
    return f"{path}.{rest}" if path and rest else path or rest


def ancestors(key: str) -> Iterator[str]:
    """The module paths above `key`, innermost first and ending with the root's, ""."""
    while key:
        key = parent(key)
        yield key


def first_segments(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(key.partition(".")[0] for key in keys))


def is_extra_state(key: str) -> bool:
    """Whether a module's `get_extra_state` made this entry, which is then its own business."""
    return leaf(key) == "_extra_state"


def is_index(segment: str) -> bool:
    return segment.isascii() and segment.isdigit() and len(segment) < 10


def pattern(key: str) -> str:
    """`key` with every index as `#`, so that repeated blocks coincide."""
    return ".".join(["#" if segment.isdigit() else segment for segment in key.split(".")])


def ranges(numbers: Iterable[int]) -> str:
    """`3`, `{0..31}` or `{0,2,5..7}`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(first) if first == last else f"{first}..{last}" for first, last in runs]
    return parts[0] if parts[0].isdigit() and len(parts) == 1 else f"{{{','.join(parts)}}}"


def fold(keys: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Group keys that differ only in their indices: (`layers.{0..31}.bias`, its keys).

    A label expands to exactly its keys, so a ragged family is split rather than overstated.
    """
    families: dict[str, list[str]] = {}
    for key in keys:
        families.setdefault(pattern(key), []).append(key)
    return [group for family in families.values() for group in _fold_family(family)]


def _fold_family(family: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Join keys that differ only in their numbers, as `blocks.{0-3}.w`, with the keys of each."""
    segments, width = ".".join(family).split("."), family[0].count(".") + 1
    columns = [segments[position::width] for position in range(width)]
    varying = [column for column in columns if len(set(column)) > 1]
    if len(varying) == 1 and all(map(is_index, varying[0])):  # the usual case, and far quicker
        parts = (ranges(map(int, c)) if c is varying[0] else c[0] for c in columns)
        return [(".".join(parts), list(family))]
    rows = {row: [key] for row, key in zip(zip(*columns, strict=True), family, strict=True)}
    for position in reversed(range(width)):
        if len(rows) == 1 or not all(is_index(row[position]) for row in rows):
            continue
        alike: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
        for row in rows:
            alike.setdefault(row[:position] + row[position + 1 :], []).append(row)
        folded = {}
        for rest, members in alike.items():
            label = members[0][position]
            if len(members) > 1:
                label = ranges(int(row[position]) for row in members)
            keys = [key for row in members for key in rows[row]]
            folded[(*rest[:position], label, *rest[position:])] = keys
        rows = folded
    return [(".".join(row), keys) for row, keys in rows.items()]


def folded(keys: Iterable[str]) -> list[str]:
    return Labels([(label or "(top level)", len(group)) for label, group in fold(keys)])


def layer_text(path: str) -> str:
    return path or "the model itself"
