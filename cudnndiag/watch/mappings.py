"""Follows which of cuDNN's files a program's processes load. The parts load on first use, so one look is too few."""

import filecmp
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cudnndiag.core.results.finding import Finding
from cudnndiag.core.words import listing
from cudnndiag.install import elf, wheels
from cudnndiag.install.mapped import mapped_libraries

_PART = re.compile(r"libcudnn(?:_\w+)?\.so\.(?P<major>\d+)(?P<release>\.\d+\.\d+)?[.\d]*")
_PAUSE_PER_LOOK = 20  # so that looking takes a twentieth of the time at most


class Mappings:
    def __init__(self) -> None:
        self.by_process: dict[str, set[str]] = {}
        self.size_limits: dict[str, int] = {}  # the largest file that a process may write, where that is limited
        self._living: set[str] = set()
        self._next_look = 0.0

    def follow(self, process: str) -> None:
        self._living.add(process)
        self._look_at(process)

    def look(self) -> None:
        started = time.monotonic()
        if started >= self._next_look:
            self._living = {process for process in self._living if os.path.exists(f"/proc/{process}")}
            for process in self._living:
                self._look_at(process)
            self._next_look = started + _PAUSE_PER_LOOK * (time.monotonic() - started)

    def _look_at(self, process: str) -> None:
        self.by_process.setdefault(process, set()).update(mapped_libraries(process))
        if sys.platform == "linux":
            import resource

            with suppress(OSError, ValueError):
                limit, _ = resource.prlimit(int(process), resource.RLIMIT_FSIZE)
                if limit != resource.RLIM_INFINITY:
                    self.size_limits[process] = limit


def mixed_installations(libraries: Iterable[str]) -> Iterator[Finding]:
    """Of one process. Two major versions have different names, and live side by side."""
    by_major: dict[str, dict[Path, str | None]] = {}
    for file in sorted(map(Path, libraries), key=lambda file: file.name):  # the dispatcher first
        if name := _PART.fullmatch(file.name):
            by_major.setdefault(name["major"], {})[file] = name["release"]
    for releases in by_major.values():
        first, *others = releases
        foreign = [
            file for file in others if _differ(releases[first], releases[file]) or not _belongs_in(first.parent, file)
        ]
        foreign = foreign or _copied_into_wheel(first, others)
        if foreign:
            names = listing(dict.fromkeys(file.name for file in foreign))
            message = f"the program loaded {names} from another cuDNN installation than {first.name}"
            yield Finding("mixed-installation", message, [str(file) for file in (first, *foreign)])


def _differ(release: str | None, other: str | None) -> bool:
    return release is not None and other is not None and release != other


def _copied_into_wheel(dispatcher: Path, parts: list[Path]) -> list[Path]:
    """A wheel's files have no release in their names, but the graph library holds one inside."""
    in_a_wheel = len(dispatcher.parents) > 3 and dispatcher.parent.parent.name == "cudnn"
    installed = wheels.cudnn_wheels(dispatcher.parents[3]) if in_a_wheel else []
    if len(installed) != 1 or not dispatcher.name.startswith("libcudnn."):
        return []
    (wheel,) = installed
    stamps = {part: elf.stamped_version(part) for part in parts if part.name.startswith("libcudnn_graph.")}
    foreign = [part for part, stamp in stamps.items() if stamp and not f"{wheel.version}.".startswith(f"{stamp}.")]
    if not foreign:
        return []
    changed = {file.name for file, _ in wheels.changed_files(wheel, thorough=False)}
    return [part for part in foreign if part.name in changed and dispatcher.name not in changed]


def _belongs_in(folder: Path, part: Path) -> bool:
    """It lies there, or is a copy of what does."""
    try:
        return part.parent == folder or filecmp.cmp(folder / part.name, part, shallow=False)
    except OSError:
        return False
