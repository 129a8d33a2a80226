"""Matches a problem against the table of faults in particular cuDNN versions."""

from collections.abc import Iterator
from typing import Any

from cudnndiag.core.evidence import Attempt, Environment
from cudnndiag.core.finding import Finding
from cudnndiag.core.registry import runnable
from cudnndiag.core.resources import table
from cudnndiag.core.status import version_tuple
from cudnndiag.core.subjects import Problem

Fault = dict[str, Any]


def _applying(environment: Environment) -> Iterator[Fault]:
    """Those of this version, on this architecture or an unknown one."""
    if environment.cudnn_version is None:
        return
    for fault in table("known_faults")["fault"]:
        first, *last = map(version_tuple, fault["versions"])
        version = version_tuple(environment.cudnn_version)
        on_this_gpu = environment.sm is None or fault.get("sm", environment.sm) == environment.sm
        if first <= version and all(version <= end for end in last) and on_this_gpu:
            yield fault


def faults_of(environment: Environment) -> Iterator[Fault]:
    """Those that set this installation apart. One that every current cuDNN has is told only where a layer meets it."""
    for fault in _applying(environment):
        if len(fault["versions"]) > 1 or ("sm" in fault and environment.sm):
            yield fault


def matches(problem: Problem, attempts: list[Attempt], environment: Environment) -> Iterator[Finding]:
    used = [attempt for attempt in attempts if attempt.outcome != "refused" and not attempt.step]
    operation = runnable(problem)
    for fault in _applying(environment):
        if fault["operation"] != problem.kind:
            continue
        concerned = [attempt for attempt in used if operation.has_known_fault(problem, fault, attempt)]
        if not concerned:
            continue
        right_here = all(attempt.verified for attempt in concerned)
        details = [f"Source: {fault['source']}."]
        pending = None
        if right_here:
            details.append("The values were right in this run.")
        elif not any(attempt.check or attempt.outcome == "crashed" for attempt in concerned):
            details.append(pending := f"Only running it on a GPU shows whether this {operation.noun} is affected.")
        where = f" on sm{fault['sm']}" if "sm" in fault else ""
        message = f"in cuDNN {environment.cudnn_version}{where}, {fault['effect']}"
        yield Finding(
            "known-fault", message, details, severity="note" if right_here else "warning", until_replayed=pending
        )
