"""Keys that torch's reparametrizations, profilers and adapters leave in a state dict."""

import re
from typing import NamedTuple

from ckpttool._base.keys import folded, leaf, parent
from ckpttool._base.text import counted, listed
from ckpttool._diff.causes.evidence import Evidence
from ckpttool._diff.causes.renames import flags_of, rules_for


class _Scheme(NamedTuple):
    """How a tensor `{}` of a module is stored. Schemes of one name list their keys in one order."""

    name: str
    keys: tuple[str, ...]
    removal: str


_REMOVE = "torch.nn.utils.parametrize.remove_parametrizations"
_SCHEMES = (
    _Scheme("weight_norm", ("{}_g", "{}_v"), "torch.nn.utils.remove_weight_norm"),
    _Scheme(
        "weight_norm", ("parametrizations.{}.original0", "parametrizations.{}.original1"), _REMOVE
    ),
    _Scheme("spectral_norm", ("{}_orig", "{}_u", "{}_v"), "torch.nn.utils.remove_spectral_norm"),
    _Scheme(
        "spectral_norm",
        ("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v"),
        _REMOVE,
    ),
    _Scheme("pruning", ("{}_orig", "{}_mask"), "torch.nn.utils.prune.remove"),
    _Scheme("a parametrization", ("parametrizations.{}.original",), _REMOVE),
)
_ANCHOR = re.compile(r"(.*\.|)(?:parametrizations\.(\w+)\.original0?|(\w+)_(?:g|orig))")

_Found = dict[str, tuple[_Scheme, list[str]]]  # by the plain tensor's key


def explain_adapter(evidence: Evidence) -> None:
    for kind, other, name in (
        ("unexpected", "missing", evidence.a_name),
        ("missing", "unexpected", evidence.b_name),
    ):
        adapter = [key for key in evidence.keys(kind) if "lora_" in key]  # type: ignore[arg-type]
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
        key for key in loose if "total_" in key and leaf(key) in ("total_ops", "total_params")
    ]:
        message = (
            f"{counted(len(keys), 'total_ops or total_params buffer')} left by a profiler (thop)"
        )
        evidence.explain("profiler", message, keys, flags=evidence.excluding(keys))


def explain_reparametrizations(evidence: Evidence) -> None:
    ours, theirs = _find(evidence.keys("unexpected")), _find(evidence.keys("missing"))
    groups: dict[tuple[_Scheme | None, _Scheme | None], list[str]] = {}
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
        where, flags = listed(folded(map(parent, plains)), 3), []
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
                flags = flags_of(rules_for(moves, evidence))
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
        evidence.explain(code, message, [*keys, *plains], flags=flags, advice=advice)


def _find(keys: list[str]) -> _Found:
    present, found = set(keys), {}
    for key in keys:
        if key.endswith(("_g", "_orig", "original", "original0")) and (
            match := _ANCHOR.fullmatch(key)
        ):
            prefix, tensor = match[1], match[2] or match[3]
            for scheme in _SCHEMES:
                group = [prefix + template.format(tensor) for template in scheme.keys]
                if group[0] == key and present.issuperset(group):
                    found[prefix + tensor] = scheme, group
                    break
    return found
