"""Finds the copies of cuDNN that an interpreter could load, and the one that it would. Reads only the file system."""

import os
import re
import shutil
import site
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cudnndiag.core.errors import InputError
from cudnndiag.core.files.file_kinds import LIBRARY, refuse_other_kind
from cudnndiag.install import elf, linker
from cudnndiag.install.linker import SEARCH_VARIABLE, WINDOWS

_DISPATCHER = re.compile(r"libcudnn\.so(?:\.(\d+)[.\d]*)?|cudnn64_(\d+)\.dll")
_COMPANION = re.compile(r"lib(cublasLt|cublas|nvrtc)\.so\.\d+|(cublasLt|cublas|nvrtc)64_[\d_]+\.dll")
_BELOW_A_NAMED_FOLDER = ("", "lib", "lib64", "bin", "cudnn/lib", "nvidia/cudnn/lib", "nvidia/cudnn/bin")
_LIBRARIES = "bin" if WINDOWS else "lib"  # the folder that holds them, within a package
_CONDA_LIBRARIES = "Library/bin" if WINDOWS else "lib"
# In the order in which `import torch` loads them.
_TORCH_LIBRARIES = ("torch/lib/libtorch_global_deps.so", "torch/lib/libtorch_cuda.so")
# It imports only what is loaded already, since a file in the current folder or on PYTHONPATH could stand in for more.
_ASK_INTERPRETER = """
import sys
site = sys.modules.get("site")
site_folders = getattr(site, "getsitepackages", list)()
print()
print(ascii([sys.executable, sys.prefix, sys.path, site_folders, getattr(site, "USER_SITE", None)]))
"""
_INTERPRETER_SECONDS = 30


class Interpreter(NamedTuple):
    executable: str
    prefix: Path
    folders: tuple[Path, ...]  # its sys.path
    program: Path  # the file that runs, behind any links and wrapper scripts
    site_folders: tuple[Path, ...]  # where its pip installs
    user_site: Path | None


class Copy(NamedTuple):
    library: Path  # the dispatcher
    source: str  # wheel, conda, system, julia, --cudnn, or the variable that leads to it
    loadable: bool = True  # False: nothing would find it unless it were named
    linked_by: Path | None = None  # the library of PyTorch whose search leads to it

    @property
    def folder(self) -> Path:
        return self.library.parent


def interpreter(python: str | None) -> Interpreter:
    if python is None:
        facts = (sys.executable, sys.prefix, sys.path, site.getsitepackages(), site.USER_SITE)
        return _interpreter(sys.executable, *facts)
    from ast import literal_eval

    executable = shutil.which(python) or shutil.which("python", path=Path(python, "Scripts" if WINDOWS else "bin"))
    if executable is None:
        raise InputError(f"--python {python} is no program or environment (example: --python .venv/bin/python).")
    try:
        answer = subprocess.run(
            [executable, "-B", "-c", _ASK_INTERPRETER],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | {"PYTHONSAFEPATH": "1"},  # Python 3.13 itself imports a module in order to run -c
            timeout=_INTERPRETER_SECONDS,
            check=True,
        )
        return _interpreter(executable, *literal_eval(answer.stdout.splitlines()[-1].decode()))
    except (OSError, subprocess.SubprocessError, SyntaxError, ValueError, IndexError, TypeError):
        raise InputError(f"--python {python} did not answer as Python does (example: .venv/bin/python).") from None


def _interpreter(
    executable: str, program: str, prefix: str, path: list[str], site_folders: list[str], user_site: str | None
) -> Interpreter:
    return Interpreter(
        executable,
        Path(prefix),
        tuple(Path(entry) for entry in path if entry),
        Path(program).resolve(),
        # A virtual environment may see the system's packages too, but its pip leaves them alone.
        tuple(Path(entry) for entry in site_folders if Path(entry).is_relative_to(prefix)),
        Path(user_site) if user_site else None,
    )


def files_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def major_version(library: Path) -> int:
    """From the file's name; 0 where that has none."""
    match = _DISPATCHER.fullmatch(library.name)
    return int(match[1] or match[2] or 0) if match else 0


def dispatcher_in(folder: Path) -> Path | None:
    found = [folder / name for name in files_in(folder) if "cudnn" in name and _DISPATCHER.fullmatch(name)]
    # The shortest versioned name is the one that programs ask the loader for.
    return max(found, key=lambda file: (major_version(file), -len(file.name)), default=None)


def named_copy(path: str) -> Copy:
    given = Path(path).expanduser().absolute()
    if given.is_file():
        if "cudnn" not in given.name.lower() or not {".so", ".dll"} & set(given.suffixes):
            refuse_other_kind(path, LIBRARY, "a cuDNN library or its folder")
        if _DISPATCHER.fullmatch(given.name):
            return Copy(given, "--cudnn")
        # A sub-library stands for the installation that it is part of.
        return Copy(dispatcher_in(given.parent) or given, "--cudnn")
    for inner in _BELOW_A_NAMED_FOLDER:
        if library := dispatcher_in(given / inner):
            return Copy(library, "--cudnn")
    problem = "holds no cuDNN library" if given.exists() else "does not exist"
    raise InputError(
        f"--cudnn {path} {problem} (example: --cudnn .venv/lib/python3.12/site-packages/nvidia/cudnn/lib)."
    )


class _Place(NamedTuple):
    """A folder that may hold a copy."""

    folder: Path
    source: str
    loadable: bool = True


def _preloaded(python: Interpreter) -> Iterator[_Place]:
    for entry in map(Path, linker.preloaded()):
        if _DISPATCHER.fullmatch(entry.name):
            yield _Place(entry.absolute().parent, "LD_PRELOAD")


def _in_wheels(python: Interpreter) -> Iterator[_Place]:
    for folder in python.folders:
        yield _Place(folder / "nvidia/cudnn" / _LIBRARIES, "wheel")
        yield _Place(folder / "torch/lib", "wheel")


def _on_rpath(python: Interpreter) -> Iterator[_Place]:
    for folder in filter(dispatcher_in, elf.links(python.program).rpath):
        yield _Place(folder, "conda" if (folder.parent / "conda-meta").is_dir() else "system")


def _on_search_path(python: Interpreter) -> Iterator[_Place]:
    for folder in linker.search_path():
        yield _Place(folder, SEARCH_VARIABLE)


def _in_conda(python: Interpreter) -> Iterator[_Place]:
    if (python.prefix / "conda-meta").is_dir():
        yield _Place(python.prefix / _CONDA_LIBRARIES, "conda")


def _in_system(python: Interpreter) -> Iterator[_Place]:
    for folder in linker.system_folders():
        yield _Place(folder, "system")


def _only_if_named(python: Interpreter) -> Iterator[_Place]:
    if "CONDA_PREFIX" in os.environ:
        yield _Place(Path(os.environ["CONDA_PREFIX"], _CONDA_LIBRARIES), "conda", loadable=False)
    for root in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if root:
            yield _Place(Path(root, "bin" if WINDOWS else "lib64"), "CUDA toolkit", loadable=False)
    for depot in os.environ.get("JULIA_DEPOT_PATH", "").split(os.pathsep):
        artifacts = Path(depot or os.path.expanduser("~/.julia"), "artifacts")
        for name in files_in(artifacts):
            yield _Place(artifacts / name / _LIBRARIES, "julia", loadable=False)


_USUAL_ORDER = (_preloaded, _on_search_path, _in_wheels, _in_conda, _in_system, _only_if_named)
_RPATH_ORDER = (_preloaded, _in_wheels, _on_rpath, _on_search_path, _in_conda, _in_system, _only_if_named)


def _places(python: Interpreter) -> Iterator[_Place]:
    for search in _RPATH_ORDER if WINDOWS or any(_on_rpath(python)) else _USUAL_ORDER:
        yield from search(python)


def copies(python: Interpreter) -> Iterator[Copy]:
    seen = set()
    for folder, source, loadable in _places(python):
        library = dispatcher_in(folder)
        if library and (identity := (folder.resolve(), library.name)) not in seen:
            seen.add(identity)
            yield Copy(library, source, loadable)


def _pytorchs_copy(python: Interpreter, known: list[Copy]) -> Copy | None:
    """What the loader finds for the interpreter's PyTorch, whose wheel has an RPATH."""
    site_folder = next((folder for folder in python.folders if os.path.isdir(folder / "torch/lib")), None)
    if site_folder is None:
        return None
    for library in (site_folder / name for name in _TORCH_LIBRARIES):
        names = [name for name in elf.links(library).needed if _DISPATCHER.fullmatch(name)]
        if found := linker.first_found(names, linker.search_order(library, [python.program])):
            same = next((copy for copy in known if copy.folder.resolve() == found.parent.resolve()), None)
            if same is None:
                return Copy(found, "system", linked_by=library)
            # Its own folder may be on the variable too, which is then not the reason why it loads.
            own = same.source == SEARCH_VARIABLE and found.is_relative_to(site_folder.resolve())
            return Copy(same.folder / found.name, "wheel" if own else same.source, linked_by=library)
    return None


def default_copy(python: Interpreter) -> Copy | None:
    known = list(copies(python))
    loadable = [copy for copy in known if copy.loadable]
    if linked := _pytorchs_copy(python, known):
        preloaded = [copy for copy in known if copy.source == "LD_PRELOAD" and copy.library.name == linked.library.name]
        return preloaded[0] if preloaded else linked
    if not loadable:
        return None
    # A program asks the loader for one major version, so a copy of another does not shadow its own.
    own = next((copy for copy in loadable if copy.source in ("wheel", "conda")), loadable[0])
    return next(copy for copy in loadable if major_version(copy.library) == major_version(own.library))


def sub_libraries(copy: Copy, folder: Path | None = None) -> dict[str, Path]:
    """The parts that lie beside the dispatcher or in `folder`, each after the parts that it needs."""
    major = major_version(copy.library) or r"\d+"
    pattern = re.compile(rf"libcudnn_(\w+)\.so\.{major}(?:\.[.\d]+)?|cudnn_(\w+?)64_{major}\.dll")
    found: dict[str, Path] = {}
    folder = folder or copy.folder
    for name in files_in(folder):
        if match := pattern.fullmatch(name):
            found.setdefault(match[1] or match[2], folder / name)
    in_order = sorted(found, key=lambda part: (part != "graph", not part.startswith("ops"), part))
    return {part: found[part] for part in in_order}


def _companions_under(root: Path) -> list[Path]:
    of_cuda_13 = "cu13/bin/x86_64" if WINDOWS else "cu13/lib"
    folders = (root / "cublas" / _LIBRARIES, root / "cuda_nvrtc" / _LIBRARIES, root / of_cuda_13)
    return [file for folder in folders for file in _companions_in(folder)]


def _companions_in(folder: Path) -> list[Path]:
    return [folder / name for name in files_in(folder) if _COMPANION.fullmatch(name)]


def companions_beside(copy: Copy) -> list[Path]:
    """Where the run path of cuDNN's parts leads."""
    return _companions_in(copy.folder) + _companions_under(copy.folder.resolve().parent.parent)


def companions(copy: Copy, python: Interpreter) -> list[Path]:
    """The interpreter's cuBLAS and NVRTC, where cuDNN would not find them alone. Frameworks load them first too."""
    beside = [] if WINDOWS else companions_beside(copy)
    found = {file.name: file for folder in reversed(python.folders) for file in _companions_under(folder / "nvidia")}
    wanted = [file for name, file in found.items() if name not in {own.name for own in beside}]
    if copy.linked_by:  # PyTorch has loaded its own before cuDNN could find those on the search path
        wanted += [file for file in beside if linker.first_found([file.name], linker.search_path())]
    if major_version(copy.library) >= 9 and not WINDOWS:  # only cuDNN 8 links cuBLAS itself
        wanted = [file for file in wanted if not file.name.startswith("libcublas.")]
    return cublaslt_first(wanted)


def cublaslt_first(files: Iterable[Path]) -> list[Path]:
    """The order to load them in, since cuBLAS needs cuBLASLt."""
    return sorted(files, key=lambda file: "Lt" not in file.name)
