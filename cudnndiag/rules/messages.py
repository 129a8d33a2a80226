"""Findings for what a text states outright: the messages of data/messages.toml, and the files that it shows loaded."""

from collections.abc import Iterator
from contextlib import suppress

from cudnndiag.model.finding import Finding, Fix
from cudnndiag.model.resources import table
from cudnndiag.model.words import listing
from cudnndiag.parse.observed import Observed, Statement


def stated(observed: Observed, others: list[Finding]) -> list[Finding]:
    """The other findings of the text, with those that it states, and less those that these explain."""
    entries = table("messages")
    unexplained = [each for each in others if each.category == "undetermined" and each.severity == "error"]
    findings, first_of_topic = list(_mixed_folders(observed)), dict[str, str]()
    explained = bool(findings)
    for statement in sorted(observed.statements, key=lambda each: list(entries).index(each.name)):
        entry = entries[statement.name]
        if entry.get("if_failed") and not unexplained:
            continue
        if first_of_topic.setdefault(entry.get("topic", statement.name), statement.name) == statement.name:
            findings.append(finding_of(statement, 1 if entry.get("if_failed") else observed.statements[statement]))
            explained |= entry.get("explains", False)
    if explained and unexplained:
        findings[0].cite_as(unexplained[0])
        others = [each for each in others if not any(each is other for other in unexplained)]
    return findings + others


def finding_of(statement: Statement, count: int = 1) -> Finding:
    entry, values = table("messages")[statement.name], dict(statement.values)
    finding = Finding(entry["code"], entry["message"].format(**values), severity=entry.get("severity", "error"))
    for detail in entry.get("details", ()):
        with suppress(KeyError):
            finding.details.append(detail.format(**values))
    finding.fixes, finding.count = [Fix(**fix) for fix in entry.get("fixes", ())], count
    return finding


def _mixed_folders(observed: Observed) -> Iterator[Finding]:
    for files in observed.loaded:
        # Two major versions have different file names, and can serve two frameworks in one process.
        by_major: dict[str, dict[str, list[str]]] = {}
        for name, folder in files.items():
            by_major.setdefault(name.rpartition(".")[2], {}).setdefault(folder, []).append(name)
        for folders in by_major.values():
            if len(folders) > 1:
                details = [f"{listing(names)} from {folder}" for folder, names in folders.items()]
                yield Finding("mixed-installation", f"the parts of cuDNN load from {len(folders)} folders", details)
