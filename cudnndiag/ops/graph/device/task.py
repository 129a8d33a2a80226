"""Runs any graph once, on inputs that are safe. There is no reference for its values."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from cudnndiag.graph.graph import Graph, GraphWithRoles
from cudnndiag.ops.graph.inputs import steering, with_assumed_scalars
from cudnndiag.worker.device import Device
from cudnndiag.worker.task import Task
from cudnndiag.worker.verify.bench import Bench, TensorMemory


class SteeredBench(Bench):
    """All is zeros, guard zones too, but for the tensors that steer memory accesses."""

    def __init__(self, gpu: Device, graph: Graph, cleanup: ExitStack) -> None:
        tensors = GraphWithRoles(with_assumed_scalars(graph), {}).arguments
        super().__init__(TensorMemory(gpu, cleanup, tensors, poison=0))
        self._steering = steering(graph)

    def given_numbers(self, name: str) -> Sequence[int] | None:
        return self._steering.values(self.memory.tensors[name])


class GraphTask(Task):
    problem: Graph

    def read(self, message: dict[str, Any]) -> Graph:
        return Graph.from_message(message)

    def graph(self) -> GraphWithRoles:
        return GraphWithRoles(self.problem, {})

    def bench(self, gpu: Device, cleanup: ExitStack) -> Bench:
        return SteeredBench(gpu, self.problem, cleanup)


TASK = GraphTask
