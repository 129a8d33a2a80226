"""Device memory with a guard zone at each end."""

from contextlib import ExitStack

from cudnndiag.core.dtypes import poison_for
from cudnndiag.worker.launches import Device

GUARD = 1 << 16  # a multiple of every alignment that an allocator gives
_NAN = poison_for("f32")


class Buffer:
    def __init__(self, device: Device, cleanup: ExitStack, size: int, poison: int = _NAN, shift: int = 0) -> None:
        self._device = device
        self.size, self.poison, self.front = size, poison, GUARD + shift
        self.base = device.allocate(self.front + size + GUARD)
        cleanup.callback(device.release, self.base)
        self.address = self.base + self.front

    def spoil(self) -> None:
        self._device.set_bytes(self.base, self.poison, self.front + self.size + GUARD)

    def clear(self) -> None:
        self._device.set_bytes(self.address, 0, self.size)
