"""Runs one operation of a log again, and adds what that shows to its case and its findings."""

from enum import Enum, auto
from typing import NamedTuple

from cudnndiag.core.results.evidence import FAULTS, Case, Standing, Verdict
from cudnndiag.core.results.finding import Finding, merged
from cudnndiag.core.results.report import Report, worst
from cudnndiag.core.subjects import Problem
from cudnndiag.live.prover import Prover
from cudnndiag.live.replay.logged_engines import (
    accept_mere_running,
    every_engine,
    logged_engines,
    run_logged_engines,
    used_engines,
)
from cudnndiag.live.session import Session
from cudnndiag.ops.registry import runnable
from cudnndiag.rules.attempts.diagnose import findings_of
from cudnndiag.rules.fixes.candidates import is_clear


class Depth(Enum):
    USED_ENGINES = auto()  # what `run` does unasked, where a healthy operation that cannot be verified stays healthy
    LOGGED_ENGINES = auto()  # also those that autotuning only tried
    EVERY_ENGINE = auto()


class Rerun(NamedTuple):
    own: list[Case]  # with the engine that the log shows most
    others: list[Case]
    remark: str  # on the other engines


def problems_of(logged: Case) -> list[Problem]:
    return [logged.as_logged] if logged.as_logged else logged.passes


def ran_in_log(logged: Case) -> bool:
    return logged.verdict == "ok" or bool(logged.suspects)


def rerun(session: Session, logged: Case, depth: Depth) -> Rerun:
    problems = problems_of(logged)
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
    operation = runnable(problem)
    assumed = operation.assumptions(problem) if case.executions else ""
    unknown = unasked if not operation.checks_values and not case.working else None
    case.replay_remark = (
        "; ".join(filter(None, (case.replay_remark, unknown, assumed and f"assuming {assumed}"))) or None
    )
    accept_mere_running(case, problem)
    return case


def _standing(logged: Case, live: list[Case], on_gpu: bool) -> Standing:
    verdict = worst(case.verdict for case in live)
    if not on_gpu:
        predictions: dict[Verdict, Standing] = {"ok": "predicted to run here", "failed": "predicted to fail here"}
        return predictions.get(verdict, "not predicted")
    faulty = any(case.having(*FAULTS) for case in live)
    if ran_in_log(logged):
        if verdict != "ok":
            return "fails here" if faulty else "could not be verified here"
        checked = all(any(attempt.verified for attempt in case.working) for case in live)
        return "verified" if checked else "ran here, values not checked"
    if verdict == "failed":
        # A call that returned SUCCESS on faulty arguments has left its fault to a later one.
        alike = faulty == bool(logged.having(*FAULTS)) or (faulty and not logged.having("refused"))
        return "reproduced" if alike else "fails here in another way"
    return "not reproduced here" if verdict == "ok" else "could not be verified here"


def judge(report: Report, logged: Case, again: Rerun, session: Session, prover: Prover, depth: Depth) -> None:
    live, was_healthy = again.own + again.others, ran_in_log(logged)
    if depth is Depth.USED_ENGINES and _fails_only_on_odd_values(logged, live):
        logged.standing = "fails here on extreme inputs"
        return
    standing, remark = _standing(logged, again.own, session.on_gpu), again.remark
    if standing not in ("reproduced", "fails here") and any(case.having(*FAULTS) for case in again.others):
        standing = "fails here" if was_healthy else "fails here in another way"
        remark = "; ".join(
            filter(None, ("the fault is in another engine than the one that the log shows most", remark))
        )
    elif was_healthy and session.on_gpu:
        standing = _standing(logged, live, session.on_gpu)
    logged.standing = standing
    remarks = next(filter(None, (case.replay_remark for case in again.own)), None), remark
    logged.replay_remark = "; ".join(filter(None, remarks)) or None
    logged.attempts += [attempt for case in live for attempt in case.attempts]
    if logged.suspects:
        _clear_suspects(logged, report.environment.sm in (None, session.environment.sm))
    own = [finding for finding in report.findings if finding.concerns(logged) and finding.severity == "error"]
    fails_here = any(case.verdict == "failed" for case in live)
    found: list[Finding] = []
    if standing != "could not be verified here" and fails_here and (session.on_gpu or not was_healthy):
        found = [each for each in merged(findings_of(live, session.environment)) if each.severity == "error"]
        # --all runs the logged engine once more, and its finding may then differ in the details alone.
        found = list({(each.code, each.message): each for each in reversed(found)}.values())[::-1]
        prover.prove(found)
        logged.verdict, logged.suspects = "failed", []
    elif was_healthy and depth is not Depth.USED_ENGINES and any(case.verdict != "ok" for case in live):
        logged.verdict = "undetermined"
    for finding in found:
        finding.cases = [logged]
        finding.details.append(f"Replay: {logged.replay}.")
    for finding in own:
        same = next((each for each in found if each.code == finding.code or finding.category == "undetermined"), None)
        if same and standing != "fails here in another way":
            _supersede(report, finding, same, logged)
        elif (line := f"Replay: {standing}.") not in finding.details:
            finding.details.append(line)
    report.findings += found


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


def _supersede(report: Report, logged: Finding, live: Finding, case: Case) -> None:
    """The live finding has fixes that were tried; the logged one has the user's own evidence."""
    live.count, live.where = logged.count, logged.where
    if any(attempt.logged and attempt.check for attempt in case.attempts):  # compared on the program's own tensors
        live.message, live.details = logged.message, list(dict.fromkeys(logged.details + live.details))
    if logged.status:
        live.status, live.call, live.reason = logged.status, logged.call, logged.reason or live.reason
    live.trace = logged.trace or live.trace
    logged.cases = [each for each in logged.cases if each is not case]
    if not logged.cases:
        report.findings[:] = [finding for finding in report.findings if finding is not logged]
