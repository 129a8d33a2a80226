"""Makes a convolution of what a text gives: a whole one where that is enough, or else a fragment."""

from dataclasses import fields
from typing import Any, NamedTuple

from cudnndiag.core.dtypes import default_compute
from cudnndiag.core.tensor import Shape, classify_strides
from cudnndiag.logs.observed import Described
from cudnndiag.ops.conv.conv import Conv, Fragment

_FRAGMENT_FIELDS = [field.name for field in fields(Fragment)]


class GivenTensor(NamedTuple):
    """A tensor as a text gives it."""

    shape: Shape | None = None
    dtype: str | None = None
    strides: Shape | None = None
    layout: str | None = None


def _memory(name: str, tensor: GivenTensor, prefer: str) -> dict[str, Any]:
    layout, strides = tensor.layout, None
    if tensor.shape and tensor.strides and len(tensor.shape) == len(tensor.strides) >= 3:
        layout, strides = classify_strides(tensor.shape, tensor.strides, prefer)
    prefix = "" if name == "x" else f"{name}_"
    return {name: tensor.shape, f"{prefix}dtype": tensor.dtype, f"{prefix}layout": layout, f"{name}_strides": strides}


def _evident_layout(*tensors: GivenTensor) -> str:
    """For tensors whose strides fit both layouts: that of the first one that leaves no doubt."""
    for tensor in tensors:
        layouts = {_memory("x", tensor, prefer)["layout"] for prefer in ("nchw", "nhwc")}
        if len(layouts) == 1 and None not in layouts:
            return str(layouts.pop())
    return "nchw"


def assemble(x: GivenTensor, w: GivenTensor, y: GivenTensor | None = None, /, **settings: Any) -> Described:
    """`settings` are fields of `Conv`; None means not given."""
    y = y or GivenTensor()
    prefer = _evident_layout(x, w, y)
    given = settings | _memory("x", x, prefer) | _memory("w", w, prefer) | _memory("y", y, prefer)
    given = {name: value for name, value in given.items() if value is not None}
    if "pad" in given:
        given.setdefault("post_pad", given["pad"])
    per_axis = [given.get(name, ()) for name in ("pad", "post_pad", "stride", "dilation")]
    whole = (
        all(3 <= len(given.get(name, ())) <= 5 for name in "xw")
        and 3 <= len(given.get("y", given["x"])) <= 5
        and all(len(each) == len(given["x"]) - 2 and max(map(abs, each)) < 2**31 for each in per_axis)
        and abs(given.get("groups", 1)) < 2**31
        and "dtype" in given
        and not any(tensor.shape and not tensor.dtype for tensor in (w, y))
    )
    if not whole:
        return Described(Fragment(**{name: given[name] for name in _FRAGMENT_FIELDS if name in given}))
    assumed = tuple(name for name in ("pass_", "layout", "compute") if name not in given)
    layout = given.get("layout", "nchw")
    defaults: dict[str, Any] = {"y": given["x"], "y_dtype": given["dtype"], "w_layout": layout, "y_layout": layout}
    defaults["compute"] = default_compute(given["dtype"])
    conv = Conv(**defaults | given)
    conv = conv if "y" in given else conv.but(y=conv.formula_y)
    return Described(conv if "groups" in given else conv.but(groups=conv.inferred_groups or 1), assumed)
