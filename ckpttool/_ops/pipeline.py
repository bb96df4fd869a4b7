"""The steps that operations share: opening a source, and normalizing it."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.keys import leaf
from ckpttool._base.spec import Spec
from ckpttool._base.text import listed
from ckpttool._diff import compare
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.opening import open_path
from ckpttool._tensor.lazy import AnyTensor
from ckpttool._weights import checks
from ckpttool._weights.finding import select
from ckpttool._weights.finding.nested import open_nested
from ckpttool._weights.planning import Normalizer
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import Plan, Target, tied_groups

Source = str | os.PathLike[str] | Mapping[str, Any]


def is_module(value: object) -> bool:
    """If torch was never imported, nothing can be a module."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def open_source(
    source: Any, rules: KeyRules, name: str = "the mapping", *, nested: bool = True
) -> Checkpoint:
    """Open a path, a mapping or a module. `name` is what messages call one that has no path.

    `rules` say whether CRCs are checked, and which `nested` checkpoint is wanted.
    """
    checkpoint = _open(source, name, rules.verify)
    with ExitStack() as on_failure:
        on_failure.enter_context(checkpoint)
        if nested:
            open_nested(checkpoint, rules.select)
        on_failure.pop_all()
    return checkpoint


def reference_rules(rules: KeyRules, select: str | None) -> KeyRules:
    """The rules with which to open the other file of a diff, or a `--like` file."""
    return KeyRules(select=select, verify=rules.verify)


def _open(source: Any, name: str, check_crcs: bool) -> Checkpoint:
    if isinstance(source, (str, os.PathLike)):
        return open_path(os.fsdecode(source), check_crcs=check_crcs)
    if isinstance(source, Mapping) or is_module(source):
        from ckpttool._torch.recording import checkpoint_of

        return checkpoint_of(source, name)
    message = f"a checkpoint is a path or a mapping, not a {type(source).__name__}"
    raise bad_argument(message, "pass the file's path, or what torch.load returned")


def normalize(checkpoint: Checkpoint, rules: KeyRules, target: Target | None = None) -> Plan:
    """The plan for weights that are to be written or loaded."""
    plan = plan_for(checkpoint, rules, target)
    check_usable(plan, checkpoint.name)
    return plan


def plan_for(checkpoint: Checkpoint, rules: KeyRules, target: Target | None) -> Plan:
    normalizer = Normalizer(rules)
    plan = normalizer.plan(checkpoint, (target, compare.fits) if target else None)
    normalizer.check_rules()
    return plan


def check_usable(plan: Plan, name: str) -> None:
    if not plan.weights.entries:
        hint = "narrow the --exclude globs"
        raise CheckpointError(f"every key of {name} is excluded", code="bad-rule", hint=hint)
    checks.refuse_absent_values(plan.weights.entries, name)
    checks.refuse_objects(plan.weights, name)


def model_target(spec: Spec) -> Target:
    from ckpttool._torch.targets import target_from_spec

    return target_from_spec(spec)


def file_target(checkpoint: Checkpoint, path: str | None = None) -> Target:
    """A checkpoint that stands for a model, in its stored spelling."""
    candidates = select.choices(checkpoint, path, "--select-b")
    if not candidates:
        raise select.no_weights(checkpoint, path)
    first, *others = (
        {
            key: value.shape if isinstance(value, AnyTensor) else None
            for key, value in c.weights.entries.items()
        }
        for c in candidates
    )
    if any(other != first for other in others):  # only the layout matters, not the values
        raise CheckpointError(
            f"{checkpoint.name} holds sets of weights whose keys or shapes differ: "
            + listed([c.path for c in candidates]),
            code="ambiguous-weights",
            hint="`ckpttool fix --select PATH` takes one out; pass that file to --like",
        )
    weights = candidates[0].weights
    counters = frozenset(key for key in weights.entries if leaf(key) == "num_batches_tracked")
    return Target(
        name=checkpoint.name, weights=weights, ties=tied_groups(weights.entries), counters=counters
    )
