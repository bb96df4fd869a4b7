"""Saying where BatchNorm statistics stop matching the data, and what that points to."""

from collections.abc import Sequence

from ckpttool._base.hints import phrase
from ckpttool._base.keys import layer_text
from ckpttool._base.notes import Note
from ckpttool._base.text import counted
from ckpttool._batchnorm.report import BatchNormReport, Drift

# In standard deviations. Statistics that were just recomputed move by under 0.02 on the same
# data and about 0.1 on a sorted shard of it; those that SWA leaves behind, by over 0.5.
_STALE_MEAN = 0.25
_STALE_VARIANCE = 0.75  # below 1, which is as far off as a variance that is too small can be
_AGREES = 0.4  # of either bound


def _share_of_bound(drift: Drift) -> float:
    return max(drift.mean / _STALE_MEAN, drift.variance / _STALE_VARIANCE)


def staleness_notes(
    report: BatchNormReport, order: Sequence[str], *, is_one_by_one: bool
) -> list[Note]:
    """`order` has the layers as they ran. The first that drifts is nearest to the cause.

    Samples that come one by one are each normalized by themselves, which moves all later layers.
    """
    shares = [_share_of_bound(report.updated[name]) for name in order]
    first = next((place for place, share in enumerate(shares) if share > 1), None)
    if first is None:
        return []
    name, drift = layer_text(order[first]), report.updated[order[first]]
    evidence = f"a variance is off by {drift.variance:.0%}"
    if drift.mean > _STALE_MEAN:
        evidence = f"a mean is off by {drift.mean:.3g} standard deviations"
    message = (
        "the file's BatchNorm statistics do not match this data: "
        f"the first layer that drifts is {name}, where {evidence}"
    )
    if is_one_by_one and order[1:]:
        doubt = "each batch has one sample, which distorts new statistics unless it was trained so"
        advice = "give batches of about the training size; a DataLoader's default size is 1"
        return [
            Note("single-samples", doubt, advice),
            *[Note("stale-statistics", message)] * (not first),
        ]
    agreeing = next(place for place, share in enumerate(shares) if share > _AGREES)
    if not agreeing:
        hint = phrase("if this is the training data, {update_bn} writes the new ones")
        return [Note("stale-statistics", message, hint)]
    last = layer_text(order[agreeing - 1])
    doubt = (
        f"the statistics agree for {counted(agreeing, 'layer')}, as far as {last}, so the model's "
        "code may have changed after that, and new statistics would only hide it"
    )
    hint = phrase(
        "look between {} and {} for another activation, pooling or order of layers; `{compare}` "
        "with the old code names the layer. Weights that were averaged or tuned only from there "
        "on look the same, and do need new statistics",
        last,
        name,
    )
    return [Note("stale-statistics", message), Note("code-may-differ", doubt, hint)]
