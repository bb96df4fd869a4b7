"""What a comparison found, as JSON."""

from typing import Any

from ckpttool._base.options import hint_for_command, words
from ckpttool._diff.changes import Findings


def diff_json(found: Findings) -> dict[str, Any]:
    """Field by field, as all JSON here, so that no internal name becomes a promise by accident."""
    return {
        "a": found.a,
        "b": found.b,
        "keys": found.keys,
        "values_compared": found.values_compared,
        "changes": [
            {
                "key": c.key,
                "kind": c.kind,
                "a": c.a,
                "b": c.b,
                "max_abs": c.max_abs,
                "rel_l2": c.rel_l2,
            }
            for c in found.changes
        ],
        "causes": [
            {
                "code": cause.code,
                "message": cause.message,
                "keys": list(cause.keys),
                "flags": words(cause.options),
                "steps": list(cause.steps),
                "certainty": cause.certainty,
                "lossy": cause.lossy,
                "advice": cause.advice and hint_for_command(cause.advice),
            }
            for cause in found.causes
        ],
    }
