"""Weights that one side stores in parts: under weight norm, spectral norm or pruning."""

from ckpttool._base.keys import folded, parent
from ckpttool._base.options import Option
from ckpttool._base.text import listed
from ckpttool._conventions.reparametrizations import FOLDABLE, Scheme
from ckpttool._diff.causes import fused
from ckpttool._diff.causes.renames import mend_by_renaming
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.layers import shape_of
from ckpttool._weights.leftovers import Parts, reparametrized
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.rebuild import Job, Rebuild
from ckpttool._weights.transforms.base import Transform, Unsuited
from ckpttool._weights.transforms.folds import Fold, WeightNorm, weight_norm_dim

_ONLY_IN_B = {
    "spectral-norm": "build the model without it: applied to these weights, it changes the outputs",
    "pruning": "load the weights first, and prune afterwards",
    "parametrization": "build the model without it, unless it leaves these weights as they are",
    "weight-norm": "load the weights first, and apply it afterwards",
}


def explain_other_axis(evidence: Evidence) -> None:
    """Weight norm along another `dim` is folded, and then made anew as b has it."""
    if not any(end in " ".join(evidence.changes) + " " for end in ("_g ", "original0 ")):
        return
    a, b = evidence.a, evidence.b
    ours, theirs = (
        {
            p: keys
            for p, (scheme, keys) in reparametrized(side).items()
            if scheme.kind == "weight-norm"
        }
        for side in (a, b)
    )
    jobs = [
        Job(keys, (plain,))
        for plain, keys in ours.items()
        if plain in theirs and shape_of(a[keys[1]]) == shape_of(b[theirs[plain][1]])
        and shape_of(a[keys[0]]) != shape_of(b[theirs[plain][0]])
    ]  # fmt: skip
    if jobs and _applies(step := Rebuild(Fold("weight-norm"), jobs), evidence):
        where = listed(folded(parent(job.destinations[0]) for job in jobs), 3)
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
    step = Rebuild(Fold(kind), [Job(keys, (plain,)) for plain, (_, keys) in parts.items()])
    if kind not in FOLDABLE or not _applies(step, evidence):
        keys = [key for plain, (_, own) in parts.items() for key in (*own, plain)]
        advice = "apply the same to the model, load, and then remove it as torch's docs show"
        evidence.explain(kind, message, keys, hint=advice)
        return
    # The flag folds everything, which is right only if b wants none of it.
    wanted = {scheme.kind for scheme, _ in reparametrized(evidence.b).values()}
    is_all = wanted.isdisjoint(s.kind for s, _ in reparametrized(evidence.a).values())
    evidence.mend(kind, message, [step], options=[Option("fold", ())] * is_all)


def _applies(step: Rebuild, evidence: Evidence) -> bool:
    try:
        is_free = not any(key in evidence.a for job in step.jobs for key in job.destinations)
        return is_free and bool(step.apply(StateDict(entries=dict(evidence.a))))
    except Unsuited:
        return False


def _explain_only_in_b(evidence: Evidence, kind: str, parts: Parts) -> None:
    name = kind.replace("-", " ") if kind in FOLDABLE else "a parametrization"
    message = f"{_where(parts)}: {evidence.b_name} uses {name}, and the saved weight is plain"
    b = evidence.b
    work: list[tuple[Job, Transform]] = []
    for plain, (_, keys) in parts.items() if kind == "weight-norm" else ():
        dim = weight_norm_dim(shape_of(b[keys[0]]) or (), shape_of(b[keys[1]]) or ())
        work += [] if dim is None else [(Job((plain,), keys), WeightNorm(dim))]
    if work:
        fused.make_last(
            evidence, kind, message, work, {j.sources[0]: b[j.destinations[1]] for j, _ in work}
        )
        return

    def refuse() -> None:
        evidence.pretend({(p,): {key: b[key] for key in keys} for p, (_, keys) in parts.items()})
        keys = [key for p, (_, own) in parts.items() if p in evidence.a for key in (p, *own)]
        evidence.explain(kind, message, keys, hint=_ONLY_IN_B[kind])

    # Until then the plain key stands in for its parts, so that a rename may still find it.
    evidence.pretend({keys: {plain: b[keys[0]]} for plain, (_, keys) in parts.items()})
    evidence.last_steps.append(refuse)
