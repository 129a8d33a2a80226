"""The framework, driver and operating system that a text names, as `collect_env` and `nvidia-smi` print them."""

import re

from cudnndiag.core.results.evidence import Environment

_NAMES = {
    "pytorch": "PyTorch",
    "torch": "PyTorch",
    "jax": "JAX",
    "tensorflow": "TensorFlow",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime-gpu": "ONNX Runtime",
    "onnx runtime": "ONNX Runtime",
}
_VERSION = r"(\d{1,2}\.\d{1,3}\.\d{1,3}(?:(?:a|b|rc|\.dev|\.post)\d{1,8})?(?:\+\w{1,30}(?:\.\w{1,10}){0,3})?)"
_NAME = rf"(?<![\w.-])({'|'.join(_NAMES)})"
# Prose also names versions that are not in use ("fixed in PyTorch 2.9.1"), so only these forms count.
_FRAMEWORKS = (
    re.compile(rf"(?i){_NAME}(?: version|\.__version__) ?[:=]? {{0,8}}v?{_VERSION}"),
    re.compile(rf"(?i)(?:environment: |using |running ){_NAME} v?{_VERSION}"),
    re.compile(rf"(?im)(?:^ {{0,8}}|\] ){_NAME}(?:==|: {{1,30}}| {{2,60}}){_VERSION}"),
    re.compile(rf"(?i)(?:Python-[\d.]{{3,9}} |-packages/){_NAME}-{_VERSION}"),
)
_DRIVER = re.compile(r"(?i:driver version):? {1,4}(\d{3,4}\.\d{1,3}(?:\.\d{1,3})?)\b")
_SYSTEM = re.compile(r"(?m)^ {0,8}OS: ([A-Za-z][\w .,/()+-]{2,100})$")
# Searching for these is much quicker than for the patterns.
_SIGNS = (*_NAMES, "driver version", "os: ")
_AROUND = 80
_MOST_LOOKS = 500


def read(text: str, environment: Environment) -> None:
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
