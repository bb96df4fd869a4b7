"""The kinds of step in a recipe: their fields, and how each finds its keys in some weights."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.keys import GlobSet, parent
from ckpttool._base.text import clipped, shape_text
from ckpttool._conventions.names import FOLDABLE
from ckpttool._weights.lora.keys import is_unmerged
from ckpttool._weights.lora.merging import MergeAdapters, MergeOwn
from ckpttool._weights.lora.settings import Stated
from ckpttool._weights.quantized import scale_keys
from ckpttool._weights.recipes.fields import Fields
from ckpttool._weights.recipes.names import Rule, first_matches, for_names, placeholders
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.complete import AdoptStrays, CarryCounters, FillTies
from ckpttool._weights.steps.folding import ApplyScales
from ckpttool._weights.steps.keys import REGEX, Exclude, Move, Rename
from ckpttool._weights.steps.rebuild import Job, Rebuild, folding_jobs
from ckpttool._weights.transforms.base import Transform, Unsuited, axis_of
from ckpttool._weights.transforms.folds import Fold, WeightNorm
from ckpttool._weights.transforms.joins import Concat, Split, Stack, Unstack, Zeros
from ckpttool._weights.transforms.rearrange import Rearrange
from ckpttool._weights.transforms.resizing import RESIZE_KINDS, Resample, Resize


class Bound(NamedTuple):
    """A recipe's step as it applies to some weights."""

    step: Step
    unmatched: Sequence[str] = ()  # those of its names that found no key


Binder = Callable[[StateDict], Bound]


def binder_for(data: Any) -> Binder:
    """Check one step of a recipe, as far as that needs no weights. Raises `Unsuited`."""
    fields = Fields(data, list(VERBS))
    binder = VERBS[fields.verb](fields)
    fields.refuse_the_rest()
    return binder


def _expect(fields: Fields) -> Binder:
    rules, shape = [Rule(name) for name in fields.texts("expect")], fields.shape("shape")

    def bind(state: StateDict) -> Bound:
        keys = for_names(len(rules), state.entries)
        found = {rule.source: [key for key, _ in rule.matches(keys)] for rule in rules}
        for key in (key for own in found.values() for key in own):
            if (own := getattr(state.entries[key], "shape", None)) != shape:
                has = "no shape" if own is None else f"the shape {shape_text(own)}"
                raise CheckpointError(
                    f"{clipped(key, 120)} has {has}, but the recipe is for {shape_text(shape)}",
                    code="bad-recipe",
                    hint=phrase(
                        "at another size the same steps can give weights that fit and are wrong; "
                        "`{port}` makes a recipe for models of this size"
                    ),
                )
        return Bound(Move({}), [name for name, own in found.items() if not own])

    return bind


def _rename(fields: Fields) -> Binder:
    pairs = fields.pairs()
    rules = [Rule(old, [new]) for old, new in pairs]

    def bind(state: StateDict) -> Bound:
        found = first_matches(rules, state.entries)
        used = {number for number, _ in found.values()}
        unused = [rule for number, rule in enumerate(rules) if number not in used]
        keys = for_names(len(unused), state.entries)
        unmatched = next((rule.source for rule in unused if not any(rule.matches(keys))), None)
        moves = {key: new for key, (_, new) in found.items()}
        return Bound(Move(moves, Rename.reasons), [] if unmatched is None else [unmatched])

    return bind


def _exclude(fields: Fields) -> Binder:
    globs = fields.texts("exclude")

    def bind(state: StateDict) -> Bound:
        matcher = GlobSet(globs)
        for key in state.entries:
            matcher(key)
        return Bound(Exclude(tuple(globs), True), [g for g in globs if g not in matcher.matched])

    return bind


def _fold(fields: Fields) -> Binder:
    globs, kind = fields.texts("fold"), fields.choice("kind", (*FOLDABLE, "fp8", "lora"))
    if kind not in FOLDABLE:
        return _fold_all(fields, globs, kind)
    has_dim = kind == "spectral-norm" and fields.has("dim")
    transform = Fold(kind, fields.integer("dim") if has_dim else None)

    def bind(state: StateDict) -> Bound:
        matcher = GlobSet(globs)
        jobs = [
            job
            for job in folding_jobs(state, kind)
            if sum(map(matcher, (*job.destinations, parent(job.destinations[0]), *job.sources)))
        ]
        return Bound(Rebuild(transform, jobs), [g for g in globs if g not in matcher.matched])

    return bind


def _fold_all(fields: Fields, globs: Sequence[str], kind: str) -> Binder:
    if globs != ["*"]:
        raise Unsuited(f'the kind {kind} is for a whole model, so write fold = "*"')
    if kind == "lora":
        step = MergeOwn(_stated(fields))
        return lambda state: Bound(step, [] if is_unmerged(state.entries) else globs)
    block = fields.sizes("block") if fields.has("block") else None
    if block and len(block) != 2:
        raise Unsuited("block has two sizes: its rows and its columns")
    return lambda state: Bound(ApplyScales(block), [] if scale_keys(state.entries) else globs)


def _stated(fields: Fields) -> Stated:
    return Stated(
        fields.number("alpha") if fields.has("alpha") else None,
        fields.truth("rslora") if fields.has("rslora") else None,
        fields.any_texts("transposed") if fields.has("transposed") else None,
    )


def _lora(fields: Fields) -> Binder:
    if not (path := fields.text("lora")):
        raise Unsuited("lora must be the adapter's path")
    step = MergeAdapters((path,), _stated(fields))
    return lambda state: Bound(step)


def _each(rule: Rule, transform: Transform, state: StateDict) -> Bound:
    """A job for each key that the rule matches. Without new names, the key stays."""
    found = rule.matches(state.entries)
    jobs = [Job((key,), rule.new_keys(key, values) or (key,)) for key, values in found]
    return Bound(Rebuild(transform, jobs), [] if jobs else [rule.source])


def _in_place(fields: Fields, transform: Transform) -> Binder:
    return partial(_each, Rule(fields.text(fields.verb)), transform)


def _rearrange(fields: Fields) -> Binder:
    transform = Rearrange(fields.text("pattern"), fields.sizes_by_name("axes"))
    transform.check()
    return _in_place(fields, transform)


def _resize(fields: Fields) -> Binder:
    return _in_place(fields, Resize(fields.choice("kind", RESIZE_KINDS), fields.size("size")))


def _resample(fields: Fields) -> Binder:
    kind = fields.choice("kind", ("window",)) if fields.has("kind") else None
    return _in_place(fields, Resample(fields.sizes("grid"), fields.sizes("size"), kind))


def _split(fields: Fields) -> Binder:
    rule = Rule(fields.text("split"), fields.several("to"))
    sizes = fields.sizes("sizes") if fields.has("sizes") else None
    return partial(_each, rule, Split(fields.integer("dim"), sizes))


def _weight_norm(fields: Fields) -> Binder:
    if len(names := fields.several("to")) != 2:
        raise Unsuited("`to` has two names: that of the length g, and that of the direction v")
    rule, transform = Rule(fields.text("weight_norm"), names), WeightNorm(fields.integer("dim"))

    def bind(state: StateDict) -> Bound:
        if any(found.get("") for _, found in rule.matches(state.entries)):
            raise Unsuited(f"{rule.source} is a module; name its weight")
        return _each(rule, transform, state)

    return bind


def _concat(fields: Fields) -> Binder:
    to, transform = fields.text("to"), Concat(fields.integer("dim"))
    rules = [Rule(source, [to]) for source in fields.several("concat")]

    def bind(state: StateDict) -> Bound:
        filed = for_names(len(rules), state.entries)
        columns = [_by_new_key(rule, filed) for rule in rules]
        jobs = []
        for new in {key: None for column in columns for key in column}:
            for rule, column in zip(rules, columns, strict=True):
                if len(keys := column.get(new, ())) != 1:
                    raise Unsuited(f"{rule.source} has {len(keys)} keys for {new}, and needs one")
            jobs.append(Job(tuple(column[new][0][0] for column in columns), (new,)))
        return Bound(Rebuild(transform, jobs), [] if jobs else [rules[0].source])

    return bind


def _by_new_key(rule: Rule, keys: Iterable[str]) -> dict[str, list[tuple[str, Mapping[str, str]]]]:
    groups: dict[str, list[tuple[str, Mapping[str, str]]]] = {}
    for key, found in rule.matches(keys):
        groups.setdefault(rule.new_keys(key, found)[0], []).append((key, found))
    return groups


def _counting_rule(fields: Fields) -> tuple[Rule, str]:
    """The rule of a stack or an unstack, and the placeholder that numbers its parts."""
    source, to = fields.text(fields.verb), fields.text("to")
    parts, whole = (source, to) if fields.verb == "stack" else (to, source)
    own = [] if source.startswith(REGEX) else {*placeholders(parts)} - {*placeholders(whole)}
    if len(own) != 1:
        raise Unsuited(f"{parts} needs one placeholder that {whole} lacks, to number the parts")
    (counter,) = own
    return Rule(source, [to], counter=counter), counter


def _stack(fields: Fields) -> Binder:
    (rule, counter), transform = _counting_rule(fields), Stack(fields.integer("dim"))

    def bind(state: StateDict) -> Bound:
        jobs = []
        for new, group in _by_new_key(rule, state.entries).items():
            numbered = sorted((int(found[counter]), key) for key, found in group)
            if [number for number, _ in numbered] != list(range(len(group))):
                raise Unsuited(f"the parts of {new} are not numbered 0 to {len(group) - 1}")
            jobs.append(Job(tuple(key for _, key in numbered), (new,)))
        return Bound(Rebuild(transform, jobs), [] if jobs else [rule.source])

    return bind


def _unstack(fields: Fields) -> Binder:
    (rule, counter), transform = _counting_rule(fields), Unstack(fields.integer("dim"))

    def bind(state: StateDict) -> Bound:
        jobs, total = [], 0
        for key, found in rule.matches(state.entries):
            shape = getattr(state.entries[key], "shape", None) or ()
            count = shape[axis_of(transform.dim, len(shape))]
            limits.check_tensor_count("its result", total := total + count)
            numbered = ({**found, counter: str(number)} for number in range(count))
            jobs.append(Job((key,), tuple(rule.new_keys(key, one)[0] for one in numbered)))
        return Bound(Rebuild(transform, jobs), [] if jobs else [rule.source])

    return bind


def _tie(fields: Fields) -> Binder:
    rule = Rule(fields.text("tie"), [fields.text("to")])

    def bind(state: StateDict) -> Bound:
        groups = _by_new_key(rule, state.entries)
        if fields.is_optional:
            groups = {new: group for new, group in groups.items() if new not in state.entries}
        if taken := [new for new, group in groups.items() if new in state.entries or group[1:]]:
            raise Unsuited(f"two tensors would both become {taken[0]}")
        sources = {new: group[0][0] for new, group in groups.items()}
        return Bound(FillTies(sources), [] if sources else [rule.source])

    return bind


def _zeros(fields: Fields) -> Binder:
    rule, transform = Rule(fields.text("zeros"), [fields.text("to")]), Zeros(fields.size("size"))

    def bind(state: StateDict) -> Bound:
        found = rule.matches(state.entries)
        jobs = [Job((key,), (key, *rule.new_keys(key, values))) for key, values in found]
        return Bound(Rebuild(transform, jobs), [] if jobs else [rule.source])

    return bind


def _restore(fields: Fields) -> Binder:
    key = fields.text("restore")
    new = fields.text("to") if fields.has("to") else key

    def bind(state: StateDict) -> Bound:
        if new in state.entries:
            raise Unsuited(f"two values would both become {new}")
        if key in state.strays and new == key:
            return Bound(AdoptStrays((key,)))
        is_there = key in state.counters
        return Bound(CarryCounters({key: new} if is_there else {}), [] if is_there else [key])

    return bind


VERBS: dict[str, Callable[[Fields], Binder]] = {
    "expect": _expect,
    "rename": _rename,
    "exclude": _exclude,
    "concat": _concat,
    "split": _split,
    "stack": _stack,
    "unstack": _unstack,
    "rearrange": _rearrange,
    "fold": _fold,
    "lora": _lora,
    "weight_norm": _weight_norm,
    "tie": _tie,
    "zeros": _zeros,
    "restore": _restore,
    "resize": _resize,
    "resample": _resample,
}
