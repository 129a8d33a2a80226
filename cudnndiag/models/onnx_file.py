"""Reads an ONNX file, without the weights that it keeps in other files."""

import os
from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from cudnndiag.core.errors import InputError
from cudnndiag.core.files.kinds import ONNX, SUITE, kind_of, refuse_other_kind

_LARGEST_MESSAGE = 2 << 30


def read_model(path: str) -> Any:
    try:
        # A larger file is no protobuf message, and is not read into memory to find that out.
        fits = os.path.getsize(path) <= _LARGEST_MESSAGE
        model = onnx.load(path, format="protobuf", load_external_data=False) if fits else None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except DecodeError:
        model = None
    if model is None or not model.HasField("graph") or not model.opset_import:
        if kind_of(path) is SUITE:
            raise InputError(f"{path} is no ONNX model, but a suite: give it a name that ends in .toml.")
        refuse_other_kind(path, ONNX)
        raise InputError(f"{path} is no ONNX model, or it is damaged or cut short.")
    return model


def subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        else:
            yield from attribute.graphs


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
