"""Error text of frameworks, one module a format.

A reader takes the text, tells `observed` what it finds, and returns the spans that it has dealt with. Later readers
do not see those, so that a status is reported once, by the reader that knows the most about it.
"""

import re

from cudnndiag.parse.loader import loader_failure
from cudnndiag.parse.observed import Observed
from cudnndiag.parse.pastes import (
    alarms,
    cuda,
    frontend,
    julia,
    known,
    loaded,
    pytorch,
    statuses,
    tensorflow,
    versions,
    xla,
)
from cudnndiag.parse.signs import has_cudnn_sign, has_sign

_READERS = (versions, loaded, known, pytorch, xla, frontend, tensorflow, julia, statuses, cuda)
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
        if finding := loader_failure(re.sub(r"\s+", " ", text)):
            self._observed.say(finding)
        for reader in _READERS:
            pieces, position = [], 0
            for start, end in sorted(reader.read(text, self._observed)):
                pieces.append(text[position : max(start, position)])
                position = max(end, position)
            text = "\n".join([*pieces, text[position:]])
