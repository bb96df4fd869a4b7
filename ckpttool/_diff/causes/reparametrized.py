"""Keys that torch's reparametrizations, profilers and adapters leave in a state dict."""

import re

from ckpttool._base.keys import folded, leaf, parent
from ckpttool._base.text import counted, listed
from ckpttool._conventions.reparametrizations import (
    FIRST_KEY,
    LORA,
    PROFILER_BUFFERS,
    SCHEMES,
    Scheme,
)
from ckpttool._diff.causes.evidence import Evidence
from ckpttool._diff.causes.renames import renaming, rules_for

_Found = dict[str, tuple[Scheme, list[str]]]  # by the plain tensor's key


def explain_adapter(evidence: Evidence) -> None:
    for kind, other, name in (
        ("unexpected", "missing", evidence.a_name),
        ("missing", "unexpected", evidence.b_name),
    ):
        adapter = [key for key in evidence.keys(kind) if LORA in key]  # type: ignore[arg-type]
        if not adapter:
            continue
        side = evidence.a if kind == "unexpected" else evidence.b
        what = (
            "is a LoRA adapter, not a full model"
            if 2 * len(adapter) > len(side)
            else "has unmerged LoRA layers"
        )
        advice = (
            "load the adapter with peft onto its base model; merge_and_unload() gives plain weights"
        )
        related = evidence.keys(other) if 2 * len(adapter) > len(side) else []  # type: ignore[arg-type]
        evidence.explain("lora", f"{name} {what}", [*adapter, *related], advice=advice)


def explain_profiler(evidence: Evidence) -> None:
    loose = (*evidence.keys("unexpected"), *evidence.keys("missing"))
    if keys := [
        key for key in loose if key.endswith(PROFILER_BUFFERS) and leaf(key) in PROFILER_BUFFERS
    ]:
        message = (
            f"{counted(len(keys), 'total_ops or total_params buffer')} left by a profiler (thop)"
        )
        evidence.explain("profiler", message, keys, remedy=evidence.excluding(keys))


def explain_reparametrizations(evidence: Evidence) -> None:
    """Find weights that one side stores in parts, as weight norm and pruning do."""
    ours, theirs = _find(evidence.keys("unexpected")), _find(evidence.keys("missing"))
    groups: dict[tuple[Scheme | None, Scheme | None], list[str]] = {}
    for plain in {**ours, **theirs}:
        schemes = tuple(side[plain][0] if plain in side else None for side in (ours, theirs))
        if None not in schemes or plain in evidence.changes:
            groups.setdefault((schemes[0], schemes[1]), []).append(plain)
    for (old, new), plains in groups.items():
        keys = [
            key
            for plain in plains
            for side in (ours, theirs)
            for key in side.get(plain, (0, ()))[1]
        ]
        where, remedy = listed(folded(map(parent, plains)), 3), []
        if old and new and old.name == new.name:
            message = (
                f"{where}: torch's two versions of {old.name} name the same tensors differently"
            )
            advice = None
            if new.keys[0] == "{}_orig":  # its hook insists on a version that only it writes
                advice = "use torch.nn.utils.parametrizations.spectral_norm in the model"
            else:
                moves = {
                    o: n for p in plains for o, n in zip(ours[p][1], theirs[p][1], strict=True)
                }
                remedy = renaming(rules_for(moves, evidence))
        elif old:
            message = f"{where}: saved under {old.name}, so the weight has to be computed"
            advice = f"apply the same to the model, load, then fold it in with {old.removal}"
        else:
            message = (
                f"{where}: {evidence.b_name} uses {new and new.name}, and the saved weight is plain"
            )
            advice = "load the weights first, and apply it afterwards"
        scheme = old or new
        code = scheme.name.removeprefix("a ").replace("_", "-") if scheme else ""
        evidence.explain(code, message, [*keys, *plains], remedy=remedy, advice=advice)


def _find(keys: list[str]) -> _Found:
    present, found = set(keys), {}
    for key in keys:
        if key.endswith(("_g", "_orig", "original", "original0")) and (
            match := re.fullmatch(FIRST_KEY, key)
        ):
            prefix, tensor = match[1], match[2] or match[3]
            for scheme in SCHEMES:
                group = [prefix + template.format(tensor) for template in scheme.keys]
                if group[0] == key and present.issuperset(group):
                    found[prefix + tensor] = scheme, group
                    break
    return found
