"""Findings and their fixes. Each code's category and rank come from data/findings.toml."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from cudnndiag.model.conv import Conv
from cudnndiag.model.evidence import Attempt
from cudnndiag.model.reasons import tells
from cudnndiag.model.resources import table

SEVERITIES = ("error", "warning", "note")


@dataclass(frozen=True)
class Candidate:
    """A change that might be a fix, before anyone has tried it."""

    summary: str
    conv: Conv
    cudnn_call: str
    pytorch: str | None = None
    changes_layer: bool = False


@dataclass(frozen=True)
class Fix:
    summary: str
    command: str | None = None
    proof: str = "untested"
    changes_layer: bool = False
    cudnn_call: str | None = None
    pytorch: str | None = None
    errata: dict[str, Any] | None = None


@dataclass
class Finding:
    code: str
    message: str
    details: list[str] = field(default_factory=list)
    severity: str = "error"
    status: str | None = None
    call: str | None = None
    reason: str | None = None
    count: int = 1
    convolutions: list[int] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)
    trace: str = ""
    candidates: list[Candidate] = field(default_factory=list, repr=False)
    culprit: Attempt | None = field(default=None, repr=False)

    @property
    def category(self) -> str:
        return str(table("findings")[self.code]["category"])

    @property
    def rank(self) -> tuple[int, int]:
        return SEVERITIES.index(self.severity), _positions()[self.code]

    def cite_as(self, other: "Finding") -> None:
        self.status, self.call, self.reason, self.trace = other.status, other.call, other.reason, other.trace

    def citing(self, attempt: Attempt) -> "Finding":
        if attempt.by == "cudnn":
            self.status, self.call, self.reason = attempt.status, attempt.call, attempt.reason
        self.trace = attempt.trace
        return self


@cache
def _positions() -> dict[str, int]:
    return {code: position for position, code in enumerate(table("findings"))}


def merged(findings: list[Finding]) -> list[Finding]:
    """One finding for what several passes or APIs repeat, the gravest and most basic first."""
    distinct: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        # The words for an unexplained refusal differ with its status and reason, and trials will replace them.
        words = [] if finding.code == "undetermined" and finding.candidates else [finding.message, *finding.details]
        first = distinct.setdefault((finding.code, finding.severity, *words), finding)
        if first is not finding:
            first.convolutions += finding.convolutions
            first.candidates += finding.candidates
            first.fixes += [fix for fix in finding.fixes if fix.summary not in {own.summary for own in first.fixes}]
            if finding.status and (first.status is None or (tells(finding.reason) and not tells(first.reason))):
                first.cite_as(finding)
                first.message, first.details = finding.message, finding.details
    for finding in distinct.values():
        finding.convolutions = list(dict.fromkeys(finding.convolutions))
    return sorted(distinct.values(), key=lambda finding: finding.rank)
