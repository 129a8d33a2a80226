"""Matrix products, convolutions and pools as steps, with what cuDNN may round on the way."""

import math
from dataclasses import replace

from cudnndiag.core.dtypes import ALL_DTYPES, bits_of, logged_dtype
from cudnndiag.core.tensor import Shape
from cudnndiag.graph.graph import Node
from cudnndiag.ops.graph.reference.steps import (
    Convolution,
    NoReferenceError,
    Product,
    Resampling,
    Step,
    Window,
    cast,
    demand,
    padded,
    shortened,
)

TF32 = "tf32"  # no tensor has this type, but tensor cores cut f32 operands down to it
_FP8_SUM_UNIT = 2.0**-13  # Hopper's tensor cores keep fewer digits of a sum of fp8 than f32 has
_POOLS = {
    "CUDNN_RESAMPLE_MAXPOOL": "MAX", "CUDNN_RESAMPLE_AVGPOOL": "AVERAGE",
    "CUDNN_RESAMPLE_AVGPOOL_INCLUDE_PADDING": "AVERAGE", "CUDNN_RESAMPLE_AVGPOOL_EXCLUDE_PADDING": "AVERAGE_INSIDE",
}  # fmt: skip


def precision_of(node: Node) -> str:
    named = logged_dtype(str(node.setting("mathPrec")))
    return named if named in ("f16", "bf16", "f64", "i32") else "f32"


def _as_multiplied(a: Step, b: Step) -> tuple[Step, Step]:
    """Both are rounded to the narrower of their types, though an fp8 operand is widened for one of 16 bits."""
    floats = [each.dtype for each in (a, b) if not ALL_DTYPES[each.dtype].integer] or ["i32"]
    narrow = min(floats, key=lambda dtype: (bits_of(dtype) != 16, bits_of(dtype)))
    first, second = (
        each if bits_of(each.dtype) <= 16 else cast(each, TF32 if narrow == "f32" else narrow) for each in (a, b)
    )
    return first, second


def _drift(a: Step, precision: str, terms: int) -> float:
    """Tensor cores cut a sum off after each 16 or 32 terms, which adds up. Other errors of rounding partly cancel."""
    if precision == "i32":
        return 0.0
    unit = 2.0 ** -ALL_DTYPES[precision].fraction_bits
    cut_off = _FP8_SUM_UNIT * (terms / 32 + 2) if a.dtype in ("e4m3", "e5m2") else min(unit, 2.0**-23) * terms / 16
    return cut_off + unit * (2 * math.sqrt(terms) + 4)


def matmul(
    a: Step, b: Step, rows: int = 2, precision: str = "f32", lengths: tuple[Step | None, ...] = (None, None, None)
) -> Step:
    """`lengths` shorten m, n and k. What lies beyond m or n is not defined."""
    m, n, k = lengths
    a, b = _as_multiplied(a, b)
    terms, batch = a.shape[rows + 1], tuple(map(max, a.shape[:rows], b.shape[:rows]))
    demand(terms == b.shape[rows] and math.prod(a.shape[rows + 2 :] + b.shape[rows + 2 :]) == 1)
    demand(all(size % part == 0 for each in (a, b) for size, part in zip(batch, each.shape, strict=False)))
    drift = _drift(a, precision, terms)
    a, b = shortened(a, rows + 1, k, 0), shortened(b, rows, k, 0)
    shape = padded((*map(max, a.shape[:rows], b.shape[:rows]), a.shape[rows], b.shape[rows + 1]))
    return shortened(shortened(Product(shape, (a, b), precision, "", rows, drift), rows, m), rows + 1, n)


def _spatial(numbers: object, filler: int) -> Shape:
    given = numbers if isinstance(numbers, tuple) else (numbers,)
    demand(len(given) <= 3 and all(isinstance(each, int) and filler <= each < 2**20 for each in given))
    return padded(given, filler)[:3]


def convolution(node: Node, mode: str, first: Step, second: Step, shape: Shape) -> Step:
    x, w, y = {
        "FORWARD": (first.shape, second.shape, shape),
        "DATA": (shape, second.shape, first.shape),
        "FILTER": (first.shape, shape, second.shape),
    }[mode]
    groups = x[1] // w[1]
    demand(x[0] == y[0] and y[1] == w[0] and x[1] == groups * w[1] and w[0] % groups == 0)
    stride, dilation = (_spatial(node.setting(name, ()), 1) for name in ("stride", "dilation"))
    window = Window(
        x[2:], y[2:], w[2:], stride, _spatial(node.setting("pad", node.setting("pad_lower", ())), 0), dilation
    )
    operands, precision = _as_multiplied(first, second), precision_of(node)
    flips = node.setting("mode") == "CUDNN_CONVOLUTION"
    step = Convolution(shape, operands, precision, mode, w[1], w[0] // groups, flips, window=window)
    return replace(step, drift=_drift(operands[0], precision, step.terms))


def _pool_of(node: Node, image: Shape, response: Shape) -> tuple[str, Window]:
    mode = str(node.setting("mode"))
    demand(image[:2] == response[:2])
    if mode == "CUDNN_RESAMPLE_BILINEAR" and response[2:] == (2 * image[2], 2 * image[3], 1):
        return "DOUBLED", Window(
            image[2:], response[2:], (2, 2, 1), (1, 1, 1), (0, 0, 0)
        )  # all that cuDNN can scale by
    fractions = [node.setting(name, ()) for name in ("windowDim", "stride", "prePad")]
    if mode not in _POOLS or any(not below or above % below for each in fractions for above, below in each):
        raise NoReferenceError(f"resampling in the mode {mode} with these sizes")
    taps, stride, pad = (tuple(above // below for above, below in each) for each in fractions)
    return _POOLS[mode], Window(image[2:], response[2:], _spatial(taps, 1), _spatial(stride, 1), _spatial(pad, 0))


def pooled(node: Node, x: Step, shape: Shape, mode: str | None = None) -> Step:
    """The mode FIRST_MAX gives the place of each window's maximum, and ONLY_MAX leaves it undefined for a tie."""
    own, window = _pool_of(node, x.shape, shape)
    return Resampling(shape, (x,), "i32" if mode else "f32", mode or own, window=window)


def unpooled(node: Node, gradient: Step, places: Step | None, shape: Shape) -> Step:
    mode, window = _pool_of(node, shape, gradient.shape)
    if mode == "DOUBLED" or (mode == "MAX" and not places):
        raise NoReferenceError("this backward pass of resampling")
    demand(not places or places.shape == gradient.shape)
    operands = (gradient, places) if places and mode == "MAX" else (gradient,)
    return Resampling(shape, operands, gradient.dtype, f"BACK_{mode}", window=window)
