"""Turns a `Graph` into the backend API's descriptors, by the table in `graph/nodes.py`."""

from collections.abc import Iterable, Mapping
from ctypes import c_void_p
from typing import Any

from cudnndiag.core.dtypes import ALL_DTYPES, logged_dtype
from cudnndiag.core.words import listing
from cudnndiag.graph.graph import NOT_REORDERED, GraphTensor, GraphWithRoles, Node
from cudnndiag.graph.nodes import Attribute, descriptors_of, not_lowerable
from cudnndiag.worker.backend import Backend, Values, descriptors, int64s
from cudnndiag.worker.constants import NODE_ATTRIBUTES, NODE_KINDS, SETTINGS, Attr, Kind, Type
from cudnndiag.worker.library import RefusalError


def lower(backend: Backend, whole: GraphWithRoles) -> list[c_void_p]:
    """A finalized descriptor for each node. Raises `RefusalError`, without a call where cuDNN was not asked."""
    if unknown := not_lowerable(whole.graph):
        raise RefusalError(None, None, f"cudnndiag cannot build {listing(unknown)}")
    tensors: dict[int, c_void_p] = {}
    try:
        for tensor in sorted(whole.graph.tensors, key=lambda tensor: tensor.ragged_offset is not None):
            if any(abs(number) >= 2**63 for number in tensor.shape + tensor.strides):
                raise RefusalError(None, None, f"the strides of {whole.name_of(tensor)} do not fit in 64 bits")
            tensors[tensor.uid] = _tensor(backend, tensor, tensors)
        return [_node(backend, node, tensors) for node in whole.graph.nodes]
    except (LookupError, RuntimeError, TypeError, ValueError, OverflowError) as error:
        raise RefusalError(None, None, f"cudnndiag cannot build a graph with this value: {error}") from None


def least_descriptor(backend: Backend) -> c_void_p:
    """The least that cuDNN will finalize."""
    settings = [
        Attribute("POINTWISE_MODE", "POINTWISE_MODE", "ADD"),
        Attribute("POINTWISE_MATH_PREC", "DATA_TYPE", "f32"),
    ]
    return backend.make(NODE_KINDS["POINTWISE_DESCRIPTOR"], _attributes(settings))


def _tensor(backend: Backend, tensor: GraphTensor, made: Mapping[int, c_void_p]) -> c_void_p:
    attributes: dict[int, Values] = {
        Attr.TENSOR_DATA_TYPE: _values(Type.DATA_TYPE, tensor.dtype),
        Attr.TENSOR_DIMENSIONS: int64s(*tensor.shape),
        Attr.TENSOR_STRIDES: int64s(*tensor.strides),
        Attr.TENSOR_UNIQUE_ID: int64s(tensor.uid),
        Attr.TENSOR_BYTE_ALIGNMENT: int64s(tensor.alignment),
    }
    if tensor.virtual:
        attributes[Attr.TENSOR_IS_VIRTUAL] = (Type.BOOLEAN, [True])
    if tensor.by_value:
        attributes[Attr.TENSOR_IS_BY_VALUE] = (Type.BOOLEAN, [True])
    if tensor.vector_count != 1:
        attributes[Attr.TENSOR_VECTOR_COUNT] = int64s(tensor.vector_count)
        attributes[Attr.TENSOR_VECTORIZED_DIMENSION] = int64s(tensor.vector_axis)
    if tensor.reordering != NOT_REORDERED:
        attributes[Attr.TENSOR_REORDERING_MODE] = _values(Type.TENSOR_REORDERING_MODE, tensor.reordering)
    if tensor.ragged_offset is not None:
        attributes[Attr.TENSOR_RAGGED_OFFSET_DESC] = descriptors(made[tensor.ragged_offset])
    return backend.make(Kind.TENSOR_DESCRIPTOR, attributes)


def _node(backend: Backend, node: Node, tensors: Mapping[int, c_void_p]) -> c_void_p:
    described = descriptors_of(node)
    attributes = _attributes(described.settings)
    for name, uids in described.tensors.items():
        attributes[NODE_ATTRIBUTES[name]] = descriptors(*(tensors[uid] for uid in uids))
    if function := described.function:
        made = backend.make(NODE_KINDS[function.kind], _attributes(function.settings))
        attributes[NODE_ATTRIBUTES[function.attribute]] = descriptors(made)
    return backend.make(NODE_KINDS[described.kind], attributes)


def _attributes(settings: Iterable[Attribute]) -> dict[int, Values]:
    return {NODE_ATTRIBUTES[setting.name]: _values(Type[setting.type], setting.value) for setting in settings}


def _values(type_: Type, setting: Any) -> Values:
    if type_ is Type.DATA_TYPE:
        return type_, [ALL_DTYPES[logged_dtype(setting)].number]
    if type_ in SETTINGS:
        return type_, [SETTINGS[type_][str(setting)]]
    return type_, setting if isinstance(setting, tuple) else (setting,)
