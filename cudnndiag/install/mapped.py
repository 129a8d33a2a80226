"""What a running process has really loaded."""

import re
from collections.abc import Iterable
from pathlib import Path

_MAPPED = re.compile(r"/.*/lib(?:cudnn|cublasLt|nvrtc\.)[^/]*$")
ENGINE_PARTS = {"heuristic", "engines_precompiled", "engines_runtime_compiled"}  # of cuDNN 9


def mapped_libraries(process: str = "self") -> list[str]:
    """The files of cuDNN, cuBLASLt and NVRTC that a process has really loaded. Empty without /proc."""
    try:
        lines = Path("/proc", process, "maps").read_text(errors="replace").splitlines()
    except OSError:
        return []
    likely = (line for line in lines if "cu" in line or "nvrtc" in line)  # far quicker than the pattern
    return sorted({match[0] for match in map(_MAPPED.search, likely) if match})


def engine_parts_in(libraries: Iterable[str]) -> set[str]:
    """Without its heuristics or its precompiled engines, cuDNN goes on with the runtime-compiled ones alone."""
    return ENGINE_PARTS & {Path(file).name.partition(".")[0].removeprefix("libcudnn_") for file in libraries}
