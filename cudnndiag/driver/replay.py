"""Runs the operations of a log again, here, and adds what that shows to the log's report."""

from collections import Counter

from cudnndiag.core.evidence import FAULTS, Case, Standing, Verdict, counted
from cudnndiag.core.finding import Finding, merged
from cudnndiag.core.registry import runnable
from cudnndiag.core.report import Progress, Report, worst
from cudnndiag.core.subjects import Problem
from cudnndiag.core.verdict import conclude
from cudnndiag.driver.engines import other_engines
from cudnndiag.driver.examine import report_on
from cudnndiag.driver.prover import Prover
from cudnndiag.driver.session import Session
from cudnndiag.rules.candidates import is_clear
from cudnndiag.rules.diagnose import findings_of


def _problems(logged: Case) -> list[Problem]:
    return [logged.as_logged] if logged.as_logged else logged.passes


def _run(session: Session, problem: Problem, logged: Case) -> Case:
    failed = logged.verdict != "ok"
    if not failed:
        problem = problem.with_own_workspace()  # what was enough there need not be here
    # A report of differing results does not say which engine was wrong.
    every = (
        any(attempt.outcome in FAULTS and attempt.id is None for attempt in logged.attempts) and problem.pinned is None
    )
    case = session.run(problem, every, traced=failed)
    was_accepted = not any(attempt.outcome == "refused" for attempt in logged.attempts[:1]) or not failed
    unavailable = not case.working and not case.having(*FAULTS) and is_clear(problem, session.environment)
    unasked = next((attempt.reason for attempt in case.having("skipped") if attempt.by == "rules"), None)
    if problem.pinned is not None and was_accepted and unavailable and session.on_gpu and not unasked:
        case = session.run(problem.unpinned(), traced=failed)
        case.replay_remark = "the logged engine is not offered here"
    operation = runnable(problem)
    assumed = operation.assumptions(problem) if case.executions else ""
    unknown = unasked if not operation.checks_values and not case.working else None
    case.replay_remark = (
        "; ".join(filter(None, (case.replay_remark, unknown, assumed and f"assuming {assumed}"))) or None
    )
    if case.working and not case.having(*FAULTS) and not operation.checks_values:
        case.verdict = "ok"  # running is all that a replay can show of it
    return case


def _standing(logged: Case, live: list[Case], on_gpu: bool) -> Standing:
    verdict = worst(case.verdict for case in live)
    if not on_gpu:
        predictions: dict[Verdict, Standing] = {"ok": "predicted to run here", "failed": "predicted to fail here"}
        return predictions.get(verdict, "not predicted")
    faulty = any(case.having(*FAULTS) for case in live)
    if logged.verdict == "ok":
        if verdict != "ok":
            return "fails here" if faulty else "could not be verified here"
        checked = all(any(attempt.verified for attempt in case.working) for case in live)
        return "verified" if checked else "ran here, values not checked"
    if verdict == "failed":
        # A call that returned SUCCESS on faulty arguments has left its fault to a later one.
        alike = faulty == bool(logged.having(*FAULTS)) or (faulty and not logged.having("refused"))
        return "reproduced" if alike else "fails here in another way"
    return "not reproduced here" if verdict == "ok" else "could not be verified here"


def replayable(report: Report, only_failing: bool) -> list[Case]:
    return [case for case in report.cases if _problems(case) and (case.verdict != "ok" or not only_failing)]


def replay(
    report: Report, session: Session, progress: Progress, only_failing: bool = False, every: bool = False
) -> None:
    """`every` also runs each engine that autotuning could pick, whether or not the log shows it."""
    chosen = sorted(replayable(report, only_failing), key=lambda case: (case.verdict == "ok", case.executions == 0))
    if not chosen:
        report.notices.append("No operation is described in full, so there is nothing to replay.")
        return
    live: list[Case] = []
    try:
        prover = Prover(session)
        for done, case in enumerate([] if session.failure else chosen):
            progress("replaying", done, len(chosen))
            live += _replay_one(report, case, session, prover, every)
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
    conclude(report)
    tally = Counter(case.standing or "not replayed" for case in chosen)
    results = ", ".join(f"{count:,} {standing}" for standing, count in tally.items())
    errors = [finding.message for finding in report.findings if finding.severity == "error"]
    report.summary = "; ".join([*errors[:1], f"of {counted(chosen)} replayed: {results}"])


def _replay_one(report: Report, logged: Case, session: Session, prover: Prover, every: bool) -> list[Case]:
    live = [_run(session, problem, logged) for problem in _problems(logged)]
    standing = _standing(logged, live, session.on_gpu)
    others, remark = other_engines(session, logged, _problems(logged), every)
    if standing not in ("reproduced", "fails here") and any(case.having(*FAULTS) for case in others):
        standing = "fails here" if logged.verdict == "ok" else "fails here in another way"
        remark = "; ".join(
            filter(None, ("the fault is in another engine than the one that the log shows most", remark))
        )
    elif logged.verdict == "ok" and session.on_gpu:
        standing = _standing(logged, live + others, session.on_gpu)
    logged.standing = standing
    remarks = next(filter(None, (case.replay_remark for case in live)), None), remark
    logged.replay_remark = "; ".join(filter(None, remarks)) or None
    live += others
    logged.attempts += [attempt for case in live for attempt in case.attempts]
    own = [finding for finding in report.findings if finding.concerns(logged) and finding.severity == "error"]
    fails_here = any(case.verdict == "failed" for case in live)
    found: list[Finding] = []
    if standing != "could not be verified here" and fails_here and (session.on_gpu or logged.verdict != "ok"):
        found = [each for each in merged(findings_of(live, session.environment)) if each.severity == "error"]
        # --all runs the logged engine once more, and its finding may then differ in the details alone.
        found = list({(each.code, each.message): each for each in reversed(found)}.values())[::-1]
        prover.prove(found)
        logged.verdict = "failed"
    elif logged.verdict == "ok" and any(case.verdict != "ok" for case in live):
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
    for finding in report.findings:
        if finding.until_replayed and len(finding.cases) == 1 and finding.concerns(logged) and session.on_gpu:
            finding.details[finding.details.index(finding.until_replayed)] = f"Replay: {standing}."
            finding.until_replayed = None
    return live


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
