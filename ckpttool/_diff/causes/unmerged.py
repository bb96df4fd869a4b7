"""Weights that are right only together with something beside them: a LoRA, or FP8's scales."""

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import Words, phrase
from ckpttool._base.keys import folded
from ckpttool._base.options import Option
from ckpttool._base.text import listed
from ckpttool._conventions.reparametrizations import LORA
from ckpttool._diff.changes import Kind
from ckpttool._diff.evidence import Evidence
from ckpttool._weights.doubts import how_to_use
from ckpttool._weights.leftovers import HOW_TO_MERGE, how_to_merge_foreign
from ckpttool._weights.lora.keys import foreign_keys, is_adapter, sort_keys, spelt_without_name
from ckpttool._weights.scaled_fp8 import HOW_TO_FOLD, scale_keys
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.rename import Move
from ckpttool._weights.steps.scales import ApplyScales, stated_block
from ckpttool._weights.transforms.base import Unsuited


def explain_adapter(evidence: Evidence) -> None:
    if foreign := foreign_keys(evidence.keys("unexpected")):
        message = f"{evidence.a_name} has an adapter that is not peft's LoRA"
        related = [*evidence.keys("unexpected"), *evidence.keys("missing")]
        evidence.explain("lora", message, related, hint=how_to_merge_foreign(foreign))
        return
    if LORA not in " ".join(evidence.changes):
        return
    if is_adapter(evidence.a) and _explain_adapter_name(evidence):
        return
    sides: tuple[tuple[Kind, Kind, str], ...] = (
        ("unexpected", "missing", evidence.a_name),
        ("missing", "unexpected", evidence.b_name),
    )
    adapters = [[key for key in evidence.keys(kind) if LORA in key] for kind, _, _ in sides]
    for adapter, (kind, other, name) in zip(adapters, sides, strict=True):
        if not adapter:
            continue
        is_ours = kind == "unexpected"
        is_alone = is_adapter(evidence.a if is_ours else evidence.b)
        what = "is a LoRA adapter, not a full model" if is_alone else "has unmerged LoRA layers"
        if all(adapters):
            advice: Words = "build the model with the LoRA's own config"
        elif evidence.is_target and not is_ours:
            advice = "load the weights into the base model, and add the LoRA afterwards"
        elif is_alone:
            advice = how_to_use(StateDict(entries={}, origin=evidence.origin if is_ours else None))
        else:
            advice = HOW_TO_MERGE
        # Renaming its base layers would make the rest look like keys that can be left out.
        related = evidence.keys(other) + evidence.keys(kind) * (not all(adapters))
        evidence.explain("lora", f"{name} {what}", [*adapter, *related], hint=advice)


def _explain_adapter_name(evidence: Evidence) -> bool:
    """An adapter's file has `lora_A.weight` where its model has `lora_A.default.weight`."""
    theirs = sort_keys(evidence.b)
    places: dict[str, list[str]] = {}
    for key in evidence.b:
        places.setdefault(spelt_without_name(key), []).append(key)
    own = {key: places.get(spelt_without_name(key), []) for key in evidence.keys("unexpected")}
    if not own or not theirs.names or not all(own.values()):
        return False
    if any(found[1:] for found in own.values()):
        first, names = min(theirs.names), listed(sorted(theirs.names))
        message = f"{evidence.b_name} has several adapters, and the file names none: {names}"
        advice = f"peft's load_adapter(path, {first!r}) loads it under one name"
        evidence.explain("lora", message, [*own, *evidence.keys("missing")], hint=advice)
        return True
    moves = {key: found[0] for key, found in own.items()}
    message = f"{evidence.a_name} lacks the adapter's name, {listed(sorted(theirs.names))}"
    evidence.mend("lora", message, [Move(moves, ("renamed",))], certainty="likely")
    base = theirs.of_the_base()
    if lacking := [key for key in evidence.keys("missing") if key not in base]:
        message = f"{evidence.a_name} has nothing for {listed(folded(lacking), 3)}"
        evidence.explain("missing", message, lacking, hint="build the model with its config")
    advice = "the model must hold them already; load_into(..., strict=False) keeps them"
    message = f"{evidence.a_name} is a LoRA adapter, without the base model's weights"
    evidence.explain("lora", message, evidence.keys("missing"), hint=advice)
    return True


def explain_scales(evidence: Evidence) -> None:
    """Leaving the scales out would load, and be wrong by their factor."""
    ours, theirs = scale_keys(evidence.a), scale_keys(evidence.b)
    if lone := {key: scale for key, scale in ours.items() if evidence.is_a(scale, "unexpected")}:
        message = f"{listed(folded(lone), 3)}: float8 with scales, so the weight must be computed"
        if not theirs and (step := _scaling(evidence)):
            evidence.mend("scaled-fp8", message, [step], options=[Option("fold", ())])
        else:
            evidence.explain("scaled-fp8", message, [*lone, *lone.values()])
    if lone := {key: scale for key, scale in theirs.items() if evidence.is_a(scale, "missing")}:
        message = f"{listed(folded(lone), 3)}: float8 with scales in {evidence.b_name}"
        advice: Words = phrase("{} applies them, on both sides", HOW_TO_FOLD)
        advice = "quantize the weights as that model was" if evidence.is_target else advice
        evidence.explain("scaled-fp8", message, [*lone, *lone.values()], hint=advice)


def _scaling(evidence: Evidence) -> ApplyScales | None:
    state = StateDict(entries=dict(evidence.a), origin=evidence.origin)
    try:
        step = ApplyScales(stated_block(state))
        step.apply(state)
    except (Unsuited, CheckpointError):
        return None
    return step
