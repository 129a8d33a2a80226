"""Finds the copies of cuDNN that an interpreter could load, and the one that it would. Reads only the file system."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from cudnndiag.model.errors import InputError

WINDOWS = sys.platform == "win32"
SEARCH_VARIABLE = "PATH" if WINDOWS else "LD_LIBRARY_PATH"
_DISPATCHER = re.compile(r"libcudnn\.so(?:\.(\d+)[.\d]*)?|cudnn64_(\d+)\.dll")
_COMPANION = re.compile(r"lib(cublasLt|cublas|nvrtc)\.so\.\d+|(cublasLt|cublas|nvrtc)64_[\d_]+\.dll")
_LIBRARY_FOLDERS = ("", "lib", "lib64", "bin", "cudnn/lib", "nvidia/cudnn/lib", "nvidia/cudnn/bin")
_ASK_INTERPRETER = "import json, sys; print(); print(json.dumps([sys.prefix, sys.path]))"
_INTERPRETER_SECONDS = 30


class Interpreter(NamedTuple):
    executable: str
    prefix: Path
    folders: tuple[Path, ...]  # its sys.path
    is_ours: bool = False


class Copy(NamedTuple):
    library: Path  # the dispatcher
    source: str  # wheel, conda, system, julia, --cudnn, or the variable that leads to it
    loadable: bool = True  # False: nothing would find it unless it were named

    @property
    def folder(self) -> Path:
        return self.library.parent


def interpreter(python: str | None) -> Interpreter:
    if python is None:
        return Interpreter(sys.executable, Path(sys.prefix), tuple(Path(entry) for entry in sys.path if entry), True)
    executable = shutil.which(python) or shutil.which("python", path=Path(python, "Scripts" if WINDOWS else "bin"))
    if executable is None:
        raise InputError(f"--python {python} is no program or environment (example: --python .venv/bin/python).")
    try:
        answer = subprocess.run(
            [executable, "-B", "-c", _ASK_INTERPRETER],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_INTERPRETER_SECONDS,
            check=True,
        )
        prefix, folders = json.loads(answer.stdout.splitlines()[-1])
        return Interpreter(executable, Path(prefix), tuple(Path(entry) for entry in folders if entry))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError):
        raise InputError(f"--python {python} did not answer as Python does (example: .venv/bin/python).") from None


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
        # A sub-library stands for the installation that it is part of.
        return Copy(given if _DISPATCHER.fullmatch(given.name) else dispatcher_in(given.parent) or given, "--cudnn")
    for inner in _LIBRARY_FOLDERS:
        if library := dispatcher_in(given / inner):
            return Copy(library, "--cudnn")
    problem = "holds no cuDNN library" if given.exists() else "does not exist"
    raise InputError(
        f"--cudnn {path} {problem} (example: --cudnn .venv/lib/python3.12/site-packages/nvidia/cudnn/lib)."
    )


def search_path(environ: Mapping[str, str] = os.environ) -> list[Path]:
    return [Path(entry).absolute() for entry in environ.get(SEARCH_VARIABLE, "").split(os.pathsep) if entry]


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


def places(python: Interpreter) -> Iterator[tuple[Path, str, bool]]:
    """Folders in the order in which they win: the folder, its source, and whether the loader looks there."""
    for entry in re.split(r"[:\s]+", os.environ.get("LD_PRELOAD", "")):
        if _DISPATCHER.fullmatch(Path(entry).name):
            yield Path(entry).absolute().parent, "LD_PRELOAD", True
    inner = "bin" if WINDOWS else "lib"
    wheels = [
        (folder / package, "wheel", True)
        for folder in python.folders
        for package in (f"nvidia/cudnn/{inner}", "torch/lib")
    ]
    by_variable = [(folder, SEARCH_VARIABLE, True) for folder in search_path()]
    yield from wheels + by_variable if WINDOWS else by_variable + wheels
    conda_inner = "Library/bin" if WINDOWS else "lib"
    if (python.prefix / "conda-meta").is_dir():
        yield python.prefix / conda_inner, "conda", True
    yield from ((folder, "system", True) for folder in system_folders())
    if "CONDA_PREFIX" in os.environ:
        yield Path(os.environ["CONDA_PREFIX"], conda_inner), "conda", False
    for root in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if root:
            yield Path(root, "bin" if WINDOWS else "lib64"), "CUDA toolkit", False
    for depot in (os.environ.get("JULIA_DEPOT_PATH") or "").split(os.pathsep):
        artifacts = Path(depot or os.path.expanduser("~/.julia"), "artifacts")
        yield from ((artifacts / name / inner, "julia", False) for name in files_in(artifacts))


def copies(python: Interpreter) -> Iterator[Copy]:
    seen = set()
    for folder, source, loadable in places(python):
        library = dispatcher_in(folder)
        if library and (identity := (folder.resolve(), library.name)) not in seen:
            seen.add(identity)
            yield Copy(library, source, loadable)


def default_copy(python: Interpreter) -> Copy | None:
    loadable = [copy for copy in copies(python) if copy.loadable]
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
    return dict(sorted(found.items(), key=lambda part: (part[0] != "graph", not part[0].startswith("ops"), part[0])))


def _companions_under(root: Path) -> list[Path]:
    inner = "bin" if WINDOWS else "lib"
    folders = (f"cublas/{inner}", f"cuda_nvrtc/{inner}", "cu13/bin/x86_64" if WINDOWS else "cu13/lib")
    return [root / inner / name for inner in folders for name in files_in(root / inner) if _COMPANION.fullmatch(name)]


def companions_beside(copy: Copy) -> list[Path]:
    """Where the run path of cuDNN's parts leads."""
    own = [copy.folder / name for name in files_in(copy.folder) if _COMPANION.fullmatch(name)]
    return own + _companions_under(copy.folder.resolve().parent.parent)


def companions(copy: Copy, python: Interpreter) -> list[Path]:
    """The interpreter's cuBLAS and NVRTC, where cuDNN would not find them alone. Frameworks load them first too."""
    beside = [] if WINDOWS else companions_beside(copy)
    found = {file.name: file for folder in reversed(python.folders) for file in _companions_under(folder / "nvidia")}
    wanted = (file for name, file in found.items() if name not in {own.name for own in beside})
    # Only cuDNN 8 links cuBLAS itself, and cuBLAS needs cuBLASLt.
    needs_cublas = major_version(copy.library) < 9 or WINDOWS
    return sorted(
        (file for file in wanted if needs_cublas or not file.name.startswith("libcublas.")),
        key=lambda file: "Lt" not in file.name,
    )
