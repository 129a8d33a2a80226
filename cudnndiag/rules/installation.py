"""What is broken in an installation's files, and the command that repairs it."""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from cudnndiag.install.inventory import Inventory, Part
from cudnndiag.install.locate import SEARCH_VARIABLE
from cudnndiag.install.survey import Survey
from cudnndiag.install.wheels import Wheel, Wish
from cudnndiag.model.finding import Finding, Fix
from cudnndiag.model.words import listing, shorten

_NEEDS = re.compile(r"([\w.+-]+\.so[.\d]*): cannot open shared object")
_SYSTEM_PACKAGES = {"libz.so.1": "zlib1g", "libstdc++.so.6": "libstdc++6"}
_WHEELS = {"cublasLt": "nvidia-cublas", "nvrtc": "nvidia-cuda-nvrtc"}


def without_folder(folder: Path, variable: str = SEARCH_VARIABLE) -> Fix:
    if variable == "LD_PRELOAD":
        return Fix("stop preloading it", "unset LD_PRELOAD")
    mark = shlex.quote(str(folder).removeprefix(str(Path.home())))  # without the home, which reports leave out
    kept = f"$(echo \"${variable}\" | tr : '\\n' | grep -vF {mark} | paste -sd:)"
    return Fix(f"take {folder} off {variable}", f"export {variable}={kept}")


def parts(survey: Survey, inventory: Inventory, searched: list[Path]) -> Iterator[Finding]:
    reinstall = survey.reinstall(cuda=inventory.cuda or 12)
    folder = survey.copy.folder
    if missing := [part.name for part in inventory.parts if part.file is None]:
        verb = "is" if len(missing) == 1 else "are"
        yield Finding("missing-library", f"{listing(missing)} {verb} missing from {folder}", fixes=[reinstall])
    foreign = [part for part in inventory.parts if part.file and part.file.parent.resolve() != folder.resolve()]
    for other in dict.fromkeys(part.file.parent for part in foreign if part.file):
        names = listing(part.name for part in foreign if part.file and part.file.parent == other)
        fixes = [without_folder(other)] if other in searched else [reinstall]
        yield Finding("mixed-installation", f"{names} would load from {other}, and the rest from {folder}", fixes=fixes)
    own = [part for part in inventory.parts if part not in foreign]
    mismatched = [part for part in own if _mismatches(part, inventory)]
    if mismatched and not foreign:
        yield _mixed(mismatched, inventory, reinstall)
    for part in own:
        if part.damage:
            yield Finding("broken-library", f"{part.name} {part.damage}", [f"in {folder}"], fixes=[reinstall])
        elif part.error and part not in mismatched:
            yield _unloadable(part, reinstall)


def _mismatches(part: Part, inventory: Inventory) -> bool:
    other_version = part.version not in (None, inventory.version)
    return not part.agrees or other_version or bool(re.search(r"undefined symbol: \w*cudnn", part.error or ""))


def _mixed(mismatched: list[Part], inventory: Inventory, reinstall: Fix) -> Finding:
    # A part that only disagrees may do so because one under it is of another version.
    named = [part for part in mismatched if part.error or part.version not in (None, inventory.version)] or mismatched
    first = inventory.parts[1]
    names = listing(part.name + (f" ({part.version})" if part.version else "") for part in named)
    details = [shorten(part.error.partition(": ")[2], 160) for part in named if part.error][:1]
    verb = "is" if len(named) == 1 else "are"
    message = f"{names} {verb} of another cuDNN version than {first.name} ({inventory.version})"
    return Finding("mixed-installation", message, details, fixes=[reinstall])


def _unloadable(part: Part, reinstall: Fix) -> Finding:
    error = part.error or ""
    needs = _NEEDS.search(error)
    if needs is None or "cudnn" in needs[1]:
        return Finding("broken-library", f"{part.name} does not load", [shorten(error, 300)], fixes=[reinstall])
    package = _SYSTEM_PACKAGES.get(needs[1])
    fix = (
        Fix(f"install {needs[1]}", f"sudo apt-get install {package}")
        if package
        else Fix(f"install the package that has {needs[1]}")
    )
    return Finding(
        "missing-dependency", f"{needs[1]} is missing, so cuDNN does not load", [shorten(error, 300)], fixes=[fix]
    )


def dependencies(survey: Survey, inventory: Inventory) -> Iterator[Finding]:
    for kind, part in inventory.dependencies.items():
        cuda, essential = inventory.cuda or 12, kind == "cublasLt"
        wheel = f"{_WHEELS[kind]}-cu{cuda}" if cuda < 13 else f"'{_WHEELS[kind]}=={cuda}.*'"
        fixes = [Fix(f"install {part.name}", f"{survey.pip('install')} --force-reinstall --no-deps {wheel}")]
        if part.state != "ok":
            problem = "is missing" if part.file is None else part.damage or "does not load"
            purpose = "" if essential else " for its runtime-compiled engines"
            details = [shorten(part.error, 300)] if part.error else []
            message = f"{part.name} {problem}, and cuDNN needs it{purpose}"
            yield Finding("missing-dependency", message, details, "error" if essential else "note", fixes=fixes)
        elif essential and part.borrowed and survey.site and survey.copy.source == "--cudnn":
            message = f"{part.name} is missing from {survey.site}, and was borrowed from this interpreter"
            yield Finding("missing-dependency", message, severity="warning", fixes=fixes)


def wheel_conflict(survey: Survey, wishes: list[Wish], cuda: int | None) -> Iterator[Finding]:
    if len(survey.wheels) < 2:
        return
    names = dict.fromkeys(wheel.name for wheel in survey.wheels)
    present = next((wheel for wheel in survey.wheels if wheel.name.endswith(f"cu{cuda}")), survey.wheels[-1])
    wanted = wishes[0].requirement if wishes else present.requirement
    details = [f"The files there now are {present.name}'s."] * (cuda is not None)
    details += [f"{wish.framework} asks for {wish.requirement}." for wish in wishes]
    command = f"{survey.pip('uninstall')} -y {' '.join(names)} && {survey.reinstall(wanted).command}"
    both = listing(wheel.requirement for wheel in survey.wheels)
    yield Finding(
        "wheel-conflict",
        f"{both} both install {survey.copy.library.name} and its parts",
        details,
        fixes=[Fix("keep only one", command)],
    )


def modified(
    survey: Survey, wheel: Wheel, changes: Iterable[tuple[Path, str]], inventory: Inventory
) -> Iterator[Finding]:
    told = {part.name for part in inventory.parts if part.file is None or part.damage}
    changed = {file.name: how for file, how in changes if file.name not in told}
    if changed:
        verb = "is not the file" if len(changed) == 1 else "are not the files"
        message = f"{listing(changed)} {verb} that {wheel.requirement} installed"
        details = [f"{name} {how}" for name, how in changed.items()][:4]
        yield Finding("modified-file", message, details, fixes=[survey.reinstall(wheel.requirement)])
