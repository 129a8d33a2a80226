"""CUDA's own errors, in any framework's words. They are often taken for cuDNN's."""

from cudnndiag.model.finding import Finding
from cudnndiag.parse.observed import Observed
from cudnndiag.parse.pastes.common import Span, pattern

_OUT_OF_MEMORY = pattern(
    r"(?:CUDA (?:error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating)"
    r"(?:(?:\. Tried| while trying) to allocate ([\d.]{1,15} ?\w{1,5}))?"
)
_FAULT = pattern(
    r"CUDA error: (?!out of memory)([a-zA-Z][\w\x20-]{5,80})"
    r"|(CUDA_ERROR_(?:ILLEGAL|LAUNCH|MISALIGNED|HARDWARE|ASSERT|ECC)\w{0,30})"
)


def read(text: str, observed: Observed) -> list[Span]:
    for match in _OUT_OF_MEMORY.finditer(text):
        details = [f"It tried to allocate {' '.join(match[1].split())}."] if match[1] else []
        observed.say(Finding("out-of-memory", "the program ran out of GPU memory", details))
    for match in _FAULT.finditer(text):
        details = ["CUDA reports faults late, so the kernel may be any that ran before, cuDNN's or not."]
        observed.say(Finding("undetermined", f"CUDA reported: {(match[1] or match[2]).strip()}", details))
    return []
