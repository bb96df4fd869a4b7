"""The `convert` command."""

from ckpttool._base.progress import Progress
from ckpttool._io.output import Destination, check_destination
from ckpttool._ops.pipeline import open_source, prepare, without_a_target
from ckpttool._ops.writing import Written, write
from ckpttool._weights.quantized import refuse_quantized
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.scaled_fp8 import refuse_without_scales
from ckpttool._weights.steps.values import Cast, underflow_notes


def convert(
    path: str, destination: Destination, rules: KeyRules, cast: Cast | None, progress: Progress
) -> Written:
    with open_source(path, rules) as checkpoint:
        check_destination(destination, [checkpoint])
        plan = without_a_target(prepare(checkpoint, rules), rules)
        if cast:
            is_cast = set(cast.keys(plan.weights)).__contains__
            refuse_without_scales(plan.stored.entries, plan.weights.entries, is_cast, "a cast")
            refuse_quantized(plan.weights.entries, is_cast, "a cast")
            before, plan = plan.weights.entries, plan.then([cast])
            plan = plan.noting(*underflow_notes(before, plan.weights.entries))
        output, notes = write(plan, destination, [checkpoint], progress)
    return Written([plan], [*plan.notes, *notes], output)
