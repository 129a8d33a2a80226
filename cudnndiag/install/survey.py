"""One copy of cuDNN as the file system shows it: its version, where each part would come from, and how to repair it."""

import re
import shlex
from functools import cached_property
from pathlib import Path

from cudnndiag.install import elf, locate, wheels
from cudnndiag.install.locate import WINDOWS, Copy, Interpreter
from cudnndiag.model.command import shell_path
from cudnndiag.model.finding import Fix

# Each after those that it needs.
PARTS = {
    8: ("ops_infer", "ops_train", "cnn_infer", "cnn_train", "adv_infer", "adv_train"),
    9: ("graph", "ops", "cnn", "adv", "heuristic", "engines_precompiled", "engines_runtime_compiled"),
}


class Survey:
    def __init__(self, copy: Copy, python: Interpreter) -> None:
        self.copy, self.python = copy, python
        self.major = locate.major_version(copy.library) or locate.major_version(copy.library.resolve())

    @cached_property
    def site(self) -> Path | None:
        """The site-packages folder, for a copy that is laid out as a wheel."""
        folder = self.copy.folder
        return folder.parents[2] if folder.parts[-3:-1] == ("nvidia", "cudnn") else None

    @cached_property
    def wheels(self) -> list[wheels.Wheel]:
        return wheels.cudnn_wheels(self.site) if self.site else []

    @cached_property
    def version(self) -> str | None:
        first = next(iter(locate.sub_libraries(self.copy).values()), self.copy.library)
        named = re.search(r"\.so\.(\d+\.\d+\.\d+)", self.copy.library.resolve().name)
        recorded = ".".join(self.wheels[0].version.split(".")[:3]) if len(self.wheels) == 1 else None
        return (named and named[1]) or elf.stamped_version(first) or recorded

    def file_name(self, part: str) -> str:
        return f"cudnn_{part}64_{self.major}.dll" if WINDOWS else f"libcudnn_{part}.so.{self.major}"

    @cached_property
    def parts(self) -> dict[str, Path | None]:
        """The file that each part would be loaded from. None: there is none."""
        own = locate.sub_libraries(self.copy)
        folders = [self.copy.folder]
        if self.copy.source != "--cudnn":
            searched, system = locate.search_path(), list(locate.system_folders())
            first = elf.prefers_own_folder(self.copy.library)
            folders = [*folders, *searched, *system] if first else [*searched, *folders, *system]
        found = [own if folder == self.copy.folder else locate.sub_libraries(self.copy, folder) for folder in folders]
        names = dict.fromkeys([*PARTS.get(self.major, ()), *own])
        return {name: next((parts[name] for parts in found if name in parts), None) for name in names}

    def pip(self, verb: str) -> str:
        command = f"{shell_path(self.python.executable)} -m pip {verb}"
        elsewhere = self.site and self.site.resolve() not in [folder.resolve() for folder in self.python.folders]
        return (
            f"{command} --upgrade --target {shell_path(self.site)}"
            if self.site and elsewhere and verb == "install"
            else command
        )

    def reinstall(self, requirement: str | None = None, cuda: int = 12) -> Fix:
        folder = str(self.copy.folder)
        if requirement or self.site:
            versioned = f"nvidia-cudnn-cu{cuda}" + (f"=={self.version}.*" if self.version else "")
            wanted = requirement or (self.wheels[0].requirement if self.wheels else versioned)
            return Fix("reinstall cuDNN", f"{self.pip('install')} --force-reinstall --no-deps {shlex.quote(wanted)}")
        if (self.copy.folder.parent / "conda-meta").is_dir():
            return Fix(
                "reinstall cuDNN", f"conda install --force-reinstall -p {shell_path(self.copy.folder.parent)} cudnn"
            )
        if folder.startswith(("/usr/lib", "/lib")):
            package = f"libcudnn9-cuda-{cuda}" if self.major == 9 else f"libcudnn{self.major}"
            manager = "apt-get install --reinstall" if "-linux-gnu" in folder else "dnf reinstall"
            return Fix("reinstall cuDNN", f"sudo {manager} {package}")
        summary = f"put a whole cuDNN in {folder}, or install a wheel and use that"
        return Fix(summary, f"{self.pip('install')} nvidia-cudnn-cu{cuda}")
