"""What is broken in an installation's files, and the command that repairs it."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from cudnndiag.core.cudnn.status import version_tuple
from cudnndiag.core.results.finding import Finding, Fix, Severity
from cudnndiag.core.words import listing, shorten
from cudnndiag.install import linker, repairs
from cudnndiag.install.inventory import Inventory, Part
from cudnndiag.install.parts import TENSOR_IR, TENSOR_IR_SHIPPED_FROM, Survey, version_of
from cudnndiag.install.wheels import CudnnRequirement, Wheel, cuda_of

_NEEDS = re.compile(r"([\w.+-]+\.so[.\d]*): cannot open shared object")
_SYSTEM_PACKAGES = {"libz.so.1": "zlib1g", "libstdc++.so.6": "libstdc++6"}


def parts(survey: Survey, inventory: Inventory) -> Iterator[Finding]:
    foreign = [part for part in inventory.parts if part.file and not survey.is_own(part.file)]
    own = [part for part in inventory.parts if part not in foreign]
    mismatched = [part for part in own if _mismatches(part, inventory)]
    if not foreign and not mismatched and all(part.state == "ok" for part in own):
        return
    reinstall = repairs.reinstall(survey, inventory.cuda)
    folder = survey.copy.folder
    if missing := [part.name for part in inventory.parts if part.file is None]:
        verb = "is" if len(missing) == 1 else "are"
        yield Finding("missing-library", f"{listing(missing)} {verb} missing from {folder}", fixes=[reinstall])
    for other in dict.fromkeys(part.file.parent for part in foreign if part.file):
        yield _from_elsewhere(survey, inventory, other, reinstall)
    if mismatched and not foreign:
        yield _mixed(mismatched, inventory, reinstall)
    for part in own:
        if part.damage:
            yield Finding("broken-library", f"{part.name} {part.damage}", [f"in {folder}"], fixes=[reinstall])
        elif part.error and part not in mismatched:
            yield _unloadable(part, reinstall)


def _from_elsewhere(survey: Survey, inventory: Inventory, other: Path, reinstall: Fix) -> Finding:
    folder = survey.copy.folder
    files = {part.name: part.file for part in inventory.parts if part.file and part.file.parent == other}
    finding = Finding("mixed-installation", f"{listing(files)} would load from {other}, and the rest from {folder}")
    version = version_of(next(iter(files.values())))
    if version and survey.version:
        finding.details.append(f"The first folder holds cuDNN {version}, and the second {survey.version}.")
    if version and version == survey.version and all(part.state == "ok" for part in inventory.parts):
        finding.severity = "warning"
    if survey.copy.linked_by:
        finding.details.append("PyTorch's RPATH finds its own libcudnn, but cuDNN then looks for these parts itself.")

    lacking = {name for name in files if not (folder / name).exists()}
    ships_tensor_ir = version_tuple(survey.version or "") >= TENSOR_IR_SHIPPED_FROM
    never_shipped = set() if ships_tensor_ir else lacking & {survey.file_name(TENSOR_IR)}
    if never_shipped == files.keys() and all(part.error for part in inventory.parts if part.name in files):
        finding.severity = "warning"
        finding.details.append("It does not load there, and this cuDNN goes on without it.")
    searched = other.resolve() in [entry.resolve() for entry in linker.search_path()]
    if any(Path(entry).absolute() in files.values() for entry in linker.preloaded()):
        finding.fixes.append(repairs.without_folder(other, "LD_PRELOAD"))
    elif searched:
        finding.fixes.append(repairs.without_folder(other) if never_shipped else repairs.unshadow(other, folder))
    elif never_shipped:
        finding.fixes.append(Fix(f"use cuDNN 9.24 or later, which has this part, or remove the cuDNN in {other}"))
    if lacking - never_shipped or not finding.fixes:
        finding.fixes.append(reinstall)
    return finding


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
    needs, details = _NEEDS.search(error), [shorten(error, 300)]
    if needs is None or "cudnn" in needs[1]:
        return Finding("broken-library", f"{part.name} does not load", details, fixes=[reinstall])
    if package := _SYSTEM_PACKAGES.get(needs[1]):
        fix = Fix(f"install {needs[1]}", f"sudo apt-get install {package}")
    else:
        fix = Fix(f"install the package that has {needs[1]}")
    return Finding("missing-dependency", f"{needs[1]} is missing, so cuDNN does not load", details, fixes=[fix])


def dependencies(survey: Survey, inventory: Inventory, needs_nvrtc: bool) -> Iterator[Finding]:
    for kind, part in inventory.dependencies.items():
        cuda, essential = inventory.cuda or 12, kind == "cublasLt"
        if part.state != "ok":
            fixes = [repairs.companion(survey, kind, part.name, part.file, cuda)]
            problem = "is missing" if part.file is None else part.damage or "does not load"
            purpose = "" if essential else " for its runtime-compiled engines"
            details = [shorten(part.error, 300)] if part.error else []
            message = f"{part.name} {problem}, and cuDNN needs it{purpose}"
            severity: Severity = "error" if essential or needs_nvrtc else "note"
            yield Finding("missing-dependency", message, details, severity, fixes=fixes)
        elif essential and part.borrowed and survey.site and survey.copy.source == "--cudnn":
            message = f"{part.name} is missing from {survey.site}, and was borrowed from this interpreter"
            fixes = [repairs.companion(survey, kind, part.name, None, cuda)]
            yield Finding("missing-dependency", message, severity="warning", fixes=fixes)


def wheel_conflict(survey: Survey, requirements: list[CudnnRequirement], cuda: int | None) -> Iterator[Finding]:
    if len(survey.wheels) < 2:
        return
    details = [f"The files there now are {wheel.name}'s." for wheel in survey.wheels if cuda_of(wheel.name) == cuda][:1]
    details += [f"{asked.asker} asks for {asked.requirement}." for asked in requirements]
    both = listing(wheel.requirement for wheel in survey.wheels)
    message = f"{both} both install {survey.copy.library.name} and its parts"
    yield Finding("wheel-conflict", message, details, fixes=[repairs.keep_one_wheel(survey, cuda)])


def modified(
    survey: Survey, wheel: Wheel, changes: Iterable[tuple[Path, str]], inventory: Inventory
) -> Iterator[Finding]:
    told = {part.name for part in inventory.parts if part.file is None or part.damage}
    changed = {file.name: how for file, how in changes if file.name not in told}
    if changed:
        verb = "is not the file" if len(changed) == 1 else "are not the files"
        message = f"{listing(changed)} {verb} that {wheel.requirement} installed"
        details = [f"{name} {how}" for name, how in changed.items()][:4]
        yield Finding("modified-file", message, details, fixes=[repairs.reinstall(survey, inventory.cuda)])
