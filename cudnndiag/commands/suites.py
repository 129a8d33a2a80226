"""Suites made of what a report holds."""

from cudnndiag.core.command import layer_key
from cudnndiag.core.report import Report
from cudnndiag.core.subjects import Problem
from cudnndiag.core.suite import Layer


def suite_of_program(report: Report) -> list[Layer]:
    layers: dict[Problem, list[Problem]] = {}
    for case in sorted(report.cases, key=lambda case: case.verdict == "ok"):
        for problem in case.passes if case.command else ():
            # An engine's number and workspace mean little on another GPU or version, which is what a suite is for.
            portable = problem if case.verdict != "ok" else problem.unpinned().with_own_workspace()
            layers.setdefault(layer_key(portable), []).append(portable)
    return [Layer(f"layer-{number}", problems) for number, problems in enumerate(layers.values(), start=1)]


def suite_of_failures(report: Report) -> list[Layer]:
    errors = (finding for finding in report.findings if finding.severity == "error")
    return [
        Layer(f"{finding.code}-{number}" + "-smallest" * case.minimized, case.passes)
        for number, finding in enumerate(errors, start=1)
        for case in finding.cases
    ]
