"""Runs the operations of a log again, here: chooses which, keeps to the time, and says what was verified."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from cudnndiag.core.results.evidence import Case, counted
from cudnndiag.core.results.finding import merged
from cudnndiag.core.results.report import Progress, Report
from cudnndiag.core.results.verdict import conclude
from cudnndiag.core.words import shorten
from cudnndiag.live.examine import report_on
from cudnndiag.live.prover import Prover
from cudnndiag.live.replay.one_case import Depth, judge, problems_of, ran_in_log, rerun
from cudnndiag.live.session import Session
from cudnndiag.live.workers.connection import StoppedError
from cudnndiag.ops.registry import runnable

BUDGET_SECONDS = 10.0  # for the operations that did not fail, where nobody asked for their replay
_GRACE_SECONDS = 2.0  # for the one that is running when the budget ends


def replayable(report: Report) -> list[Case]:
    """Failures first, then the matches of known faults, and last what was only planned."""
    cases = [case for case in report.cases if problems_of(case)]
    return sorted(cases, key=lambda case: (ran_in_log(case), not case.suspects, case.executions == 0))


def failing(report: Report) -> list[Case]:
    return [case for case in replayable(report) if not ran_in_log(case)]


def verifiable(report: Report) -> list[Case]:
    """Those that ran without an error, and whose values a replay can check."""
    executed = (case for case in replayable(report) if ran_in_log(case) and case.executions)
    return [case for case in executed if runnable(problems_of(case)[0]).checks_values]


def replay(report: Report, chosen: list[Case], session: Session, progress: Progress, depth: Depth) -> None:
    if not chosen:
        report.notices.append("No operation is described in full, so there is nothing to replay.")
        return
    doubt = report.summary if report.verdict == "undetermined" else None
    live: list[Case] = []
    try:
        if not session.failure:
            live.extend(_replayed(report, chosen, session, progress, depth))
    except KeyboardInterrupt:
        report.interrupted = True
        session.worker.stop()
        if not session.started:
            report.notices.append("Nothing was replayed.")
            conclude(report)
            return
    here = report_on(session, live, [])
    report.other_environments, report.notices = [here.environment], report.notices + here.notices
    report.findings = merged(report.findings + here.findings)
    if session.failure:
        report.notices.append("Nothing could be replayed, since cuDNN does not start on this machine.")
        conclude(report)
        return
    report.evidence = here.evidence
    if not session.on_gpu and not here.basis.target_named:
        report.basis.gaps.append("There is no GPU to replay on.")
    _answer_known_faults(report)
    conclude(report)
    report.basis.replayed = _tally(chosen, depth, report.interrupted)
    replayed = set(map(id, chosen))
    others = [case for case in report.cases if case.executions and id(case) not in replayed]
    unchecked = f"values not checked in {counted(others)}" if others and report.verdict == "ok" else None
    report.summary = "; ".join(filter(None, (_cause(report, doubt), report.basis.replayed, unchecked)))


def _replayed(report: Report, chosen: list[Case], session: Session, progress: Progress, depth: Depth) -> Iterator[Case]:
    prover, seconds_left = Prover(session), BUDGET_SECONDS
    for done, case in enumerate(chosen):
        progress("replaying", done, len(chosen))
        if depth is Depth.USED_ENGINES and ran_in_log(case):
            if seconds_left <= 0:
                return
            started = time.monotonic()
            try:
                with _stopped_after(session, seconds_left + _GRACE_SECONDS):
                    again = rerun(session, case, depth)
            except StoppedError:
                return
            seconds_left -= time.monotonic() - started
        else:
            again = rerun(session, case, depth)
        judge(report, case, again, session, prover, depth)
        yield from again.own + again.others


@contextmanager
def _stopped_after(session: Session, seconds: float) -> Iterator[None]:
    """A shorter timeout would call a large operation a hang."""
    stopped = threading.Event()

    def stop() -> None:
        stopped.set()
        session.worker.stop()

    timer = threading.Timer(seconds, stop)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
    if stopped.is_set():  # just as it finished, and no fix could now be tried
        raise StoppedError


def _answer_known_faults(report: Report) -> None:
    for finding in report.findings:
        replays = dict.fromkeys(case.replay for case in finding.cases if case.replay)
        if finding.until_replayed and replays:
            finding.details.append(f"Replay: {'; '.join(replays)}.")
            finding.settle_doubt()
            if not finding.until_replayed and all(case.verdict == "ok" for case in finding.cases):
                finding.severity = "note"
    report.findings.sort(key=lambda finding: finding.rank)


def _cause(report: Report, earlier_doubt: str | None) -> str | None:
    errors = [finding.message for finding in report.findings if finding.severity == "error"]
    answered = [each.message for each in report.findings if each.code == "known-fault" and not each.bars_ok]
    if errors or report.verdict == "ok":
        return next(iter(errors), None)
    if earlier_doubt and earlier_doubt not in answered:
        return earlier_doubt
    return next((finding.message for finding in report.findings if finding.bars_ok), None)


def _tally(chosen: list[Case], depth: Depth, interrupted: bool) -> str:
    counts = Counter(_outcome(case, depth, interrupted) for case in chosen)
    return f"of {counted(chosen)} replayed: " + ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())


def _outcome(case: Case, depth: Depth, interrupted: bool) -> str:
    if case.standing is None:
        is_late = depth is Depth.USED_ENGINES and not interrupted
        return f"not reached in {BUDGET_SECONDS:g} s (--replay has no limit)" if is_late else "not replayed"
    if case.standing == "verified" and case.suspects:
        return "right only with another engine, version or GPU than the logged one"
    if case.standing not in ("could not be verified here", "ran here, values not checked"):
        return case.standing
    here = [attempt for attempt in case.attempts if not attempt.logged]
    reasons = (each.unchecked or ("too little memory" if each.shortage else each.status) for each in here)
    reason = next(filter(None, reasons), None)
    return f"{case.standing} ({shorten(reason, 60)})" if reason else case.standing
