"""Times problems. The caller sees to it that no other worker is busy meanwhile, and checks values separately."""

from collections.abc import Sequence
from typing import NamedTuple

from cudnndiag.core.protocol import CONVERSION
from cudnndiag.core.results.timing import Timing, pooled
from cudnndiag.core.subjects import Problem, as_tuples
from cudnndiag.live.attempts import attempt_of
from cudnndiag.live.session import Session, run_request
from cudnndiag.ops.registry import runnable

TURNS = 3
_SAMPLES = 7
_SURVEY_SAMPLES = 3


class Surveyed(NamedTuple):
    timing: Timing
    rank: int  # how many the heuristics put before it
    notes: tuple[str, ...]


def time_problem(session: Session, problem: Problem) -> Timing | None:
    """One turn of what a framework would use, after a warm-up. None if it does not run, or there is no GPU."""
    return next((each.timing for each in _sampled(session, problem, None)), None)


def time_in_turns(entrants: Sequence[tuple[Session, Problem]], turns: int = TURNS) -> list[Timing | None]:
    """Each gets a turn before any gets its next, so that a drift of the GPU's speed falls on all alike."""
    taken: list[list[Timing | None]] = [[] for _ in entrants]
    for _ in range(turns):
        for own, (session, problem) in zip(taken, entrants, strict=True):
            if None not in own:
                own.append(time_problem(session, problem))
    return [None if None in own else pooled(list(filter(None, own))) for own in taken]


def survey(session: Session, problem: Problem, seconds: float) -> list[Surveyed]:
    """A rough time for each engine and set of knobs that cuDNN offers within `seconds`, the fastest first."""
    return sorted(_sampled(session, problem.unpinned(), seconds), key=lambda each: each.timing.median_ms)


def time_conversion(session: Session, problem: Problem) -> Timing | None:
    """Copying its input and its output to the other layout, once each."""
    return next((each.timing for each in _sampled(session, problem.unpinned(), None, CONVERSION)), None)


def _sampled(
    session: Session, problem: Problem, survey_seconds: float | None, api: str | None = None
) -> list[Surveyed]:
    operation, api = runnable(problem), api or problem.framework_api
    if session.failure or not session.on_gpu or operation.answer_unasked(problem, api, session.environment, True):
        return []
    problem = operation.timed_part(problem)
    request = run_request(problem, api, timed=True)
    request["samples"] = _SAMPLES
    if survey_seconds is not None:
        request.update({"every": True, "samples": _SURVEY_SAMPLES, "survey_seconds": survey_seconds})
    found = []
    for measured in session.worker.attempts(request):
        if times := measured.get("times_ms"):
            attempt = attempt_of(measured, problem, api, session.environment, True)
            timing = Timing(0, 0, api, attempt.id, as_tuples(attempt.knobs), attempt.workspace or 0).with_times(times)
            if not attempt.blocked or problem.pinned is not None:
                found.append(Surveyed(timing, measured.get("rank", 0), attempt.notes))
    return found


def sharing_notices(session: Session, workers: int = 1) -> list[str]:
    """A warning if the GPU has more processes than our own `workers`."""
    others = (session.worker.ask("processes").get("processes") or 0) - workers
    if others <= 0:
        return []
    who = "Another process is" if others == 1 else f"{others} other processes are"
    return [f"{who} using this GPU, so the times may be too long and uneven."]
