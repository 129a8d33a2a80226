"""Turns a record into the call that it shows. A log repeats few distinct calls, so each is parsed only once.

The operations' readers describe the work. The engine is logged alike for all of them and is added here, so a graph that
autotuning logs with dozens of engines is parsed once too.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from cudnndiag.core.subjects import Problem
from cudnndiag.logs.numbers import number_in, numbers
from cudnndiag.logs.observed import Entry, Execution, Observed
from cudnndiag.logs.reader import Arguments, Reader, arguments_of
from cudnndiag.logs.records import Record, engine_in, record_at

# All of a pointer but the low bits that give its alignment.
_ADDRESS = re.compile(r"0x[0-9a-f]+(?=[0-9a-f]{2};)")
_AFTER_THE_ENGINE = re.compile(r" (?:deviceProp|variantPack): ")
_MOST_REMEMBERED = 4096
_MOST_MISALIGNED = 8
_MOST_WAYS = 1024
_LOOK_AHEAD = 1 << 20
_MOST_GRAPHS = 4096
_MOST_RECORDS_BETWEEN = 50
_CHOICE_IN_JSON = re.compile(r'"(engineId|CUDNN_KNOB_TYPE_\w{1,80})":(-?\d{1,18})')
_START = "! CuDNN (v"
# Every field but a scalar's value, which only an execution has.
_OF_THE_GRAPH = re.compile(r" (?!value:)\w{1,80}: type=\w{1,80}; val=([^;\n]{0,400});")


class _HashedOnce(Execution):
    """It is counted for every execution, and hashing all of its subject each time would cost more than reading it."""

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


class LoggedCall(NamedTuple):
    arguments: Arguments
    entry: Entry | None  # None for a part of an operation
    execution: Execution


@dataclass
class _Work:
    """What the records share that differ only in their engine."""

    arguments: Arguments | None
    entry: Entry | None = None
    by_engine: dict[str, LoggedCall] = field(default_factory=dict)


class KnownCalls:
    def __init__(self, observed: Observed, readers: Sequence[Reader]) -> None:
        self._observed, self._readers = observed, readers
        self._known: dict[str, _Work] = {}
        self._need_json: set[str] = set()  # texts that do not say all about their graph
        self._parsed = 0

    def call_in(self, record: Record) -> LoggedCall | None:
        if self._parsed >= _MOST_REMEMBERED:
            self._known, self._need_json, self._parsed = {}, set(), 0
        text, engine = _work_and_engine(record.text)
        work, engine = self._work_in(record, text), record.engine_lines or engine
        if work.arguments and engine not in work.by_engine:
            self._parsed += 1
            arguments = _with_engine(work.arguments, engine)
            if work.entry is None and not arguments.is_part:
                work.entry = self._observed.entry(arguments.described)
            work.by_engine[engine] = _entered(arguments, work.entry, record.version)
        return work.by_engine.get(engine)

    def _work_in(self, record: Record, text: str) -> _Work:
        key = text + record.graph_json() if text in self._need_json else text
        if key not in self._known:
            self._parsed += 1
            note_device(record, self._observed)
            work = _Work(arguments_of(record, self._readers))
            if record.graph_json_was_read:
                self._need_json.add(text)
                key = text + record.graph_json()
            self._known[key] = work
        return self._known[key]


def note_device(record: Record, observed: Observed) -> None:
    environment, fields = observed.environment, record.fields
    observed.note_version(record.version)
    environment.sm = environment.sm or _architecture(fields)
    environment.gpu = environment.gpu or fields.get("deviceName", "").strip('"')[:100] or None
    environment.memory_total = environment.memory_total or number_in(fields.get("totalGlobalMem"))


def _architecture(fields: dict[str, str]) -> int | None:
    if sm := (number_in(fields.get("deviceVer")) or 0) // 10:
        return sm
    capability = numbers([fields.get("compute_capability_major"), fields.get("compute_capability_minor")]) or (0, 0)
    return 10 * capability[0] + capability[-1] or None


def _work_and_engine(text: str) -> tuple[str, str]:
    """A record without its time, its pointers and the lines about its engine; and those lines."""
    end = text.rfind("! Time: ")
    if end < 0:
        end = len(text)
    # The graph API's pointers follow kilobytes of descriptors, which need no search.
    pointers = max(text.rfind(" variantPack: ", 0, end), 0)
    text = text[:pointers] + _ADDRESS.sub("", text[pointers:end])
    start = text.rfind(" engine_id: ")
    if start < 0:
        return text, ""
    following = _AFTER_THE_ENGINE.search(text, start)
    end = following.start() if following else len(text)
    return text[:start] + text[end:], text[start:end]


def _with_engine(arguments: Arguments, lines: str) -> Arguments:
    subject, _, as_logged = described = arguments.described
    if arguments.api != "graph" or not lines or (arguments.is_part and not isinstance(subject, Problem)):
        return arguments
    number, knobs = engine_in(lines)
    if number is not None and 0 <= number < 2**31:
        # A subject with a remark is another graph than the logged one, and numbers its engines differently.
        if isinstance(subject, Problem) and not arguments.remark:
            described = described._replace(subject=subject.through("graph", number, knobs))
        if as_logged:
            described = described._replace(as_logged=as_logged.through("graph", number, knobs))
    return arguments._replace(described=described, id=number, knobs=knobs)


def _entered(arguments: Arguments, entry: Entry | None, version: str | None) -> LoggedCall:
    subject, assumed, as_logged = arguments.described
    execution: Execution = _HashedOnce(
        subject, arguments.api, arguments.id, arguments.knobs, version, as_logged, assumed
    )
    if entry is None:
        return LoggedCall(arguments, None, execution)
    if arguments.remark:
        entry.remarks[arguments.remark] = None
    if len(entry.misaligned) < _MOST_MISALIGNED:
        entry.misaligned |= dict.fromkeys(arguments.misaligned, arguments.described)
    if len(entry.executions) >= _MOST_WAYS:  # as where a scalar changes with every step
        execution = next((each for each in entry.executions if each.id == execution.id), execution)
    return LoggedCall(arguments, entry, execution)


class NotYetError(Exception):
    """The thread's next record is in text that has not come yet."""


class GraphJsonFinder:
    """Finds the JSON in which cuDNN logs a whole graph. It follows the graph's text, as a record of its own."""

    def __init__(self) -> None:
        self._by_graph: dict[int, str] = {}

    def earlier(self, record: Record) -> str:
        """The JSON from when the record's graph was built. A plan, or a call that failed early, has no other."""
        return self._by_graph.get(_fingerprint(record), "")

    def of(self, record: Record, text: str, position: int, more_comes: bool) -> str:
        """For the record at that position. Raises `NotYetError`."""
        builds = "descriptor: type=CUDNN_BACKEND_OPERATIONGRAPH" in record.text[:200]
        following = _following(record, text, position, more_comes) if builds or record.is_execution else None
        if following is None or following.function != f"{record.function}GraphVisualize":
            return self.earlier(record)
        graph_json = following.text.rpartition("! Time: ")[0]
        if builds:
            if len(self._by_graph) >= _MOST_GRAPHS:
                del self._by_graph[next(iter(self._by_graph))]
            self._by_graph[_fingerprint(record)] = graph_json
        return graph_json


def complete_overlong(record: Record, text: str, position: int, more_comes: bool) -> None:
    """Takes its thread and its engine from the JSON of its graph, if that follows. Raises `NotYetError`."""
    start = position
    for _ in range(_MOST_RECORDS_BETWEEN):  # of other threads
        start = text.find(_START, start + len(_START))
        if start < 0 and more_comes:
            raise NotYetError
        following = record_at(text, start - 1) if start > 0 else None
        if following is None or following.function == record.function:
            return
        if following.function == f"{record.function}GraphVisualize":
            record.owner = following.owner
            chosen = _CHOICE_IN_JSON.findall(following.text, max(following.text.rfind('"engine":'), 0))
            record.engine_lines = "".join(
                f" {name.replace('engineId', 'engine_id')}: type=int; val={value};\n" for name, value in chosen
            )
            return


def _following(record: Record, text: str, position: int, more_comes: bool) -> Record | None:
    limit = position + _LOOK_AHEAD
    while (position := text.find(_START, position + len(_START), limit)) > 0:
        following = record_at(text, position - 1)
        if following and following.level == "I" and following.owner == record.owner:
            return following
    if more_comes and len(text) < limit:
        raise NotYetError
    return None


def _fingerprint(record: Record) -> int:
    """Of the graph's nodes, which every record about it repeats at some depth, and not always in one order."""
    _, *nodes = record.text.partition("engine_id: ")[0].split("type=CUDNN_BACKEND_OPERATION_")
    return hash(frozenset(tuple(_OF_THE_GRAPH.findall(node)) for node in nodes))
