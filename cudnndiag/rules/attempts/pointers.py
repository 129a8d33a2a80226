"""A pointer that is less aligned than its tensor declares. Many engines do not check, and return SUCCESS."""

from collections.abc import Iterable

from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.words import commas, plural
from cudnndiag.logs.observed import Misaligned

_CODE = "misaligned-pointer"
_LATE = 'The call can return SUCCESS, and a later call then reports "misaligned address".'
_TOLERATED = "Scalars and lists of lengths are usually read one element at a time, so this is probably harmless."


def misaligned_pointer(pointer: Misaligned) -> Finding:
    true = pointer.offset & -pointer.offset
    message = (
        f"the pointer of the {pointer.dtype} tensor [{commas(pointer.shape)}] (uid {pointer.uid}) "
        f"is aligned to {plural(true, 'byte')}, but its descriptor declares {pointer.declared}"
    )
    if pointer.tolerated:
        return Finding(_CODE, message, [_TOLERATED], "note")
    copy = Fix(
        "copy that tensor, which is probably a slice of a larger one",
        cudnn_call=f"copy it to a fresh allocation, or set CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT to {true}",
        pytorch="tensor = tensor.clone()",
    )
    return Finding(_CODE, message, [_LATE], fixes=[copy])


def with_misaligned(findings: list[Finding], pointers: Iterable[Misaligned]) -> list[Finding]:
    """One operation's findings, with its logged pointers. Its own account of them stands, if that has a remedy."""
    if any(each.code == _CODE and (each.candidates or each.fixes) for each in findings):
        return findings
    found = sorted(map(misaligned_pointer, pointers), key=lambda finding: finding.rank)
    explained = [each for each in findings if each.code in (_CODE, "execution-fault")]
    if not (found and explained) or found[0].severity != "error":
        return findings + found
    found[0].cite_as(explained[0])
    return found + [each for each in findings if each not in explained]


def explains(finding: Finding, cuda_error: str) -> bool:
    """Whether that error of CUDA's is only the late report of this finding's pointer."""
    return finding.code == _CODE and finding.severity == "error" and "misaligned" in cuda_error.lower()
