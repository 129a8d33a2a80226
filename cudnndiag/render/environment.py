"""The environment, as lines of text."""

from collections.abc import Iterator
from pathlib import PurePath

from cudnndiag.core.evidence import Environment


def environment_lines(environment: Environment) -> Iterator[str]:
    parts = []
    if environment.cudnn_version:
        built = f" (CUDA {environment.cuda_version} build)" if environment.cuda_version else ""
        parts.append(f"cuDNN {environment.cudnn_version}{built}")
    if environment.gpu or environment.sm:
        sm = f"sm{environment.sm}" if environment.sm else ""
        gpu = (
            f"{environment.gpu} ({sm})"
            if environment.gpu and sm and sm not in environment.gpu
            else environment.gpu or sm
        )
        parts.append(f"target {gpu}" if environment.target else gpu)
    if environment.driver_version:
        parts.append(f"driver for CUDA {environment.driver_version}")
    if parts:
        yield ", ".join(parts)
    folders: dict[str, list[str]] = {}
    for file in map(PurePath, environment.libraries):
        folders.setdefault(str(file.parent), []).append(file.name)
    for folder, names in folders.items():
        main = next((name for name in names if name.startswith("libcudnn.")), None)
        parts = [name.split(".")[0].removeprefix("libcudnn_") for name in names if name.startswith("libcudnn_")]
        others = [name for name in names if name != main and not (main and name.startswith("libcudnn_"))]
        named = [f"{main} (with {', '.join(parts)})" if parts else main] if main else []
        yield f"loaded from {folder}: {', '.join([*named, *others])}"
