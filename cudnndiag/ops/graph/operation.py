"""Any graph, as the rest of cudnndiag sees it."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from cudnndiag.core.cudnn.status import is_kind
from cudnndiag.core.faults.conditions import Traits
from cudnndiag.core.results.evidence import FAULTS, Attempt, Environment
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.tensor import Shape
from cudnndiag.core.words import commas, listing, plural
from cudnndiag.graph.graph import Graph, GraphTensor
from cudnndiag.graph.nodes import not_lowerable
from cudnndiag.ops.causes import misaligned_pointer
from cudnndiag.ops.graph.reader import Outline, OutlinedTensor, as_misaligned
from cudnndiag.ops.graph.traits import traits_of
from cudnndiag.ops.interface import Operation, Predictions, Rules, Wording

Shapes = dict[str, Shape]  # by port
Mismatch = tuple[str, str]  # what is wrong, and what to do
_MOST_NAMES = 4
_MOST_TENSORS = 3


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


def mismatches(outline: Outline) -> list[Finding]:
    """Only for a lone node: the nodes of a larger graph were each accepted before it was put together."""
    if len(outline.nodes) != 1:
        return []
    node = outline.nodes[0]
    shapes = {operand.port: operand.shape for operand in node.operands}
    sizes = ", ".join(f"{port.upper()} [{commas(shape)}]" for port, shape in shapes.items())
    for rule in _RULES.get(node.operation, ()):
        for message, remedy in rule(shapes):
            return [Finding("operand-shapes", message, [f"The node {node.name} has {sizes}."], fixes=[Fix(remedy)])]
    return []


def _stored(subject: Graph | Outline) -> list[GraphTensor | OutlinedTensor]:
    if isinstance(subject, Graph):
        return [tensor for tensor in subject.tensors if tensor.on_device]
    return [operand for node in subject.nodes for operand in node.operands if operand.on_device]


def _misaligned(graph: Graph) -> list[Finding]:
    pointers = (as_misaligned(tensor) for tensor in graph.tensors if tensor.misaligned)
    return [misaligned_pointer(pointer) for pointer in pointers if not pointer.tolerated]


def _has_reference(graph: Graph) -> bool:
    from cudnndiag.ops.graph.reference.formula import lacking_in  # reading a log needs none of it

    return lacking_in(graph) is None


class GraphWording(Wording[Graph | Outline]):
    noun, unit, title = "graph", "graph", "Graphs"

    def outline(self, subject: Graph | Outline, assumed: Collection[str] = ()) -> str:
        names = [node.name for node in subject.nodes]
        nodes = ", ".join(names)
        if len(names) > _MOST_NAMES:
            kinds = Counter(node.operation.lower().replace("_", " ") for node in subject.nodes)
            nodes = f"{plural(len(names), 'node')} ({', '.join(f'{count} {kind}' for kind, count in kinds.items())})"
        tensors = list(dict.fromkeys(f"{each.dtype} [{commas(each.shape)}]" for each in _stored(subject)))
        if len(tensors) > _MOST_TENSORS:
            tensors[_MOST_TENSORS:] = ["..."]
        return "  ".join([nodes, *tensors])

    def to_json(self, subject: Graph | Outline, assumed: Collection[str] = ()) -> dict[str, Any]:
        return {
            "nodes": [node.name for node in subject.nodes],
            "tensors": [{"dtype": each.dtype, "shape": each.shape} for each in _stored(subject)],
        }

    def assumptions(self, subject: Graph | Outline) -> str:
        from cudnndiag.ops.graph.inputs import assumptions

        return assumptions(subject, _has_reference(subject)) if isinstance(subject, Graph) else ""


class GraphRules(Rules[Graph | Outline, Graph]):
    def obstacles(self, problem: Graph, api: str, environment: Environment) -> list[Finding]:
        return _misaligned(problem)

    def has_reference(self, problem: Graph) -> bool:
        return _has_reference(problem)

    def explain(self, subject: Graph | Outline, attempt: Attempt, environment: Environment) -> list[Finding]:
        if isinstance(subject, Graph):
            return _misaligned(subject) if attempt.outcome in FAULTS else []
        return mismatches(subject) if attempt.call == "cudnnBackendFinalize" else []

    def traits(self, subject: Graph | Outline) -> Traits | None:
        return traits_of(subject) if isinstance(subject, Graph) else None


class GraphPredictions(Predictions[Graph]):
    def without_asking(self, problem: Graph, api: str, environment: Environment, on_gpu: bool) -> Attempt | None:
        if not (unknown := not_lowerable(problem)):
            return None
        reason = f"cudnndiag cannot build {listing(unknown[:_MOST_NAMES])}"
        return Attempt(api, "skipped", problem.engine, environment.cudnn_version, by="rules", reason=reason)

    def amended(self, problem: Graph, attempt: Attempt) -> Attempt:
        """Without a driver, runtime-compiled engines refuse everything, so only a bad descriptor is a sure answer."""
        if attempt.outcome == "predicted" and (found := _misaligned(problem)):
            return replace(attempt, outcome="refused", by="rules", reason=found[0].message)
        if attempt.outcome == "predicted" or is_kind(attempt.status, "BAD_PARAM"):
            return attempt
        reason = "runtime-compiled engines do not answer without a driver"
        return replace(attempt, outcome="skipped", by="rules", status=None, reason=reason)


OPERATION = Operation(GraphWording(), GraphRules(), GraphPredictions())
