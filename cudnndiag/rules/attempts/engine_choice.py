"""Refusals that come from the choice of an algorithm or engine, and not from the problem."""

from cudnndiag.core.results.evidence import Attempt
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.subjects import Problem
from cudnndiag.ops.registry import runnable
from cudnndiag.rules.fixes.candidates import with_heuristics


def pinned_refusal(problem: Problem, attempt: Attempt) -> Finding:
    """For a pinned algorithm or engine that cuDNN refuses where it accepts another."""
    knobs = " with these knobs" if problem.knobs else ""
    return Finding(
        "algorithm-limits" if problem.api == "legacy" else "engine-unavailable",
        f"{attempt.label(problem.pass_)}{knobs} does not take this {runnable(problem).noun}, though another does",
        ["Engine numbers differ between passes and between cuDNN versions."] if problem.api == "graph" else [],
    )


def ruled_out(problem: Problem, skipped: list[Attempt]) -> Finding:
    finding = Finding(
        "settings-exclude-all",
        "the settings rule out everything that could run this",
        list(dict.fromkeys(f"{attempt.label(problem.pass_)}: {attempt.reason}" for attempt in skipped))[:4],
    )
    finding.candidates = [with_heuristics(problem), *runnable(problem).relaxations(problem)]
    return finding
