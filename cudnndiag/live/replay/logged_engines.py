"""The engines that a replay runs beside the one that the log shows most."""

from cudnndiag.core.results.evidence import FAULTS, Attempt, Case
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import plural
from cudnndiag.live.session import Session
from cudnndiag.ops.registry import runnable

MOST_ENGINES = 64  # of one operation; each set of knobs counts as one
_MOST_WITHOUT_TUNING = 3  # a framework plans one layer anew for another alignment or setting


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
    if case.working and not case.having(*FAULTS) and not runnable(problem).checks_values:
        case.verdict = "ok"


def _those_that_ran(cases: list[Case], problem: Problem) -> list[Case]:
    for case in cases:
        accept_mere_running(case, problem)
    return [case for case in cases if case.working or case.having(*FAULTS)]
