"""Failures that a status or cuDNN's reason explains alone."""

from cudnndiag.core.cudnn.status import PREFIX, RENAMED, is_allocation_failure
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.rules.texts.statements import loader_failure

_REASONS = {
    "% wDimA[1]": ("channel-mismatch", "the input's channels are no multiple of the filter's"),
    "groupCount * filterDesc": ("channel-mismatch", "the input's channels are not the filter's times the groups"),
    "wDimA[0] % g": ("group-mismatch", "the filters cannot be split into the groups"),
    "is_valid_spatial_dim": ("output-shape", "the output's spatial size is not what the formula gives"),
    "yDimA[N_DIM] != xDimA[N_DIM]": ("output-shape", "the output's batch is not the input's"),
    "!= wDimA[WK_DIM]": ("output-shape", "the output's channels are not the number of filters"),
    "dimA[i] <= 0": ("nonpositive-size", "a tensor has a size of 0 or less"),
    "DimA[dim] <= 0": ("nonpositive-size", "a tensor has a size of 0 or less"),
    "_dimA[d] < 0": ("nonpositive-size", "a tensor has a size of 0 or less"),
    "padA[i] < 0": ("bad-padding", "a pad is negative"),
    "dilationA[i] <= 0": ("bad-dilation", "a dilation is under 1"),
    "m_is_large_tensor": ("tensor-too-large", "a tensor spans 2^31 elements or more, where the legacy API stops"),
    "workSpaceSizeInBytes <": ("workspace-too-small", "the workspace is smaller than the algorithm needs"),
    "!handle ||": ("null-pointer", "the handle or a descriptor is null"),
    "Alignment() != 0": ("misaligned-pointer", "a pointer is less aligned than its tensor declares"),
}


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
    for sign, (code, message) in _REASONS.items():
        if sign in (reason or ""):
            return Finding(code, message, ["The sizes are not logged; CUDNN_LOGLEVEL_DBG=3 shows them."])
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
