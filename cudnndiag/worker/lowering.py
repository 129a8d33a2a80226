"""Turns a `Graph` into the backend API's descriptors, by the table in `graph/nodes.py`."""

from collections.abc import Iterable, Mapping
from ctypes import c_void_p
from typing import Any

from cudnndiag.core.dtypes import ALL_DTYPES, logged_dtype
from cudnndiag.core.words import listing
from cudnndiag.graph.graph import NOT_REORDERED, GraphTensor, GraphWithRoles, Node
from cudnndiag.graph.nodes import Attribute, descriptors_of, not_lowerable
from cudnndiag.worker.backend import Backend, Values, descriptors, int64s
from cudnndiag.worker.constants import ENUMS, Attr, Kind, Type, constant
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


def pointwise_function(backend: Backend, mode: int, precision: str) -> c_void_p:
    """The least that cuDNN will finalize."""
    attributes = {
        Attr.POINTWISE_MODE: (Type.POINTWISE_MODE, [mode]),
        Attr.POINTWISE_MATH_PREC: _values(Type.DATA_TYPE, precision),
    }
    return backend.make(Kind.POINTWISE_DESCRIPTOR, attributes)


def _tensor(backend: Backend, tensor: GraphTensor, made: Mapping[int, c_void_p]) -> c_void_p:
    attributes = {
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
        attributes[Attr[name]] = descriptors(*(tensors[uid] for uid in uids))
    if function := described.function:
        made = backend.make(Kind[function.kind], _attributes(function.settings))
        attributes[Attr[function.attribute]] = descriptors(made)
    return backend.make(Kind[described.kind], attributes)


def _attributes(settings: Iterable[Attribute]) -> dict[Attr, Values]:
    return {Attr[setting.name]: _values(Type[setting.type], setting.value) for setting in settings}


def _values(type_: Type, setting: Any) -> Values:
    if type_ is Type.DATA_TYPE:
        return type_, [ALL_DTYPES[logged_dtype(setting)].number]
    if type_ in ENUMS:
        return type_, [constant(ENUMS[type_], str(setting))]
    return type_, setting if isinstance(setting, tuple) else (setting,)
