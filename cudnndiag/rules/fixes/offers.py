"""Candidates to fixes: one fix serves every pass that a finding covers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.results.finding import Candidate, Finding, Fix, Proof
from cudnndiag.core.results.report import Report
from cudnndiag.core.subjects import Problem
from cudnndiag.ops.command_lines import command_of
from cudnndiag.ops.registry import operation_of
from cudnndiag.rules.fixes.candidates import completed, is_clear

MOST_FIXES = 3


def grouped(finding: Finding, failing: Sequence[Problem], environment: Environment) -> list[list[Candidate]]:
    """The same change to several passes forms a group. Groups that leave the layer's result as it is come first."""
    groups: dict[str, dict[Problem, Candidate]] = {}
    for candidate in finding.candidates:
        if candidate.problem not in failing:
            whole = completed(candidate, environment)
            if finding.category != "alloc" and whole.problem.workspace is not None:
                summary = f"{whole.summary}, with the workspace that it then asks for"
                whole = replace(whole, summary=summary, problem=whole.problem.with_own_workspace())
            groups.setdefault(candidate.summary, {}).setdefault(whole.problem, whole)
    distinct: dict[frozenset[Problem], list[Candidate]] = {}
    for group in groups.values():
        distinct.setdefault(frozenset(group), list(group.values()))
    return sorted(distinct.values(), key=lambda group: any(each.changes_layer for each in group))


def fix_from(group: list[Candidate], proof: Proof, context: Sequence[str] = ()) -> Fix:
    # One pass may need a further change that the others do not.
    fullest = max(group, key=lambda candidate: len(candidate.summary))
    command = command_of([candidate.problem for candidate in group], context) or None
    return Fix(
        fullest.summary, command, proof, fullest.changes_layer, fullest.cudnn_call, fullest.pytorch, jax=fullest.jax
    )


def offer_untested(
    finding: Finding, failing: Sequence[Problem], environment: Environment, context: Sequence[str] = ()
) -> None:
    """Where nothing is run: the candidates that break no rule. A guess at an unknown cause is not offered."""
    groups = grouped(finding, failing, environment) if finding.code != "undetermined" else []
    sound = [group for group in groups if all(is_clear(candidate.problem, environment) for candidate in group)]
    finding.fixes += [fix_from(group, "untested", context) for group in sound[:MOST_FIXES]]
    finding.candidates = []
    add_ways_out(finding)


def errata_file(report: Report) -> dict[str, Any] | None:
    """Every rule that the report's fixes offer. None if no fix offers one."""
    offered = [fix.errata for finding in report.findings for fix in finding.fixes if fix.errata]
    # Each file starts with its own rule, and goes on with those that all of them repeat.
    ordered = [file["rules"][0] for file in offered] + [rule for file in offered for rule in file["rules"][1:]]
    rules = {rule["rule_id"]: rule for rule in ordered}
    return offered[0] | {"rules": list(rules.values())} if offered else None


def add_ways_out(finding: Finding) -> None:
    if finding.severity == "error" and finding.cases:
        subject = finding.cases[0].subject
        finding.fixes += [fix for fix in operation_of(subject).ways_out(subject, finding) if fix not in finding.fixes]
