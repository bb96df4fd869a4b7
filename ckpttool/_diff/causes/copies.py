"""A file that holds the model more than once: beside its average, or as MoCo's two encoders."""

from itertools import islice

from ckpttool._base.globs import globs_for
from ckpttool._base.hints import joined_by, option, phrase, spelt
from ckpttool._base.keys import folded
from ckpttool._base.options import Option
from ckpttool._base.text import listed
from ckpttool._diff.evidence import Evidence
from ckpttool._diff.pairing.layers import shape_of
from ckpttool._weights.finding.averages import averaged_copies
from ckpttool._weights.finding.passed_over import may_hold_an_average
from ckpttool._weights.plan import TOP
from ckpttool._weights.steps.exclude import Drop
from ckpttool._weights.steps.rename import Move


def _path(evidence: Evidence, prefix: str) -> str:
    return prefix if evidence.selected == TOP else f"{evidence.selected}/{prefix}"


def explain_averaged_copy(evidence: Evidence) -> None:
    for copy in averaged_copies(evidence.a) if may_hold_an_average(evidence.a) else ():
        keys = [key for key in copy.keys if evidence.is_a(key, "unexpected")]
        is_beside = 2 * sum(raw in evidence.b for raw in copy.names.values()) > len(copy.names)
        if len(keys) < len(copy.keys) or not is_beside:
            continue
        globs = [copy.glob] if copy.glob else globs_for(keys, evidence.a)
        advice = phrase(
            "{} takes the average, which is usually the one to ship; {} keeps the raw weights",
            option("select", _path(evidence, copy.prefix)),
            spelt([Option("exclude", (glob,)) for glob in globs]),
        )
        evidence.explain(
            "averaged-copy",
            f"an averaged copy of the weights lies beside them, as {listed(folded(keys), 2)}",
            keys,
            certainty="guess",
            lossy=True,
            remedy=[Drop(tuple(keys))],
            hint=advice,
        )


def explain_rival_copies(evidence: Evidence) -> None:
    """Several prefixes have most of b's keys. The other causes are then found for the first."""
    a, b = evidence.a, evidence.b
    missing = evidence.keys("missing")
    if 2 * len(missing) <= len(b):
        return
    ends = tuple(f".{key}" for key in islice(missing, 0, None, max(1, len(missing) // 4)))
    found = (key for key in a if key.endswith(ends))
    prefixes = dict.fromkeys(key[: -len(end)] for key in found for end in ends if key.endswith(end))

    def fits(prefix: str) -> bool:
        own = ((a.get(f"{prefix}.{key}"), value) for key, value in b.items())
        return 2 * sum(x is not None and shape_of(x) == shape_of(y) for x, y in own) > len(b)

    if len(rivals := list(filter(fits, islice(prefixes, 16)))) < 2:
        return
    first = f"{rivals[0]}."
    remedy = [
        Drop(tuple(key for key in a if not key.startswith(first))),
        Move({key: key[len(first) :] for key in a if key.startswith(first)}),
    ]
    choices = joined_by(
        " or ", [option("select", _path(evidence, prefix)) for prefix in rivals[:4]]
    )
    evidence.mend(
        "several-copies",
        f"{listed(rivals)} each have most of the keys of {evidence.b_name}",
        remedy,
        certainty="guess",
        lossy=True,
        hint=phrase("choose one with {}", choices),
    )
    evidence.guessed.clear()  # what follows holds for whichever is chosen
    evidence.flagless.clear()
    evidence.origins.clear()
