"""Weights that one side has in several tensors: fused layers, and reparametrizations."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ckpttool._base.hints import phrase
from ckpttool._base.keys import ancestors, folded, join, leaf, parent
from ckpttool._base.text import listed
from ckpttool._conventions.names import FOLDABLE, Scheme
from ckpttool._diff.causes.renames import mend_by_renaming
from ckpttool._diff.changes import SETTLE, is_zero
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.joins import (
    FusedLayers,
    Join,
    fused_parts,
    fusions,
    may_be_fused,
    stacks,
)
from ckpttool._diff.pairing.layers import own_words, place_of, shape_of
from ckpttool._tensor.lazy import LazyTensor
from ckpttool._weights.leftovers import Parts, reparametrized
from ckpttool._weights.steps.base import Step, Unsuited
from ckpttool._weights.steps.folding import FoldParts
from ckpttool._weights.steps.keys import Drop
from ckpttool._weights.steps.rebuild import Rebuild, rebuilds
from ckpttool._weights.transforms.base import Task, Transform
from ckpttool._weights.transforms.folds import Fold, WeightNorm, weight_norm_dim
from ckpttool._weights.transforms.joins import Concat, Split, Stack, Unstack, Zeros

# Layers that one side keeps apart and the other joins: q, k and v; gate and up; experts.
#
# Parts in a are joined at once. Parts in b are treated as one until all else is done, and then cut.


def explain_fused(evidence: Evidence, paired: Collection[str]) -> None:
    """Find layers that one side has fused or stacked. The `paired` keys are left alone."""
    shapes = {
        getattr(value, "shape", None) or ()
        for side in (evidence.a, evidence.b)
        for value in side.values()
    }
    has_stacks = any(len(shape) > 2 for shape in shapes)
    for what in ["fused"] * may_be_fused(evidence.changes) + ["stacked"] * has_stacks:
        for in_a in (True, False):
            if not evidence.is_loose_on_both_sides():
                return
            lone = evidence.keys("unexpected"), evidence.keys("missing")
            loose = [[key for key in keys if key not in paired] for keys in lone]
            own, other = (evidence.a, evidence.b) if in_a else (evidence.b, evidence.a)
            sides = own, loose[not in_a], {key: other[key] for key in loose[in_a]}
            classes = {} if in_a else evidence.b_classes
            if what == "fused":
                fused = evidence.fused_layers()[:: 1 if in_a else -1]
                found = [_doubted(one, own, *fused) for one in fusions(*sides, classes)]
            else:
                found = list(stacks(*sides))
            for doubt in dict.fromkeys(one.doubt for one in found):
                _explain(evidence, [one for one in found if one.doubt == doubt], what, in_a=in_a)


def _doubted(one: Join, entries: Mapping[str, Any], ours: FusedLayers, theirs: FusedLayers) -> Join:
    """Return the join, with a doubt if a fused layer in it may be ordered head by head.

    That may be its partner on the other side, or one of its own parts, such as `kv`.
    """
    sizes = [entries[key].shape[one.transform.dim] for key in one.parts]
    inner = (key for key in one.parts if fused_parts(leaf(place_of(key)[0])))
    unknown = [key for key in inner if not ours.has_blocks(key)]
    unknown += (key for key in one.partners if not theirs.has_blocks(key, sizes))
    if one.doubt or not unknown:
        return one
    name = leaf(place_of(unknown[0])[0])
    return one._replace(doubt=f"{name} may be fused head by head, and not in whole blocks")


def explain_query_and_value_biases(evidence: Evidence) -> None:
    """BEiT and EVA keep the bias of `attn.qkv` as `attn.q_bias`, zeros, and `attn.v_bias`."""
    a, b = evidence.a, evidence.b
    ours = _with_two_biases(evidence.keys("unexpected"), a)
    theirs = _with_two_biases(evidence.keys("missing"), b)
    if ours and not theirs and _wants_a_bias_for_keys(evidence):
        paths, steps = ours, _joining(ours, evidence)
    else:
        paths = [path for path in theirs if evidence.is_a(join(path, "qkv.bias"), "unexpected")]
        steps = _parting(paths, evidence)
    if steps:
        message = f"{listed(folded(paths), 3)}: q_bias and v_bias against one bias for q, k and v"
        evidence.mend("regrouped", message, steps)


def _with_two_biases(keys: Sequence[str], entries: Mapping[str, Any]) -> list[str]:
    """Return the modules that have `q_bias`, `v_bias`, and a `qkv` without a bias.

    The `qkv` rules out DeBERTa, which has such biases too, but fuses head by head.
    """
    paths = (parent(key) for key in keys if leaf(key) == "q_bias")
    return [
        path
        for path in paths
        if [join(path, name) in entries for name in ("v_bias", "qkv.weight", "qkv.bias")]
        == [True, True, False]
    ]


def _wants_a_bias_for_keys(evidence: Evidence) -> bool:
    """Whether b needs a bias for k. If not, it has just the two biases, under other names."""
    paths = (path for path, name in map(place_of, evidence.keys("missing")) if name == "bias")
    return any("k" in (*fused_parts(leaf(path)), *own_words(path, evidence.b)) for path in paths)


def _biases(path: str) -> tuple[str, ...]:
    return tuple(join(path, f"{role}_bias") for role in "qkv")


def _joining(paths: Sequence[str], evidence: Evidence) -> list[Step]:
    """Return the steps that make `qkv.bias` from `q_bias`, zeros and `v_bias`, if they apply."""
    a, zeros, joins = evidence.a, [], []
    for path in paths:
        q, k, v = _biases(path)
        if not all(isinstance(a[key], LazyTensor) and len(a[key].shape) == 1 for key in (q, v)):
            return []
        zeros += [(Task((v,), (v, k)), Zeros(a[v].numel))] * (k not in a)
        joins.append(Task((q, k, v), (join(path, "qkv.bias"),)))
    steps: list[Step] = [*rebuilds(zeros), Rebuild(Concat(), joins)]
    return steps if evidence.tried(steps) else []


def _parting(paths: Sequence[str], evidence: Evidence) -> list[Step]:
    """Return the steps that cut `qkv.bias` in three, if b has a `k_bias` or that part is zero."""
    tasks = [Task((join(path, "qkv.bias"),), _biases(path)) for path in paths]
    cut = Rebuild(Split(), tasks)
    spare = [task.destinations[1] for task in tasks if task.destinations[1] not in evidence.b]
    made = evidence.tried([cut]) if tasks else None
    if not made or not all(is_zero(made[key]) for key in spare):
        return []
    return [cut, Drop(tuple(spare))] if spare else [cut]


def _explain(evidence: Evidence, joins: Sequence[Join], what: str, *, in_a: bool) -> None:
    apart, whole = (evidence.a_name, evidence.b_name)[:: 1 if in_a else -1]
    where = listed(folded(dict.fromkeys(place_of(key)[0] for j in joins for key in j.parts)), 3)
    message = f"{where}: apart in {apart}, and {what} in {whole}"
    fields: dict[str, Any] = {}
    if doubt := joins[0].doubt:
        message, fields = f"{message}; {doubt}", {"certainty": "guess", "hint": SETTLE}
    own = evidence.a if in_a else evidence.b
    squares = [one.whole for one in joins if one.is_blind]
    if in_a:
        if not all(isinstance(own[key], LazyTensor) for one in joins for key in one.parts):
            return
        steps = rebuilds((Task(one.parts, (one.whole,)), one.transform) for one in joins)
        evidence.mend("regrouped", message, steps, **fields)
        evidence.of_squares.update(squares)
        return
    work = [(Task((one.whole,), one.parts), _undoing(one, own)) for one in joins]
    evidence.of_squares.update(squares)
    make_last(evidence, "regrouped", message, work, {j.whole: j.value for j in joins}, **fields)


def _undoing(one: Join, entries: Mapping[str, Any]) -> Transform:
    if isinstance(one.transform, Stack):
        return Unstack()
    dim = one.transform.dim
    return Split.into([entries[key].shape[dim] for key in one.parts], dim)


def make_last(
    evidence: Evidence,
    code: str,
    message: str,
    work: Sequence[tuple[Task, Transform]],
    stand_ins: Mapping[str, Any],
    **fields: Any,
) -> None:
    """Put off these tasks until the other remedies are found.

    Meanwhile b seems to have each task's source in place of the keys that the task makes, so that a
    rename or a transpose can still find it.
    """
    real = evidence.b
    evidence.pretend({t.destinations: {t.sources[0]: stand_ins[t.sources[0]]} for t, _ in work})

    def finish() -> None:
        a = evidence.a
        # One of another size stays as it is, for the causes that explain sizes.
        own = [(task, how) for task, how in work if not evidence.is_a(task.sources[0], "shape")]
        for (key,), parts in (task for task, _ in work if evidence.is_a(task.sources[0], "shape")):
            evidence.stands_for.setdefault(key, []).extend(parts)
        evidence.pretend({t.sources: {key: real[key] for key in t.destinations} for t, _ in own})
        own = [(task, how) for task, how in own if _can(how, task, a)]
        for is_guess in (False, True):
            tasks = [pair for pair in own if (pair[0].sources[0] in evidence.guessed) == is_guess]
            if tasks:
                more = {**fields, "certainty": "guess"} if is_guess else fields
                evidence.mend(code, message, rebuilds(tasks), **more)

    evidence.last_steps.append(finish)


def _can(transform: Transform, task: Task, entries: Mapping[str, Any]) -> bool:
    """Whether the transform applies to this task's source, which may be absent.

    `Evidence.tried` copies all of a, so asking it of each task would cost tasks x keys.
    """
    value = entries.get(task.sources[0])
    if any(key in entries for key in task.destinations if key not in task.sources):
        return False
    try:
        return isinstance(value, LazyTensor) and bool(transform.make([value], task.destinations))
    except Unsuited:
        return False


def explain_regrouped(evidence: Evidence) -> None:
    """Find modules whose unmatched tensors hold equally many values on both sides."""
    if not evidence.is_loose_on_both_sides():
        return
    paths = [{path for key in side for path in ancestors(key)} for side in (evidence.a, evidence.b)]
    shared = paths[0] & paths[1]
    groups: dict[str, tuple[list[str], list[str]]] = {}
    for side, keys in enumerate((evidence.keys("unexpected"), evidence.keys("missing"))):
        for key in keys:
            module = next((path for path in ancestors(key) if path in shared), "")
            groups.setdefault(module, ([], []))[side].append(key)

    def size(entries: Mapping[str, Any], keys: list[str]) -> int:
        return sum(getattr(entries[key], "numel", 0) for key in keys)

    ours, theirs = [], []
    for in_a, in_b in groups.values():
        if len(in_a) != len(in_b) and 0 < size(evidence.a, in_a) == size(evidence.b, in_b):
            ours += in_a
            theirs += in_b
    message = (
        f"{listed(folded(evidence.stored(ours)), 2)} hold as many values as "
        f"{listed(folded(theirs), 2)}: probably the same weights, fused or split"
    )
    advice = phrase(
        "no convention gives the order of the parts; `{port}` finds it, or a recipe says it"
    )
    evidence.explain("regrouped", message, [*ours, *theirs], certainty="guess", hint=advice)


# Weights that one side stores in parts: under weight norm, spectral norm or pruning.

_ONLY_IN_B = {
    "spectral-norm": "build the model without it: applied to these weights, it changes the outputs",
    "pruning": "load the weights first, and prune afterwards",
    "parametrization": "build the model without it, unless it leaves these weights as they are",
    "weight-norm": "load the weights first, and apply it afterwards",
}


def explain_other_axis(evidence: Evidence) -> None:
    """Fold a weight norm that has another `dim` than b's. A later remedy makes b's parts."""
    if not any(end in " ".join(evidence.changes) + " " for end in ("_g ", "original0 ")):
        return
    a, b = evidence.a, evidence.b
    ours, theirs = (
        {p: keys for p, (scheme, keys) in reparametrized(x).items() if scheme.kind == "weight-norm"}
        for x in (a, b)
    )
    tasks = [
        Task(keys, (plain,))
        for plain, keys in ours.items()
        if plain in theirs and shape_of(a[keys[1]]) == shape_of(b[theirs[plain][1]])
        and shape_of(a[keys[0]]) != shape_of(b[theirs[plain][0]])
    ]  # fmt: skip
    if tasks and evidence.tried([step := FoldParts(Fold("weight-norm"), tasks)]):
        where = listed(folded(parent(task.destinations[0]) for task in tasks), 3)
        evidence.mend("weight-norm", f"{where}: saved under weight norm along another dim", [step])


def explain_reparametrizations(evidence: Evidence) -> None:
    ours, theirs = (reparametrized(evidence.keys(kind)) for kind in ("unexpected", "missing"))
    for kind in (*FOLDABLE, "parametrization") if ours or theirs else ():
        own, other = (
            {plain: parts for plain, parts in side.items() if parts[0].kind == kind}
            for side in (ours, theirs)
        )
        _explain_versions(evidence, kind, own, other)
        # Where both sides have some without a partner, those were renamed.
        lone_a, lone_b = own.keys() - other.keys(), other.keys() - own.keys()
        is_wanted = bool(evidence.keys("missing") or evidence.last_steps)
        if plains := [
            p for p in own if p in lone_a and (p in evidence.b or (is_wanted and not lone_b))
        ]:
            _explain_only_in_a(evidence, kind, {plain: own[plain] for plain in plains})
    for kind in (*FOLDABLE, "parametrization") if theirs else ():
        is_renamed = any(
            s.kind == kind for s, _ in reparametrized(evidence.keys("unexpected")).values()
        )
        left = {
            plain: parts
            for plain, parts in theirs.items()
            if parts[0].kind == kind and evidence.is_a(parts[1][0], "missing")
            and (plain in evidence.a or not is_renamed)
        }  # fmt: skip
        if left:
            _explain_only_in_b(evidence, kind, left)


def _where(parts: Parts) -> str:
    return listed(folded(dict.fromkeys(map(parent, parts))), 3)


def _explain_versions(evidence: Evidence, kind: str, ours: Parts, theirs: Parts) -> None:
    if not (both := {plain: parts for plain, parts in theirs.items() if plain in ours}):
        return
    moves = {o: n for p in both for o, n in zip(ours[p][1], theirs[p][1], strict=True)}
    name = kind.replace("-", " ")
    message = f"{_where(both)}: torch's two versions of {name} name the same tensors differently"
    scheme: Scheme = next(iter(both.values()))[0]
    if scheme.keys[0] == "{}_orig":  # its hook insists on a version that only it writes
        advice = "use torch.nn.utils.parametrizations.spectral_norm in the model"
        evidence.explain(kind, message, [*moves, *moves.values()], hint=advice)
    else:
        mend_by_renaming(evidence, kind, message, moves)


def _explain_only_in_a(evidence: Evidence, kind: str, parts: Parts) -> None:
    name = kind.replace("-", " ") if kind in FOLDABLE else "a parametrization"
    message = f"{_where(parts)}: saved under {name}, so the weight has to be computed"
    step = FoldParts(Fold(kind), [Task(keys, (plain,)) for plain, (_, keys) in parts.items()])
    if kind not in FOLDABLE or not evidence.tried([step]):
        keys = [key for plain, (_, own) in parts.items() for key in (*own, plain)]
        advice = "apply the same to the model, load, and then remove it as torch's docs show"
        evidence.explain(kind, message, keys, hint=advice)
    else:
        evidence.mend(kind, message, [step])


def _explain_only_in_b(evidence: Evidence, kind: str, parts: Parts) -> None:
    name = kind.replace("-", " ") if kind in FOLDABLE else "a parametrization"
    message = f"{_where(parts)}: {evidence.b_name} uses {name}, and the saved weight is plain"
    b = evidence.b
    work: list[tuple[Task, Transform]] = []
    for plain, (_, keys) in parts.items() if kind == "weight-norm" else ():
        dim = weight_norm_dim(shape_of(b[keys[0]]) or (), shape_of(b[keys[1]]) or ())
        work += [] if dim is None else [(Task((plain,), keys), WeightNorm(dim))]
    if work:
        make_last(
            evidence, kind, message, work, {t.sources[0]: b[t.destinations[1]] for t, _ in work}
        )
        return

    def refuse() -> None:
        evidence.pretend({(p,): {key: b[key] for key in keys} for p, (_, keys) in parts.items()})
        keys = [key for p, (_, own) in parts.items() if p in evidence.a for key in (p, *own)]
        evidence.explain(kind, message, keys, hint=_ONLY_IN_B[kind])

    # Until then the plain key stands in for its parts, so that a rename may still find it.
    evidence.pretend({keys: {plain: b[keys[0]]} for plain, (_, keys) in parts.items()})
    evidence.last_steps.append(refuse)
