"""Finds the reason for one failed attempt, and the records that show it, in the worker's own trace."""

from cudnndiag.core.cudnn.reasons import commonest, frames, innermost
from cudnndiag.core.protocol import Measured
from cudnndiag.core.words import shorten
from cudnndiag.logs.trace.records import Record, records_in

_MOST_RECORD = 6000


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
