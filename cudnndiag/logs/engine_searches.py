"""Follows each search for an engine: which plans were built, which of them ran, and how long the log says it took."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime

from cudnndiag.core.subjects import Knobs
from cudnndiag.logs.records import Record

Way = tuple[int | None, Knobs]  # an engine or algorithm
_MOST_WAYS = 512
_MOST_PROCESSES = 64


@dataclass
class Planning:
    """What one process did to find an engine for one operation. Times are as `Record.time` gives them."""

    began: str = ""
    last_run: str = ""
    searches: int = 0
    seconds: float = 0.0  # from the start of each search to the execution that ends it
    plans: int = 0
    tuned: bool = False  # several ways were timed against each other
    offered: list[Way] = field(default_factory=list)  # the plans built before anything ran, in their order
    ran: Counter[Way] = field(default_factory=Counter)


@dataclass
class Search:
    """An unbroken row of one thread's calls about one operation, which starts by planning it."""

    planning: Planning
    clock: str
    running: Way | None = None
    offered_last: bool = False

    def advance(self, time: str) -> None:
        self.planning.seconds += max(seconds_between(self.clock, time), 0.0)
        self.clock = time

    def refuse_plan(self) -> None:
        """The latest plan could not be built after all."""
        self.planning.plans -= 1
        if self.offered_last:
            self.planning.offered.pop()
        self.offered_last = False


def seconds_between(earlier: str, later: str) -> float:
    """0 where either is no time."""
    try:
        return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds()
    except (ValueError, TypeError):
        return 0.0


def builds_plan(record: Record) -> bool:
    return "descriptor: type=CUDNN_BACKEND_EXECUTION_PLAN" in record.text[:200]


def follow(search: Search | None, by_process: dict[str, Planning], record: Record, way: Way) -> Search | None:
    """Takes in a thread's next record about an operation, and gives the search that the thread is then in."""
    process = record.process or ""
    planning = by_process.get(process)
    if planning is None:
        if len(by_process) >= _MOST_PROCESSES:
            return None
        planning = by_process[process] = Planning(record.time)
    search = search if search and search.planning is planning else None
    if record.is_execution:
        _executed(search, planning, record.time, way)
        return search
    is_plan, finds = builds_plan(record), record.function.startswith("cudnnFind")
    if not (is_plan or finds or "descriptor: type=CUDNN_BACKEND_OPERATIONGRAPH" in record.text[:200]):
        return search
    if search is None or search.running:
        search = Search(planning, record.time)
        planning.searches += 1
    search.advance(record.time)
    planning.tuned |= finds
    if is_plan:
        planning.plans += 1
    search.offered_last = is_plan and not planning.ran and len(planning.offered) < _MOST_WAYS
    if search.offered_last:
        planning.offered.append(way)
    return search


def _executed(search: Search | None, planning: Planning, time: str, way: Way) -> None:
    planning.last_run = time
    if way in planning.ran or len(planning.ran) < _MOST_WAYS:
        planning.ran[way] += 1
    if search and search.running != way:
        planning.tuned |= search.running is not None
        search.running = way
        search.advance(time)
