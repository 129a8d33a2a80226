"""Runs the convolutions of a log again, here, and adds what that shows to the log's report."""

from collections import Counter
from dataclasses import replace

from cudnndiag.model.conv import Conv
from cudnndiag.model.evidence import FAULTS, Case, Environment
from cudnndiag.model.finding import Finding, merged
from cudnndiag.model.report import Progress, Report, worst
from cudnndiag.model.verdict import conclude
from cudnndiag.model.words import plural
from cudnndiag.probe.examine import report_on
from cudnndiag.probe.fixes import Prover
from cudnndiag.probe.session import Session
from cudnndiag.rules.diagnose import findings_of
from cudnndiag.rules.obstacles import is_clear


def _place(environment: Environment) -> str:
    version = f"cuDNN {environment.cudnn_version}" if environment.cudnn_version else "an unknown cuDNN"
    return f"{version} on {environment.gpu or (f'sm{environment.sm}' if environment.sm else 'an unknown GPU')}"


def _run(session: Session, conv: Conv, logged: Case) -> Case:
    failed = logged.verdict != "ok"
    if not failed:
        conv = conv.but(workspace=None)  # what was enough there need not be here
    # A report of differing results does not say which engine was wrong.
    every = any(attempt.outcome in FAULTS and attempt.id is None for attempt in logged.attempts) and conv.pinned is None
    case = session.run(conv, every, traced=failed)
    was_accepted = not any(attempt.outcome == "refused" for attempt in logged.attempts[:1]) or not failed
    unavailable = not case.working and not case.having(*FAULTS) and is_clear(conv, session.environment.sm)
    if conv.pinned is not None and was_accepted and unavailable and session.on_gpu:
        case = session.run(conv.unpinned(), traced=failed)
        case.replay = "the logged engine is not offered here"
    return case


def _standing(logged: Case, live: list[Case], on_gpu: bool) -> str:
    verdict = worst(case.verdict for case in live)
    if not on_gpu:
        return {"ok": "predicted to run here", "failed": "predicted to fail here"}.get(verdict, "not predicted")
    faulty = any(case.having(*FAULTS) for case in live)
    if logged.verdict == "ok":
        return "verified" if verdict == "ok" else "fails here" if faulty else "could not be verified here"
    if verdict == "failed":
        return "reproduced" if faulty == bool(logged.having(*FAULTS)) else "fails here in another way"
    return "not reproduced here" if verdict == "ok" else "could not be verified here"


def replay(report: Report, session: Session, progress: Progress, only_failing: bool = False) -> None:
    chosen = [
        (index, case)
        for index, case in enumerate(report.convolutions)
        if case.passes and (case.verdict != "ok" or not only_failing)
    ]
    chosen.sort(key=lambda pair: (pair[1].verdict == "ok", pair[1].executions == 0))
    if not chosen:
        report.notices.append("No convolution is described in full, so there is nothing to replay.")
        return
    live: list[Case] = []
    try:
        prover = Prover(session)
        for done, (index, case) in enumerate([] if session.failure else chosen):
            progress("replaying", done, len(chosen))
            live += _replay_one(report, index, case, session, prover)
    except KeyboardInterrupt:
        report.interrupted = True
        session.worker.stop()
    here = report_on(session, live, [])
    report.other_environments, report.notices = [here.environment], report.notices + here.notices
    report.findings = merged(report.findings + here.findings)
    if session.failure:
        report.notices.append("Nothing could be replayed, for a reason outside the convolutions.")
        conclude(report)
        return
    report.evidence = here.evidence
    if not session.on_gpu and not here.basis.target_named:
        report.basis.gaps.append("There is no GPU to replay on.")
    conclude(report)
    tally = Counter((case.replay or "not replayed").partition(" (")[0] for _, case in chosen)
    results = ", ".join(f"{count:,} {standing}" for standing, count in tally.items())
    errors = [finding.message for finding in report.findings if finding.severity == "error"]
    report.summary = "; ".join([*errors[:1], f"of {plural(len(chosen), 'convolution pass')} replayed: {results}"])
    report.notices.append(f"Logged with {_place(report.environment)}; replayed with {_place(here.environment)}.")


def _replay_one(report: Report, index: int, logged: Case, session: Session, prover: Prover) -> list[Case]:
    live = [_run(session, conv, logged) for conv in logged.passes]
    standing = _standing(logged, live, session.on_gpu)
    remark = next(filter(None, (case.replay for case in live)), None)
    logged.replay = standing + (f" ({remark})" if remark else "")
    logged.attempts += [attempt for case in live for attempt in case.attempts]
    own = [finding for finding in report.findings if index in finding.convolutions and finding.severity == "error"]
    places = f"logged with {_place(report.environment)}, replayed with {_place(session.environment)}"
    fails_here = any(case.verdict == "failed" for case in live)
    found: list[Finding] = []
    if standing != "could not be verified here" and fails_here and (session.on_gpu or logged.verdict != "ok"):
        found = [each for each in merged(findings_of(live, session.environment)) if each.severity == "error"]
        prover.prove(found, live)
        logged.verdict = "failed"
    elif logged.verdict == "ok" and any(case.verdict != "ok" for case in live):
        logged.verdict = "undetermined"
    for finding in found:
        finding.convolutions = [index]
        finding.details.append(f"{standing.capitalize()}: {places}.")
    for finding in own:
        same = next((each for each in found if each.code == finding.code or finding.category == "undetermined"), None)
        if same and standing != "fails here in another way":
            _supersede(report, finding, same, index)
        elif (line := f"{standing.capitalize()}: {places}.") not in finding.details:
            finding.details.append(line)
    report.findings += found
    for position, finding in enumerate(report.findings):
        if finding.code == "known-fault" and finding.convolutions == [index] and session.on_gpu:
            kept = [detail for detail in finding.details if not detail.startswith("Only running")]
            report.findings[position] = replace(finding, details=[*kept, f"Replay: {standing}."])
    return live


def _supersede(report: Report, logged: Finding, live: Finding, index: int) -> None:
    """The live finding has fixes that were tried; the logged one has the user's own evidence."""
    live.count = logged.count
    if logged.status:
        live.status, live.call, live.reason = logged.status, logged.call, logged.reason or live.reason
    live.trace = logged.trace or live.trace
    logged.convolutions.remove(index)
    if not logged.convolutions:
        report.findings[:] = [finding for finding in report.findings if finding is not logged]
