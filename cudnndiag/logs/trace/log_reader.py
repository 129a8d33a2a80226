"""Follows cuDNN's log: what was planned and executed, and which call each traceback belongs to.

One search finds the few records that matter. The others are read only when a traceback points back at them.
"""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from cudnndiag.core.cudnn.status import SUCCESS, commonest, innermost, is_kind, unloaded_library
from cudnndiag.core.results.evidence import ENGINE_SEARCH, Attempt, Outcome
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import shorten
from cudnndiag.logs.engine_searches import Search, builds_plan, follow
from cudnndiag.logs.observed import Described, Entry, Failure, Observed, Recovery
from cudnndiag.logs.reader import Arguments, Reader, subject_of_call
from cudnndiag.logs.records import HEADER, UNKNOWN_CALL, Record, logged_status, record_at
from cudnndiag.logs.trace import tracebacks
from cudnndiag.logs.trace.known_calls import (
    GraphJsonFinder,
    KnownCalls,
    LoggedCall,
    NotYetError,
    complete_overlong,
    note_device,
)

_WHOLE_END = re.compile(r"Process=\d+; Thread=[^\n]*\Z")
_CUT_SHORT = "A record of cuDNN's log is cut short, so the text does not show how that call ended."
_LOOK_BACK = 1 << 21
_DEVICE = re.compile(r"; GPU=(\d{1,4}); Handle=0x")
_SEARCHED_FOR_DEVICE = 1 << 16
_MOST_REMEMBERED = 4096
_MOST_TRACE = 8000
# The descriptors of a search for an engine, which do not all repeat the graph that they are about.
_OF_A_SEARCH = re.compile(r"descriptor: type=CUDNN_BACKEND_(?:ENGINE|EXECUTION_PLAN|KNOB)")


def _wanted(readers: Sequence[Reader]) -> re.Pattern[str]:
    """The start of every record that matters. Its one group is a successful execution's status."""
    calls = [
        r"(BackendExecute\(\) called:\ni! +status: type=\w+; val=CUDNN_STATUS_SUCCESS)|BackendExecute\(",
        r"(?:BackendFinalize|Create)\(\) called:\ni! +(?:compute_capability"
        r"|status: type=\w+; val=CUDNN_STATUS_(?!SUCCESS)"
        r"|descriptor: type=CUDNN_BACKEND_(?:OPERATIONGRAPH|EXECUTION_PLAN))",
        r"GetErrorString|\(",
        *(reader.wanted for reader in readers if reader.wanted),
    ]
    # Most records of a log are of the graph API's other calls, so those are turned away first.
    return re.compile(
        r"CuDNN \(v(?:(?<=[WE]! CuDNN \(v)|[78]\d{3}\) function cudnnBackendExecuteInternal"
        rf"|[0-9 ]{{4,16}}\) function cudnn(?!Backend(?!Execute|Finalize))(?:{'|'.join(calls)}))"
    )


@dataclass
class _Thread:
    call: LoggedCall | None = None  # its latest call about a whole operation
    record: Record | None = None  # of that call, until it is taken back
    text: str = ""  # of that record
    earlier_success: int = -1  # of that operation, in case this call turns out to have failed
    search: Search | None = None  # for an engine, if its latest calls were one
    unsettled: Failure | None = None  # a failed status, or a traceback whose meaning the next record may show


class LogReader:
    def __init__(self, observed: Observed, readers: Sequence[Reader]) -> None:
        self._observed = observed
        self._readers = readers
        self._wanted = _wanted(self._readers)
        self._earlier: deque[str] = deque()
        self._executing: Entry | None = None
        self._ruined: set[str | None] = set()
        self._calls = KnownCalls(observed, self._readers)
        self._graph_json = GraphJsonFinder()
        self._waiting = ""  # from a record whose graph's JSON has not come yet
        self._threads: dict[tuple[str, str] | None, _Thread] = defaultdict(_Thread)

    def read(self, records: str) -> None:
        """Whole records, as cuDNN writes them."""
        observed, first = self._observed, HEADER.search(records)
        if first is None:
            return
        if observed.records < _MOST_REMEMBERED:  # past that, only "many" matters
            observed.records += records.count("! CuDNN (v")
            observed.null_gpu |= "GPU=NULL" in records
        if observed.device is None and (device := _DEVICE.search(records, 0, _SEARCHED_FOR_DEVICE)):
            observed.device = int(device[1])
        observed.note_version(Record(first, "").version)
        observed.has_arguments = observed.has_arguments or "I! CuDNN" in records
        self._search(self._waiting + records, more_comes=True)

    def _search(self, records: str, more_comes: bool) -> None:
        observed, self._waiting = self._observed, ""
        for match in self._wanted.finditer(records):
            if match[1]:  # half of all matches, and all that it can say is this
                if self._executing:
                    self._executing.confirmed = True
            elif record := record_at(records, match.start() - 3):
                observed.moment += 1
                if record.owner is None and record.level != "I":
                    observed.lose(_CUT_SHORT)
                if len(self._threads) > _MOST_REMEMBERED:
                    self._settle_all()
                record.find_graph_json = partial(
                    self._graph_json.of, text=records, position=match.start(), more_comes=more_comes
                )
                try:
                    if record.is_overlong:
                        complete_overlong(record, records, match.start(), more_comes)
                    # What is still cut off is a plan, whose graph was logged whole when it was built.
                    if not record.is_overlong or record.is_execution:
                        self._follow(record, self._threads[record.owner], records, match.start())
                except NotYetError:
                    records, self._waiting = records[: match.start() - 3], records[match.start() - 3 :]
                    break
                finally:
                    record.find_graph_json = None  # or a thread's latest record would keep its whole batch alive
        self._earlier.append(records)
        while sum(map(len, self._earlier)) - len(self._earlier[0]) > _LOOK_BACK:
            self._earlier.popleft()

    def finish(self) -> None:
        if self._waiting:
            self._search(self._waiting, more_comes=False)
        if self._earlier and not _WHOLE_END.search(self._earlier[-1].rstrip()[-400:]):
            self._observed.lose(_CUT_SHORT)
        self._settle_all()

    def _settle_all(self) -> None:
        for thread in self._threads.values():
            self._settle(thread)
        self._threads.clear()

    def _settle(self, thread: _Thread) -> None:
        if thread.unsettled:
            self._observed.fail(thread.unsettled)
        thread.unsettled = None

    def _follow(self, record: Record, thread: _Thread, text: str, position: int) -> None:
        if record.function == "cudnnGetErrorString":
            self._asked_about(thread, logged_status(record.fields.get("status", "")))
        elif (returned := record.returned) == SUCCESS:
            note_device(record, self._observed)
        elif record.level != "I" or returned:
            context = tracebacks.context_of(record, text, position - 3)
            if context.arguments is None and self._earlier and self._observed.has_arguments:
                before = "".join(self._earlier) + text[: position - 3]
                context = tracebacks.context_of(record, before, len(before))
            self._complaint(record, thread, context)
        else:
            self._settle(thread)
            self._call(record, thread)

    def _asked_about(self, thread: _Thread, status: str | None) -> None:
        """A program asks for a status's name when it has met that status."""
        failure = thread.unsettled
        if failure is None or status is None or "Backend" in (failure.attempt.call or ""):
            return
        subject = failure.described.subject
        if subject.pass_ is None and not (subject.has_sizes and subject.has_alternatives):
            failure.searching = False

    def _call(self, record: Record, thread: _Thread) -> None:
        observed = self._observed
        internal = record.function == "cudnnBackendExecuteInternal"
        if internal and thread.call and thread.record and thread.record.is_execution:
            if thread.call.entry:
                thread.call.entry.confirmed = True
            return  # only where the outer call showed no descriptors, as early versions of 8 do, does it count
        call = self._calls.call_in(record)
        if call and call.arguments.mark is not None:
            if len(observed.marks) < _MOST_REMEMBERED:
                observed.marks.add(call.arguments.mark)
            return
        thread.record, thread.text, thread.call = record, record.text, call
        if record.is_execution or internal:
            self._executing = call.entry if call else None
            observed.last_execution[record.process] = observed.moment
        if call is None or call.entry is None:
            return
        observed.latest, entry = call.execution, call.entry
        if call.arguments.null:
            observed.state("null-pointer", call=record.function, argument=call.arguments.null)
        if record.owner is None and not isinstance(call.execution.subject, Problem):
            entry.cut_short = True
        elif record.is_execution or internal:
            entry.executions[call.execution] += 1
            thread.earlier_success, entry.last_success, entry.confirmed = entry.last_success, observed.moment, False
        elif _builds(record):
            entry.accepted += 1
            entry.described = call.arguments.described
        if isinstance(call.execution.subject, Problem):
            thread.search = follow(thread.search, entry.planning, record, (call.execution.id, call.execution.knobs))

    def _complaint(self, record: Record, thread: _Thread, context: tracebacks.Context) -> None:
        """A traceback, or a status other than SUCCESS. One call can log both."""
        call, status = tracebacks.call_of(record), tracebacks.status_of(record, context)
        if thread.unsettled and thread.unsettled.attempt.call == call and not thread.unsettled.attempt.reason:
            thread.unsettled = None
        self._settle(thread)
        if tracebacks.recovered(record, context, self._readers) and call != ENGINE_SEARCH:
            self._recovered(record, context)
            return
        failed = self._failed_call(context.arguments, call, thread)
        if context.arguments and thread.record and context.arguments.text == thread.record.text:
            self._take_back(thread)
        process = record.process
        if process in self._ruined:
            self._observed.notices["Later failures of a process whose kernel had faulted are left out."] = None
            return
        if is_kind(status, "EXECUTION_FAILED") and record.level != "I":
            self._ruined.add(process)
        described = failed.arguments.described if failed else Described(subject_of_call(call, self._readers))
        attempt = _failed_attempt(record, context, failed.arguments if failed else None)
        searching = tracebacks.may_be_a_search(record, status, self._readers)
        thread.unsettled = Failure(described, attempt, searching, moment=self._observed.moment, process=process)

    def _failed_call(self, arguments: Record | None, call: str, thread: _Thread) -> LoggedCall | None:
        if arguments is None:
            return thread.call if call in (ENGINE_SEARCH, "cudnnBackendFinalize") else None
        if thread.call and arguments.text == thread.text:
            return thread.call
        arguments.find_graph_json = self._graph_json.earlier
        of_a_search = call == "cudnnBackendFinalize" and _OF_A_SEARCH.search(arguments.text, 0, 200)
        return self._calls.call_in(arguments) or (thread.call if of_a_search else None)

    def _take_back(self, thread: _Thread) -> None:
        """The thread's latest call was counted as a success, and was none."""
        if thread.record and thread.call and (entry := thread.call.entry):
            if thread.record.is_execution and entry.executions[thread.call.execution]:
                entry.executions[thread.call.execution] -= 1
                entry.last_success = thread.earlier_success
            elif _builds(thread.record):
                entry.accepted -= 1
                if thread.search and builds_plan(thread.record):
                    thread.search.refuse_plan()
        thread.record = None

    def _recovered(self, record: Record, context: tracebacks.Context) -> None:
        observed = self._observed
        if (unloaded := unloaded_library(record.frames)) and len(observed.unloaded) < _MOST_REMEMBERED:
            observed.unloaded[unloaded] = None
        complaints = [frame for frame in record.frames if frame.status != SUCCESS]
        if not complaints:
            return
        cause = innermost(complaints) or complaints[0]
        first = Recovery(cause.status, cause.reason, shorten(record.text, _MOST_TRACE), 0)
        so_far = observed.recoveries.get(record.function, first)
        if len(observed.recoveries) < _MOST_REMEMBERED:
            observed.recoveries[record.function] = so_far._replace(lines=so_far.lines + len(complaints))
        if (
            record.level == "E"
            and context.arguments is None
            and (subject := subject_of_call(record.function, self._readers)).pass_
        ):
            observed.entry(Described(subject))


def _failed_attempt(record: Record, context: tracebacks.Context, arguments: Arguments | None) -> Attempt:
    call, status = tracebacks.call_of(record), tracebacks.status_of(record, context)
    outcome: Outcome = "crashed" if is_kind(status, "EXECUTION_FAILED") else "refused"
    cause = commonest(record.text) if call == ENGINE_SEARCH and record.frames else innermost(record.frames)
    # A search's own status says nothing, and a part that did not load hides behind a general one.
    if cause and (call == ENGINE_SEARCH or "SUBLIBRARY" in cause.status):
        status = cause.status
    arguments = arguments or Arguments(Described(), "graph" if "Backend" in call else "legacy")
    return Attempt(
        arguments.api,
        outcome,
        arguments.id,
        record.version,
        None if status == SUCCESS else status,
        None if call == UNKNOWN_CALL else call,
        cause.reason if cause else None,
        knobs=arguments.knobs,
        trace="\n\n".join(shorten(each.text, _MOST_TRACE) for each in (context.arguments, record) if each),
        logged=True,
    )


def _builds(record: Record) -> bool:
    return record.function.endswith("WorkspaceSize") or builds_plan(record)
