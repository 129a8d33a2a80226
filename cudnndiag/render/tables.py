"""Tables as rows of cells, with the headings first."""

from typing import Any

from cudnndiag.core.cudnn.status import PREFIX
from cudnndiag.core.results.evidence import Attempt, Case
from cudnndiag.core.words import shorten, size
from cudnndiag.render.cases import outcome_word

Rows = list[list[str]]


def _standing(attempt: Attempt) -> str:
    if attempt.blocked and attempt.outcome not in ("refused", "skipped"):
        return "the first choice, but PyTorch blocks it" if attempt.first_choice else "PyTorch blocks it"
    return "a framework's pick" if attempt.picked else ""


def attempt_rows(case: Case, versions: bool) -> Rows:
    rows = [["cuDNN", "", "outcome", "error", "workspace", "time", "deterministic", "remark"]]
    for attempt in sorted(case.attempts, key=lambda each: (each.api != "legacy", (each.id or 0) * versions)):
        check, ran = attempt.check, attempt.outcome in ("ok", "wrong", "predicted") and attempt.by == "cudnn"
        remark = attempt.reason or attempt.unchecked or (attempt.status or "").removeprefix(PREFIX)
        if attempt.shortage:
            remark = f"needs {size(attempt.shortage.needed)}, has {size(attempt.shortage.available)}"
        rows.append(
            [
                attempt.cudnn_version or "",
                attempt.label(case.subject.pass_),
                outcome_word(attempt),
                "" if check is None else "NaN" if check.nan or check.unwritten else f"{check.max_error:.3g}",
                "" if attempt.workspace is None else size(attempt.workspace),
                "" if attempt.time_ms is None else f"{attempt.time_ms:.3f} ms",
                ("yes" if attempt.deterministic else "no") if ran else "",
                _standing(attempt) or ("" if ran else shorten(remark, 70)),
            ]
        )
    return rows if versions else [row[1:] for row in rows]


def section_rows(entries: list[dict[str, Any]]) -> Rows:
    columns = list(dict.fromkeys(key for entry in entries for key in entry))

    def cell(value: object) -> str:
        return "" if value is None else ("yes" if value else "no") if isinstance(value, bool) else str(value)

    return [
        [name.replace("_", " ") for name in columns],
        *([cell(entry.get(name)) for name in columns] for entry in entries),
    ]
