"""What a text says of its machine: versions, devices, frameworks, the driver, and the files that were loaded."""

import posixpath
import re
from collections.abc import Iterator

from cudnndiag.core.cudnn.status import version_text
from cudnndiag.core.results.evidence import Environment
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
_LOADED = re.compile(r"(?:calling init:|=>)\s{1,20}(/\S{0,500})/(libcudnn\w{0,40}\.so\.\d{1,2})")
# Other names of one folder, on the usual systems.
_ALIASES = (
    (r"^/lib", "/usr/lib"),
    (r"/targets/[\w-]+/lib$", "/lib64"),
    (r"^/usr/local/cuda-[\d.]+", "/usr/local/cuda"),
)
_MOST_PROCESSES = 1000
_NAMES = {
    "pytorch": "PyTorch",
    "torch": "PyTorch",
    "jax": "JAX",
    "tensorflow": "TensorFlow",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime-gpu": "ONNX Runtime",
    "onnx runtime": "ONNX Runtime",
}
_RELEASE = r"(\d{1,2}\.\d{1,3}\.\d{1,3}(?:(?:a|b|rc|\.dev|\.post)\d{1,8})?(?:\+\w{1,30}(?:\.\w{1,10}){0,3})?)"
_NAME = rf"(?<![\w.-])({'|'.join(_NAMES)})"
# Prose also names versions that are not in use ("fixed in PyTorch 2.9.1"), so only these forms count.
_FRAMEWORKS = (
    re.compile(rf"(?i){_NAME}(?: version|\.__version__) ?[:=]? {{0,8}}v?{_RELEASE}"),
    re.compile(rf"(?i)(?:environment: |using |running ){_NAME} v?{_RELEASE}"),
    re.compile(rf"(?im)(?:^ {{0,8}}|\] ){_NAME}(?:==|: {{1,30}}| {{2,60}}){_RELEASE}"),
    re.compile(rf"(?i)(?:Python-[\d.]{{3,9}} |-packages/){_NAME}-{_RELEASE}"),
)
_DRIVER = re.compile(r"(?i:driver version):? {1,4}(\d{3,4}\.\d{1,3}(?:\.\d{1,3})?)\b")
_SYSTEM = re.compile(r"(?m)^ {0,8}OS: ([A-Za-z][\w .,/()+-]{2,100})$")
# Searching for these is much quicker than for the patterns.
_SIGNS = (*_NAMES, "driver version", "os: ")
_AROUND = 80
_MOST_LOOKS = 500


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


def read_loaded_files(text: str, observed: Observed) -> list[Span]:
    processes = observed.loaded
    for folder, name in _LOADED.findall(text) if "libcudnn" in text else ():
        # A process loads each file once, so a name that comes again starts the next process.
        if not processes or (name in processes[-1] and len(processes) < _MOST_PROCESSES):
            processes.append({})
        folder = posixpath.normpath(folder)
        known = next((each for each in processes[-1].values() if _resolved(each) == _resolved(folder)), folder)
        processes[-1][name] = known
    return []


def _resolved(folder: str) -> str:
    for alias, real in _ALIASES:
        folder = re.sub(alias, real, folder)
    return folder


def read_system(text: str, environment: Environment) -> None:
    lowered = text.lower()
    near = "\n".join(line for sign in _SIGNS for line in _lines_with(sign, text, lowered))
    for form in _FRAMEWORKS:
        for name, version in form.findall(near):
            environment.frameworks.setdefault(_NAMES.get(name.lower(), name), version)
    if driver := _DRIVER.search(near):
        environment.driver_release = environment.driver_release or driver[1]
    if system := _SYSTEM.search(near):
        environment.operating_system = environment.operating_system or system[1].strip()


def _lines_with(sign: str, text: str, lowered: str) -> list[str]:
    lines: list[str] = []
    end = 0
    while len(lines) < _MOST_LOOKS and (at := lowered.find(sign, end)) >= 0:
        start, end = max(0, at - _AROUND), at + len(sign)
        lines.append(text[start:at].rpartition("\n")[2] + text[at : end + 2 * _AROUND].partition("\n")[0])
    return lines
