"""Holds a prediction against the least and the most memory that its target can have."""

from dataclasses import replace

from cudnndiag.core.results.evidence import Attempt, Environment, Shortage
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import size


def judged_by_memory(problem: Problem, attempt: Attempt, environment: Environment) -> Attempt:
    """What fits the least stands, what exceeds the most is refused, and what lies between is not predicted."""
    most = environment.memory_total
    # The worker passes over an engine whose workspace may not fit, in search of one that surely does.
    passed_over = attempt.shortage if attempt.shortage and attempt.shortage.of == "workspace" else None
    unknown = attempt.outcome == "skipped" and attempt.by == "rules"
    if most is None or not (attempt.outcome == "predicted" or passed_over or unknown):
        return attempt
    least = most if environment.memory_least is None else environment.memory_least
    workspace = max(problem.workspace or 0, passed_over.needed if passed_over else attempt.workspace or 0)
    if shortage := _shortage(problem.bytes, workspace, most):
        return replace(attempt, outcome="refused", shortage=shortage)
    if not unknown and (shortage := _shortage(problem.bytes, workspace, least)):
        reason = f"it needs {size(problem.bytes + workspace)}, and the target may have only {size(least)}"
        return replace(attempt, outcome="skipped", by="rules", reason=reason, shortage=shortage)
    return attempt


def _shortage(tensors: int, workspace: int, memory: int) -> Shortage | None:
    if tensors > memory:
        return Shortage("tensors", tensors, memory)
    return Shortage("workspace", workspace, memory - tensors) if tensors + workspace > memory else None
