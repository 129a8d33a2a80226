"""Why a worker could not start: the driver, the library or the handle. None of it is the operation's fault."""

from pathlib import Path

from cudnndiag.core.cudnn.reasons import frames, innermost
from cudnndiag.core.cudnn.status import version_tuple
from cudnndiag.core.protocol import StartFailure
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.words import shorten
from cudnndiag.install.locate import Interpreter
from cudnndiag.rules.attempts import refusals
from cudnndiag.rules.attempts.alloc import page_cache_advice
from cudnndiag.rules.texts.statements import loader_failure

RUN_DOCTOR = Fix("check the installation", "cudnndiag doctor", is_next_step=True)
_DRIVER_HINTS = {
    "CUDA_ERROR_STUB_LIBRARY": "A stub of libcuda hides the real one: take the stubs folder off LD_LIBRARY_PATH.",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": (
        "libcuda and the kernel module differ in version, as after an upgrade without a restart."
    ),
}
_WITHOUT_THE_GPU = "Reading logs and predicting with --target work all the same."


def no_cudnn(python: Interpreter, environment: Environment) -> Finding:
    from cudnndiag.install import repairs

    driver_cuda = next(iter(version_tuple(environment.driver_version or "")), None)
    return Finding(
        "no-cudnn",
        "no cuDNN was found",
        ["To diagnose a program's own cuDNN, name its interpreter with --python or its folder with --cudnn."],
        fixes=[repairs.first_cudnn(python, driver_cuda)],
    )


def failure(event: StartFailure, environment: Environment, library: Path | None) -> Finding:
    stage, message = event["stage"], event["message"]
    cause = innermost(frames(message))
    reason = cause.reason if cause else shorten(message, 400)
    if stage == "driver":
        return _driver(event.get("status"), message, environment)
    if stage == "memory":
        finding = _gpu_full("to start CUDA on it", environment)
        finding.fixes = [Fix("see who holds it", "nvidia-smi", is_next_step=True)]
        return finding
    finding = (
        loader_failure(f"{message}\n{event.get('output', '')}")
        or refusals.self_explaining(event.get("status"), reason)
        or _unexplained(stage, reason, library)
    )
    if finding.code == "out-of-memory":
        finding = _gpu_full("for a cuDNN handle", environment)
    if event.get("status"):
        finding.status, finding.call, finding.reason = event["status"], event["call"], reason or None
    finding.fixes.append(RUN_DOCTOR)
    return finding


def _gpu_full(purpose: str, environment: Environment) -> Finding:
    message = f"{environment.gpu} has too little free memory {purpose}"
    return Finding("gpu-full", message, page_cache_advice(environment))


def _unexplained(stage: str, reason: str, library: Path | None) -> Finding:
    if stage == "library":
        return Finding("broken-library", f"{library} did not load", [reason])
    if stage == "crash":
        return Finding("startup-failed", "the process ended while it opened the GPU and cuDNN", [reason])
    wanted = "handle" if stage == "handle" else "device description"
    return Finding("startup-failed", f"cuDNN could not make a {wanted}")


def _driver(status: str | None, message: str, environment: Environment) -> Finding:
    if status == "ImportError":
        return _out_of_reach(
            f"cudnndiag needs the package cuda-bindings to use the GPU, and cannot import it: {message}",
            Fix("install it, if NVIDIA builds it for this platform", "pip install 'cuda-bindings>=12.9.4,<14'"),
        )
    if status == "CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER":
        return _out_of_reach(
            f"cudnndiag needs a driver for CUDA 12 to use the GPU, and this one is for {environment.driver_version}",
            Fix("upgrade the driver to 525.60.13 or later, which still runs programs for CUDA 11"),
        )
    if status == "CUDA_ERROR_NO_DEVICE":
        details = ["Check CUDA_VISIBLE_DEVICES, and in a container that the GPU is passed in (docker run --gpus all)."]
        finding = Finding("no-device", "the NVIDIA driver is installed, but shows no GPU", details)
    else:
        details = [_DRIVER_HINTS[status]] if status in _DRIVER_HINTS else []
        finding = Finding("driver-unusable", f"the NVIDIA driver is installed, but unusable: {message}", details)
    finding.fixes = [Fix("see what the driver says", "nvidia-smi", is_next_step=True)]
    return finding


def _out_of_reach(message: str, fix: Fix) -> Finding:
    """The user's own programs may run well on this GPU, so this leaves the verdict open and does not fail it."""
    return Finding("undetermined", message, [_WITHOUT_THE_GPU], severity="warning", fixes=[fix])
