"""Strips a known prefix from a block that holds nothing but one writer's records, as the timestamps of a CI log.

The cost of a match is mostly in starting it, so one match takes many lines. Each line can match in one way only,
since a match that fails would otherwise try every combination of them.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

_LINES_A_MATCH = (32, 1)
_NUMBERS = re.compile(r"[0-9](?:[0-9:./T-]{0,39}[0-9]|)")
_OF_A_RECORD = r"(i! .*\n|{blank}\n|[IWE]! CuDNN .*\n|[we]! .*\n)"


class Cell(NamedTuple):
    """One column of a line's prefix."""

    text: str
    is_name: bool = False  # any other may have other numbers on other lines


def without_prefix(text: str, cells: list[Cell], is_spaced: bool) -> str | None:
    """None unless every line has a prefix like this one, and behind it a line of a record as cuDNN writes it."""
    space = " " * is_spaced
    skipped = _pattern(cells, lambda numbers: f"(?s:.{{{len(numbers[0])}}})") + space
    exact = _pattern(cells, lambda numbers: f"[0-9:./T-]{{{len(numbers[0])}}}") + space
    # Fastest is to step over the numbers unread. Only before a blank line could they be something else.
    return _stripped(text, skipped + _OF_A_RECORD.format(blank=f"(?<={exact})")) or _stripped(
        text, _pattern(cells, _of_any_width) + r"(?: |(?=\n))" * is_spaced + _OF_A_RECORD.format(blank="")
    )


def _pattern(cells: list[Cell], of_numbers: Callable[[re.Match[str]], str]) -> str:
    parts = []
    for text, is_name in cells:
        position = 0
        for numbers in () if is_name else _NUMBERS.finditer(text):
            parts += [re.escape(text[position : numbers.start()]), of_numbers(numbers)]
            position = numbers.end()
        parts.append(re.escape(text[position:]))
    return "".join(parts)


def _of_any_width(numbers: re.Match[str]) -> str:
    # A Z ends the time for certain, and some writers drop the zeros before it.
    width = "1,41" if numbers.string.startswith("Z", numbers.end()) else len(numbers[0])
    return f"[0-9:./T-]{{{width}}}"


@lru_cache(maxsize=16)
def _compiled(line: str) -> list[re.Pattern[str]]:
    return [re.compile(line * lines) for lines in _LINES_A_MATCH]


def _stripped(text: str, line: str) -> str | None:
    lines: list[str] = []
    position = 0
    for pattern in _compiled(line):
        while match := pattern.match(text, position):
            lines += match.groups()
            position = match.end()
    return "".join(lines) if position == len(text) else None
