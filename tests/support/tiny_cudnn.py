"""A cuDNN of a few lines of C that finds its parts as the real one does, and wheels of it that pip can install."""

import base64
import functools
import hashlib
import os
import subprocess
import tempfile
import venv
import zipfile
from pathlib import Path

import pytest

FRONT_PARTS = ("graph", "ops", "cnn", "adv")
ENGINE_PARTS = ("heuristic", "engines_precompiled", "engines_runtime_compiled")
_OPENER = """
#include <dlfcn.h>
#include <stdio.h>
size_t cudnnGetVersion(void) { return MAJOR * 10000 + MINOR * 100 + PATCH; }
size_t cudnnGetCudartVersion(void) { return CUDA * 1000; }
size_t cudnnGetMaxDeviceVersion(void) { return 900; }
const char *stamp = STAMP;
void *open_part(const char *stem) {
    char name[99];
    void *part = 0;
#if FULL_NAMES
    sprintf(name, "%s.%d.%d.%d", stem, MAJOR, MINOR, PATCH);
    part = dlopen(name, RTLD_LAZY);
#endif
    sprintf(name, "%s.%d", stem, MAJOR);
    return part ? part : dlopen(name, RTLD_LAZY);
}
"""


@functools.cache
def library(source="", *flags):
    with tempfile.TemporaryDirectory() as folder:
        command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-x", "none", "-o", f"{folder}/out", *flags, "-ldl"]
        subprocess.run(command, input=source.encode(), check=True)
        return Path(folder, "out").read_bytes()


def run_path(kind, folders):
    return f"-Wl,--{'disable' if kind == 'RPATH' else 'enable'}-new-dtags,-rpath,{folders}"


def cudnn_files(version, cuda=12, dispatcher_path="RUNPATH", full_names=False, more_parts=()):
    major, minor, patch = version.split(".")[:3]
    values = {"MAJOR": major, "MINOR": minor, "PATCH": patch, "CUDA": cuda, "FULL_NAMES": int(full_names)}
    flags = [f"-D{name}={value}" for name, value in values.items()]
    flags.append(f'-DSTAMP="cudnn_version_{major}_{minor}_{patch}"')
    files = {f"libcudnn_{part}.so.9": library() for part in (*FRONT_PARTS, *ENGINE_PARTS, *more_parts)}
    files["libcudnn_graph.so.9"] = library(_OPENER, *flags, run_path("RUNPATH", "$ORIGIN"))
    files["libcudnn.so.9"] = library(_OPENER, *flags, run_path(dispatcher_path, "$ORIGIN"), "-Wl,-soname,libcudnn.so.9")
    return files


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def write_wheel(index, name, version, folder, files):
    stem = f"{name.replace('-', '_')}-{version}"
    members = {f"{folder}/{file}": content for file, content in files.items()}
    members[f"{stem}.dist-info/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".encode()
    members[f"{stem}.dist-info/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = [f"{stem}.dist-info/RECORD,,"]
    with zipfile.ZipFile(index / f"{stem}-py3-none-any.whl", "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
            record.append(f"{member},sha256={digest},{len(content)}")
        archive.writestr(f"{stem}.dist-info/RECORD", "\n".join(record))


def write_index(index):
    for cuda, version in ((12, "9.5.0.1"), (13, "9.5.0.1"), (12, "9.10.2.1"), (12, "9.12.0.1")):
        write_wheel(index, f"nvidia-cudnn-cu{cuda}", version, "nvidia/cudnn/lib", cudnn_files(version, cuda))
    for version in ("12.1", "12.9"):
        write_wheel(index, "nvidia-cublas-cu12", version, "nvidia/cublas/lib", {"libcublasLt.so.12": library()})
    write_wheel(index, "nvidia-cuda-nvrtc-cu12", "12.1", "nvidia/cuda_nvrtc/lib", {"libnvrtc.so.12": library()})
    write_wheel(index, "nvidia-cublas", "13.0", "nvidia/cu13/lib", {"libcublasLt.so.13": library()})
    write_wheel(index, "nvidia-cuda-nvrtc", "13.0", "nvidia/cu13/lib", {"libnvrtc.so.13": library()})
    return index


class TinyEnvironment:
    """A virtual environment whose pip sees nothing but `index`."""

    def __init__(self, folder, index=None):
        venv.create(folder, symlinks=True)
        self.python, self.index = folder / "bin/python", index
        (self.site,) = folder.glob("lib/python*/site-packages")
        self.cudnn = self.site / "nvidia/cudnn/lib"
        if index:
            (self.site / "pip").symlink_to(Path(pytest.importorskip("pip").__file__).parent)

    def unpack(self, *stems, into=None):
        for stem in stems:
            with zipfile.ZipFile(self.index / f"{stem}-py3-none-any.whl") as archive:
                archive.extractall(into or self.site)

    def add_framework(self, name, *requirements):
        lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 2.0"]
        lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
        write_files(self.site / f"{name}-2.0.dist-info", {"METADATA": "\n".join(lines).encode()})

    def add_torch_library(self, kind):
        flags = (run_path(kind, "$ORIGIN/../../nvidia/cudnn/lib"), "-Wl,--no-as-needed", f"{self.cudnn}/libcudnn.so.9")
        return write_files(self.site / "torch/lib", {"libtorch_cuda.so": library("", *flags)}) / "libtorch_cuda.so"

    def shell(self, command):
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
        variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.index), "PIP_CONFIG_FILE": os.devnull}
        variables |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "TMPDIR": str(self.python.parents[2])}
        return subprocess.run(["bash", "-c", command], env=variables, capture_output=True, text=True)
