"""Joins the reports that several cuDNN versions gave on the same problems."""

from dataclasses import replace

from cudnndiag.core.results.comparison import Comparison
from cudnndiag.core.results.evidence import FAULTS, Attempt, Case
from cudnndiag.core.results.finding import Finding, Fix, merged
from cudnndiag.core.results.report import Report, worst
from cudnndiag.core.results.verdict import conclude
from cudnndiag.rules.upgrades.comparison import comparison

_WORDS = {"wrong": "wrong", "crashed": "crashes", "timeout": "hangs", "refused": "refused", "skipped": "not run"}


def _standing(case: Case, culprit: Attempt | None) -> str:
    """In a word, how a version did: with the engine in question where there is one, or else overall."""
    attempts = case.attempts
    if culprit:
        attempts = [
            each for each in attempts if (each.api, each.id, each.step) == (culprit.api, culprit.id, culprit.step)
        ]
        attempts = attempts or case.attempts
    for outcome in FAULTS:
        if any(attempt.outcome == outcome for attempt in attempts):
            return _WORDS[outcome]
    if any(attempt.verified for attempt in attempts):
        return "right"
    if any(attempt.outcome in ("ok", "predicted") for attempt in attempts):
        return "unchecked" if case.executions else "predicted to run"
    return _WORDS[attempts[0].outcome] if attempts else "not run"


def _compared(finding: Finding, reports: list[Report], own: Report, joined: list[Case]) -> Finding:
    """The reports have their cases in the same order."""
    places = [index for index, case in enumerate(own.cases) if finding.concerns(case)]
    finding = replace(finding, cases=[joined[index] for index in places])
    if finding.severity != "error" or not places:
        return finding
    index = places[0]
    others = [report for report in reports if report is not own and index < len(report.cases)]
    standings = [(report, _standing(report.cases[index], finding.culprit)) for report in (own, *others)]
    if len({standing for _, standing in standings}) == 1:
        return finding
    sides = ", ".join(f"{standing} on {report.environment.cudnn_version}" for report, standing in standings)
    fixes = [
        Fix(
            f"use cuDNN {report.environment.cudnn_version}",
            report.cases[index].command,
            "executed" if standing == "right" else "predicted",
        )
        for report, standing in standings
        if standing in ("right", "predicted to run") and report.cases[index].verdict == "ok"
    ]
    return replace(finding, message=f"{finding.message}: {sides}", fixes=finding.fixes + fixes)


def comparisons(reports: list[Report]) -> list[Comparison]:
    versions = [report.environment.cudnn_version or "(unusable)" for report in reports]
    names = [
        f"cuDNN {version}" + f" (number {number})" * (versions.count(version) > 1)
        for number, version in enumerate(versions, start=1)
    ]
    return [
        comparison(reports[0], report, (names[0], name)) for report, name in zip(reports[1:], names[1:], strict=True)
    ]


def side_by_side(reports: list[Report]) -> Report:
    if len(reports) == 1:
        return reports[0]
    cases = []
    for index in range(max(len(report.cases) for report in reports)):
        versions = [report.cases[index] for report in reports if index < len(report.cases)]
        verdict = worst(case.verdict for case in versions)
        leading = min(versions, key=lambda case: (case.as_expected is not False, case.verdict != verdict))
        attempts = [attempt for case in versions for attempt in case.attempts]
        cases.append(
            replace(
                leading,
                attempts=attempts,
                verdict=verdict,
                executions=sum(case.executions for case in versions),
                timing=versions[0].timing,
            )
        )
    findings = merged([_compared(finding, reports, report, cases) for report in reports for finding in report.findings])
    # Each version must earn its own ok.
    unearned = [f"cuDNN {each.environment.cudnn_version}: {each.summary}" for each in reports if each.verdict != "ok"]
    joined = replace(
        reports[0],
        basis=replace(reports[0].basis, gaps=unearned),
        summary="; ".join(
            f"cuDNN {each.environment.cudnn_version or '(unusable)'}: {each.summary}" for each in reports
        ),
        cases=cases,
        findings=findings,
        notices=list(dict.fromkeys(notice for report in reports for notice in report.notices)),
        other_environments=[report.environment for report in reports[1:]],
        interrupted=any(report.interrupted for report in reports),
    )
    return conclude(joined)
