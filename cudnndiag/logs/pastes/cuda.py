"""CUDA's own errors, in any framework's words. They are often taken for cuDNN's."""

import re

from cudnndiag.logs.input.limits import MOST_FAILURES
from cudnndiag.logs.observed import KernelFault, Observed, add_places
from cudnndiag.logs.pastes.common import pattern
from cudnndiag.logs.reader import Span

_FAULT = pattern(
    r"CUDA error: (?!out of memory)([a-zA-Z][\w\x20-]{5,80})"
    r"|(CUDA_ERROR_(?:ILLEGAL|LAUNCH|MISALIGNED|HARDWARE|ASSERT|ECC)\w{0,30})"
)
_ASSERTION = pattern(r"block: \[[\d,]{5,40}\], thread: \[[\d,]{5,40}\] Assertion [`']?([\s\S]{1,400}?)[`']? failed")
_PLACE = re.compile(r"([\w.-]{1,100}:\d{1,7}): ")
_ASSERTED = pattern(r"device-side assert triggered|CUDA_ERROR_ASSERT|cudaErrorAssert")
# As compute-sanitizer prints it.
_BAD_ACCESS = pattern(
    r"Invalid __\w{1,10}__ (read|write) of size \d{1,3}(?: bytes)? =* ?at (?:0x\w+ in )?([^\n]{1,300})"
)
_OF_CUDNN = re.compile(r"(?i)cudnn|xmma|cutlass|\bsm\d+_|conv|winograd|fft|nchw|nhwc|[dw]grad|fprop|gemm|bn_|rnn|sdpa")
_LONGEST_SIGNATURE = 2000


def read(text: str, observed: Observed) -> list[Span]:
    for match in _FAULT.finditer(text):
        if len(observed.cuda_errors) < MOST_FAILURES:
            words = (match[1] or match[2]).strip()
            observed.cuda_errors[words] += 1
            add_places(observed.places.setdefault(words, []), observed.places_of(match.span()))
    if observed.kernel_fault in (None, KernelFault()):
        observed.kernel_fault = _kernel_fault(text) or observed.kernel_fault
    return []


def _kernel_fault(text: str) -> KernelFault | None:
    if match := _ASSERTION.search(text):
        line = text[max(0, match.start() - _LONGEST_SIGNATURE) : match.start()].rpartition("\n")[2]
        place = _PLACE.search(line)
        kernel = _kernel_name(line[place.end() :] if place else line)
        return KernelFault(kernel, " ".join(match[1].split()), place and place[1])
    if (match := _BAD_ACCESS.search(text)) and not _OF_CUDNN.search(match[2]):
        return KernelFault(_kernel_name(match[2]), access=f"an invalid memory {match[1]}")
    # cuDNN's kernels hold no assertions.
    return KernelFault() if _ASSERTED.search(text) else None


def _kernel_name(signature: str) -> str | None:
    """From a bare name, or a whole C++ signature. A lambda's `operator()` names nothing."""
    words = re.findall(r"[A-Za-z_]\w{0,200}", re.split(r"[(<+]", signature.replace("<unnamed>", ""))[0])
    return words[-1] if words and words[-1] not in ("operator", "lambda") else None
