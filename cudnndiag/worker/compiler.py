"""Compiles the kernels with NVRTC, and keeps the result on disk."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from cudnndiag.worker import boot
from cudnndiag.worker.device import COMMON

_DIGEST_BYTES = 32
_NVRTC = re.compile(r"libnvrtc\.so\.\d{1,2}(\.\d)?|nvrtc64_\d{2,3}_0\.dll")
_WHEEL_FOLDERS = ("cuda_nvrtc/lib", "cu13/lib", "cuda_nvrtc/bin", "cu13/bin/x86_64")
# The one for CUDA 11 cannot be used, and is looked for only to say so.
_LOADER_NAMES = (
    ("nvrtc64_130_0.dll", "nvrtc64_120_0.dll", "nvrtc64_112_0.dll")
    if sys.platform == "win32"
    else ("libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2")
)


class CompileError(Exception):
    pass


def cache_folder() -> Path:
    return user_cache_path("cudnndiag", appauthor=False)


def kernel_image(source: Path, sm: int, driver: int, near: Sequence[str] = ()) -> bytes:
    digest = hashlib.sha256(COMMON.read_bytes() + source.read_bytes()).hexdigest()[:16]
    path = cache_folder() / f"kernels-{digest}-sm{sm}-driver{driver}.bin"
    with suppress(OSError):
        stored = path.read_bytes()
        # The driver trusts an image, and a damaged one can crash it.
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    image = _compile(source, sm, driver, near)
    with suppress(OSError):  # a read-only home only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(hashlib.sha256(image).digest() + image)
        partial.replace(path)
    return image


def _folders(near: Sequence[str]) -> Iterator[Path]:
    for folder in (Path(file).parent for file in near):
        yield folder
        yield from (folder.resolve().parent.parent / inner for inner in _WHEEL_FOLDERS)
    yield from (Path(entry, "nvidia", inner) for entry in sys.path if entry for inner in _WHEEL_FOLDERS)
    yield from (Path(sys.prefix, inner) for inner in ("lib", "Library/bin"))
    toolkits = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    yield from (Path(root, inner) for root in toolkits if root for inner in ("lib64", "bin"))


def nvrtc_libraries(near: Sequence[str]) -> list[str]:
    """The files beside the libraries being diagnosed, then ours and the toolkit's, then names for the loader."""
    found = []
    for folder in _folders(near):
        with suppress(OSError):
            names = sorted(filter(_NVRTC.fullmatch, os.listdir(folder)), reverse=True)
            found += [str(folder.resolve() / name) for name in names]
    return [*dict.fromkeys(found), *_LOADER_NAMES]


def _compile(source: Path, sm: int, driver: int, near: Sequence[str]) -> bytes:
    reasons = []
    for library in nvrtc_libraries(near):
        answer = _ask_nvrtc(library, str(source), str(sm), str(driver))
        if "image" in answer:
            return bytes.fromhex(answer["image"])
        if "reason" in answer:
            reasons.append(f"{library}: {' '.join(answer['reason'].split())[:300]}")
    raise CompileError(f"no NVRTC serves here ({reasons[0]})" if reasons else "NVRTC was not found")


def _ask_nvrtc(*arguments: str) -> dict[str, str]:
    """See nvrtc.py."""
    import subprocess  # only the first run needs it

    words = [sys.executable, "-S", boot.__file__, "nvrtc", *arguments]
    try:
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompileError(f"no process could be started for NVRTC ({error.strerror})") from None
    try:
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (IndexError, TypeError, ValueError):
        return {"reason": done.stderr.strip().rpartition("\n")[2] or "it crashed"}
