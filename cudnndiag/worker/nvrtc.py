"""Compiles CUDA source with one NVRTC: `python -S boot.py nvrtc LIBRARY SOURCE SM DRIVER`.

It has a process of its own because an NVRTC loaded into the worker would be found by cuDNN too, and hide that the
user's program has none. Its last line is JSON, with the `image` in hexadecimal, or the `reason` why this NVRTC does not
serve, or neither if there is no such library.
"""

import ctypes
import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import load_nvidia_dynamic_lib

from cudnndiag.worker.driver_probe import is_absent

_BEFORE_CUDA_12 = re.compile(r"libnvrtc\.so\.(\d|10|11)(\.\d)?|nvrtc64_(\d\d|1[01]\d)_0\.dll")


class UnsuitableError(Exception):
    pass


def _load(library: str) -> None:
    """The bindings take an NVRTC that is loaded already, and otherwise search for one of their own."""
    path = Path(library)
    if path.is_absolute():
        # NVRTC opens these by name, and not every build has a run path that leads to them.
        for builtins in path.parent.glob("*nvrtc-builtins*"):
            with suppress(OSError):
                ctypes.CDLL(str(builtins))
    chosen = ctypes.CDLL(library, winmode=0)
    if _BEFORE_CUDA_12.fullmatch(path.name):
        raise UnsuitableError("it is for CUDA 11 or earlier, and cudnndiag needs one for CUDA 12 or later")
    taken = load_nvidia_dynamic_lib("nvrtc").abs_path
    if ctypes.CDLL(taken, winmode=0)._handle != chosen._handle:
        raise UnsuitableError(f"the CUDA bindings take {taken} in its place")


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise UnsuitableError(f"{function.__name__} gave {status.name}")
    return results


def _output(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
    (size,) = _call(get_size, program)
    output = bytearray(size)
    _call(get, program, output)
    return bytes(output)


def architecture_for(sm: int, driver: int, version: int, supported: list[int]) -> str:
    """A driver runs machine code from any NVRTC of its major version, but reads no PTX that is newer than itself."""
    if version // 1000 > driver // 1000:
        raise UnsuitableError(f"it is for CUDA {version // 1000}, and the driver for CUDA {driver // 1000}")
    if sm in supported:
        return f"sm_{sm}"
    if sm < min(supported):
        raise UnsuitableError(f"it is too new for sm{sm}")
    if version > driver:
        raise UnsuitableError(f"it does not know sm{sm}, and the driver is too old for its PTX")
    return f"compute_{max(known for known in supported if known < sm)}"


def _compile(source: Path, sm: int, driver: int) -> bytes:
    major, minor = _call(nvrtc.nvrtcVersion)
    (supported,) = _call(nvrtc.nvrtcGetSupportedArchs)
    architecture = architecture_for(sm, driver, 1000 * major + 10 * minor, supported)
    (program,) = _call(nvrtc.nvrtcCreateProgram, source.read_bytes(), source.name.encode(), 0, [], [])
    options = [
        f"--gpu-architecture={architecture}".encode(),
        b"--std=c++17",
        b"--include-path=" + bytes(Path(__file__).parent),
    ]
    try:
        _call(nvrtc.nvrtcCompileProgram, program, len(options), options)
    except UnsuitableError:
        log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0")
        raise UnsuitableError(f"it could not compile the kernels: {log.decode(errors='replace')}") from None
    if architecture.startswith("sm_"):
        return _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    return _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)


def _answer(library: str, source: str, sm: str, driver: str) -> dict[str, str]:
    try:
        _load(library)
        return {"image": _compile(Path(source), int(sm), int(driver)).hex()}
    except OSError as error:
        return {} if is_absent(library, error) else {"reason": str(error)}
    except (RuntimeError, UnsuitableError) as error:
        return {"reason": str(error)}


def main() -> None:
    # A site hook may have printed half a line.
    print("\n" + json.dumps(_answer(*sys.argv[2:])))
