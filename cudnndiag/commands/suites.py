"""Suites made of what a report holds."""

from collections.abc import Sequence

from cudnndiag.core.command import layer_key
from cudnndiag.core.report import Report
from cudnndiag.core.subjects import Problem
from cudnndiag.core.suite import Layer
from cudnndiag.core.where import Where, where_text


def suite_of_program(report: Report) -> list[Layer]:
    layers: dict[Problem, list[Problem]] = {}
    names: dict[Problem, str] = {}
    for case in sorted(report.cases, key=lambda case: case.verdict == "ok"):
        for problem in case.passes if case.command else ():
            # An engine's number and workspace mean little on another GPU or version, which is what a suite is for.
            portable = problem if case.verdict != "ok" else problem.unpinned().with_own_workspace()
            layers.setdefault(layer_key(portable), []).append(portable)
            if name := case.name or _name_of(case.where):
                names.setdefault(layer_key(portable), name)
    return [Layer(names.get(key, f"layer-{number}"), layers[key]) for number, key in enumerate(layers, start=1)]


def _name_of(places: Sequence[Where]) -> str:
    modules = (place.module for place in places)
    return next(filter(None, modules), "") or where_text([place._replace(rank=None) for place in places[:1]])


def suite_of_failures(report: Report) -> list[Layer]:
    errors = (finding for finding in report.findings if finding.severity == "error")
    return [
        Layer(f"{finding.code}-{number}" + "-smallest" * case.minimized, case.passes)
        for number, finding in enumerate(errors, start=1)
        for case in finding.cases
    ]
