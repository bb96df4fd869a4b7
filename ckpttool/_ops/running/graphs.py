"""An ONNX file in `compare` and `port`, where it is its own model."""

from typing import Any

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import option, phrase, spelt
from ckpttool._base.keys import folded, leaf, parent
from ckpttool._base.notes import Note
from ckpttool._base.spec import Spec
from ckpttool._base.text import listed
from ckpttool._conventions.norms import COUNTER
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._ops.goal import Goal
from ckpttool._ops.load_into import Loaded
from ckpttool._port.result import NotPorted, Ported
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.tree import number_in
from ckpttool._weights.plan import TOP, Plan
from ckpttool._weights.recipes.names import literal
from ckpttool._weights.recipes.replay import Replay
from ckpttool._weights.rules import KeyRules, Recipe
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.base import Step
from ckpttool._weights.steps.keys import Drop, Unwrap


def graph_spec(name: str, file: Checkpoint) -> Spec | None:
    """Stands for the model of an ONNX file, which is its own. `with_graph` builds that."""
    return Spec(name, file.name) if file.as_onnx else None


def with_graph(spec: Spec, file: Checkpoint, rules: KeyRules) -> Spec:
    """The file runs as it is, so no rule may ask for other weights."""
    from ckpttool._run.onnx.model import OnnxModel

    if changes := rules._replace(excludes=(), allow=(), verify=True).options():
        message = phrase("{} runs as it is, so {} cannot apply", file.name, spelt(changes))
        raise bad_argument(message)
    assert file.as_onnx
    stored = StateDict(entries=dict(file.as_onnx.root), origin=file.as_onnx)
    plan = Plan.of(stored, TOP).then([Unwrap()])
    return Spec(spec.name, spec.text, live=OnnxModel(plan, file.name))


def as_loaded(graph: Any, new: Any, rules: KeyRules) -> Loaded:
    """An ONNX file's model has its weights from the start."""
    if rules.excludes:
        glob = option("exclude", rules.excludes[0])
        raise bad_argument(phrase("{} matches no key of the new model", glob))
    graph.tie_like(new)
    goal = Goal.of_model(graph, rules)
    found = goal.judge(Plan.of(goal.target.weights, TOP), "the graph")
    return Loaded(graph.plan, goal.target, found)


def with_doubts(done: Ported, new: Any, file: Checkpoint) -> Ported:
    """The exporter may have computed a saved buffer away, as a gain of 1, or renamed a bound."""
    if not (kept := [key for key in done.kept if leaf(key) != COUNTER]) or not file.as_onnx:
        return done
    message = f"this export lacks {listed(folded(kept))}, which a recipe would take from no other"
    done = done._replace(limits=[*done.limits, Note("these-weights-only", message)])
    stored = (one for one in file.as_onnx.graph.tensors.values() if isinstance(one, LazyTensor))
    numbers = {0, 1, *map(number_in, stored)}
    lone = ((k, v) for k, v in new.named_buffers() if k in kept and v.numel() == 1)
    if others := [key for key, value in lone if value.item() not in numbers]:
        message = f"the graph has no number that equals the model's own {listed(others)}"
        hint = "export with do_constant_folding=False or optimize=False, which keeps its name"
        return done._replace(doubts=[*done.doubts, Note("unproven", message, hint)])
    return done


def refuse_quantized(file: Checkpoint) -> None:
    if file.as_onnx and (found := file.as_onnx.graph.quantizers):
        message = f"{file.name} is quantized ({listed(found, 3)}), so no plain model equals it"
        raise CheckpointError(message, code="quantized", hint="port the export from before that")


def lost_rows(done: Ported) -> NotPorted:
    """An export may keep only the rows of a table that its example input reached."""
    message = f"the export lacks rows of {listed(folded(done.padded))}, which it may have cut off"
    hint = phrase(
        "export it again with the longest input, or build the model with only as many rows, as "
        "with {}",
        option("model_arg", "NAME=VALUE"),
    )
    total, layer = len(done.proven), parent(done.padded[0])
    return NotPorted(message, hint=hint, layer=layer, matched=total - len(done.padded), total=total)


def of_an_export(error: NotPorted, file: Checkpoint) -> NotPorted:
    """Where the search is stuck, the two models' code may well be the same."""
    message, hint = error.phrases
    if not hint or error.matched == error.total or not file.as_onnx:
        return error
    graph = file.as_onnx.graph
    if graph.is_optimized:
        hint = phrase("use the export from before onnxruntime optimized it; or else {}", hint)
    elif any(node.op_type in ("If", "Loop", "Scan") for node in graph.model.graph.node):
        hint = phrase("weights within a loop or a branch cannot be ported; or else {}", hint)
    else:
        hint = phrase(
            "if the exporter has kept only a part of a weight, or what it computed from one, "
            "export with the longest input, open axes, and do_constant_folding=False or "
            "optimize=False; or else {}",
            hint,
        )
    counts = {"matched": error.matched, "total": error.total}
    return NotPorted(message, hint=hint, layer=error.layer, **counts)


def expecting_equals(plan: Plan) -> list[Step]:
    """A recipe's first step, which refuses an export that lacks a tensor of this one.

    An exporter stores equal tensors once, so any two of one shape may be one in another export.
    """
    unused = {key for edit in plan.edits if isinstance(edit.step, Drop) for key in edit.sources}
    by_shape: dict[Shape, list[str]] = {}
    for key, value in plan.stored.entries.items():
        if key not in unused:
            by_shape.setdefault(value.shape, []).append(literal(key))
    steps = [{"expect": keys, "shape": list(shape)} for shape, keys in by_shape.items() if keys[1:]]
    return [Replay(Recipe("the export", steps))] * bool(steps)
