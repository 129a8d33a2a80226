"""Finds the call that a traceback belongs to, and tells whether that call failed. The record's letter does not."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from cudnndiag.core.cudnn.status import SUCCESS, commonest, frames, innermost, is_kind
from cudnndiag.core.protocol import Measured
from cudnndiag.core.results.evidence import ENGINE_SEARCH
from cudnndiag.core.words import shorten
from cudnndiag.logs.reader import Reader
from cudnndiag.logs.records import Record, record_at, records_in

_MOST_CANDIDATES = 200
# As `Reader` has them, for any operation.
_HARMLESS_REASONS = ("HEUR_MODE_B does not support",)
_FINAL_REASONS = ("validateVariantPack", "plan.execute", "workSpaceSizeInBytes")
_MOST_RECORD = 6000


class Context(NamedTuple):
    arguments: Record | None = None
    returned: str | None = None
    reached_engine: bool = False


def call_of(record: Record) -> str:
    return ENGINE_SEARCH if record.function.startswith(ENGINE_SEARCH) else record.function


def context_of(record: Record, before: str, end: int) -> Context:
    """From the same thread's earlier records, which lie in `before` up to `end`."""
    returned, position = record.returned, end
    if call_of(record) == ENGINE_SEARCH:
        return Context(returned=returned)
    for _ in range(_MOST_CANDIDATES):
        position = before.rfind(f" function {record.function}() called:", 0, position)
        earlier = record_at(before, before.rfind("\n", 0, position) + 1) if position >= 0 else None
        if earlier is None:
            break
        if record.owner and earlier.owner not in (None, record.owner):
            continue
        if earlier.level != "I":
            break  # what lies before it belongs to an earlier call
        if earlier.returned is None:
            return Context(earlier, returned, _reached_engine(record, before, position, end))
        if returned:
            break
        returned = earlier.returned
    return Context(returned=returned)


def _reached_engine(record: Record, text: str, start: int, end: int) -> bool:
    for match in re.finditer(r"I! [^\n]* function cudnnBackendExecuteInternal", text[start:end]):
        internal = record_at(text, start + match.start())
        if internal and internal.owner == record.owner:
            return True
    return False


def status_of(record: Record, context: Context) -> str:
    """What the call returned, or else the outermost status of its traceback."""
    statuses = [frame.status for frame in record.frames if frame.status != SUCCESS]
    return context.returned or (statuses[-1] if statuses else SUCCESS)


def recovered(record: Record, context: Context, readers: Sequence[Reader]) -> bool:
    status = status_of(record, context)
    if record.level == "E" and not record.frames and not context.returned:
        return False  # cut off before its first line
    if context.returned or status == SUCCESS:
        return status == SUCCESS
    reasons = [frame.reason for frame in record.frames if frame.status != SUCCESS]
    harmless = chain(_HARMLESS_REASONS, *(reader.harmless_reasons for reader in readers))
    if "Destroy" in record.function or any(words in reasons[-1] for words in harmless):
        return True
    if any("getHeurFunc" in reason for reason in reasons) and is_kind(status, "NOT_INITIALIZED"):
        return True
    if _gives_up(reasons[-1], readers):
        return False
    probes = [words for reader in readers for words in reader.probe_reasons]
    is_a_probe = any(words in reason for words in probes for reason in reasons)
    return is_kind(status, "NOT_SUPPORTED") and (context.reached_engine or is_a_probe)


def may_be_a_search(record: Record, status: str | None, readers: Sequence[Reader]) -> bool:
    """Whether a healthy program logs the same on its way to an engine."""
    if call_of(record) == ENGINE_SEARCH:
        return True
    if "Algorithm" in record.function:
        return not is_kind(status, "BAD_PARAM", "EXECUTION_FAILED")
    gave_up = record.is_execution and any(_gives_up(frame.reason, readers) for frame in record.frames[-1:])
    return is_kind(status, "NOT_SUPPORTED") and not gave_up


def _gives_up(reason: str, readers: Sequence[Reader]) -> bool:
    final = chain(_FINAL_REASONS, *(reader.final_reasons for reader in readers))
    return any(words in reason for words in final)


def failure_in(trace: str, attempt: Measured) -> Measured:
    """The fields of the attempt that the trace improves on. Without a trace, cuDNN's last error text serves."""
    records = list(records_in(trace))
    call = attempt.get("call")
    own = [record for record in records if record.function.startswith(call)] if call else records
    complaints = [record for record in own if record.level != "I"] if call else []
    said = attempt.get("reason") or ""
    if attempt.pop("no_engine", False):
        cause = commonest("\n".join(record.text for record in complaints) or said)
        return {
            "status": cause.status if cause else None,
            "reason": cause.reason if cause else None,
            "trace": _shown(complaints[:1]),
        }
    found: Measured = {}
    logged = complaints[-1].frames if complaints else []
    if cause := innermost(logged or frames(said)):
        found["reason"] = cause.reason
    elif "CUDNN_STATUS_SUCCESS" in said and call:
        found["reason"] = None
    elif call:
        found["reason"] = shorten(" ".join(said.split()), 400) or None
    with_arguments = [record for record in own if record.level == "I" and record.returned is None]
    if not call and attempt["outcome"] == "ran":
        with_arguments = [record for record in with_arguments if record.is_execution]
    found["trace"] = _shown(with_arguments[-1:] + complaints[-1:])
    return found


def _shown(records: list[Record]) -> str:
    return "\n\n".join(shorten(record.text, _MOST_RECORD) for record in records)
