"""Which inputs make a right result exact, and how much rounding is allowed where none can.

Inputs are -1, 0 and 1. A sum of n such products that are not zero has a deviation of sqrt(n), so inputs are thinned
with zeros until eight deviations fit in the whole numbers that every type on the way can hold.
"""

from collections.abc import Collection
from math import sqrt

from cudnndiag.core.dtypes import DTYPES
from cudnndiag.ops.conv.conv import RESULTS, Conv

_DEVIATIONS = 8
_ROLES = ("x", "w", "y", "z", "bias")
# Allowed error, as a share of the largest reference value. Faults measure about 1; see docs/verification.md.
_TRANSFORM_SHARE = {"f64": 1e-6, "bf16": 0.2}
_USUAL_TRANSFORM_SHARE = 0.05  # f32 too, since its transforms may run in TF32
_SCALING_STEPS = 8
_POWERS_OF_TWO = (0, *(2.0**exponent for exponent in range(-4, 5)))


def input_density(conv: Conv) -> float:
    """The share of each operand's elements that may be other than zero."""
    # f16 always counts: an f32 engine may convert to it on the way.
    exact = min(DTYPES[name].exact_up_to for name in (conv.dtype, conv.w_dtype, conv.y_dtype, conv.compute, "f16"))
    return min(1.0, exact / _DEVIATIONS / sqrt(max(conv.terms, 1)))


def transform_share(dtype: str) -> float:
    return _TRANSFORM_SHARE.get(dtype, _USUAL_TRANSFORM_SHARE)


def tolerance(conv: Conv, notes: Collection[str], peak: float) -> float:
    """The error allowed in one element, for an engine with these numerical notes."""
    result = conv.tensor(RESULTS[conv.pass_]).dtype
    allowed = 0.0
    if "FFT" in notes or "WINOGRAD" in notes:
        allowed = peak * transform_share(conv.dtype)
    if _scales_exactly(conv):
        return allowed
    if DTYPES[result].integer:
        return max(allowed, 1.0)
    types_on_the_way = [result, conv.compute]
    if "DOWN_CONVERT_INPUTS" in notes or conv.math == "allow-conversion":
        types_on_the_way.append("f16")
    # Split sums are scaled and rounded piece by piece, so the widest types get more room than their last digit.
    exact = min(2**44 if result == "f64" else 2**18, *(DTYPES[name].exact_up_to for name in types_on_the_way))
    return max(allowed, peak * _SCALING_STEPS / exact, DTYPES[result].smallest)


def _scales_exactly(conv: Conv) -> bool:
    if conv.beta or conv.bias or DTYPES[conv.tensor(RESULTS[conv.pass_]).dtype].integer:
        return abs(conv.alpha) in (0, 1) and abs(conv.beta) in (0, 1)
    # A small power of two only moves the exponent, as long as nothing is added to the product.
    return abs(conv.alpha) in _POWERS_OF_TWO


def looks_rounded(conv: Conv, wrong: int, fractional: int, max_error: float) -> bool:
    """Whether errors are those of a Winograd engine that cuDNN does not mark as one, as with wgrad engine 17.

    Rounding moves a sum by a fraction of a term, and where that fraction is large, it moves many.
    """
    suits_winograd = set(conv.kernel) - {1} in ({3}, {5}) and max(conv.stride + conv.dilation) == 1
    widespread = wrong * 100 >= conv.tensor(RESULTS[conv.pass_]).elements
    return suits_winograd and 2 * fractional > wrong and (max_error < abs(conv.alpha) / 4 or widespread)


def informative(nonzero: int, elements: int) -> bool:
    """Whether a reference has enough elements that are not zero for a match to prove something."""
    return nonzero >= max(1, min(32, elements // 64))


def pattern_of(conv: Conv, role: str, seed: int, x_is_ones: bool = False) -> tuple[int, int]:
    """A tensor's seed, and its density out of 2^32. The role z also serves for the old result that beta scales."""
    density = input_density(conv) if role in ("x", "w", "y") else 1.0
    if x_is_ones:
        density = 1.0 if role == "x" else density**2
    return seed * len(_ROLES) + _ROLES.index(role) + 1, int(density * 2**32)


def bias_gradient_as_conv(conv: Conv) -> Conv:
    """Summing a gradient over all but its channels is the filter gradient of a 1-wide filter on an input of ones."""
    output, rank = conv.tensor(conv.layer_output), len(conv.x)
    return Conv(
        x=(output.shape[0], 1, *output.shape[2:]),
        w=(output.shape[1],) + (1,) * (rank - 1),
        y=output.shape,
        pad=(0,) * (rank - 2),
        post_pad=(0,) * (rank - 2),
        stride=(1,) * (rank - 2),
        dilation=(1,) * (rank - 2),
        pass_="wgrad",
        x_strides=(0,) * rank,
        y_strides=output.strides,
        dtype="u8",  # whose pattern, at full density, is all ones
        w_dtype=output.dtype,
        y_dtype=output.dtype,
        alpha=conv.alpha,
        beta=conv.beta,
    )
