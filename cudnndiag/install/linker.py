"""Where the system's loader looks for a library that is asked for by name."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from cudnndiag.install import elf

WINDOWS = sys.platform == "win32"
SEARCH_VARIABLE = "PATH" if WINDOWS else "LD_LIBRARY_PATH"


def search_path() -> list[Path]:
    return [Path(entry).absolute() for entry in os.environ.get(SEARCH_VARIABLE, "").split(os.pathsep) if entry]


def preloaded() -> list[str]:
    return os.environ.get("LD_PRELOAD", "").replace(":", " ").split()


def system_folders() -> Iterator[Path]:
    # The loader's cache holds its paths as plain strings, which saves starting ldconfig.
    try:
        cache = Path("/etc/ld.so.cache").read_bytes()
    except OSError:
        cache = b""
    for file in re.findall(rb"\0(/[^\0]*/libcudnn\.so[.\d]*)(?=\0)", cache):
        yield Path(os.fsdecode(file)).parent
    if not WINDOWS:
        yield from (Path(f"/usr/lib/{os.uname().machine}-linux-gnu"), Path("/usr/lib64"), Path("/usr/lib"))


def search_order(asker: Path, ancestors: Sequence[Path] = ()) -> list[Path]:
    """The folders that are tried for `asker`. Its ancestors are the libraries that link it, and last the program.

    An RPATH comes before LD_LIBRARY_PATH and is handed down. A RUNPATH comes after it, and switches every RPATH off.
    """
    if WINDOWS:  # the worker and the frameworks put the library's own folder first
        return [asker.parent, *search_path()]
    runpath = elf.links(asker).runpath
    rpaths = [] if runpath else [folder for file in (asker, *ancestors) for folder in elf.links(file).rpath]
    return list(dict.fromkeys([*rpaths, *search_path(), *runpath, *system_folders()]))


def first_found(names: Iterable[str], folders: Sequence[Path]) -> Path | None:
    """Each name is looked for everywhere before the next is tried."""
    return next((folder / name for name in names for folder in folders if os.path.exists(folder / name)), None)
