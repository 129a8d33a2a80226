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
        return _driver(message)
    if stage == "memory":
        message = f"{environment.gpu} has too little free memory to start CUDA on it"
        finding = Finding("gpu-full", message, page_cache_advice(environment))
        finding.fixes = [Fix("see who holds it", "nvidia-smi", is_next_step=True)]
        return finding
    finding = loader_failure(f"{message}\n{event.get('output', '')}") or refusals.self_explaining(
        event.get("status"), reason
    ) or _unexplained(stage, reason, library)  # fmt: skip
    if finding.code == "out-of-memory":
        message = f"{environment.gpu} has too little free memory for a cuDNN handle"
        finding = Finding("gpu-full", message, page_cache_advice(environment))
    if event.get("status"):
        finding.status, finding.call, finding.reason = event["status"], event["call"], reason or None
    finding.fixes.append(RUN_DOCTOR)
    return finding


def _unexplained(stage: str, reason: str, library: Path | None) -> Finding:
    if stage == "library":
        return Finding("broken-library", f"{library} did not load", [reason])
    if stage == "crash":
        return Finding("startup-failed", "the process ended while it opened the GPU and cuDNN", [reason])
    return Finding(
        "startup-failed", f"cuDNN could not make a {'handle' if stage == 'handle' else 'device description'}"
    )


def _driver(message: str) -> Finding:
    if "NO_DEVICE" in message:
        details = ["Check CUDA_VISIBLE_DEVICES, and in a container that the GPU is passed in (docker run --gpus all)."]
        finding = Finding("no-device", "the NVIDIA driver is installed, but shows no GPU", details)
    else:
        hints = {
            "STUB_LIBRARY": "A stub of libcuda hides the real one: take the stubs folder off LD_LIBRARY_PATH.",
            "MISMATCH": "libcuda and the kernel module differ in version, as after an upgrade without a restart.",
        }
        details = [hint for sign, hint in hints.items() if sign in message]
        finding = Finding("driver-unusable", f"the NVIDIA driver is installed, but unusable: {message}", details)
    finding.fixes = [Fix("see what the driver says", "nvidia-smi", is_next_step=True)]
    return finding
