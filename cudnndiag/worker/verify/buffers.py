"""Device memory with a guard zone at each end."""

import ctypes
import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack

from cudnndiag.core.dtypes import NAN_BYTE, bits_of, encoded, poison_for
from cudnndiag.graph.graph import GraphTensor
from cudnndiag.worker.launches import Device

GUARD = 1 << 16  # a multiple of every alignment that an allocator gives
_MOST_SCALAR_ELEMENTS = 64
_REORDERED_TILE = 128


class Buffer:
    def __init__(self, gpu: Device, cleanup: ExitStack, size: int, poison: int = NAN_BYTE, shift: int = 0) -> None:
        self._gpu = gpu
        self.size, self.poison, self.front = size, poison, GUARD + shift
        self.base = gpu.allocate(self.front + size + GUARD)
        cleanup.callback(gpu.release, self.base)
        self.address = self.base + self.front

    def spoil(self) -> None:
        """Fills it with its poison, guard zones and all."""
        self._gpu.set_bytes(self.base, self.poison, self.front + self.size + GUARD)

    def clear(self) -> None:
        self._gpu.set_bytes(self.address, 0, self.size)


class TensorMemory:
    """What an execution takes pointers to, by name: a buffer for each tensor, and the scalars on the host."""

    def __init__(
        self,
        gpu: Device,
        cleanup: ExitStack,
        tensors: Mapping[str, GraphTensor],
        poison: int | None = None,
        shared: Mapping[str, Buffer] | None = None,
    ) -> None:
        """Without a `poison`, each tensor has that of its type. `shared` are buffers that exist already."""
        self._gpu, self.tensors = gpu, tensors
        self.buffers = dict(shared or {})
        self._scalars: dict[str, ctypes.Array[ctypes.c_char]] = {}
        for name, tensor in tensors.items():
            if tensor.by_value:
                scalar = encoded(tensor.value or 0, tensor.dtype)
                self._scalars[name] = ctypes.create_string_buffer(scalar * _MOST_SCALAR_ELEMENTS)
            elif name not in self.buffers:
                byte = poison_for(tensor.dtype) if poison is None else poison
                self.buffers[name] = Buffer(gpu, cleanup, _size_of(tensor), byte, tensor.offset)
        self.pointers = {name: buffer.address for name, buffer in self.buffers.items()}
        self.pointers |= {name: ctypes.addressof(scalar) for name, scalar in self._scalars.items()}

    def write(self, name: str, numbers: Iterable[int]) -> None:
        dtype = self.tensors[name].dtype
        self._gpu.write(self.buffers[name].address, b"".join(encoded(number, dtype) for number in numbers))


def _size_of(tensor: GraphTensor) -> int:
    """A reordered tensor is stored in whole tiles, and a ragged one's offsets reach as far as whole batch items do."""
    if tensor.reordering.endswith("F8_128x4"):
        tiled = (-(-size // _REORDERED_TILE) * _REORDERED_TILE for size in tensor.shape[1:])
        return max(tensor.bytes, tensor.shape[0] * math.prod(tiled))
    if tensor.ragged_offset is not None and tensor.shape:
        return max(tensor.bytes, tensor.shape[0] * tensor.strides[0] * bits_of(tensor.dtype) // 8)
    return tensor.bytes
