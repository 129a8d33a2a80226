"""A worker that loads libraries one at a time for `doctor`, and asks NVML who holds the GPUs' memory.

Each load is a request of its own, so that the parent knows which one crashed it.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from cudnndiag.worker.channel import Channel
from cudnndiag.worker.library import open_library

_NUMBERS = ("cudnnGetVersion", "cudnnGetCudartVersion", "cudnnGetMaxDeviceVersion")


def _part(name: str, path: str, loaded: dict[str, ctypes.CDLL]) -> dict[str, Any]:
    library = loaded[name] = open_library(path)
    result: dict[str, Any] = {}
    # Some parts export their version, a byte each for major, minor and patch; some can compare it with the rest.
    for symbol in (f"cudnn_{name}_version", f"cudnn_{name}_infer_version"):
        with suppress(ValueError):
            packed = ctypes.c_int.in_dll(library, symbol).value
            result["version"] = f"{packed >> 16}.{packed >> 8 & 255}.{packed & 255}"
    with suppress(AttributeError):
        result["agrees"] = getattr(library, f"cudnn{name.title().replace('_', '')}VersionCheck")() == 0
    if len(loaded) == 1:
        for function in _NUMBERS:
            with suppress(AttributeError):
                getattr(library, function).restype = ctypes.c_size_t
                result[function] = getattr(library, function)()
    return result


def _first_that_loads(paths: list[str]) -> dict[str, Any]:
    errors = []
    for path in paths:
        try:
            open_library(path)
            return {"path": path}
        except OSError as error:
            errors.append(str(error))
    return {"error": errors[0]}


def _gpus() -> dict[str, Any]:
    """Each query stands alone, since GPUs differ in which they support: GB10 and Jetson do not report their memory."""
    import pynvml as nvml

    def answer(query: Callable[[Any], Any], argument: object) -> Any:
        with suppress(nvml.NVMLError):
            return None if argument is None else query(argument)
        return None

    def holder(process: Any) -> dict[str, Any]:
        name = os.path.basename(answer(nvml.nvmlSystemGetProcessName, process.pid) or "?")
        return {"pid": process.pid, "name": name, "bytes": process.usedGpuMemory}

    def described(index: int) -> dict[str, Any]:
        device = answer(nvml.nvmlDeviceGetHandleByIndex, index)
        memory = answer(nvml.nvmlDeviceGetMemoryInfo, device)
        return {
            "name": answer(nvml.nvmlDeviceGetName, device),
            "free": memory.free if memory else None,
            "total": memory.total if memory else None,
            "holders": [holder(each) for each in answer(nvml.nvmlDeviceGetComputeRunningProcesses, device) or ()],
        }

    try:
        nvml.nvmlInit()
        return {"gpus": [described(index) for index in range(nvml.nvmlDeviceGetCount())]}
    except nvml.NVMLError as error:
        return {"error": str(error)}


def _answer(request: dict[str, Any], loaded: dict[str, ctypes.CDLL]) -> dict[str, Any]:
    if request["request"] == "part":
        return _part(request["name"], request["path"], loaded)
    if request["request"] == "gpus":
        return _gpus()
    return _first_that_loads(request["paths"])


def main() -> NoReturn:
    channel = Channel()
    loaded: dict[str, ctypes.CDLL] = {}
    while True:
        try:
            answer = _answer(channel.requests.get(), loaded)
        except OSError as error:
            answer = {"error": str(error)}
        channel.emit({"event": "done", "answer": answer})
