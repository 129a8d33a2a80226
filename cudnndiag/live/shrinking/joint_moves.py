"""Moves for a shrinker that is stuck, because the failure needs a remainder, or sizes that fit each other."""

from collections.abc import Iterator, Sequence
from itertools import combinations, permutations

from cudnndiag.core.subjects import Problem
from cudnndiag.ops.interface import Size

_TILES = (4, 8, 16, 32, 64, 128)


def joint_moves(problem: Problem, sizes: Sequence[Size]) -> Iterator[Problem]:
    """The largest sizes come first, since they save the most."""
    movable = sorted((size for size in sizes if size.get(problem) > size.simplest), key=lambda size: -size.get(problem))

    def moved(*changes: tuple[Size, int]) -> Problem:
        changed = problem
        for size, value in changes:
            changed = size.set(changed, max(size.simplest, value // size.step * size.step))
        return changed

    def halved(size: Size) -> tuple[Size, int]:
        return size, size.get(problem) // 2

    # Kernels work in tiles, so a fault often needs only what is left over after the last whole one.
    for size in movable:
        value = size.get(problem)
        for smaller in sorted({value % tile + whole for tile in _TILES for whole in (0, tile)}):
            if size.simplest < smaller < value:
                yield moved((size, smaller))
    yield moved(*map(halved, movable))
    for pair in combinations(movable, 2):
        yield moved(*map(halved, pair))
    # A fault may need a product of sizes, which a cheaper one can make up.
    for lowered, raised in permutations(sizes, 2):
        if lowered in movable[:2]:
            yield moved(halved(lowered), (raised, max(2 * raised.get(problem), 1)))
    for pair in combinations(movable, 2):
        yield moved(*((size, size.get(problem) - size.step) for size in pair))
