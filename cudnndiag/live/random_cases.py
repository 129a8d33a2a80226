"""Seeded random problems. Each depends only on the seed and its number, so that any worker draws the same ones."""

from collections.abc import Mapping, Sequence
from random import Random

from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.subjects import Problem
from cudnndiag.ops.registry import layer_named

_TRIES_NEAR = 50


def draw(
    kind: str, seed: int, number: int, near: Sequence[Problem], fixed: Mapping[str, object], environment: Environment
) -> Problem:
    """`fixed` are options that every case keeps. With `near`, those problems come first, and then changes to them."""
    random = Random(f"{seed}/{number}")
    if near:
        return near[number].unpinned() if number < len(near) else _near(random, random.choice(near))
    problem: Problem = layer_named(kind).random_problem(random, fixed, environment)
    return problem


def _near(random: Random, problem: Problem) -> Problem:
    sizes = layer_named(problem.kind).sizes(problem)
    for _ in range(_TRIES_NEAR):
        changed = problem.unpinned()
        for size in random.sample(sizes, random.randint(1, 3)):
            value = size.get(changed)
            choices = (
                value - size.step,
                value + size.step,
                value // 2 // size.step * size.step,
                value * 2,
                size.simplest,
            )
            changed = size.set(changed, max(size.simplest, random.choice(choices)))
        if changed.well_formed:
            return changed
    return problem.unpinned()
