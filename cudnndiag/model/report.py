"""The result of every diagnosing command."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from cudnndiag.model.errors import InputError
from cudnndiag.model.evidence import Case, Environment
from cudnndiag.model.finding import Finding
from cudnndiag.model.words import listing, shorten

SCHEMA_VERSION = 1
FORMATS = ("text", "markdown", "json", "junit")
EXIT_CODES = {"ok": 0, "failed": 1, "undetermined": 3}
# Called during long work with what is being done, how much of it is done, and of how much.
Progress = Callable[[str, float, float | None], None]


def no_progress(what: str, done: float, total: float | None) -> None:
    pass


def tool_fault(what: str, error: BaseException) -> Finding:
    import traceback

    last_line = (str(error).strip() or "no message").splitlines()[-1]
    message = f"{what}: {type(error).__name__}: {shorten(last_line, 300)}"
    return Finding("tool-fault", message, severity="warning", trace="".join(traceback.format_exception(error)))


def worst(verdicts: Iterable[str]) -> str:
    """Nothing at all establishes nothing."""
    return min(verdicts, key=("failed", "undetermined", "ok").index, default="undetermined")


@dataclass
class Basis:
    """What a verdict rests on, beyond the report's own cases and findings. `model/verdict.py` weighs it."""

    target_named: bool = False  # the user asked for a prediction
    compared: int = 0  # right results of cases that the report does not list
    shows_work: bool = False  # the input shows cuDNN at work
    gaps: list[str] = field(default_factory=list)  # why something was not read or not done


@dataclass
class Report:
    verdict: str  # ok, failed or undetermined
    evidence: str  # executed, predicted, rules or log
    summary: str
    environment: Environment = field(default_factory=Environment)
    convolutions: list[Case] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # what a reader must know first, such as "nothing was executed"
    command: str | None = None  # reproduces this report
    other_environments: list[Environment] = field(default_factory=list)
    every_attempt: bool = False  # show the table of algorithms and engines
    interrupted: bool = False
    sections: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # further tables, by title
    basis: Basis = field(default_factory=Basis)

    def exit_code(self, fail_on: str = "error") -> int:
        if fail_on == "warning" and any(finding.severity == "warning" for finding in self.findings):
            return EXIT_CODES["failed"]
        return EXIT_CODES[self.verdict]

    def render(self, format: str = "text", fail_on: str = "error") -> str:
        """As text, markdown, json or junit."""
        # Looked up by name, so that plain data imports no renderer, and a run imports only the one it needs.
        if format not in FORMATS:
            raise InputError(f"a report's format is {listing(FORMATS, 'or')}, not {format!r}.")
        renderer = import_module(f"cudnndiag.render.as_{format}")
        return str(renderer.render(self, fail_on) if format == "junit" else renderer.render(self))
