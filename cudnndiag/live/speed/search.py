"""`--speed`: times the cases, and looks for faster ways. What looks faster is verified, then timed again in turns."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from cudnndiag.core.progress import Progress
from cudnndiag.core.results.diagnosis import Diagnosis, SpeedTally
from cudnndiag.core.results.evidence import FAULTS, Attempt, Case
from cudnndiag.core.results.finding import Alternative, Finding
from cudnndiag.core.results.timing import DEFAULT_BUDGET, LEAST_GAIN_MS, Timing, is_really_faster, total
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import plural
from cudnndiag.live.session import Session
from cudnndiag.live.speed.measure import sharing_notices, survey, time_conversion, time_in_turns, time_problem
from cudnndiag.ops.registry import has_reference, operation_of
from cudnndiag.rules.speed import measured
from cudnndiag.rules.speed.measured import ChangedPass, TimedEngine, of_every_attempt

_MOST_FINALISTS = 4
# A survey runs each engine a few times, so a slow pass needs longer, and has more to gain.
_LEAST_SURVEY_SECONDS, _MOST_SURVEY_SECONDS, _SURVEY_SECONDS_PER_MS = 1.0, 15.0, 0.5


class TimedPass(NamedTuple):
    case: Case
    problem: Problem  # as it was timed
    timing: Timing


class OutOfTimeError(Exception):
    pass


class SpeedSearch:
    def __init__(self, session: Session, deadline: float) -> None:
        self._session, self._deadline, self._context = session, deadline, session.settings.words()
        self.findings: list[Finding] = []

    def layer(self, passes: Sequence[TimedPass], of_program: bool) -> None:
        """Adds to `findings`. Raises `OutOfTimeError`. A program's log shows every pass that the layer runs."""
        slowest_first = sorted(passes, key=lambda each: -each.timing.median_ms)
        tuned = measured.together([(each.case, self._engines(each)) for each in slowest_first])
        if total([each.timing for each in passes]).median_ms <= LEAST_GAIN_MS:
            return
        offered = [self._alternatives(each.problem) for each in passes]
        for key in dict.fromkeys(key for own in offered for key in own):
            self._seconds_left()
            self._alternative(passes, [own.get(key) for own in offered], tuned, of_program)

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTimeError
        return left

    def _alternatives(self, problem: Problem) -> dict[tuple[str, str], Alternative]:
        free = problem.unpinned().with_own_workspace()
        return {
            (each.code, each.candidate.summary): each for each in measured.alternatives(free, self._session.environment)
        }

    def _checked(self, problem: Problem) -> Attempt | None:
        """The attempt that a framework would take, right or not."""
        case = self._session.run(problem if problem.api == problem.framework_api else problem.through("graph"))
        return next(iter([*case.having(*FAULTS), *(each for each in case.working if each.picked)]), None)

    def _engines(self, timed: TimedPass) -> Timing:
        """Gives the time of the best engine that is right, or that runs where there is no reference."""
        case, problem, usual = timed
        if usual.median_ms <= LEAST_GAIN_MS:
            return usual
        seconds = min(_LEAST_SURVEY_SECONDS + _SURVEY_SECONDS_PER_MS * usual.median_ms, _MOST_SURVEY_SECONDS)
        surveyed = survey(self._session, problem.with_own_workspace(), min(seconds, self._seconds_left()))
        # A few samples say little of their noise, so that is judged in the turns below.
        promising = [
            each for each in surveyed if is_really_faster(Timing(each.timing.median_ms), Timing(usual.median_ms))
        ]
        wrong: list[Attempt] = []
        best = None
        for each in promising[:_MOST_FINALISTS]:
            if best and not measured.rivals(each.timing, best[0].timing):
                break
            pinned = problem.with_own_workspace().through(usual.api, each.timing.engine, each.timing.knobs)
            attempt = self._checked(pinned)
            if attempt and attempt.outcome in FAULTS:
                wrong.append(attempt)
            elif attempt and (attempt.verified or not has_reference(problem)) and best is None:
                best = each, pinned, attempt
        if best is None:
            return usual
        winner, pinned, attempt = best
        before, after = time_in_turns([(self._session, problem), (self._session, pinned)])
        if not (before and after and is_really_faster(after, before)):
            return usual
        notes = next((each.notes for each in surveyed if each.timing.engine == before.engine), ())
        used = TimedEngine(Attempt(before.api, "ok", before.engine, notes=notes, workspace=before.workspace), before)
        case.timing = before
        finding = measured.slow_engine(
            case, problem, used, TimedEngine(attempt, after), winner.rank, wrong, self._context
        )
        if not attempt.verified:
            finding.fixes = [
                replace(fix, summary=f"{fix.summary} (values not checked)", proof="untested") for fix in finding.fixes
            ]
        self.findings.append(finding)
        return after

    def _alternative(
        self, passes: Sequence[TimedPass], own: Sequence[Alternative | None], tuned: Timing, of_program: bool
    ) -> None:
        """`own` has the same alternative for each pass that it changes."""
        alternative = next(filter(None, own))
        changes = []
        for (case, problem, usual), each in zip(passes, own, strict=True):
            if not (after := time_problem(self._session, each.candidate.problem) if each else usual):
                return
            changes.append(ChangedPass(case, problem, each.candidate if each else None, usual, after))
        # Nobody should give up precision for what another engine gives as well, or do anything for far less.
        limit = tuned if alternative.candidate.changes_layer else None
        if is_really_faster(tuned, measured.together([(each.case, each.after) for each in changes])):
            return
        if not _pays(changes, limit, with_noise=False):
            return
        checks = (self._checked(each.candidate.problem) for each in changes if each.candidate)
        if not all(attempt and attempt.verified for attempt in checks):
            return
        confirmed = [each for each in map(self._in_turns, changes) if each]
        if len(confirmed) < len(changes) or not _pays(confirmed, limit, with_noise=True):
            return
        loss = None if of_program else self._loss_in_training(alternative, confirmed)
        if loss and any(operation_of(each.problem).wording.pass_name(each.problem) != "fwd" for each in changes):
            return
        conversion = (
            time_conversion(self._session, passes[0].problem.with_own_workspace()) if alternative.copies else None
        )
        self.findings.append(measured.slow_layer(alternative, confirmed, conversion, loss, self._context))

    def _in_turns(self, change: ChangedPass) -> ChangedPass | None:
        if change.candidate is None:
            return change
        before, after = time_in_turns([(self._session, change.problem), (self._session, change.candidate.problem)])
        return change._replace(before=before, after=after) if before and after else None

    def _loss_in_training(self, alternative: Alternative, changes: Sequence[ChangedPass]) -> float | None:
        """How much slower the layer gets with the passes that were not asked for. None if it does not."""
        problem, asked = changes[0].problem.unpinned(), {each.problem.pass_ for each in changes}
        loss = sum(each.after.median_ms - each.before.median_ms for each in changes)
        for other in problem.passes(assumed=["pass_"]):
            same = self._alternatives(other).get((alternative.code, alternative.candidate.summary))
            if same and other.pass_ not in asked:
                before, after = (time_problem(self._session, each) for each in (other, same.candidate.problem))
                loss += after.median_ms - before.median_ms if before and after else 0
        return loss if loss > 0 else None


def _pays(changes: Sequence[ChangedPass], limit: Timing | None, with_noise: bool) -> bool:
    after = measured.together([(each.case, each.after) for each in changes])
    to_beat = [measured.together([(each.case, each.before) for each in changes]), *filter(None, [limit])]
    if not with_noise:
        after, to_beat = replace(after, spread_ms=0), [replace(each, spread_ms=0) for each in to_beat]
    return all(is_really_faster(after, each) for each in to_beat)


def add_speed(
    diagnosis: Diagnosis,
    session: Session,
    budget: float | None,
    progress: Progress,
    *,
    of_program: bool = False,
    workers: int = 1,
) -> None:
    """`workers` counts our own on this GPU, all idle but this one. `of_program` means that the cases were logged."""
    if diagnosis.interrupted:
        return
    if session.failure or not session.on_gpu:
        why = session.failure.message if session.failure else "--speed needs to run on a GPU"
        diagnosis.notices.append(f"Nothing was timed: {why}.")
        return
    started, seconds = time.monotonic(), budget or DEFAULT_BUDGET
    search, timed = SpeedSearch(session, started + seconds), list[TimedPass]()
    try:
        shared = sharing_notices(session, workers)
        diagnosis.notices += _time_all(diagnosis, session, timed, of_program, started + seconds / 2, progress)
        diagnosis.notices += _search_all(search, timed, of_program, progress)
        diagnosis.notices += shared or sharing_notices(session, workers)
    except KeyboardInterrupt:
        diagnosis.interrupted = True
        session.worker.stop()
    if of_program and timed:
        here = session.environment
        diagnosis.notices.append(f"The times were taken here, with cuDNN {here.cudnn_version} on {here.gpu}.")
    diagnosis.add(search.findings)
    if search.findings or (timed and not diagnosis.interrupted):
        diagnosis.speed = SpeedTally(faster_ways=len(search.findings))


def add_speed_of_layer(
    runs: Sequence[tuple[Session, Diagnosis]], search: bool, budget: float | None, progress: Progress
) -> None:
    """For each cuDNN in turn. Without `search`, only from the times that --all has taken."""
    for session, diagnosis in runs:
        if any(each.interrupted for _, each in runs):
            return
        if search:
            add_speed(diagnosis, session, (budget or DEFAULT_BUDGET) / len(runs), progress, workers=len(runs))
        else:
            diagnosis.add(each for case in diagnosis.cases for each in of_every_attempt(case, session.settings.words()))
        for finding in diagnosis.findings if len(runs) > 1 else ():
            if finding.saving_ms is not None:
                finding.message += f", on cuDNN {session.environment.cudnn_version}"


def _problem_of(case: Case, of_program: bool) -> Problem | None:
    """None where it failed, never ran, or is not known in full."""
    problems = case.to_replay
    if case.verdict == "failed" or case.minimized or not case.executions or len(problems) != 1:
        return None
    problem = problems[0].timed_part()
    return problem.with_own_workspace() if of_program else problem


def _time_all(
    diagnosis: Diagnosis,
    session: Session,
    timed: list[TimedPass],
    of_program: bool,
    deadline: float,
    progress: Progress,
) -> list[str]:
    """Fills `timed` as it goes, and gives the notices. Until there are times, the bytes that a pass moves stand in."""
    waiting = [(case, problem) for case in diagnosis.cases if (problem := _problem_of(case, of_program))]
    for case, _ in waiting:
        case.timing_counts = case.executions if of_program else max(1, len(case.where))
    waiting.sort(key=lambda each: -each[0].timing_counts * each[1].bytes)
    logged, here = diagnosis.environment, session.environment
    # An engine's number means little on another GPU or version.
    elsewhere = logged.cudnn_version not in (None, here.cudnn_version) or logged.sm not in (None, here.sm)
    late = unrun = 0
    for done, (case, problem) in enumerate(waiting):
        progress("timing", done, len(waiting))
        if timed and time.monotonic() > deadline:
            late = len(waiting) - done
            break
        ways = [] if elsewhere else [problem]
        if elsewhere or of_program:
            ways.append(problem.unpinned())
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


def _search_all(search: SpeedSearch, timed: list[TimedPass], of_program: bool, progress: Progress) -> list[str]:
    layers: dict[Hashable, list[TimedPass]] = {}
    for each in sorted(timed, key=lambda each: _place_in_layer(each.problem)):
        # A log gives each pass its own engine and alignment.
        plain = each.problem.identity() if of_program else each.problem
        layers.setdefault((each.case.name, plain.without_pass()), []).append(each)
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


def _place_in_layer(problem: Problem) -> int:
    return list(operation_of(problem).wording.pass_titles).index(problem.pass_) if problem.pass_ else 0
