"""Runs any graph once, on inputs that are safe. There is no reference for its values."""

import ctypes
import math
import struct
from contextlib import ExitStack
from typing import Any

from cudnndiag.graph.elements import bits_of
from cudnndiag.graph.graph import Graph, GraphTensor
from cudnndiag.ops.graph.inputs import ASSUMED_SCALAR, steering
from cudnndiag.worker.backend import Backend
from cudnndiag.worker.buffers import Buffer
from cudnndiag.worker.launches import Device
from cudnndiag.worker.lowering import planner_for
from cudnndiag.worker.plan import Planner
from cudnndiag.worker.task import Bench, Machine, Task

_FLOAT_CODES = {"f64": "<d", "f32": "<f", "f16": "<e", "bf16": "<f"}
_ONES = {"e4m3": 0x38, "e5m2": 0x3C, "e8m0": 0x7F}
_MOST_SCALAR_ELEMENTS = 64


def encoded(value: float, dtype: str) -> bytes:
    """One element. An 8-bit float is always 1."""
    if code := _FLOAT_CODES.get(dtype):
        try:
            packed = struct.pack(code, value)
        except OverflowError:
            packed = struct.pack(code, math.copysign(math.inf, value))
        return packed[2:] if dtype == "bf16" else packed
    size = -(-bits_of(dtype) // 8)
    whole = _ONES.get(dtype, int(value) if math.isfinite(value) else 0)
    return (whole % (1 << 8 * size)).to_bytes(size, "little")


def _size_of(tensor: GraphTensor) -> int:
    """A ragged tensor's offsets reach as far as whole batch items do, and a reordered one is stored in whole tiles."""
    if tensor.reordering.endswith("F8_128x4"):
        return max(tensor.bytes, math.prod(-(-size // 128) * 128 for size in tensor.shape[1:]) * tensor.shape[0])
    if tensor.ragged_offset is None or not tensor.shape:
        return tensor.bytes
    return max(tensor.bytes, tensor.shape[0] * tensor.strides[0] * bits_of(tensor.dtype) // 8)


class GraphBench(Bench):
    unchecked = "there is no reference for this graph"

    def __init__(self, gpu: Device, graph: Graph, cleanup: ExitStack) -> None:
        self._gpu, self._graph = gpu, graph
        self._buffers = {
            tensor: Buffer(gpu, cleanup, _size_of(tensor), poison=0, shift=tensor.offset)
            for tensor in graph.tensors
            if tensor.on_device
        }
        self._scalars = {
            tensor: ctypes.create_string_buffer(
                encoded(ASSUMED_SCALAR if tensor.value is None else tensor.value, tensor.dtype) * _MOST_SCALAR_ELEMENTS
            )
            for tensor in graph.tensors
            if tensor.by_value
        }
        self.pointers = {str(tensor.uid): buffer.address for tensor, buffer in self._buffers.items()} | {
            str(tensor.uid): ctypes.addressof(scalar) for tensor, scalar in self._scalars.items()
        }

    def prepare(self) -> None:
        steered = steering(self._graph)
        for tensor, buffer in self._buffers.items():
            buffer.spoil()  # with zeros, guard zones and all
            if values := steered.values(tensor):
                self._gpu.write(buffer.address, b"".join(encoded(value, tensor.dtype) for value in values))


class GraphTask(Task):
    problem: Graph

    def __init__(self, machine: Machine, message: dict[str, Any], api: str, cleanup: ExitStack) -> None:
        self.problem = Graph.from_message(message)
        self._machine, self._cleanup = machine, cleanup

    def planner(self) -> Planner:
        return planner_for(Backend(self._machine.cudnn, self._cleanup), self.problem, self._machine.described)

    def bench(self, gpu: Device, cleanup: ExitStack) -> Bench:
        return GraphBench(gpu, self.problem, cleanup)
