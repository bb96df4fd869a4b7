"""A comparison as the report of `diff`."""

from ckpttool._base.notes import lines_of
from ckpttool._base.options import Option, spelt
from ckpttool._diff import report
from ckpttool._diff.changes import Findings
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
        if found.ok and target:
            options = [] if rules.select is None else [Option("select", (rules.select,))]
            options += [Option("recipe", (rules.recipe.name,))] if rules.recipe else []
            options += [Option("fold", ())] * rules.fold
            options += (Option("rename", rule) for rule in rules.renames)
            options += (Option("exclude", (glob,)) for glob in rules.excludes)
            text += loading_lines(
                target, f"ckpttool.load_into(model, {found.a!r}, {spelt(options)})"
            )
        return text

    return Report(ok=found.ok, notes=found.notes, lines=lines, result=lambda: diff_json(found))
