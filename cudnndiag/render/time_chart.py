"""Where cuDNN's time goes, as a small bar chart."""

from cudnndiag.core.results.diagnosis import Conclusion
from cudnndiag.core.results.evidence import Case
from cudnndiag.core.results.timing import milliseconds
from cudnndiag.core.results.where import where_text
from cudnndiag.core.words import plural, shorten
from cudnndiag.render.cases import layers
from cudnndiag.render.lines import Line

_MOST_BARS = 6
_WIDTH = 20
_LONGEST_LABEL = 70


def chart(report: Conclusion) -> list[str]:
    """A title, then a bar for each of the costliest layers, or for each pass of a single one. Empty without times."""
    grouped = layers([case for case in report.cases if case.timing])
    if len(grouped) == 1:
        parts = [(_pass_label(case), _spent([case])) for case in grouped[0]]
    else:
        parts = sorted(((_layer_label(layer), _spent(layer)) for layer in grouped), key=lambda part: -part[1])
        if rest := parts[_MOST_BARS:] if len(parts) > _MOST_BARS + 1 else []:
            parts[_MOST_BARS:] = [(plural(len(rest), "other layer"), sum(spent for _, spent in rest))]
    whole = sum(spent for _, spent in parts)
    if not whole:
        return []
    longest = max(spent for _, spent in parts)
    return [f"Time on the GPU: {milliseconds(whole)}"] + [
        f"{'#' * round(_WIDTH * spent / longest):{_WIDTH}} {spent / whole:4.0%} {milliseconds(spent):>9}  {label}"
        for label, spent in parts
    ]


def chart_lines(report: Conclusion) -> list[Line]:
    title, *bars = chart(report) or [""]
    return [Line(), Line(lead=title), *(Line(bar, 2, verbatim=True) for bar in bars)] if bars else []


def _spent(cases: list[Case]) -> float:
    return sum(case.timing.median_ms * case.timing_counts for case in cases if case.timing)


def _pass_label(case: Case) -> str:
    assert case.timing
    return f"{case.pass_name}, {'algorithm' if case.timing.api == 'legacy' else 'engine'} {case.timing.engine}"


def _layer_label(layer: list[Case]) -> str:
    places = list(dict.fromkeys(place._replace(rank=None) for case in layer for place in case.where))
    more = f" and {len(places) - 1:,} more" if len(places) > 1 else ""
    return shorten(where_text(places[:1]) or layer[0].name or layer[0].outline, _LONGEST_LABEL) + more
