"""Ties each logged failure and message to its convolution, and tells which ones the program overcame."""

from dataclasses import replace

from cudnndiag.model.conv import Conv, Fragment
from cudnndiag.model.evidence import ENGINE_SEARCH
from cudnndiag.model.status import is_kind
from cudnndiag.parse.observed import Entry, Failure, Observed, identity
from cudnndiag.rules import status
from cudnndiag.rules.obstacles import is_clear


def failures_by_subject(observed: Observed) -> dict[Conv | Fragment, list[Failure]]:
    failures = list(observed.failures.values())
    logged = [failure for failure in failures if not failure.from_message]
    by_subject: dict[Conv | Fragment, list[Failure]] = {}
    for failure in failures:
        conv = failure.described.conv
        if isinstance(conv, Fragment) and failure.from_message and conv.x is None:
            adopted = _adopted(failure, logged, observed)
            if adopted is None:
                continue
            failure = adopted
        elif isinstance(conv, Fragment) and conv.x and conv.w is None and failure.searching:
            failure = _owner_of(failure, conv, observed)
        by_subject.setdefault(identity(failure.described.conv), []).append(failure)
    return by_subject


def _owner_of(failure: Failure, tensor: Fragment, observed: Observed) -> Failure:
    """A tensor that one API refused may belong to a convolution that the other ran."""
    for entry in observed.entries.values():
        conv = entry.described.conv
        if isinstance(conv, Conv) and tensor.x in (conv.x, conv.y):
            return replace(failure, described=entry.described._replace(conv=conv.through(str(failure.attempt.api))))
    return failure


def _adopted(message: Failure, logged: list[Failure], observed: Observed) -> Failure | None:
    """Ties a program's message without sizes to what the log shows. None where the log has that failure already."""
    said = message.attempt.status
    standing = [
        failure
        for failure in logged
        if not overcome(failure, observed.entries.get(identity(failure.described.conv)), observed)
        and (said is None or said == failure.attempt.status or not failure.searching)
    ]
    if standing:
        max(standing, key=lambda failure: failure.moment).from_message = True
        return None
    pass_ = message.described.conv.pass_
    unconfirmed = [
        entry
        for entry in observed.entries.values()
        if isinstance(entry.described.conv, Conv)
        and not entry.confirmed
        and pass_ in (None, entry.described.conv.pass_)
    ]
    if message.attempt.call == "cudnnCreate" or message.described.conv.w or not observed.latest:
        return message
    # Records can arrive late, so a convolution that breaks a rule comes before the nearest one.
    sm, version = observed.environment.sm, observed.environment.cudnn_version
    broken = [entry for entry in unconfirmed if not is_clear(as_run(entry), sm, version)]
    nearest = [entry for entry in unconfirmed if identity(entry.described.conv) == identity(observed.latest.conv)]
    if not (entry := next(iter(broken[::-1] or nearest), None)):
        return message
    if not broken:
        entry.remarks["It is the last convolution in the log, which need not be the one that failed."] = None
    conv = as_run(entry)
    if way := next((way for way in reversed(entry.executions) if entry.executions[way] > 0), None):
        entry.executions[way] -= 1
    attempt = replace(message.attempt, api=conv.apis[-1], id=conv.pinned)
    return replace(message, described=entry.described._replace(conv=conv), attempt=attempt)


def as_run(entry: Entry) -> Conv:
    """After autotuning, the way that ran most, or last, is the one that was chosen."""
    ran = +entry.executions
    conv = max(reversed(ran), key=ran.__getitem__).conv if ran else entry.described.conv
    assert isinstance(conv, Conv)
    return conv


def overcome(failure: Failure, entry: Entry | None, observed: Observed) -> bool:
    """Whether the program found another way."""
    attempt = failure.attempt
    if failure.from_message or attempt.outcome != "refused":
        return False
    if entry and (+entry.executions or (entry.accepted > 0 and failure.searching)):
        soft = failure.searching or is_kind(attempt.status, "NOT_SUPPORTED")
        return soft or entry.last_success > failure.moment
    if not failure.searching or failure.described.conv.x is not None:
        return False
    went_on = observed.last_execution.get(failure.process, -1) > failure.moment
    if attempt.call is None:  # the record's start is cut off, and nearly all such lines are from a search
        return status.from_reason(attempt.reason) is None
    query = attempt.call == "cudnnBackendFinalize" or "Get" in (attempt.call or "") or "Find" in (attempt.call or "")
    return went_on or (query and attempt.call != ENGINE_SEARCH)
