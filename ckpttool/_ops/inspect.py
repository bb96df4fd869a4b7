"""`inspect`: what a checkpoint holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import phrase
from ckpttool._base.keys import fold, folded, parent
from ckpttool._base.notes import Note, withdrawn
from ckpttool._base.progress import Progress, progress_bar
from ckpttool._base.text import counted, listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.ranks.lone_part import holds_master_weights
from ckpttool._ops.inspection import (
    Inspection,
    ModuleTotals,
    Part,
    SetSummary,
)
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import (
    Source,
    absent_variant,
    name_of,
    open_source,
    plan_of,
    with_doubts,
)
from ckpttool._tensor.lazy import AnyTensor, Composite, LazyTensor
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.tree import children, describe, name_text, plain_tensors, walk
from ckpttool._weights import checks
from ckpttool._weights.finding import parts, passed_over, pickled_modules, select
from ckpttool._weights.finding.candidates import Candidate, Path, other_tensors, path_text
from ckpttool._weights.leftovers import leftover_notes
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.quantized import may_be_quantized
from ckpttool._weights.rules import KeyRules
from ckpttool._weights.state_dict import tied_groups

if TYPE_CHECKING:
    from ckpttool._tensor.blocks.statistics import Statistics
    from ckpttool._weights.dequantizing.stored import Packed

_ROWS = 16  # how many modules the default depth may show
_MOST_SETS = 32


@operation()
def inspect(
    source: Source,
    *,
    select: str | None = None,
    variant: str | None = None,
    depth: int | None = None,
    stats: bool = False,
    verify: bool = True,
    progress: bool = False,
) -> Inspection:
    """Describe each set of weights in a checkpoint, and what else is there.

    >>> ckpttool.inspect("swa_model.pth").tensors["head.weight"].shape
    (10, 32)

    Args:
        source: A path, a URL, an open binary file or a mapping.
        select: The slash path of the one part to look at.
        variant: The files to read in a folder, such as ``"fp16"``.
        depth: The levels of modules to list. The default is as many as fit a screen.
        stats: Read the data, for each tensor's range, mean, NaN and infinities, and the CRCs.
        verify: With `stats`, whether to check CRCs.
        progress: Show a progress bar.
    """
    rules = key_rules(select=select, variant=variant, verify=verify)
    with open_source(source, rules) as checkpoint, progress_bar(progress) as bar:
        if rules.variant is not None and rules.variant not in checkpoint.variants:
            raise absent_variant(rules.variant, [checkpoint])
        return _inspected(checkpoint, name_of(source), rules.select, depth, bar if stats else None)


def _inspected(
    checkpoint: Checkpoint,
    name: str,
    selected: str | None,
    depth: int | None,
    progress: Progress | None,
) -> Inspection:
    """Describe an open checkpoint. Its values are read only if there is a `progress`."""
    candidates = select.choices(checkpoint, selected)
    steps, value, prefix = select.follow(checkpoint.root, selected or TOP)
    notes, sets = list(checkpoint.notes), []
    for candidate in candidates[:_MOST_SETS]:
        plan, found = _plan(candidate, checkpoint)
        quantized, doubts = _quantized(plan)
        sets.append(_describe(plan, quantized, depth, progress))
        found += doubts + _uncounted_notes(plan)
        found += _not_finite_notes(sets[-1].statistics or {})
        notes += (n.about(candidate.path) if len(candidates) > 1 else n for n in found)
    if progress:
        others = other_tensors(value, steps, [one.plan.weights for one in sets])
        notes += _not_finite_notes(_statistics({} if prefix else others, progress))
    if not candidates:
        absence = select.no_weights(checkpoint, selected)
        notes.append(Note("no-weights", absence.phrases[0], level="info"))
    if len(candidates) > _MOST_SETS:
        message = f"only {_MOST_SETS} of {len(candidates):,} sets of weights are described"
        notes.append(Note("many-sets", message, hint=phrase("pick one with {select}")))
    return Inspection(
        name=name,
        depth=depth,
        paths=[candidate.path for candidate in candidates],
        format=checkpoint.format,
        file_bytes=sum(file.nbytes for file in checkpoint.files),
        header=checkpoint.header,
        blockers=checkpoint.blockers,
        parts=[] if prefix else _parts(value, steps, candidates),
        sets=sets,
        crcs_checked=_verify_all(value, progress) if progress else None,
        notes=notes,
    )


def _plan(candidate: Candidate, checkpoint: Checkpoint) -> tuple[Plan, list[Note]]:
    """The plan for one set of weights, and notes on it. What would stop `fix` becomes a note."""
    problems = []
    try:
        plan = plan_of(candidate, checkpoint, KeyRules())
    except CheckpointError as error:
        if error.code != "collision":
            raise
        plan, problems = Plan.of(candidate.weights.but(origin=checkpoint), candidate.path), [error]
    try:
        checks.refuse_absent_values(plan.weights.entries, checkpoint.name)
        checks.refuse_objects(plan.weights, checkpoint.name)
    except CheckpointError as error:
        problems.append(error)
    # The report has a line of its own for the wrappers.
    rules = KeyRules().selecting(plan.selected)
    doubts = withdrawn(with_doubts(plan, rules).notes, "unwrapped")
    doubts += leftover_notes(plan.weights.entries) + passed_over.copy_notes(
        candidate, plan, "select"
    )
    doubts += (note for note in candidate.notes if note.is_refusal)
    return plan, [*doubts, *map(Note.of_error, problems)]


def _quantized(plan: Plan) -> tuple[list[Packed], list[Note]]:
    """The quantized layers; or a note, if their layout is not understood."""
    if not may_be_quantized(plan.weights.entries):
        return [], []
    from ckpttool._weights.dequantizing.step import packed_layers

    try:
        return packed_layers(plan.weights), []
    except CheckpointError as error:
        message = phrase("the counts are of the stored codes: {}", error.phrases[0])
        return [], [Note("uncounted-tensors", message)]


def _uncounted_notes(plan: Plan) -> list[Note]:
    """The note on tensors that the counts miss, as in a quantized layer's tuple."""
    inside = {
        key: sum(item.numel for item in walk(value) if isinstance(item, AnyTensor))
        for key, value in plan.weights.entries.items()
        if not isinstance(value, AnyTensor)
    }
    if not (keys := [key for key, count in inside.items() if count]):
        return []
    message = (
        f"the counts leave out {counted(sum(inside.values()), 'parameter')} packed inside "
        f"{listed(folded(keys), 3)}"
    )
    return [Note("uncounted-tensors", message)]


def _parameters_by_key(quantized: Sequence[Packed]) -> dict[str, int]:
    """A layer's codes count as the parameters that they stand for, and its scales as none."""
    counts = {key: 0 for layer in quantized for key in layer.sources}
    for layer in quantized:
        counts[layer.sources[0]] = sum(getattr(one, "numel", 0) for one in layer.made.values())
    return counts


def _not_finite_notes(statistics: Mapping[str, Statistics]) -> list[Note]:
    if not (keys := [key for key, found in statistics.items() if found.nans or found.infinities]):
        return []
    message = f"NaN or infinity in {listed(folded(keys))}"
    return [Note("not-finite", message)]


def _parts(root: Any, steps: Path, candidates: Sequence[Candidate]) -> list[Part]:
    """The container's entries, opened wherever weights lie further in."""
    at: dict[Path, list[Candidate]] = {}
    for candidate in candidates:
        at.setdefault(candidate.steps, []).append(candidate)
    on_the_way = {path[:depth] for path in at for depth in range(len(path))}

    def visit(value: Any, path: Path, is_top: bool) -> Iterator[Part]:
        for candidate in at.get(path, ()):
            kind = (
                f"pickled {value.class_name}"
                if pickled_modules.is_pickled_module(value)
                else "weights"
            )
            yield Part(
                candidate.path, f"{kind}, {counted(len(candidate.weights.entries), 'key')}", True
            )
        inside = list(children(value))
        if path in at:
            strays = at[path][0].weights.strays
            inside = [(key, child) for key, child in inside if name_text(key) in strays]
        elif path not in on_the_way and not (is_top and inside and not parts.training_state(value)):
            yield Part(path_text(path), _holds(value), False)
            return
        for key, child in inside:
            yield from visit(child, (*path, name_text(key)), False)

    return list(visit(root, steps, True))


def _holds(value: Any) -> str:
    if holds_master_weights({"optimizer_state_dict": value}):
        return "master weights (a part), optimizer state"
    groups = (parts.mapping_of(value) or {}).get("param_groups")
    lists = (
        [(parts.mapping_of(g) or {}).get("params") for g in groups] if type(groups) is list else []
    )
    if lists and all(isinstance(one, (list, tuple)) for one in lists):
        sizes = ", ".join(f"{len(one or ()):,}" for one in lists)
        return f"optimizer state, {'groups' if lists[1:] else 'a group'} of {sizes}"
    return parts.training_state(value) or describe(value)


def _describe(
    plan: Plan, quantized: Sequence[Packed], depth: int | None, progress: Progress | None
) -> SetSummary:
    """Count elements and bytes by module, tied tensors once. With `progress`, read values too."""
    tensors = {
        key: value for key, value in plan.weights.entries.items() if isinstance(value, AnyTensor)
    }
    ties = tied_groups(tensors)
    repeats = {key for group in ties for key in group[1:]}
    own: dict[str, list[Any]] = {}  # by module path: keys, elements, bytes
    for key, value in tensors.items():
        totals = own.setdefault(parent(key) or key, [[], 0, 0])
        totals[0].append(key)
        if key not in repeats:
            totals[1] += value.numel
            totals[2] += value.nbytes
    # Torch's own quantized tensors have their true shapes, and so count as they are.
    flat = [layer for layer in quantized if not layer.scheme.startswith("torch")]
    for key, count in _parameters_by_key(flat).items():
        if key in tensors and key not in repeats:
            own[parent(key) or key][1] += count - tensors[key].numel
    rows = _modules(own, depth or 1)
    if depth is None:  # as deep as fits on a screen
        for deeper in range(2, 2 + min(3, max((path.count(".") for path in own), default=0))):
            if len(finer := _modules(own, deeper)) > _ROWS:
                break
            rows = finer
    places = (
        part.location for value in plan.weights.entries.values() for part in plain_tensors(value)
    )
    return SetSummary(
        plan=plan,
        total=ModuleTotals(
            "total", list(tensors), sum(r.elements for r in rows), sum(r.nbytes for r in rows)
        ),
        modules=rows,
        dtypes=Counter(map(_type_name, tensors.values())),
        devices=Counter(places),
        ties=ties,
        schemes=Counter(layer.scheme for layer in quantized if layer.made),
        statistics=_statistics(tensors, progress) if progress else None,
    )


def _modules(own: Mapping[str, list[Any]], depth: int) -> list[ModuleTotals]:
    paths: dict[str, list[list[Any]]] = {}
    for path, totals in own.items():
        paths.setdefault(".".join(path.split(".", depth)[:depth]), []).append(totals)
    rows = []
    for label, members in fold(paths):
        totals = [total for path in members for total in paths[path]]
        keys = [key for total in totals for key in total[0]]
        rows.append(ModuleTotals(label, keys, sum(t[1] for t in totals), sum(t[2] for t in totals)))
    return rows


def _type_name(value: AnyTensor) -> str:
    name = value.dtype.name if value.dtype else "unknown"
    return f"{name} ({value.layout})" if isinstance(value, Composite) else name


def _statistics(entries: Mapping[str, Any], progress: Progress) -> dict[str, Statistics]:
    """The range, mean, NaN and infinities of each tensor that has arithmetic."""
    from ckpttool._tensor.blocks.statistics import Statistics, merged, statistics_of, value_range

    values = {
        k: v.parts[-1] if isinstance(v, Composite) and v.family == "sparse" else v
        for k, v in entries.items()
    }
    tensors = {
        k: v for k, v in values.items() if isinstance(v, LazyTensor) and v.dtype.kind != "opaque"
    }
    progress.start("reading", sum(tensor.nbytes for tensor in tensors.values()))
    found = statistics_of({key: [one] for key, one in tensors.items()}, value_range, progress)
    for key, tensor in tensors.items():
        if (zeros := entries[key].numel - tensor.numel) > 0:  # a sparse tensor omits them
            omitted = Statistics(finite=zeros, minimum=0, maximum=0, mean=0.0)
            found[key] = merged([found[key], omitted])
    return found


def _verify_all(root: Any, progress: Progress) -> int:
    """Verify every storage under `root`, the optimizer's too. Returns how many have a CRC."""
    storages = {id(tensor.storage): tensor.storage for tensor in plain_tensors(root)}
    progress.start("checking", sum(storage.nbytes for storage in storages.values()))
    for storage in storages.values():
        storage.verify()
        progress.advance(storage.nbytes)
    return sum(map(_has_crc, storages.values()))


def _has_crc(storage: Storage) -> bool:
    return storage.crc is not None or any(map(_has_crc, storage.sources))
