"""Findings for what a text states outright: the messages of data/messages.toml, and the files that it shows loaded."""

from collections.abc import Iterator
from dataclasses import replace

from cudnndiag.core.resources import table
from cudnndiag.core.results.finding import Finding, errors_in
from cudnndiag.core.words import listing
from cudnndiag.logs.loader import loader_statement
from cudnndiag.logs.observed import Observed, add_places
from cudnndiag.ops.causes import finding_of
from cudnndiag.rules.offers import FIND_THE_NAN


def stated(observed: Observed, others: list[Finding]) -> list[Finding]:
    """The other findings of the text, with those that it states, and less those that these explain."""
    entries = table("messages")
    unexplained = [each for each in errors_in(others) if each.category == "undetermined"]
    findings, first_of_topic = list(_mixed_folders(observed)), dict[str, str]()
    once: dict[str, Finding] = {}
    explained = bool(findings)
    for statement in sorted(observed.statements, key=lambda each: list(entries).index(each.name)):
        entry = entries[statement.name]
        if entry.get("if_failed") and not unexplained:
            continue
        if statement.name in once:
            once[statement.name].count += observed.statements[statement]
            add_places(once[statement.name].where, observed.places.get(statement, ()))
        elif first_of_topic.setdefault(entry.get("topic", statement.name), statement.name) == statement.name:
            findings.append(finding_of(statement, 1 if entry.get("if_failed") else observed.statements[statement]))
            findings[-1].where = list(observed.places.get(statement, ()))
            explained |= entry.get("explains", False)
            if entry.get("once"):
                once[statement.name] = findings[-1]
    if explained and unexplained:
        findings[0].cite_as(unexplained[0])
        findings[0].where = findings[0].where or [place for each in unexplained for place in each.places]
        others = [each for each in others if not any(each is other for other in unexplained)]
    tells_of_nan = any(each.code == "nan-loss" for each in findings)
    return findings + list(_recoveries(observed)) + others + ([] if tells_of_nan else _nan_loss(observed))


def _nan_loss(observed: Observed) -> list[Finding]:
    # The gradients that a scaler has dealt with were judged where they arose.
    line = observed.nan_loss or (None if observed.hooked.scaled else observed.nan_gradient)
    if line is None or observed.hooked.bad:  # what --verify found says more
        return []
    message = "the program printed a loss or a gradient that is NaN or infinite"
    if not observed.hooked.verifying:
        details = [line, "A log holds no values, so it cannot show whether cuDNN is the cause."]
        return [Finding("nan-loss", message, details, "warning")]
    details = [line, "--verify did not see it begin, so look at the last layers and at the loss itself."]
    return [Finding("nan-loss", message, details, "warning", fixes=[FIND_THE_NAN])]


def _recoveries(observed: Observed) -> Iterator[Finding]:
    for statement in filter(None, map(loader_statement, observed.unloaded)):
        missing = finding_of(statement)
        # Some wheels lack the part that their own cuDNN looks for, and are whole.
        is_a_part = missing.code == "missing-library" and not any("tensor_ir" in value for _, value in statement.values)
        outcome = "so other engines ran, and some of those give wrong values" if is_a_part else "and may be slower"
        yield replace(
            missing, severity="warning", details=[f"cuDNN went on without it, {outcome}."], in_doubt=is_a_part
        )
    details = "cuDNN logs what it tried inside the call, so this is no failure. Each traceback line is counted."
    for call, (status, reason, trace, lines) in observed.recoveries.items():
        message = f"{call} logged a traceback and went on"
        yield Finding("recovered-error", message, [details], "note", status, call, reason, lines, trace=trace)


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
