"""Chooses the repair for an installation. Where every command could break something, the repair is only in words."""

import os
import shlex
from pathlib import Path

from cudnndiag.core.results.finding import Fix
from cudnndiag.core.words import shell_path
from cudnndiag.install import linker, locate, package_managers, wheels
from cudnndiag.install.linker import SEARCH_VARIABLE
from cudnndiag.install.locate import Interpreter
from cudnndiag.install.parts import Survey
from cudnndiag.install.wheels import CudnnRequirement

_COMPANIONS = {"cublasLt": "nvidia-cublas", "nvrtc": "nvidia-cuda-nvrtc"}
_USUAL_CUDA = 12


def reinstall(survey: Survey, cuda: int | None) -> Fix:
    """The same cuDNN again, by whatever installed it."""
    folder, summary = survey.copy.folder, "reinstall cuDNN"
    if len(survey.wheels) == 1:
        return Fix(summary, package_managers.pip_install(survey.python, survey.site, [survey.wheels[0].requirement]))
    if survey.wheels:
        return keep_one_wheel(survey, cuda)
    if survey.site and cuda and survey.version:
        wanted = f"nvidia-cudnn-cu{cuda}=={survey.version}.*"
        return Fix(summary, package_managers.pip_install(survey.python, survey.site, [wanted]))
    if folder.parts[-2:] == ("torch", "lib"):
        return Fix("reinstall PyTorch, whose wheel holds this cuDNN")
    library = survey.copy.library
    command = package_managers.conda_reinstall(folder.parent, library.name)
    command = command or package_managers.system_reinstall(library.resolve())
    return Fix(summary, command) if command else Fix(f"put a whole cuDNN in {folder}, or use NVIDIA's wheel instead")


def keep_one_wheel(survey: Survey, cuda: int | None) -> Fix:
    present = next((wheel for wheel in survey.wheels if wheels.cuda_of(wheel.name) == cuda), survey.wheels[-1])
    asked = _serving_all(requirements_on(survey))
    wanted = asked.requirement if asked else present.requirement
    wanted_cuda = asked.cuda if asked else wheels.cuda_of(present.name)
    return Fix("keep only one", _install_cudnn(survey.python, survey.site, wanted, wanted_cuda))


def other_cudnn(survey: Survey, summary: str, cuda: int, specifier: str, release: str) -> Fix:
    """Another version or build in this one's place. `release` describes the framework that would bring it along."""
    if (asked := requirements_on(survey)) or survey.copy.linked_by:
        framework = asked[0].framework if asked else wheels.PYTORCH
        return Fix(f"install a release of {framework} {release}; changing its cuDNN alone can break it")
    wanted = f"nvidia-cudnn-cu{cuda}{specifier}"
    if survey.site is None:  # a wheel would not take this copy's place
        return Fix(f"{summary}, in the way that this one was installed")
    return Fix(summary, _install_cudnn(survey.python, survey.site, wanted, cuda))


def for_framework(survey: Survey, asked: CudnnRequirement, everyones: list[CudnnRequirement]) -> list[Fix]:
    """Changes only the framework's environment, since the copy that loads now may be another program's."""
    if survey.copy.source == "--cudnn":
        return [Fix(f"leave out --cudnn, to examine the cuDNN that {asked.asker} gets")]
    if rivals := [other for other in everyones if not other.runs_with(asked.least, asked.cuda)]:
        return [Fix(f"give {asked.asker} an environment of its own, since {rivals[0].asker} needs another cuDNN")]
    site = _cudnn_site(survey.python)
    command = _install_cudnn(survey.python, site, asked.requirement, asked.cuda)
    install = Fix(f"install what {asked.asker} asks for", command)
    by_variable = survey.copy.source in (SEARCH_VARIABLE, "LD_PRELOAD")
    if not by_variable or (survey.site and package_managers.is_among(survey.site, survey.python.folders)):
        return [install]
    present = wheels.cudnn_wheels(site)
    suits = any(wheel.name == asked.wheel.name and wheel.version in asked.wheel.specifier for wheel in present)
    take_out = without_folder(survey.copy.folder, survey.copy.source)
    return [take_out] if suits else [take_out, install]


def first_cudnn(python: Interpreter, driver_cuda: int | None) -> Fix:
    """For an interpreter that finds none, though it may have the record of one whose files are gone."""
    site = _cudnn_site(python)
    if asked := _serving_all(wheels.cudnn_requirements(python.folders)):
        return Fix(f"install what {asked.asker} asks for", _install_cudnn(python, site, asked.requirement, asked.cuda))
    if site:
        recorded = wheels.cudnn_wheels(site)[-1]
        return Fix("reinstall cuDNN", _install_cudnn(python, site, recorded.requirement, wheels.cuda_of(recorded.name)))
    cuda = min(driver_cuda or _USUAL_CUDA, _USUAL_CUDA)  # a later driver runs it too
    return Fix(f"install one for CUDA {cuda}", _install_cudnn(python, None, f"nvidia-cudnn-cu{cuda}", cuda))


def companion(survey: Survey, kind: str, name: str, file: Path | None, cuda: int) -> Fix:
    """For cuBLASLt or NVRTC. `file` is the damaged one, if there is any."""
    summary, site = f"install {name}", survey.site
    if file:
        site = wheels.site_of(file) or site
    if site is None:
        command = package_managers.conda_reinstall(survey.copy.folder.parent, name)
        if command is None and file and file.is_absolute():
            command = package_managers.system_reinstall(file.resolve())
        return Fix(summary, command) if command else Fix(f"{summary} from CUDA {cuda}, in the way that cuDNN was")
    present = wheels.installed(site, _companion_name(kind, cuda))
    wanted = present[0].requirement if present else _companion_requirement(kind, cuda, survey.python)
    return Fix(summary, package_managers.pip_install(survey.python, site, [wanted]))


def without_folder(folder: Path, variable: str = SEARCH_VARIABLE) -> Fix:
    """Takes out just the entries that lead to this cuDNN, however they are spelled."""
    if variable == "LD_PRELOAD":
        summary, separators = "stop preloading it", "': '"
        entries = [entry for entry in linker.preloaded() if Path(entry).name.startswith("libcudnn")]
    else:
        summary, separators = f"take {folder} off {variable}", ":"
        entries = os.environ.get(variable, "").split(os.pathsep)
        entries = [entry for entry in entries if entry and Path(entry).resolve() == folder.resolve()]
    patterns = " ".join(f"-e {_as_spelled(entry)}" for entry in dict.fromkeys(entries))
    kept = f"$(echo \"${variable}\" | tr {separators} '\\n' | grep -vxF {patterns} | paste -sd:)"
    return Fix(summary, f'export {variable}="{kept}"')


def unshadow(other: Path, own: Path) -> Fix:
    """Keeps a folder of the search path from supplying cuDNN. A program may need the other libraries that it holds."""

    def holds_more(folder: Path) -> bool:
        return any(".so" in name and "cudnn" not in name for name in locate.files_in(folder))

    if holds_more(other) and not holds_more(own):
        command = f'export {SEARCH_VARIABLE}={shell_path(own)}:"${SEARCH_VARIABLE}"'
        return Fix(f"put {own} first on {SEARCH_VARIABLE}", command)
    return without_folder(other)


def requirements_on(survey: Survey) -> list[CudnnRequirement]:
    """Of the frameworks that depend on this copy: those beside it, and the interpreter's unless it was named."""
    folders = [] if survey.copy.source == "--cudnn" else list(survey.python.folders)
    return wheels.cudnn_requirements([*folders, survey.site] if survey.site else folders)


def _as_spelled(entry: str) -> str:
    """With `~` for the home, which reports leave out, but otherwise letter for letter."""
    home = f"{Path.home()}/"
    return "~/" + shlex.quote(entry.removeprefix(home)) if entry.startswith(home) else shlex.quote(entry)


def _cudnn_site(python: Interpreter) -> Path | None:
    return next((folder for folder in python.folders if wheels.cudnn_wheels(folder)), None)


def _serving_all(asked: list[CudnnRequirement]) -> CudnnRequirement | None:
    """The one that the most frameworks can run with."""
    return max(asked, key=lambda each: sum(other.runs_with(each.least, each.cuda) for other in asked), default=None)


def _install_cudnn(python: Interpreter, site: Path | None, wanted: str, cuda: int) -> str:
    """The builds for different CUDA versions share their files' names, and each needs its own cuBLAS and NVRTC."""
    folders = [site] if site else python.folders
    lacking = [
        _companion_requirement(kind, cuda, python)
        for kind in _COMPANIONS
        if not any(wheels.installed(folder, _companion_name(kind, cuda)) for folder in folders)
    ]
    return package_managers.pip_install(python, site, [wanted, *lacking], wheels.cudnn_wheels(site))


def _companion_name(kind: str, cuda: int) -> str:
    return f"{_COMPANIONS[kind]}-cu{cuda}" if cuda < 13 else _COMPANIONS[kind]


def _companion_requirement(kind: str, cuda: int, python: Interpreter) -> str:
    name = _companion_name(kind, cuda)
    return wheels.as_pinned(name, python.folders) or (name if cuda < 13 else f"{name}=={cuda}.*")
