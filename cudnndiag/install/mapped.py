"""What a running process has really loaded."""

import re
from pathlib import Path

_MAPPED = re.compile(r"/.*/lib(?:cudnn|cublasLt|nvrtc\.)[^/]*$")


def mapped_libraries(process: str = "self") -> list[str]:
    """The files of cuDNN, cuBLASLt and NVRTC that a process has really loaded. Empty without /proc."""
    try:
        lines = Path("/proc", process, "maps").read_text(errors="replace").splitlines()
    except OSError:
        return []
    return sorted({match[0] for line in lines if ("cu" in line or "nvrtc" in line) and (match := _MAPPED.search(line))})
