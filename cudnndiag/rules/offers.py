"""The fixes that a finding offers, each for every pass that it covers, or else the command to run next."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cudnndiag.core.results.diagnosis import Diagnosis
from cudnndiag.core.results.evidence import Attempt, Environment
from cudnndiag.core.results.finding import Candidate, Finding, Fix, Proof
from cudnndiag.core.subjects import Problem
from cudnndiag.ops.causes import usual_causes
from cudnndiag.ops.command_lines import command_of, command_of_case
from cudnndiag.ops.registry import operation_of

_MOST_CHANGES = 5
MOST_FIXES = 3
RUN_A_PROGRAM = "cudnndiag run -- python your_program.py"
FIND_THE_NAN = Fix(
    "find the operation that makes it", pytorch="torch.autograd.set_detect_anomaly(True)", is_next_step=True
)


def is_clear(problem: Problem, environment: Environment) -> bool:
    return any(not operation_of(problem).rules.obstacles(problem, api, environment) for api in problem.apis)


def single_changes(problem: Problem, environment: Environment) -> list[Candidate]:
    return [each for each in operation_of(problem).fixes.variations(problem) if is_clear(each.problem, environment)]


def completed(candidate: Candidate, environment: Environment) -> Candidate:
    """With further changes while other obstacles remain, since mending one of two faults proves nothing."""
    rules = operation_of(candidate.problem).rules
    for _ in range(_MOST_CHANGES):
        problem = candidate.problem
        remaining = [rules.obstacles(problem, api, environment) or rules.pitfalls(problem) for api in problem.apis]
        if not all(remaining) or not remaining[-1][0].candidates:
            break
        further = remaining[-1][0].candidates[0]
        candidate = replace(
            candidate,
            summary=f"{candidate.summary}, and {further.summary}",
            problem=further.problem,
            cudnn_call=f"{candidate.cudnn_call}; {further.cudnn_call}",
            pytorch=_in_turn(candidate.pytorch, further.pytorch, candidate.replaces_call),
            jax=_in_turn(candidate.jax, further.jax, candidate.replaces_call),
            replaces_call=candidate.replaces_call or further.replaces_call,
            changes_layer=candidate.changes_layer or further.changes_layer,
        )
    return candidate


def _in_turn(first: str | None, second: str | None, first_is_the_call: bool) -> str | None:
    """A step that came after the call would change nothing, so such a pair gets no line."""
    if first and second:
        return None if first_is_the_call else f"{first}; {second}"
    return first or second


def with_attempt(problem: Problem, attempt: Attempt, remark: str) -> Candidate:
    """Pin the algorithm or engine of an attempt that worked."""
    assert attempt.api is not None and attempt.id is not None
    pinned = problem.through(attempt.api, attempt.id)
    return Candidate(f"use {attempt.label(problem.pass_)}{remark}", pinned, pinned.how_to_pin)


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


def errata_file(diagnosis: Diagnosis) -> dict[str, Any] | None:
    """Every rule that the report's fixes offer. None if no fix offers one."""
    offered = [fix.errata for finding in diagnosis.findings for fix in finding.fixes if fix.errata]
    # Each file starts with its own rule, and goes on with those that all of them repeat.
    ordered = [file["rules"][0] for file in offered] + [rule for file in offered for rule in file["rules"][1:]]
    rules = {rule["rule_id"]: rule for rule in ordered}
    return offered[0] | {"rules": list(rules.values())} if offered else None


def add_ways_out(finding: Finding) -> None:
    if finding.severity == "error" and finding.cases:
        subject = finding.cases[0].conv
        finding.fixes += [
            fix for fix in operation_of(subject).fixes.ways_out(subject, finding) if fix not in finding.fixes
        ]


def add_next_steps(diagnosis: Diagnosis) -> None:
    for finding in diagnosis.findings:
        if finding.code == "earlier-fault" and diagnosis.command:
            finding.fixes = [
                replace(fix, command=fix.command and fix.command.replace(RUN_A_PROGRAM, diagnosis.command))
                for fix in finding.fixes
            ]
        needs_own_values = finding.bars_ok and any(
            each.needs_odd_values for case in finding.cases for each in case.suspects
        )
        if needs_own_values or (finding.code == "nan-loss" and not finding.fixes):
            verified = (diagnosis.command or RUN_A_PROGRAM).replace(" run ", " run --verify ", 1)
            _add(finding, "check cuDNN's results on the program's own tensors, and find the first NaN", verified)
            continue
        if (
            any(fix.command or not finding.cases for fix in finding.fixes if not (fix.is_guess or fix.is_way_out))
            or finding.severity == "note"
            or finding.code in ("nothing-logged", "program-failed", "values-unchecked")
        ):
            continue
        case = next((each for each in finding.cases if command_of_case(each)), None)
        if finding.category == "env" or finding.call == "cudnnCreate":
            _add(finding, "on that machine, check the installation and the GPU", "cudnndiag doctor")
        elif finding.category == "undetermined" or finding.code in ("wrong-result", "known-fault"):
            if finding.code == "execution-fault":
                finding.details += usual_causes(finding.status, finding.call)
            if case:
                pinned = any(problem.pinned is not None for problem in case.passes)
                summary = f"on that GPU, run the {operation_of(case.conv).wording.noun} alone"
                _add(finding, summary, f"{command_of_case(case)}{'' if pinned else ' --all'}")
            pasted = not finding.cites_log and finding.code != "known-fault"
            lacks_arguments = case is None and not any(each.conv.has_sizes for each in finding.cases)
            is_whole = any(each.to_replay for each in finding.cases if case is None)
            if (pasted or lacks_arguments) and diagnosis.command is None and not is_whole:
                blocking = "CUDA_LAUNCH_BLOCKING=1 " if finding.reported_late else ""
                _add(finding, "log the program, to see the call and its arguments", blocking + RUN_A_PROGRAM)


def _add(finding: Finding, summary: str, command: str) -> None:
    finding.fixes.append(Fix(summary, command, is_next_step=True))
