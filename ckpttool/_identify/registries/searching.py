"""All registries together."""

from collections.abc import Sequence

from ckpttool._base.progress import Progress
from ckpttool._identify.builds import Values
from ckpttool._identify.finding import Fit
from ckpttool._identify.registries.by_class import fits_by_class
from ckpttool._identify.registries.by_name import USUAL, fits_by_name
from ckpttool._identify.shapes import Wanted


def fits_in_registries(wanted: Wanted, records: Sequence[Values], progress: Progress) -> list[Fit]:
    """The best first. Of those that fit, only the ones nearest to their defaults are kept."""
    named = [name for table in records for name in _names_in(table)]
    found = fits_by_name(wanted, progress)
    if not any(one.is_exact for one in found):
        found += fits_by_class(wanted, records, named, progress)

    def changes(fit: Fit) -> int:
        return len(fit.arguments.keys() - {*USUAL, "num_labels", "weights_backbone"})

    def order(fit: Fit) -> tuple[bool, float, int, bool, int, int]:
        is_named = fit.spec.partition(":")[2] in named
        sizes = changes(fit), not is_named, len(fit.arguments), len(fit.spec.partition(":")[2])
        return not fit.is_exact, fit.distance, *sizes

    found.sort(key=order)
    fewest = changes(found[0]) if found else 0
    spare = fewest + (bool(found) and found[0].spec.startswith("hf:"))
    return [one for one in found if not one.is_exact or changes(one) <= spare]


def _names_in(table: Values) -> list[str]:
    """What a record calls its architecture. That only orders names which a registry has."""
    values = (table.get(name) for name in ("architectures", "architecture", "arch", "model"))
    flat = (one for value in values for one in (value if isinstance(value, list) else [value]))
    return [one.partition(".")[0] for one in flat if isinstance(one, str)]
