"""Times one suite on several cuDNN installations in turns, and holds times against a baseline's."""

import time
from collections.abc import Sequence
from itertools import permutations

from cudnndiag.core.results.evidence import Case
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.results.report import Progress, Report
from cudnndiag.core.results.timing import DEFAULT_BUDGET, LEAST_GAIN_MS, LEAST_RATIO, Timing, is_really_faster
from cudnndiag.core.results.verdict import conclude
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import plural
from cudnndiag.live.session import Session
from cudnndiag.live.speed.measure import sharing_notices, time_in_turns
from cudnndiag.rules.upgrades.baseline import Baseline
from cudnndiag.rules.upgrades.comparison import time_change


def _differ(timings: Sequence[Timing | None]) -> bool:
    return any(is_really_faster(one, other) for one, other in permutations(filter(None, timings), 2))


def time_side_by_side(runs: Sequence[tuple[Session, Report]], budget: float | None, progress: Progress) -> None:
    """Gives a timing to each case that ran on every installation. Only one worker is busy at any moment."""
    sessions, first = [session for session, _ in runs], runs[0][1]
    if any(report.interrupted for _, report in runs):
        return
    if not all(session.on_gpu and not session.failure for session in sessions):
        first.notices.append("Nothing was timed: --speed needs each cuDNN to run on a GPU.")
        return
    rows: list[tuple[Problem, Sequence[Case]]] = [
        (cases[0].subject, cases)
        for cases in zip(*(report.cases for _, report in runs), strict=False)
        if isinstance(cases[0].subject, Problem)
        and all(case.subject == cases[0].subject and case.executions and case.verdict != "failed" for case in cases)
    ]
    rows.sort(key=lambda row: -row[0].bytes)
    deadline = time.monotonic() + (budget or DEFAULT_BUDGET)
    try:
        shared = sharing_notices(sessions[0], len(sessions))
        for done, (problem, cases) in enumerate(rows):
            progress("timing", done, len(rows))
            if done and time.monotonic() > deadline:
                first.notices.append(f"The --budget left no time to time {plural(len(rows) - done, 'smaller pass')}.")
                break
            entrants = [(session, problem) for session in sessions]
            timings = time_in_turns(entrants)
            if _differ(timings):  # among hundreds of passes one is disturbed by chance, so it must show twice
                timings = time_in_turns(entrants[::-1])[::-1]
            for case, timing in zip(cases, timings, strict=True):
                case.timing, case.timing_counts = timing, max(1, len(case.where))
        first.notices += shared or sharing_notices(sessions[0], len(sessions))
    except KeyboardInterrupt:
        first.interrupted = True
        for session in sessions:
            session.worker.stop()
    if not rows:
        first.notices.append("Nothing was timed, since no pass ran on every cuDNN.")


def hold_to_baseline(report: Report, session: Session, baseline: Baseline) -> None:
    """Fails each timed case that is clearly slower than it was."""
    timed = [case for case in report.cases if case.timing]
    if report.interrupted or not timed:
        return
    if reason := baseline.why_times_differ(session.environment):
        report.notices.append(f"Times were not compared with the baseline: {reason}.")
        return
    pairs = [(case, before) for case in timed if (before := baseline.timing_of(case))]
    slower: list[Finding] = []
    try:
        slower.extend(filter(None, (_slowdown(case, before, session) for case, before in pairs)))
    except KeyboardInterrupt:
        report.interrupted = True
        session.worker.stop()
    report.notices.append(
        f"Times were compared with the baseline for {len(pairs):,} of {plural(len(report.cases), 'pass')}. One fails "
        f"if it takes over {LEAST_RATIO} times as long, and over {LEAST_GAIN_MS} ms more."
    )
    if slower:
        report.summary = f"{plural(len(slower), 'pass')} slower than in the baseline; in values, {report.summary}"
    report.findings = sorted(report.findings + slower, key=lambda finding: finding.rank)
    conclude(report)


def _slowdown(case: Case, before: Timing, session: Session) -> Finding | None:
    if not (case.timing and isinstance(case.subject, Problem) and is_really_faster(before, case.timing)):
        return None
    case.timing = now = (
        time_in_turns([(session, case.subject)])[0] or case.timing
    )  # one disturbed turn must not fail CI
    if not is_really_faster(before, now):
        return None
    case.as_expected, case.in_baseline = False, False
    message = f"it takes {now.median_ms / before.median_ms:.1f} times as long as in the baseline"
    return Finding("slower-than-baseline", message, [f"It went {time_change(before, now)}."], cases=[case])
