"""Which GPUs, drivers and systems each cuDNN serves.

The figures are from NVIDIA's support matrices, at docs.nvidia.com/deeplearning/cudnn, unless another source is named.
"""

import os
import re
import sys
from enum import Enum
from typing import NamedTuple

USUAL_CUDA = 12
OLDEST_SM_OF_ANY = 30
OLDEST_SM = 50  # of cuDNN 9
# github.com/conda-forge/admin-requests/pull/1687: 9.11 dropped Maxwell, Pascal and Volta.
LAST_FOR_OLD_GPUS = "9.10.2"
FIRST_WITHOUT_OLD_GPUS = (9, 11)
OLDEST_SM_SINCE = 75
_BLACKWELL, _FIRST_FOR_BLACKWELL = 100, (9, 7)  # github.com/NVIDIA/TransformerEngine/pull/2584
# That can compile for the GPUs from each architecture on. Turing's is from its compatibility guide.
_FIRST_CUDA = {75: (10, 0), 80: (11, 0), 90: (11, 8), 100: (12, 8), 110: (13, 0), 120: (12, 8), 130: ()}
LAST_CUDA = {7: 10, 8: 12}  # by the major version of cuDNN

# Cards that cannot be a target, by the table in Ollama's docs/gpu.md.
_OLD_CARDS = {
    r"GTX ?16[56]0": 75,
    r"V100|TITAN V": 70,
    r"GTX? ?10[3-8]0|TITAN Xp|\bP40?\b|Quadro P\d{3,4}": 61,
    r"P100": 60,
    r"GTX ?9[5-8]0(?!M)|TITAN X\b|Tesla M[46]0": 52,
    r"GTX ?750": 50,
}


class System(Enum):
    LINUX = "Linux"
    WINDOWS = "Windows"
    WSL = "WSL"  # Linux's packages, on the driver of Windows (docs.nvidia.com/cuda/wsl-user-guide)
    # PyPI's CUDA 12 wheels for Arm are built for servers (github.com/bitsandbytes-foundation/bitsandbytes/pull/1941).
    JETSON = "Jetson"


class Driver(NamedTuple):
    linux: str
    windows: str | None


LEAST_DRIVER = {11: Driver("450.80.02", "452.39"), 12: Driver("525.60.13", "527.41"), 13: Driver("580.65.06", None)}
_UPGRADE = {
    System.WSL: "upgrade the driver in Windows, and install none inside WSL",
    System.JETSON: "upgrade JetPack, which holds the driver",
}


def this_system() -> System:
    if sys.platform == "win32":
        return System.WINDOWS
    if os.path.exists("/etc/nv_tegra_release"):
        return System.JETSON
    return System.WSL if "microsoft" in os.uname().release.lower() else System.LINUX


def least_driver(cuda: int, system: System) -> str | None:
    driver = LEAST_DRIVER.get(cuda)
    if driver is None or system is System.JETSON:
        return None
    return driver.linux if system is System.LINUX else driver.windows


def how_to_upgrade_the_driver(system: System) -> str:
    return _UPGRADE.get(system, "upgrade the driver")


def is_dropped(sm: int, version: tuple[int, ...]) -> bool:
    """Whether NVIDIA no longer supports so old a GPU."""
    if version >= FIRST_WITHOUT_OLD_GPUS:
        return sm < OLDEST_SM_SINCE
    return sm < OLDEST_SM and version >= (9,)


def first_cuda(sm: int) -> tuple[int, ...]:
    """Empty where that is not known."""
    return next((cuda for first, cuda in reversed(_FIRST_CUDA.items()) if sm >= first), ())


def is_before(sm: int, version: tuple[int, ...], cuda: int) -> bool:
    """Whether that build is older than the GPU."""
    return (cuda,) < first_cuda(sm)[:1] or (sm >= _BLACKWELL and version < _FIRST_FOR_BLACKWELL)


def old_architecture(card: str) -> int | None:
    return next((sm for names, sm in _OLD_CARDS.items() if re.search(names, card, re.IGNORECASE)), None)
