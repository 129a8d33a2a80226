"""What an environment's package records say: which cuDNN wheels it has, and which cuDNN its frameworks ask for."""

import base64
import csv
import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cudnndiag.install.locate import files_in

_CUDNN = re.compile(r"nvidia[-_]cudnn[-_]cu(\d+)", re.IGNORECASE)
_FRAMEWORKS = {
    "torch": "PyTorch",
    r"jax_cuda\d+_plugin|jaxlib": "JAX",
    r"tensorflow(_gpu)?|tf_nightly": "TensorFlow",
    r"onnxruntime_gpu": "ONNX Runtime",
}
_ALWAYS_HASHED = 16 << 20
_CLOCK_SLACK = 5.0


class Wheel(NamedTuple):
    name: str
    version: str
    record: Path

    @property
    def site(self) -> Path:
        return self.record.parents[1]

    @property
    def requirement(self) -> str:
        return f"{self.name}=={self.version}"


class Wish(NamedTuple):
    """The cuDNN that a framework asks for."""

    framework: str
    wheel: str
    cuda: int
    specifier: str

    @property
    def requirement(self) -> str:
        return self.wheel + self.specifier


def _distributions(folders: Iterable[Path], name: str) -> Iterator[tuple[str, str, Path]]:
    for folder in dict.fromkeys(folders):
        for entry in files_in(folder):
            if entry.endswith(".dist-info"):
                package, _, version = entry.removesuffix(".dist-info").partition("-")
                if re.fullmatch(name, package.lower()):
                    yield package.lower(), version, folder / entry


def cudnn_wheels(site: Path) -> list[Wheel]:
    found = _distributions([site], _CUDNN.pattern)
    return [Wheel(name.replace("_", "-"), version, folder / "RECORD") for name, version, folder in found]


def wishes(folders: Iterable[Path]) -> list[Wish]:
    found = []
    for pattern, framework in _FRAMEWORKS.items():
        for _, version, folder in _distributions(folders, pattern):
            metadata = folder / "METADATA"
            text = metadata.read_text(errors="replace") if metadata.is_file() else ""
            # Its markers only say for which platform or extra; the version holds either way.
            if wanted := re.search(rf"^Requires-Dist: ({_CUDNN.pattern}) *\(?([^;)\n]*)", text, re.MULTILINE):
                name = wanted[1].replace("_", "-")
                found.append(Wish(f"{framework} {version}", name, int(wanted[2]), wanted[3].replace(" ", "")))
                break
    return found


def changed_files(wheel: Wheel, thorough: bool) -> Iterator[tuple[Path, str]]:
    """Hashing a gigabyte takes seconds, so unless `thorough`, a large file is hashed only if newer than the record."""
    if not wheel.record.is_file():
        return
    recorded = wheel.record.stat()
    with wheel.record.open(newline="", errors="replace") as rows:
        entries = [row for row in csv.reader(rows) if len(row) == 3 and re.search(r"\.(so[.\d]*|dll)$", row[0])]
    for name, digest, size in entries:
        file = wheel.site / name
        if not file.exists():
            yield file, "is missing"
            continue
        now = file.stat()
        touched = now.st_mtime > recorded.st_mtime or now.st_ctime > recorded.st_ctime + _CLOCK_SLACK
        if size and int(size) != now.st_size:
            yield file, f"has {now.st_size:,} bytes, not {int(size):,}"
        elif digest and (thorough or touched or now.st_size <= _ALWAYS_HASHED) and not _matches(file, digest):
            yield file, "has other content"


def _matches(file: Path, digest: str) -> bool:
    algorithm, _, expected = digest.partition("=")
    with file.open("rb") as stream:
        actual = hashlib.file_digest(stream, algorithm).digest()
    return base64.urlsafe_b64encode(actual).rstrip(b"=").decode() == expected
