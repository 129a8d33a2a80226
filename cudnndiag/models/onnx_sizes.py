"""Works out the sizes of an ONNX model's tensors."""

import warnings
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import onnx
from onnx import helper, numpy_helper

from cudnndiag.core.errors import InputError, did_you_mean
from cudnndiag.core.tensor import Shape
from cudnndiag.core.words import commas, listing, shorten
from cudnndiag.models.onnx_file import graphs_in, subgraphs

# What exporters compute sizes with. One is evaluated only where its result is known to be small.
_ARITHMETIC = {
    "Abs", "Add", "And", "Cast", "Ceil", "Concat", "Div", "Equal", "Floor", "Gather", "Greater", "Identity", "Less",
    "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "ReduceProd", "Reshape", "Slice", "Split", "Sqrt", "Squeeze",
    "Sub", "Transpose", "Unsqueeze", "Where", "ConstantOfShape", "Expand", "Range",
}  # fmt: skip
_MOST_ELEMENTS = 64


class Value(NamedTuple):
    element: int  # a TensorProto.DataType
    shape: Shape | None  # None unless every size is known


def _is_fixed(axis: Any) -> bool:
    return bool(axis.HasField("dim_value") and axis.dim_value >= 0)


def _value(info: Any) -> Value:
    tensor = info.type.tensor_type
    known = tensor.HasField("shape") and all(map(_is_fixed, tensor.shape.dim))
    return Value(tensor.elem_type, tuple(axis.dim_value for axis in tensor.shape.dim) if known else None)


def values_of(graph: Any, outer: Mapping[str, Value]) -> dict[str, Value]:
    values = dict(outer) | {info.name: _value(info) for info in (*graph.output, *graph.value_info, *graph.input)}
    return values | {each.name: Value(each.data_type, tuple(each.dims)) for each in graph.initializer}


def _inputs(graph: Any) -> dict[str, Any]:
    weights = {each.name for each in graph.initializer}
    return {each.name: each for each in graph.input if each.name not in weights and each.type.HasField("tensor_type")}


def _declared(info: Any) -> str:
    axes = info.type.tensor_type.shape.dim
    return commas(axis.dim_value if _is_fixed(axis) else axis.dim_param or "?" for axis in axes) or "any rank"


def open_inputs(graph: Any) -> dict[str, str]:
    """With their sizes as far as the model gives them."""
    return {name: _declared(info) for name, info in _inputs(graph).items() if _value(info).shape is None}


def set_inputs(graph: Any, shapes: Mapping[str, Shape]) -> None:
    """A named size, such as "batch", then holds wherever the model uses it."""
    inputs, named = _inputs(graph), dict[str, int]()
    for name, sizes in shapes.items():
        if name not in inputs:
            known = shorten(listing(inputs), 300) or "none"
            raise InputError(
                f"the model has no input {shorten(name, 60)!r}; it has {known}.{did_you_mean(name, inputs)}"
            )
        tensor = inputs[name].type.tensor_type
        if not tensor.HasField("shape"):
            tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in sizes)
        axes = list(zip(tensor.shape.dim, sizes, strict=False))
        if len(sizes) != len(tensor.shape.dim) or any(
            _is_fixed(axis) and axis.dim_value != size for axis, size in axes
        ):
            raise InputError(
                f"the model's input {name} is [{_declared(inputs[name])}], which {commas(sizes)} does not fit."
            )
        for axis, size in axes:
            named.setdefault(axis.dim_param, size)
            # Some exporters give every open size one name, which then says nothing.
            if named[axis.dim_param] != size:
                named[axis.dim_param] = -1
            axis.dim_value = size
    for each in graphs_in(graph):
        for info in (*each.input, *each.value_info, *each.output):
            for axis in info.type.tensor_type.shape.dim:
                if named.get(axis.dim_param, -1) >= 0 and axis.dim_param.isidentifier():
                    axis.dim_value = named[axis.dim_param]
                elif axis.dim_value < 0:
                    axis.Clear()
    # Stored results may date from before the inputs were opened, and would win over inferred ones. Only those of
    # operators that ONNX does not know are needed.
    inferable = {name for node in graph.node if onnx.defs.has(node.op_type, node.domain) for name in node.output}
    for info in (*graph.value_info, *graph.output) if shapes else ():
        if info.name in inferable and info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")


def inferred(model: Any) -> Any:
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def fold_sizes(model: Any) -> bool:
    """Replaces arithmetic on known sizes by constants, as inference follows little of it. True if there was any."""
    return _fold(model.graph, {}, {}, {each.domain: each.version for each in model.opset_import})


def _fold(graph: Any, outer: Mapping[str, Value], outer_constants: Mapping[str, Any], opsets: dict[str, int]) -> bool:
    values, changed = values_of(graph, outer), False
    constants = dict(outer_constants) | {each.name: each for each in graph.initializer if _is_small(each)}
    for node in graph.node:
        for inner in subgraphs(node):
            changed |= _fold(inner, values, constants, opsets)
        if node.domain or len(node.output) != 1:
            continue
        if (result := _result(node, values, constants, opsets)) is not None:
            constants[node.output[0]] = result
            if node.op_type != "Constant":
                node.CopyFrom(helper.make_node("Constant", [], list(node.output), value=result))
                changed = True
    return changed


def _is_small(tensor: Any) -> bool:
    return prod(tensor.dims) <= _MOST_ELEMENTS and tensor.data_location != onnx.TensorProto.EXTERNAL


def _result(node: Any, values: Mapping[str, Value], constants: Mapping[str, Any], opsets: dict[str, int]) -> Any:
    from onnx.reference import ReferenceEvaluator

    if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
        return node.attribute[0].t if _is_small(node.attribute[0].t) else None
    if node.op_type == "Shape" and node.input and node.input[0] in values:
        shape, limits = values[node.input[0]].shape, {each.name: each.i for each in node.attribute}
        if shape is None:
            return None
        sizes = shape[limits.get("start") : limits.get("end")]
        return helper.make_tensor("", onnx.TensorProto.INT64, [len(sizes)], sizes)
    shape = values.get(node.output[0], Value(0, None)).shape
    if node.op_type not in _ARITHMETIC | {"Constant"} or shape is None or prod(shape) > _MOST_ELEMENTS:
        return None
    if not all(name in constants for name in node.input if name):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            given = {name: numpy_helper.to_array(constants[name]) for name in node.input if name}
            graph = helper.make_graph(
                [node], "size", [*map(helper.make_empty_tensor_value_info, given)],
                [helper.make_empty_tensor_value_info(node.output[0])],
            )  # fmt: skip
            return numpy_helper.from_array(ReferenceEvaluator(graph, opsets=opsets).run(None, given)[0])
    except Exception:  # it raises whatever NumPy does; the layers that needed this size are then named as unchecked
        return None
