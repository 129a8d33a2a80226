"""Plans that are built again and again, because a size of the input keeps changing. A warm-up is not that."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from cudnndiag.core.results.evidence import Case
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.subjects import Problem, Subject
from cudnndiag.core.words import duration, listing, plural
from cudnndiag.logs.observed import Observed
from cudnndiag.logs.trace.planning import Planning, seconds_between
from cudnndiag.ops.interface import InputSizes
from cudnndiag.ops.registry import operation_of, runnable

_FEWEST_VALUES = 9  # training and evaluation, each with a last smaller batch and a few crops, stay below this
_MANY_VALUES = 32  # so many are worth a finding even if they did come to an end
_LEAST_SECONDS = 0.1
_MOST_BUCKETS = 8
_STEP_OF_GROWTH = 128  # a size that grows with each call will go on beyond the values in the log
_MOST_CASES = 3


@dataclass
class _Layer:
    """All shapes in which one process planned one layer, in the order in which they came."""

    shapes: dict[tuple[tuple[str, int], ...], list[Planning]] = field(default_factory=dict)  # one for each pass
    first: Problem | None = None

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
        sizes = runnable(problem).input_sizes(problem) if isinstance(problem, Problem) and entry.planning else None
        if sizes is None or not isinstance(problem, Problem):
            continue
        for process, planning in entry.planning.items():
            if planning.searches:
                _note(by_process.setdefault(process, {}), problem, sizes, planning)
    by_kind: dict[str, list[list[_Layer]]] = {}
    for layers in by_process.values():
        for kind, changing in _changing(layers, observed.hooked.settled).items():
            by_kind.setdefault(kind, []).append(changing)
    return [_finding(max(each, key=_seconds), len(each), cases) for each in by_kind.values()]


def _note(layers: dict[tuple[str, Hashable], _Layer], problem: Problem, sizes: InputSizes, planning: Planning) -> None:
    layer = layers.setdefault((problem.kind, (sizes.layer, *sizes.sizes)), _Layer(first=problem))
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
    assert problem is not None
    sizes = runnable(problem).input_sizes(problem)
    assert sizes is not None
    again = [planning for layer in layers for planning in layer.again]
    searches, seconds = sum(each.searches for each in again), _seconds(layers)
    plans, tuned = sum(each.plans for each in again), any(each.tuned for each in again)
    names, noun = listing(first.varying), operation_of(problem).noun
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
    steps = {name: _bucket(first.values(name), name == sizes.growing) for name in first.varying}
    padding = listing(
        f"the {name} to a multiple of {step:,} ({plural(count, 'size')} here)" for name, (step, count) in steps.items()
    )
    finding = Finding("changing-shapes", message, details, "warning")
    finding.cases = [cases[layer.first] for layer in layers[:_MOST_CASES] if layer.first and layer.first in cases]
    multiples = {name: step for name, (step, _) in steps.items()}
    finding.fixes = runnable(problem).against_replanning(f"pad {padding}", multiples, tuned)
    return finding
