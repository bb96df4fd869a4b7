"""The `convert` command."""

from ckpttool._base.progress import Progress
from ckpttool._io.output import Destination, check_destination
from ckpttool._ops.pipeline import open_source, prepare, without_a_target
from ckpttool._ops.writing import Written, write
from ckpttool._tensor.dtypes import DType
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.steps.values import Cast


def convert(
    path: str, destination: Destination, rules: KeyRules, dtype: DType | None, progress: Progress
) -> Written:
    with open_source(path, rules) as checkpoint:
        check_destination(destination, [checkpoint])
        plan = without_a_target(prepare(checkpoint, rules), rules)
        plan = plan.then([Cast(dtype.name)] if dtype else [])
        output, notes = write(plan.weights, destination, [checkpoint], progress)
    return Written([plan], [*plan.notes, *notes], output)
