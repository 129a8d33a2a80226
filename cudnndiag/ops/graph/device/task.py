"""Any graph, as it was logged."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from cudnndiag.graph.graph import Graph, GraphWithRoles, Node
from cudnndiag.ops.graph.attentions import mask_source_of
from cudnndiag.ops.graph.device.bench import GraphBench
from cudnndiag.worker.device import Device
from cudnndiag.worker.dropout import written_mask
from cudnndiag.worker.task import Task
from cudnndiag.worker.verify.bench import Bench, Buffer


class GraphTask(Task):
    problem: Graph

    def read(self, message: dict[str, Any]) -> Graph:
        return Graph.from_message(message)

    def graph(self) -> GraphWithRoles:
        return GraphWithRoles(self.problem, {})

    def bench(self, gpu: Device, cleanup: ExitStack) -> Bench:
        return GraphBench(gpu, self.problem, cleanup, partial(self._dropout_mask, gpu))

    def _dropout_mask(self, gpu: Device, graph: Graph, dropout: Node) -> Buffer | str:
        return written_mask(self.machine.cudnn, gpu, self.cleanup, *mask_source_of(graph, dropout))


TASK = GraphTask
