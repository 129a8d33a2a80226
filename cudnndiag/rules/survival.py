"""A program that exits with 0 has survived the errors that it printed."""

from cudnndiag.model.finding import Finding
from cudnndiag.model.status import is_kind
from cudnndiag.parse.observed import Observed
from cudnndiag.rules.messages import finding_of

# A framework that cannot load or start cuDNN finishes too, on the CPU.
_NOT_STARTED = (
    "SUBLIBRARY", "VERSION_MISMATCH", "NOT_INITIALIZED", "RUNTIME_PREREQUISITE", "NOT_SUPPORTED_RUNTIME_PREREQUISITE",
    "NOT_SUPPORTED_SUBLIBRARY",
)  # fmt: skip


def _survivable(finding: Finding) -> bool:
    return finding.severity == "error" and not finding.call and finding.category != "env"


def forgive_messages(observed: Observed) -> None:
    """Wrong values, a faulted kernel, a cuDNN that did not start, and cuDNN's own log still count."""
    printed = [finding.message for finding in observed.findings.values() if _survivable(finding)]
    observed.findings = {key: each for key, each in observed.findings.items() if not _survivable(each)}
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
    if printed:
        message = "the program printed an error, and then finished"
        observed.say(Finding("survived-error", message, list(dict.fromkeys(printed))[:5], "warning"))
