"""Turns a `Graph` into the backend API's descriptors, by the table in `nodes.py`."""

from collections.abc import Mapping
from ctypes import c_void_p
from enum import IntEnum
from typing import Any

from cudnndiag.core.words import listing
from cudnndiag.graph.elements import cudnn_name_of
from cudnndiag.graph.graph import NOT_REORDERED, Graph, GraphTensor, Node
from cudnndiag.graph.nodes import RECIPES, Settings, not_lowerable, settings_of
from cudnndiag.ops.graph.device.constants import ENUMS, PREFIXES, NodeAttr
from cudnndiag.worker.backend import Backend, Values, descriptors, int64s
from cudnndiag.worker.constants import Attr, Kind, Type
from cudnndiag.worker.engines import EnginePlanner
from cudnndiag.worker.library import RefusalError


def lower(backend: Backend, graph: Graph) -> list[c_void_p]:
    """A finalized descriptor for each node. Raises `RefusalError`, without a call where cuDNN was not asked."""
    if unknown := not_lowerable(graph):
        raise RefusalError(None, None, f"cudnndiag cannot build {listing(unknown)}")
    tensors: dict[int, c_void_p] = {}
    try:
        for tensor in sorted(graph.tensors, key=lambda tensor: tensor.ragged_offset is not None):
            tensors[tensor.uid] = _tensor(backend, tensor, tensors)
        return [_node(backend, node, tensors) for node in graph.nodes]
    except (LookupError, RuntimeError, TypeError, ValueError, OverflowError) as error:
        raise RefusalError(None, None, f"cudnndiag cannot build a graph with this value: {error}") from None


def planner_for(backend: Backend, graph: Graph, device: c_void_p | None = None) -> EnginePlanner:
    """Its plans take each pointer under the tensor's uid, as a string."""
    uids = {str(tensor.uid): tensor.uid for tensor in graph.tensors if not tensor.virtual}
    return EnginePlanner(backend, graph, lower(backend, graph), uids, device)


def _tensor(backend: Backend, tensor: GraphTensor, made: Mapping[int, c_void_p]) -> c_void_p:
    attributes: dict[IntEnum, Values] = {
        Attr.TENSOR_DATA_TYPE: _values(Type.DATA_TYPE, cudnn_name_of(tensor.dtype)),
        Attr.TENSOR_DIMENSIONS: int64s(*tensor.shape),
        Attr.TENSOR_STRIDES: int64s(*tensor.strides),
        Attr.TENSOR_UNIQUE_ID: int64s(tensor.uid),
        Attr.TENSOR_BYTE_ALIGNMENT: int64s(tensor.alignment),
        Attr.TENSOR_IS_VIRTUAL: (Type.BOOLEAN, [tensor.virtual]),
    }
    if tensor.by_value:
        attributes[NodeAttr.TENSOR_IS_BY_VALUE] = (Type.BOOLEAN, [True])
    if tensor.vector_count != 1:
        attributes[NodeAttr.TENSOR_VECTOR_COUNT] = int64s(tensor.vector_count)
        attributes[NodeAttr.TENSOR_VECTORIZED_DIMENSION] = int64s(tensor.vector_axis)
    if tensor.reordering != NOT_REORDERED:
        attributes[NodeAttr.TENSOR_REORDERING_MODE] = _values(Type.TENSOR_REORDERING_MODE, tensor.reordering)
    if tensor.ragged_offset is not None:
        attributes[NodeAttr.TENSOR_RAGGED_OFFSET_DESC] = descriptors(made[tensor.ragged_offset])
    return backend.make(Kind.TENSOR_DESCRIPTOR, attributes)


def _node(backend: Backend, node: Node, tensors: Mapping[int, c_void_p]) -> c_void_p:
    recipe = RECIPES[node.operation]
    prefix = f"OPERATION_{recipe.prefix}"
    attributes = _settings(node, prefix, recipe.settings)
    for name, port in node.ports:
        uids = (port,) if isinstance(port, int) else port
        attributes[_attribute(prefix, recipe.ports[name])] = descriptors(*(tensors[uid] for uid in uids))
    if function := recipe.function:
        made = backend.make(Kind[f"{function.name}_DESCRIPTOR"], _settings(node, function.name, function.settings))
        attributes[_attribute(prefix, function.attribute)] = descriptors(made)
    return backend.make(Kind[f"OPERATION_{node.operation}_DESCRIPTOR"], attributes)


def _attribute(prefix: str, name: str) -> IntEnum:
    whole = f"{prefix}_{name}"
    return Attr[whole] if whole in Attr.__members__ else NodeAttr[whole]


def _settings(node: Node, prefix: str, table: Settings) -> dict[IntEnum, Values]:
    scale = Type.DOUBLE if node.setting("mathPrec") == "CUDNN_DATA_DOUBLE" else Type.FLOAT
    attributes = {}
    for name, value in settings_of(node).items():
        if name in table:
            attribute, type_ = table[name]
            attributes[_attribute(prefix, attribute)] = _values(scale if type_ == "SCALE" else Type[type_], value)
    return attributes


def _values(type_: Type, setting: Any) -> Values:
    if kind := ENUMS.get(type_):
        return type_, [kind[str(setting).removeprefix(PREFIXES[kind])]]
    return type_, setting if isinstance(setting, tuple) else (setting,)
