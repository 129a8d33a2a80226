"""Which convolutions a row of data/known_faults.toml is about."""

from collections.abc import Mapping
from typing import Any

from cudnndiag.core.results.evidence import Attempt
from cudnndiag.ops.conv.conv import Conv


def fits(fault: Mapping[str, Any], conv: Conv) -> bool:
    switches = {
        "strided": max(conv.stride) > 1,
        "dilated": max(conv.dilation) > 1,
        "depthwise": conv.w[1] == 1 and conv.x[1] > 1,
        "bias": conv.bias and not conv.activation,
        "tf32": conv.dtype == "f32" and conv.math != "fma",
    }
    return (
        conv.pass_ in fault.get("passes", [conv.pass_])
        and conv.dtype in fault.get("dtypes", [conv.dtype])
        and fault.get("layout", conv.layout) == conv.layout
        and fault.get("spatial_axes", len(conv.pad)) == len(conv.pad)
        and max(tensor.elements for tensor in conv.tensors.values()) >= fault.get("least_elements", 0)
        and conv.x[0] >= fault.get("least_batch", 0)
        and all(value for name, value in switches.items() if fault.get(name))
    )


def concerns(fault: Mapping[str, Any], conv: Conv, attempt: Attempt) -> bool:
    if "engine" not in fault:
        return True
    # The legacy API hides which engine runs, and a fused graph numbers its engines differently.
    if attempt.api != "graph" or attempt.id is None or conv.activation:
        return bool(fault.get("or_unknown_engine"))
    return bool(attempt.id == fault["engine"])
