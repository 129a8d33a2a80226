"""Failures that a status or a loader's message explains alone, and the honest answer for all others."""

import re

from cudnndiag.model.finding import Finding
from cudnndiag.model.resources import table
from cudnndiag.model.status import PREFIX, RENAMED, is_allocation_failure

_LIBRARY = r"[\w.+-]+\.(?:so(?:\.\d+)*|dll)"
_NOT_FOUND = re.compile(
    rf"Could not load library ({_LIBRARY})\. Error: (?:\S*/)?({_LIBRARY}): cannot open shared"
    rf"|(?:Unable to load any of \{{|Could not locate )({_LIBRARY})"
    rf"|\b(libcudnn[\w.]*\.so[.\d]*): cannot open shared"
)
_UNDEFINED = re.compile(rf"(libcudnn\w*\.so[.\d]*): undefined symbol(?:: \S+, version ({_LIBRARY}))?")
_NOT_LOADED = re.compile(rf"Could not load library ({_LIBRARY})\. Error( code \d+|: [^\n]{{0,200}})")
_NO_SYMBOL = re.compile(r"(?:Cannot|Could not) load symbol (\w{1,80})(?: from (" + _LIBRARY + "))?")


def loader_failure(text: str) -> Finding | None:
    """What the loader's or the dispatcher's own words say, in anything that a process printed."""
    if match := _UNDEFINED.search(text):
        other = f" and {match[2]}" if match[2] else " and the part that it calls"
        return Finding("mixed-installation", f"{match[1]}{other} come from different cuDNN installations")
    if match := _NOT_FOUND.search(text):
        wanted, missing = match[1], match[2] or match[3] or match[4]
        if wanted and wanted != missing:
            return Finding("missing-dependency", f"{wanted} cannot load, because {missing} is missing")
        name = re.sub(r"(\.so\.\d+)[.\d]*", r"\1", missing)
        details = ["The loader says the same where the file is there and one that it needs is not."] if match[3] else []
        return Finding("missing-library" if "cudnn" in name else "missing-dependency", f"{name} was not found", details)
    if (match := _NOT_LOADED.search(text)) and "cud" in match[1]:
        details = ["Code 126 means that this file, or one that it needs such as zlibwapi.dll, was not found."]
        return Finding("broken-library", f"{match[1]} did not load: error{match[2]}", details * ("126" in match[2]))
    if (match := _NO_SYMBOL.search(text)) and match[1].startswith(("cudnn", "cublas")):
        if match[1].startswith("cublas"):
            return Finding("missing-dependency", f"cuDNN could not load cuBLASLt, which it needs for {match[1]}")
        return Finding("missing-library", f"the part of cuDNN that holds {match[1]} did not load")
    return None


def self_explaining(status: str | None, reason: str | None = None) -> Finding | None:
    reason = reason or ""
    name = RENAMED.get(status or "", status or "").removeprefix(PREFIX)
    if is_allocation_failure(status):
        where = "host memory" if status and "HOST" in status else "memory, most likely on the GPU"
        return Finding("out-of-memory", f"cuDNN could not allocate {where}")
    if "cudaGetDeviceCount" in reason:
        return Finding("no-device", "cuDNN found no usable GPU: none is visible, or the driver does not work")
    if name == "SUBLIBRARY_VERSION_MISMATCH":
        return Finding("mixed-installation", "the parts of cuDNN that were loaded are of different versions")
    if "SUBLIBRARY" in name:
        return loader_failure(reason) or Finding("missing-library", "a part of cuDNN did not load")
    if name == "NOT_SUPPORTED_ARCH_MISMATCH":
        return Finding("unsupported-gpu", "this cuDNN does not support this GPU's architecture, for this operation")
    if name == "NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING":
        return Finding("missing-dependency", "cuDNN could not load a library that it needs, such as NVRTC or libcuda")
    if name.startswith("NOT_SUPPORTED_INCOMPATIBLE_CUDA"):
        return Finding("driver-too-old", "the CUDA driver or runtime is not one that this cuDNN can use")
    return None


def usual_causes(status: str | None) -> list[str]:
    """Those of the status itself, or else of its family."""
    entries = table("statuses")
    name = RENAMED.get(status or "", status or "").removeprefix(PREFIX)
    known = max((key for key in entries if name.startswith(key)), key=len, default=None)
    return list(entries[known]["causes"]) if known else []


def undetermined(message: str, status: str | None) -> Finding:
    causes = usual_causes(status)
    return Finding(
        "undetermined", message, [f"Usual causes, none of them shown here: {'; '.join(causes)}."] * bool(causes)
    )
