"""The files of cuDNN that a process loaded, as LD_DEBUG and ldd print them."""

import posixpath
import re

from cudnndiag.logs.observed import Observed
from cudnndiag.logs.reader import Span

_LOADED = re.compile(r"(?:calling init:|=>)\s{1,20}(/\S{0,500})/(libcudnn\w{0,40}\.so\.\d{1,2})")
# Other names of one folder, on the usual systems.
_ALIASES = (
    (r"^/lib", "/usr/lib"),
    (r"/targets/[\w-]+/lib$", "/lib64"),
    (r"^/usr/local/cuda-[\d.]+", "/usr/local/cuda"),
)
_MOST_PROCESSES = 1000


def read(text: str, observed: Observed) -> list[Span]:
    processes = observed.loaded
    for folder, name in _LOADED.findall(text) if "libcudnn" in text else ():
        # A process loads each file once, so a name that comes again starts the next process.
        if not processes or (name in processes[-1] and len(processes) < _MOST_PROCESSES):
            processes.append({})
        folder = posixpath.normpath(folder)
        known = next((each for each in processes[-1].values() if _resolved(each) == _resolved(folder)), folder)
        processes[-1][name] = known
    return []


def _resolved(folder: str) -> str:
    for alias, real in _ALIASES:
        folder = re.sub(alias, real, folder)
    return folder
