"""Finds the known faults that a version of cuDNN has, and those that a layer meets."""

from collections.abc import Iterator

from cudnndiag.core.faults.known_fault import Effect, KnownFault, all_faults
from cudnndiag.core.results.evidence import Attempt, Case, Environment, Suspect
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.subjects import Subject
from cudnndiag.ops.fault_findings import finding_of
from cudnndiag.ops.registry import operation_of

_NOT_RUN = Attempt(None, "skipped")  # stands for a layer of which a log shows only the plan


def faults_of_version(version: str, sm: int | None) -> list[KnownFault]:
    """Those of this version on this architecture, or on any if it is not known. The gravest come first."""
    faults = [fault for fault in all_faults() if fault.versions and fault.affects(version, sm)]
    return sorted(faults, key=_gravity)


def _gravity(fault: KnownFault) -> tuple[bool, int, bool, bool]:
    """Of two with one effect, a user is likelier to meet the one with a known condition, and the one of this GPU."""
    return not fault.withdrawn, list(Effect).index(fault.effect), not fault.when, not fault.gpus


def faults_of(environment: Environment) -> list[KnownFault]:
    """Those that set this installation apart.

    One that every current cuDNN has on every GPU is told only where a layer meets it.
    """
    faults = faults_of_version(environment.cudnn_version, environment.sm) if environment.cudnn_version else []
    return [fault for fault in faults if fault.gpus or any(span.last or span.cured for span in fault.versions)]


def _exposed_to(fault: KnownFault, case: Case) -> list[Attempt]:
    attempts = [attempt for attempt in case.attempts if not attempt.step]
    if fault.in_planning:
        return [] if case.having("ok", "wrong") else attempts or [_NOT_RUN]
    if fault.withdrawn and not attempts:
        return [_NOT_RUN]
    return [attempt for attempt in attempts if attempt.outcome != "refused"]


def _met(case: Case, version: str, sm: int | None) -> Iterator[tuple[KnownFault, list[Attempt]]]:
    # As it was logged, it has what no flag gives, such as the bias's type or the rest of a fused graph.
    subjects = {each.kind: each for each in (case.conv, case.as_logged) if each}
    for subject in subjects.values():
        yield from _met_by(subject, case, version, sm)


def _met_by(subject: Subject, case: Case, version: str, sm: int | None) -> Iterator[tuple[KnownFault, list[Attempt]]]:
    rules = operation_of(subject).rules
    possible = [fault for fault in all_faults() if fault.operation == subject.kind and fault.affects(version, sm)]
    traits = rules.traits(subject) if possible else None
    if traits is None:
        return
    for fault in possible:
        exposed = _exposed_to(fault, case) if fault.is_met_by(traits) else []
        if concerned := [each for each in exposed if fault.is_of_engine(rules.engine_of(subject, each), each.knobs)]:
            yield fault, concerned


def suspects(case: Case, environment: Environment) -> list[Suspect]:
    if environment.cudnn_version is None:
        return []
    return [
        Suspect(attempt, fault.needs_odd_values)
        for fault, concerned in _met(case, environment.cudnn_version, environment.sm)
        if not fault.is_advisory
        for attempt in concerned
    ]


def matches(case: Case, environment: Environment) -> Iterator[Finding]:
    if environment.cudnn_version is None:
        return
    for fault, concerned in _met(case, environment.cudnn_version, environment.sm):
        finding = finding_of(fault, environment.cudnn_version, environment.sm, "warning")
        if fault.is_advisory:
            finding.severity = "note"
        elif fault.withdrawn or fault.in_planning:  # no comparison of values answers these
            finding.in_doubt = True
        elif all(attempt.verified for attempt in concerned):
            finding.severity = "note"
            finding.details.append("The values were right in this run.")
        elif not any(attempt.check or attempt.outcome == "crashed" for attempt in concerned):
            noun = operation_of(case.conv).wording.noun
            finding.until_replayed = f"Only a check of its values on a GPU shows whether this {noun} is affected."
            finding.details.append(finding.until_replayed)
            # A prediction is of a layer, and a log of an execution, whose inputs may have been the odd ones.
            finding.in_doubt = not fault.needs_odd_values or any(attempt.logged for attempt in concerned)
        yield finding
