"""Versions and devices that programs mention, and their complaints about a version."""

from collections.abc import Iterator

from cudnndiag.core.cudnn.status import version_text
from cudnndiag.logs.observed import Observed
from cudnndiag.logs.pastes.common import pattern
from cudnndiag.logs.reader import Span

_VERSION = r"(\d{1,2}\.\d{1,3}\.\d{1,3})"
_TUPLE = r"\((\d{1,2}, ?\d{1,3}, ?\d{1,3})\)"
_PYTORCH = pattern(rf"PyTorch was compiled against {_TUPLE} but found runtime version {_TUPLE}")
_TENSORFLOW = pattern(
    rf"Loaded runtime CuDNN library: (?:{_VERSION}|(\d{{4,5}})[^.]{{0,40}}?)"
    rf" but source was compiled with:? ([\d.]{{3,9}}\d)"
)
_JAX = pattern(
    r"Found cuDNN version (\d{4,5}), but JAX was built against version (\d{4,5})"
    r"|Outdated cuDNN installation found\.? Version JAX was built against: (\d{4,5})[^A-Z]{1,20}"
    r"(?:Minimum supported: \d{4,5} )?Installed version: (\d{4,5})"
)
_OLD_PYTORCH = pattern(r"PyTorch was compiled against (\d{4,5}) but linked against (\d{4,5})")
_OLD_GPU = pattern(r"cuDNN version (\d{5}) is not compatible with devices with SM < ([\d.]{3,4})")
_MENTIONS = pattern(
    rf"(?:(?i:cudnn)(?: version)?:|\"cudnn_backend_version\": ?\"|libcudnn_\w{{1,40}}\.so\.) ?{_VERSION}"
    r"|(?i:Loaded cuDNN version|cudnn version:) (\d{4,5})\b"
)
_DEVICE = pattern(r"(?m)(?:^|\] )Device: (?:cuda:\d{1,2} )?(?!CPU|CUDA|GPU)([A-Z][\w\x20-]{3,60})")
_CAPABILITY = pattern(r"(?i:compute capability):? (\d{1,2})\.(\d)")


def read(text: str, observed: Observed) -> Iterator[Span]:
    for match in _PYTORCH.finditer(text):
        built, loaded = (".".join(part.strip() for part in numbers.split(",")) for numbers in match.groups())
        _mismatch(observed, "PyTorch", built, loaded)
        yield match.span()
    for match in _TENSORFLOW.finditer(text):
        built = version_text(int(match[3])) if match[3].isdecimal() else match[3]
        _mismatch(observed, "TensorFlow or XLA", built, match[1] or version_text(int(match[2])))
        yield match.span()
    for match in _JAX.finditer(text):
        _mismatch(observed, "JAX", version_text(int(match[2] or match[3])), version_text(int(match[1] or match[4])))
    for match in _OLD_PYTORCH.finditer(text):
        _mismatch(observed, "PyTorch", version_text(int(match[1])), version_text(int(match[2])))
    for match in _OLD_GPU.finditer(text):
        observed.note_version(version := version_text(int(match[1])))
        observed.state("gpu-too-old", version=version, capability=match[2].rstrip("."))
    if mention := _MENTIONS.search(text):
        observed.note_version(mention[1] or version_text(int(mention[2])))
    environment = observed.environment
    if device := _DEVICE.search(text):
        environment.gpu = environment.gpu or device[1].strip()
    if capability := _CAPABILITY.search(text):
        environment.sm = environment.sm or 10 * int(capability[1]) + int(capability[2])


def _mismatch(observed: Observed, framework: str, built: str, loaded: str) -> None:
    observed.note_version(loaded)
    observed.state("framework-version", framework=framework, built=built, loaded=loaded)
