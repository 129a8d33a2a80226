"""A loss or a gradient that a program printed as NaN or infinite."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from cudnndiag.core.results.where import with_short_paths
from cudnndiag.logs.lines.signs import has_nan
from cudnndiag.logs.observed import Observed

_UP_TO_ITS_VALUE = (
    r"(?:[_/.-](?!scal|weight|thres|limit|max|min|best|clip|cap)[a-z\d]{1,30}){0,5}"
    r"(?: ?[(\[][\w ]{1,12}[)\]])?[\"']?(?: {0,8}[:=|] {0,12}| {1,12}(?:is |was |became )?)"
    r"(?:(?:tf\.)?tensor\(|array\(|np\.float\d\d\()?[\[\"']{0,3}[-+]?"
)
# Lightning pads any value with zeros, Julia adds the type's width, and Microsoft's C library the kind of NaN.
_END_OF_A_VALUE = r"(?:\.0{1,9}|16|32|\(ind\))?(?![\w/-]|\.\w| ?[:=?])"
_LOSS = re.compile(
    rf"loss(?:es)?{_UP_TO_ITS_VALUE}(?:nan|inf|infinity|infinite|1\.#(?:ind|inf|qnan)0{{0,9}}){_END_OF_A_VALUE}"
)
# These are infinite in healthy runs too: a perplexity at the start, and a norm under a gradient scaler.
_LIKE_A_LOSS = re.compile(rf"(?:ppl|perplexity|nll|cost){_UP_TO_ITS_VALUE}nan{_END_OF_A_VALUE}")
_GRADIENT = re.compile(
    rf"g(?:rad(?:ient)?s?[ _/-]?(?:l?2\S{{0,3}})?)?norm{_UP_TO_ITS_VALUE}(?:(?P<finite>\d)|nan{_END_OF_A_VALUE})"
)
_NAMED_AFTERWARDS = re.compile(r"nan(?:\(ind\))? avg(?: loss)?,")  # as Darknet does
# A step's number and further numbers, as in " 3/100  2.1G  nan  0.5".
_ROW = re.compile(
    r"^[ |\u2502]{0,40}\d{1,12}(?P<of>/\d{1,12})?(?:[ ,|\u2502]{1,40}[-+.\de]{1,20}[gm%s]?){0,20}"
    r"[ ,|\u2502]{1,40}-?(?:nan|inf)(?![^\s,|\u2502])",
    re.MULTILINE,
)
_NO_ROW = re.compile(r"[a-z]{4}")
_HEADING_WITH_A_LOSS = re.compile(r"(?!.*\d\.\d).*loss")
_MOST_ROWS = 1 << 15  # characters between a row and its table's heading
_STATED = re.compile(
    r"returned nan values|(?<!no )\bnan loss (?:detected|encountered|during|at )|nan or inf found in input tensor"
    r"|number of nan iterations: {1,9}[1-9]"
)
# A record or a bound starts out infinite, and a condition reports nothing.
_BOUND = re.compile(
    r"(?<![a-z])(?:best|min|minimum|max|maximum|lowest|prev|previous|target)(?:[ _/.-][a-z]{1,12}){0,2}[ _/.-]?$"
)
_CONDITION = re.compile(r"(?<![a-z])(?:if|when|whether|unless)(?:[ _/.-][a-z]{1,12}){0,2}[ _/.-]?$")
_SCALER = re.compile(r"overflow[^\n]{0,60}skipping|skipping[^\n]{0,60}loss scal")
_REACH = 100
_MOST_LOOKS = 200


def read(text: str, observed: Observed) -> None:
    if observed.nan_loss:
        return
    lowered = text.lower()
    shown = text if len(text) == len(lowered) else lowered
    with_nan = has_nan(lowered)
    observed.nan_loss = _first_result(_losses(lowered, with_nan), lowered, shown)
    # Only a gradient scaler gets over a NaN, by skipping that step, so the last norm decides.
    norms = list(_GRADIENT.finditer(lowered)) if observed.nan_gradient or with_nan else []
    if norms:
        observed.nan_gradient = None if norms[-1]["finite"] else _first_result(norms[-1:], lowered, shown)


def _losses(lowered: str, with_nan: bool) -> Iterator[re.Match[str]]:
    yield from _LOSS.finditer(lowered)
    if with_nan:
        for pattern in (_STATED, _LIKE_A_LOSS, _NAMED_AFTERWARDS):
            yield from pattern.finditer(lowered)
    if with_nan or " inf " in lowered:
        for row in islice(_ROW.finditer(lowered), _MOST_LOOKS):
            if row["of"] or _HEADING_WITH_A_LOSS.match(_heading_above(row.start(), lowered)):
                yield row


def _heading_above(position: int, lowered: str) -> str:
    above = lowered[max(position - _MOST_ROWS, 0) : position].split("\n")
    return next(filter(_NO_ROW.search, reversed(above)), "")


def _first_result(matches: Iterable[re.Match[str]], lowered: str, shown: str) -> str | None:
    for match in matches:
        earliest = max(match.start() - _REACH, 0)
        start = lowered.rfind("\n", earliest, match.start()) + 1 or earliest
        line = shown[start : match.end() + _REACH].partition("\n")[0]
        is_a_bound = "inf" in match[0] and _BOUND.search(lowered, start, match.start())
        is_a_condition = ":" not in match[0] and _CONDITION.search(lowered, start, match.start())
        if not (is_a_bound or is_a_condition or _SCALER.search(line.lower())):
            return with_short_paths(" ".join(line.split()))
    return None
