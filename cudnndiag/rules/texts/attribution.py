"""Ties each logged failure and message to its operation, and tells which ones the program overcame."""

from dataclasses import replace

from cudnndiag.core.cudnn.status import is_kind
from cudnndiag.core.results.evidence import ENGINE_SEARCH
from cudnndiag.core.subjects import Problem, Subject, Unknown
from cudnndiag.logs.observed import Entry, Execution, Failure, Observed, add_places, identity
from cudnndiag.ops.registry import operation_of
from cudnndiag.rules.attempts import refusals
from cudnndiag.rules.attempts.causes import stage_of
from cudnndiag.rules.fixes.candidates import is_clear


def failures_by_subject(observed: Observed) -> dict[Subject, list[Failure]]:
    failures = list(observed.failures.values())
    logged = [failure for failure in failures if not failure.from_message]
    by_subject: dict[Subject, list[Failure]] = {}
    for failure in failures:
        subject = failure.described.subject
        if failure.from_message and not subject.has_sizes:
            adopted = _adopted(failure, logged, observed)
            if adopted is None:
                continue
            failure = adopted
        elif subject.has_sizes and not isinstance(subject, Problem) and failure.searching:
            failure = _owner_of(failure, observed)
        by_subject.setdefault(identity(failure.described.subject), []).append(failure)
    return by_subject


def _owner_of(failure: Failure, observed: Observed) -> Failure:
    """A descriptor that one API refused may belong to a problem that the other ran."""
    part = failure.described.subject
    owner = operation_of(part).owner(part, (entry.described.subject for entry in observed.entries.values()))
    if owner is None:
        return failure
    described = observed.entries[identity(owner)].described
    return replace(failure, described=described._replace(subject=owner.through(str(failure.attempt.api))))


def _adopted(message: Failure, logged: list[Failure], observed: Observed) -> Failure | None:
    """Ties a program's message without sizes to what the log shows. None where the log has that failure already."""
    said = message.attempt.status
    standing = [
        failure
        for failure in logged
        if not overcome(failure, observed.entries.get(identity(failure.described.subject)), observed)
        and (said is None or said == failure.attempt.status or not failure.searching)
    ]
    subject = message.described.subject
    if standing:
        tied = max(standing, key=lambda each: (_is_named(each.described.subject, subject), each.moment))
        tied.from_message = True
        # Where several operations failed alike, the message does not say which of them is at its place.
        alike = [each for each in standing if each.attempt.status == said] or standing
        if len({identity(each.described.subject) for each in alike}) == 1:
            add_places(alike[-1].where, message.where)
        return None
    if observed.latest and _is_named(observed.latest.subject, subject):
        return _as_latest(message, observed.latest, observed)
    if message.attempt.call == "cudnnCreate" or operation_of(subject).outline(subject) or not observed.latest:
        return message
    unconfirmed = [entry for entry in observed.entries.values() if not entry.confirmed and _may_be(entry, subject)]
    # Records can arrive late, so a problem that breaks a rule comes before the nearest one.
    broken = [entry for entry in unconfirmed if not is_clear(as_run(entry), observed.environment)]
    nearest = [entry for entry in unconfirmed if identity(entry.described.subject) == identity(observed.latest.subject)]
    if not (entry := next(iter(broken[::-1] or nearest), None)):
        return message
    if not broken:
        noun = operation_of(entry.described.subject).noun
        entry.remarks[f"It is the last {noun} in the log, which need not be the one that failed."] = None
    problem = as_run(entry)
    if last := next((each for each in reversed(entry.executions) if entry.executions[each] > 0), None):
        entry.executions[last] -= 1
    attempt = replace(message.attempt, api=problem.apis[-1], id=problem.pinned)
    return replace(message, described=entry.described._replace(subject=problem), attempt=attempt)


def _is_named(logged: Subject, said: Subject) -> bool:
    return operation_of(logged).may_be(logged, said)


def _as_latest(message: Failure, latest: Execution, observed: Observed) -> Failure:
    """Some failures log no traceback, and then the call looks like one more execution."""
    entry = observed.entries[identity(latest.subject)]
    entry.remarks["The sizes are those of the last such call in the log, which need not be the one that failed."] = None
    if entry.executions[latest] > 0:
        entry.executions[latest] -= 1
    described = entry.described._replace(subject=latest.subject)
    return replace(message, described=described, attempt=replace(message.attempt, api=latest.api))


def _may_be(entry: Entry, said: Subject) -> bool:
    logged = entry.described.subject
    same_kind = said.kind in (Unknown.kind, logged.kind)
    return isinstance(logged, Problem) and same_kind and said.pass_ in (None, logged.pass_)


def as_run(entry: Entry) -> Problem:
    """After autotuning, the way that ran most, or last, is the one that was chosen."""
    ran = +entry.executions
    problem = max(reversed(ran), key=ran.__getitem__).subject if ran else entry.described.subject
    assert isinstance(problem, Problem)
    return problem


def overcome(failure: Failure, entry: Entry | None, observed: Observed) -> bool:
    """Whether the program found another way."""
    attempt = failure.attempt
    if failure.from_message or attempt.outcome != "refused":
        return False
    subject = failure.described.subject
    if entry and (+entry.executions or (entry.accepted > 0 and failure.searching)):
        soft = subject.has_alternatives and (failure.searching or is_kind(attempt.status, "NOT_SUPPORTED"))
        return soft or entry.last_success > failure.moment
    if not failure.searching:
        return False
    went_on = observed.last_execution.get(failure.process, -1) > failure.moment
    if subject.has_sizes:
        return went_on and not subject.has_alternatives and stage_of(attempt.call) == "planning"
    if attempt.call is None:  # the record's start is cut off, and nearly all such lines are from a search
        return refusals.from_reason(attempt.reason) is None
    query = attempt.call == "cudnnBackendFinalize" or "Get" in (attempt.call or "") or "Find" in (attempt.call or "")
    return went_on or (query and attempt.call != ENGINE_SEARCH)
