"""Looks for a faster way to run one layer. What looks faster is verified, then timed again in turns with the usual."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cudnndiag.core.results.evidence import FAULTS, Attempt, Case
from cudnndiag.core.results.finding import Alternative, Finding
from cudnndiag.core.results.timing import LEAST_GAIN_MS, Timing, is_really_faster, total
from cudnndiag.core.subjects import Problem
from cudnndiag.live.session import Session
from cudnndiag.live.speed.measure import survey, time_conversion, time_in_turns, time_problem
from cudnndiag.ops.registry import runnable
from cudnndiag.rules.speed import measured
from cudnndiag.rules.speed.measured import Change, Run

_MOST_FINALISTS = 4
# A survey runs each engine a few times, so a slow pass needs longer, and has more to gain.
_LEAST_SURVEY_SECONDS, _MOST_SURVEY_SECONDS, _SURVEY_SECONDS_PER_MS = 1.0, 15.0, 0.5


class TimedPass(NamedTuple):
    case: Case
    problem: Problem  # as it was timed
    timing: Timing


class OutOfTimeError(Exception):
    pass


class Search:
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
        """Gives the time of the best engine that is right."""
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
            elif attempt and attempt.verified and best is None:
                best = each, pinned, attempt
        if best is None:
            return usual
        winner, pinned, attempt = best
        before, after = time_in_turns([(self._session, problem), (self._session, pinned)])
        if not (before and after and is_really_faster(after, before)):
            return usual
        notes = next((each.notes for each in surveyed if each.timing.engine == before.engine), ())
        used = Run(Attempt(before.api, "ok", before.engine, notes=notes, workspace=before.workspace), before)
        case.timing = before
        self.findings.append(
            measured.slow_engine(case, problem, used, Run(attempt, after), winner.rank, wrong, self._context)
        )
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
            changes.append(Change(case, problem, each.candidate if each else None, usual, after))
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
        if loss and any(runnable(each.problem).pass_name(each.problem) != "fwd" for each in changes):
            return
        conversion = (
            time_conversion(self._session, passes[0].problem.with_own_workspace()) if alternative.copies else None
        )
        self.findings.append(measured.slow_layer(alternative, confirmed, conversion, loss, self._context))

    def _in_turns(self, change: Change) -> Change | None:
        if change.candidate is None:
            return change
        before, after = time_in_turns([(self._session, change.problem), (self._session, change.candidate.problem)])
        return change._replace(before=before, after=after) if before and after else None

    def _loss_in_training(self, alternative: Alternative, changes: Sequence[Change]) -> float | None:
        """How much slower the layer gets with the passes that were not asked for. None if it does not."""
        problem, asked = changes[0].problem.unpinned(), {each.problem.pass_ for each in changes}
        loss = sum(each.after.median_ms - each.before.median_ms for each in changes)
        for other in runnable(problem).problems(problem, ("pass_",)):
            same = self._alternatives(other).get((alternative.code, alternative.candidate.summary))
            if same and other.pass_ not in asked:
                before, after = (time_problem(self._session, each) for each in (other, same.candidate.problem))
                loss += after.median_ms - before.median_ms if before and after else 0
        return loss if loss > 0 else None


def _pays(changes: Sequence[Change], limit: Timing | None, with_noise: bool) -> bool:
    after = measured.together([(each.case, each.after) for each in changes])
    to_beat = [measured.together([(each.case, each.before) for each in changes]), *filter(None, [limit])]
    if not with_noise:
        after, to_beat = replace(after, spread_ms=0), [replace(each, spread_ms=0) for each in to_beat]
    return all(is_really_faster(after, each) for each in to_beat)
