"""Reads an ONNX file without its weights. Its fields are walked in place, and large values are stepped over."""

import mmap
import os
from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from cudnndiag.core.errors import InputError
from cudnndiag.core.files.kinds import ONNX, SUITE, kind_of, refuse_other_kind

LARGEST_KEPT = 4096  # bytes; what sizes are computed from is far smaller
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_TENSOR = onnx.TensorProto.DESCRIPTOR
_VALUES = {each.number for each in _TENSOR.fields if each.name.endswith("_data") and each.name != "external_data"}
_HELD_ELSEWHERE: bytes = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL).SerializeToString()


def read_model(path: str) -> Any:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            model = onnx.ModelProto.FromString(_without_weights(data, 0, len(data), onnx.ModelProto.DESCRIPTOR))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (DecodeError, IndexError, RecursionError, ValueError):
        model = None
    if model is None or not model.HasField("graph") or not model.opset_import:
        if kind_of(path) is SUITE:
            raise InputError(f"{path} is no ONNX model, but a suite: give it a name that ends in .toml.")
        refuse_other_kind(path, ONNX)
        raise InputError(f"{path} is no ONNX model, or it is damaged or cut short.")
    return model


def _number(data: mmap.mmap, at: int) -> tuple[int, int]:
    number = 0
    for count in range(10):
        number |= (data[at + count] & 0x7F) << 7 * count
        if data[at + count] < 0x80:
            return number, at + count + 1
    raise ValueError("a number without an end")


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)


def _without_weights(data: mmap.mmap, at: int, end: int, message: Any) -> bytes:
    kept, dropped = [], False
    while at < end:
        start = at
        tag, at = _number(data, at)
        field, kind, size = tag >> 3, tag & 7, 0
        if kind == _VARINT:
            _, at = _number(data, at)
        elif kind == _SIZED:
            size, at = _number(data, at)
        else:
            size = _FIXED_SIZES.get(kind, end)
        at += size
        if at > end or not field:
            raise ValueError("a field that does not fit its message")
        known = message.fields_by_number.get(field)
        if message is _TENSOR and field in _VALUES and size > LARGEST_KEPT:
            dropped = True
        elif size > LARGEST_KEPT and known and known.message_type:
            inner = _without_weights(data, at - size, at, known.message_type)
            kept += [_encoded(tag), _encoded(len(inner)), inner]
        else:
            kept.append(data[start:at])
    return b"".join(kept) + _HELD_ELSEWHERE * dropped


def subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def graphs_in(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs_in(inner)


def weight_files(path: str) -> list[str]:
    """They are never read, but no result may overwrite one."""
    graphs = list(graphs_in(read_model(path).graph))
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [attribute.t for graph in graphs for node in graph.node for attribute in node.attribute]
    names = {str(entry.value) for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return list(filter(os.path.isfile, (os.path.join(os.path.dirname(path), name) for name in sorted(names))))
