"""ONNX's weights in a torch model, as far as an export's names show. `port` does the rest."""

from collections import Counter
from collections.abc import Hashable, Iterable

from ckpttool._base.hints import Words, phrase, spelt
from ckpttool._base.keys import folded, globs_for, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import listed
from ckpttool._conventions.norms import VARIANCE
from ckpttool._diff.changes import Cause
from ckpttool._fit.foreign.eps import PlacedNorm, eps_notes
from ckpttool._fit.foreign.onnx_layers import (
    GATES,
    NORMS,
    TensorUse,
    Uses,
    eps_of,
    graph_of,
    is_constant,
    is_transposed,
    steps_for,
)
from ckpttool._fit.target import Target
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._tensor.tree import first_element, same_value
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.keys import Drop
from ckpttool._weights.transforms.base import transformed
from ckpttool._weights.transforms.rearrange import Rearrange

_PORT = "on the command line, `port` places them by running the graph, and proves the result"


def converted(plan: Plan, target: Target) -> Plan:
    """Place what the graph names, if that is in a layer of torch's own; drop its constants."""
    if not graph_of(plan.weights):
        return plan
    state, theirs = plan.weights, target.weights.entries
    uses, wanted = _of_floats(Uses(state), state), _Wanted(target)
    graph = graph_of(state)
    # Torch's exporters keep whatever comes from a parameter as an initializer.
    nodes = graph.model.graph.node if graph.is_torchs else ()
    of_code = {name for node in nodes if node.op_type == "Constant" for name in node.output}
    placed, staying = [], set()
    for use in uses:
        keys = tuple(filter(None, map(wanted.key_for, use.keys)))
        is_sure = len(keys) == len(use.keys) and _is_sure(use, keys[0], state, target)
        if is_sure and not any(key in state.entries for key in keys):
            placed.append(use._replace(keys=keys))
        elif use.source in theirs or not (
            is_constant(use, state)
            or graph.model.graph.node[use.node].input[use.slot] in of_code
            or _is_a_copy(use, state, target)
        ):
            staying.add(use.source)
    rivals: dict[str, set[str]] = {}
    for use in placed:
        rivals.setdefault(use.keys[0], set()).add(use.source)
    staying.update(use.source for use in placed if len(rivals[use.keys[0]]) > 1)
    placed = [use for use in placed if len(rivals[use.keys[0]]) == 1]
    sources = {use.source for use in placed}
    kept = [use._replace(keys=(use.source,), is_weight=False, is_in_out=False) for use in placed]
    steps = steps_for([*placed, *(use for use in kept if use.source in staying)], state)
    constants = {use.source for use in uses} | _indices(state)
    constants -= {*staying, *sources, *theirs}
    plan = plan.then([Drop(tuple(key for key in state.entries if key in constants)), *steps])
    made = listed(folded([key for use in placed for key in use.keys]))
    return plan.noting(*[Note("mended", f"named as the ONNX graph shows: {made}")] * bool(placed))


def _of_floats(finder: Uses, state: StateDict) -> list[TensorUse]:
    return [use for use in finder.all if state.entries[use.source].dtype.kind == "float"]


class _Wanted:
    """The target's keys. An export of a wrapper, or of a part, has a longer or a shorter prefix."""

    def __init__(self, target: Target) -> None:
        self._keys = target.weights.entries
        self._by_end: dict[str, list[str]] = {}
        for key in self._keys:
            for end in _ends(key)[1:]:
                self._by_end.setdefault(end, []).append(key)

    def key_for(self, key: str) -> str | None:
        if own := next((end for end in _ends(key) if end in self._keys), None):
            return own
        return found[0] if len(found := self._by_end.get(key, [])) == 1 else None


def _ends(key: str) -> list[str]:
    """The key, and then without its first segments, but still with its layer's name."""
    parts = key.split(".")
    return [".".join(parts[start:]) for start in range(max(len(parts) - 1, 1))]


def _is_sure(use: TensorUse, key: str, state: StateDict, target: Target) -> bool:
    """The user's own code may compute with a weight, and the export hold only the result.

    So a tensor without a name must have been used by a module of torch's, in its own `forward`.
    """
    kind, shape = target.classes.get(parent(key), ""), state.entries[use.source].shape
    paths = sorted((f".{use.scope or ''}", f".{parent(key)}"), key=len)
    is_torchs = kind.startswith("torch.nn.") and paths[1].endswith(paths[0])
    is_torchs = is_torchs and not graph_of(state).is_optimized
    if use.operator in GATES and use.is_weight:
        return is_torchs and kind.endswith(use.operator)
    shape = shape[::-1] if is_transposed(use) else shape
    fits = getattr(target.weights.entries[key], "shape", None) == shape
    return fits and (use.is_named or (is_torchs and use.operator == "MatMul"))


def _is_a_copy(use: TensorUse, state: StateDict, target: Target) -> bool:
    """A head that is tied to an embedding is stored once more, transposed."""
    if not is_transposed(use):
        return False
    turned = transformed(state.entries[use.source], [Rearrange.permuting((1, 0))], use.source)
    tied = (state.entries.get(key) for group in target.ties for key in group)
    return any(same_value(turned, value) for value in tied)


def _indices(state: StateDict) -> set[str]:
    """Shapes and axes, which one exporter stores beside the weights."""
    pairs = ((key, getattr(value, "dtype", None)) for key, value in state.entries.items())
    return {key for key, dtype in pairs if dtype and dtype.name in ("int64", "bool")}


def objections(state: StateDict, target: Target) -> list[Cause]:
    if state.origin and "foreign-layout" in state.origin.allowed:
        return []
    if not graph_of(state):
        return _without_a_graph(state, target)
    if target.has_values:
        return _against_values(state, target)
    causes = _obstacles(state, target)
    if causes and target.classes and (plan := converted(Plan.of(state, TOP), target)).steps:
        keys = [key for key in state.entries if key not in plan.weights.entries]
        if keys and not _obstacles(plan.weights, target):
            message = f"{listed(folded(keys), 3)}: named by the exporter; the graph shows their use"
            return [Cause(code="exported", message=message, keys=keys, remedy=plan.steps)]
    return causes


def differences(plan: Plan, target: Target) -> list[Note]:
    if not (graph := graph_of(plan.weights)) or not target.settings:
        return []
    uses = [use for use in Uses(plan.weights).all if use.operator in NORMS and use.slot == 1]
    users = Counter(use.source for use in uses)  # a scale that is stored once names one of them
    placed = (
        PlacedNorm(parent(use.source), eps_of(graph.model.graph.node[use.node]))
        for use in uses
        if users[use.source] == 1
    )
    return eps_notes(placed, "ONNX", plan, target)


def _without_a_graph(state: StateDict, target: Target) -> list[Cause]:
    """A converted file keeps the exporter's names, and nothing says what became of the values."""
    ours, theirs = state.entries, target.weights.entries
    keys = [key for key in ours if key.startswith("onnx::") and key not in theirs]
    message = f"{listed(folded(keys), 3)}: named by an ONNX exporter, which may have changed them"
    hint = "on the command line, give `port` the ONNX file itself"
    lacking = [key for key in theirs if key not in ours]
    cause = Cause(code="exported", message=message, keys=[*keys, *lacking], hint=hint)
    return [cause] * bool(keys)


def _against_values(state: StateDict, target: Target) -> list[Cause]:
    """What a search by values would not find: the order of gates, constants, and folded norms."""
    finder, theirs = Uses(state), target.weights.entries
    recurrent = (use for use in finder.all if use.operator in GATES and use.is_weight)
    free = theirs.keys() - state.entries.keys()
    causes = []
    if uses := [use for use in recurrent if free.issuperset(use.keys)]:
        keys = list(dict.fromkeys(use.source for use in uses))
        message = f"{listed(folded(keys), 3)}: recurrent weights, with the gates in ONNX's order"
        steps = Plan.of(state, TOP).then(steps_for(uses, state)).steps
        causes.append(Cause(code="exported", message=message, keys=keys, remedy=steps))
    everyone = _of_floats(finder, state)
    weights = {use.source for use in everyone if not is_constant(use, state)}
    wanted = _starts(theirs[key] for key in free)
    used = {use.source for use in everyone} | _indices(state)
    unknown = (key for key in state.entries if key in used and key not in theirs)
    keys = [
        k for k in unknown if k not in weights and wanted.isdisjoint(_starts([state.entries[k]]))
    ]
    message = f"{listed(folded(keys), 3)}: constants of the graph"
    causes.append(Cause(code="constant", message=message, keys=keys, remedy=[Drop(tuple(keys))]))
    return [cause for cause in (*causes, _folded(finder, state, target)) if cause.keys]


def _obstacles(state: StateDict, target: Target) -> list[Cause]:
    theirs = target.weights.entries
    if kinds := graph_of(state).quantizers:
        keys = sorted(state.entries.keys() ^ theirs.keys())
        message = f"the graph is quantized ({listed(kinds, 3)}), and holds codes for weights"
        hint = "use the export from before that"
        return [Cause(code="quantized", message=message, keys=keys, hint=hint)] * bool(keys)
    finder = Uses(state)
    uses = _of_floats(finder, state)
    causes = [_folded(finder, state, target), _untransposed(uses, state, target)]
    causes.append(_scaled(uses, state, target))
    taken = {key for cause in causes for key in cause.keys}
    nameless = (use.source for use in uses if not use.is_named and use.source not in taken)
    if keys := [key for key in dict.fromkeys(nameless) if key not in theirs]:
        message = f"{listed(folded(keys), 3)}: named by the exporter, which may have changed them"
        # The keys that they may stand for are not to be left out.
        sizes = {state.entries[key].numel for key in keys}
        lacking = [key for key in theirs if key not in state.entries]
        way: Words = _PORT
        if not lacking and not any(use.is_weight and use.source in keys for use in uses):
            flags = spelt(Option("exclude", (glob,)) for glob in globs_for(keys, state.entries))
            way = phrase("{}; or, if the model's code computes these tables, add {}", way, flags)
        keys += (key for key in lacking if getattr(theirs[key], "numel", None) in sizes)
        causes.append(Cause(code="exported", message=message, keys=keys, hint=way))
    return [cause for cause in causes if cause.keys]


def _folded(finder: Uses, state: StateDict, target: Target) -> Cause:
    """Object to the layers that may hold a BatchNorm which the target has and the graph lacks."""
    nodes, ours, theirs = graph_of(state).model.graph.node, state.entries, target.weights.entries
    norms = [node for node in nodes if node.op_type == "BatchNormalization"]
    variances = [key for key in (*theirs, *target.excluded) if leaf(key) == VARIANCE]
    count = len(variances) - len(norms)  # statistics under another name are no sign of a fold
    lone = [key for key in variances if key not in ours] * (count > 0)
    sizes = {getattr(theirs.get(key), "numel", None) for key in lone}  # None is any size
    normed, uses = {name for node in norms for name in node.input[:1]}, finder.all * bool(lone)
    same = (
        _starts(ours.values()) & _starts(theirs.values()) if lone and target.has_values else set()
    )
    layers = [
        use
        for use in uses
        if use.is_weight and use.operator in ("Conv", "ConvTranspose", "Gemm") and use.slot == 1
        if None in sizes or not sizes.isdisjoint(ours[use.source].shape[:2])
        if normed.isdisjoint(nodes[use.node].output)
        if same.isdisjoint(_starts([ours[use.source]] if same else []))
    ]
    # Where enough layers show that the exporter has changed them, the others are cleared.
    if finder.untouched:
        changed = [use for use in layers if nodes[use.node].input[1] not in finder.untouched]
    else:
        changed = [use for use in layers if not use.is_named]
    numbers = {use.node for use in (changed if len(changed) >= count else layers)}
    keys = list(dict.fromkeys(use.source for use in uses if use.node in numbers))
    paths = dict.fromkeys(map(parent, lone))
    names = listed(folded(paths), 3)
    message = f"{listed(folded(keys), 3)}: the export seems to have folded {names} into these"
    shapes = {ours[key].shape for key in keys}
    keys += [
        key
        for key, value in theirs.items()
        if shapes and key not in ours
        if parent(key) in paths or getattr(value, "shape", None) in shapes
        if same.isdisjoint(_starts([value] if same else []))
    ]
    return Cause(code="folded-norm", message=message, keys=keys, hint=_PORT)


def _starts(values: Iterable[object]) -> set[tuple[int, Hashable]]:
    """A fold changes a tensor's first element, and a transposition does not."""
    tensors = (one for one in values if isinstance(one, LazyTensor) and one.numel)
    return {(one.numel, first_element(one)) for one in tensors}


def _untransposed(uses: list[TensorUse], state: StateDict, target: Target) -> Cause:
    """Object to an (in, out) matrix under the name of a Linear's, since a square one would load."""
    is_torchs = graph_of(state).is_torchs

    def is_linears(use: TensorUse) -> bool:
        if use.source not in target.weights.entries or leaf(use.source) != "weight":
            return False
        kind = target.classes.get(parent(use.source), ".Linear")
        return kind.endswith(".Linear") and not (use.is_named and is_torchs)

    keys = list(dict.fromkeys(use.source for use in uses if use.is_in_out and is_linears(use)))
    message = f"{listed(folded(keys), 3)}: the graph uses these as (in, out), square or not"
    return Cause(code="transposed", message=message, keys=keys, hint=_PORT)


def _scaled(uses: list[TensorUse], state: StateDict, target: Target) -> Cause:
    """Object to a Linear's weights in a Gemm that multiplies by a number, as a Linear does not."""
    nodes = graph_of(state).model.graph.node
    keys = {
        use.source: None
        for use in uses
        if use.operator == "Gemm" and use.source in target.weights.entries
        if any(one.name in ("alpha", "beta") and one.f != 1 for one in nodes[use.node].attribute)
        if target.classes.get(parent(use.source), ".Linear").endswith(".Linear")
    }
    message = f"{listed(folded(keys), 3)}: the graph multiplies these by a Gemm's alpha or beta"
    hint = phrase("do that with a `scale` step of a {recipe}")
    return Cause(code="exported", message=message, keys=[*keys], hint=hint)
