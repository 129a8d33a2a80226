"""What changed between cuDNN installations, with which a comparison opens."""

from collections.abc import Iterator
from typing import Any

from cudnndiag.core.results.diagnosis import CHANGES_GRAVEST_FIRST, Change, Conclusion, VersionComparison
from cudnndiag.core.results.timing import milliseconds
from cudnndiag.core.words import plural
from cudnndiag.render.cases import layer_line
from cudnndiag.render.lines import Line

_TITLES = {"new-known-fault": "new known fault", "gone-known-fault": "known fault gone"}
_MOST_IN_BRIEF, _MOST_IN_FULL = 4, 50  # of each kind


def _headline(comparison: VersionComparison) -> str:
    if comparison.changes:
        what = plural(len(comparison.changes), "change")
    elif not comparison.compared:
        what = "nothing could be compared"
    else:
        what = f"nothing changed in {plural(comparison.compared, 'pass')}"
    if comparison.not_compared and (comparison.compared or comparison.changes):
        what += f"; {plural(comparison.not_compared, 'pass')} could not be compared"
    return f"From {comparison.before} to {comparison.after}: {what}"


def _layer(change: Change) -> str:
    return f"{change.case.name or layer_line(change.case)} [{change.case.pass_name}]: " if change.case else ""


def _points(comparison: VersionComparison, most: int) -> Iterator[str]:
    for kind in CHANGES_GRAVEST_FIRST:
        title = _TITLES.get(kind, kind.replace("-", " "))
        own = [change for change in comparison.changes if change.kind == kind]
        own.sort(key=lambda each: -abs(each.times[1].median_ms - each.times[0].median_ms) if each.times else 0)
        yield from (f"{title}: {_layer(change)}{change.detail}" for change in own[:most])
        if own[most:]:
            yield f"{title}: {len(own) - most:,} more, which --format json lists"
    if comparison.total_ms:
        before, after = map(milliseconds, comparison.total_ms)
        yield f"total time of {plural(comparison.timed, 'pass')}: from {before} to {after}"


def described(report: Conclusion, verbose: bool = True) -> list[tuple[str, list[str]]]:
    """A headline and its points, for each comparison."""
    most = _MOST_IN_FULL if verbose else _MOST_IN_BRIEF
    return [(_headline(each), list(_points(each, most))) for each in report.comparisons]


def change_lines(report: Conclusion, verbose: bool) -> Iterator[Line]:
    for headline, points in described(report, verbose):
        yield from (Line(indent=2, lead=headline), *(Line(point, 4) for point in points))


def to_json(comparison: VersionComparison) -> dict[str, Any]:
    total = comparison.total_ms
    return {
        "before": comparison.before,
        "after": comparison.after,
        "compared": comparison.compared,
        "not_compared": comparison.not_compared,
        "timed": comparison.timed,
        "total_ms": total and {"before": round(total[0], 5), "after": round(total[1], 5)},
        "changes": [
            {
                "kind": change.kind,
                "detail": change.detail,
                "name": change.case and change.case.name,
                "pass": change.case and change.case.pass_name,
                "command": change.case and change.case.command,
                "timing": change.times and {"before": change.times[0].to_json(), "after": change.times[1].to_json()},
            }
            for change in comparison.changes
        ],
    }
