"""The GPU, through cuda-python's bindings of the driver: its context, memory, kernels and clock."""

import ctypes
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cuda.bindings import driver

from cudnndiag.worker.compiler import CompileError, kernel_image
from cudnndiag.worker.device import DeviceError, Kernels, OutOfMemoryError

MEMINFO = Path("/proc/meminfo")
_BLOCK = 256
_BLOCKS_PER_SM = 16
_SMS_OF_AN_H100 = 132
_DEFAULT_STREAM = None
_LONGEST_TEXT = 256
_Attribute = driver.CUdevice_attribute
_ElapsedTime = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p)


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """The bindings return a status and then their results. This checks the one, and gives the first of the others."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # the driver lacks this function
        raise DeviceError(str(error)) from None
    except (KeyError, ValueError) as error:  # a status that is newer than the bindings
        raise DeviceError(f"CUDA error {error}") from None
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(status.name)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(status.name)
    return results[0] if results else None


def _elapsed_time(start: Any, end: Any) -> tuple[Any, float]:
    """cuEventElapsedTime as every driver has it. Bindings 13 ask only for its variant of CUDA 12.8."""
    function = _ElapsedTime(_call(driver.cuGetProcAddress, b"cuEventElapsedTime", 12000, 0))
    milliseconds = ctypes.c_float()
    status = function(ctypes.byref(milliseconds), int(start), int(end))
    return driver.CUresult(status), milliseconds.value


def _available_host_memory() -> int:
    """What is free or only caches files. 0 where the system does not say."""
    try:
        available = re.search(r"(?m)^MemAvailable:\s+(\d+) kB", MEMINFO.read_text())
    except OSError:
        return 0
    return int(available[1]) << 10 if available else 0


def device_count() -> int:
    _call(driver.cuInit, 0)
    return int(_call(driver.cuDeviceGetCount))


class _Module:
    def __init__(self, compiled: Callable[[], bytes], most_blocks: int) -> None:
        self._most_blocks = most_blocks
        self._kernels: dict[str, Any] = {}
        self.missing: str | None = None
        try:
            self._module = _call(driver.cuModuleLoadData, compiled())
        except CompileError as error:
            self.missing = str(error)
        except DeviceError as error:
            self.missing = f"the driver cannot load what this NVRTC compiled ({error})"

    def launch(self, kernel: str, threads: int, *arguments: ctypes.Structure) -> None:
        if kernel not in self._kernels:
            self._kernels[kernel] = _call(driver.cuModuleGetFunction, self._module, kernel.encode())
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        blocks = max(1, min(math.ceil(threads / _BLOCK), self._most_blocks))
        grid, block = (blocks, 1, 1), (_BLOCK, 1, 1)
        _call(driver.cuLaunchKernel, self._kernels[kernel], *grid, *block, 0, _DEFAULT_STREAM, pointers, 0)


class Gpu:
    def __init__(self, index: int) -> None:
        _call(driver.cuInit, 0)
        self._device = _call(driver.cuDeviceGet, index)
        self.name = self._text(driver.cuDeviceGetName)
        major = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        self.sm = 10 * major + minor
        self.driver_version: int = _call(driver.cuDriverGetVersion)
        self.total_memory: int = _call(driver.cuDeviceTotalMem, self._device)
        self.near: Sequence[str] = ()  # the libraries being diagnosed, whose NVRTC is preferred
        self._sms = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        self._most_blocks = self._sms * _BLOCKS_PER_SM
        self._modules: dict[Path, _Module] = {}

    @property
    def double_speed(self) -> float:
        """Most cards for games and inference are 32 or 64 times slower in double precision than in single."""
        ratio = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO)
        return self._sms / _SMS_OF_AN_H100 * 2 / max(ratio, 2)

    def _attribute(self, attribute: Any) -> int:
        return int(_call(driver.cuDeviceGetAttribute, attribute, self._device))

    def _text(self, query: Callable[..., tuple[Any, ...]]) -> str:
        padded: bytes = _call(query, _LONGEST_TEXT, self._device)
        return padded.partition(b"\0")[0].decode(errors="replace")

    def open_context(self) -> None:
        # The primary context, since that is the one that cuDNN's CUDA runtime uses.
        _call(driver.cuCtxSetCurrent, _call(driver.cuDevicePrimaryCtxRetain, self._device))
        self._events = [_call(driver.cuEventCreate, 0) for _ in range(2)]

    def kernels(self, source: Path) -> Kernels:
        if source not in self._modules:
            self._modules[source] = _Module(
                lambda: kernel_image(source, self.sm, self.driver_version, self.near), self._most_blocks
            )
        return self._modules[source]

    def free_memory(self) -> int:
        free = int(_call(driver.cuMemGetInfo))
        with suppress(DeviceError):
            # On GB10 and Jetson, CUDA counts the page cache as used, though the system gives it up on demand.
            if self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED):
                return max(free, min(_available_host_memory(), self.total_memory))
        return free

    def allocate(self, size: int) -> int:
        if size > self.total_memory:  # also keeps absurd sizes from overflowing size_t
            raise OutOfMemoryError
        return int(_call(driver.cuMemAlloc, size))

    def release(self, address: int) -> None:
        with suppress(DeviceError):  # only in a ruined context, whose process is about to end
            _call(driver.cuMemFree, address)

    def set_bytes(self, address: int, value: int, size: int) -> None:
        _call(driver.cuMemsetD8, address, value, size)

    def read(self, address: int, into: ctypes.Structure) -> None:
        _call(driver.cuMemcpyDtoH, ctypes.addressof(into), address, ctypes.sizeof(into))

    def write(self, address: int, data: bytes) -> None:
        _call(driver.cuMemcpyHtoD, address, data, len(data))

    def synchronize(self) -> None:
        _call(driver.cuCtxSynchronize)

    def processes(self) -> int | None:
        import pynvml  # only a measurement of speed asks

        try:
            pynvml.nvmlInit()
            if pynvml.nvmlDeviceGetCount() == 1:
                device = pynvml.nvmlDeviceGetHandleByIndex(0)
            else:
                # NVML numbers the devices in its own way, and ignores CUDA_VISIBLE_DEVICES.
                device = pynvml.nvmlDeviceGetHandleByPciBusId(self._text(driver.cuDeviceGetPCIBusId).encode())
            return len(pynvml.nvmlDeviceGetComputeRunningProcesses(device)) or None
        except (DeviceError, pynvml.NVMLError):
            return None

    def timed(self, work: Callable[[], None]) -> float:
        start, end = self._events
        _call(driver.cuEventRecord, start, _DEFAULT_STREAM)
        work()
        _call(driver.cuEventRecord, end, _DEFAULT_STREAM)
        self.synchronize()
        return float(_call(_elapsed_time, start, end))
