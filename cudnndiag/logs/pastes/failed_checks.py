"""Finds where a program or a person says that values are wrong, or that a test failed."""

import re
from collections.abc import Iterator

from cudnndiag.logs.lines.signs import has_sign_of_a_check
from cudnndiag.logs.pastes.prose import is_denied

_VALUES = r"(?:result|value|output|gradient)s?"
_FAILED = re.compile(
    rf"(?i)\b(?:(?:wrong|incorrect|garbage) {_VALUES}"
    rf"|{_VALUES}(?::| is| are| was| were| contains?| has| have) (?:wrong|incorrect|garbage|NaNs?|all zeros?)"
    rf"|{_VALUES} (?:(?:do|does|did)(?: not|n't) match|differs? from|mismatch(?:es)?)"
    r"|error (?:is )?too large|exceeds (?:the )?tolerance|wrong answer at"
    r"|mismatch at|mismatche(?:s|d elements)|(?:is|are) not close|allclose\b[^\n]{0,120}\bFalse(?![,)])"
    r"|(?:test|check|verification|validation|comparison)s? failed|(?<=\d )failed|(?-i:FAIL(?:ED)?))\b"
)
# What stands before those words in a line that only looks for them, warns of them, or counts none.
_EXCUSED_BEFORE = re.compile(
    r"(?i)^\W*(?:(?:checking|testing|verifying) (?:if|whether|for|that)|assert|if|number of)\b[^:]*$"
    r"|\b(?:may|might) (?:\w+ ){0,4}$|(?:warning|note)\b.*\b(?:can|could) (?:\w+ ){0,4}$"
    r"|(?:^\W*|[,;:] |were |found |with )(?:0|zero) $|\bnone of the $"
)
_COUNTS_NONE = re.compile(r"(?i)(?: for|[:=]) {0,9}(?:0|false|none)(?: ?[/,;(]| of | ?$| \w+[:=])")
_ONE_VALUE = re.compile(r"(?i)(?:result|value|output|gradient)$")  # so that a zero after it is that value
_REACH = 300


def positions_in(text: str) -> Iterator[int]:
    for match in _FAILED.finditer(text) if has_sign_of_a_check(text) else ():
        start, end = match.span()
        before = text[max(start - _REACH, 0) : start].rpartition("\n")[2]
        after = text[end : end + _REACH].partition("\n")[0]
        counts_none = _COUNTS_NONE.match(after) and not _ONE_VALUE.search(match[0])
        if not (counts_none or _EXCUSED_BEFORE.search(before) or is_denied(text, start)):
            yield start
