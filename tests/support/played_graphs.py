"""A graph on the reference's bench, with the oracle in place of cuDNN."""

import ctypes
from contextlib import ExitStack, contextmanager

import torch

from cudnndiag.ops.graph.device.bench import GraphBench
from cudnndiag.ops.graph.inputs import with_assumed_scalars
from cudnndiag.worker.verify.bench import Buffer
from tests.support.graph_oracle import Oracle


def mask_for(graph):
    node = next((node for node in graph.nodes if node.operation == "RNG"), None)
    if node is None:
        return None
    random = torch.rand(graph.at(node, "Y").shape, generator=torch.Generator().manual_seed(0))
    return (random < node.setting("bernoulli_dist_probability")).float()


class PlayedGraph:
    def __init__(self, device, graph, cleanup, limits):
        self._device, self.graph, self._mask = device, with_assumed_scalars(graph), mask_for(graph)

        def mask_source(graph, node):
            buffer = Buffer(device, cleanup, self._mask.nbytes)
            device.write(buffer.address, self._mask.numpy().tobytes())
            return buffer

        self.bench, self.workspace = (
            GraphBench(device, graph, cleanup, mask_source, limits),
            Buffer(device, cleanup, 0),
        )
        assert not self.bench.unchecked, self.bench.unchecked
        self.bench.prepare()

    def memory(self):
        """The bytes of each tensor on the device, by uid."""
        memory = {}
        for name, buffer in self.bench.buffers.items():
            holder = type("Bytes", (ctypes.Structure,), {"_fields_": [("bytes", ctypes.c_uint8 * buffer.size)]})()
            self._device.read(buffer.address, holder)
            memory[self.bench.memory.tensors[name].uid] = bytearray(holder)
        return memory

    def run(self, graph=None, **more):
        """`graph` is what the oracle computes in place of the right one."""
        self.bench.arm(self.workspace)
        memory = self.memory()
        self.oracle = Oracle(graph or self.graph, memory, self._mask, **more)
        for uid, contents in memory.items():
            self._device.write(self.bench.pointers[str(uid)], bytes(contents))

    def check(self, notes=()):
        return self.bench.inspect(self.workspace, notes)[0]

    def checked(self, graph=None, **more):
        self.run(graph, **more)
        return self.check()


@contextmanager
def played(device, graph, limits=None):
    with ExitStack() as cleanup:
        yield PlayedGraph(device, graph, cleanup, limits)
