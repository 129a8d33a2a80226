"""Error text of frameworks. The formats here are about no particular operation; each operation brings its own."""

import re
from collections.abc import Sequence
from functools import partial

from cudnndiag.logs.lines.ranks import Ranks
from cudnndiag.logs.lines.signs import has_cudnn_sign, has_sign
from cudnndiag.logs.loader import loader_statement
from cudnndiag.logs.observed import Observed, nowhere
from cudnndiag.logs.pastes import alarms, losses, system
from cudnndiag.logs.reader import PasteFormat, Reader

_BATCH = 1 << 18
_MOST_HELD = 1 << 19  # reading this much takes about a second, in which `run` cannot end
_QUIET = 1 << 13  # this much text without a sign ends a message


class PasteReader:
    """Holds text only while a message may be going on, since a program's output can run to gigabytes."""

    def __init__(self, observed: Observed, ranks: Ranks, readers: Sequence[Reader]) -> None:
        self._readers = readers
        self._observed, self._ranks = observed, ranks
        self._held = ""

    def read(self, text: str) -> None:
        self._held += text
        if len(self._held) < _BATCH:
            return
        cut = self._held.rfind("\n", 0, len(self._held) - _QUIET) + 1
        if has_cudnn_sign(self._held[cut - _QUIET :]):
            if len(self._held) < _MOST_HELD:
                return
            cut = _before_a_message(self._held, cut)
        batch, self._held = self._held[:cut], self._held[cut:]
        self._parse(batch)

    def finish(self) -> None:
        self._parse(self._held)
        self._held = ""

    def _parse(self, text: str) -> None:
        if not has_sign(text):
            return
        system.read(text, self._observed.environment)
        alarms.read(text, self._observed)
        losses.read(text, self._observed)
        if not has_cudnn_sign(text):
            return
        from cudnndiag.logs.pastes import cuda, known, loaded, memory, statuses, versions
        from cudnndiag.logs.pastes.places import Places

        if statement := loader_statement(re.sub(r"\s+", " ", text)):
            self._observed.state(statement.name, **dict(statement.values))
        of_operations = [read for reader in reversed(self._readers) for read in reader.formats()]
        any_status: PasteFormat = partial(statuses.read, readers=self._readers)
        self._observed.places_of = places = Places(text, self._ranks)
        for read in (versions.read, loaded.read, known.read, *of_operations, any_status, memory.read, cuda.read):
            places.remove(read(places.text, self._observed))
        self._observed.places_of = nowhere


def _before_a_message(text: str, cut: int) -> int:
    """Where a text that is full of signs is best cut, at or before that line."""
    starts = (text.rfind(start, cut - _BATCH // 2, cut) + 1 for start in ("\nTraceback (most", "\nRuntimeError: "))
    return next(filter(None, starts), cut)
