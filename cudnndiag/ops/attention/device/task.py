"""An attention, as a graph."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from cudnndiag.core.dtypes import NAN_BYTE
from cudnndiag.core.words import size
from cudnndiag.graph.graph import GraphWithRoles
from cudnndiag.ops.attention.attention import Attention
from cudnndiag.ops.attention.device.bench import AttentionBench
from cudnndiag.ops.attention.graphs import MOST_MASK_BYTES, graph_of, mask_graph_of
from cudnndiag.ops.attention.inputs import given_numbers
from cudnndiag.worker.backend import Backend
from cudnndiag.worker.conversion import Relayout
from cudnndiag.worker.device import Device, OutOfMemoryError
from cudnndiag.worker.engines import EnginePlanner
from cudnndiag.worker.library import RefusalError
from cudnndiag.worker.task import Task
from cudnndiag.worker.verify.bench import Bench, Buffer, TensorMemory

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
        if (needed := 4 * math.prod(self.problem.scores)) > MOST_MASK_BYTES:
            return f"it would take {size(needed)}; the same attention without dropout can be verified"
        cudnn = self.machine.cudnn
        graph = mask_graph_of(self.problem, cudnn.version)
        try:
            shared = {role: buffers[role] for role in "qkvo"}
            memory = TensorMemory(gpu, self.cleanup, graph.arguments, NAN_BYTE, shared)
            for role, numbers in given_numbers(self.problem).items():
                if role in memory.buffers:
                    memory.write(role, numbers)
            memory.buffers["kept"].spoil()
            with cudnn.unlogged(), ExitStack() as own:
                for offer in EnginePlanner(Backend(cudnn, own), graph).offers(every=False):
                    with suppress(RefusalError):
                        plan = offer.build()
                        workspace = Buffer(gpu, own, plan.workspace)
                        plan.execute(memory.pointers, workspace.address, workspace.size)
                        gpu.synchronize()
                        return memory.buffers["kept"]
        except OutOfMemoryError:
            return f"its {size(needed)} do not fit on the GPU"
        except RefusalError:
            pass
        return "cuDNN has no engine that writes it"


TASK = AttentionTask
