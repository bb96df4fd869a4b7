"""The state dict with which a live optimizer goes on from a checkpoint."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ckpttool._base.errors import CheckpointError, restated
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import counted, listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.opening import open_path
from ckpttool._tensor.tree import walk
from ckpttool._weights.checks import refuse_objects
from ckpttool._weights.finding.passed_over import optimizer_file
from ckpttool._weights.plan import Plan
from ckpttool._weights.resuming import extras, matching, placing
from ckpttool._weights.resuming.moving import Moved, move_state
from ckpttool._weights.resuming.placing import Built, Destinations, Model, cannot_place, groups_of
from ckpttool._weights.state_dict import StateDict


class Resumed(NamedTuple):
    state: StateDict  # the entries of an `optimizer.state_dict()`
    notes: Sequence[Note]


@contextlib.contextmanager
def saved_state(
    checkpoint: Checkpoint, plan: Plan, model: Model, unloaded: Collection[str], *, verify: bool
) -> Iterator[Resumed]:
    """Yield the state for the model's optimizer, which can be read within the block.

    It lies in the checkpoint, or in a trainer's file beside it. The model's `unloaded` keys keep
    their own values, and so get no state.
    """
    assert model.optimizer
    with contextlib.ExitStack() as stack:
        found, name = matching.optimizers_among(walk(checkpoint.root)), checkpoint.name
        if not found and (path := optimizer_file(checkpoint)):
            file = stack.enter_context(open_path(path, check_crcs=verify))
            found, name = matching.optimizers_among(walk(file.root)), file.name
        mapping = Destinations(plan, model)
        mapping.fresh.update(key for key, new in mapping.new.items() if new in unloaded)
        match, *others = matching.matches(found, [mapping], model.optimizer)
        if others:
            raise cannot_place(
                f"{len(others) + 1} optimizers in {name} could be this one",
                "pass a mapping that holds the weights, and the state of that optimizer alone",
            )
        built, optimizer = model.optimizer, match.optimizer
        moved = move_state(optimizer, match.keys, match.mapping, built.groups, built.settings)
        if optimizer is checkpoint.root:  # the weights were saved into the optimizer's own dict
            optimizer = {key: optimizer[key] for key in ("state", "param_groups")}
        yield Resumed(_loadable(optimizer, name), [_note(moved, built), *moved.fresh_notes()])


def _loadable(optimizer: dict[Any, Any], name: str) -> StateDict:
    """Return the optimizer's entries, unless one needs the file's code."""
    for table in (*groups_of(optimizer), *placing.flat(placing.states_of(optimizer))):
        for key, value in table.items():  # a schedule that NumPy computed leaves such a rate
            if extras.is_numpy_number(value) and (number := extras.number_of(value)) is not None:
                table[key] = number
    state = StateDict(entries=dict(optimizer))
    try:
        refuse_objects(state, name)
    except CheckpointError as error:
        hint = placing.or_without("if you trust the file, load it with torch.load and pass that")
        raise restated(error, "the optimizer's {}", hint) from None
    return state


def _note(moved: Moved, built: Built) -> Note:
    total = counted(len(placing.flat(built.groups)), "parameter")
    message = f"resumed the optimizer, with state for {len(moved.resumed):,} of its {total}"
    if own := [str(at) for at, home in enumerate(moved.homes) if home is None]:
        which = f"groups {listed(own)} are" if own[1:] else f"group {own[0]} is"
        message += f"; {which} new, so your own settings hold there"
    else:
        message += ", and the saved settings"
    if moved.dropped:
        message += f"; left out the state of {listed(folded(moved.dropped), 3)}"
    return Note("optimizer-resumed", message)
