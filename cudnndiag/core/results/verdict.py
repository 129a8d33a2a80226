"""The one place where a report's verdict is decided.

`ok` is earned, and never a default. It needs values that were compared, a prediction for a target that the user named,
or input that was read whole and shows cuDNN at work. A failure, a doubt or a gap in the input overrules all of these.
"""

from cudnndiag.core.results.evidence import Case, Verdict
from cudnndiag.core.results.report import Report


def standing(case: Case) -> Verdict:
    """What a case counts as. In a suite, that is whether it did as expected."""
    if case.expected is None:
        return case.verdict
    if case.as_expected or case.in_baseline:
        return "ok"
    return "undetermined" if case.as_expected is None else "failed"


def conclude(report: Report) -> Report:
    """Sets the verdict from what the report holds. Call it again whenever the report has gained something."""
    report.number_cases()
    standings = set(map(standing, report.cases))
    if "failed" in standings or any(finding.severity == "error" for finding in report.findings):
        report.verdict = "failed"
    elif "undetermined" in standings or _in_doubt(report) or not _earned(report):
        report.verdict = "undetermined"
    else:
        report.verdict = "ok"
    return report


def _in_doubt(report: Report) -> bool:
    unexplained = any(each.category == "undetermined" and each.severity != "note" for each in report.findings)
    return unexplained or any(each.bars_ok for each in report.findings) or report.interrupted or bool(report.basis.gaps)


def _earned(report: Report) -> bool:
    basis = report.basis
    if basis.compared or basis.shows_work:
        return True
    for case in report.cases:
        if any(attempt.verified for attempt in case.attempts):
            return True
        # A refusal that a suite expects has no values to compare.
        foreseen = case.verdict == "failed" and case.expected is not None
        if (foreseen and report.evidence == "executed") or (basis.target_named and (foreseen or case.working)):
            return True
    return False
