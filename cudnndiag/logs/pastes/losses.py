"""A loss that a program printed as NaN or infinite."""

import re

from cudnndiag.logs.observed import Observed

_LOSS = re.compile(
    r"loss(?:es)?(?:[_/.-](?!scal|weight|thres|limit|max|min|best|clip|cap)\w{1,30}){0,3}"
    r"(?: ?[(\[][\w ]{1,12}[)\]])?[\"']?(?: {0,8}[:=|] {0,12}| {1,12}(?:is |was |became )?)"
    r"(?:(?:tf\.)?tensor\(|array\(|np\.float\d\d\()?[\[\"']{0,3}"
    r"[-+]?(?:nan|inf|infinity|infinite)(?![\w/-]|\.\w| ?[:=?])"
)
_STATED = re.compile(r"returned nan values|(?<!no )\bnan loss (?:detected|encountered|during|at )")
# A record or a bound starts out infinite, and a condition reports nothing.
_NO_RESULT = re.compile(
    r"(?<![a-z])(?:best|min|minimum|max|maximum|lowest|prev|previous|target|if|when|whether|unless)"
    r"(?:[ _/.-][a-z]{1,12}){0,2}[ _/.-]?$"
)
_SCALER = re.compile(r"overflow[^\n]{0,60}skipping|skipping[^\n]{0,60}loss scal")
_REACH = 100


def read(text: str, observed: Observed) -> None:
    if observed.nan_loss:
        return
    lowered = text.lower()
    shown = text if len(text) == len(lowered) else lowered
    for match in (*_LOSS.finditer(lowered), *_STATED.finditer(lowered)):
        earliest = max(match.start() - _REACH, 0)
        start = lowered.rfind("\n", earliest, match.start()) + 1 or earliest
        line = shown[start : match.end() + _REACH].partition("\n")[0]
        if not _NO_RESULT.search(lowered, start, match.start()) and not _SCALER.search(line.lower()):
            observed.nan_loss = " ".join(line.split())
            return
