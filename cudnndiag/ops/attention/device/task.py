"""An attention, as a graph."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from cudnndiag.graph.graph import GraphWithRoles
from cudnndiag.ops.attention.attention import Attention
from cudnndiag.ops.attention.device.bench import AttentionBench
from cudnndiag.ops.attention.graphs import graph_of, mask_graph_of
from cudnndiag.ops.attention.inputs import given_numbers
from cudnndiag.worker.conversion import Relayout
from cudnndiag.worker.device import Device
from cudnndiag.worker.dropout import written_mask
from cudnndiag.worker.task import Task
from cudnndiag.worker.verify.bench import Bench, Buffer

_FIRST_THAT_CLEARS_ITS_SUMS = 90600


class AttentionTask(Task):
    problem: Attention

    def read(self, message: dict[str, Any]) -> Attention:
        return Attention.from_message(message)

    def graph(self) -> GraphWithRoles:
        return graph_of(self.problem, self.machine.cudnn.version)

    def bench(self, gpu: Device, cleanup: ExitStack) -> Bench:
        clears_scratch = self.machine.cudnn.version < _FIRST_THAT_CLEARS_ITS_SUMS
        mask_source = partial(self._dropout_mask, gpu)
        return AttentionBench(gpu, self.problem, self.graph(), cleanup, mask_source, clears_scratch)

    def relayouts(self) -> list[Relayout]:
        relayouts = []
        for role in "qkvo":
            tensor = self.problem.tensor(role)
            batch, heads, length, width = tensor.shape
            stored = (batch, length, heads, width) if self.problem.layout == "bshd" else (batch, heads, length, width)
            relayouts.append(Relayout(role, tensor, stored))
        return relayouts

    def _dropout_mask(self, gpu: Device, buffers: Mapping[str, Buffer]) -> Buffer | str:
        """Runs a forward pass of its own, on these buffers."""
        cudnn, shared = self.machine.cudnn, {role: buffers[role] for role in "qkvo"}
        graph = mask_graph_of(self.problem, cudnn.version)
        return written_mask(cudnn, gpu, self.cleanup, graph, given_numbers(self.problem), shared)


TASK = AttentionTask
