"""The GPU, through the CUDA driver: its context, memory, kernels and clock."""

import ctypes
from collections.abc import Callable
from typing import Any

from cudnndiag.worker.boot import DRIVER_LIBRARY
from cudnndiag.worker.compiler import CompileError, kernel_image
from cudnndiag.worker.launches import DeviceError, OutOfMemoryError

_BLOCK = 256
_BLOCKS_PER_SM = 16


class NoDriverError(Exception):
    """This machine has no NVIDIA driver, which is no fault."""


class NoSuchDeviceError(Exception):
    pass


def cuda_version_text(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise (OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError)(status.name)
    return values[0] if len(values) == 1 else values


class Gpu:
    def __init__(self, index: int) -> None:
        try:
            ctypes.CDLL(DRIVER_LIBRARY)
        except OSError as error:
            absent = str(error).startswith(f"{DRIVER_LIBRARY}: cannot open") or isinstance(error, FileNotFoundError)
            raise (NoDriverError if absent else DeviceError)(str(error)) from None
        try:
            from cuda.bindings import driver

            status = driver.cuInit(0)
        except Exception as error:  # each release of the bindings raises another type
            raise DeviceError(f"the CUDA bindings cannot use {DRIVER_LIBRARY}: {error}") from None
        _checked(status)
        self._driver = driver
        count = _checked(driver.cuDeviceGetCount())
        if index >= count:
            raise NoSuchDeviceError(f"--device {index} does not exist: devices 0 to {count - 1} are visible.")
        self._device = _checked(driver.cuDeviceGet(index))
        self.name = _checked(driver.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode(errors="replace")
        self.sm = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.driver_version: int = _checked(driver.cuDriverGetVersion())
        self.total_memory: int = _checked(driver.cuDeviceTotalMem(self._device))
        self.exclusive = self._attribute("COMPUTE_MODE") != 0
        self.no_kernels: str | None = None
        self._most_blocks = self._attribute("MULTIPROCESSOR_COUNT") * _BLOCKS_PER_SM
        self._kernels: dict[str, Any] = {}

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(self._driver.cuDeviceGetAttribute(attribute, self._device)))

    def open_context(self) -> None:
        # The primary context, since that is the one that cuDNN's CUDA runtime uses.
        _checked(self._driver.cuCtxSetCurrent(_checked(self._driver.cuDevicePrimaryCtxRetain(self._device))))
        self._events = [_checked(self._driver.cuEventCreate(0)) for _ in range(2)]

    def load_kernels(self) -> None:
        try:
            self._module = _checked(self._driver.cuModuleLoadData(kernel_image(self.sm, self.driver_version)))
        except CompileError as error:
            self.no_kernels = str(error)
        except DeviceError as error:
            self.no_kernels = f"the driver cannot load what this NVRTC compiled ({error})"

    def free_memory(self) -> int:
        return int(_checked(self._driver.cuMemGetInfo())[0])

    def allocate(self, size: int) -> int:
        if size > self.total_memory:  # also keeps absurd sizes from overflowing size_t
            raise OutOfMemoryError
        return int(_checked(self._driver.cuMemAlloc(size)))

    def release(self, address: int) -> None:
        self._driver.cuMemFree(address)  # fails only in a ruined context, whose process is about to end

    def set_bytes(self, address: int, value: int, size: int) -> None:
        _checked(self._driver.cuMemsetD8(address, value, size))

    def read(self, address: int, into: ctypes.Structure) -> None:
        _checked(self._driver.cuMemcpyDtoH(ctypes.addressof(into), address, ctypes.sizeof(into)))

    def launch(self, kernel: str, threads: int, *arguments: ctypes.Structure) -> None:
        if kernel not in self._kernels:
            self._kernels[kernel] = _checked(self._driver.cuModuleGetFunction(self._module, kernel.encode()))
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        blocks = max(1, min(-(-threads // _BLOCK), self._most_blocks))
        grid = (blocks, 1, 1, _BLOCK, 1, 1)
        _checked(self._driver.cuLaunchKernel(self._kernels[kernel], *grid, 0, 0, ctypes.addressof(pointers), 0))

    def synchronize(self) -> None:
        _checked(self._driver.cuCtxSynchronize())

    def timed(self, work: Callable[[], None]) -> float:
        start, end = self._events
        _checked(self._driver.cuEventRecord(start, 0))
        work()
        _checked(self._driver.cuEventRecord(end, 0))
        self.synchronize()
        return float(_checked(self._driver.cuEventElapsedTime(start, end)))
