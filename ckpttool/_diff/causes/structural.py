"""The explanations for keys and shapes that differ, in the order in which they have their turn."""

from collections.abc import Callable

from ckpttool._diff.causes import (
    architecture,
    constants,
    copies,
    fused,
    orientation,
    renames,
    reparametrized,
    sizes,
    trained_parts,
    unmerged,
)
from ckpttool._diff.causes.moved_values import explain_moved_values
from ckpttool._diff.evidence import Evidence


def explain_moves(evidence: Evidence) -> None:
    """Values speak first. Names then pair the rest, once both sides are fused alike."""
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
    copies.explain_averaged_copy,
    copies.explain_rival_copies,
    unmerged.explain_adapter,
    unmerged.explain_scales,
    trained_parts.explain_quantized,
    reparametrized.explain_other_axis,
    reparametrized.explain_reparametrizations,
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
