"""Candidates to fixes: one fix serves every pass that a finding covers."""

from collections.abc import Sequence
from dataclasses import replace

from cudnndiag.model.command import command_of
from cudnndiag.model.conv import Conv
from cudnndiag.model.finding import Candidate, Finding, Fix
from cudnndiag.rules.obstacles import completed, is_clear

MOST_FIXES = 3


def grouped(finding: Finding, failing: Sequence[Conv], sm: int | None) -> list[list[Candidate]]:
    """The same change to several passes forms a group. Groups that leave the layer's result as it is come first."""
    groups: dict[str, dict[Conv, Candidate]] = {}
    for candidate in finding.candidates:
        if candidate.conv not in failing:
            whole = completed(candidate, sm)
            if finding.category != "alloc" and whole.conv.workspace is not None:
                summary = f"{whole.summary}, with the workspace that it then asks for"
                whole = replace(whole, summary=summary, conv=whole.conv.but(workspace=None))
            groups.setdefault(candidate.summary, {}).setdefault(whole.conv, whole)
    distinct: dict[frozenset[Conv], list[Candidate]] = {}
    for group in groups.values():
        distinct.setdefault(frozenset(group), list(group.values()))
    return sorted(distinct.values(), key=lambda group: any(each.changes_layer for each in group))


def fix_from(group: list[Candidate], proof: str, context: Sequence[str] = ()) -> Fix:
    # One pass may need a further change that the others do not.
    fullest = max(group, key=lambda candidate: len(candidate.summary))
    command = command_of([candidate.conv for candidate in group], context)
    return Fix(fullest.summary, command, proof, fullest.changes_layer, fullest.cudnn_call, fullest.pytorch)


def offer_untested(finding: Finding, failing: Sequence[Conv], sm: int | None, context: Sequence[str] = ()) -> None:
    """Where nothing is run: the candidates that break no rule. A guess at an unknown cause is not offered."""
    groups = grouped(finding, failing, sm) if finding.code != "undetermined" else []
    sound = [group for group in groups if all(is_clear(candidate.conv, sm) for candidate in group)]
    finding.fixes += [fix_from(group, "untested", context) for group in sound[:MOST_FIXES]]
    finding.candidates = []
