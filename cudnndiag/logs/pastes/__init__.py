"""Error text of frameworks. The formats here are about no particular operation; each operation brings its own."""

import re

from cudnndiag.logs.loader import loader_statement
from cudnndiag.logs.observed import Observed
from cudnndiag.logs.pastes import alarms, cuda, known, loaded, statuses, versions
from cudnndiag.logs.reader import readers
from cudnndiag.logs.signs import has_cudnn_sign, has_sign

_BATCH = 1 << 19
_QUIET = 1 << 13  # this much text without a sign ends a message


class PasteReader:
    """Holds text only while a message may be going on, since a program's output can run to gigabytes."""

    def __init__(self, observed: Observed) -> None:
        self._observed = observed
        self._held = ""

    def read(self, text: str) -> None:
        self._held += text
        if len(self._held) < _BATCH:
            return
        cut = self._held.rfind("\n", 0, len(self._held) - _QUIET) + 1
        if has_cudnn_sign(self._held[cut - _QUIET :]) and len(self._held) < 8 * _BATCH:
            return
        batch, self._held = self._held[:cut], self._held[cut:]
        self._parse(batch)

    def finish(self) -> None:
        self._parse(self._held)
        self._held = ""

    def _parse(self, text: str) -> None:
        if not has_sign(text):
            return
        alarms.read(text, self._observed)
        if not has_cudnn_sign(text):
            return
        if statement := loader_statement(re.sub(r"\s+", " ", text)):
            self._observed.state(statement.name, **dict(statement.values))
        of_operations = [read for reader in reversed(readers()) for read in reader.formats]
        for read in (versions.read, loaded.read, known.read, *of_operations, statuses.read, cuda.read):
            pieces, position = [], 0
            for start, end in sorted(read(text, self._observed)):
                pieces.append(text[position : max(start, position)])
                position = max(end, position)
            text = "\n".join([*pieces, text[position:]])
