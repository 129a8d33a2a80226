"""Finds an ONNX model's Conv and ConvTranspose nodes."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import onnx
import onnx.inliner

from cudnndiag.core.errors import InputError
from cudnndiag.core.suite import Suite
from cudnndiag.core.tensor import Shape
from cudnndiag.core.where import Where
from cudnndiag.core.words import listing, shorten
from cudnndiag.models import onnx_sizes
from cudnndiag.models.found import Found
from cudnndiag.models.onnx_file import read_model, subgraphs
from cudnndiag.models.onnx_sizes import Value

_TYPES = {"FLOAT": "f32", "FLOAT16": "f16", "BFLOAT16": "bf16", "DOUBLE": "f64"}
_MOST_ROUNDS = 200  # of folding and inferring; each gets past one more size that is computed from another


class _Node(NamedTuple):
    proto: Any
    operands: list[Value]  # the input and the filter

    @property
    def is_convolution(self) -> bool:
        return self.proto.op_type in ("Conv", "ConvTranspose") and self.proto.domain in ("", "ai.onnx")

    @property
    def lacks_sizes(self) -> bool:
        return self.is_convolution and any(each.shape is None for each in self.operands)

    @property
    def where(self) -> Where:
        return Where(str(self.proto.name or next(iter(self.proto.output), self.proto.op_type)))


def _nodes(graph: Any, outer: Mapping[str, Value]) -> Iterator[_Node]:
    values = onnx_sizes.values_of(graph, outer)
    for node in graph.node:
        yield _Node(node, [values.get(name, Value(0, None)) for name in node.input[:2]])
        for inner in subgraphs(node):
            yield from _nodes(inner, values)


def _with_sizes(model: Any, shapes: Mapping[str, Shape]) -> Any:
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    onnx_sizes.set_inputs(model.graph, shapes)
    for _ in range(_MOST_ROUNDS):
        model = onnx_sizes.inferred(model)
        if not any(node.lacks_sizes for node in _nodes(model.graph, {})) or not onnx_sizes.fold_sizes(model):
            break
    return model


def suite_of_onnx(path: str, shapes: Mapping[str, Shape]) -> Suite:
    try:
        model = _with_sizes(read_model(path), shapes)
    except InputError:
        raise
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(f"{path} is no valid ONNX model: {shorten(' '.join(str(error).split()), 300)}") from None
    nodes, found = list(_nodes(model.graph, {})), Found()
    if any(node.lacks_sizes for node in nodes) and (unset := onnx_sizes.open_inputs(model.graph)):
        name, sizes = next(iter(unset.items()))
        example = ",".join(
            size if size.isdecimal() else "224" if axis > 1 else "1" for axis, size in enumerate(sizes.split(","))
        )
        inputs = shorten(listing(f"{name} [{sizes}]" for name, sizes in unset.items()), 600)
        raise InputError(
            f"{path} leaves sizes open in {inputs}. Give them with --input-shape, or input_shapes in Python "
            f"(example: --input-shape {shlex.quote(f'{name}={example}')})."
        )
    # A function that could not be put in place hides its nodes' sizes.
    hidden = [_Node(each, [Value(0, None)]) for function in model.functions for each in function.node]
    for node in nodes + hidden:
        _add(node, found)
    return found.suite()


def _add(node: _Node, found: Found) -> None:
    kind = str(node.proto.op_type)
    if node.lacks_sizes:
        found.gap("A node was not checked, since its sizes cannot be inferred", node.where)
    elif node.is_convolution:
        try:
            found.add("conv", _options(node), node.where)
        except (ArithmeticError, TypeError, ValueError):
            found.gap("A node was not checked, since its inputs and attributes do not fit together", node.where)
    elif kind.endswith(("Conv", "ConvInteger", "ConvTranspose")):
        found.gap(f"A {kind} node was not checked, since only ONNX's own Conv and ConvTranspose are read", node.where)
    elif kind.endswith("Attention"):
        found.notice("Attention in an ONNX model is not checked", node.where)


def _type_of(value: Value) -> str:
    name = str(onnx.TensorProto.DataType.Name(value.element))
    return _TYPES.get(name, name.lower())


def _options(node: _Node) -> dict[str, object]:
    x, w = node.operands
    assert x.shape is not None and w.shape is not None
    given = {each.name: onnx.helper.get_attribute_value(each) for each in node.proto.attribute}
    sizes, kernel, transposed = x.shape[2:], w.shape[2:], node.proto.op_type == "ConvTranspose"
    axes, auto_pad = len(sizes), given.get("auto_pad") or b"NOTSET"
    stride, dilation = given.get("strides", [1] * axes), given.get("dilations", [1] * axes)
    pads = given.get("pads", [0] * 2 * axes) if auto_pad == b"NOTSET" else [0] * 2 * axes
    before, after, extra = pads[:axes], pads[axes:], given.get("output_padding", [0] * axes)
    same = auto_pad in (b"SAME_UPPER", b"SAME_LOWER")
    if tuple(given.get("kernel_shape", kernel)) != kernel or not (same or auto_pad in (b"NOTSET", b"VALID")):
        raise ValueError("attributes that contradict the filter or the standard")
    if same or (transposed and "output_shape" in given):
        spans = [step * (size - 1) + 1 for step, size in zip(dilation, kernel, strict=True)]
        each_axis = list(zip(sizes, stride, spans, strict=True))
        if transposed:
            wanted = given.get("output_shape", [size * step for size, step, _ in each_axis])[-axes:]
            whole = [(size - 1) * step + span + more for (size, step, span), more in zip(each_axis, extra, strict=True)]
            totals = [full - size for full, size in zip(whole, wanted, strict=True)]
            extra = [more + max(-total, 0) for more, total in zip(extra, totals, strict=True)]
        else:
            totals = [(size - 1) // step * step + span - size for size, step, span in each_axis]
        less, more = [max(each, 0) // 2 for each in totals], [(max(each, 0) + 1) // 2 for each in totals]
        before, after = (less, more) if auto_pad == b"SAME_UPPER" else (more, less)
    return {
        "shape": x.shape,
        "filter": w.shape,
        "pad": before,
        "post-pad": after,
        "stride": stride,
        "dilation": dilation,
        "groups": given.get("group", 1),
        "transposed": transposed,
        "output-pad": extra if transposed else None,
        "dtype": _type_of(x),
        "filter-dtype": _type_of(w),
        "pass": "fwd",
        "api": "graph",
    }
