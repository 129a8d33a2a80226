"""A failure never ends as ok, whatever healthy text comes before it and however the two were saved."""

import gzip
import lzma
import random

import pytest

from cudnndiag import diagnose_log
from tests.support import DATA
from tests.support.wrappings import WRAPPINGS
from tests.test_log import EXPECTED, LOGS, NAMED, PASTES, execution

LONGEST = 30_000  # characters of a sample that is tried in every wrapping
SHELL_MESSAGES = (
    "Killed",
    "Bus error (core dumped)",
    "Segmentation fault",
    'Traceback (most recent call last):\n  File "train.py", line 3\nValueError: loss is nan',
)


def text_of(file):
    unpack = {".xz": lzma.decompress, ".gz": gzip.decompress}.get(file.suffix, bytes)
    return unpack(file.read_bytes()).decode().replace("\r\n", "\n").removesuffix("\n") + "\n"


HARMLESS = [name for name, expected in EXPECTED.items() if expected["categories"][0] == "noise"]
FAILING_LOGS = [LOGS / f"{name}.log.xz" for name, expected in NAMED.items() if expected["verdict"] == "failed"]
FAILING_FILES = [
    *(PASTES / name for name in EXPECTED if name not in HARMLESS),
    *(file for file in FAILING_LOGS if file.exists()),
    *(LOGS / name for name in ("missing-engines-library.log.xz", "no-visible-device.log.xz", "torch-gpu-full.txt")),
    *(file for file in sorted((DATA / "failing").glob("*")) if file.name != "expected.json"),
]
FAILING = {file.name: text_of(file) for file in FAILING_FILES} | {text[:9]: text + "\n" for text in SHELL_MESSAGES}
# The execution names no version, so that a failure is judged by the rules of its own.
HEALTHY = {name: text_of(PASTES / name) for name in HARMLESS} | {"execution": execution().replace("v90100", "v0000")}


def verdict_of(tmp_path, form, text):
    (tmp_path / "saved").write_bytes(WRAPPINGS[form](text))
    return diagnose_log(tmp_path / "saved").verdict


@pytest.mark.parametrize("healthy", HEALTHY)
def test_every_failure_after_every_healthy_text(healthy):
    assert diagnose_log(text=HEALTHY[healthy]).verdict == "ok"
    assert [name for name, text in FAILING.items() if diagnose_log(text=HEALTHY[healthy] + text).verdict == "ok"] == []


@pytest.mark.parametrize("form", WRAPPINGS)
def test_every_failure_in_every_wrapping(tmp_path, form):
    choose = random.Random(form).choice
    pairs = [(choose(list(HEALTHY)), name) for name, text in FAILING.items() if len(text) < LONGEST]
    assert [pair for pair in pairs if verdict_of(tmp_path, form, HEALTHY[pair[0]] + FAILING[pair[1]]) == "ok"] == []
