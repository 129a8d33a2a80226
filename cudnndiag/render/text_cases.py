"""Layers, and how each of their passes fared, as lines of text."""

from collections.abc import Iterator

from cudnndiag.core.results.evidence import Case
from cudnndiag.core.results.report import Report
from cudnndiag.core.words import plural
from cudnndiag.render.cases import (
    commands,
    compares_versions,
    layer_line,
    layers,
    needs_attention,
    outline,
    pass_line,
    pass_name,
    shown_layers,
)
from cudnndiag.render.lines import Line, table
from cudnndiag.render.tables import attempt_rows
from cudnndiag.render.text_findings import command_line

_MOST_LAYERS = 8
_FEW_LAYERS = 2


def in_full(report: Report) -> Iterator[Line]:
    shown, left_out = shown_layers(report, _MOST_LAYERS)
    with_commands = report.evidence == "log" and not report.findings and len(shown) <= _FEW_LAYERS
    for layer in shown:
        yield from _layer(report, layer, with_commands)
    if left_out and shown:
        yield from (Line(), Line(f"{plural(left_out, 'more layer')}: --format json has them all, with their commands."))


def in_brief(report: Report) -> Iterator[Line]:
    """What the user asked to see, and the layers whose trouble no finding explains."""
    if report.every_attempt or compares_versions(report):
        yield from in_full(report)
        return
    for layer in layers([case for case in report.cases if case.minimized])[:_MOST_LAYERS]:
        yield from _layer(report, layer, with_commands=True)
    if report.verdict == "ok" or report.of_one_layer or any(each.severity == "error" for each in report.findings):
        return
    explained = {id(case) for each in report.findings if each.severity != "note" for case in each.cases}
    troubled = [
        case
        for case in report.cases
        if needs_attention(case) and id(case) not in explained and not case.minimized and not case.having("predicted")
    ]
    for layer in layers(troubled)[:_FEW_LAYERS]:
        yield from _layer(report, layer, with_commands=report.evidence == "log")


def _layer(report: Report, layer: list[Case], with_commands: bool) -> Iterator[Line]:
    if not outline(layer[0]):
        return
    versions = bool(report.other_environments)
    yield from (Line(), Line(lead=layer_line(layer[0])))
    for case in layer:
        yield Line(f"{pass_name(case):6} {pass_line(case, versions)}", 2)
        if report.every_attempt and not case.minimized and len(case.attempts) > 1:
            yield from table(attempt_rows(case, versions), 4)
    if with_commands or layer[0].minimized:
        yield from map(command_line, commands(layer))
