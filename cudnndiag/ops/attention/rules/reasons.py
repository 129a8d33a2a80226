"""What a failure of an attention means where its sizes do not explain it, or are not known."""

from cudnndiag.core.cudnn.reasons import tells
from cudnndiag.core.results.evidence import Attempt, Environment
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.words import shorten
from cudnndiag.ops.attention.rules import frontend
from cudnndiag.ops.attention.stated import CHOICE_OF_KERNEL, stated_in
from cudnndiag.rules.attempts import refusals

_OF_A_REFUSAL = (
    "Usual causes: NVRTC is missing, or is of another CUDA version; a GPU before Ampere (sm80); a head size or a mask "
    "that this cuDNN does not take."
)
_OF_AN_EXECUTION = (
    "Usual causes: a batch over 65,535 in the backward pass; a mask that is a slice, and so misaligned; a full GPU; "
    "an earlier kernel that ruined the CUDA context."
)
_OF_A_CHOICE = "The program limits the kernels that PyTorch may use, so it could not fall back on another."
_WIDER_CHOICE = Fix(
    "let PyTorch use its other attention kernels",
    pytorch="remove sdpa_kernel(...), or add SDPBackend.EFFICIENT_ATTENTION and SDPBackend.MATH to its list",
)


def stated_cause(attempt: Attempt) -> Finding | None:
    stated = stated_in(attempt.reason or "")
    if stated is None:
        return None
    finding = Finding(stated.code, stated.message, fixes=[Fix(stated.fix)] if stated.fix else [])
    if attempt.call != CHOICE_OF_KERNEL and finding.category == "undetermined":
        finding.details.append(_OF_AN_EXECUTION if stated.code == "execution-fault" else _OF_A_REFUSAL)
    return finding


def without_sizes(attempt: Attempt, environment: Environment) -> list[Finding]:
    if attempt.outcome == "wrong":
        return []
    finding = stated_cause(attempt) or refusals.from_reason(attempt.reason) or _unexplained(attempt)
    if finding.category == "undetermined":
        finding = next(frontend.old_gpu(environment), finding)
    if attempt.call == CHOICE_OF_KERNEL:
        finding.details.append(_OF_A_CHOICE)
        finding.fixes.append(_WIDER_CHOICE)
    return [finding]


def _unexplained(attempt: Attempt) -> Finding:
    causes = [_OF_AN_EXECUTION if attempt.outcome == "crashed" else _OF_A_REFUSAL]
    if not tells(attempt.reason):
        return Finding("undetermined", "cuDNN's attention (SDPA) failed, and no reason is given", causes)
    reason = shorten(str(attempt.reason), 200)
    if attempt.call == CHOICE_OF_KERNEL:
        return Finding("undetermined", f"PyTorch did not give an attention to cuDNN: {reason}")
    return Finding("undetermined", f"cuDNN's attention (SDPA) failed: {reason}", causes)
