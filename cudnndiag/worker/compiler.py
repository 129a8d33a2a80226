"""Compiles the kernels with NVRTC, and keeps the result on disk."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from cudnndiag.worker.launches import SOURCE

_DIGEST_BYTES = 32


class CompileError(Exception):
    pass


def cache_folder() -> Path:
    root = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(root or os.path.expanduser("~/.cache")) / "cudnndiag"


def kernel_image(sm: int, driver: int) -> bytes:
    source = SOURCE.read_bytes()
    path = cache_folder() / f"kernels-{hashlib.sha256(source).hexdigest()[:16]}-sm{sm}-driver{driver}.bin"
    with suppress(OSError):
        stored = path.read_bytes()
        # The driver trusts an image, and a damaged one can crash it.
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    image = _compile(source, sm)
    with suppress(OSError):  # a read-only home only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(hashlib.sha256(image).digest() + image)
        partial.replace(path)
    return image


def _compile(source: bytes, sm: int) -> bytes:
    try:
        from cuda.bindings import nvrtc

        supported = _value(nvrtc.nvrtcGetSupportedArchs())
    except Exception as error:  # each release of the bindings raises another type
        raise CompileError(f"NVRTC could not be loaded ({str(error).splitlines()[0][:200]})") from None
    if sm < min(supported):
        raise CompileError(f"this NVRTC is too new for sm{sm}")
    # For a GPU that is newer than NVRTC, the driver finishes the job from PTX.
    native = sm in supported
    architecture = f"sm_{sm}" if native else f"compute_{max(known for known in supported if known < sm)}"
    program = _value(nvrtc.nvrtcCreateProgram(source, SOURCE.name.encode(), 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={architecture}".encode()])[0]:
            log = bytes(_value(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompileError(f"NVRTC could not compile the kernels ({log.decode(errors='replace')[:300].strip()})")
        kind = "CUBIN" if native else "PTX"
        image = bytes(_value(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        _value(getattr(nvrtc, f"nvrtcGet{kind}")(program, image))
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _value(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[-1]
