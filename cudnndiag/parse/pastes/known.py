"""Finds the messages that data/messages.toml lists."""

import re
from collections.abc import Iterator
from functools import cache

from cudnndiag.model.resources import table
from cudnndiag.parse.observed import Observed
from cudnndiag.parse.pastes.common import Span, pattern


@cache
def _patterns() -> dict[str, re.Pattern[str]]:
    return {name: pattern(entry["pattern"]) for name, entry in table("messages").items()}


def read(text: str, observed: Observed) -> Iterator[Span]:
    for name, known in _patterns().items():
        for match in known.finditer(text):
            observed.state(
                name, **{field: " ".join(value.split()) for field, value in match.groupdict().items() if value}
            )
            yield match.span()
