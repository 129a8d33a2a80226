"""A call and its quantities in words, and in JSON."""

from collections.abc import Collection
from typing import Any

from cudnndiag.core.resources import table
from cudnndiag.core.words import commas
from cudnndiag.ops.calls.call import LENGTHS, Call, Value
from cudnndiag.ops.calls.conditions import Quantity
from cudnndiag.ops.interface import Wording

_OF_TENSORS = {"dimA": "shape", "strideA": "stride", "nbDims": "rank", "dataType": "type"}
_MOST_SHOWN = 3


def shown(value: Value | None) -> str:
    if isinstance(value, tuple):
        return f"[{commas(value)}]"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:g}" if isinstance(value, float) else str(value)


def key_of(call: Call, quantity: Quantity) -> str:
    """The name under which data/calls.toml knows it: an axis's, or else cuDNN's own."""
    axes = call.facts.get("axes", ["batch", "channels"])
    # An RNN's states have other axes than its data.
    has_axes = quantity.tensor and (call.operation != "rnn" or quantity.tensor in ("x", "y", "dx", "dy"))
    if quantity.name == "dimA" and has_axes and quantity.axis is not None and quantity.axis < len(axes):
        return str(axes[quantity.axis])
    return quantity.name


def label(call: Call, quantity: Quantity) -> str:
    names, key = table("calls")["names"], key_of(call, quantity)
    axis = f" on axis {quantity.axis}" if quantity.axis is not None and key == quantity.name else ""
    if quantity.tensor is None:
        return " times ".join(names.get(factor, factor) for factor in key.split("*")) + axis
    if key != quantity.name:
        return f"{names[key]} of {quantity.tensor}"
    return f"the {'size' if axis and key == 'dimA' else _OF_TENSORS.get(key, key)} of {quantity.tensor}{axis}"


class CallWording(Wording[Call]):
    def pass_name(self, call: Call, assumed: Collection[str] = ()) -> str:
        return call.function or call.operation or ""

    def outline(self, call: Call, assumed: Collection[str] = ()) -> str:
        """Tensors with the shape and type of an earlier one add nothing."""
        ordered = sorted(call.tensors, key=lambda each: (each.name != "x", each.name != "y"))  # alike in every pass
        distinct = {(each.shape, each.dtype): each for each in reversed(ordered)}
        tensors = [each for each in ordered if each in distinct.values()][:_MOST_SHOWN]
        words = [f"{each.name} {shown(each.shape)} {each.dtype or ''}".rstrip() for each in tensors]
        words += [
            f"{name} {shown(value).removeprefix('CUDNN_')}"
            for name, value in call.settings
            if name in call.facts.get("shown", ())
        ]
        return "  ".join([call.operation, *words] if call.operation and words else words)

    def to_json(self, call: Call, assumed: Collection[str] = ()) -> dict[str, Any]:
        return {
            "function": call.function,
            "operation": call.operation,
            "tensors": [each._asdict() for each in call.tensors],
            "settings": {
                name: {"least": value[0], "greatest": value[-1]}
                if name in LENGTHS and isinstance(value, tuple)
                else value
                for name, value in call.settings
            },
        }
