"""Changes that suit any operation, and the sifting of an operation's own."""

from dataclasses import replace

from cudnndiag.core.results.evidence import Attempt, Environment
from cudnndiag.core.results.finding import Candidate
from cudnndiag.core.subjects import Problem
from cudnndiag.ops.registry import runnable

_MOST_CHANGES = 5


def is_clear(problem: Problem, environment: Environment) -> bool:
    return any(not runnable(problem).obstacles(problem, api, environment) for api in problem.apis)


def single_changes(problem: Problem, environment: Environment) -> list[Candidate]:
    return [each for each in runnable(problem).variations(problem) if is_clear(each.problem, environment)]


def completed(candidate: Candidate, environment: Environment) -> Candidate:
    """With further changes while other obstacles remain, since mending one of two faults proves nothing."""
    operation = runnable(candidate.problem)
    for _ in range(_MOST_CHANGES):
        problem = candidate.problem
        remaining = [
            operation.obstacles(problem, api, environment) or operation.pitfalls(problem) for api in problem.apis
        ]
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


def with_heuristics(problem: Problem) -> Candidate:
    if problem.api == "legacy":
        call = "take the first successful result of cudnnGetConvolution*Algorithm_v7"
        return Candidate("let cuDNN choose the algorithm", problem.unpinned(), call)
    return Candidate(
        "let cuDNN choose the engine", problem.unpinned(), "take the first result of the heuristics that builds"
    )


def with_attempt(problem: Problem, attempt: Attempt, remark: str) -> Candidate:
    """Pin the algorithm or engine of an attempt that worked."""
    assert attempt.api is not None and attempt.id is not None
    pinned = problem.through(attempt.api, attempt.id)
    return Candidate(f"use {attempt.label(problem.pass_)}{remark}", pinned, runnable(problem).pinning(problem, attempt))
