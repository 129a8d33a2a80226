"""Darknet, OpenCV, Paddle and others: a search for an algorithm that found none."""

from cudnndiag.core.results.evidence import ALGORITHM_SEARCH
from cudnndiag.logs.observed import Described, Observed
from cudnndiag.logs.pastes.common import pattern, report_failure
from cudnndiag.logs.reader import Span
from cudnndiag.ops.conv.conv import Fragment
from cudnndiag.ops.conv.pastes.hints import pass_near

_NO_ALGORITHM = pattern(
    r"cuDNN (?:has|is)n't found \w{1,20} algo for convolution|No valid algorithm found, probably bad params"
    r"|(?:Failed|Unable) to find (?:any|a valid|a suitable|an?) (?:[\w-]{1,20} ){0,3}convolution algorithm[^\n]{0,200}"
)


def read(text: str, observed: Observed) -> list[Span]:
    for match in _NO_ALGORITHM.finditer(text):
        described = Described(Fragment(pass_=pass_near(match[0])))
        reason = " ".join(match[0].split())
        report_failure(observed, described, None, match[0], call=ALGORITHM_SEARCH, reason=reason, span=match.span())
    return []
