"""The report as text. The short form gives the answer and all that qualifies it, and the verbose form the rest."""

from collections import Counter
from collections.abc import Iterator

from cudnndiag.core.results.finding import Finding
from cudnndiag.core.results.report import Aside, Report
from cudnndiag.core.words import listing, plural
from cudnndiag.render import text_cases, text_findings
from cudnndiag.render.cases import layer_line, outline
from cudnndiag.render.comparison import change_lines
from cudnndiag.render.environment import environments_in_brief, environments_in_full
from cudnndiag.render.findings import ABOUT_THE_LOG, INTERRUPTED
from cudnndiag.render.lines import STYLES, Line, height, plain, table
from cudnndiag.render.safe import keeping_case_names
from cudnndiag.render.tables import section_rows
from cudnndiag.render.time_chart import chart_lines

_FIRST_SCREEN = 15  # lines, which hold the cause, the place and the best fix
_MOST_FINDINGS = 20
_MOST_IN_BRIEF = 4
_MOST_NOTES = 2


def render(report: Report, verbose: bool = False) -> str:
    with keeping_case_names(report):
        return plain(list(lines(report, verbose)))


def lines(report: Report, verbose: bool = False) -> Iterator[Line]:
    opening = [Line(f": {report.summary}", lead=report.verdict.upper(), style=STYLES[report.verdict])]
    opening += [Line(INTERRUPTED, 2, style="yellow")] * report.interrupted
    opening += change_lines(report, verbose)
    yield from opening
    yield from _in_full(report) if verbose else _in_brief(report, _FIRST_SCREEN - height(opening))


def _in_full(report: Report) -> Iterator[Line]:
    yield from (Line(notice, 2, style="yellow") for notice in report.notices)
    yield from (Line(text, 2, style="dim") for text in environments_in_full(report))
    for finding in report.findings[:_MOST_FINDINGS]:
        yield Line()
        yield from text_findings.in_full(report, finding)
    if (more := len(report.findings) - _MOST_FINDINGS) > 0:
        yield from (Line(), Line(f"{plural(more, 'more finding')}: --format json has them all."))
    yield from chart_lines(report)
    yield from text_cases.in_full(report)
    for title, entries in report.sections.items():
        if entries:
            yield from (Line(), Line(lead=title.replace("_", " ")))
            yield from table(section_rows(entries), 2)


def _in_brief(report: Report, room: int) -> Iterator[Line]:
    """Trouble comes before the circumstances, so that no number of notices pushes the fix off the screen."""
    grave = [finding for finding in report.findings if finding.severity != "note"]
    # Whoever pastes a traceback after which cuDNN went on is asking about that very traceback.
    unseen = set(ABOUT_THE_LOG) - ({"recovered-error"} if report.log_was_seen and not grave else set())
    notes = [each for each in report.findings if each.severity == "note" and each.code not in unseen]
    notes = [each for each in notes if not _was_expected(each)][:_MOST_NOTES]
    findings = list(_findings(report, grave, notes, room))
    circumstances = list(_circumstances(report))
    if report.verdict != "ok" and grave:
        yield from (*findings, *[Line()] * bool(circumstances), *(line._replace(indent=0) for line in circumstances))
    else:
        yield from (*circumstances, *findings)
    cases = [*chart_lines(report), *text_cases.in_brief(report)]
    yield from (*cases, Line()) if cases else ()
    if rest := _rest(report, [*grave[:_MOST_IN_BRIEF], *notes], bool(cases)):
        yield Line(f"--verbose adds {rest}.", style="dim")


def _was_expected(finding: Finding) -> bool:
    """A suite asked for this very failure."""
    return bool(finding.cases) and all(case.as_expected and case.verdict == "failed" for case in finding.cases)


def _findings(report: Report, grave: list[Finding], notes: list[Finding], room: int) -> Iterator[Line]:
    for position, finding in enumerate(grave[:_MOST_IN_BRIEF]):
        in_detail = position == 0 and (report.verdict != "ok" or finding.category == "speed")
        if report.verdict != "ok":
            yield Line()
        yield from (
            text_findings.leading(report, finding, room - 1) if in_detail else text_findings.in_brief(report, finding)
        )
    if more := Counter(finding.severity for finding in grave[_MOST_IN_BRIEF:]):
        counts = listing(plural(count, f"more {severity}") for severity, count in more.items())
        yield from (Line(), Line(lead=f"and {counts}"))
    if notes and grave and report.verdict != "ok":
        yield Line()
    for position, note in enumerate(notes):
        # Whoever pastes a harmless message wants to know why it is harmless.
        is_the_answer = position == 0 and not grave and report.log_was_seen
        yield from text_findings.leading(report, note, room) if is_the_answer else [text_findings.title(note)]


def _circumstances(report: Report) -> Iterator[Line]:
    yield from (Line(notice, 2, style="yellow") for notice in report.notices if not isinstance(notice, Aside))
    if report.of_one_layer and report.cases and outline(report.cases[0]) and not report.every_attempt:
        yield Line(layer_line(report.cases[0]), 2, style="dim")
    yield from (Line(text, 2, style="dim") for text in environments_in_brief(report))
    for installation in report.sections.get("installations", ()):
        if installation.get("loads"):
            yield Line(f"loads from {installation['folder']}", 2, style="dim")


def _rest(report: Report, shown: list[Finding], with_cases: bool) -> str:
    """What the short form leaves out, in a few words."""
    left = (each for each in report.findings if not any(each is other for other in shown))
    hidden = sum(each.severity != "note" or each.code not in ABOUT_THE_LOG for each in left)
    parts = {
        plural(hidden, "more finding" if shown else "note"): hidden,
        "the reasons": report.verdict == "ok" and not report.log_was_seen and any(each.details for each in shown),
        "other fixes": any(each.fixes != text_findings.best_fixes(each) for each in shown),
        "each check": report.sections,
        "each pass": report.cases and not with_cases,
        "the loaded files": any(each.libraries for each in (report.environment, *report.other_environments)),
    }
    named = [words for words, present in parts.items() if present][:3]
    return listing(named) or ("the details" if shown[1:] or any(each.severity == "note" for each in shown) else "")
