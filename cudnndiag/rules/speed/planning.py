"""What a log's planning shows of lost time: plans that are built again and again, and a fall-back to a late engine."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise, takewhile

from cudnndiag.core.results.evidence import Attempt, Case, Environment
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.subjects import Problem, Subject
from cudnndiag.core.words import duration, listing, plural
from cudnndiag.logs.engine_searches import Planning, Way, seconds_between
from cudnndiag.logs.observed import Observed
from cudnndiag.ops.command_lines import command_of
from cudnndiag.ops.interface import InputSizes
from cudnndiag.ops.registry import operation_of

_FEWEST_VALUES = 9  # training and evaluation, each with a last smaller batch and a few crops, stay below this
_MANY_VALUES = 32  # so many are worth a finding even if they did come to an end
_LEAST_SECONDS = 0.1
_MOST_BUCKETS = 8
_STEP_OF_GROWTH = 128  # a size that grows with each call will go on beyond the values in the log
_MOST_CASES = 3
_FEWEST_PASSED = 3  # cuDNN's second and third choices are about as fast as its first
_MOST_SHOWN = 4
_CAUSE = (
    "PyTorch does this in silence when it cannot allocate a plan's workspace, or when an errata file blocks it. "
    "A late engine can be many times slower; the log does not show how long a kernel runs."
)


@dataclass
class _Layer:
    """All shapes in which one process planned one layer, in the order in which they came."""

    first: Problem
    sizes: InputSizes  # of the first
    shapes: dict[tuple[tuple[str, int], ...], list[Planning]] = field(default_factory=dict)  # one for each pass

    def values(self, name: str) -> list[int]:
        return list(dict.fromkeys(dict(shape)[name] for shape in self.shapes))

    @property
    def varying(self) -> list[str]:
        names = [name for name, _ in next(iter(self.shapes))]
        return [name for name in names if _unrelated(self.values(name)) >= _FEWEST_VALUES]

    @property
    def again(self) -> list[Planning]:
        """The first shape has to be planned anyway, and its time includes the loading of cuDNN."""
        return [planning for passes in list(self.shapes.values())[1:] for planning in passes]

    @property
    def shrinks(self) -> bool:
        return all(a > b for name in self.varying for a, b in pairwise(self.values(name)))

    def came_to_an_end(self, log_was_lowered: bool) -> bool:
        began = [passes[0].began for passes in self.shapes.values()]
        last_runs = [max(each.last_run for each in passes) for passes in self.shapes.values()]
        if log_was_lowered and 2 * sum(run > began[-1] for run in last_runs) > len(last_runs):
            return True
        return seconds_between(began[-1], max(last_runs)) > seconds_between(began[0], began[-1])


def _unrelated(values: list[int]) -> int:
    """How many are not about half of another. One filter often serves every level of a pyramid."""
    doubled = {(value + offset) // 2 for value in values for offset in (-1, 0, 1)}
    return sum(value not in doubled for value in values)


def changing_shapes(observed: Observed, cases: Mapping[Subject, Case]) -> list[Finding]:
    """One finding for each kind of operation, from the process that lost the most time."""
    by_process: dict[str, dict[tuple[str, Hashable], _Layer]] = {}
    for problem, entry in observed.entries.items():
        if not isinstance(problem, Problem) or not entry.planning:
            continue
        sizes = operation_of(problem).speed.input_sizes(problem)
        for process, planning in entry.planning.items():
            if sizes is not None and planning.searches:
                _note(by_process.setdefault(process, {}), problem, sizes, planning)
    by_kind: dict[str, list[list[_Layer]]] = {}
    for layers in by_process.values():
        for kind, changing in _changing(layers, observed.hooked.settled).items():
            by_kind.setdefault(kind, []).append(changing)
    return [_finding(max(each, key=_seconds), len(each), cases) for each in by_kind.values()]


def _note(layers: dict[tuple[str, Hashable], _Layer], problem: Problem, sizes: InputSizes, planning: Planning) -> None:
    layer = layers.setdefault((problem.kind, (sizes.layer, *sizes.sizes)), _Layer(problem, sizes))
    layer.shapes.setdefault(tuple(sizes.sizes.items()), []).append(planning)


def _changing(layers: dict[tuple[str, Hashable], _Layer], log_was_lowered: bool) -> dict[str, list[_Layer]]:
    # Layers without padding shorten their input one after the other, with filters that are alike. Inputs that are
    # sorted by length look the same, but for the model's first layer, which then varies too.
    input_varies = bool(next(iter(layers.values())).varying)
    by_kind: dict[str, list[_Layer]] = {}
    for (kind, _), layer in layers.items():
        if not layer.varying or (layer.shrinks and not input_varies):
            continue
        many = any(len(layer.values(name)) >= _MANY_VALUES for name in layer.varying)
        if many or not layer.came_to_an_end(log_was_lowered):
            by_kind.setdefault(kind, []).append(layer)
    return {kind: each for kind, each in by_kind.items() if not 0 < _seconds(each) < _LEAST_SECONDS}


def _seconds(layers: list[_Layer]) -> float:
    return sum(planning.seconds for layer in layers for planning in layer.again)


def _grows_by_one(values: list[int]) -> bool:
    return 2 * sum(b == a + 1 for a, b in pairwise(values)) > len(values)


def _bucket(values: list[int], may_grow: bool) -> tuple[int, int]:
    """The least power of two whose multiples hold these values in a few sizes, and the number of those."""
    step = _STEP_OF_GROWTH if may_grow and _grows_by_one(values) else 2
    while (count := len({-(-value // step) for value in values})) > _MOST_BUCKETS:
        step *= 2
    return step, count


def _finding(layers: list[_Layer], processes: int, cases: Mapping[Subject, Case]) -> Finding:
    first, problem = layers[0], layers[0].first  # the nearest to the program's input
    again = [planning for layer in layers for planning in layer.again]
    searches, seconds = sum(each.searches for each in again), _seconds(layers)
    plans, tuned = sum(each.plans for each in again), any(each.tuned for each in again)
    names, noun = listing(first.varying), operation_of(problem).wording.noun
    message = (
        f"the {noun}'s {names} {'keeps' if len(first.varying) == 1 else 'keep'} changing, so cuDNN planned it anew "
        f"{plural(searches, 'time')}" + (f", which took {duration(seconds)}" if seconds else "")
    )
    details = []
    for name in first.varying:
        values = first.values(name)
        span = f"{min(values):,} to {max(values):,}"
        details.append(
            f"The {name} took {len(values):,} values, {'growing from' if values == sorted(values) else 'from'} {span}."
        )
    if plans:
        timed = ", and autotuning (cudnn.benchmark in PyTorch) timed them for each new shape" if tuned else ""
        details.append(f"{plural(plans, 'plan')} were built for {plural(len(layers), 'distinct layer')}{timed}.")
    if seconds:
        details.append(
            f"That is {duration(seconds / searches)} each time, by the log's own clock, which includes the writing of "
            "the log. A shape that was seen before needs no new plan."
        )
    if processes > 1:
        details.append(f"The same happens in {plural(processes, 'process')}. These figures are of the slowest.")
    steps = {name: _bucket(first.values(name), name == first.sizes.growing) for name in first.varying}
    padding = listing(
        f"the {name} to a multiple of {step:,} ({plural(count, 'size')} here)" for name, (step, count) in steps.items()
    )
    finding = Finding("changing-shapes", message, details, "warning")
    finding.cases = [cases[layer.first] for layer in layers[:_MOST_CASES] if layer.first in cases]
    multiples = {name: step for name, (step, _) in steps.items()}
    finding.fixes = first.sizes.against_replanning(f"pad {padding}", multiples, tuned)
    return finding


def _passed_over(problem: Problem, planning: Planning, environment: Environment) -> list[Way]:
    """The plans before the first that ran. Autotuning runs the first too, and so passes over none."""
    before = list(takewhile(lambda way: way not in planning.ran, planning.offered))
    if len(before) == len(planning.offered):
        return []
    is_blocked = operation_of(problem).is_blocked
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
        f"the {operation_of(problem).pass_title(problem)} fell back to engine {_chosen(planning)} after "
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
        f"For the {operation_of(problem).pass_title(problem)}, {plural(len(passed), 'plan')} of "
        f"{'engines' if engines[1:] else 'engine'} {listing(engines)} were built and never run. "
        f"Engine {_chosen(planning)} ran {plural(runs, 'time')}.{took}"
    )
