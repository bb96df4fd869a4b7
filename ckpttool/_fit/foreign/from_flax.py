"""Flax's layers, of Linen and of NNX. No file has a graph, so names and shapes tell their kinds."""

import contextlib
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from ckpttool._base.hints import option, phrase
from ckpttool._base.keys import ancestors, folded, join, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.text import listed
from ckpttool._conventions import norms
from ckpttool._diff.changes import Cause
from ckpttool._fit.foreign.eps import eps_notes
from ckpttool._fit.foreign.layered import layouts
from ckpttool._fit.foreign.layered.flattening import Remains
from ckpttool._fit.foreign.layered.layouts import Conversion, ForeignLayer, Tensors
from ckpttool._fit.foreign.layered.remedies import Translation
from ckpttool._fit.target import Target
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Unsuited
from ckpttool._weights.transforms.arithmetic import Padding

_Modules = dict[str, dict[str, str]]  # each module's path, and its keys by their last segments

_COLLECTIONS = r"^((params|batch_stats)\.)+"
_GENERATED = r"([A-Z]\w*)_([0-9]{1,9})"  # a class, and how many of it were made before
_ROLES = ("query", "key", "value", "out")
_NORM = ("scale", "bias", "mean", "var")
_NORM_SETTINGS: dict[str, dict[str, object]] = {
    "RMSNorm": {"norm": norms.UNCENTERED},
    "LayerNorm": {"norm": norms.CENTERED, "num_groups": 1},
    "GroupNorm": {"norm": norms.CENTERED},
    "InstanceNorm": {"norm": norms.CENTERED},
}
# A cell's layers for its input, and for its state, in the order of torch's gates.
_CELLS = (
    ("ii if ig io", "hi hf hg ho"),
    ("ii if_ ig io", "hi hf hg ho"),
    ("ir iz in", "hr hz hn"),
    ("i", "h"),
    ("dense_i", "dense_h"),
)


def converted(plan: Plan, target: Target) -> Plan:
    """Add nothing. The steps are the remedies of `objections`, which `auto` takes."""
    return plan


def differences(plan: Plan, target: Target) -> list[Note]:
    return eps_notes(_translation(plan.weights, target).norms(), "Flax", plan, target)


def objections(state: StateDict, target: Target) -> list[Cause]:
    return [*_without_statistics(state, target), *_translation(state, target).causes()]


def _translation(state: StateDict, target: Target) -> Translation:
    _, stored = _stored_set(state)
    layers, disputed = list(_layers(stored)), _disputed(stored)
    for layer in layers:
        texts = re.sub(_COLLECTIONS, "", layer.keys[0]).split(".")
        depths = (at for at in range(len(texts)) if ".".join(texts[: at + 1]) in disputed)
        layer.numbering = dict.fromkeys(depths, layouts.DISPUTED)
    return Translation("Flax", layers, stored, state, target, Remains())


def _stored_set(state: StateDict) -> tuple[str, Tensors]:
    """The slash path and the tensors of the model in the file that these weights come from."""
    assert state.origin
    views = _views(state)
    sets = _sets(state.origin.root, "")
    return max(sets, key=lambda one: sum(tensor.view in views for tensor in one[1].values()))


def _views(state: StateDict) -> dict[Hashable, str]:
    return {one.view: key for key, one in state.entries.items() if isinstance(one, LazyTensor)}


def _sets(tree: Mapping[Any, Any], path: str) -> Iterator[tuple[str, Tensors]]:
    yield path or TOP, {str(key): one for key, one in tree.items() if isinstance(one, LazyTensor)}
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _sets(value, f"{path}/{name}".removeprefix("/"))


def _without_statistics(state: StateDict, target: Target) -> list[Cause]:
    """Object to `params` alone, if the target needs the `batch_stats` that lie beside them."""
    (path, stored), views = _stored_set(state), _views(state)
    statistics = [key for key in stored if key.startswith("batch_stats.")]
    lacking = [key for key in target.weights.entries if key not in state.entries]
    holders = {parent(key) for key in lacking if leaf(key) == norms.MEAN}
    if not statistics or not holders or any(stored[key].view in views for key in statistics):
        return []
    modules = {parent(re.sub(_COLLECTIONS, "", key)) for key in statistics}
    own = (one for key, one in stored.items() if parent(re.sub(_COLLECTIONS, "", key)) in modules)
    keys = [views[one.view] for one in own if one.view in views]
    if not (keys := [key for key in keys if key not in target.weights.entries]):
        return []
    names = listed(folded(sorted(holders)), 3)
    message = f"{names}: the running statistics are in the file's batch_stats"
    hint = phrase("{} takes them together with the params", option("select", path))
    keys += (key for key in lacking if parent(key) in holders)
    return [Cause(code="other-framework", message=message, keys=keys, hint=hint)]


def _disputed(stored: Tensors) -> set[str]:
    """The generated names whose numbers are not in the file's order, though it is not sorted.

    In `Dense(4)(Dense(4)(x))` the outer layer is made first, and the inner one is stored first.
    """
    classes: dict[tuple[str, str], dict[str, int]] = {}
    for key in (key for key in stored if not key.startswith("batch_stats.")):
        for path in ancestors(re.sub(_COLLECTIONS, "", key)):
            if generated := re.fullmatch(_GENERATED, leaf(path)):
                classes.setdefault((parent(path), generated[1]), {})[path] = int(generated[2])
    return {
        path
        for own in classes.values()
        if list(own) not in (sorted(own), sorted(own, key=own.__getitem__))
        for path in own
    }


def _layers(stored: Tensors) -> Iterator[ForeignLayer]:
    modules: _Modules = {}
    for key in stored:
        bare = re.sub(_COLLECTIONS, "", key)
        bare = re.sub(r"(?<=\w)\.(raw_)?value$", "", bare)  # NNX's box around a variable
        own = modules.setdefault(parent(bare), {})
        own[leaf(bare) if leaf(bare) not in own else key] = key
    for path in list(dict.fromkeys(map(parent, modules))):
        yield from _cell(path, modules, stored)
        yield from _attention(path, modules, stored)
    for path, keys in modules.items():
        yield from _plain(path, keys, stored)


def _layer(
    path: str, keys: Mapping[str, str], ways: list[Conversion], **settings: object
) -> ForeignLayer:
    texts = path.split(".")
    generated = [re.fullmatch(_GENERATED, text) for text in texts]
    pairs = list(zip(texts, generated, strict=True))
    return ForeignLayer(
        keys=list(keys.values()),
        conversions=ways,
        path=".".join(
            layouts.numbered(one[1], int(one[2])) if one else text for text, one in pairs
        ),
        name=".".join(text for text, one in pairs if not one),
        settings=settings,
    )


def _are_dense(paths: list[str], modules: _Modules, stored: Tensors, rank: int) -> bool:
    return all(
        "kernel" in (keys := modules.get(path, {}))
        and keys.keys() <= {"kernel", "bias"}
        and len(stored[keys["kernel"]].shape) == rank
        for path in paths
    )


def _cell(path: str, modules: _Modules, stored: Tensors) -> Iterator[ForeignLayer]:
    """The recurrent cell at this path, if it is one. Its modules are taken out of `modules`."""
    for cell in _CELLS:
        sides = [[join(path, name) for name in names.split()] for names in cell]
        if not _are_dense([*sides[0], *sides[1]], modules, stored, 2):
            continue
        gates = [[modules.pop(one) for one in side] for side in sides]
        keys = {key: key for side in gates for gate in side for key in gate.values()}
        ways = []
        with contextlib.suppress(Unsuited):
            ways.append(_recurrent(gates, {key: stored[key] for key in keys}))
        yield _layer(path, keys, ways)


def _recurrent(sides: list[list[dict[str, str]]], stored: Tensors) -> Conversion:
    found = Conversion(layouts.RECURRENT, stored)
    for end, gates in zip(("ih", "hh"), sides, strict=True):
        for name, own, dim in ((f"weight_{end}", "kernel", 1), (f"bias_{end}", "bias", 0)):
            keys = [gate[own] for gate in gates if own in gate]
            if len(keys) == len(gates) > 1:
                found.join(name, keys, dim)
            elif keys == [gates[-1].get(own)]:  # of a GRU's state, only the last gate has a bias
                found.keys[name] = keys[0]
                before = sum(stored[gate["kernel"]].shape[1] for gate in gates[:-1])
                found.turn(name, *[Padding((before,), (0,))] * bool(before))
            elif keys:
                raise Unsuited("its gates' biases are not those of Flax's cells")
        found.turn(f"weight_{end}", layouts.TRANSPOSE)
    for name in ("bias_ih", "bias_hh") if len(found.keys) == 3 else ():
        if name not in found.keys:
            found.fill(name, found.shapes["weight_hh"][0])
    return found


def _attention(path: str, modules: _Modules, stored: Tensors) -> Iterator[ForeignLayer]:
    """Likewise the four layers of attention, whose kernels have an axis for the heads."""
    paths = [join(path, role) for role in _ROLES]
    if not _are_dense(paths, modules, stored, 3):
        return
    bias = modules[paths[0]].get("bias")
    if bias and len(stored[bias].shape) != 2:  # they are convolutions
        return
    for role, own in zip(_ROLES, paths, strict=True):
        keys, is_output, ways = modules.pop(own), role == "out", []
        tensors = {key: stored[key] for key in keys.values()}
        with contextlib.suppress(Unsuited):
            ways.append(
                layouts.projection(tensors, keys["kernel"], keys.get("bias"), is_output=is_output)
            )
        layer = _layer(own, keys, ways, num_heads=tensors[keys["kernel"]].shape[not is_output])
        layer.name = join(parent(layer.name) or "attention", role)
        yield layer


def _plain(path: str, keys: dict[str, str], stored: Tensors) -> Iterator[ForeignLayer]:
    """A module's layer, and each of its other tensors as a bare parameter."""
    tensors = {key: stored[key] for key in keys.values()}
    ranks = {name: len(stored[key].shape) for name, key in keys.items()}
    own: dict[str, str] = {}
    if "kernel" in keys:
        own = {name: keys[name] for name in ("kernel", "bias") if name in keys}
        yield _layer(path, own, _with_kernel(leaf(path), own, tensors))
    elif ranks.get("embedding") == 2:
        own = {"embedding": keys["embedding"]}
        yield _layer(path, own, [Conversion(layouts.EMBEDDING, tensors, weight=own["embedding"])])
    elif ranks.keys() <= set(_NORM) and set(ranks.values()) == {1} and set(keys) != {"bias"}:
        own, eps = keys, 1e-5 if "mean" in keys else 1e-6
        generated = re.fullmatch(_GENERATED, leaf(path))
        settings = _NORM_SETTINGS.get(generated[1] if generated else "", {})
        ways = [layouts.norm(tensors, [keys.get(name) for name in _NORM])]
        yield _layer(path, own, ways, eps=eps, **settings)
    for name, key in keys.items():
        if name not in own:
            ways = [Conversion(layouts.PARAMETER, tensors, **{"": key})]
            if name == "weight" and ranks[name] == 1:  # as transformers' RMSNorm has it
                yield _layer(path, {name: key}, [layouts.norm(tensors, [key])])
            else:
                yield _layer(join(path, name), {name: key}, ways)


def _with_kernel(name: str, keys: Mapping[str, str], stored: Tensors) -> list[Conversion]:
    """The ways to take a kernel: as its generated name says, or else in all that fit its bias."""
    kernel, bias = keys["kernel"], keys.get("bias")
    shape = stored[kernel].shape
    outputs = stored[bias].shape if bias else None
    if len(shape) == 2:
        return [layouts.linear(stored, kernel, bias)] * (outputs in (None, shape[1:]))
    kind = generated[1] if (generated := re.fullmatch(_GENERATED, name)) else ""
    if not 3 <= len(shape) <= 5 or re.search("Dense|Einsum|ConvLocal", kind):
        return []
    ways = []
    if kind != "ConvTranspose" and outputs in (None, shape[-1:]):
        ways.append(layouts.convolution(stored, kernel, bias, layouts.CONVOLUTION))
    if kind != "Conv" and outputs in (None, shape[-1:]):
        ways.append(layouts.flipped(stored, kernel, bias))
    if kind != "Conv" and outputs in (None, shape[-2:-1]):  # with transpose_kernel=True
        ways.append(layouts.convolution(stored, kernel, bias, layouts.TRANSPOSED))
    return ways
