"""Finds the messages that data/messages.toml lists."""

import re
from collections.abc import Iterator
from functools import cache

from cudnndiag.core.resources import table
from cudnndiag.logs.observed import Observed
from cudnndiag.logs.pastes.common import pattern
from cudnndiag.logs.reader import Span


@cache
def _patterns() -> dict[str, re.Pattern[str]]:
    return {name: pattern(entry["pattern"]) for name, entry in table("messages").items() if "pattern" in entry}


def read(text: str, observed: Observed) -> Iterator[Span]:
    for name, known in _patterns().items():
        for match in known.finditer(text):
            values = {field: " ".join(value.split()) for field, value in match.groupdict().items() if value}
            observed.state(name, match.span(), **values)
            yield match.span()
