"""Causes that any operation can have: what a status, a reason or a known message says, and a misaligned pointer."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from cudnndiag.core.cudnn.status import PREFIX, RENAMED, is_allocation_failure
from cudnndiag.core.resources import table
from cudnndiag.core.results.catalog import causes_of
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.words import commas, plural
from cudnndiag.logs.loader import loader_statement
from cudnndiag.logs.observed import Misaligned, Statement

# The first that matches a call's name gives its stage, which the causes in data/statuses.toml refer to.
_STAGES = {
    "handle": r"cudnn(?:Create|Destroy|SetStream)$",
    "tensor": r"cudnn(?:Set|Get)(?:Tensor|Filter)",
    "convolution": r"cudnnSetConvolution\w*Descriptor",
    "descriptor": r"cudnn(?:Set|Create|Destroy|Get\w+Descriptor|BackendSetAttribute|Get\w+OutputDim)",
    "planning": r"cudnn(?:Get|Backend(?!Execute))",
    "execution": r"cudnn",
}
_CODE = "misaligned-pointer"
_LATE = 'The call can return SUCCESS, and a later call then reports "misaligned address".'
_TOLERATED = "Scalars and lists of lengths are usually read one element at a time, so this is probably harmless."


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


def from_reason(reason: str | None) -> Finding | None:
    """For a traceback without arguments: the broken rule, though not the numbers."""
    for sign, entry in table("reasons").items():
        if sign in (reason or ""):
            return Finding(
                entry["code"], entry["message"], ["The sizes are not logged; CUDNN_LOGLEVEL_DBG=3 shows them."]
            )
    return None


def refused_descriptor(call: str) -> Finding:
    """For NOT_SUPPORTED from a call that only describes a tensor, where the text does not give the sizes."""
    return Finding(
        "tensor-too-large",
        f"{call} refused a tensor, most likely because it has 2^31 elements or more",
        [
            "No algorithm is involved at this point. The call also refuses a tensor with fewer than 3 or more than "
            "8 axes, or with a negative stride."
        ],
        fixes=[Fix("use a smaller batch or a smaller input, so that every tensor stays under 2^31 elements")],
    )


def stage_of(call: str | None) -> str | None:
    return next((stage for stage, names in _STAGES.items() if re.match(names, call or "")), None)


def usual_causes(status: str | None, call: str | None = None, sizes_checked: bool = False) -> list[str]:
    """A sentence, or nothing. With `sizes_checked`, the rules have ruled out what sizes and types can show."""
    stage = stage_of(call)
    of_another_operation = stage == "execution" and not re.search("Convolution|Backend", call or "")
    causes = [
        cause["cause"]
        for cause in (causes_of(status) if status else [])
        if (stage is None or stage in cause.get("stages", _STAGES))
        and not (sizes_checked and cause.get("in_sizes"))
        and not (of_another_operation and cause.get("convolution"))
    ]
    where = f" in {call}" if stage and "Backend" not in (call or "") else ""
    return [f"Usual causes of this status{where}: {'; '.join(causes)}."] if causes else []


def finding_of(statement: Statement, count: int = 1) -> Finding:
    return finding_from(table("messages")[statement.name], dict(statement.values), count)


def finding_from(entry: dict[str, Any], values: dict[str, str], count: int = 1) -> Finding:
    finding = Finding(entry["code"], entry["message"].format(**values), severity=entry.get("severity", "error"))
    for detail in entry.get("details", ()):
        with suppress(KeyError):
            finding.details.append(detail.format(**values))
    finding.status, finding.call = values.get("status"), values.get("call")
    finding.count, finding.stated, finding.cures = count, values, tuple(entry.get("cures", ()))
    for fix in entry.get("fixes", ()):
        with suppress(KeyError):
            words = {name: fix[name].format(**values) for name in ("summary", "pytorch") if name in fix}
            finding.fixes.append(Fix(**fix | words))
    return finding


def loader_failure(text: str) -> Finding | None:
    statement = loader_statement(text)
    return statement and finding_of(statement)


def misaligned_pointer(pointer: Misaligned) -> Finding:
    true = pointer.offset & -pointer.offset
    message = (
        f"the pointer of the {pointer.dtype} tensor [{commas(pointer.shape)}] (uid {pointer.uid}) "
        f"is aligned to {plural(true, 'byte')}, but its descriptor declares {pointer.declared}"
    )
    if pointer.tolerated:
        return Finding(_CODE, message, [_TOLERATED], "note")
    copy = Fix(
        "copy that tensor, which is probably a slice of a larger one",
        cudnn_call=f"copy it to a fresh allocation, or set CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT to {true}",
        pytorch="tensor = tensor.clone()",
    )
    return Finding(_CODE, message, [_LATE], fixes=[copy])


def with_misaligned(findings: list[Finding], pointers: Iterable[Misaligned]) -> list[Finding]:
    """One operation's findings, with its logged pointers. Its own account of them stands, if that has a remedy."""
    if any(each.code == _CODE and (each.candidates or each.fixes) for each in findings):
        return findings
    found = sorted(map(misaligned_pointer, pointers), key=lambda finding: finding.rank)
    explained = [each for each in findings if each.code in (_CODE, "execution-fault")]
    if not (found and explained) or found[0].severity != "error":
        return findings + found
    found[0].cite_as(explained[0])
    return found + [each for each in findings if each not in explained]


def explains(finding: Finding, cuda_error: str) -> bool:
    """Whether that error of CUDA's is only the late report of this finding's pointer."""
    return finding.code == _CODE and finding.severity == "error" and "misaligned" in cuda_error.lower()
