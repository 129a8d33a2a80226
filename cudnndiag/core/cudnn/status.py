"""cuDNN's statuses and version numbers, in the numbering before and after version 9."""

PREFIX = "CUDNN_STATUS_"
SUCCESS = PREFIX + "SUCCESS"


def _numbered(first: int, *names: str) -> dict[int, str]:
    return {first + position: PREFIX + name for position, name in enumerate(names)}


STATUSES_8 = _numbered(
    0, "SUCCESS", "NOT_INITIALIZED", "ALLOC_FAILED", "BAD_PARAM", "INTERNAL_ERROR", "INVALID_VALUE", "ARCH_MISMATCH",
    "MAPPING_ERROR", "EXECUTION_FAILED", "NOT_SUPPORTED", "LICENSE_ERROR", "RUNTIME_PREREQUISITE_MISSING",
    "RUNTIME_IN_PROGRESS", "RUNTIME_FP_OVERFLOW", "VERSION_MISMATCH",
)  # fmt: skip


def _family(first: int, family: str, *members: str, gap: int = 0) -> dict[int, str]:
    return {first: PREFIX + family} | _numbered(first + 1 + gap, *(f"{family}_{member}" for member in members))


STATUSES_9 = (
    {0: SUCCESS, 2001: PREFIX + "INVALID_VALUE"}
    | _numbered(
        1001, "NOT_INITIALIZED", "SUBLIBRARY_VERSION_MISMATCH", "SERIALIZATION_VERSION_MISMATCH", "DEPRECATED",
        "LICENSE_ERROR", "RUNTIME_IN_PROGRESS", "RUNTIME_FP_OVERFLOW", "SUBLIBRARY_LOADING_FAILED",
    )
    | _family(
        2000, "BAD_PARAM", "NULL_POINTER", "MISALIGNED_POINTER", "NOT_FINALIZED", "OUT_OF_BOUND", "SIZE_INSUFFICIENT",
        "STREAM_MISMATCH", "SHAPE_MISMATCH", "DUPLICATED_ENTRIES", "ATTRIBUTE_TYPE", "CUDA_GRAPH_MISMATCH",
        "DESCRIPTOR_TYPE", gap=1,
    )
    | _family(
        3000, "NOT_SUPPORTED", "GRAPH_PATTERN", "SHAPE", "DATA_TYPE", "LAYOUT", "INCOMPATIBLE_CUDA_DRIVER",
        "INCOMPATIBLE_CUDART", "ARCH_MISMATCH", "RUNTIME_PREREQUISITE_MISSING", "SUBLIBRARY_UNAVAILABLE",
        "SHARED_MEMORY_INSUFFICIENT", "PADDING", "BAD_LAUNCH_PARAM", "CUDA_GRAPH_NATIVE_API", "INVALID_DYNAMIC_SHAPE",
    )
    | _family(
        4000, "INTERNAL_ERROR", "COMPILATION_FAILED", "UNEXPECTED_VALUE", "HOST_ALLOCATION_FAILED",
        "DEVICE_ALLOCATION_FAILED", "BAD_LAUNCH_PARAM", "TEXTURE_CREATION_FAILED",
    )
    | _family(5000, "EXECUTION_FAILED", "CUDA_DRIVER", "CUBLAS", "CUDART", "CURAND")
)  # fmt: skip

# Names from before version 9 that now stand for a sub-code.
RENAMED = {
    PREFIX + "ALLOC_FAILED": STATUSES_9[4003],
    PREFIX + "ARCH_MISMATCH": STATUSES_9[3007],
    PREFIX + "MAPPING_ERROR": STATUSES_9[4006],
    PREFIX + "RUNTIME_PREREQUISITE_MISSING": STATUSES_9[3008],
    PREFIX + "VERSION_MISMATCH": STATUSES_9[1002],
}
STATUS_NAMES = frozenset(STATUSES_8.values()) | frozenset(STATUSES_9.values())


def status_name(number: int) -> str:
    """The two numberings share only 0, so a number names one status."""
    return STATUSES_9.get(number) or STATUSES_8.get(number) or f"cuDNN status {number}"


def is_kind(status: str | None, *families: str) -> bool:
    return status is not None and status.removeprefix(PREFIX).startswith(families)


def is_allocation_failure(status: str | None) -> bool:
    return status is not None and status.endswith(("ALLOC_FAILED", "ALLOCATION_FAILED"))


def version_text(number: int) -> str:
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def version_tuple(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(".")[:3] if part.isdecimal())


def version_number(text: str) -> int:
    major, minor, patch = (*version_tuple(text), 0, 0)[:3]
    return major * (10000 if major >= 9 else 1000) + minor * 100 + patch
