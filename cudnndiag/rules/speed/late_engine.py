"""A program that built plans for cuDNN's first choices, ran none of them, and fell back to a later engine."""

from collections.abc import Mapping
from itertools import takewhile

from cudnndiag.core.results.evidence import Attempt, Case, Environment
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.subjects import Problem, Subject
from cudnndiag.core.words import duration, listing, plural
from cudnndiag.logs.observed import Observed
from cudnndiag.logs.trace.planning import Planning, Way
from cudnndiag.ops.command_lines import command_of
from cudnndiag.ops.registry import runnable

_FEWEST_PASSED = 3  # cuDNN's second and third choices are about as fast as its first
_MOST_SHOWN = 4
_CAUSE = (
    "PyTorch does this in silence when it cannot allocate a plan's workspace, or when an errata file blocks it. "
    "A late engine can be many times slower; the log does not show how long a kernel runs."
)


def _passed_over(problem: Problem, planning: Planning, environment: Environment) -> list[Way]:
    """The plans before the first that ran. Autotuning runs the first too, and so passes over none."""
    before = list(takewhile(lambda way: way not in planning.ran, planning.offered))
    if len(before) == len(planning.offered):
        return []
    is_blocked = runnable(problem).is_blocked
    usable = [way for way in before if not is_blocked(problem, Attempt("graph", "ok", way[0]), environment)]
    # Other knobs of the first choice are still that engine.
    is_late = len(usable) >= _FEWEST_PASSED and all(engine != usable[0][0] for engine, _ in planning.ran)
    return usable if is_late else []


def late_engines(observed: Observed, cases: Mapping[Subject, Case]) -> list[Finding]:
    """One finding for all, since they have one cause. Those that passed over the most come first."""
    late: list[tuple[Case, Problem, Planning, list[Way]]] = []
    for problem, entry in observed.entries.items():
        if isinstance(problem, Problem) and (case := cases.get(problem)) and case.verdict == "ok":
            found = ((each, _passed_over(problem, each, observed.environment)) for each in entry.planning.values())
            late += [(case, problem, planning, passed) for planning, passed in found if passed][:1]
    if not late:
        return []
    late.sort(key=lambda each: -len(each[3]))
    _, problem, planning, passed = late[0]
    others = f", and so did {plural(len(late) - 1, 'other pass')}" if late[1:] else ""
    message = (
        f"the {runnable(problem).pass_title(problem)} fell back to engine {_chosen(planning)} after "
        f"{plural(len(passed), 'plan')} that cuDNN ranks higher{others}"
    )
    details = [_account(*each[1:]) for each in late[:_MOST_SHOWN]]
    finding = Finding("late-engine", message, [*details, _CAUSE], "warning", cases=[each[0] for each in late])
    finding.fixes = [
        Fix("leave more GPU memory free when the layer first runs: use a smaller batch, or raise a limit on memory")
    ]
    if command := command_of([problem.through("graph")]):
        summary = "on that GPU, see the time and the workspace of each engine"
        finding.fixes.append(Fix(summary, f"{command} --all", is_next_step=True))
    return [finding]


def _chosen(planning: Planning) -> int | None:
    """After autotuning, the one that ran most."""
    return planning.ran.most_common(1)[0][0][0]


def _account(problem: Problem, planning: Planning, passed: list[Way]) -> str:
    engines = list(dict.fromkeys(engine for engine, _ in passed))
    took = f" The search took {duration(planning.seconds)}." if planning.seconds else ""
    runs = sum(count for (engine, _), count in planning.ran.items() if engine == _chosen(planning))
    return (
        f"For the {runnable(problem).pass_title(problem)}, {plural(len(passed), 'plan')} of "
        f"{'engines' if engines[1:] else 'engine'} {listing(engines)} were built and never run. "
        f"Engine {_chosen(planning)} ran {plural(runs, 'time')}.{took}"
    )
