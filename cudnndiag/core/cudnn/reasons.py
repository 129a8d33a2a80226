"""Picks the reason that tells the most out of a cuDNN traceback."""

import re
from collections import Counter
from typing import NamedTuple

from cudnndiag.core.cudnn.status import SUCCESS
from cudnndiag.core.words import shorten

_FRAME = re.compile(r"(CUDNN_STATUS_\w+); Reason: ?([^\n]*)(?:\n(?:[iwe]!)?[ \t]*(at: [^\n]*))?")
_WRAPPER = re.compile(
    r"true|status|\w*[sS]tatus\w* ?(?:[!=]?=.*)?|.*finalize(?:_internal)?\(\)|.*[gG]etStatus\(\)|ptr->isSupported\(\)"
    r"|\(CUDNN_STATUS_NOT_INITIALIZED == status\).*"
)
_ENGINE = re.compile(r'\{"engineId"')
_LONGEST = 400


class Frame(NamedTuple):
    status: str
    reason: str


def frames(text: str) -> list[Frame]:
    """Innermost first."""
    return [
        Frame(status, shorten(" ".join(f"{reason} {at}".split()), _LONGEST))
        for status, reason, at in _FRAME.findall(text)
    ]


def tells(reason: str | None) -> bool:
    """Many frames only pass an inner one's status on."""
    return bool(reason) and not _WRAPPER.fullmatch(reason or "")


def unloaded_library(traceback: list[Frame]) -> str | None:
    return next((frame.reason for frame in traceback if frame.reason.startswith("Unable to load")), None)


def innermost(traceback: list[Frame]) -> Frame | None:
    failures = [frame for frame in traceback if frame.status != SUCCESS]
    if unloaded := next((frame for frame in failures if "SUBLIBRARY" in frame.status), None):
        # The file's name is only in an earlier remark.
        return unloaded._replace(reason=unloaded_library(traceback) or unloaded.reason)
    # A missing heuristics library is logged as an error, and cuDNN goes on without it.
    failures = [frame for frame in failures if "getHeurFunc" not in frame.reason]
    return next((frame for frame in failures if tells(frame.reason)), next(iter(failures), None))


def commonest(text: str) -> Frame | None:
    """For a search in which every engine refused: the reason that most of them gave."""
    causes = [cause for stack in _ENGINE.split(text) if (cause := innermost(frames(stack)))]
    # Without a driver the runtime-compiled engines refuse everything, which says nothing of the convolution.
    telling = [cause for cause in causes if tells(cause.reason) and "libcuda" not in cause.reason]
    return next((cause for cause, _ in Counter(telling).most_common(1)), None)
