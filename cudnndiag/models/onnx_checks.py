"""What the specification asks of the common nodes around convolutions, and ONNX's own inference lets pass."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from onnx import helper

from cudnndiag.core.words import commas
from cudnndiag.models.onnx_sizes import Value

_POOLS = ("AveragePool", "MaxPool", "LpPool")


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
