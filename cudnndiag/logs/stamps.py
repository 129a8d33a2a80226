"""Strips a known prefix from a block in which one writer wrote every line, as in the timestamps of a CI log.

The cost of a match is mostly in starting it, so one match takes many lines. Each line can match in one way only,
since a match that fails would otherwise try every combination of them.
"""

import re
from functools import lru_cache

_LINES_A_MATCH = (32, 1)
_PART = re.compile(r"([0-9][0-9:.]{0,39})(?=([a-zA-Z])|)|.")
_UP_TO_THE_HOUR = re.compile(r"[^:]{0,40}[0-9]:(?=[0-9]{2}:)")


def shape_of(token: str) -> str:
    """A pattern for a column that changes from line to line: the same text with other numbers."""
    # Fixed text is matched fastest, and a block in which the hour changes can take the general way.
    fixed = hour[0] if (hour := _UP_TO_THE_HOUR.match(token)) else ""
    return re.escape(fixed) + _PART.sub(_shape_of_part, token[len(fixed) :])


def _shape_of_part(part: re.Match[str]) -> str:
    if not part[1]:
        return re.escape(part[0])
    # A letter ends the number for certain, and some writers drop the zeros before it.
    return "[0-9:.]{1,40}" if part[2] else f"[0-9:.]{{{len(part[1])}}}"


@lru_cache(maxsize=16)
def _patterns(prefix: str) -> list[re.Pattern[str]]:
    return [re.compile(rf"{prefix}(.*\n)" * lines) for lines in _LINES_A_MATCH]


def without_prefix(text: str, prefix: str) -> str | None:
    """None unless every line starts with that pattern, which must have no group."""
    lines: list[str] = []
    position = 0
    for pattern in _patterns(prefix):
        while match := pattern.match(text, position):
            lines += match.groups()
            position = match.end()
    return "".join(lines) if position == len(text) else None
