"""Whether a cuDNN serves a GPU's architecture. Asked about a described device, cuDNN offers engines for any at all."""

from cudnndiag.core.evidence import Environment
from cudnndiag.core.finding import Finding, Fix
from cudnndiag.core.status import version_tuple

_FIRST_CUDA = {10: (12, 8), 11: (13, 0), 12: (12, 8)}  # that can compile for each generation


def is_dropped(sm: int, version: tuple[int, ...], cuda: int | None) -> bool:
    """Whether NVIDIA no longer supports so old a GPU."""
    return sm < 75 and (version >= (9, 17) or (cuda or 0) >= 13 or (sm < 50 and version >= (9,)))


def is_refused_by_pytorch(sm: int, version: tuple[int, ...]) -> bool:
    return sm < 75 and version >= (9, 11)


def unserved(environment: Environment) -> Finding | None:
    """Why a prediction for this target would mean nothing."""
    sm, cudnn = environment.sm, environment.cudnn_version
    if sm is None or cudnn is None:
        return None
    version, cuda = version_tuple(cudnn), version_tuple(environment.cuda_version or "")
    older = [Fix("name a cuDNN 9.10.2 for CUDA 12 with --cudnn, since that runs from sm50")]
    if is_dropped(sm, version, next(iter(cuda), None)):
        return Finding("unsupported-gpu", f"cuDNN {cudnn} supports sm75 and later, and not sm{sm}", fixes=older)
    if is_refused_by_pytorch(sm, version):
        message = f"PyTorch refuses cuDNN {cudnn} on sm{sm}: from 9.11 on it needs sm75"
        return Finding("unsupported-gpu", message, severity="warning", fixes=older)
    needed = _FIRST_CUDA.get(sm // 10)
    if needed and cuda and cuda < needed:
        return Finding(
            "unsupported-gpu",
            f"cuDNN {cudnn} was built with CUDA {environment.cuda_version}, and has no kernels for sm{sm}",
            ["What it would answer about that GPU means nothing, so nothing is predicted."],
            severity="warning",
            fixes=[Fix(f"name a cuDNN for CUDA {needed[0]}.{needed[1]} or later with --cudnn")],
        )
    return None
