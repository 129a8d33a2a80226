"""The words for a case, and the choice of cases to show, which every format shares."""

from cudnndiag.core.results.evidence import Attempt, Case
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.results.report import Report
from cudnndiag.core.results.where import Where, where_text
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import plural, shorten
from cudnndiag.ops.command_lines import command_of, layer_key
from cudnndiag.ops.registry import operation_of

_OUTCOMES = {"predicted": "predicted to run", "wrong": "WRONG", "crashed": "CRASHED", "timeout": "TIMED OUT"}


def outline(case: Case) -> str:
    return operation_of(case.subject).outline(case.subject, case.assumed)


def layer_line(case: Case) -> str:
    label = (
        "smallest"
        if case.minimized
        else shorten(case.name or where_text([Where(each.module) for each in case.where]), 100)
    )
    sizes = outline(case) or "sizes not shown"
    return f"{label}: {sizes}" if label and not sizes.startswith(f"{label} ") else sizes


def pass_name(case: Case) -> str:
    return operation_of(case.subject).pass_name(case.subject, case.assumed)


def layers(cases: list[Case]) -> list[list[Case]]:
    grouped: dict[object, list[Case]] = {}
    for case in cases:
        grouped.setdefault(layer_line(case), []).append(case)
    return list(grouped.values())


def commands(cases: list[Case]) -> list[str]:
    """One for each layer, where the cases' own commands differ in nothing but their pass."""
    joined: dict[tuple[Problem, tuple[str, ...]], list[Problem]] = {}
    for case in cases:
        for problem in case.passes if case.command else ():
            joined.setdefault((layer_key(problem), case.context), []).append(problem)
    return [command_of(problems, context) for (_, context), problems in joined.items()]


def outcome_word(attempt: Attempt) -> str:
    word = _OUTCOMES.get(attempt.outcome, attempt.outcome)
    if attempt.outcome == "ok" and not attempt.verified:
        return "ran"
    if attempt.by == "rules":
        return "unknown" if attempt.outcome == "skipped" else f"{word} (by rules)"
    return word


def pass_line(case: Case, versions: bool) -> str:
    """How one pass fared, in a few words for each API."""
    groups: dict[str, list[Attempt]] = {}
    for attempt in case.attempts:
        source = (
            ("logged" if attempt.logged else "here") if case.replay else attempt.cudnn_version if versions else None
        )
        label = " ".join(filter(None, (source, attempt.api)))
        groups.setdefault(label, []).append(attempt)
    parts = []
    for label, attempts in groups.items():
        by_word: dict[str, list[Attempt]] = {}
        for attempt in attempts:
            by_word.setdefault(outcome_word(attempt), []).append(attempt)
        told = [_told(case, word, alike, len(by_word) == 1) for word, alike in by_word.items()]
        parts.append((f"{label}: " if label else "") + ", ".join(told))
    if case.executions > len(case.attempts):
        parts.append(plural(case.executions, "execution"))
    return "; ".join([*parts, *filter(None, [case.replay])]) or "not executed"


def _told(case: Case, word: str, attempts: list[Attempt], alone: bool) -> str:
    named = [attempt for attempt in attempts if attempt.id is not None or attempt.step]
    if not named or (alone and word == "refused" and len(attempts) > 1):
        return word
    if len(named) > 2:
        return f"{len(named)} {'algorithms' if named[-1].api == 'legacy' else 'engines'} {word}"
    return " and ".join(dict.fromkeys(attempt.label(case.subject.pass_) for attempt in named)) + f" {word}"


def is_replay(report: Report) -> bool:
    """Its first environment is the log's, and the other this machine's."""
    return report.of_a_log and bool(report.other_environments)


def compares_versions(report: Report) -> bool:
    return not report.of_a_log and bool(report.other_environments)


def concerned(report: Report, finding: Finding) -> list[Case]:
    """The cases to name under a finding: none where the report has a single layer."""
    return [] if report.of_one_layer else finding.cases


def needs_attention(case: Case) -> bool:
    if case.expected:
        return bool(case.attempts) and not case.as_expected and not case.in_baseline
    return case.verdict != "ok"


def shown_layers(report: Report, most: int) -> tuple[list[list[Case]], int]:
    """The layers to list, and how many are left out. Of many, only those that need attention are listed."""
    every = layers(report.cases)
    if len(every) <= most:
        return every, 0
    notable = [layer for layer in every if any(map(needs_attention, layer))]
    notable.sort(key=lambda layer: all(case.verdict != "failed" for case in layer))
    listed = notable[:most] if notable or report.evidence != "log" else every[:most]
    return listed, len(every) - len(listed)
