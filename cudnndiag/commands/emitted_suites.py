"""Suites made of what a report holds."""

from collections.abc import Iterator, Sequence

from cudnndiag.core.results.evidence import Case
from cudnndiag.core.results.finding import errors_in
from cudnndiag.core.results.where import Where, file_name, where_text
from cudnndiag.core.subjects import Problem
from cudnndiag.core.suites import Layer, Suite
from cudnndiag.render.report import Report
from cudnndiag.rules.summary import counted


def suite_of_program(report: Report) -> Suite:
    """Its notice says what was left out."""
    layers: dict[Problem, list[Problem]] = {}
    names: dict[Problem, str] = {}
    for case in sorted(report.cases, key=lambda case: case.verdict == "ok"):
        for problem in case.passes if case.command else ():
            # An engine's number and workspace mean little on another GPU or version, which is what a suite is for.
            portable = problem if case.verdict != "ok" else problem.unpinned().with_own_workspace()
            layers.setdefault(portable.without_pass(), []).append(portable)
            if name := case.name or _name_of(case.where):
                names.setdefault(portable.without_pass(), name)
    named = [Layer(names.get(key, f"layer-{number}"), layers[key]) for number, key in enumerate(layers, start=1)]
    return Suite(named, list(_omissions(report.cases)))


def _omissions(cases: Sequence[Case]) -> Iterator[str]:
    if left_out := [case for case in cases if not case.command]:
        yield f"The suite leaves out {counted(left_out)}, which the keys of a suite cannot describe."
    if partial := [case for case in cases if case.command and case.as_logged and case.as_logged.kind != case.conv.kind]:
        yield f"The suite has {counted(partial)} without the other nodes of the logged graph."


def _name_of(places: Sequence[Where]) -> str:
    modules = (place.module for place in places)
    return next(filter(None, modules), "") or where_text(
        [Where(None, file_name(place.file), place.line) for place in places[:1] if place.file]
    )


def suite_of_failures(report: Report) -> list[Layer]:
    return [
        Layer(f"{finding.code}-{number}{'-smallest' if case.minimized else ''}", case.passes)
        for number, finding in enumerate(errors_in(report.findings), start=1)
        for case in finding.cases
    ]
