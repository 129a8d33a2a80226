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
from cudnndiag.logs.trace.records import Record, engine_in

# All of a pointer but the low bits that give its alignment.
_ADDRESS = re.compile(r"0x[0-9a-f]+(?=[0-9a-f]{2};)")
_AFTER_THE_ENGINE = re.compile(r" (?:deviceProp|variantPack): ")
_MOST_REMEMBERED = 4096
_MOST_MISALIGNED = 8
_MOST_WAYS = 1024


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
        work = self._work_in(record, text)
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
