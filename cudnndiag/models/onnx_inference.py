"""The outputs of one ONNX node from what is known of its inputs, with the checks that ONNX's own inference omits."""

import re
import warnings
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import onnx
from onnx import helper, numpy_helper

from cudnndiag.core.words import commas, shorten
from cudnndiag.models.onnx_sizes import Value, computed_from

_POOLS = ("AveragePool", "MaxPool", "LpPool")
OWN_DOMAINS = ("", "ai.onnx")
# What exporters compute sizes and conditions with. One is evaluated only where its result is known to be small.
_ARITHMETIC = {
    "Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape", "Div", "Equal",
    "Expand", "Flatten", "Floor", "Gather", "Greater", "GreaterOrEqual", "Identity", "Less", "LessOrEqual", "Max",
    "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "Range", "Reciprocal", "ReduceMax", "ReduceMin", "ReduceProd",
    "ReduceSum", "Reshape", "Round", "Sign", "Slice", "Split", "Sqrt", "Squeeze", "Sub", "Sum", "Tile", "Transpose",
    "Unsqueeze", "Where", "Xor",
}  # fmt: skip
_MOST_ELEMENTS = 64
_WRAPPERS = re.compile(r"\[\w+Error\]|Inference error\(s\):|\(op_type:.{0,500}?\):|==> Context:.*")


class _Axis(NamedTuple):
    """A spatial axis of a pooling node."""

    size: int
    span: int  # of the window
    stride: int
    before: int  # padding
    after: int

    @property
    def holds_a_window(self) -> bool:
        return self.span - (self.before + self.size + self.after) < self.stride


def fault_of(node: Any, inputs: Sequence[Value], result: Value) -> str | None:
    if not inputs or (x := inputs[0].shape) is None:
        return None
    others = [each.shape for each in inputs[1:]]
    if node.op_type in ("InstanceNormalization", "BatchNormalization") and len(x) > 1:
        for shape in others:
            if shape is not None and shape[:1] != x[1:2]:
                return f"the input has {x[1]} channels, and a parameter has the sizes {commas(shape)}"
    if node.op_type == "PRelu" and others and (slope := others[0]) is not None:
        fits = len(slope) <= len(x) and all(own in (1, size) for own, size in zip(slope[::-1], x[::-1], strict=False))
        return None if fits else f"a slope of {commas(slope)} does not broadcast to {commas(x)}"
    if node.op_type == "Reshape" and result.shape is not None and prod(x) != prod(result.shape):
        return f"{commas(x)} cannot be reshaped to {commas(result.shape)}"
    if node.op_type in _POOLS and not all(axis.holds_a_window for axis in _axes(node, x)):
        return f"its window is larger than its padded input, {commas(x)}"
    return None


def as_runtimes_size_it(node: Any, inputs: Sequence[Value], result: Value) -> Value:
    """With ceil_mode, inference before opset 22 counts a last window that starts beyond the input. Runtimes do not."""
    x, sizes = inputs[0].shape if inputs else None, result.shape
    if node.op_type not in _POOLS or x is None or sizes is None or not (axes := _axes(node, x)):
        return result
    if not any(each.name == "ceil_mode" and each.i for each in node.attribute):
        return result
    spatial = []
    for count, axis in zip(sizes[2:], axes, strict=True):
        last_starts_beyond = (count - 1) * axis.stride >= axis.before + axis.size
        spatial.append(count - 1 if last_starts_beyond else count)
    return result.resized([*sizes[:2], *spatial])


def _axes(pool: Any, x: Sequence[int]) -> list[_Axis]:
    """Empty for SAME padding."""
    given, count = {each.name: helper.get_attribute_value(each) for each in pool.attribute}, len(x) - 2
    if given.get("auto_pad", b"").startswith(b"SAME"):
        return []
    pads, strides = given.get("pads", [0] * 2 * count), given.get("strides", [1] * count)
    windows = zip(given.get("kernel_shape", ()), given.get("dilations", [1] * count), strict=False)
    spans = [dilation * (size - 1) + 1 for size, dilation in windows]
    return list(map(_Axis, x[2:], spans, strides, pads, pads[count:]))


class InvalidNodeError(Exception):
    """The node breaks its operator's specification. The message says how."""


def stored_value(tensor: Any) -> Value:
    readable = prod(tensor.dims) <= _MOST_ELEMENTS and tensor.data_location != onnx.TensorProto.EXTERNAL
    return Value(helper.make_tensor_type_proto(tensor.data_type, tensor.dims), tensor if readable else None)


def only_element(value: Value) -> Any:
    """None unless it has one element, which is the same in every run."""
    if value.constant is None or value.varies or prod(value.constant.dims) != 1:
        return None
    return numpy_helper.to_array(value.constant).item()


class Inference:
    def __init__(self, model: Any) -> None:
        self._opsets = {"" if each.domain in OWN_DOMAINS else each.domain: each.version for each in model.opset_import}

    def knows(self, node: Any) -> bool:
        return self._schema(node) is not None

    def _schema(self, node: Any) -> Any:
        domain = "" if node.domain in OWN_DOMAINS else node.domain
        try:
            return onnx.defs.get_schema(node.op_type, self._opsets.get(domain, 0), domain)
        except onnx.defs.SchemaError:
            return None

    def outputs(self, node: Any, inputs: Sequence[Value]) -> list[Value]:
        """For a node without subgraphs. Raises `InvalidNodeError`."""
        unknown = computed_from(inputs)
        given = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
        if not self.knows(node) or not all(value.type for value in given.values()):
            return [unknown] * len(node.output)
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            return [stored_value(node.attribute[0].t)]
        if node.op_type == "Range":  # exporters pass lists of one number for its scalars, and runtimes take them
            given = {name: _as_scalar(value) for name, value in given.items()}
        own = onnx.NodeProto()
        own.CopyFrom(node)
        own.domain = self._schema(node).domain
        types = self._types(own, given)
        results = [unknown._replace(type=types.get(name)) for name in node.output]
        if not own.domain and results:
            results = [as_runtimes_size_it(own, inputs, each) for each in results]
            if fault := fault_of(own, inputs, results[0]):
                raise InvalidNodeError(fault)
        if node.op_type in ("Shape", "Size"):
            return [_measured(own, inputs[0], results[0])]
        are_small = all(each.shape is not None and prod(each.shape) <= _MOST_ELEMENTS for each in results)
        if node.op_type in _ARITHMETIC and are_small and all(each.constant is not None for each in given.values()):
            constants = self._evaluated(own, given)
            return [
                each._replace(constant=constants.get(name)) for name, each in zip(node.output, results, strict=True)
            ]
        return results

    def _types(self, node: Any, given: Mapping[str, Value]) -> dict[str, Any]:
        graph = helper.make_graph(
            [node], "node", [helper.make_value_info(name, each.type) for name, each in given.items()], []
        )
        for name, value in given.items():
            if value.constant is not None:
                graph.initializer.append(value.constant)
                graph.initializer[-1].name = name
        opsets = [helper.make_opsetid(*each) for each in self._opsets.items()]
        try:
            self._check_attributes(node)
            model = onnx.shape_inference.infer_shapes(
                helper.make_model(graph, opset_imports=opsets), check_type=True, strict_mode=True
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            if self._opsets.get("", 0) > onnx.defs.onnx_opset_version():
                return {}  # the model follows a later specification than this onnx has
            reason = " ".join(_WRAPPERS.sub("", str(error)).split())
            raise InvalidNodeError(shorten(reason, 300).rstrip(".")) from None
        return {info.name: _without_symbols(info.type) for info in model.graph.value_info}

    def _check_attributes(self, node: Any) -> None:
        """Runtimes still take deprecated operators, and the values of a tensor may be in a file that is missing."""
        if not self._schema(node).deprecated and not any(each.HasField("t") for each in node.attribute):
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, self._opsets
            onnx.checker.check_node(node, context)

    def _evaluated(self, node: Any, given: Mapping[str, Value]) -> dict[str, Any]:
        from onnx.reference import ReferenceEvaluator

        inputs = [helper.make_empty_tensor_value_info(name) for name in given]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                arrays = {name: numpy_helper.to_array(value.constant) for name, value in given.items()}
                evaluator = ReferenceEvaluator(helper.make_graph([node], "size", inputs, outputs), opsets=self._opsets)
                return dict(zip(node.output, map(numpy_helper.from_array, evaluator.run(None, arrays)), strict=True))
        except Exception:  # it raises whatever NumPy does; the layers that needed this size are then named as unchecked
            return {}


def _as_scalar(value: Value) -> Value:
    if value.shape != (1,) or value.constant is None:
        return value
    return stored_value(numpy_helper.from_array(numpy_helper.to_array(value.constant).reshape(())))


def _without_symbols(kind: Any) -> Any:
    """Inference makes up names for unknown sizes, which mean nothing to the next node."""
    value = Value(kind)
    if value.element:
        return value.resized(value.sizes).type
    return kind if kind.WhichOneof("value") else None


def _measured(node: Any, source: Value, result: Value) -> Value:
    """The result of Shape or Size, which does not depend on the elements."""
    limits = {each.name: each.i for each in node.attribute}
    shape = None
    if source.sizes is not None:
        shape = source.resized(source.sizes[limits.get("start") : limits.get("end")]).shape
    if shape is None:
        constant = None
    elif node.op_type == "Shape":
        constant = helper.make_tensor("", onnx.TensorProto.INT64, [len(shape)], shape)
    else:
        constant = helper.make_tensor("", onnx.TensorProto.INT64, [], [prod(shape)])
    return result._replace(constant=constant, varies=False)
