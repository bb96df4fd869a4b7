"""Records as JSON, field by field, so that no internal name becomes a promise by accident."""

from typing import Any

from ckpttool._diff.changes import Diff
from ckpttool._io.output import Output
from ckpttool._weights.state_dict import Plan


def output_json(output: Output | None) -> dict[str, Any] | None:
    if output is None:
        return None
    return {
        "path": output.path,
        "format": output.format,
        "written": output.written,
        "data_bytes": output.data_bytes,
        "shards": list(output.shards),
    }


def plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "path": plan.selected,
        "keys": len(plan.weights.entries),
        "wrappers": list(plan.wrappers),
        "edits": [
            {"from": e.source, "to": e.destination, "reasons": list(e.reasons)} for e in plan.edits
        ],
        "left_behind": list(plan.left_behind),
    }


def diff_json(diff: Diff) -> dict[str, Any]:
    details = diff._details
    return {
        "a": details.a,
        "b": details.b,
        "keys": details.keys,
        "values_compared": details.values_compared,
        "changes": [
            {
                "key": c.key,
                "kind": c.kind,
                "a": c.a,
                "b": c.b,
                "max_abs": c.max_abs,
                "rel_l2": c.rel_l2,
            }
            for c in diff.changes
        ],
        "causes": [
            {
                "code": c.code,
                "message": c.message,
                "keys": list(c.keys),
                "flags": list(c.flags),
                "advice": c.advice,
            }
            for c in details.causes
        ],
    }
