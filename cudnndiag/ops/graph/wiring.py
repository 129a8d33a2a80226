"""Which node writes and which read each tensor of a graph, and where an attention lies in it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from cudnndiag.graph.dataflow import read_by, written_by
from cudnndiag.graph.graph import Graph, GraphTensor, Node

PRODUCTS = ("MATMUL", "CONVOLUTION_FORWARD", "CONVOLUTION_BACKWARD_DATA", "CONVOLUTION_BACKWARD_FILTER")


class Wiring:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.makers = {uid: node for node in graph.nodes for uid in written_by(node)}
        self.readers: dict[int | None, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for uid in read_by(node):
                self.readers[uid].append(node)
        self.products = [node for node in graph.nodes if node.operation in PRODUCTS]

    def maker_at(self, node: Node, port: str) -> Node | None:
        uid = node.port(port)
        return None if uid is None else self.makers.get(uid)

    def input_at(self, node: Node, port: str) -> GraphTensor | None:
        """The tensor at this port, if the caller fills it."""
        return None if self.maker_at(node, port) else self.graph.at(node, port)

    def factor_of(self, node: Node) -> GraphTensor | None:
        """The scalar that the node multiplies by."""
        factor = self.input_at(node, "B") if node.name == "mul" else None
        return factor if factor and math.prod(factor.shape) == 1 else None

    def after(self, node: Node) -> Iterator[Node]:
        """The chain of pointwise nodes and sums over heads that each take the last one's result as their X."""
        for _ in self.graph.nodes:  # which also ends a cycle
            result = next(written_by(node), None)
            readers = (each for each in self.readers[result] if each.port("X") == result and each.name != "gen index")
            onward = [each for each in readers if each.operation == "POINTWISE" or each.name == "reduction add"]
            if not onward:
                return
            node = min(onward, key=lambda each: each.operation)
            yield node

    def factors_after(self, node: Node) -> Iterator[tuple[Node, GraphTensor]]:
        """The scalars that its result is multiplied by before anything else happens to it."""
        for each in self.after(node):
            if factor := self.factor_of(each):
                yield each, factor
            elif each.operation != "REDUCTION":
                return

    @cached_property
    def scores(self) -> Node | None:
        """The product of an attention's queries and keys."""
        products = self.products if len(self.products) > 1 else []
        return next((each for each in products if any(later.name == "exp" for later in self.after(each))), None)

    @cached_property
    def given_stats(self) -> GraphTensor | None:
        """The statistics of the softmax that an attention's backward pass takes from its forward pass."""
        shifts = (node for node in self.after(self.scores) if node.name == "sub") if self.scores else ()
        terms = (self.input_at(node, "B") for node in shifts)
        return next((each for each in terms if each and each.on_device and each.shape[-1] == 1), None)

    @cached_property
    def sink(self) -> GraphTensor | None:
        """The extra score of each head that takes a share of an attention's weights."""
        for node in self.graph.nodes if self.scores else ():
            is_shifted = node.name == "sub" and self.given_stats and self.graph.at(node, "B") == self.given_stats
            if given := self.input_at(node, "B" if node.name == "max" else "X" if is_shifted else ""):
                return given
        return None
