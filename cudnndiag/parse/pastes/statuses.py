"""Any other line with a failing status: ONNX Runtime, Caffe, Paddle, Darknet, OpenCV, or a program's own check."""

import re
from collections.abc import Iterator

from cudnndiag.model.conv import Fragment
from cudnndiag.model.reasons import frames
from cudnndiag.parse.assemble import Described
from cudnndiag.parse.observed import ALGORITHM_SEARCH, Observed
from cudnndiag.parse.pastes.common import Span, around, pass_near, pattern, report_failure, statuses_in

_CALL = re.compile(r"\b(cudnn(?!Status|GetError|Exception|Finalize\b)[A-Z]\w{3,80}) ?\(")
_CALL_BELOW = re.compile(r"^[^\n]*\nin [^\n]{1,200}: '(cudnn[A-Z]\w{3,80}) ?\(")  # as TensorFlow and XLA print it
_NO_ALGORITHM = pattern(
    r"cuDNN (?:has|is)n't found \w{1,20} algo for convolution|No valid algorithm found, probably bad params"
    r"|(?:Failed|Unable) to find (?:any|a valid|a suitable|an?) (?:[\w-]{1,20} ){0,3}convolution algorithm[^\n]{0,200}"
)
_REACH = 400  # of one message, within which a repeated status is the same failure


def read(text: str, observed: Observed) -> Iterator[Span]:
    for match in _NO_ALGORITHM.finditer(text):
        described = Described(Fragment(pass_=pass_near(match[0])))
        report_failure(observed, described, None, match[0], call=ALGORITHM_SEARCH, reason=" ".join(match[0].split()))
    last: tuple[str, int] | None = None
    for status, span in statuses_in(text):
        if last is not None and last[0] == status and span[0] - last[1] < _REACH:
            continue
        last = status, span[1]
        # What stands before the status is a logger's, and may name the host.
        excerpt = around(text, span, 0, 1000).partition("\n")[0]
        line = around(text, (span[0], span[0]), 1000, 0).rpartition("\n")[2] + excerpt
        before, after = around(text, span, 600, 0), around(text, span, 0, 600)
        call, frame = _CALL.search(line) or _CALL_BELOW.search(after), next(iter(frames(line)), None)
        backward = re.search(r"\bbackward\b", before)
        pass_ = pass_near(line) or pass_near(after) or (None if backward else pass_near(before))
        described = Described(Fragment(pass_=pass_))
        report_failure(observed, described, status, excerpt, call=call and call[1], reason=frame and frame.reason)
        yield span
