"""A finding as lines of text, at three lengths."""

from collections.abc import Iterator
from dataclasses import replace

from cudnndiag.core.results.evidence import Case
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.results.report import Report
from cudnndiag.core.results.where import where_text
from cudnndiag.core.words import plural, shorten
from cudnndiag.render.cases import commands, concerned, layer_line, layers, outline, pass_name
from cudnndiag.render.findings import evidence_line, fix_notes, fix_title, headline
from cudnndiag.render.lines import STYLES, Line, height

_MOST_NAMED = 3
_LONGEST_PLACE = 150
_LONGEST_EVIDENCE = 220


def in_full(report: Report, finding: Finding) -> Iterator[Line]:
    yield title(finding)
    if place := where_text(finding.places):
        yield Line(indent=2, lead=place)
    yield from (Line(detail, 2) for detail in finding.details)
    if evidence := evidence_line(finding):
        yield Line(evidence, 2)
    named = _named_layers(report, finding)
    repeated = {fix.command.removesuffix(" --all") for fix in finding.fixes if fix.command}
    for layer in named[:_MOST_NAMED]:
        yield Line(_in_layer(layer), 2)
        if finding.severity != "note":
            yield from (command_line(text) for text in commands(layer)[:_MOST_NAMED] if text not in repeated)
    if len(named) > _MOST_NAMED:
        yield Line(f"and in {len(named) - _MOST_NAMED:,} more", 2)
    for fix in finding.fixes:
        yield from _fix(fix)


def leading(report: Report, finding: Finding, room: int) -> list[Line]:
    """The cause, the place and the best fix. The explanation follows the fix where it would push that out of `room`."""
    head = [title(finding), *_place(report, finding)]
    details = [Line(detail, 2) for detail in finding.details]
    quoted = [Line(shorten(evidence, _LONGEST_EVIDENCE), 2) for evidence in filter(None, [evidence_line(finding)])]
    fix = [line for best in finding.fixes[:1] for line in _fix(best)]
    if not fix and finding.severity != "note":
        runs = [command_line(text) for layer in _named_layers(report, finding)[:1] for text in commands(layer)[:1]]
        return head + runs + details + quoted
    way_out = [line for each in best_fixes(finding)[1:] for line in _fix(each)]
    if height(head + details + quoted + fix) <= room:
        return head + details + quoted + fix + way_out
    if height(head + details + fix) <= room:
        return head + details + fix + way_out + quoted
    return head + fix + way_out + details + quoted


def best_fixes(finding: Finding) -> list[Fix]:
    """Where the first has no line for PyTorch, a way to get the program going again follows it."""
    best = finding.fixes[:1]
    return best if not best or best[0].pytorch else best + [fix for fix in finding.fixes if fix.is_way_out][:1]


def in_brief(report: Report, finding: Finding) -> Iterator[Line]:
    yield title(finding)
    yield from _place(report, finding)
    for fix in finding.fixes[:1]:
        if fix.pytorch:
            yield from _fix(replace(fix, command=None, cudnn_call=None, jax=None))
        else:
            yield from list(_fix(fix))[:2]


def title(finding: Finding) -> Line:
    return Line(f": {headline(finding)}", lead=f"{finding.severity}[{finding.code}]", style=STYLES[finding.severity])


def command_line(command: str) -> Line:
    return Line(command, 6, style="cyan", verbatim=True, is_command=True)


def _place(report: Report, finding: Finding) -> Iterator[Line]:
    place = where_text(finding.places)
    if len(place) > _LONGEST_PLACE and len(finding.places) > 1:
        place = f"{where_text(finding.places[:1])}, and {plural(len(finding.places) - 1, 'more place')}"
    if place:
        yield Line(indent=2, lead=place)
    if named := _named_layers(report, finding):
        more = f", and in {plural(len(named) - 1, 'more layer')}" if named[1:] else ""
        yield Line(_in_layer(named[0], with_label=bool(named[0][0].name) or not place) + more, 2)


def _named_layers(report: Report, finding: Finding) -> list[list[Case]]:
    return [layer for layer in layers(concerned(report, finding)) if outline(layer[0])]


def _in_layer(layer: list[Case], with_label: bool = True) -> str:
    passes = ", ".join(dict.fromkeys(map(pass_name, layer)))
    return f"in {(layer_line if with_label else outline)(layer[0])}" + (passes and f" ({passes})")


def _fix(fix: Fix) -> Iterator[Line]:
    yield Line(f": {fix.summary}", 2, fix_title(fix), "green" if fix.proof == "executed" else "")
    if fix.command:
        yield command_line(fix.command)
    for label, text in fix_notes(fix):
        first, *more = text.split("\n")
        yield Line(f"{label}: {first}", 6, style="dim", verbatim=label != "cuDNN")
        yield from (Line(line, 8 + len(label), style="dim", verbatim=True) for line in more)
