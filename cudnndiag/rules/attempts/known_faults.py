"""Matches a problem against the table of faults in particular cuDNN versions."""

from collections.abc import Iterator
from typing import Any

from cudnndiag.core.cudnn.status import version_tuple
from cudnndiag.core.resources import table
from cudnndiag.core.results.evidence import Attempt, Case, Environment, Suspect
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.subjects import Problem, Subject
from cudnndiag.ops.registry import operation_of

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


def _met(subject: Subject, attempts: list[Attempt], environment: Environment) -> Iterator[tuple[Fault, list[Attempt]]]:
    used = [attempt for attempt in attempts if attempt.outcome != "refused" and not attempt.step]
    for fault in _applying(environment):
        if fault["operation"] == subject.kind:
            rules = operation_of(subject).rules
            if concerned := [attempt for attempt in used if rules.has_known_fault(subject, fault, attempt)]:
                yield fault, concerned


def suspects(case: Case, environment: Environment) -> list[Suspect]:
    met = _met(case.conv, case.attempts, environment)
    return [Suspect(each, fault.get("needs_odd_values", False)) for fault, concerned in met for each in concerned]


def matches(subject: Subject, attempts: list[Attempt], environment: Environment) -> Iterator[Finding]:
    for fault, concerned in _met(subject, attempts, environment):
        where = f" on sm{fault['sm']}" if "sm" in fault else ""
        message = f"in cuDNN {environment.cudnn_version}{where}, {fault['effect']}"
        finding = Finding("known-fault", message, [f"Source: {fault['source']}."], "warning")
        if "way_round" in fault and not isinstance(subject, Problem):  # nothing can be tried on it
            finding.fixes.append(Fix(fault["way_round"]))
        if all(attempt.verified for attempt in concerned):
            finding.severity = "note"
            finding.details.append("The values were right in this run.")
        elif not any(attempt.check or attempt.outcome == "crashed" for attempt in concerned):
            noun = operation_of(subject).wording.noun
            finding.until_replayed = f"Only a check of its values on a GPU shows whether this {noun} is affected."
            finding.details.append(finding.until_replayed)
            # A prediction is of a layer, and a log of an execution, whose inputs may have been the odd ones.
            finding.in_doubt = not fault.get("needs_odd_values") or any(attempt.logged for attempt in concerned)
        yield finding
