"""Answers to a text that holds no error which a reader knows, from what its people tell."""

from collections.abc import Iterator
from dataclasses import replace

from cudnndiag.core.cudnn.status import version_tuple
from cudnndiag.core.faults.known_fault import all_faults
from cudnndiag.core.resources import table
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.words import dotted
from cudnndiag.logs.observed import Observed
from cudnndiag.ops.causes import finding_from
from cudnndiag.ops.fault_findings import fixes_of
from cudnndiag.rules.texts.answers import suspects, versions
from cudnndiag.rules.texts.answers.causes import add_named_cures
from cudnndiag.rules.texts.answers.situation import Situation


def told_faults(situation: Situation) -> Iterator[Finding]:
    """Known faults whose call, type and version a report of wrong values names."""
    setup = situation.setup
    if "wrong_values" not in setup.hints:
        return
    # People name the version that works too, and others name their own.
    named = [situation.in_use] if situation.in_use else map(version_tuple, setup.mentioned.get("cudnn", ()))
    latest_first = [dotted(each) for each in sorted(named, reverse=True)]
    for fault in all_faults():
        is_of_type = any(setup.hints & condition.values_of("dtype") for condition in fault.when)
        version = next((each for each in latest_first if fault.affects(each, situation.gpu[1])), None)
        if fault.call in setup.calls and is_of_type and version:
            message = f"the likely cause is a known fault of cuDNN {version}: {fault.description}"
            details = [f"Source: {fault.source}.", "The text holds no log, so it does not show the sizes."]
            yield Finding("known-fault", message, details, "warning", fixes=fixes_of(fault, version), in_doubt=True)


def told_problem(observed: Observed, situation: Situation) -> Finding | None:
    if observed.complaint is None:
        return None
    entry = table("complaints")[observed.complaint.name]
    finding = finding_from(entry | {"severity": "warning"}, dict(observed.complaint.values))
    if not (entry.get("of_versions") and _by_the_versions(finding, situation)):
        add_named_cures(finding, situation)
    if alarm := observed.alarms.get("cudnn"):
        finding.details.append(alarm.line)
    finding.fixes = [replace(fix, is_guess=not fix.is_next_step) for fix in finding.fixes]
    return finding


def add_guesses(unread: Finding, observed: Observed, situation: Situation) -> None:
    """To an error of cuDNN whose words are missing, or are known to no reader."""
    problem = "unread error" if "cudnn" in observed.alarms else "untold error" if "talk" in observed.alarms else None
    if problem and not _by_the_versions(unread, situation):
        unread.fixes += suspects.of_problem(problem, situation)


def _by_the_versions(finding: Finding, situation: Situation) -> bool:
    cause = versions.of_the_system(situation) or versions.inferred(situation)
    if cause:
        finding.message = f"the likely cause is that {cause.message}"
        finding.details.append("No error in the text shows that, so it is inferred from the versions.")
        finding.fixes += [replace(fix, is_guess=True) for fix in cause.fixes]
    return cause is not None
