"""The report as text: the verdict, the findings, then the convolutions."""

from collections.abc import Iterator

from cudnndiag.model.finding import Finding
from cudnndiag.model.report import Report
from cudnndiag.model.words import plural
from cudnndiag.render import phrases
from cudnndiag.render.lines import Line, plain
from cudnndiag.render.safe import keeping_case_names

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
        yield from (Line(text, 2, style="dim") for text in phrases.environment_lines(environment))
    for finding in report.findings[:_MOST_FINDINGS]:
        yield Line()
        yield from finding_lines(report, finding)
    if (more := len(report.findings) - _MOST_FINDINGS) > 0:
        yield from (Line(), Line(f"{plural(more, 'more finding')}: --format json has them all."))
    yield from _convolutions(report)
    for title, entries in report.sections.items():
        if entries:
            yield from (Line(), Line(lead=title.replace("_", " ")))
            yield from table(phrases.section_rows(entries), 2)


def finding_lines(report: Report, finding: Finding) -> Iterator[Line]:
    lead = f"{finding.severity}[{finding.code}]"
    yield Line(f": {phrases.headline(finding)}", lead=lead, style=_STYLES[finding.severity])
    yield from (Line(detail, 2) for detail in finding.details)
    if evidence := phrases.evidence_line(finding):
        yield Line(evidence, 2)
    layers = phrases.layers(phrases.concerned(report, finding))
    layers = [layer for layer in layers if layer[0].conv.x or layer[0].conv.w]
    repeated = {fix.command.removesuffix(" --all") for fix in finding.fixes if fix.command}
    for layer in layers[:_MOST_NAMED]:
        yield Line(f"in {phrases.layer_line(layer[0])} ({', '.join(dict.fromkeys(map(phrases.pass_name, layer)))})", 2)
        if finding.severity != "note":
            yield from (
                Line(text, 6, style="cyan", verbatim=True)
                for text in phrases.commands(layer)[:_MOST_NAMED]
                if text not in repeated
            )
    if len(layers) > _MOST_NAMED:
        yield Line(f"and in {len(layers) - _MOST_NAMED:,} more", 2)
    for fix in finding.fixes:
        yield Line(f": {fix.summary}", 2, phrases.fix_title(fix, finding), "green" if fix.proof == "executed" else "")
        if fix.command:
            yield Line(fix.command, 6, style="cyan", verbatim=True)
        for label, text in phrases.fix_notes(fix):
            yield Line(f"{label}: {text}", 6, style="dim", verbatim=label != "cuDNN")


def _convolutions(report: Report) -> Iterator[Line]:
    layers, left_out = phrases.shown_layers(report, _MOST_LAYERS)
    versions = bool(report.other_environments)
    for layer in layers:
        if layer[0].conv.x is None and layer[0].conv.w is None:
            continue
        yield from (Line(), Line(lead=phrases.layer_line(layer[0])))
        for case in layer:
            yield Line(f"{phrases.pass_name(case):6} {phrases.pass_line(case, versions)}", 2)
            if report.every_attempt and not case.minimized and len(case.attempts) > 1:
                yield from table(phrases.attempt_rows(case, versions), 4)
        if layer[0].minimized or (report.evidence == "log" and not report.findings and len(layers) < _MOST_NAMED):
            yield from (Line(text, 6, style="cyan", verbatim=True) for text in phrases.commands(layer))
    if left_out and layers:
        yield from (Line(), Line(f"{plural(left_out, 'more layer')}: --format json has them all, with their commands."))


def table(rows: phrases.Rows, indent: int) -> Iterator[Line]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        text = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width).rstrip()
        alarming = {"WRONG", "CRASHED", "TIMED OUT"} & set(row)
        yield Line(text, indent, style="dim" if number == 0 else "red" if alarming else "", verbatim=True)
