"""Whether a cuDNN serves a GPU's architecture. Asked about a described device, cuDNN offers engines for any at all."""

from cudnndiag.core.cudnn.status import version_tuple
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.results.finding import Finding, Fix

# NVIDIA's support matrices: cuDNN 9 starts at sm50, and 9.10.2 is its last release for GPUs before sm75.
OLDEST_SM = 50
LAST_FOR_OLD_GPUS = "9.10.2"
_OLDEST_SM_SINCE = 75
_FIRST_CUDA = {10: (12, 8), 11: (13, 0), 12: (12, 8)}  # that can compile for each generation


def is_dropped(sm: int, version: tuple[int, ...]) -> bool:
    """Whether NVIDIA no longer supports so old a GPU."""
    if version[:2] > version_tuple(LAST_FOR_OLD_GPUS)[:2]:
        return sm < _OLDEST_SM_SINCE
    return sm < OLDEST_SM and version >= (9,)


def unserved(environment: Environment) -> Finding | None:
    """Why a prediction for this target would mean nothing."""
    sm, cudnn = environment.sm, environment.cudnn_version
    if sm is None or cudnn is None:
        return None
    if is_dropped(sm, version_tuple(cudnn)):
        older = Fix(f"name a cuDNN {LAST_FOR_OLD_GPUS} for CUDA 12 with --cudnn, since that runs from sm{OLDEST_SM}")
        message = f"cuDNN {cudnn} supports sm{_OLDEST_SM_SINCE} and later, and not sm{sm}"
        return Finding("unsupported-gpu", message, fixes=[older])
    cuda = version_tuple(environment.cuda_version or "")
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
