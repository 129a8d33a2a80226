"""Follows cuDNN's log: what was planned and executed, and which call each traceback belongs to.

One search finds the few records that matter. The others are read only when a traceback points back at them.
"""

import re
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from cudnndiag.model.conv import Conv, Fragment
from cudnndiag.model.evidence import ENGINE_SEARCH, Attempt
from cudnndiag.model.finding import Finding
from cudnndiag.model.reasons import commonest, innermost, unloaded_library
from cudnndiag.model.status import SUCCESS, is_kind
from cudnndiag.model.words import shorten
from cudnndiag.parse import tracebacks
from cudnndiag.parse.assemble import Described, numbers
from cudnndiag.parse.descriptors import Arguments, arguments_of, pass_in
from cudnndiag.parse.loader import loader_failure
from cudnndiag.parse.observed import Entry, Failure, Observed, Way
from cudnndiag.parse.records import HEADER, UNKNOWN_CALL, Record, logged_status, record_at

_WANTED = re.compile(
    r"CuDNN \(v(?:(?<=[WE]! CuDNN \(v)|[78]\d{3}\) function cudnnBackendExecuteInternal|[\d ]{4,16}\) function cudnn(?:"
    r"(BackendExecute\(\) called:\ni! +status: type=\w+; val=CUDNN_STATUS_SUCCESS)|BackendExecute\("
    r"|Convolution|(?:Get|Find)Convolution(?:Forward|Backward|[2N]dForward)|AddTensor|GetErrorString|\("
    r"|(?:BackendFinalize|Create)\(\) called:\n(?:i! +compute_capability"
    r"|i! +(?:status: type=\w+; val=CUDNN_STATUS_(?!SUCCESS)"
    r"|descriptor: type=CUDNN_BACKEND_(?:OPERATION_CONV|OPERATIONGRAPH|EXECUTION_PLAN)))))"
)
# All that differs between two executions of one plan, but for the low bits that give a pointer's alignment.
_VARYING = re.compile(r"0x[0-9a-f]+(?=[0-9a-f]{2};)")
_WHOLE_END = re.compile(r"Process=\d+; Thread=[^\n]*\Z")
_CUT_SHORT = "A record of cuDNN's log is cut short, so the text does not show how that call ended."
_LOOK_BACK = 1 << 21
_MOST_REMEMBERED = 4096
_MOST_TRACE = 8000


class _Call(NamedTuple):
    arguments: Arguments
    entry: Entry | None
    way: Way


@dataclass
class _Thread:
    call: _Call | None = None  # its latest call about a whole convolution
    record: Record | None = None
    earlier_success: int = -1  # of that convolution, in case this call turns out to have failed
    unsettled: Failure | None = None  # a failed status, or a traceback whose meaning the next record may show


class LogReader:
    def __init__(self, observed: Observed) -> None:
        self._observed = observed
        self._earlier: deque[str] = deque()
        self._executing: Entry | None = None
        self._ruined: set[str | None] = set()
        self._known: dict[str, _Call | None] = {}
        self._threads: dict[tuple[str, str] | None, _Thread] = {}

    def read(self, records: str) -> None:
        """Whole records, as cuDNN writes them."""
        observed, first = self._observed, HEADER.search(records)
        if first is None:
            return
        if observed.records < _MOST_REMEMBERED:  # past that, only "many" matters
            observed.records += records.count("! CuDNN (v")
            observed.null_gpu |= "GPU=NULL" in records
        observed.note_version(Record(first, "").version)
        observed.has_arguments = observed.has_arguments or "I! CuDNN" in records
        for match in _WANTED.finditer(records):
            if match[1]:  # half of all matches, and all that it can say is this
                if self._executing:
                    self._executing.confirmed = True
            elif record := record_at(records, match.start() - 3):
                observed.moment += 1
                if record.owner is None and record.level != "I":
                    observed.lose(_CUT_SHORT)
                if len(self._threads) > _MOST_REMEMBERED:
                    self._settle_all()
                self._follow(record, self._threads.setdefault(record.owner, _Thread()), records, match.start())
        self._earlier.append(records)
        while sum(map(len, self._earlier)) - len(self._earlier[0]) > _LOOK_BACK:
            self._earlier.popleft()

    def finish(self) -> None:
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
        elif record.returned == SUCCESS:
            self._note_device(record)
        elif record.level != "I" or record.returned:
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
        if (
            failure
            and status
            and failure.described.conv == Fragment()
            and "Backend" not in (failure.attempt.call or "")
        ):
            failure.searching = False

    def _parsed(self, record: Record) -> _Call | None:
        key = _VARYING.sub("", record.text.rpartition("! Time: ")[0] or record.text)
        if key not in self._known:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            self._note_device(record)
            arguments = arguments_of(record)
            call = None
            if arguments:
                conv = arguments.described.conv
                whole = isinstance(conv, Conv) or (conv.pass_ is not None and conv.x is not None)
                entry = self._observed.entry(arguments.described) if whole and not arguments.virtual else None
                if entry and arguments.remark:
                    entry.remarks[arguments.remark] = None
                call = _Call(arguments, entry, Way(conv, arguments.api, arguments.id, arguments.knobs, record.version))
            self._known[key] = call
        return self._known[key]

    def _note_device(self, record: Record) -> None:
        environment, fields = self._observed.environment, record.fields
        self._observed.note_version(record.version)
        capability = numbers([fields.get(f"compute_capability_{part}") for part in ("major", "minor")]) or (0, 0)
        environment.sm = environment.sm or (numbers(fields.get("deviceVer")) or (0,))[0] // 10 or None
        environment.sm = environment.sm or 10 * capability[0] + capability[-1] or None
        environment.gpu = environment.gpu or fields.get("deviceName", "").strip('"')[:100] or None
        environment.memory_total = environment.memory_total or (numbers(fields.get("totalGlobalMem")) or (None,))[0]

    def _call(self, record: Record, thread: _Thread) -> None:
        observed = self._observed
        if record.function in ("cudnnAddTensor", "cudnnConvolutionBackwardBias"):
            shapes = [shape for section in record.sections if (shape := numbers(section.fields.get("dimA")))]
            added = record.function == "cudnnAddTensor"
            if len(shapes) == 2 and set(shapes[not added][2:]) == {1} and len(observed.biased) < _MOST_REMEMBERED:
                observed.biased.add(("fwd" if added else "wgrad", shapes[added]))
            return
        internal = record.function == "cudnnBackendExecuteInternal"
        if internal and thread.call and thread.record and thread.record.is_execution:
            if thread.call.entry:
                thread.call.entry.confirmed = True
            return  # only where the outer call showed no descriptors, as early versions of 8 do, does it count
        call = self._parsed(record)
        thread.record, thread.call = record, call
        if record.is_execution or internal:
            self._executing = call.entry if call else None
            observed.last_execution[record.owner and record.owner[0]] = observed.moment
        if call is None or call.entry is None:
            return
        observed.latest, entry = call.way, call.entry
        if call.arguments.null:
            message = f"{record.function} was given a null {call.arguments.null}"
            observed.say(Finding("null-pointer", message, call=record.function))
        if record.owner is None and isinstance(call.way.conv, Fragment):
            entry.cut_short = True
        elif record.is_execution or internal:
            entry.executions[call.way] += 1
            thread.earlier_success, entry.last_success, entry.confirmed = entry.last_success, observed.moment, False
        elif _builds(record):
            entry.accepted += 1
            entry.described = call.arguments.described

    def _complaint(self, record: Record, thread: _Thread, context: tracebacks.Context) -> None:
        """A traceback, or a status other than SUCCESS. One call can log both."""
        call, status = tracebacks.call_of(record), tracebacks.status_of(record, context)
        if thread.unsettled and thread.unsettled.attempt.call == call and not thread.unsettled.attempt.reason:
            thread.unsettled = None
        self._settle(thread)
        if tracebacks.recovered(record, context) and call != ENGINE_SEARCH:
            self._recovered(record, context)
            return
        if context.arguments and thread.record and context.arguments.text == thread.record.text:
            self._take_back(thread)
        process = record.owner and record.owner[0]
        if process in self._ruined:
            self._observed.notices["Later failures of a process whose kernel had faulted are left out."] = None
            return
        crashed = is_kind(status, "EXECUTION_FAILED")
        if crashed and record.level != "I":
            self._ruined.add(process)
        subject = self._parsed(context.arguments) if context.arguments else None
        if subject is None and call in (ENGINE_SEARCH, "cudnnBackendFinalize"):
            subject = thread.call  # the heuristics do not repeat the graph that they are about
        cause = commonest(record.text) if call == ENGINE_SEARCH and record.frames else innermost(record.frames)
        attempt = Attempt(
            subject.arguments.api if subject else "graph" if "Backend" in call else "legacy",
            "crashed" if crashed else "refused",
            subject.arguments.id if subject else None,
            record.version,
            cause.status
            if cause and (call == ENGINE_SEARCH or "SUBLIBRARY" in cause.status)
            else None
            if status == SUCCESS
            else status,
            None if call == UNKNOWN_CALL else call,
            cause and cause.reason,
            knobs=subject.arguments.knobs if subject else (),
            trace="\n\n".join(shorten(each.text, _MOST_TRACE) for each in (context.arguments, record) if each),
            logged=True,
        )
        described = subject.arguments.described if subject else Described(Fragment(pass_=pass_in(call)))
        thread.unsettled = Failure(described, attempt, tracebacks.may_be_a_search(record, status), process=process)
        thread.unsettled.moment = self._observed.moment

    def _take_back(self, thread: _Thread) -> None:
        """The thread's latest call was counted as a success, and was none."""
        if thread.record and thread.call and (entry := thread.call.entry):
            if thread.record.is_execution and entry.executions[thread.call.way]:
                entry.executions[thread.call.way] -= 1
                entry.last_success = thread.earlier_success
            elif _builds(thread.record):
                entry.accepted -= 1
        thread.record = None

    def _recovered(self, record: Record, context: tracebacks.Context) -> None:
        observed = self._observed
        if missing := loader_failure(unloaded_library(record.frames) or ""):
            missing.severity, missing.details = "warning", ["cuDNN went on without it, and may be slower for that."]
            observed.say(missing)
        complaints = [frame for frame in record.frames if frame.status != SUCCESS]
        if not complaints:
            return
        cause = innermost(complaints) or complaints[0]
        finding = Finding("recovered-error", f"{record.function} logged a traceback and went on", severity="note")
        finding.status, finding.call, finding.reason = cause.status, record.function, cause.reason
        finding.count, finding.trace = len(complaints), shorten(record.text, _MOST_TRACE)
        finding.details = ["The count is of traceback lines. They concern cuDNN's own attempts, not the call's result."]
        observed.say(finding)
        if record.level == "E" and context.arguments is None and pass_in(record.function):
            observed.entry(Described(Fragment(pass_=pass_in(record.function))))


def _builds(record: Record) -> bool:
    return (
        record.function.endswith("WorkspaceSize")
        or "descriptor: type=CUDNN_BACKEND_EXECUTION_PLAN" in record.text[:200]
    )
