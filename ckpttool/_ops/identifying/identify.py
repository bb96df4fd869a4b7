"""`identify`: the architecture, and the arguments, that a file was saved from."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import command, either, option, phrase
from ckpttool._base.keys import is_extra_state
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.progress import Progress, progress_bar
from ckpttool._base.spec import Arguments, Spec
from ckpttool._base.text import listed
from ckpttool._base.values import is_module, is_path
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._ops.identifying.records import layers_of, tables_in
from ckpttool._ops.identifying.result import Architecture, Identified, options_of
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import Source, check_rules, name_of, open_source, plan_of
from ckpttool._weights.finding import select
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import KeyRules, Keys
from ckpttool._weights.state_dict import tied_groups

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ckpttool._identify.finding import Fit
    from ckpttool._identify.shapes import Wanted

_MOST_REPAIRED = 6  # near misses on which `auto` is tried


@operation()
def identify(
    source: Source,
    model: Any = None,
    *,
    arguments: Arguments = None,
    progress: bool = False,
    **keys: Unpack[Keys],
) -> Identified:
    """Find the architecture and the arguments that give a file's keys and shapes.

    No tensor is read, and no model gets memory for its weights.

    >>> found = ckpttool.identify("old.pth", Net).candidates[0]
    >>> found.arguments, found.undetermined
    ({'width': 48, 'layers': 3}, ['heads'])

    Args:
        source: A path, a URL, an open binary file or a mapping.
        model: A class, a function that builds a model, or a SPEC. Without one, the models of
            timm, torchvision and transformers are searched, as far as those are installed.
        arguments: What you know of its arguments. These are never changed.
        progress: Show a progress bar.
        **keys: As for `load`.
    """
    spec = Spec.of("model", type(model) if is_module(model) else model, arguments)
    rules = key_rules(**keys)
    with open_source(source, rules) as checkpoint, progress_bar(progress) as bar:
        plan, holder = _weights(checkpoint, rules)
        records, entries = tables_in(checkpoint), plan.weights.entries
        from ckpttool._identify.registries.searching import fits_in_registries
        from ckpttool._identify.shapes import Wanted  # no wrong path waits for torch

        shapes = {
            k: None if is_extra_state(k) else getattr(v, "shape", None) for k, v in entries.items()
        }
        wanted = Wanted(shapes, tied_groups(entries))
        fits = (
            [_solved(spec, wanted, records, bar)]
            if spec
            else fits_in_registries(wanted, records, bar)
        )
        candidates = [Architecture(one) for one in fits if one.is_exact]
        notes = [*checkpoint.notes, *plan.notes]
        nearest = None
        if candidates:
            notes += _notes_on(fits[0], len(candidates), has_constructor=bool(spec))
        else:
            file = name_of(source) if is_path(source) else None
            nearest, advice = _nearest(fits, wanted, plan, rules, file, has_constructor=bool(spec))
            notes += advice
    if spec and candidates:
        _ = candidates[0].undetermined  # while the user's modules can still be imported
    return Identified(
        path=name_of(source),
        candidates=candidates,
        nearest=nearest,
        layers=layers_of(holder),
        notes=notes,
    )


def _weights(checkpoint: Checkpoint, rules: KeyRules) -> tuple[Plan, Any]:
    """The plan for the weights, and what holds them. Of sets with equal shapes, any will do."""
    sets = [one for one in select.choices(checkpoint, rules.select) if one.weights.entries]
    if not sets:
        raise select.no_weights(checkpoint, rules.select)
    plans = [plan_of(one, checkpoint, rules) for one in sets]
    first, *others = (
        {key: getattr(value, "shape", None) for key, value in one.weights.entries.items()}
        for one in plans
    )
    if any(one != first for one in others):
        raise select.ambiguous(checkpoint.name, [one.path for one in sets], "select")
    if not any(first.values()):
        raise select.no_weights(checkpoint, rules.select)
    checkpoint.turn_to(sets[0].path)
    check_rules(rules._replace(variant=None), plans)
    return plans[0], sets[0].holder


def _solved(spec: Spec, wanted: Wanted, records: Sequence[Any], progress: Progress) -> Fit:
    from ckpttool._identify.finding import solved_for
    from ckpttool._torch.usercode import specs

    function = spec.live or specs.constructor_of(spec)
    given, text = specs.arguments_of(spec), _spec_of(function) if spec.live else spec.text
    progress.start(text, None, " models")
    with specs.blamed(spec):
        return solved_for(function, text, given, wanted, records, progress)


def _spec_of(function: Callable[..., Any]) -> str:
    own = function if hasattr(function, "__qualname__") else type(function)
    if own.__module__.startswith("transformers.models.") and inspect.isclass(own):
        return f"hf:{own.__name__}"
    return f"{own.__module__}:{own.__qualname__}"


def _notes_on(fit: Fit, count: int, *, has_constructor: bool) -> Iterator[Note]:
    if fit.prefix:
        yield Note("identified", f"the model's keys lie under {fit.prefix.rstrip('.')}")
    if fit.recorded:
        yield Note("identified", f"the file's own record gave {listed(fit.recorded, 12)}")
    if fit.overruled:
        message = f"the values that the file records for {listed(fit.overruled, 12)} were not used"
        hint = "its shapes, or the constructor, do not bear them out, so check the others too"
        yield Note("stale-record", message, hint)
    if count > 1:
        message = f"{count} architectures have these shapes, and may compute other things with them"
        yield Note("equal-fits", message, phrase("`{validate}` on your data tells which is right"))
    if not has_constructor and not fit.spec.startswith("hf:"):
        listing = phrase("{} lists those that shapes leave open", option("model", fit.spec))
        yield Note("identified", "all other arguments are taken as the library has them", listing)


def _nearest(
    fits: Sequence[Fit],
    wanted: Wanted,
    plan: Plan,
    rules: KeyRules,
    file: str | None,
    *,
    has_constructor: bool,
) -> tuple[Architecture | None, list[Note]]:
    """The near miss to show, and a note if `auto` would make the file fit it."""
    for fit in fits[:_MOST_REPAIRED]:
        if (causes := _repairs(fit, plan, rules)) is not None:
            options = [*options_of(near := Architecture(fit)), *rules.options(), Option("auto")]
            line = command("fix", *[file] if file else [], options=options)
            steps = phrase("it would fit after {auto}: {}", "; ".join(causes))
            return near, [Note("fits-after-repair", steps, phrase("run `{}`", line))]
    is_near = fits and (has_constructor or fits[0].distance < len(wanted.patterns) / 2)
    knowing = either("arguments=", option("model_arg", "NAME=VALUE"))
    hint = phrase("give the arguments that you know, with {}", knowing)
    message = "no arguments were found that give just these keys and shapes"
    if not has_constructor:
        from ckpttool._torch.usercode.libraries import is_installed

        absent = [one for one in ("timm", "torchvision", "transformers") if not is_installed(one)]
        message = "no model of timm, torchvision or transformers has these keys and shapes"
        message += f"; not installed, and so not searched: {listed(absent)}" * bool(absent)
        hint = phrase("name your own constructor, as in {}", option("model", "net.py:Net"))
    return Architecture(fits[0]) if is_near else None, [Note("unidentified", message, hint)]


def _repairs(fit: Fit, plan: Plan, rules: KeyRules) -> list[str] | None:
    """What `auto` would do to make the weights fit this model, or None if it cannot."""
    from ckpttool._identify.builds import copied
    from ckpttool._identify.hollow import hollow_model
    from ckpttool._ops.goal import Goal, judged

    rules = rules._replace(repair=rules.repair._replace(auto=True))
    with contextlib.suppress(CheckpointError):
        goal = Goal.of_model(hollow_model(fit.function, copied(fit.arguments)), rules)
        found = judged(goal.fit(plan, rules)[0], goal, rules, "the file", load_follows=True)
        if found.diff.ok:
            return [cause.message for cause in found.advice if cause.is_structural]
    return None
