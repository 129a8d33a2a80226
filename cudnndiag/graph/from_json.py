"""Reads the JSON in which cuDNN logs a whole graph."""

import json
import math
import re
import struct
from collections.abc import Iterator
from typing import Any

from cudnndiag.core.dtypes import logged_dtype
from cudnndiag.graph.graph import NOT_REORDERED, Graph, GraphTensor, Node, Port, Setting

_UID = re.compile(r"-?\d{1,19}")
_LONGEST_NAME = 100
_PADDING_CODES = {"CUDNN_TYPE_FLOAT": "<f", "CUDNN_TYPE_INT32": "<i"}
# Newer versions log these defaults of settings that older ones lack. Without them, a graph is the same in both.
_LATER_DEFAULTS = {"RESHAPE": ("mode", "CUDNN_RESHAPE_VIEW_ONLY"), "SDPA_FWD": ("computeType", "CUDNN_DATA_FLOAT")}
_NOT_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan, "-nan": math.nan}


def operation_named(descriptor_type: str) -> str:
    return descriptor_type.removeprefix("CUDNN_BACKEND_OPERATION_").removesuffix("_DESCRIPTOR")[:_LONGEST_NAME]


def graph_in(text: str) -> Graph | None:
    """From the first JSON object in a text. None where that is cut short, or is no graph."""
    try:
        described = json.JSONDecoder().raw_decode(text, text.index("{"))[0]["operationGraph"]
        tensors = {tensor.uid: tensor for each in described["tensors"] for tensor in _tensors(each)}
        nodes = tuple(map(_node, described["nodes"]))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError, struct.error):
        return None
    if not nodes or any(uid not in tensors for node in nodes for uid in node.uids):
        return None
    return Graph(tuple(tensors[uid] for uid in sorted(tensors)), nodes)


def _whole(number: object) -> int:
    if not isinstance(number, int) or not -(2**63) <= number < 2**63:
        raise ValueError(number)
    return number


def _tensors(described: dict[str, Any]) -> Iterator[GraphTensor]:
    """A tensor, after that of its ragged offsets."""
    offsets = [tensor for each in described.get("isRagged") or () for tensor in _tensors(each)]
    shape, strides = (tuple(map(_whole, described[name])) for name in ("dim", "stride"))
    if len(shape) != len(strides):
        raise ValueError(shape, strides)
    value = described.get("value")
    yield from offsets
    yield GraphTensor(
        _whole(int(described["name"])),
        logged_dtype(str(described["dataType"])[:_LONGEST_NAME]),
        shape,
        strides,
        virtual=bool(described.get("isVirtual")),
        by_value=bool(described.get("isByValue")),
        alignment=_whole(described.get("ptrAlignment", 16)),
        value=value if isinstance(value, int | float) else _NOT_FINITE.get(str(value).lower()),
        ragged_offset=offsets[-1].uid if offsets else None,
        reordering=str(described.get("reordering", NOT_REORDERED))[:_LONGEST_NAME],
        vector_count=_whole(described.get("vectCount", 1)),
        vector_axis=_whole(described.get("vectDim", -1)),
    )


def _node(described: dict[str, Any]) -> Node:
    ports = {name: port for name, value in described.items() if (port := _port(value)) is not None}
    settings = {name: _setting(value) for name, value in described.items() if name not in (*ports, "operation")}
    if code := _PADDING_CODES.get(str(settings.get("paddingDataType"))):
        # cuDNN prints the bits of any padding value as if they were a double's.
        settings["paddingValue"] = struct.unpack_from(code, struct.pack("<d", settings["paddingValue"]))[0]
    operation = operation_named(described["operation"])
    chosen = (setting for setting in settings.items() if setting != _LATER_DEFAULTS.get(operation))
    return Node(operation, tuple(sorted(ports.items())), tuple(sorted(chosen)))


def _port(value: object) -> Port | None:
    """A tensor is named by its uid in quotes, which no setting is."""
    if isinstance(value, str) and _UID.fullmatch(value):
        return int(value)
    if isinstance(value, list) and value and all(isinstance(each, str) and _UID.fullmatch(each) for each in value):
        return tuple(map(int, value))
    return None


def _setting(value: Any) -> Setting:
    if isinstance(value, dict):
        return tuple((name, _setting(each)) for name, each in sorted(value.items()))
    if isinstance(value, list):
        return tuple(map(_setting, value))
    plain: Setting = _NOT_FINITE.get(value.lower(), value[:_LONGEST_NAME]) if isinstance(value, str) else value
    return plain
