"""The kernels' arguments, as kernels.cu lays them out, and what a device must offer to run the kernels."""

import ctypes
from collections.abc import Callable
from ctypes import c_double, c_int64, c_uint64
from pathlib import Path
from typing import Protocol

SOURCE = Path(__file__).with_name("kernels.cu")
TILE = 8
STRAY_SLOTS = 8


class TensorArgument(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        *((name, c_int64 * 5) for name in ("size", "stride")),
        *((name, c_int64) for name in ("span", "type", "bytes")),
        *((name, c_uint64) for name in ("seed", "density")),
    )


class Problem(ctypes.Structure):
    _fields_ = (
        *((name, TensorArgument) for name in ("x", "w", "y", "result", "bias")),
        *((name, c_int64) for name in ("pass_", "groups")),
        *((name, c_int64 * 3) for name in ("pad", "stride", "dilation")),
        *((name, c_int64) for name in ("flip", "relu", "poison")),
        *((name, c_double) for name in ("alpha", "beta", "lowest", "highest", "smallest")),
    )


class Tally(ctypes.Structure):
    _fields_ = (
        ("nonzero", c_uint64),
        ("peak", c_double),
        *((name, c_uint64) for name in ("wrong", "fractional", "unwritten", "nan", "got_nonzero")),
        ("max_error", c_double),
        ("checksum", c_uint64),
        ("first", c_int64),
        *((name, c_int64 * 5) for name in ("low", "high")),
        *((name, c_double) for name in ("got", "expected")),
        *((name, c_int64 * STRAY_SLOTS) for name in ("stray", "stray_first")),
    )


class Chunk(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("sums", "tally")),
        *((name, c_int64) for name in ("first", "count", "tile", "lanes", "slices", "survey", "only")),
        ("tolerance", c_double),
    )


class Scan(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("tally", "data")),
        *((name, c_int64) for name in ("first", "count", "poison", "slot")),
    )


class OutOfMemoryError(Exception):
    pass


class DeviceError(Exception):
    """The driver refused. After a fault in a kernel, the context is of no further use."""


class Device(Protocol):
    no_kernels: str | None  # why the kernels cannot run

    def free_memory(self) -> int: ...
    def allocate(self, size: int) -> int: ...
    def release(self, address: int) -> None: ...
    def set_bytes(self, address: int, value: int, size: int) -> None: ...
    def read(self, address: int, into: ctypes.Structure) -> None: ...
    def launch(self, kernel: str, threads: int, *arguments: ctypes.Structure) -> None: ...
    def synchronize(self) -> None: ...

    def timed(self, work: Callable[[], None]) -> float:
        """Run `work`, wait for the device, and return its time in milliseconds."""
