"""Every cuDNN constant of ours against the installed headers."""

import ctypes
import enum
import re

import pytest

from cudnndiag.core.cudnn import engine_names, status
from cudnndiag.core.dtypes import ALL_DTYPES
from cudnndiag.ops.conv.device.legacy_api import Performance
from cudnndiag.ops.conv.names import ALGORITHM_PREFIXES, MATH_TYPES, MODES
from cudnndiag.worker import constants
from tests.support.c_programs import cudnn_folder


@pytest.fixture(scope="module")
def headers():
    text = "".join(file.read_text() for file in sorted((cudnn_folder().parent / "include").glob("cudnn_*.h")))
    return re.sub(r"/\*.*?\*/|CUDNN_DEPRECATED(_ENUM)?\b", "", text, flags=re.DOTALL)


@pytest.fixture(scope="module")
def values(headers):
    found = {}
    for body in re.findall(r"typedef enum[^{]*\{(.*?)\}", headers, re.DOTALL):
        value = -1
        for name, given in re.findall(r"(CUDNN_\w+)\s*(?:=\s*([^,]+))?(?:,|$)", body.strip()):
            given = given.strip()
            value = int(given) if given.isdecimal() else found.get(given, -1) if given else value + 1
            found[name] = value
    return found


ENUM_PREFIXES = {
    "Heuristics": "CUDNN_HEUR_MODE_",
    "Note": "CUDNN_NUMERICAL_NOTE_",
    "Behavior": "CUDNN_BEHAVIOR_NOTE_",
    "Type": "CUDNN_TYPE_",
    "Kind": "CUDNN_BACKEND_",
    "Attr": "CUDNN_ATTR_",
}


def test_enums(values):
    for kind in enum.IntEnum.__subclasses__():
        if kind.__module__ == constants.__name__:
            in_headers = {name: values.get(ENUM_PREFIXES[kind.__name__] + name) for name in kind.__members__}
            assert in_headers == kind.__members__


def test_tables_of_names(values):
    tables = [
        each for each in (*vars(constants).values(), *constants.SETTINGS.values()) if isinstance(each, constants.Names)
    ]
    assert len(tables) == 18
    for table in tables:
        assert {name: values.get(table.prefix + name) for name in table.numbers} == table.numbers


def test_element_types(values):
    assert {name: values.get(dtype.cudnn) for name, dtype in ALL_DTYPES.items()} == {
        name: dtype.number for name, dtype in ALL_DTYPES.items()
    }


def test_statuses(values):
    assert {values[name]: name for name in status.STATUSES_9.values()} == status.STATUSES_9
    assert all(values[old] == values[new] for old, new in status.RENAMED.items())


def test_algorithms_and_knobs(values):
    tables = {ALGORITHM_PREFIXES[pass_]: names for pass_, names in engine_names.ALGORITHMS.items()}
    assert all(values[f"{prefix}COUNT"] == len(names) for prefix, names in tables.items())
    for prefix, names in (tables | {engine_names.KNOB_PREFIX: engine_names.KNOBS}).items():
        assert [values[prefix + name] for name in names] == list(range(len(names)))


def test_names_that_are_printed(values):
    printed = [*MATH_TYPES.values(), *MODES.values()]
    assert set(printed) <= values.keys()


@pytest.mark.parametrize("name", ["Fwd", "BwdData", "BwdFilter"])
def test_the_struct_that_the_heuristics_fill(headers, name):
    body = re.search(rf"struct cudnnConvolution{name}AlgoPerfStruct \{{(.*?)\}}", headers, re.DOTALL)[1]
    types = {"float": ctypes.c_float, "size_t": ctypes.c_size_t}
    declared = [
        types.get(kind, ctypes.c_int) * int(length) if length else types.get(kind, ctypes.c_int)
        for kind, length in re.findall(r"(\w+) \w+(?:\[(\d+)\])?;", body)
    ]
    assert declared == [kind for _, kind in Performance._fields_]
