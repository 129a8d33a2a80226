"""Loads each part of one cuDNN and what it depends on, by way of a child, and records the outcome."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cudnndiag.core.cudnn.status import version_text
from cudnndiag.install import elf, linker, locate, wheels
from cudnndiag.install.survey import Survey

Ask = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass
class Part:
    name: str  # of its file
    file: Path | None
    damage: str | None = None
    error: str | None = None  # the loader's
    version: str | None = None
    agrees: bool = True  # with the version of the parts under it
    tried: bool = False
    borrowed: bool = False  # from the interpreter, since none lies beside cuDNN

    @property
    def state(self) -> str:
        if self.file is None or self.damage or self.error:
            return "missing" if self.file is None else "damaged" if self.damage else "does not load"
        return "not tried" if not self.tried else "ok" if self.agrees else "other version"


@dataclass
class Inventory:
    parts: list[Part] = field(default_factory=list)  # the dispatcher first
    dependencies: dict[str, Part] = field(default_factory=dict)  # cublasLt and nvrtc
    version: str | None = None
    cuda: int | None = None  # the major version that it was built with
    newest_sm: int | None = None


def take_inventory(survey: Survey, ask: Ask) -> Inventory:
    inventory = Inventory(version=survey.version)
    copy = survey.copy
    borrowed = locate.companions(copy, survey.python)
    companions = locate.companions_beside(copy) + borrowed
    if survey.major < 9:  # its parts link cuBLAS outright
        for linked in sorted(
            (each for each in companions if "cublas" in each.name), key=lambda each: "Lt" not in each.name
        ):
            ask({"request": "any", "paths": [str(linked)]})
    files = {"": copy.library} | survey.parts
    for name, file in files.items():
        part = Part(survey.file_name(name) if name else copy.library.name, file, elf.damage(file) if file else None)
        # The other parts link the first two. A bad one would fail them all, or crash the loader.
        needed = inventory.parts[1:2] + inventory.parts[2:3] * name.startswith(("cnn", "adv"))
        inventory.parts.append(part)
        if part.file and not part.damage and all(each.state in ("ok", "other version") for each in needed):
            whole = survey.major < 8  # before 8 there is only one file
            request = (
                {"request": "part", "name": name, "path": str(file)}
                if name or whole
                else {"request": "any", "paths": [str(file)]}
            )
            _record(inventory, part, ask(request))
    for wheel in survey.wheels[:1]:
        inventory.cuda = inventory.cuda or wheels.cuda_of(wheel.name)
    if inventory.cuda and survey.major >= 8:
        for kind in ("cublasLt", "nvrtc"):
            dependency = inventory.dependencies[kind] = _dependency(kind, inventory.cuda, companions, ask)
            dependency.borrowed = dependency.file in borrowed
    return inventory


def _record(inventory: Inventory, part: Part, answer: dict[str, Any]) -> None:
    part.tried, part.error = True, answer.get("error")
    part.version, part.agrees = answer.get("version"), answer.get("agrees", True)
    if "cudnnGetVersion" in answer:
        inventory.version = part.version = version_text(answer["cudnnGetVersion"])
        inventory.cuda = answer.get("cudnnGetCudartVersion", 0) // 1000 or None
        inventory.newest_sm = answer.get("cudnnGetMaxDeviceVersion", 0) // 10 or None


def _dependency(kind: str, cuda: int, companions: list[Path], ask: Ask) -> Part:
    suffix = {"nvrtc": f"{cuda}0_0"}.get(kind, cuda)
    # CUDA 11's NVRTC has the name of 11.2 throughout.
    name = (
        f"{kind}64_{suffix}.dll"
        if linker.WINDOWS
        else f"lib{kind}.so.{'11.2' if (kind, cuda) == ('nvrtc', 11) else cuda}"
    )
    files = [file for file in companions if file.name == name]
    if files and (damage := elf.damage(files[0])):
        return Part(name, files[0], damage)
    answer = ask({"request": "any", "paths": [*map(str, files), name]})
    if "path" in answer:
        return Part(name, Path(answer["path"]), tried=True)
    absent = not files and (f"{name}: cannot open" in answer["error"] or linker.WINDOWS)
    return Part(name, None if absent else next(iter(files), Path(name)), error=None if absent else answer["error"])
