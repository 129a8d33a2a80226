"""What a maintainer asks first about a machine: its driver, its operating system and its frameworks."""

import os
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cudnndiag.core.results.evidence import Environment
from cudnndiag.install.locate import files_in

_DRIVER_FILES = (Path("/proc/driver/nvidia/version"), Path("/sys/module/nvidia/version"))
_DRIVER_RELEASE = re.compile(r"(?<![\w.])\d{3,4}\.\d{1,3}(?:\.\d{1,3})?(?![\w.])")
_FRAMEWORKS = {
    "torch": "PyTorch",
    "jax": "JAX",
    "tensorflow": "TensorFlow",
    "tf_nightly": "TensorFlow",
    "onnxruntime_gpu": "ONNX Runtime",
    "transformer_engine": "Transformer Engine",
    "paddlepaddle_gpu": "Paddle",
}


def describe_machine(environment: Environment, has_gpu: bool) -> None:
    environment.operating_system = operating_system()
    environment.driver_release = _driver_in_files() or (_driver_from_nvml() if has_gpu else None)


def operating_system() -> str:
    if not hasattr(os, "uname"):
        return sys.platform
    system = os.uname()
    kernel = f"{system.sysname} {system.release} on {system.machine}"
    try:
        return f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {kernel}"
    except (OSError, UnicodeError):
        return kernel


def installed_frameworks(folders: Iterable[Path]) -> dict[str, str]:
    """From the names of their folders, since importing one takes seconds. The first on the path is the one in use."""
    found: dict[str, str] = {}
    for folder in folders:
        for entry in files_in(folder):
            name, _, version = entry.removesuffix(".dist-info").partition("-")
            if entry.endswith(".dist-info") and name.lower() in _FRAMEWORKS:
                found.setdefault(_FRAMEWORKS[name.lower()], version)
    return found


def _text_of(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace")
    return ""


def _driver_in_files() -> str | None:
    # The second line of the first file names the compiler, with its version.
    releases = (_DRIVER_RELEASE.search(_text_of(file).partition("\n")[0]) for file in _DRIVER_FILES)
    return next((release[0] for release in releases if release), None)


def _driver_from_nvml() -> str | None:
    """For WSL and sandboxes, which have neither file."""
    import pynvml

    with suppress(pynvml.NVMLError):
        try:
            # These flags spare the time to wake every card.
            pynvml.nvmlInitWithFlags(pynvml.NVML_INIT_FLAG_NO_GPUS | pynvml.NVML_INIT_FLAG_NO_ATTACH)
        except pynvml.NVMLError:
            pynvml.nvmlInit()
        try:
            return str(pynvml.nvmlSystemGetDriverVersion())
        finally:
            pynvml.nvmlShutdown()
    return None
