"""What a device must offer to run our kernels."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

COMMON = Path(__file__).with_name("common.cuh")


class OutOfMemoryError(Exception):
    pass


class DeviceError(Exception):
    """The driver refused. After a fault in a kernel, the context is of no further use."""


class Kernels(Protocol):
    """One compiled source."""

    missing: str | None  # why it cannot run

    def launch(self, kernel: str, threads: int, *arguments: ctypes.Structure) -> None: ...


class Device(Protocol):
    @property
    def double_speed(self) -> float:
        """In double precision, as a share of an H100's."""

    def kernels(self, source: Path) -> Kernels: ...
    def free_memory(self) -> int: ...
    def allocate(self, size: int) -> int: ...
    def release(self, address: int) -> None: ...
    def set_bytes(self, address: int, value: int, size: int) -> None: ...
    def read(self, address: int, into: ctypes.Structure) -> None: ...
    def write(self, address: int, data: bytes) -> None: ...
    def synchronize(self) -> None: ...

    def processes(self) -> int | None:
        """How many compute on it, this one included. None if the driver does not tell."""

    def timed(self, work: Callable[[], None]) -> float:
        """Run `work`, wait for the device, and return its time in milliseconds."""
