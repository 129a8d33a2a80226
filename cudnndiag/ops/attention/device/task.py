"""An attention, as a graph."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from cudnndiag.core.words import size
from cudnndiag.ops.attention.attention import Attention
from cudnndiag.ops.attention.device.memory import GraphMemory
from cudnndiag.ops.attention.device.workbench import Workbench
from cudnndiag.ops.attention.graphs import wired
from cudnndiag.worker.backend import Backend
from cudnndiag.worker.buffers import Buffer
from cudnndiag.worker.conversion import Relayout
from cudnndiag.worker.launches import Device, OutOfMemoryError
from cudnndiag.worker.library import RefusalError
from cudnndiag.worker.lowering import planner_for
from cudnndiag.worker.plan import Offer, Planner
from cudnndiag.worker.task import Bench, Machine, Task

_FIRST_THAT_CLEARS_ITS_SUMS = 90600
_MOST_MASK_BYTES = 4 << 30


class AttentionTask(Task):
    problem: Attention

    def __init__(self, machine: Machine, message: dict[str, Any], api: str, cleanup: ExitStack) -> None:
        self.problem = Attention.from_message(message)
        self._machine, self._cleanup = machine, cleanup
        self._wiring = wired(self.problem, machine.cudnn.version)

    def planner(self) -> Planner:
        return planner_for(Backend(self._machine.cudnn, self._cleanup), self._wiring.graph, self._machine.described)

    def bench(self, gpu: Device, cleanup: ExitStack) -> Bench:
        bench = Workbench(gpu, self.problem, self._wiring, cleanup, partial(self._dropout_mask, gpu, self._cleanup))
        if self._machine.cudnn.version < _FIRST_THAT_CLEARS_ITS_SUMS:
            named = {*self.problem.tensors, "query_lengths", "kv_lengths", "seed", "offset"}
            bench.cleared = [buffer for name, buffer in bench.buffers.items() if name not in named]
        return bench

    def relayouts(self) -> list[Relayout]:
        relayouts = []
        for role in "qkvo":
            tensor = self.problem.tensor(role)
            batch, heads, length, width = tensor.shape
            stored = (batch, length, heads, width) if self.problem.layout == "bshd" else (batch, heads, length, width)
            relayouts.append(Relayout(str(self._wiring.roles[role]), tensor, stored))
        return relayouts

    def exclusion(self, offer: Offer) -> str | None:
        """The graph itself asks for determinism, and frameworks do not look at the engine's notes."""
        return None

    def _dropout_mask(self, gpu: Device, cleanup: ExitStack, buffers: Mapping[str, Buffer]) -> Buffer | str:
        """A forward pass of its own writes it. cuDNN draws the same mask in both passes, from the seed and offset."""
        if (needed := 4 * math.prod(self.problem.scores)) > _MOST_MASK_BYTES:
            return f"it would take {size(needed)}; the same attention without dropout can be verified"
        cudnn = self._machine.cudnn
        forward = self.problem.but(pass_="fwd", stats=False, bias=None).unpinned()
        wiring = wired(forward, cudnn.version, dump_mask=True)
        try:
            memory = GraphMemory(gpu, forward, wiring, cleanup, {role: buffers[role] for role in "qkvo"})
            memory.write_numbers()
            memory.buffers["kept"].spoil()
            with cudnn.unlogged(), ExitStack() as own:
                for offer in planner_for(Backend(cudnn, own), wiring.graph).offers(every=False):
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
