"""The memory that one attention graph takes: its tensors between guard zones, and its scalars on the host."""

import ctypes
import struct
from collections.abc import Mapping
from contextlib import ExitStack

from cudnndiag.ops.attention.attention import Attention
from cudnndiag.ops.attention.graphs import Wired
from cudnndiag.ops.attention.inputs import DROPOUT_OFFSET, DROPOUT_SEED
from cudnndiag.ops.graph.device.task import encoded
from cudnndiag.worker.buffers import Buffer
from cudnndiag.worker.launches import Device


class GraphMemory:
    def __init__(
        self,
        gpu: Device,
        attention: Attention,
        wiring: Wired,
        cleanup: ExitStack,
        shared: Mapping[str, Buffer] | None = None,
    ) -> None:
        """`shared` are the buffers of another graph, which serve for the roles that both have."""
        self._gpu, self._attention = gpu, attention
        named = {uid: role for role, uid in wiring.roles.items()}
        self.buffers: dict[str, Buffer] = {}  # by role, or else by uid
        self.pointers: dict[str, int] = {}
        self._scalars: list[object] = []  # kept alive for cuDNN to read
        for tensor in wiring.graph.tensors:
            name = named.get(tensor.uid, str(tensor.uid))
            if tensor.by_value:
                scalar = ctypes.create_string_buffer(encoded(tensor.value or 0, tensor.dtype))
                self._scalars.append(scalar)
                self.pointers[str(tensor.uid)] = ctypes.addressof(scalar)
            elif tensor.on_device:
                given = (shared or {}).get(name) if tensor.uid in named else None
                self.buffers[name] = given or Buffer(gpu, cleanup, tensor.bytes, shift=tensor.offset)
                self.pointers[str(tensor.uid)] = self.buffers[name].address

    def write_numbers(self) -> None:
        """The lengths, and dropout's seed and offset."""
        attention = self._attention
        for role, full in (("query_lengths", attention.length), ("kv_lengths", attention.kv_length)):
            if role in self.buffers:
                lengths = getattr(attention, role) or (full,) * attention.batch
                self._gpu.write(self.buffers[role].address, struct.pack(f"<{len(lengths)}i", *lengths))
        for role, number in (("seed", DROPOUT_SEED), ("offset", DROPOUT_OFFSET)):
            if buffer := self.buffers.get(role):
                self._gpu.write(buffer.address, number.to_bytes(buffer.size, "little"))
