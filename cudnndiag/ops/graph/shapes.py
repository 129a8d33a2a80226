"""Why cuDNN refuses a node whose tensors do not fit together."""

import math
from collections.abc import Callable, Iterator

from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.tensor import Shape
from cudnndiag.core.words import commas
from cudnndiag.ops.graph.outline import Outline, OutlinedNode

Shapes = dict[str, Shape]  # by port
Mismatch = tuple[str, str]  # what is wrong, and what to do


def _matmul(shapes: Shapes) -> Iterator[Mismatch]:
    a, b, c = (shapes.get(port, ()) for port in "abc")
    if min(map(len, (a, b, c))) < 2:
        return
    if a[-1] != b[-2]:
        yield (
            f"the matrix product's A has {a[-1]:,} columns, but B has {b[-2]:,} rows",
            "give B as many rows as A has columns, or transpose it by swapping its last two sizes and strides",
        )
    elif c[-2:] != (a[-2], b[-1]):
        yield (
            f"the matrix product gives {a[-2]:,} rows and {b[-1]:,} columns, but C has {c[-2]:,} and {c[-1]:,}",
            f"describe C as [{commas((*c[:-2], a[-2], b[-1]))}]",
        )
    # Grouped-query attention multiplies batches of which one is a multiple of the other.
    for first, second in zip(a[:-2], b[:-2], strict=False):
        if min(first, second) > 0 and max(first, second) % min(first, second):
            yield f"A has a batch of {first:,}, and B one of {second:,}", "make the batch sizes equal, or one of them 1"


def _spread(small: str, large: str, shapes: Shapes) -> Iterator[Mismatch]:
    """Each size of `small` must be that of `large`, or 1."""
    for axis, (size, full) in enumerate(zip(shapes.get(small, ()), shapes.get(large, ()), strict=False)):
        if size not in (1, full):
            message = f"{small.upper()} has the size {size:,} on axis {axis}, where {large.upper()} has {full:,}"
            yield message, f"give {small.upper()} the size {full:,} or 1 on that axis"


def _pointwise(shapes: Shapes) -> Iterator[Mismatch]:
    for port in "xbt":
        yield from _spread(port, "y", shapes)


def _reduction(shapes: Shapes) -> Iterator[Mismatch]:
    return _spread("y", "x", shapes)


def _reshape(shapes: Shapes) -> Iterator[Mismatch]:
    before, after = (math.prod(shapes.get(port, (0,))) for port in "xy")
    if before and after and before != after:
        yield f"a reshape turns {before:,} elements into {after:,}", "give X and Y the same number of elements"


def _ranks(shapes: Shapes) -> Iterator[Mismatch]:
    operands = [(port.upper(), len(shape)) for port, shape in shapes.items() if port in ("a", "b", "c", "t", "x", "y")]
    for port, rank in operands[1:]:
        if rank != operands[0][1]:
            yield f"{operands[0][0]} has {operands[0][1]} axes, but {port} has {rank}", "add axes of size 1"


_RULES: dict[str, tuple[Callable[[Shapes], Iterator[Mismatch]], ...]] = {
    "MATMUL": (_ranks, _matmul),
    "POINTWISE": (_ranks, _pointwise),
    "REDUCTION": (_ranks, _reduction),
    "RESHAPE": (_reshape,),
}


def _of_node(node: OutlinedNode) -> Iterator[Finding]:
    shapes = {operand.port: operand.shape for operand in node.operands}
    sizes = ", ".join(f"{port.upper()} [{commas(shape)}]" for port, shape in shapes.items())
    for rule in _RULES.get(node.operation, ()):
        for message, remedy in rule(shapes):
            yield Finding("operand-shapes", message, [f"The node {node.name} has {sizes}."], fixes=[Fix(remedy)])


def mismatches(outline: Outline) -> list[Finding]:
    """Only for a lone node: the nodes of a larger graph were each accepted before it was put together."""
    return list(_of_node(outline.nodes[0]))[:1] if len(outline.nodes) == 1 else []
