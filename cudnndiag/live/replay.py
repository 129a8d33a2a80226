"""Runs the operations of a log again, and adds what that shows to their cases and findings."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from cudnndiag.core.progress import Progress
from cudnndiag.core.results.diagnosis import Diagnosis, OfLayers, ReplayTally, Shortfall
from cudnndiag.core.results.evidence import FAULTS, Attempt, Case, Replay, Verdict
from cudnndiag.core.results.finding import Finding, errors_in, merged, ranked
from cudnndiag.core.results.verdict import verdict_of, worst
from cudnndiag.core.subjects import LayerPass, Problem
from cudnndiag.core.words import plural, shorten
from cudnndiag.live.examine import diagnosis_in
from cudnndiag.live.prover import Prover
from cudnndiag.live.session import Session
from cudnndiag.live.workers.connection import StoppedError
from cudnndiag.ops.registry import has_reference, operation_of
from cudnndiag.rules.attempts.diagnose import findings_of
from cudnndiag.rules.offers import add_ways_out, is_clear

MOST_ENGINES = 64  # of one operation; each set of knobs counts as one
_MOST_WITHOUT_TUNING = 3  # a framework plans one layer anew for another alignment or setting
BUDGET_SECONDS = 10.0  # for the operations that did not fail, where nobody asked for their replay
_GRACE_SECONDS = 2.0  # for the one that is running when the budget ends


class Depth(Enum):
    USED_ENGINES = auto()  # what `run` does unasked, where a healthy operation that cannot be verified stays healthy
    LOGGED_ENGINES = auto()  # also those that autotuning only tried
    EVERY_ENGINE = auto()


class Rerun(NamedTuple):
    own: list[Case]  # with the engine that the log shows most
    others: list[Case]
    remark: str  # on the other engines


def ran_in_log(logged: Case) -> bool:
    return logged.verdict == "ok" or bool(logged.suspects)


def rerun(session: Session, logged: Case, depth: Depth) -> Rerun:
    problems = logged.to_replay
    own = [_run(session, problem, logged, depth) for problem in problems]
    engines = used_engines(logged) if depth is Depth.USED_ENGINES else logged_engines(logged)
    others, remark = run_logged_engines(session, engines if session.on_gpu and ran_in_log(logged) else [], problems)
    return Rerun(own, others + (every_engine(session, problems) if depth is Depth.EVERY_ENGINE else []), remark)


def _run(session: Session, problem: Problem, logged: Case, depth: Depth) -> Case:
    failed = not ran_in_log(logged)
    if not failed:
        problem = problem.with_own_workspace()  # what was enough there need not be here
    # A report of differing results does not say which engine was wrong.
    every = (
        any(attempt.outcome in FAULTS and attempt.id is None for attempt in logged.attempts) and problem.pinned is None
    )
    case = session.run(problem, every, traced=failed)
    if failed:
        any_engine_will_do = all(attempt.outcome != "refused" for attempt in logged.attempts[:1])
    else:
        any_engine_will_do = depth is not Depth.USED_ENGINES
    unavailable = not case.working and not case.having(*FAULTS) and is_clear(problem, session.environment)
    unasked = next((attempt.reason for attempt in case.having("skipped") if attempt.by == "rules"), None)
    if problem.pinned is not None and any_engine_will_do and unavailable and session.on_gpu and not unasked:
        case = session.run(problem.unpinned(), traced=failed)
        case.replay_remark = "the logged engine is not offered here"
    remarks = [case.replay_remark]
    if not isinstance(problem, LayerPass) and not case.working:
        remarks.append(unasked)
    if case.executions and (assumed := operation_of(problem).wording.assumptions(problem)):
        remarks.append(f"assuming {assumed}")
    case.replay_remark = "; ".join(filter(None, remarks)) or None
    accept_mere_running(case, problem)
    return case


def _outcome(logged: Case, live: list[Case], on_gpu: bool) -> Replay:
    verdict = worst(case.verdict for case in live)
    if not on_gpu:
        predictions: dict[Verdict, Replay] = {"ok": Replay.PREDICTED_TO_RUN, "failed": Replay.PREDICTED_TO_FAIL}
        return predictions.get(verdict, Replay.NOT_PREDICTED)
    faulty = any(case.having(*FAULTS) for case in live)
    if ran_in_log(logged):
        if verdict != "ok":
            return Replay.FAILS if faulty else Replay.UNVERIFIED
        checked = all(any(attempt.verified for attempt in case.working) for case in live)
        return Replay.VERIFIED if checked else Replay.RAN
    if verdict == "failed":
        # A call that returned SUCCESS on faulty arguments has left its fault to a later one.
        alike = faulty == bool(logged.having(*FAULTS)) or (faulty and not logged.having("refused"))
        return Replay.REPRODUCED if alike else Replay.FAILS_DIFFERENTLY
    return Replay.NOT_REPRODUCED if verdict == "ok" else Replay.UNVERIFIED


def judge(diagnosis: Diagnosis, logged: Case, again: Rerun, session: Session, prover: Prover, depth: Depth) -> None:
    live, was_healthy = again.own + again.others, ran_in_log(logged)
    if depth is Depth.USED_ENGINES and _fails_only_on_odd_values(logged, live):
        logged.replayed = Replay.FAILS_ON_ODD_VALUES
        return
    outcome = _outcome(logged, again.own, session.on_gpu)
    remarks = [next(filter(None, (case.replay_remark for case in again.own)), None)]
    if outcome not in (Replay.REPRODUCED, Replay.FAILS) and any(case.having(*FAULTS) for case in again.others):
        outcome = Replay.FAILS if was_healthy else Replay.FAILS_DIFFERENTLY
        remarks.append("the fault is in another engine than the one that the log shows most")
    elif was_healthy and session.on_gpu:
        outcome = _outcome(logged, live, session.on_gpu)
    logged.replayed = outcome
    logged.replay_remark = "; ".join(filter(None, (*remarks, again.remark))) or None
    logged.attempts += [attempt for case in live for attempt in case.attempts]
    if logged.suspects:
        _clear_suspects(logged, diagnosis.environment.sm in (None, session.environment.sm))
    own = [finding for finding in errors_in(diagnosis.findings) if finding.concerns(logged)]
    fails_here = any(case.verdict == "failed" for case in live)
    found: list[Finding] = []
    if outcome is not Replay.UNVERIFIED and fails_here and (session.on_gpu or not was_healthy):
        found = _without_repeats(errors_in(merged(findings_of(live, session.environment))))
        prover.prove(found)
        logged.verdict, logged.suspects = "failed", []
    elif was_healthy and depth is not Depth.USED_ENGINES and any(case.verdict != "ok" for case in live):
        logged.verdict = "undetermined"
    for finding in found:
        finding.cases = [logged]
        add_ways_out(finding)  # of the operation that a whole graph is known as
        finding.details.append(f"Replay: {logged.replay}.")
    for finding in own:
        same = next((each for each in found if each.code == finding.code or finding.category == "undetermined"), None)
        if same and outcome is not Replay.FAILS_DIFFERENTLY:
            _supersede(diagnosis, finding, same, logged)
        elif (line := f"Replay: {outcome.value}.") not in finding.details:
            finding.details.append(line)
    diagnosis.findings += found


def _without_repeats(findings: list[Finding]) -> list[Finding]:
    """--all runs the logged engine once more, and its finding may then differ in the details alone."""
    first: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first.setdefault((finding.code, finding.message), finding)
    return list(first.values())


def _fails_only_on_odd_values(logged: Case, live: list[Case]) -> bool:
    """Our inputs are chosen to bring such a fault out, and nothing shows that the program's are like them."""
    faults = [attempt for case in live for attempt in case.having(*FAULTS)]
    only_nan = all(each.check and each.check.nan == each.check.bad and not each.check.strays for each in faults)
    return bool(faults and logged.suspects) and only_nan and all(each.needs_odd_values for each in logged.suspects)


def _clear_suspects(logged: Case, on_the_same_architecture: bool) -> None:
    """Right values from another engine, version or architecture say nothing of the logged one."""
    right = [attempt for attempt in logged.attempts if attempt.verified and on_the_same_architecture]
    logged.suspects = [
        suspect
        for suspect in logged.suspects
        if not any(
            suspect.attempt.id in (None, each.id) and suspect.attempt.cudnn_version in (None, each.cudnn_version)
            for each in right
        )
    ]
    if not logged.suspects:
        logged.verdict = "ok"


def _supersede(diagnosis: Diagnosis, logged: Finding, live: Finding, case: Case) -> None:
    """The live finding has fixes that were tried; the logged one has the user's own evidence."""
    live.count, live.where, live.step, live.growth = logged.count, logged.where, logged.step, logged.growth
    if any(attempt.logged and attempt.check for attempt in case.attempts):  # compared on the program's own tensors
        live.message, live.details = logged.message, list(dict.fromkeys(logged.details + live.details))
    if logged.status:
        live.status, live.call, live.reason = logged.status, logged.call, logged.reason or live.reason
    live.trace = logged.trace or live.trace
    logged.cases = [each for each in logged.cases if each is not case]
    if not logged.cases:
        diagnosis.findings[:] = [finding for finding in diagnosis.findings if finding is not logged]


def logged_engines(logged: Case) -> list[Attempt]:
    """The most used first."""
    return [each for each in logged.having("ok") if each.logged and each.id is not None]


def used_engines(logged: Case) -> list[Attempt]:
    """Without those that autotuning only tried, unless they are known to be faulty."""
    engines = logged_engines(logged)
    return engines if len(engines) <= _MOST_WITHOUT_TUNING else [suspect.attempt for suspect in logged.suspects]


def run_logged_engines(session: Session, engines: list[Attempt], problems: list[Problem]) -> tuple[list[Case], str]:
    """Those that ran here, and a remark on those that did not. A refusal by one of them is no news."""
    pinned = (problem.through(each.api, each.id, each.knobs) for each in engines if each.api for problem in problems)
    ways = [way for way in dict.fromkeys(pinned) if way not in problems]
    tried = [session.run(way.with_own_workspace()) for way in ways[: MOST_ENGINES - 1]]
    ran = _those_that_ran(tried, problems[0])
    remarks = []
    if len(ran) < len(tried):
        remarks.append(f"{plural(len(tried) - len(ran), 'other logged engine')} did not run here")
    if len(ways) > len(tried):
        remarks.append(f"only the {MOST_ENGINES} most used engines and sets of knobs were replayed")
    return ran, "; ".join(remarks)


def every_engine(session: Session, problems: list[Problem]) -> list[Case]:
    tried = [session.run(problem.unpinned().with_own_workspace(), every=True) for problem in problems]
    return _those_that_ran(tried, problems[0])


def accept_mere_running(case: Case, problem: Problem) -> None:
    """Where an operation has no reference, running is all that a replay can show of it."""
    if case.working and not case.having(*FAULTS) and not has_reference(problem):
        case.verdict = "ok"


def _those_that_ran(cases: list[Case], problem: Problem) -> list[Case]:
    for case in cases:
        accept_mere_running(case, problem)
    return [case for case in cases if case.working or case.having(*FAULTS)]


def replayable(diagnosis: Diagnosis) -> list[Case]:
    """Failures first, then the matches of known faults, and last what was only planned."""
    cases = [case for case in diagnosis.cases if case.to_replay]
    return sorted(cases, key=lambda case: (ran_in_log(case), not case.suspects, case.executions == 0))


def failing(diagnosis: Diagnosis) -> list[Case]:
    return [case for case in replayable(diagnosis) if not ran_in_log(case)]


def verifiable(diagnosis: Diagnosis) -> list[Case]:
    """Those that ran without an error, and whose values a replay can check."""
    executed = (case for case in replayable(diagnosis) if ran_in_log(case) and case.executions)
    return [case for case in executed if has_reference(case.to_replay[0])]


def replay(diagnosis: Diagnosis, chosen: list[Case], session: Session, progress: Progress, depth: Depth) -> None:
    if not chosen:
        diagnosis.notices.append("No operation is described in full, so there is nothing to replay.")
        return
    began_in_doubt = verdict_of(diagnosis) == "undetermined"
    live: list[Case] = []
    try:
        if not session.failure:
            live.extend(_replayed(diagnosis, chosen, session, progress, depth))
    except KeyboardInterrupt:
        diagnosis.interrupted = True
        session.worker.stop()
        if not session.started:
            diagnosis.notices.append("Nothing was replayed.")
            return
    here = diagnosis_in(session, OfLayers(), live, [])
    diagnosis.other_environments, diagnosis.notices = [here.environment], diagnosis.notices + here.notices
    diagnosis.findings = merged(diagnosis.findings + here.findings)
    if session.failure:
        diagnosis.notices.append("Nothing could be replayed, since cuDNN does not start on this machine.")
        return
    diagnosis.evidence = here.evidence
    if not session.on_gpu and not here.basis.target_named:
        diagnosis.basis.incomplete = True
    _answer_known_faults(diagnosis)
    replayed = set(map(id, chosen))
    others = [case for case in diagnosis.cases if case.executions and id(case) not in replayed]
    outcomes = Counter(_tallied(case, depth, diagnosis.interrupted) for case in chosen)
    left_unchecked = others if verdict_of(diagnosis) == "ok" else []
    diagnosis.replay = ReplayTally(chosen, outcomes, left_unchecked, began_in_doubt, BUDGET_SECONDS)


def _replayed(
    diagnosis: Diagnosis, chosen: list[Case], session: Session, progress: Progress, depth: Depth
) -> Iterator[Case]:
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
        judge(diagnosis, case, again, session, prover, depth)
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


def _answer_known_faults(diagnosis: Diagnosis) -> None:
    for finding in diagnosis.findings:
        replays = dict.fromkeys(case.replay for case in finding.cases if case.replay)
        if finding.until_replayed and replays:
            finding.details.append(f"Replay: {'; '.join(replays)}.")
            finding.settle_doubt()
            if not finding.until_replayed and all(case.verdict == "ok" for case in finding.cases):
                finding.severity = "note"
    diagnosis.findings = ranked(diagnosis.findings)


def _tallied(case: Case, depth: Depth, interrupted: bool) -> tuple[Replay | Shortfall, str | None]:
    if case.replayed is None:
        is_late = depth is Depth.USED_ENGINES and not interrupted
        return Shortfall.OUT_OF_TIME if is_late else Shortfall.NOT_REPLAYED, None
    if case.replayed is Replay.VERIFIED and case.suspects:
        return Shortfall.RIGHT_ONLY_ELSEWHERE, None
    if case.replayed not in (Replay.UNVERIFIED, Replay.RAN):
        return case.replayed, None
    here = [attempt for attempt in case.attempts if not attempt.logged]
    reasons = (each.unchecked or ("too little memory" if each.shortage else each.status) for each in here)
    reason = next(filter(None, reasons), None)
    return case.replayed, reason and shorten(reason, 60)
