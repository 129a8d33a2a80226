"""Any graph, as the rest of cudnndiag sees it."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from cudnndiag.core.cudnn.status import is_kind
from cudnndiag.core.results.evidence import Attempt, Environment
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.subjects import Subject
from cudnndiag.core.words import commas, listing, plural
from cudnndiag.graph.graph import Graph, GraphTensor
from cudnndiag.graph.nodes import not_lowerable
from cudnndiag.ops.graph import inputs, shapes
from cudnndiag.ops.graph.outline import Operand, Outline
from cudnndiag.ops.graph.records import as_misaligned
from cudnndiag.ops.interface import RunnableOperation
from cudnndiag.rules.attempts.pointers import misaligned_pointer

_MOST_NAMES = 4
_MOST_TENSORS = 3


def _stored(subject: Graph | Outline) -> list[GraphTensor | Operand]:
    if isinstance(subject, Graph):
        return [tensor for tensor in subject.tensors if tensor.on_device]
    return [operand for node in subject.nodes for operand in node.operands if operand.on_device]


def _misaligned(graph: Graph) -> list[Finding]:
    pointers = (as_misaligned(tensor) for tensor in graph.tensors if tensor.misaligned)
    return [misaligned_pointer(pointer) for pointer in pointers if not pointer.tolerated]


class GraphOperation(RunnableOperation[Graph | Outline, Graph]):
    noun, unit, title = "graph", "graph", "Graphs"
    checks_values = False

    def identity(self, subject: Graph | Outline) -> Subject:
        # A plan that was saved and loaded again, as XLA's are, has its nodes in another order.
        if isinstance(subject, Outline):
            return Outline(tuple(sorted(subject.nodes)))
        return subject.without_arguments().but(nodes=tuple(sorted(subject.nodes, key=repr)))

    def outline(self, subject: Graph | Outline, assumed: Collection[str] = ()) -> str:
        names = [node.name for node in subject.nodes]
        nodes = ", ".join(names)
        if len(names) > _MOST_NAMES:
            kinds = Counter(node.operation.lower().replace("_", " ") for node in subject.nodes)
            nodes = f"{plural(len(names), 'node')} ({', '.join(f'{count} {kind}' for kind, count in kinds.items())})"
        tensors = list(dict.fromkeys(f"{each.dtype} [{commas(each.shape)}]" for each in _stored(subject)))
        return "  ".join([nodes, *tensors[:_MOST_TENSORS], *["..."] * (len(tensors) > _MOST_TENSORS)])

    def to_json(self, subject: Graph | Outline, assumed: Collection[str] = ()) -> dict[str, Any]:
        return {
            "nodes": [node.name for node in subject.nodes],
            "tensors": [{"dtype": each.dtype, "shape": each.shape} for each in _stored(subject)],
        }

    def explain(self, subject: Graph | Outline, attempt: Attempt, environment: Environment) -> list[Finding]:
        if isinstance(subject, Outline) and attempt.call == "cudnnBackendFinalize":
            return shapes.mismatches(subject)
        return []

    def assumptions(self, problem: Graph) -> str:
        return inputs.assumptions(problem)

    def answer_unasked(self, problem: Graph, api: str, environment: Environment, on_gpu: bool) -> Attempt | None:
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

    def obstacles(self, problem: Graph, api: str, environment: Environment) -> list[Finding]:
        return _misaligned(problem)

    def cause_of_fault(self, problem: Graph, attempt: Attempt) -> Finding | None:
        return next(iter(_misaligned(problem)), None)


OPERATION = GraphOperation()
