"""A comparison as the report of `diff`."""

from ckpttool._base.notes import lines_of
from ckpttool._base.options import spelt
from ckpttool._diff import report
from ckpttool._diff.changes import Findings
from ckpttool._diff.other_dtypes import rounding_flags
from ckpttool._fit.target import Target
from ckpttool._report.findings import diff_json
from ckpttool._report.report import Report
from ckpttool._report.written import loading_lines
from ckpttool._weights.rules import KeyRules


def diff_report(
    found: Findings, target: Target | None, rules: KeyRules, *, everything: bool
) -> Report:
    def lines() -> list[str]:
        text = lines_of(found.notes) + report.lines(found, everything=everything)
        is_cast = found.values_compared and {c.kind for c in found.changes} == {"dtype"}
        if is_cast and (flags := rounding_flags(found.changes)):
            text.append(f"hint: --ignore-dtype {flags} passes if one is a cast of the other")
        if found.ok and target:
            call = f"ckpttool.load_into(model, {found.a!r}, {spelt(rules.options())})"
            if rules.fold or rules.adapters or not rules.unwrap:  # it has no keywords for these
                call = "strict=False, from what `ckpttool fix` writes with the same options"
            text += loading_lines(target, call)
        return text

    return Report(ok=found.ok, notes=found.notes, lines=lines, result=lambda: diff_json(found))
