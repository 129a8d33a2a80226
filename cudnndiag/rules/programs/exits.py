"""A program that exits with 0 has survived the errors that it printed, unless one of its processes died of them."""

import re
from collections.abc import Set
from typing import NamedTuple

from cudnndiag.core.cudnn.status import is_kind
from cudnndiag.core.results.finding import Finding
from cudnndiag.logs.observed import Observed
from cudnndiag.logs.stream import Stream
from cudnndiag.rules.texts.statements import finding_of

# A framework that cannot load or start cuDNN finishes too, on the CPU.
_NOT_STARTED = (
    "SUBLIBRARY", "VERSION_MISMATCH", "NOT_INITIALIZED", "RUNTIME_PREREQUISITE", "NOT_SUPPORTED_RUNTIME_PREREQUISITE",
    "NOT_SUPPORTED_SUBLIBRARY",
)  # fmt: skip


class Processes(NamedTuple):
    own: str  # the command's, whose exit code is the only one that is known
    logging: Set[str]  # those that wrote a log of cuDNN
    behind_a_pipe: bool  # the command has a pipe, which gives only its last program's exit code
    last_line: str  # of the output


def add_unseen_deaths(observed: Observed, processes: Processes) -> None:
    """A script that sends a program's output to a file, and then goes on, shows nothing of how that program ended."""
    hooked = observed.hooked
    for process in sorted(processes.logging - {processes.own} - hooked.finished):
        if process in hooked.died:
            if not observed.has_traceback:
                stream = Stream(observed, "an exception")
                stream.feed(f"Traceback (most recent call last):\n{hooked.died[process]}\n")
                stream.finish()
        # A Python that starts others also ends them abruptly, as a pool does.
        elif process in hooked.parents and hooked.parents[process] not in hooked.parents:
            observed.lose(
                f"Process {process} used cuDNN and did not come to its end: it may have crashed or been killed."
            )


def _may_have_died(observed: Observed, processes: Processes) -> bool:
    if observed.has_traceback:
        return processes.own not in observed.hooked.finished or bool(processes.logging - {processes.own})
    return processes.behind_a_pipe and bool(re.search(r"(?i)cudnn|cuda|engine", processes.last_line))


def _survivable(finding: Finding) -> bool:
    return finding.severity == "error" and not finding.call and finding.category != "env"


def forgive_messages(observed: Observed, processes: Processes) -> list[Finding]:
    """Wrong values, a faulted kernel, a cuDNN that did not start, and cuDNN's own log still count."""
    if observed.hooked.died or observed.has_uncaught_exception:
        return []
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
    if not printed:
        return []
    details = list(dict.fromkeys(printed))[:5]
    if _may_have_died(observed, processes):
        message = "the program printed an error, and its exit code of 0 may be only that of a shell or a launcher"
        return [Finding("survived-error", message, details, "warning", in_doubt=True)]
    return [Finding("survived-error", "the program printed an error, and then finished", details, "warning")]
