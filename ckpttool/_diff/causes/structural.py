"""The explanations for keys and shapes that differ, in the order in which they have their turn."""

from collections.abc import Callable

from ckpttool._base.hints import Words, joined_by, option, phrase, spelt
from ckpttool._base.keys import folded, globs_for
from ckpttool._base.options import Option
from ckpttool._base.text import listed
from ckpttool._conventions.names import LORA
from ckpttool._diff.causes import (
    architecture,
    constants,
    fused,
    orientation,
    renames,
    sizes,
    trained_parts,
)
from ckpttool._diff.causes.fused import explain_other_axis, explain_reparametrizations
from ckpttool._diff.causes.moved_values import explain_moved_values
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.layers import shape_of
from ckpttool._weights.doubts import how_to_merge_other, how_to_use
from ckpttool._weights.finding.averages import averaged_copies
from ckpttool._weights.finding.passed_over import may_hold_an_average
from ckpttool._weights.leftovers import HOW_TO_MERGE
from ckpttool._weights.lora.keys import foreign_keys, is_adapter, sort_keys, spelt_without_name
from ckpttool._weights.plan import TOP
from ckpttool._weights.quantized import scale_keys
from ckpttool._weights.state_dict import StateDict, prefixes_with
from ckpttool._weights.steps.folding import ApplyScales, stated_block
from ckpttool._weights.steps.keys import Drop, Move


def _path(evidence: Evidence, prefix: str) -> str:
    return prefix if evidence.selected == TOP else f"{evidence.selected}/{prefix}"


def explain_averaged_copy(evidence: Evidence) -> None:
    """Find an averaged copy of the weights that is stored among them."""
    for copy in averaged_copies(evidence.a) if may_hold_an_average(evidence.a) else ():
        keys = [key for key in copy.keys if evidence.is_a(key, "unexpected")]
        is_beside = 2 * sum(raw in evidence.b for raw in copy.names.values()) > len(copy.names)
        if len(keys) < len(copy.keys) or not is_beside:
            continue
        globs = [copy.glob] if copy.glob else globs_for(keys, evidence.a)
        advice = phrase(
            "{} takes the average, which is usually the one to ship; {} keeps the raw weights",
            option("select", _path(evidence, copy.prefix)),
            spelt([Option("exclude", (glob,)) for glob in globs]),
        )
        evidence.explain(
            "averaged-copy",
            f"an averaged copy of the weights lies beside them, as {listed(folded(keys), 2)}",
            keys,
            certainty="guess",
            lossy=True,
            remedy=[Drop(tuple(keys))],
            hint=advice,
        )


def explain_rival_copies(evidence: Evidence) -> None:
    """Find a model that is stored several times, as MoCo's two encoders are.

    Each copy is a prefix with most of b's keys. The other causes are then found for the first.
    """
    a, b = evidence.a, evidence.b
    missing = evidence.keys("missing")
    if 2 * len(missing) <= len(b):
        return
    sample = missing[:: max(1, len(missing) // 4)]
    prefixes = [prefix[:-1] for prefix in prefixes_with([sample], a)[:16]]

    def fits(prefix: str) -> bool:
        own = ((a.get(f"{prefix}.{key}"), value) for key, value in b.items())
        return 2 * sum(x is not None and shape_of(x) == shape_of(y) for x, y in own) > len(b)

    if len(rivals := list(filter(fits, prefixes))) < 2:
        return
    first = f"{rivals[0]}."
    remedy = [
        Drop(tuple(key for key in a if not key.startswith(first))),
        Move({key: key[len(first) :] for key in a if key.startswith(first)}),
    ]
    choices = joined_by(
        " or ", [option("select", _path(evidence, prefix)) for prefix in rivals[:4]]
    )
    evidence.mend(
        "several-copies",
        f"{listed(rivals)} each have most of the keys of {evidence.b_name}",
        remedy,
        certainty="guess",
        lossy=True,
        hint=phrase("choose one with {}", choices),
    )
    evidence.start_afresh()  # what follows holds for whichever is chosen


def explain_adapter(evidence: Evidence) -> None:
    if foreign_keys(evidence.keys("unexpected")):
        message = f"{evidence.a_name} has an adapter that is not peft's LoRA"
        related = [*evidence.keys("unexpected"), *evidence.keys("missing")]
        hint = how_to_merge_other(StateDict(entries=dict(evidence.a), origin=evidence.origin))
        evidence.explain("lora", message, related, hint=hint)
        return
    if LORA not in " ".join(evidence.changes):
        return
    if is_adapter(evidence.a) and _explain_adapter_name(evidence):
        return
    sides = evidence.both_ways()
    adapters = [[key for key in evidence.keys(own.kind) if LORA in key] for own, _ in sides]
    for adapter, ((kind, entries, name), (other, _, _)) in zip(adapters, sides, strict=True):
        if not adapter:
            continue
        is_ours, is_alone = kind == "unexpected", is_adapter(entries)
        what = "is a LoRA adapter, not a full model" if is_alone else "has unmerged LoRA layers"
        if all(adapters):
            advice: Words = "build the model with the LoRA's own config"
        elif evidence.is_target and not is_ours:
            advice = "load the weights into the base model, and add the LoRA afterwards"
        elif is_alone:
            origin = evidence.origin if is_ours else None
            advice = how_to_use(StateDict(entries=dict(entries), origin=origin))
        else:
            advice = HOW_TO_MERGE
        # Renaming its base layers would make the rest look like keys that can be left out.
        related = evidence.keys(other) + evidence.keys(kind) * (not all(adapters))
        evidence.explain("lora", f"{name} {what}", [*adapter, *related], hint=advice)


def _explain_adapter_name(evidence: Evidence) -> bool:
    """Mend an adapter's file that has `lora_A.weight` for the model's `lora_A.default.weight`.

    Returns whether that explained the keys.
    """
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
    """Explain float8 scales that only one side has. Excluding them would load, and be wrong."""
    ours, theirs = scale_keys(evidence.a), scale_keys(evidence.b)
    if lone := {key: scale for key, scale in ours.items() if evidence.is_a(scale, "unexpected")}:
        message = f"{listed(folded(lone), 3)}: float8 with scales, so the weight must be computed"
        if not theirs and evidence.tried([ApplyScales()]):
            block = stated_block(StateDict(entries={}, origin=evidence.origin))
            evidence.mend("scaled-fp8", message, [ApplyScales(block)])
        else:
            evidence.explain("scaled-fp8", message, [*lone, *lone.values()])
    if lone := {key: scale for key, scale in theirs.items() if evidence.is_a(scale, "missing")}:
        message = f"{listed(folded(lone), 3)}: float8 with scales in {evidence.b_name}"
        advice: Words = phrase("{fold} applies them, on both sides")
        advice = "quantize the weights as that model was" if evidence.is_target else advice
        evidence.explain("scaled-fp8", message, [*lone, *lone.values()], hint=advice)


def explain_moves(evidence: Evidence) -> None:
    """Pair keys by their values first, and the rest by name once both sides are fused alike."""
    equal = renames.equal_bytes(evidence)
    if not {*equal, *equal.values()} >= evidence.changes.keys():
        if evidence.read_values and (moved := explain_moved_values(evidence, equal)):
            taken = set(moved.values())
            equal = {o: n for o, n in equal.items() if o in evidence.a and n not in taken} | moved
        before = evidence.a
        fused.explain_fused(evidence, {*equal, *equal.values()})
        if evidence.read_values and (evidence.a is not before or evidence.last_steps):
            equal = renames.equal_bytes(evidence) | equal
    renames.explain_renames(evidence, {old: new for old, new in equal.items() if old != new})


def _finish(evidence: Evidence) -> None:
    while evidence.last_steps:
        evidence.last_steps.pop()()


# Each takes the changes that it can explain, and builds on the remedies before it.
EXPLAINERS: list[Callable[[Evidence], None]] = [
    explain_averaged_copy,
    explain_rival_copies,
    explain_adapter,
    explain_scales,
    trained_parts.explain_quantized,
    explain_other_axis,
    explain_reparametrizations,
    renames.explain_hand_written_norm,
    fused.explain_query_and_value_biases,
    explain_moves,
    orientation.explain_transposed,
    _finish,
    constants.explain_profiler,
    constants.explain_constants,
    constants.explain_dropped_ties,
    architecture.explain_norm_swap,
    constants.explain_counters,
    constants.explain_averaged_target,
    trained_parts.explain_folded_norms,
    architecture.explain_moved_end,
    sizes.explain_sizes,
    sizes.explain_swapped_head,
    architecture.explain_blocks,
    fused.explain_regrouped,
    trained_parts.explain_trained_parts,
    architecture.explain_lone_keys,
]
