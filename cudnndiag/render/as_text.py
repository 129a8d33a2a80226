"""The report as text: the verdict, the findings, then the operations."""

from collections.abc import Iterator

from cudnndiag.core.finding import Finding
from cudnndiag.core.report import Report
from cudnndiag.core.where import where_text
from cudnndiag.core.words import plural
from cudnndiag.render.cases import commands, concerned, layer_line, layers, outline, pass_line, pass_name, shown_layers
from cudnndiag.render.environment import environment_lines
from cudnndiag.render.findings import evidence_line, fix_notes, fix_title, headline
from cudnndiag.render.lines import Line, plain
from cudnndiag.render.safe import keeping_case_names
from cudnndiag.render.tables import Rows, attempt_rows, section_rows

_STYLES = {
    "ok": "green",
    "failed": "red",
    "undetermined": "yellow",
    "error": "red",
    "warning": "yellow",
    "note": "blue",
}
_MOST_LAYERS = 8
_MOST_FINDINGS = 20
_MOST_NAMED = 3


def render(report: Report) -> str:
    with keeping_case_names(report):
        return plain(list(lines(report)))


def lines(report: Report) -> Iterator[Line]:
    yield Line(f": {report.summary}", lead=report.verdict.upper(), style=_STYLES[report.verdict])
    yield from (Line(notice, 2, style="yellow") for notice in report.notices)
    for environment in (report.environment, *report.other_environments):
        yield from (Line(text, 2, style="dim") for text in environment_lines(environment))
    for finding in report.findings[:_MOST_FINDINGS]:
        yield Line()
        yield from finding_lines(report, finding)
    if (more := len(report.findings) - _MOST_FINDINGS) > 0:
        yield from (Line(), Line(f"{plural(more, 'more finding')}: --format json has them all."))
    yield from _cases(report)
    for title, entries in report.sections.items():
        if entries:
            yield from (Line(), Line(lead=title.replace("_", " ")))
            yield from table(section_rows(entries), 2)


def finding_lines(report: Report, finding: Finding) -> Iterator[Line]:
    lead = f"{finding.severity}[{finding.code}]"
    yield Line(f": {headline(finding)}", lead=lead, style=_STYLES[finding.severity])
    if place := where_text(finding.places):
        yield Line(indent=2, lead=place)
    yield from (Line(detail, 2) for detail in finding.details)
    if evidence := evidence_line(finding):
        yield Line(evidence, 2)
    named = [layer for layer in layers(concerned(report, finding)) if outline(layer[0])]
    repeated = {fix.command.removesuffix(" --all") for fix in finding.fixes if fix.command}
    for layer in named[:_MOST_NAMED]:
        passes = ", ".join(dict.fromkeys(map(pass_name, layer)))
        yield Line(f"in {layer_line(layer[0])}" + (passes and f" ({passes})"), 2)
        if finding.severity != "note":
            yield from (
                Line(text, 6, style="cyan", verbatim=True)
                for text in commands(layer)[:_MOST_NAMED]
                if text not in repeated
            )
    if len(named) > _MOST_NAMED:
        yield Line(f"and in {len(named) - _MOST_NAMED:,} more", 2)
    for fix in finding.fixes:
        yield Line(f": {fix.summary}", 2, fix_title(fix), "green" if fix.proof == "executed" else "")
        if fix.command:
            yield Line(fix.command, 6, style="cyan", verbatim=True)
        for label, text in fix_notes(fix):
            yield Line(f"{label}: {text}", 6, style="dim", verbatim=label != "cuDNN")


def _cases(report: Report) -> Iterator[Line]:
    shown, left_out = shown_layers(report, _MOST_LAYERS)
    versions = bool(report.other_environments)
    for layer in shown:
        if not outline(layer[0]):
            continue
        yield from (Line(), Line(lead=layer_line(layer[0])))
        for case in layer:
            yield Line(f"{pass_name(case):6} {pass_line(case, versions)}", 2)
            if report.every_attempt and not case.minimized and len(case.attempts) > 1:
                yield from table(attempt_rows(case, versions), 4)
        if layer[0].minimized or (report.evidence == "log" and not report.findings and len(shown) < _MOST_NAMED):
            yield from (Line(text, 6, style="cyan", verbatim=True) for text in commands(layer))
    if left_out and shown:
        yield from (Line(), Line(f"{plural(left_out, 'more layer')}: --format json has them all, with their commands."))


def table(rows: Rows, indent: int) -> Iterator[Line]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        text = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width).rstrip()
        alarming = {"WRONG", "CRASHED", "TIMED OUT"} & set(row)
        yield Line(text, indent, style="dim" if number == 0 else "red" if alarming else "", verbatim=True)
