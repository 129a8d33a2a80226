"""`--speed`: times a report's cases, then looks for faster ways, in the costliest layers first."""

import time
from collections.abc import Hashable, Sequence

from cudnndiag.core.results.evidence import Case
from cudnndiag.core.results.report import Progress, Report
from cudnndiag.core.results.timing import DEFAULT_BUDGET
from cudnndiag.core.results.verdict import conclude
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import plural
from cudnndiag.live.session import Session
from cudnndiag.live.speed.measure import sharing_notices, time_problem
from cudnndiag.live.speed.search import OutOfTimeError, Search, TimedPass
from cudnndiag.ops.command_lines import layer_key
from cudnndiag.ops.registry import WITH_COMMANDS, runnable
from cudnndiag.rules.speed.measured import of_every_attempt


def add_speed(
    report: Report,
    session: Session,
    budget: float | None,
    progress: Progress,
    *,
    of_program: bool = False,
    workers: int = 1,
) -> None:
    """`workers` counts our own on this GPU, all idle but this one. `of_program` means that the cases were logged."""
    if report.interrupted:
        return
    if session.failure or not session.on_gpu:
        why = session.failure.message if session.failure else "--speed needs to run on a GPU"
        report.notices.append(f"Nothing was timed: {why}.")
        return
    started, seconds = time.monotonic(), budget or DEFAULT_BUDGET
    search, timed = Search(session, started + seconds), list[TimedPass]()
    try:
        shared = sharing_notices(session, workers)
        report.notices += _time_all(report, session, timed, of_program, started + seconds / 2, progress)
        report.notices += _search_all(search, timed, of_program, progress)
        report.notices += shared or sharing_notices(session, workers)
    except KeyboardInterrupt:
        report.interrupted = True
        session.worker.stop()
    if of_program and timed:
        here = session.environment
        report.notices.append(f"The times were taken here, with cuDNN {here.cudnn_version} on {here.gpu}.")
    report.findings = sorted(report.findings + search.findings, key=lambda finding: finding.rank)
    if search.findings:
        report.summary += f"; {plural(len(search.findings), 'way')} to be faster"
    elif timed and not report.interrupted:
        report.summary += "; nothing clearly faster was found"
    if of_program:  # its verdict has been weighed, and warnings do not move it
        report.number_cases()
        if not report.interrupted:
            return
    conclude(report)


def add_speed_of_layer(
    runs: Sequence[tuple[Session, Report]], search: bool, budget: float | None, progress: Progress
) -> None:
    """For each cuDNN in turn. Without `search`, only from the times that --all has taken."""
    for session, report in runs:
        if any(each.interrupted for _, each in runs):
            return
        if search:
            add_speed(report, session, (budget or DEFAULT_BUDGET) / len(runs), progress, workers=len(runs))
        else:
            found = [each for case in report.cases for each in of_every_attempt(case, session.settings.words())]
            report.findings = sorted(report.findings + found, key=lambda finding: finding.rank)
            conclude(report)
        for finding in report.findings if len(runs) > 1 else ():
            if finding.saving_ms is not None:
                finding.message += f", on cuDNN {session.environment.cudnn_version}"


def _problem_of(case: Case, of_program: bool) -> Problem | None:
    """None where it failed, never ran, or is not known in full."""
    problems = [case.as_logged] if case.as_logged else case.passes
    if case.verdict == "failed" or case.minimized or not case.executions or len(problems) != 1:
        return None
    problem: Problem = runnable(problems[0]).timed_part(problems[0])
    return problem.with_own_workspace() if of_program else problem


def _time_all(
    report: Report, session: Session, timed: list[TimedPass], of_program: bool, deadline: float, progress: Progress
) -> list[str]:
    """Fills `timed` as it goes, and gives the notices. Until there are times, the bytes that a pass moves stand in."""
    waiting = [(case, problem) for case in report.cases if (problem := _problem_of(case, of_program))]
    for case, _ in waiting:
        case.timing_counts = case.executions if of_program else max(1, len(case.where))
    waiting.sort(key=lambda each: -each[0].timing_counts * each[1].bytes)
    logged, here = report.environment, session.environment
    # An engine's number means little on another GPU or version.
    elsewhere = logged.cudnn_version not in (None, here.cudnn_version) or logged.sm not in (None, here.sm)
    late = unrun = 0
    for done, (case, problem) in enumerate(waiting):
        progress("timing", done, len(waiting))
        if timed and time.monotonic() > deadline:
            late = len(waiting) - done
            break
        ways = [problem.unpinned()] if elsewhere else [problem, problem.unpinned()] if of_program else [problem]
        for way in dict.fromkeys(ways):
            if timing := time_problem(session, way):
                case.timing = timing
                timed.append(TimedPass(case, way, timing))
                break
        else:
            unrun += 1
    notices = {
        "Nothing was timed, since no operation ran and is described in full.": not waiting,
        f"The --budget left no time to time {plural(late, 'smaller pass')}.": late,
        f"{plural(unrun, 'pass')} did not run here, and could not be timed.": unrun,
        "The log is from another GPU or cuDNN, so the times are of what cuDNN chooses here.": elsewhere and timed,
    }
    return [notice for notice, applies in notices.items() if applies]


def _search_all(search: Search, timed: list[TimedPass], of_program: bool, progress: Progress) -> list[str]:
    layers: dict[Hashable, list[TimedPass]] = {}
    for each in sorted(timed, key=lambda each: ("fwd", "dgrad", each.problem.pass_).index(each.problem.pass_)):
        if each.problem.kind in WITH_COMMANDS:  # the others have no reference, so nothing could be verified
            # A log gives each pass its own engine and alignment.
            plain = runnable(each.problem).identity(each.problem) if of_program else each.problem
            layers.setdefault((each.case.name, layer_key(plain) if isinstance(plain, Problem) else plain), []).append(
                each
            )
    costliest_first = sorted(
        layers.values(), key=lambda passes: -sum(each.timing.median_ms * each.case.timing_counts for each in passes)
    )
    for done, passes in enumerate(costliest_first):
        progress("looking for faster ways", done, len(layers))
        try:
            search.layer(passes, of_program)
        except OutOfTimeError:
            searched = f"{done:,} of {plural(len(layers), 'layer')}"
            return [f"The --budget ended the search for faster ways after {searched}, the costliest first."]
    return []
