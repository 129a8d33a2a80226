"""Julia: a CUDNNError, and the sizes in the types of its stack frames. Julia's tuples run width first."""

import re
from collections.abc import Iterator

from cudnndiag.logs.numbers import numbers
from cudnndiag.logs.observed import Described, Observed
from cudnndiag.logs.pastes.common import first_status, pattern, report_failure
from cudnndiag.logs.reader import Span
from cudnndiag.ops.conv.conv import Fragment
from cudnndiag.ops.conv.pastes.hints import pass_near

_ERROR = re.compile(r"CUDNNError[:(][^\n]{0,200}")
_TUPLE = r"\(([-\d,\s]{1,80})\)"
# The later form, DenseConvDims{2, 2, 2, 4, 2}, holds only the tuples' lengths, and does not match.
_DIMS = pattern(
    rf"DenseConvDims\{{\d, ?{_TUPLE}, ?(-?\d{{1,9}}), ?(-?\d{{1,9}}), ?(?:\d{{1,9}}, ?)?{_TUPLE}, ?{_TUPLE}, ?{_TUPLE}"
)
_CALL = re.compile(r"\[\d+\] (cudnn[A-Z]\w{1,80})")
_LONGEST_TRACE = 8000


def read(text: str, observed: Observed) -> Iterator[Span]:
    errors = list(_ERROR.finditer(text))
    for error, following in zip(errors, [*errors[1:], None], strict=False):
        stack = text[error.start() : min(error.end() + _LONGEST_TRACE, following.start() if following else len(text))]
        call = _CALL.search(stack)
        fragment = Fragment(pass_=pass_near(call[1]) if call else None)
        if dims := _DIMS.search(stack):
            kernel, stride, pads, dilation = ((numbers(dims[position]) or ())[::-1] for position in (1, 4, 5, 6))
            fragment = Fragment(
                w=(int(dims[3]), int(dims[2]), *kernel),
                pad=pads[1::2],
                post_pad=pads[::2],
                stride=stride,
                dilation=dilation,
                pass_=fragment.pass_,
            )
        status, name = first_status(error[0]), call and call[1]
        report_failure(observed, Described(fragment), status, stack[:1500], call=name, api="legacy", span=error.span())
        yield error.span()
