"""Whether a whole installation suits its surroundings: the frameworks, the driver, the GPU and the environment."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from cudnndiag.install.inventory import Inventory
from cudnndiag.install.locate import SEARCH_VARIABLE
from cudnndiag.install.survey import Survey
from cudnndiag.install.wheels import Wish
from cudnndiag.model.evidence import Environment
from cudnndiag.model.finding import Finding, Fix
from cudnndiag.model.status import version_tuple
from cudnndiag.model.words import shorten, size
from cudnndiag.rules.installation import without_folder
from cudnndiag.rules.known_faults import faults_of

_LEAST_DRIVER = {12: "525.60.13", 13: "580.65.06"}
_LITTLE_MEMORY = 1 << 30
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "chooses and renumbers the GPUs",
    "CUDA_LAUNCH_BLOCKING": "makes every kernel wait, which is slow",
    "CUDA_MODULE_LOADING": "decides when kernels load; EAGER takes much more GPU memory",
    "NVIDIA_TF32_OVERRIDE": "at 0, keeps f32 convolutions off the tensor cores",
    "CUDNN_LIB_CONFIG": "chooses which parts of cuDNN are used, and so which engines there are",
    "CUDNN_FORWARD_COMPAT_DISABLE": "stops cuDNN from running on GPUs newer than itself",
    "CUDNN_CONV_WSCAP_DBG": "caps the workspace, which rules algorithms out",
    "CUDNN_ERRATA_JSON_FILE": "blocks engines, in frameworks that use cudnn-frontend",
    "CUDNN_LOGLEVEL_DBG": "turns cuDNN's log on, which at level 3 takes megabytes a step",
    "CUDNN_LOGINFO_DBG": "turns cuDNN's log on, which takes megabytes a step",
    "TORCH_CUDNN_V8_API_DISABLED": "makes PyTorch use the legacy API",
    "TF_CUDNN_DETERMINISTIC": "limits TensorFlow to deterministic algorithms",
    "TF_CUDNN_USE_AUTOTUNE": "switches TensorFlow's autotuning",
    "LD_PRELOAD": "loads libraries ahead of all others",
}


def frameworks(survey: Survey, inventory: Inventory, wishes: list[Wish]) -> Iterator[Finding]:
    if inventory.version is None:
        return
    loaded = version_tuple(inventory.version)
    for wish in wishes:
        specifiers = SpecifierSet(wish.specifier)
        # A wheel's version has a build number that the library does not know, and that does not matter.
        named = [(each.operator, Version(each.version.removesuffix(".*")).release[:3]) for each in specifiers]
        floors = [release for operator, release in named if operator in ("==", ">=", "~=", ">")]
        other_cuda = inventory.cuda not in (None, wish.cuda)
        unusable = other_cuda or any(loaded[0] != floor[0] or loaded[:2] < floor[:2] for floor in floors)
        if not unusable and (loaded in floors or specifiers.contains(inventory.version)):
            continue
        fixes = [Fix(f"install what {wish.framework} asks for", survey.reinstall(wish.requirement).command)]
        if survey.copy.source in (SEARCH_VARIABLE, "LD_PRELOAD"):
            fixes.insert(0, without_folder(survey.copy.folder, survey.copy.source))
        build = f" for CUDA {inventory.cuda}" * other_cuda
        yield Finding(
            "framework-mismatch",
            f"{wish.framework} asks for {wish.requirement}, but cuDNN {inventory.version}{build} would load",
            [] if unusable else ["It should work, but it is not what the framework was tested with."],
            severity="error" if unusable else "warning",
            fixes=fixes,
        )


def shadowing(winner: Survey, others: list[Survey]) -> Iterator[Finding]:
    variable = winner.copy.source
    for other in others:
        if (
            variable in (SEARCH_VARIABLE, "LD_PRELOAD")
            and other.copy.source in ("wheel", "conda")
            and other.version != winner.version
        ):
            yield Finding(
                "shadowed-library",
                f"{variable} puts cuDNN {winner.version} before the environment's own {other.version}",
                ["Even where a framework opens its own libcudnn, as PyTorch does, the parts can come from there."],
                severity="warning",
                fixes=[without_folder(winner.copy.folder, variable)],
            )


def hardware(survey: Survey, inventory: Inventory, environment: Environment) -> Iterator[Finding]:
    driver, sm = version_tuple(environment.driver_version or ""), environment.sm
    version, cuda = version_tuple(inventory.version or ""), inventory.cuda
    if driver and cuda and driver[0] < cuda:
        least = f", from driver {_LEAST_DRIVER[cuda]}" if cuda in _LEAST_DRIVER else ""
        yield Finding(
            "driver-too-old",
            f"this cuDNN is built for CUDA {cuda}{least}, but the driver serves only CUDA {environment.driver_version}",
            fixes=[
                Fix(
                    "upgrade the driver, or use the build for its CUDA",
                    survey.reinstall(f"nvidia-cudnn-cu{driver[0]}").command,
                )
            ],
        )
    if sm is None or not version:
        return
    # NVIDIA's support matrices: 9.10.2 starts at sm50, and 9.17 at sm75. CUDA 13 itself starts at sm75.
    certain = version >= (9, 17) or (cuda or 0) >= 13 or (sm < 50 and version >= (9,))
    if sm < 75 and (certain or version >= (9, 11)):
        yield Finding(
            "unsupported-gpu",
            f"cuDNN {inventory.version} {'does' if certain else 'may'} not support {environment.gpu} (sm{sm})",
            severity="error" if certain else "warning",
            fixes=[Fix("install one that runs from sm50", survey.reinstall("nvidia-cudnn-cu12==9.10.2.*").command)],
        )
    elif inventory.newest_sm and sm // 10 > inventory.newest_sm // 10:
        yield Finding(
            "unsupported-gpu",
            f"{environment.gpu} (sm{sm}) is newer than this cuDNN, which knows up to sm{inventory.newest_sm}",
            ["At best it runs slowly, through kernels that the driver compiles."],
            severity="warning",
            fixes=[
                Fix("install a newer cuDNN", f"{survey.pip('install')} --upgrade nvidia-cudnn-cu{max(cuda or 0, 12)}")
            ],
        )


def no_driver(kernel_module: bool) -> Finding:
    if not kernel_module:
        return Finding("no-gpu", "there is no NVIDIA driver (libcuda.so.1), so nothing was executed", severity="note")
    return Finding(
        "missing-dependency",
        "libcuda.so.1 is missing, though NVIDIA's kernel module is loaded",
        fixes=[Fix("install the driver's libraries; start a container with --gpus all")],
    )


def memory_holders(gpus: list[dict[str, Any]]) -> list[str]:
    """For the GPUs that are nearly full."""
    lines = []
    for index, gpu in enumerate(gpus):
        if gpu["free"] < _LITTLE_MEMORY:
            lines.append(f"GPU {index} has {size(gpu['free'])} free of {size(gpu['total'])}.")
            holders = sorted(gpu["holders"], key=lambda holder: -(holder["bytes"] or 0))[:5]
            lines += [f"process {each['pid']} ({each['name']}) holds {size(each['bytes'] or 0)}" for each in holders]
            lines += ["Its holder is not visible from here: it may be in another container."] * (not holders)
    return lines


def little_memory(environment: Environment) -> Iterator[Finding]:
    if environment.memory_free is not None and environment.memory_free < _LITTLE_MEMORY:
        yield Finding(
            "gpu-full", f"{environment.gpu} has only {size(environment.memory_free)} free", severity="warning"
        )


def variables(environ: Mapping[str, str] = os.environ) -> Iterator[Finding]:
    for name, effect in _VARIABLES.items():
        if name not in environ:
            continue
        value = environ[name]
        finding = Finding("environment-variable", f"{name}={shorten(value, 200)} {effect}", severity="note")
        if name == "CUDA_VISIBLE_DEVICES" and value.strip() in ("", "-1"):
            finding.message, finding.severity = f"{name}={value} hides every GPU", "warning"
        elif name == "CUDNN_ERRATA_JSON_FILE" and not Path(value).is_file():
            finding.message, finding.severity = f"{name}={shorten(value, 200)} names no file", "warning"
        if finding.severity == "warning":
            finding.fixes = [Fix("unset it", f"unset {name}")]
        yield finding


def known_faults(environment: Environment) -> Iterator[Finding]:
    faults = list(faults_of(environment))
    if faults:
        details = [(f"on sm{fault['sm']}, " if "sm" in fault else "") + fault["effect"] for fault in faults]
        fix = Fix("verify your own program's convolutions", "cudnndiag run --replay -- python your_program.py")
        yield Finding(
            "known-fault", f"cuDNN {environment.cudnn_version} has known faults", details, "warning", fixes=[fix]
        )
