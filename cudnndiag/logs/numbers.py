"""Numbers as texts give them."""

import math
import re

from cudnndiag.core.tensor import Shape

_NUMBER = re.compile(r"-?\d+")
_MOST_AXES = 8


def numbers(text: object) -> Shape | None:
    """None also for numbers that no call could have been given."""
    words = _NUMBER.findall(str(text or "")[:400])
    if not 0 < len(words) <= _MOST_AXES or max(map(len, words)) > 18:
        return None
    return tuple(map(int, words))


def enum_name(value: str | None) -> str:
    return (value or "").partition(" (")[0]


def number_in(value: str | None) -> int | None:
    """A plain number, or that of an enum."""
    found = numbers((value or "").rpartition("(")[2])
    return found[0] if found else None


def real_in(value: str | None) -> float | None:
    try:
        number = float(value or "")
    except ValueError:
        return None
    return number if math.isfinite(number) and abs(number) < 3.4e38 else None
