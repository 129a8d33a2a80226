"""The result of every diagnosing command."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

from cudnndiag.core.errors import InputError
from cudnndiag.core.released import also_taking
from cudnndiag.core.results.comparison import Comparison
from cudnndiag.core.results.evidence import Case, Environment, Verdict
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.words import listing, plural, shorten
from cudnndiag.ops.registry import OPERATIONS

Evidence = Literal["executed", "predicted", "rules", "log"]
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


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Nothing at all establishes nothing."""
    return min(verdicts, key=("failed", "undetermined", "ok").index, default="undetermined")


class Aside(str):
    """A notice that does not qualify the verdict, or only repeats what another says. The short text leaves it out."""

    __slots__ = ()


@dataclass
class Basis:
    """What a verdict rests on, beyond the report's own cases and findings. `core/results/verdict.py` weighs it."""

    target_named: bool = False  # the user asked for a prediction
    compared: int = 0  # right results of cases that the report does not list
    shows_work: bool = False  # the input shows cuDNN at work
    replayed: str = ""  # how many operations a replay verified, in words
    gaps: list[str] = field(default_factory=list)  # why something was not read or not done


@also_taking("convolutions", lambda cases: {"cases": cases})
@dataclass
class Report:
    verdict: Verdict
    evidence: Evidence
    summary: str
    environment: Environment = field(default_factory=Environment)
    cases: list[Case] = field(default_factory=list)  # of every operation
    findings: list[Finding] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # what a reader must know first, such as "nothing was executed"
    command: str | None = None  # reproduces this report
    other_environments: list[Environment] = field(default_factory=list)
    every_attempt: bool = False  # show the table of algorithms and engines
    interrupted: bool = False
    sections: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # further tables, by title
    basis: Basis = field(default_factory=Basis)
    of_one_layer: bool = False  # the user named the layer, so its findings need not
    of_a_log: bool = False  # `environment` is what a log or a program's output shows, and not this machine's
    log_was_seen: bool = False  # the input is a short text, whose lines the user has read
    comparisons: list[Comparison] = field(default_factory=list)  # of each further cuDNN with the first

    def __post_init__(self) -> None:
        for finding in self.findings:
            finding.cases = finding.cases or [self.of(key)[at] for key, own in finding.positions.items() for at in own]

    @property
    def convolutions(self) -> list[Case]:
        return self.of("convolutions")

    @property
    def attentions(self) -> list[Case]:
        return self.of("attentions")

    def of(self, key: str) -> list[Case]:
        """The cases of one list of the JSON report, such as "attentions"."""
        return [case for case in self.cases if OPERATIONS[case.subject.kind].key == key]

    def number_cases(self) -> None:
        """Gives each finding the positions of its cases."""
        keys = [registration.key for registration in OPERATIONS.values()]
        places = {id(case): (key, position) for key in keys for position, case in enumerate(self.of(key))}
        for finding in self.findings:
            finding.positions = {key: [] for key in keys}
            for key, position in (places[id(case)] for case in finding.cases if id(case) in places):
                finding.positions[key].append(position)

    def exit_code(self, fail_on: str = "error") -> int:
        if fail_on == "warning" and any(finding.severity == "warning" for finding in self.findings):
            return EXIT_CODES["failed"]
        return EXIT_CODES[self.verdict]

    def __repr__(self) -> str:
        contents = f"{plural(len(self.findings), 'finding')}, {plural(len(self.cases), 'case')}"
        return f"<Report {self.verdict}: {shorten(self.summary, 200)} ({contents})>"

    def _repr_markdown_(self) -> str:
        """What a notebook shows."""
        return self.render("markdown")

    def render(self, format: str = "text", fail_on: str = "error", *, verbose: bool = False) -> str:
        """As text, markdown, json or junit. The text is short unless it is `verbose`; the others hold everything."""
        # Looked up by name, so that plain data imports no renderer, and a run imports only the one it needs.
        if format not in FORMATS:
            raise InputError(f"a report's format is {listing(FORMATS, 'or')}, not {format!r}.")
        renderer = import_module(f"cudnndiag.render.as_{format}")
        options: dict[str, dict[str, object]] = {"junit": {"fail_on": fail_on}, "text": {"verbose": verbose}}
        return str(renderer.render(self, **options.get(format, {})))
