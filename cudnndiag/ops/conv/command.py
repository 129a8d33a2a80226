"""Convolutions back to options, and to the command that runs them. `describe` is the inverse."""

from collections.abc import Sequence
from typing import Any

from cudnndiag.core.dtypes import DTYPES, default_compute
from cudnndiag.core.options import Syntax
from cudnndiag.core.tensor import Shape
from cudnndiag.core.words import commas
from cudnndiag.ops.conv.conv import PASSES, Conv
from cudnndiag.ops.conv.describe import ONLY_API, OPTIONS, PLAIN_OPTIONS, assumed_filter, describe, transposed_output


def options_of(convs: Sequence[Conv]) -> dict[str, Any]:
    """The options that are not defaults, for passes of one layer."""
    conv = convs[0]
    options = _geometry(conv) | _memory(conv)
    for name in PLAIN_OPTIONS:
        field = name.replace("-", "_")
        if getattr(conv, field) != getattr(Conv, field):
            options[name] = getattr(conv, field)
    if conv.algo is not None:
        options["algo"] = conv.algo
    if conv.knobs:
        options["knob"] = [f"{name}={value}" for name, value in conv.knobs]
    if conv.api != "both" and not ONLY_API.keys() & options.keys():
        options["api"] = conv.api
    for each in convs:
        if each.activation:
            options["activation"] = each.activation
        elif each.bias:
            options["bias"] = True
    passes = tuple(name for name in PASSES if any(each.layer_pass == name for each in convs))
    if passes != (("fwd",) if DTYPES[options.get("dtype", "f32")].integer else PASSES):
        options["pass"] = commas(passes)
    return {name: options[name] for name in OPTIONS if name in options}


def _compact(numbers: Shape) -> Shape | int:
    return numbers[0] if len(set(numbers)) == 1 else numbers


def _geometry(conv: Conv) -> dict[str, Any]:
    options: dict[str, Any] = {"shape": conv.y if conv.transposed else conv.x, "filter": conv.w}
    for name, numbers, default in (("pad", conv.pad, 0), ("stride", conv.stride, 1), ("dilation", conv.dilation, 1)):
        if set(numbers) != {default}:
            options[name] = _compact(numbers)
    if conv.post_pad != conv.pad:
        options["post-pad"] = _compact(conv.post_pad)
    if not conv.transposed:
        if conv.y != conv.formula_y:
            options["output-shape"] = conv.y
        return options
    options["transposed"] = True
    plain = transposed_output(conv)
    if conv.x[:2] != plain[:2]:
        options["output-shape"] = conv.x
    elif conv.x != plain:
        options["output-pad"] = _compact(tuple(a - b for a, b in zip(conv.x[2:], plain[2:], strict=True)))
    return options


def _memory(conv: Conv) -> dict[str, Any]:
    x, y = (conv.dtype, conv.layout, conv.x_strides), (conv.y_dtype, conv.y_layout, conv.y_strides)
    (dtype, layout, strides), (output_dtype, output_layout, output_strides) = (y, x) if conv.transposed else (x, y)
    with_defaults = {
        "dtype": (dtype, "f32"),
        "filter-dtype": (conv.w_dtype, dtype),
        "output-dtype": (output_dtype, dtype),
        "compute": (conv.compute, default_compute(dtype)),
        "layout": (layout, "nchw"),
        "filter-layout": (conv.w_layout, layout),
        "output-layout": (output_layout, layout),
        "input-strides": (strides, None),
        "filter-strides": (conv.w_strides, None),
        "output-strides": (output_strides, None),
    }
    return {name: value for name, (value, default) in with_defaults.items() if value != default}


SYNTAX = Syntax(
    OPTIONS,
    describe,
    options_of,
    assumption=assumed_filter,
    of_a_shape=("shape", "filter", "out-channels", "kernel", "pad", "stride", "dilation", "groups", "transposed"),
    of_any_shape=("dtype", "compute", "layout", "pass", "api"),
    short_help="Run one convolution through cuDNN and diagnose it.",
    help="""Run one convolution through cuDNN, check its values, say why it fails, and try fixes.

    \b
    Examples:
      cudnndiag conv --shape 32,64,56,56 --dtype f16
      cudnndiag conv --shape 2,8,16,16 --filter 16,3,3,3 --pad 1 --target h200
      cudnndiag conv --shape 3,128,28,28 --filter 8,128,3,3 --pass wgrad --all --minimize
    """,
)
