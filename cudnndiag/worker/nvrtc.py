"""A script that compiles CUDA source: `python -S nvrtc.py LIBRARY SOURCE SM DRIVER`.

It prints the image, or exits with the reason why this NVRTC does not serve. It has a process of its own because an
NVRTC loaded into the worker would be found by cuDNN too, and hide that the user's program has none.
"""

import ctypes
import sys
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path


class UnsuitableError(Exception):
    pass


class Nvrtc:
    def __init__(self, path: str) -> None:
        if Path(path).is_absolute():
            # NVRTC opens these by name, and not every build has a run path that leads to them.
            for builtins in Path(path).parent.glob("*nvrtc-builtins*"):
                with suppress(OSError):
                    ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(path, winmode=0)
        self._library.nvrtcGetErrorString.restype = c_char_p

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise UnsuitableError(f"{name} gave {self._library.nvrtcGetErrorString(status).decode()}")

    def _output(self, program: c_void_p, kind: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{kind}", program, output)
        return output.raw

    def version(self) -> int:
        """Numbered as the driver's is."""
        major, minor = c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        return 1000 * major.value + 10 * minor.value

    def architectures(self) -> list[int]:
        count = c_int()
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        numbers = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", numbers)
        return list(numbers)

    def compile(self, source: Path, architecture: str) -> bytes:
        program = c_void_p()
        self._call("nvrtcCreateProgram", byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
        options = (c_char_p * 3)(
            f"--gpu-architecture={architecture}".encode(),
            b"--std=c++17",
            b"--include-path=" + bytes(Path(__file__).parent),
        )
        if self._library.nvrtcCompileProgram(program, len(options), options):
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise UnsuitableError(f"it could not compile the kernels: {log}")
        return self._output(program, "CUBIN" if architecture.startswith("sm_") else "PTX")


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


def _main(library: str, source: str, sm: str, driver: str) -> None:
    try:
        nvrtc = Nvrtc(library)
        architecture = architecture_for(int(sm), int(driver), nvrtc.version(), nvrtc.architectures())
        sys.stdout.buffer.write(nvrtc.compile(Path(source), architecture))
    except (OSError, AttributeError, UnsuitableError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
