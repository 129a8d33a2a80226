"""The engines that a replay runs beside the one that the log shows most."""

from cudnndiag.core.evidence import FAULTS, Case
from cudnndiag.core.registry import runnable
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import plural
from cudnndiag.driver.session import Session

MOST_ENGINES = 64  # of one operation; each set of knobs counts as one


def other_engines(session: Session, logged: Case, problems: list[Problem], every: bool) -> tuple[list[Case], str]:
    """Those that ran here, and a remark on those that did not. A refusal by one of them is no news."""
    ways = _also_logged(logged, problems) if session.on_gpu and logged.verdict == "ok" else []
    cases = [session.run(way.with_own_workspace()) for way in ways[: MOST_ENGINES - 1]]
    remarks = []
    if missing := sum(not _ran(case) for case in cases):
        remarks.append(f"{plural(missing, 'other logged engine')} did not run here")
    if len(ways) > len(cases):
        remarks.append(f"only the {MOST_ENGINES} most used engines and sets of knobs were replayed")
    if every:
        cases += [session.run(problem.unpinned().with_own_workspace(), every=True) for problem in problems]
    for case in cases:
        if case.working and not case.having(*FAULTS) and not runnable(problems[0]).checks_values:
            case.verdict = "ok"  # running is all that a replay can show of it
    return list(filter(_ran, cases)), "; ".join(remarks)


def _ran(case: Case) -> bool:
    return bool(case.working or case.having(*FAULTS))


def _also_logged(logged: Case, problems: list[Problem]) -> list[Problem]:
    """The most used first."""
    ran = [each for each in logged.having("ok") if each.logged and each.id is not None]
    ways = (problem.through(each.api, each.id, each.knobs) for each in ran if each.api for problem in problems)
    return [way for way in dict.fromkeys(ways) if way not in problems]
