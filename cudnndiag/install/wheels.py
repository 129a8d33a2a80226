"""What an environment's package records say: which cuDNN wheels it has, and which cuDNN its frameworks ask for."""

import base64
import csv
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cudnndiag.install.locate import files_in

# Both take longer to import than a healthy run spends on its installation, so they are imported on use.
if TYPE_CHECKING:
    from importlib.metadata import Distribution

    from packaging.requirements import Requirement

_CUDNN = r"nvidia-cudnn-cu\d+"
PYTORCH = "PyTorch"
_FRAMEWORKS = {
    "torch": PYTORCH,
    r"jax-cuda\d+-plugin|jaxlib": "JAX",
    r"tensorflow(-gpu)?|tf-nightly": "TensorFlow",
    r"onnxruntime-gpu": "ONNX Runtime",
}
_HASHED_AT_ONCE = 1 << 20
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


class CudnnRequirement(NamedTuple):
    """The cuDNN wheel that a framework asks for."""

    framework: str
    framework_version: str
    wheel: "Requirement"

    @property
    def asker(self) -> str:
        return f"{self.framework} {self.framework_version}"

    @property
    def requirement(self) -> str:
        return f"{self.wheel.name}{self.wheel.specifier}"

    @property
    def cuda(self) -> int:
        return cuda_of(self.wheel.name)

    @property
    def least(self) -> tuple[int, ...]:
        """The version that the framework was built with, without the build number that only wheels know."""
        from packaging.version import Version

        floors = [each for each in self.wheel.specifier if each.operator in ("==", ">=", "~=", ">")]
        return max((Version(each.version.removesuffix(".*")).release[:3] for each in floors), default=())

    def runs_with(self, version: tuple[int, ...], cuda: int | None) -> bool:
        """A later minor version serves too, though the framework may not have been tested with it."""
        recent_enough = not self.least or (version[:1] == self.least[:1] and version[:2] >= self.least[:2])
        return recent_enough and cuda in (None, self.cuda)


def cuda_of(wheel_name: str) -> int:
    return int(wheel_name.rpartition("cu")[2])


def site_of(library: Path) -> Path | None:
    """The site-packages folder, for a file that lies where NVIDIA's wheels put theirs."""
    return library.parents[3] if library.parts[-4:-3] == ("nvidia",) else None


def _distributions(folders: Iterable[Path], pattern: str) -> Iterator[tuple[Wheel, "Distribution"]]:
    """Chosen by their folders' names, which is quick, and holds where the metadata is damaged."""
    from importlib.metadata import Distribution

    from packaging.utils import canonicalize_name

    for folder in dict.fromkeys(folders):
        for entry in files_in(folder):
            name, _, version = entry.removesuffix(".dist-info").partition("-")
            if entry.endswith(".dist-info") and re.fullmatch(pattern, canonicalize_name(name)):
                wheel = Wheel(canonicalize_name(name), version, folder / entry / "RECORD")
                yield wheel, Distribution.at(folder / entry)


def _requirement_on(pattern: str, distribution: "Distribution") -> "Requirement | None":
    """Its markers only say for which platform or extra; the version holds either way."""
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.utils import canonicalize_name

    try:
        lines = distribution.requires or []
    except (OSError, ValueError, TypeError):  # the metadata is missing, or is no text
        return None
    for line in lines:
        with suppress(InvalidRequirement):
            requirement = Requirement(line)
            requirement.name = canonicalize_name(requirement.name)
            if re.fullmatch(pattern, requirement.name):
                return requirement
    return None


def installed(site: Path, pattern: str) -> list[Wheel]:
    return [wheel for wheel, _ in _distributions([site], pattern)]


def cudnn_wheels(site: Path | None) -> list[Wheel]:
    return installed(site, _CUDNN) if site else []


def cudnn_requirements(folders: Sequence[Path]) -> list[CudnnRequirement]:
    found = []
    for pattern, framework in _FRAMEWORKS.items():
        for wheel, distribution in _distributions(folders, pattern):
            if wanted := _requirement_on(_CUDNN, distribution):
                found.append(CudnnRequirement(framework, wheel.version, wanted))
                break
    return found


def as_pinned(name: str, folders: Sequence[Path]) -> str | None:
    """The requirement that a framework has on a wheel, by itself or through NVIDIA's metapackage."""
    for pattern in (*_FRAMEWORKS, "cuda-toolkit"):
        for _, distribution in _distributions(folders, pattern):
            if wanted := _requirement_on(name, distribution):
                return f"{name}{wanted.specifier}"
    return None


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
    actual = hashlib.new(algorithm)
    with file.open("rb") as stream:
        while block := stream.read(_HASHED_AT_ONCE):
            actual.update(block)
    return base64.urlsafe_b64encode(actual.digest()).rstrip(b"=").decode() == expected
