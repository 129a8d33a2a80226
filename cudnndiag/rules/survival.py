"""A program that exits with 0 has survived the errors that it printed."""

from cudnndiag.core.finding import Finding
from cudnndiag.core.status import is_kind
from cudnndiag.logs.observed import Observed
from cudnndiag.rules.messages import finding_of

# A framework that cannot load or start cuDNN finishes too, on the CPU.
_NOT_STARTED = (
    "SUBLIBRARY", "VERSION_MISMATCH", "NOT_INITIALIZED", "RUNTIME_PREREQUISITE", "NOT_SUPPORTED_RUNTIME_PREREQUISITE",
    "NOT_SUPPORTED_SUBLIBRARY",
)  # fmt: skip


def _survivable(finding: Finding) -> bool:
    return finding.severity == "error" and not finding.call and finding.category != "env"


def forgive_messages(observed: Observed) -> list[Finding]:
    """Wrong values, a faulted kernel, a cuDNN that did not start, and cuDNN's own log still count."""
    printed = []
    for statement in list(observed.statements):
        if _survivable(finding := finding_of(statement)):
            printed.append(finding.message)
            del observed.statements[statement]
    printed += [f"CUDA reported: {words}" for words in observed.cuda_errors]
    observed.cuda_errors.clear()
    for key, failure in list(observed.failures.items()):
        attempt = failure.attempt
        if failure.from_message and attempt.outcome != "wrong" and not is_kind(attempt.status, *_NOT_STARTED):
            printed.append(attempt.status or attempt.trace.partition("\n")[0][:200])
            del observed.failures[key]
    details = list(dict.fromkeys(printed))[:5]
    return [Finding("survived-error", "the program printed an error, and then finished", details, "warning")] * bool(
        printed
    )
