"""Ranking transformers' classes for a file, by their source as text."""

import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ckpttool._identify.registries.sources import text_of
from ckpttool._identify.shapes import COUNT, Wanted

Tree = dict[str, "Tree"]  # the file's keys by segment, without their indices

_CLASS = re.compile(r"(?m)^class (\w+)(?:\(([^)]*)\))?:")
_INIT = re.compile(r"(?ms)^    def __init__\(.*?(?=^    def |\Z)")
_ATTRIBUTE = re.compile(r'self\.(\w+)(?:: [^=\n]+)? = |(?:register_\w+|add_module)\(\s*f?"(\w+)')
_ALWAYS = re.compile(r"(?m)^ {8}self\.(\w+) = (?:nn\.(?:Linear|Conv|Embedding|Param)|\w+RMSNorm)")
_BUILT_ELSEWHERE = re.compile(
    r"from_config\(|load_backbone\(|nn\.(LSTM|GRU|Multi|Trans)|weight_norm"
)
_TABLE = re.compile(r"(?ms)^([A-Z_]+) = [{(](.*?)^[})]")
_DEFAULT = re.compile(r'(?m)^\s+"?\w+"?(?::[^=\n]+=|=|:) ?[(\[]?([0-9]+(?:_[0-9]+)*(?:, [0-9]+)*)')
_OF_TORCH = {"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}


class _Class(NamedTuple):
    attributes: frozenset[str]
    always: frozenset[str]  # those that surely hold weights
    builds: frozenset[str]  # the other classes of its file that it names
    is_open: bool  # whether it also builds modules whose source is not in its file


class Ranked(NamedTuple):
    """The best sorts first."""

    strangeness: float  # from 0, if the class has just the file's names
    other_sizes: float  # the share of the file's sizes that are no default of its config
    name: str


def ranked(root: Path, wanted: Wanted) -> list[Ranked]:
    """The model classes that have the file's first names."""
    tree: Tree = {}
    for pattern in wanted.patterns:
        node = tree
        for segment in re.sub(r"(^|\.)#(?=\.|$)", "", pattern).lstrip(".").split("."):
            node = node.setdefault(segment, {})
    found, shared = [], root / "modeling_layers.py"
    heads = _classes(text_of(shared), {}) if shared.exists() else {}
    for path in root.glob("models/*/modeling_*.py"):
        text = text_of(path)
        tops = [name for name in tree if f"self.{name.partition('#')[0]}" in text]
        if 2 * len(tops) < len(tree):
            continue
        classes = _classes(text, heads)
        exported = re.findall(r'"(\w+)"', text.rpartition("\n__all__ = ")[2])
        sizes = functools.cache(functools.partial(_other_sizes, path.parent, wanted))
        for name in exported:
            if name in classes and not name.endswith("PreTrainedModel"):
                cost = _cost(tree, frozenset([name]), classes, is_top=True)
                found += [Ranked(round(cost, 3), sizes(), name)] if cost < 0.6 else []
    return sorted(found)


def _classes(text: str, heads: Mapping[str, _Class]) -> dict[str, _Class]:
    """Those of one file. The `heads` that many files inherit from wrap the file's bare model."""
    parts = _CLASS.split(text)
    names, tables = set(parts[1::3]), dict(_TABLE.findall(text))
    prefixes = re.findall(r'base_model_prefix = "(\w+)"', text)
    bare = frozenset(name for name in names if name.endswith("Model"))
    found = {
        name: one._replace(attributes=one.attributes.union(prefixes), builds=bare, is_open=False)
        for name, one in heads.items()
        if name.startswith("GenericFor")
    }
    for name, bases, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        own = "".join(_INIT.findall(body)[:1])
        own += "".join(_methods(body, set(re.findall(r"self\.(_\w+)\(", own))))
        words = set(re.findall(r"\b[A-Z]\w+", own))
        words.update(w for one in words & tables.keys() for w in re.findall(r"\w+", tables[one]))
        parents = [found[base] for base in re.findall(r"\w+", bases or "") if base in found]
        attributes = {_plain(a or b) for a, b in _ATTRIBUTE.findall(own)}
        found[name] = _Class(
            frozenset(attributes).union(*(one.attributes for one in parents)),
            frozenset(map(_plain, _ALWAYS.findall(own))),
            frozenset(words & names - {name}).union(*(one.builds for one in parents)),
            bool(_BUILT_ELSEWHERE.search(own)),
        )
    return found


def _methods(body: str, names: set[str]) -> Iterator[str]:
    for name in names:
        yield from re.findall(rf"(?ms)^    def {name}\(.*?(?=^    def |\Z)", body)


def _plain(name: str) -> str:
    return re.sub(r"[0-9]+", "#", name)


def _cost(tree: Tree, names: frozenset[str], classes: Mapping[str, _Class], is_top: bool) -> float:
    """How badly the likeliest of these classes, or of the classes in their lists, has the tree."""
    if not is_top:  # an index hides a list of blocks, which may be a class itself
        names = names.union(
            *(classes[name].builds for name in names if not _has(classes[name], tree))
        )
    own = [classes[name] for name in names]
    best = max(own, key=lambda one: (_has(one, tree), -len(one.always - tree.keys())), default=None)
    total = 0.0
    for segment, below in tree.items():
        owners = [one for one in own if segment in one.attributes]
        if not owners:
            total += segment not in _OF_TORCH
        elif below.keys() - _OF_TORCH:
            inner = frozenset[str]().union(*(one.builds for one in owners))
            cost = _cost(below, inner, classes, is_top=False) / 2
            total += min(cost, 0.004) if any(one.is_open for one in owners) else cost
    absent = best.always - tree.keys() - {"lm_head", "proj_out", "decoder"} if best else ()
    return min(1, (total + len(absent) / 4) / len(tree))


def _has(one: _Class, tree: Tree) -> int:
    return len(one.attributes & tree.keys())


def _other_sizes(folder: Path, wanted: Wanted) -> float:
    texts = "".join(map(text_of, folder.glob("configuration_*.py")))
    numbers = {int(n) for own in _DEFAULT.findall(texts) for n in own.split(", ")}
    depths = {n for (_, axis), n in wanted.measures.items() if axis == COUNT and n > 2}
    weights = {size: 1.0 for size in (*wanted.sizes[:12], *depths) if size > 2}
    weights |= dict.fromkeys(wanted.sizes[:1], 2.0)
    return round(
        sum(w for n, w in weights.items() if n not in numbers) / sum([1, *weights.values()]), 3
    )
