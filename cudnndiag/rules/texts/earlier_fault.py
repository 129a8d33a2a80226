"""A kernel that faults ruins its CUDA context. cuDNN is often the next to touch it, and then gets the blame."""

from cudnndiag.core.cudnn.status import is_kind
from cudnndiag.core.results.evidence import PYTORCH_ENGINE_SEARCH
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.results.where import Where
from cudnndiag.core.words import plural
from cudnndiag.logs.observed import Failure, KernelFault, Observed
from cudnndiag.rules.fixes.next_steps import RUN_A_PROGRAM

# What cuDNN returns when the context no longer works.
_OF_A_RUINED_CONTEXT = (
    "EXECUTION_FAILED", "INTERNAL_ERROR", "MAPPING_ERROR", "NOT_INITIALIZED", "BAD_PARAM_STREAM_MISMATCH",
    "ALLOC_FAILED",
)  # fmt: skip
_MEANINGS = {
    "n_classes": "A label is negative, or is not below the number of classes.",
    "srcIndex <": "An index is out of range, as with a token that is not in an embedding's vocabulary.",
    "index out of bounds": "An index is out of range for the tensor that it selects from.",
    "input_val >=": "A value that must be a probability is not between 0 and 1, or is NaN.",
}


def _follows(failure: Failure) -> bool:
    attempt = failure.attempt
    return is_kind(attempt.status, *_OF_A_RUINED_CONTEXT) or attempt.call == PYTORCH_ENGINE_SEARCH


def take_earlier_fault(observed: Observed) -> Finding | None:
    """Where another kernel is seen to fault: its finding. The failures that only follow from it leave `observed`."""
    fault = observed.kernel_fault
    if fault is None and any(
        "device-side assert" in (each.attempt.reason or "") for each in observed.failures.values()
    ):
        fault = KernelFault()
    if fault is None:
        return None
    following = [observed.failures.pop(key) for key, failure in list(observed.failures.items()) if _follows(failure)]
    observed.cuda_errors.clear()
    kernel = f"the kernel {fault.kernel}" if fault.kernel else "a kernel of the program"
    what = f"made {fault.access}" if fault.access else "failed an assertion"
    finding = Finding("earlier-fault", f"{kernel} {what}, and cuDNN is not at fault")
    if fault.condition:
        finding.details.append(
            f"The assertion is `{fault.condition}`" + (f", at {fault.place}." if fault.place else ".")
        )
        finding.details += [meaning for sign, meaning in _MEANINGS.items() if sign in fault.condition][:1]
    if following:
        calls = plural(sum(failure.count for failure in following), "error")
        finding.details.append(f"After that no work can run on the GPU, which explains the {calls} from cuDNN.")
        finding.citing(following[0].attempt)
        # The line that met the ruined context is not the one that ruined it.
        finding.where = [Where(rank=place.rank) for each in following for place in each.where if place.rank is not None]
    summary = "run it again so that the error is raised on the line that starts this kernel"
    finding.fixes = [Fix(summary, f"CUDA_LAUNCH_BLOCKING=1 {RUN_A_PROGRAM}", is_next_step=True)]
    return finding
