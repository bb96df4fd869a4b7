"""The `fix` command."""

from contextlib import ExitStack

from ckpttool._base.errors import bad_argument
from ckpttool._base.notes import Note
from ckpttool._base.options import phrase
from ckpttool._base.progress import Progress
from ckpttool._base.spec import Spec
from ckpttool._base.text import listed
from ckpttool._io.formats import torch_zip
from ckpttool._io.output import Destination, check_destination, write_container
from ckpttool._ops.pipeline import open_source, prepare, with_doubts
from ckpttool._ops.writing import Written, write
from ckpttool._weights.plan import TOP
from ckpttool._weights.rules import KeyRules


def fix(
    path: str,
    destination: Destination,
    rules: KeyRules,
    *,
    model: Spec | None,
    like: str | None,
    dry_run: bool,
    progress: Progress,
) -> Written:
    """Write a file's weights under bare keys. With a target, write them only if they load."""
    with ExitStack() as stack:
        inputs = [stack.enter_context(open_source(path, rules))]
        if like is not None:
            inputs.append(stack.enter_context(open_source(like, rules.for_reference(None))))
            inputs[1].header = inputs[0].header  # it is protected, but has no say in metadata
        check_destination(destination, inputs)
        goal = findings = None
        if model or like is not None:
            from ckpttool._ops.goal import Goal  # without a target, the diff engine is not needed

            goal = Goal.of_spec(model, rules) if model else Goal.of_file(inputs[1], None, rules)
        plan = prepare(inputs[0], rules, goal)
        if goal:
            # The verdict is for the file as it will be, which may have no `_metadata`.
            metadata = plan.weights.metadata if destination.format.keeps_versions else None
            findings = goal.judge(plan._replace(weights=plan.weights.but(metadata=metadata)), path)
        notes, output = [*(findings or plan).notes], None
        if findings is None or findings.ok:
            output, more = write(plan.weights, destination, inputs, progress, dry_run=dry_run)
            notes += more
    return Written([plan], notes, output, goal.target if goal else None, findings)


def fix_container(
    path: str, destination: Destination, rules: KeyRules, *, dry_run: bool, progress: Progress
) -> Written:
    """Write the whole checkpoint again, with each set of weights unwrapped where it stands."""
    from ckpttool._weights.container import unwrap_in_place

    if destination.format is not torch_zip.FORMAT:
        why = phrase("{keep_container} needs torch's format, as the others hold only tensors")
        raise bad_argument(why, phrase("name a .pth file with {output}"))
    with open_source(path, rules, nested=False) as checkpoint:
        check_destination(destination, [checkpoint])
        plans, more = unwrap_in_place(checkpoint, rules)
        plans = list(map(with_doubts, plans))
        output = write_container(
            checkpoint.root, destination, checkpoint, progress, dry_run=dry_run
        )
    notes = [*checkpoint.notes]
    for plan in plans:
        notes += (n if plan.selected == TOP else n.about(plan.selected) for n in plan.notes)
    notes += more
    if output.blockers:
        names = listed(output.blockers)
        message = f"the result needs weights_only=False, as its input did, for {names}"
        notes.append(Note("needs-pickle", message))
    return Written(plans, notes, output)
