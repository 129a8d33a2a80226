"""The messages that data/messages.toml lists, and any other line with a failing status."""

import re
from collections.abc import Iterator, Sequence
from functools import cache

from cudnndiag.core.cudnn.status import frames
from cudnndiag.core.resources import table
from cudnndiag.logs.observed import Described, Failure, Observed, add_places
from cudnndiag.logs.pastes.common import around, pattern, report_failure, statuses_in
from cudnndiag.logs.reader import Mention, Reader, Span, subject_near

_CALL = re.compile(r"\b(cudnn(?!Status|GetError|Exception|Finalize\b)[A-Z]\w{3,80}) ?\(")
_CALL_BELOW = re.compile(r"^[^\n]*\nin [^\n]{1,200}: '(cudnn[A-Z]\w{3,80}) ?\(")  # as TensorFlow and XLA print it
_LONGEST_TRACEBACK = 4000
_REACH = 400  # of one message, within which a repeated status is the same failure


def read(text: str, observed: Observed, readers: Sequence[Reader]) -> Iterator[Span]:
    last: tuple[str, int, Failure] | None = None
    for status, span in statuses_in(text):
        if last is not None and last[0] == status and span[0] - last[1] < _REACH:
            ranks = {None, *(place.rank for place in last[2].where)}
            add_places(last[2].where, (place for place in observed.places_of(span) if place.rank not in ranks))
            continue
        # What stands before the status is a logger's, and may name the host.
        excerpt = around(text, span, 0, 1000).partition("\n")[0]
        line = around(text, (span[0], span[0]), 1000, 0).rpartition("\n")[2] + excerpt
        before, after = around(text, span, _LONGEST_TRACEBACK, 0), around(text, span, 0, 600)
        named = _CALL.search(line) or _CALL_BELOW.search(after)
        call = named[1] if named else None
        reason = next((frame.reason for frame in frames(line)), None)
        described = Described(subject_near(Mention(call, line, before, after), readers))
        failure = report_failure(observed, described, status, excerpt, call=call, reason=reason, span=span)
        last = status, span[1], failure
        yield span


@cache
def _patterns() -> dict[str, re.Pattern[str]]:
    return {name: pattern(entry["pattern"]) for name, entry in table("messages").items() if "pattern" in entry}


def read_known_messages(text: str, observed: Observed) -> Iterator[Span]:
    for name, known in _patterns().items():
        for match in known.finditer(text):
            values = {field: " ".join(value.split()) for field, value in match.groupdict().items() if value}
            observed.state(name, match.span(), **values)
            yield match.span()
