"""Judges what the worker measured, and keeps the attempts that are worth reporting."""

from dataclasses import fields, replace
from typing import Any

from cudnndiag.core.protocol import Measured
from cudnndiag.core.results.evidence import FAULTS, RUNS, Attempt, Check, Environment, Example, Outcome, Shortage, Stray
from cudnndiag.core.subjects import Problem, as_tuples
from cudnndiag.ops.registry import runnable

_FIELDS = {field.name for field in fields(Attempt)} - {"outcome", "check"}


def attempt_of(measured: Measured, problem: Problem, api: str, environment: Environment, on_gpu: bool) -> Attempt:
    operation, raw = runnable(problem), measured["outcome"]
    if raw == "accepted":
        return operation.by_rules(problem, api, environment)
    outcome: Outcome = "ok" if raw == "ran" else "predicted" if raw == "built" else raw
    known = {name: as_tuples(value) for name, value in measured.items() if name in _FIELDS}
    attempt = Attempt(api, outcome, cudnn_version=environment.cudnn_version, **known)
    if attempt.id is None and not attempt.step:
        attempt = replace(attempt, id=problem.pinned)
    attempt = replace(attempt, blocked=operation.is_blocked(problem, attempt, environment))
    if attempt.shortage:
        return replace(attempt, shortage=Shortage(*attempt.shortage))
    if raw == "ran":
        return _judged(problem, attempt, measured.get("check"))
    return attempt if on_gpu else operation.amended(problem, attempt)


def _judged(problem: Problem, attempt: Attempt, measured: dict[str, Any] | None) -> Attempt:
    if measured is None:
        return replace(attempt, unchecked=attempt.unchecked or "the worker sent no comparison")
    check = Check(**{name: as_tuples(value) for name, value in measured.items()})
    check = replace(
        check, example=check.example and Example(*check.example), strays=tuple(Stray(*stray) for stray in check.strays)
    )
    # Rounding may vary from run to run, unless determinism was asked for.
    if check.damaged or (check.varies and problem.deterministic):
        return replace(attempt, outcome="wrong", check=check)
    unchecked = None if check.informative else runnable(problem).why_uninformative(problem)
    return replace(attempt, check=check, unchecked=unchecked)


def relevant(attempts: list[Attempt], every: bool) -> list[Attempt]:
    """One attempt for each algorithm or engine. Without `every`, refusals on the way to a success are no news."""
    by_id: dict[tuple[str | None, int | None], Attempt] = {}
    for attempt in attempts:
        earlier = by_id.get((attempt.step, attempt.id))
        if earlier is None or (earlier.outcome in ("refused", "skipped") and attempt.outcome != "refused"):
            by_id[attempt.step, attempt.id] = attempt
    kept = list(by_id.values())
    ran = [attempt for attempt in kept if attempt.outcome in RUNS + FAULTS and not attempt.step]
    # Where PyTorch blocks the first choice, XLA and C programs still take it, so both are reported.
    first = next(iter(ran), None)
    picked = next((attempt for attempt in ran if not attempt.blocked), None)
    return [
        attempt if attempt.id is None else replace(attempt, picked=attempt is picked, first_choice=attempt is first)
        for attempt in kept
        if every or not ran or attempt in ran or attempt.step
    ]
